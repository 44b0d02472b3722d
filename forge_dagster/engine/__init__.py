"""DuckDB: takes pinned files and returns Parquet files. It commits nothing."""
