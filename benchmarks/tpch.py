"""The CPU time of building the 22 TPC-H queries, as a ratio to running them all in plain DuckDB."""

import argparse
import json
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import peers
import tpch_workload as workload
from measure import FORGE, Command, median_cpu, print_table, run, write
from tools import Tool

#: Through these, the tools other than FORGE read the tables.
VIEWS = [f"CREATE OR REPLACE VIEW {table} AS FROM read_parquet('current/{table}.parquet')" for table in workload.TABLES]
#: Writes FORGE's results to files in one process, which is quicker than a `forge query` for each.
EXPORT = """
import sys, pyarrow.parquet, forge_dagster
project = forge_dagster.Project.open(".")
for name in sys.argv[1:]:
    pyarrow.parquet.write_table(project.query(f"FROM {name}"), f"{name}.parquet")
"""


def plain(queries: Mapping[str, str]) -> Tool:
    statements = VIEWS + [f"COPY ({sql}) TO '{name}.parquet'" for name, sql in queries.items()]
    script = f"import duckdb\nfor sql in {statements}: duckdb.execute(sql)\n"
    command: Command = [sys.executable, "plain.py"]
    return Tool("Plain DuckDB", {"plain.py": script}, command, command, "FROM '{folder}/{name}.parquet'")


def forge(queries: Mapping[str, str], change: workload.Change) -> Tool:
    files = {f"transforms/{name}.sql": sql for name, sql in queries.items()}
    files["forge.yaml"] = json.dumps({"name": "tpch", "sources": workload.sources(change)})
    return Tool("FORGE", files, [FORGE, "build"], [FORGE, "build"], "FROM '{folder}/{name}.parquet'")


def dbt(queries: Mapping[str, str]) -> Tool:
    files = peers.DBT_FILES | {f"models/{name}.sql": sql for name, sql in queries.items()}
    files["dbt_project.yml"] += f"on-run-start: {json.dumps(VIEWS)}\n"
    command = peers.dbt_build()
    return Tool("dbt-duckdb", files, command, command, "FROM main.{name}", "dbt.duckdb")


def sqlmesh(queries: Mapping[str, str]) -> Tool:
    files = dict(peers.SQLMESH_FILES)
    files["config.yaml"] += f"before_all: {json.dumps(VIEWS)}\n"
    for name, sql in queries.items():
        files[f"models/{name}.sql"] = f"MODEL (name tpch.{name}, kind FULL);\n{sql}"
    plan = peers.sqlmesh_plan()
    # SQLMesh does not see a new file, so it has to be told.
    return Tool("SQLMesh", files, plan, [*plan, "--restate-model", "tpch.*"], "FROM tpch.{name}", "mesh.duckdb")


def compare(folder: Path, tool: Tool, reference: Path, names: list[str]) -> None:
    """Exit unless the tool has plain DuckDB's rows. A fast build counts only then."""
    if tool.build[0] == FORGE:
        run(folder, sys.executable, "-c", EXPORT, *names)
    with duckdb.connect() as database:
        if tool.database:
            database.execute(f"ATTACH '{folder / tool.database}' (READ_ONLY); USE {Path(tool.database).stem}")
        for name in names:
            found = database.sql(f"{tool.result.format(folder=folder, name=name)} ORDER BY ALL").fetchall()
            expected = database.sql(f"FROM '{reference}/{name}.parquet' ORDER BY ALL").fetchall()
            if len(found) != len(expected) or not all(map(is_same_row, found, expected)):
                sys.exit(f"{tool.name} has other rows in {name} than plain DuckDB.")


def is_same_row(found: tuple[object, ...], expected: tuple[object, ...]) -> bool:
    """Return whether two rows are equal, but for the last digits of floats, which depend on the order of a sum."""
    return all(
        one == other or (isinstance(one, float) and isinstance(other, float) and math.isclose(one, other))
        for one, other in zip(found, expected, strict=True)
    )


def measure(scale: float, change_name: str, with_peers: bool) -> None:
    queries, change = workload.queries(), workload.CHANGES[change_name]
    reference, measured = plain(queries), [forge(queries, change)]
    if with_peers:
        measured += [dbt(queries), sqlmesh(queries)]
    with TemporaryDirectory() as temporary:
        root = write(Path(temporary), reference.files)
        workload.deliver(root, scale, change)
        folders = [write(root / str(index), tool.files) for index, tool in enumerate(measured)]
        costs = []
        for tool, folder in zip(measured, folders, strict=True):
            for data in ("landing", "current"):
                (folder / data).symlink_to(root / data)
            costs.append([run(folder, *tool.build).cpu])
        workload.deliver_change(root, change)
        baseline = median_cpu(root, *reference.build)
        for tool, folder, cost in zip(measured, folders, costs, strict=True):
            cost.append(run(folder, *tool.update).cpu)
            compare(folder, tool, root, list(queries))
    print(f"TPC-H at scale {scale:g}. Plain DuckDB took {baseline:.1f} CPU seconds.\n")
    rows = ([tool.name, *(seconds / baseline for seconds in cost)] for tool, cost in zip(measured, costs, strict=True))
    print_table(["", "First build", f"0.2% changed ({change_name})"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scale", type=float, nargs="+", help="At scale 1 there are 6 million line items.")
    parser.add_argument(
        "--change",
        choices=workload.CHANGES,
        default="scattered",
        help="scattered: orders from all over the key range are added and deleted, with their line items. "
        "appended: orders are added at the end of the range. dimensions: as scattered, and customers and parts change.",
    )
    parser.add_argument("--peers", action="store_true", help="Also install and measure dbt-duckdb and SQLMesh.")
    arguments = parser.parse_args()
    for scale in arguments.scale:
        measure(scale, arguments.change, arguments.peers)
