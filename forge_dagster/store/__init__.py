"""What a project keeps: the ledger, the raw zone's bytes and the Iceberg tables."""
