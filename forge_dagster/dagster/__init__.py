"""The Dagster shell. FORGE decides what is stale; Dagster shows it and starts the runs."""
