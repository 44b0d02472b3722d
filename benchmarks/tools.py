"""The orders workload as a project for each tool: the same SQL and the same five checks."""

import sys
from dataclasses import dataclass

import peers
from measure import FORGE, Command
from orders import NOT_NULL, QUERIES, SOURCES, UNIQUE

_FILES = {name: f"read_parquet('{path}')" for name, path in SOURCES.items()}


@dataclass(frozen=True)
class Tool:
    """`build` brings the project up to date, or `update` does once a file has arrived.

    `result` is the query for the table {name} in {folder}, or in the DuckDB file `database`.
    """

    name: str
    files: dict[str, str]
    build: Command
    update: Command
    result: str
    database: str | None = None


def _queries(built: str, sources: dict[str, str] = _FILES) -> dict[str, str]:
    names = sources | {name: built.replace("NAME", name) for name in QUERIES}
    return {name: query.format(**names) for name, query in QUERIES.items()}


def plain() -> Tool:
    statements = [f"COPY ({query}) TO '{name}.parquet'" for name, query in _queries("'NAME.parquet'").items()]
    checks = [f"SELECT {c} FROM '{name}.parquet' GROUP BY {c} HAVING count(*) > 1" for name, c in UNIQUE.items()]
    checks += [f"FROM '{name}.parquet' WHERE {column} IS NULL" for name, column in NOT_NULL.items()]
    checks += [f"FROM 'valid_orders.parquet' v ANTI JOIN {_FILES['buyers']} b ON b.id = v.buyer"]
    script = f"import duckdb\nfor sql in {statements}: duckdb.execute(sql)\n"
    script += f"for sql in {checks}: assert not duckdb.execute(sql).fetchall()\n"
    command: Command = [sys.executable, "plain.py"]
    return Tool("Plain DuckDB", {"plain.py": script}, command, command, "FROM '{folder}/{name}.parquet'")


def spark_sql(master: str) -> Tool:
    """The same SQL, translated for Spark's own engine. It reads Parquet, and keeps no raw zone and no history."""
    import sqlglot

    names = {name: name for name in (*SOURCES, *QUERIES)}
    queries = {name: sqlglot.transpile(sql.format(**names), "duckdb", "spark")[0] for name, sql in QUERIES.items()}
    checks = [f"SELECT {c} FROM {name} GROUP BY {c} HAVING count(*) > 1" for name, c in UNIQUE.items()]
    checks += [f"SELECT * FROM {name} WHERE {column} IS NULL" for name, column in NOT_NULL.items()]
    checks += ["SELECT * FROM valid_orders v ANTI JOIN buyers b ON b.id = v.buyer"]
    conf = {"spark.ui.enabled": "false", "spark.driver.host": "127.0.0.1", "spark.sql.shuffle.partitions": "8"}
    script = (
        "import os\nos.environ['SPARK_LOCAL_IP'] = '127.0.0.1'\nfrom pyspark.sql import SparkSession\n"
        f"spark = SparkSession.builder.master({master!r}).config(map={conf}).getOrCreate()\n"
        f"for name, path in {SOURCES}.items(): spark.read.parquet(path).createTempView(name)\n"
        f"for name, sql in {queries}.items():\n"
        "    spark.sql(sql).write.parquet(name, 'overwrite'); spark.read.parquet(name).createTempView(name)\n"
        f"for sql in {checks}: assert spark.sql(sql).isEmpty()\n"
    )
    command: Command = [sys.executable, "translated.py"]
    return Tool("Spark SQL", {"translated.py": script}, command, command, "FROM '{folder}/{name}/*.parquet'")


def forge(engine: str = "{}") -> Tool:
    sources = "".join(f"  {name}: {{path: {path}}}\n" for name, path in SOURCES.items())
    files = {"forge.yaml": f"name: orders\nengine: {engine}\nsources:\n{sources}"}
    for name, query in _queries("NAME", {name: name for name in SOURCES}).items():
        expect = [f"{{{kind}: [{c[name]}]}}" for kind, c in (("unique", UNIQUE), ("not_null", NOT_NULL)) if name in c]
        expect += ["{references: {column: buyer, to: buyers.id}}"] * (name == "valid_orders")
        files |= {f"transforms/{name}.sql": query, f"transforms/{name}.yaml": f"expect: [{', '.join(expect)}]\n"}
    return Tool("FORGE", files, [FORGE, "build"], [FORGE, "build"], "FROM '{folder}/{name}.parquet'")


def dbt() -> Tool:
    files = {
        **peers.DBT_FILES,
        "tests/buyers.sql": f"FROM {{{{ ref('valid_orders') }}}} v ANTI JOIN {_FILES['buyers']} b ON b.id = buyer",
    }
    for name, query in _queries("{{ ref('NAME') }}").items():
        tests = [kind for kind, columns in (("unique", UNIQUE), ("not_null", NOT_NULL)) if name in columns]
        columns = f"[{{name: {(UNIQUE | NOT_NULL)[name]}, data_tests: {tests}}}]" if tests else "[]"
        files |= {f"models/{name}.sql": query, f"models/{name}.yml": f"models: [{{name: {name}, columns: {columns}}}]"}
    command = peers.dbt_build()
    return Tool("dbt-duckdb", files, command, command, "FROM main.{name}", "dbt.duckdb")


def sqlmesh() -> Tool:
    files = {
        **peers.SQLMESH_FILES,
        "audits/buyers.sql": "AUDIT (name buyers_exist);\n"
        f"SELECT v.* FROM @this_model v ANTI JOIN {_FILES['buyers']} b ON b.id = v.buyer",
    }
    for name, query in _queries("shop.NAME").items():
        kinds = (("unique_values", UNIQUE), ("not_null", NOT_NULL))
        audits = [f"{kind}(columns := ({columns[name]}))" for kind, columns in kinds if name in columns]
        audits += ["buyers_exist"] * (name == "valid_orders")
        declared = f", audits ({', '.join(audits)})" if audits else ""
        files[f"models/{name}.sql"] = f"MODEL (name shop.{name}, kind FULL{declared});\n{query}"
    plan = peers.sqlmesh_plan()
    # SQLMesh does not see a new file, so it has to be told.
    restate = [*plan, "--restate-model", "shop.valid_orders"]
    return Tool("SQLMesh", files, plan, restate, "FROM shop.{name}", "mesh.duckdb")
