"""Prints an Iceberg table as JSON, read by DuckDB's own extension. It runs in an environment without FORGE.

Its arguments are the endpoint, if the table is on S3, and the metadata file.
"""

import json
import os
import sys
from importlib.resources import files
from pathlib import Path

import duckdb


def connect(endpoints):
    database = duckdb.connect(config={"autoinstall_known_extensions": False, "autoload_known_extensions": False})
    for name in ("httpfs", "avro", "iceberg"):
        [extension] = Path(str(files(f"duckdb_extension_{name}"))).rglob("*.duckdb_extension")
        database.execute(f"LOAD '{extension}'")
    for endpoint in endpoints:
        keys = f"KEY_ID '{os.environ['AWS_ACCESS_KEY_ID']}', SECRET '{os.environ['AWS_SECRET_ACCESS_KEY']}'"
        server = f"ENDPOINT '{endpoint.removeprefix('http://')}', REGION 'us-east-1', USE_SSL false, URL_STYLE 'path'"
        database.execute(f"CREATE SECRET (TYPE s3, {keys}, {server})")
    database.execute("SET TimeZone = 'UTC'")
    return database


if __name__ == "__main__":
    *endpoints, metadata = sys.argv[1:]
    rows = connect(endpoints).sql(f"SELECT COLUMNS(*)::TEXT FROM iceberg_scan('{metadata}') ORDER BY ALL").fetchall()
    print(json.dumps(rows))
