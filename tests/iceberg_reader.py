"""Prints an Iceberg table on S3 as JSON, read by DuckDB's own extension. It runs in an environment without FORGE."""

import json
import os
import sys
from importlib.resources import files
from pathlib import Path

import duckdb

endpoint, metadata = sys.argv[1:]
database = duckdb.connect(config={"autoinstall_known_extensions": False, "autoload_known_extensions": False})
for name in ("httpfs", "avro", "iceberg"):
    [extension] = Path(str(files(f"duckdb_extension_{name}"))).rglob("*.duckdb_extension")
    database.execute(f"LOAD '{extension}'")
keys = f"KEY_ID '{os.environ['AWS_ACCESS_KEY_ID']}', SECRET '{os.environ['AWS_SECRET_ACCESS_KEY']}'"
server = f"ENDPOINT '{endpoint.removeprefix('http://')}', REGION 'us-east-1', USE_SSL false, URL_STYLE 'path'"
database.execute(f"CREATE SECRET (TYPE s3, {keys}, {server}); SET TimeZone = 'UTC'")
print(json.dumps(database.sql(f"SELECT COLUMNS(*)::TEXT FROM iceberg_scan('{metadata}') ORDER BY ALL").fetchall()))
