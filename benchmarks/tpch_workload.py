"""The TPC-H workload: its 22 queries, its data, and several ways in which that data can change.

The data is written in two forms. FORGE gets `landing/TABLE/`, with a first file and later a file of changed rows.
The other tools get `current/TABLE.parquet`, which always holds the whole table, so merging a change costs them nothing.
"""

import json
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import duckdb
import peers
from measure import FORGE, run

TABLES = ("region", "nation", "supplier", "customer", "part", "partsupp", "orders", "lineitem")
KEYS = {
    "orders": ["o_orderkey"],
    "lineitem": ["l_orderkey", "l_linenumber"],
    "customer": ["c_custkey"],
    "part": ["p_partkey"],
}

_PRINT_QUERIES = """
import json, pathlib, duckdb, duckdb_extension_tpch
[extension] = pathlib.Path(duckdb_extension_tpch.__file__).parent.rglob("*.duckdb_extension")
database = duckdb.connect(config={"autoinstall_known_extensions": False})
database.load_extension(str(extension))
print(json.dumps(database.sql("SELECT query_nr, query FROM tpch_queries()").fetchall()))
"""


def queries() -> dict[str, str]:
    """Return the queries by name, from DuckDB's tpch extension. As a package it exists only for an older DuckDB."""
    python = peers.install("tpch", "duckdb==1.5.5", "duckdb-extension-tpch==1.5.5") / "python"
    printed = subprocess.run([python, "-c", _PRINT_QUERIES], check=True, stdout=subprocess.PIPE).stdout
    return {f"q{number:02}": sql.strip().removesuffix(";") for number, sql in json.loads(printed)}


@dataclass(frozen=True)
class TableChange:
    """Conditions for the generated rows that a change adds, deletes and updates. No row meets two of them."""

    added: str = "false"
    deleted: str = "false"
    updated: str = "false"
    #: The new values of an updated row, as the list of a `REPLACE`.
    new_values: str = ""


def _drawn(key: str, lot: int) -> str:
    """Return the condition for one of 1,000 lots, each of which is scattered over all keys."""
    return f"hash({key}, 'lot') % 1000 = {lot}"


def _scattered(key: str) -> TableChange:
    return TableChange(added=_drawn(key, 0), deleted=_drawn(key, 1))


def _appended(key: str) -> TableChange:
    return TableChange(added=f"{key} > (SELECT max(o_orderkey) * 0.998 FROM 'generated/orders.parquet')")


def _updated(key: str, new_values: str) -> TableChange:
    return TableChange(updated=f"({_drawn(key, 0)} OR {_drawn(key, 1)})", new_values=new_values)


Change = Mapping[str, TableChange]
_SCATTERED = {"orders": _scattered("o_orderkey"), "lineitem": _scattered("l_orderkey")}
#: Each changes 0.2% of the rows of the tables that it names.
CHANGES: dict[str, Change] = {
    "scattered": _SCATTERED,
    "appended": {"orders": _appended("o_orderkey"), "lineitem": _appended("l_orderkey")},
    "dimensions": {
        **_SCATTERED,
        "customer": _updated("c_custkey", "(c_nationkey + 1) % 25 AS c_nationkey, -c_acctbal AS c_acctbal"),
        "part": _updated("p_partkey", "p_size % 50 + 1 AS p_size, 'Brand#23' AS p_brand"),
    },
}


def sources(change: Change) -> dict[str, dict[str, object]]:
    """Return the sources for forge.yaml. A table that changes has a key, and a column that marks deleted rows."""
    declared: dict[str, dict[str, object]] = {table: {"path": f"landing/{table}/*.parquet"} for table in TABLES}
    for table in change:
        declared[table] |= {"key": KEYS[table], "deleted_when": "is_deleted"}
    return declared


def deliver(folder: Path, scale: float, change: Change) -> None:
    """Generate the data, and deliver it as it is before the change."""
    run(folder, FORGE.with_name("tpchgen-cli"), "parquet", "--scale-factor", str(scale), "--output-dir", "generated")
    for table in TABLES:
        rows = f"FROM 'generated/{table}.parquet' WHERE NOT ({change.get(table, TableChange()).added})"
        _write(folder, f"current/{table}.parquet", rows)
        if table in change:
            _write(folder, f"landing/{table}/0.parquet", f"SELECT *, false AS is_deleted FROM ({rows})")
        else:
            (folder / "landing" / table).mkdir(parents=True)
            shutil.copy(folder / f"current/{table}.parquet", folder / f"landing/{table}/0.parquet")


def deliver_change(folder: Path, change: Change) -> None:
    """Deliver the changed rows to FORGE, and the changed tables to the other tools."""
    for table, rows in change.items():
        generated = f"'generated/{table}.parquet'"
        replace = f"REPLACE ({rows.new_values})" if rows.new_values else ""
        updated = f"SELECT * {replace} FROM {generated} WHERE {rows.updated}"
        others = f"FROM {generated} WHERE NOT ({rows.deleted} OR {rows.updated})"
        _write(folder, f"current/{table}.parquet", f"{others} UNION ALL {updated}")
        added_or_deleted = (
            f"SELECT *, {rows.deleted} AS is_deleted FROM {generated} WHERE {rows.added} OR {rows.deleted}"
        )
        _write(folder, f"landing/{table}/1.parquet", f"{added_or_deleted} UNION ALL SELECT *, false FROM ({updated})")


def _write(folder: Path, file: str, query: str) -> None:
    (folder / file).parent.mkdir(parents=True, exist_ok=True)
    with duckdb.connect(config={"file_search_path": str(folder)}) as database:
        database.sql(query).write_parquet(str(folder / file))
