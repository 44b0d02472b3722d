"""`forge source add --database`: declares a table as a source, with the types and the key that the database has."""

import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from forge_dagster.cli.scaffold.source import NewSource, validate_name, write_declaration, yaml_type
from forge_dagster.core import datatypes
from forge_dagster.core.errors import InvalidError
from forge_dagster.core.wording import format_list
from forge_dagster.ingest.fetch_spec import DatabaseSettings
from forge_dagster.ingest.fetching.connection import Database
from forge_dagster.ingest.fetching.database import open_rows
from forge_dagster.ingest.fetching.extract import empty_table
from forge_dagster.ingest.fetching.relation import Relation
from forge_dagster.sql.engine import Engine
from forge_dagster.store.warehouse.base import Warehouse

#: The names of columns that tell when a row was last changed.
_LIKELY_CURSOR = re.compile("updated|modified|changed", re.IGNORECASE)


def add_database_source(root: Path, name: str, variable_or_url: str, table: str) -> NewSource:
    """Ask the database about a table, and add a source for it to forge.yaml. No row is read."""
    validate_name(root, name)
    given = {"url" if "://" in variable_or_url else "url_env": variable_or_url, "table": table}
    try:
        settings = DatabaseSettings.model_validate(given)
    except ValidationError as error:
        raise InvalidError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
    database = Database.of(settings, root)
    with database.connect() as connection, database.reporting_errors("refuses the query"):
        relation = Relation.find(connection, settings)
        schema = open_rows(database, connection, relation, {}).schema
    with Engine(Warehouse(root), reach=()) as engine:
        types = engine.columns(f"FROM {engine.load_arrow(empty_table(schema))}")

    columns = {
        column: yaml_type(datatypes.storable_type(type_))
        for column, type_ in types.items()
        if type_ != datatypes.UNTYPED
    }
    # Without a cursor, each fetch reads the whole table.
    declaration: dict[str, Any] = {"database": given, "mode": "snapshot"}
    if relation.primary_key:
        declaration["key"] = relation.primary_key
    write_declaration(root, name, declaration | {"columns": columns})
    doubts = []
    if untyped := [column for column in types if column not in columns]:
        doubts.append(f"The database names no type for {format_list(untyped)}. The values will decide.")
    if cursor := next(filter(_LIKELY_CURSOR.search, types), None):
        doubts.append(f"Each fetch reads all rows. To read only changes, remove mode and add cursor: {cursor}.")
    return NewSource([], columns, doubts, relation.primary_key)
