"""Compares the rows of each imported dataset with those of dbt's own table, so that a team can prove the move.

Columns are matched by name, whatever their case and order. The report has counts and names, and no values.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import duckdb
import pyarrow as pa

from forge_dagster.build.workspace import Workspace
from forge_dagster.core import datatypes
from forge_dagster.core.errors import ErrorCode, ForgeError, InvalidError, Location, redacted_text
from forge_dagster.core.quoting import ident
from forge_dagster.core.table_names import find_name
from forge_dagster.core.wording import format_list
from forge_dagster.dbt_import.manifest import Manifest, Node
from forge_dagster.dbt_import.names import Names
from forge_dagster.dbt_import.report import ComparisonReport, TableComparison
from forge_dagster.dbt_import.sources import table_setting
from forge_dagster.ingest.fetch_spec import DatabaseSettings
from forge_dagster.ingest.fetching.connection import Database
from forge_dagster.ingest.fetching.database import DatabaseReader
from forge_dagster.services.session import open_read_engine
from forge_dagster.sql import changes
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.value_comparison import added_and_removed_rows

_DUCKDB_SCHEME = "duckdb:///"
#: The option of the command that holds the URL, for errors.
_OPTION = Location("--compare")
#: Loads one of dbt's tables into the engine, and returns the query for its rows.
_Loader = Callable[[Engine, Node], str]


def compare_with_dbt(
    workspace: Workspace, dbt_project: Path, database: str, progress: Callable[[str], None]
) -> ComparisonReport:
    """Compare each model and seed. `database` is a URL, or the name of an environment variable that holds one."""
    manifest = Manifest.read(dbt_project)
    names, load = Names(manifest), _loader(database)
    states = workspace.store.ledger.head().states
    tables = []
    with open_read_engine(workspace) as engine:
        for node in sorted(manifest.of_kind("seed", "model", "snapshot"), key=names.of):
            result = TableComparison(names.of(node), table_setting(node), "skipped")
            if node.materialized == "ephemeral":
                result = replace(result, reason="dbt keeps no table of an ephemeral model")
            elif node.resource_type == "snapshot":
                result = replace(result, reason="a snapshot's earlier history is not carried")
            elif node.database != manifest.main_database:
                reason = f"its table is in another database, {node.database}"
                result = replace(result, status="failed", reason=reason)
            elif (name := find_name(result.dataset, states)) is None:
                result = replace(result, status="failed", reason="it is left out, or has not been built")
            else:
                progress(f"comparing {name}")
                try:
                    with engine.scratch():
                        result = _compare(engine, result, load(engine, node), engine.scan(states[name]))
                except ForgeError as error:
                    result = replace(result, status="failed", reason=redacted_text(error) or error.problems[0].message)
            tables.append(result)
    return ComparisonReport(tuple(tables))


def _loader(database: str) -> _Loader:
    """Return the way to read a database's tables. Raise if it cannot be reached at all."""
    is_variable = "://" not in database
    url = os.environ.get(database, "") if is_variable else database
    if url.startswith(_DUCKDB_SCHEME):
        file = Path(url.removeprefix(_DUCKDB_SCHEME))
        if not file.is_file():
            hint = "A path after duckdb:/// is relative, and one after duckdb://// is absolute."
            raise InvalidError(f"There is no database file {file}.", _OPTION, hint, code=ErrorCode.NOT_FOUND)
        return lambda engine, node: _load_from_duckdb(engine, file, node)

    def settings(table: str) -> DatabaseSettings:
        return DatabaseSettings.model_validate({"url_env" if is_variable else "url": database, "table": table})

    try:
        address = Database.of(settings("any"), Path.cwd())
    except ValueError:
        hint = "Write it as duckdb:///dev.duckdb or postgresql://user@host/db. Put one with a password into a variable."
        message = "This is neither a URL without a password nor the name of an environment variable."
        raise InvalidError(message, _OPTION, hint) from None
    with address.connect():
        return lambda engine, node: _load_from_database(engine, settings(table_setting(node)))


def _load_from_duckdb(engine: Engine, file: Path, node: Node) -> str:
    with engine.translate_errors(), duckdb.connect(file, read_only=True, config=dict(datatypes.OFFLINE)) as connection:
        connection.execute("SET TimeZone = 'UTC'")
        rows = connection.sql(f"FROM {ident(node.schema_name)}.{ident(node.table)}")
        return f"FROM {engine.load_arrow(rows.to_arrow_reader())}"


def _load_from_database(engine: Engine, settings: DatabaseSettings) -> str:
    batches: list[str] = []

    def add(batch: pa.Table) -> None:
        batches.append(f"FROM {engine.load_arrow(batch)}")

    DatabaseReader(settings, Path.cwd(), {}, is_snapshot=True).read(None, add)
    return " UNION ALL BY NAME ".join(batches)


def _compare(engine: Engine, result: TableComparison, theirs: str, ours: str) -> TableComparison:
    their_types = {name.lower(): type_ for name, type_ in engine.describe(theirs)}
    our_types = {name.lower(): type_ for name, type_ in engine.describe(ours)}
    result = replace(result, status="differs", rows=engine.count(ours))
    if unmatched := sorted(their_types.keys() ^ our_types.keys()):
        return replace(result, reason=f"only one side has the column {format_list(unmatched)}")
    types = {name: _common_type(type_, their_types[name]) for name, type_ in our_types.items()}
    casts = ", ".join(f"CAST({ident(name)} AS {type_}) AS {ident(name)}" for name, type_ in types.items())
    both = [engine.materialize(f"SELECT {casts} FROM ({rows})") for rows in (theirs, ours)]

    def count_differences(columns: dict[str, str]) -> list[int]:
        old, new = (f"SELECT {', '.join(map(ident, columns))} FROM {table}" for table in both)
        change = engine.materialize(changes.difference_sql(old, new, columns))
        return [engine.count(rows) for rows in added_and_removed_rows(engine, f"FROM {change}", columns)]

    only_ours, only_theirs = count_differences(types)
    if not only_ours and not only_theirs:
        return replace(result, status="equal")
    differing = [name for name, type_ in types.items() if any(count_differences({name: type_}))]
    reason = f"other values in {format_list(differing)}" if differing else "the same values, in other combinations"
    if only_ours != only_theirs:
        reason = "another number of rows"
    return replace(result, reason=reason, only_in_dbt=only_theirs, only_in_forge=only_ours)


def _common_type(ours: str, theirs: str) -> str:
    """Return a type in which values of both can be compared, and none that differ become equal."""
    if ours == theirs:
        return ours
    if ours in datatypes.TIMES and theirs in datatypes.TIMES:
        return datatypes.INSTANT
    if not datatypes.is_number(ours) or not datatypes.is_number(datatypes.storable_type(theirs)):
        return datatypes.TEXT
    if {ours, theirs} & {"FLOAT", "DOUBLE"}:
        return "DOUBLE"
    return f"DECIMAL(38,{max((datatypes.decimal_digits(each) or (0, 0))[1] for each in (ours, theirs))})"
