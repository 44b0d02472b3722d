"""Turns a dbt source into a source that FORGE fetches, unless a seed stands for it."""

import re
from collections.abc import Iterable
from pathlib import Path

from forge_dagster.core.quoting import ident
from forge_dagster.dbt_import.context import Conversion
from forge_dagster.dbt_import.dialects import DUCKDB
from forge_dagster.dbt_import.draft import Dataset, Part
from forge_dagster.dbt_import.manifest import Node
from forge_dagster.dbt_import.report import CannotConvertError

#: The environment variable with the URL of the database that dbt read.
URL_VARIABLE = "DBT_DATABASE_URL"
#: The module of the imported project that reads dbt-duckdb's sources, since a DuckDB file is no database source.
DUCKDB_MODULE = "dbt_sources"

_DUCKDB_READER = '''\
"""Reads the sources as dbt-duckdb did. For those in a database, set the variable that they name to duckdb:///FILE."""

import os

import duckdb

#: Relative paths start here.
DBT_PROJECT = {folder!r}


def _from_database(variable, query):
    file = os.environ[variable].removeprefix("duckdb:///")
    with duckdb.connect(file, read_only=True) as connection:
        yield from _rows(connection, query)


def _from_files(query):
    with duckdb.connect() as connection:
        yield from _rows(connection, query)


def _rows(connection, query):
    connection.execute("SET file_search_path = ?", [DBT_PROJECT])
    batches = connection.sql(query).to_arrow_reader()
    yield batches.schema.empty_table()
    yield from batches
'''
_UNITS = {"minute": "m", "hour": "h", "day": "d"}


def convert_source(conversion: Conversion, node: Node) -> None:
    seed = conversion.manifest.seed_for(node)
    if seed:
        if (dataset := conversion.datasets.get(conversion.names.of(seed))) is None:
            raise CannotConvertError(f"The seed {seed.name} stands for it, and is left out. Bring that over first.")
        dataset.document(node)
    else:
        dataset = conversion.new_dataset(node)
        fetch_from_database(conversion, dataset, node)
    _add_freshness(conversion, dataset, node, is_seed=seed is not None)


def fetch_from_database(conversion: Conversion, dataset: Dataset, table: Node, query: str | None = None) -> None:
    """Make a dataset the source that reads a dbt source's table, or a query of it in the database's own SQL."""
    if conversion.queries.dialect != DUCKDB:
        origin = {"query": query} if query else {"table": table_setting(table)}
        dataset.url_variable = _url_variable(conversion, table)
        dataset.source = {"database": {"url_env": dataset.url_variable, **origin}}
        return
    settings = {**table.meta, **table.config, **(table.config.get("meta") or {})}
    if "plugin" in settings:
        raise CannotConvertError("A plugin of dbt-duckdb loads it. Declare it as a source of files or a function.")
    dataset.source = {"python": f"{DUCKDB_MODULE}:{_function_name(dataset)}", "mode": "snapshot"}
    if "external_location" in settings:
        dataset.duckdb_query = query or f"FROM {table.relation_name}"
        note = f"{DUCKDB_MODULE}.py fetches its files as dbt read them. forge source add would take in only new ones."
        conversion.note(dataset.node, [note])
    else:
        is_attached = conversion.manifest.main_database not in ("", table.database)
        dataset.url_variable = _variable_of_database(table) if is_attached else URL_VARIABLE
        dataset.duckdb_query = query or f"FROM {ident(table.schema_name)}.{ident(table.table)}"


def table_setting(node: Node) -> str:
    """Return a node's table as `database.table` takes it."""
    return ".".join(ident(part) if "." in part else part for part in (node.schema_name, node.table))


def duckdb_module(datasets: Iterable[Dataset], dbt_project: Path) -> str | None:
    """Return the code of `DUCKDB_MODULE`, if any source needs it."""
    functions = ""
    for dataset in datasets:
        if dataset.duckdb_query:
            reader = f"_from_database({dataset.url_variable!r}, " if dataset.url_variable else "_from_files("
            functions += f"\n\ndef {_function_name(dataset)}():\n    return {reader}{dataset.duckdb_query!r})\n"
    return _DUCKDB_READER.format(folder=str(dbt_project)) + functions if functions else None


def _function_name(dataset: Dataset) -> str:
    return "read_" + re.sub(r"\W", lambda match: f"_{ord(match[0])}_", dataset.name)


def _url_variable(conversion: Conversion, source: Node) -> str:
    """A URL names one database. So sources in several of them get a variable for each."""
    if len({node.database for node in conversion.manifest.of_kind("source")}) == 1:
        return URL_VARIABLE
    return _variable_of_database(source)


def _variable_of_database(source: Node) -> str:
    return re.sub(r"\W", "_", f"DBT_{source.database.upper()}_URL", flags=re.ASCII)


def _add_freshness(conversion: Conversion, dataset: Dataset, node: Node, is_seed: bool) -> None:
    limits = {
        key: limit for key in ("warn_after", "error_after") if (limit := node.freshness.get(key) or {}).get("count")
    }
    if not limits:
        return
    part, column = Part(node.unique_id, "freshness"), re.fullmatch(r'"?(\w+)"?(?:::\w+)?', node.loaded_at_field)
    if column is None or node.freshness.get("filter") or part in conversion.rejected:
        cause = conversion.rejected.get(part, "It needs a plain column of times, and no filter.")
        conversion.note(node, [f"Its freshness is left out. {cause} Add the expectation fresh to a transform."])
        return
    for key, limit in limits.items():
        fresh = {"column": column[1], "within": f"{limit['count']}{_UNITS[limit['period']]}"}
        aborts = key == "error_after" and not is_seed
        dataset.add("expect", {"fresh": fresh} if aborts else {"fresh": fresh, "severity": "warn"}, part)
    if "error_after" in limits and is_seed:
        conversion.note(node, ["Its freshness only warns, since a seed stands for it and gets no new rows."])
    elif "error_after" in limits:
        conversion.note(
            node, ["Its freshness is checked in every build, and error_after rejects rows that are too old."]
        )
