"""FORGE as Dagster definitions. FORGE decides what is stale, and Dagster shows it and starts the runs.

Start at `definitions`, which puts the parts together. This is the only package that imports Dagster.

- `specs`, `columns`, `partitions` and `names` describe datasets as assets.
- `assets` runs a build in a Dagster run, and `sensor` requests such a run when something is stale. `reloading` keeps
  the graph up to date.
- `events` turns ledger entries into Dagster events, and `backlog` reports the builds that ran elsewhere. `badges`
  finds the assets that Dagster misjudges, and `deliveries` describes a source's files.
- `actions` has a job for each action. `resource` and `component` connect FORGE to a user's own Dagster project.
"""
