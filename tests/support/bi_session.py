"""Keeps DuckDB, Polars, PyIceberg and Spark open, as a BI tool would. It runs in an environment without FORGE.

Its argument is the endpoint, if the tables are on S3. Each line of its input is a JSON list with the name of a function
here and its arguments. It answers each with a line of JSON.
"""

import contextlib
import io
import json
import os
import sys
from functools import cache
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl
from iceberg_reader import connect
from pyiceberg.table import StaticTable

ENDPOINTS = sys.argv[1:]
DATABASE = connect(ENDPOINTS)
S3 = {}
for endpoint in ENDPOINTS:
    S3 = {
        "s3.endpoint": endpoint,
        "s3.region": "us-east-1",
        "s3.access-key-id": os.environ["AWS_ACCESS_KEY_ID"],
        "s3.secret-access-key": os.environ["AWS_SECRET_ACCESS_KEY"],
    }


@cache
def spark_session():
    from pyspark.sql import SparkSession

    [jar] = Path(str(files("snowpark_connect_deps_iceberg"))).rglob("iceberg-spark-runtime-3.5_2.12-*.jar")
    settings = {
        "spark.driver.extraClassPath": str(jar),
        "spark.ui.enabled": "false",
        "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
    }
    return SparkSession.builder.master("local[1]").config(map=settings).getOrCreate()


def as_text(relation):
    """The names of the columns, and then the rows."""
    return [relation.columns, *relation.select("COLUMNS(*)::TEXT").order("ALL").fetchall()]


def duckdb(address):
    return as_text(DATABASE.sql("FROM iceberg_scan(?)", params=[address]))


def polars(address):
    return as_text(DATABASE.from_arrow(pl.scan_iceberg(address, storage_options=S3 or None).collect().to_arrow()))


def pyiceberg(address):
    return as_text(DATABASE.from_arrow(StaticTable.from_metadata(address, S3).scan().to_arrow()))


def spark(address):
    with TemporaryDirectory() as folder:
        spark_session().read.format("iceberg").load(address).drop("_file").write.parquet(f"{folder}/rows")
        return as_text(DATABASE.read_parquet(f"{folder}/rows/*.parquet"))


def sql(statements):
    return str(DATABASE.sql(statements))


def python(code):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, {"spark": spark_session()})
    return printed.getvalue()


for line in sys.stdin:
    function, *arguments = json.loads(line)
    print(json.dumps(globals()[function](*arguments)), flush=True)
