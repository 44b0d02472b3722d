"""The table or query that a database source reads."""

import csv
import warnings
from dataclasses import dataclass
from typing import Any, Self

import sqlalchemy as sa

from forge_dagster.core.errors import ErrorCode
from forge_dagster.core.table_names import find_name
from forge_dagster.core.wording import suggest
from forge_dagster.ingest.fetch_spec import DatabaseSettings
from forge_dagster.ingest.fetching.cursor import Cursor
from forge_dagster.ingest.fetching.reader import FetchError


@dataclass(frozen=True)
class Relation:
    """Something to select from, with what the database's catalog says about it. Of a query it says nothing."""

    from_clause: sa.FromClause
    #: The declared type of each column.
    types: dict[str, sa.types.TypeEngine[Any]]
    primary_key: list[str]

    @classmethod
    def find(cls, connection: sa.Connection, settings: DatabaseSettings) -> Self:
        if settings.query is not None:
            # SQLAlchemy would take :name for a parameter. The line break ends a comment in the last line.
            query = settings.query.strip().rstrip(";").replace(":", r"\:") + "\n"
            return cls(sa.text(query).columns().subquery("source_rows"), {}, [])
        inspector = sa.inspect(connection)
        schema, table = _find_table(inspector, settings)
        # SQLAlchemy warns of each type that it does not know.
        with warnings.catch_warnings(action="ignore", category=sa.exc.SAWarning):
            types = {column["name"]: column["type"] for column in inspector.get_columns(table, schema)}
        primary_key = inspector.get_pk_constraint(table, schema)["constrained_columns"]
        return cls(sa.table(table, schema=schema), types, primary_key)

    @property
    def without_rows(self) -> sa.Select[Any]:
        """The query whose result describes the columns."""
        return sa.select(sa.text("*")).select_from(self.from_clause).where(sa.false())

    def select(self, columns: list[sa.ColumnElement[Any]], cursor: Cursor | None) -> sa.Select[Any]:
        """Return the one statement that a fetch reads. That makes it see one snapshot."""
        query = sa.select(*columns).select_from(self.from_clause)
        if cursor is None or cursor.start is None:
            return query
        column: sa.ColumnElement[Any] = sa.column(cursor.column)
        return query.where(sa.or_(column >= sa.literal(cursor.start), column.is_(None)))


def _find_table(inspector: sa.Inspector, settings: DatabaseSettings) -> tuple[str | None, str]:
    """Return the schema and the name of a table or view. Case is ignored where no name has the same spelling."""
    *schemas, table = next(csv.reader([settings.table or ""], delimiter="."))
    schema = ".".join(schemas) or None
    if inspector.has_table(table, schema) and inspector.dialect.name != "sqlite":
        return schema, table
    what, name, known = "schema", schema or "", inspector.get_schema_names()
    if schema is None or (schema := find_name(schema, known)):
        what, name, known = "table", table, [*inspector.get_table_names(schema), *inspector.get_view_names(schema)]
        if found := find_name(table, known):
            return schema, found
    raise FetchError(
        f'The database has no {what} "{name}".',
        settings.at("table"),
        suggest(name, known),
        code=ErrorCode.UNKNOWN_NAME,
        fields={"table": settings.table or ""},
    )
