"""Reads a table or a query from a database: all of it, or with a cursor only what may be new."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Protocol

import pyarrow as pa
import sqlalchemy as sa

from forge_dagster.core.errors import ErrorCode, require_extra
from forge_dagster.core.table_names import find_name
from forge_dagster.core.wording import suggest
from forge_dagster.ingest.fetch_spec import DatabaseSettings
from forge_dagster.ingest.fetching.any_database import DriverRows
from forge_dagster.ingest.fetching.connection import POSTGRES, Database
from forge_dagster.ingest.fetching.cursor import Cursor
from forge_dagster.ingest.fetching.extract import empty_table, require_distinct_names
from forge_dagster.ingest.fetching.reader import AddRows, FetchError, Reading, State
from forge_dagster.ingest.fetching.relation import Relation


class DatabaseRows(Protocol):
    """The rows of a relation, as one kind of database gives them."""

    @property
    def schema(self) -> pa.Schema:
        """The columns. One has the type null if only its values can tell."""

    def batches(self, cursor: Cursor | None) -> Iterator[pa.Table]:
        """Yield the rows from the cursor's start on, and advance the cursor over them."""


def open_rows(
    database: Database, connection: sa.Connection, relation: Relation, declared_types: Mapping[str, str]
) -> DatabaseRows:
    if database.backend != POSTGRES:
        return DriverRows(connection, relation)
    with require_extra("postgres", database.label):
        from forge_dagster.ingest.fetching.postgres import PostgresRows
    return PostgresRows(connection, relation, declared_types)


class DatabaseReader:
    """The `Reader` of a source with `database`. Without a cursor, `is_snapshot` says whether it deletes rows."""

    def __init__(
        self, settings: DatabaseSettings, root: Path, declared_types: Mapping[str, str], *, is_snapshot: bool
    ) -> None:
        self._settings = settings
        self._root = root
        self._declared_types = declared_types
        self._is_snapshot = is_snapshot

    def read(self, state: State | None, add: AddRows) -> Reading:
        database = Database.of(self._settings, self._root)
        with database.connect() as connection:
            with database.reporting_errors("refuses the query"):
                relation = Relation.find(connection, self._settings)
                rows = open_rows(database, connection, relation, self._declared_types)
            names = rows.schema.names
            require_distinct_names(names)
            basis = {"database": database.identity, "columns": sorted(names), "cursor": self._cursor_column(names)}
            cause = _why_state_is_void(state, basis) if state and self._settings.cursor else ""
            if cause:
                state = None
            cursor = Cursor(self._settings, column, state) if (column := self._cursor_column(names)) else None

            batches = _reporting_errors(database, rows.batches(cursor))
            add(next(batches, empty_table(rows.schema)))
            for batch in batches:
                add(batch)
        if cursor is None:
            return Reading({}, is_full=self._is_snapshot or state is None)
        return Reading({**basis, **cursor.state}, is_full=state is None, cause=cause, overlaps=cursor.overlaps)

    def _cursor_column(self, names: list[str]) -> str | None:
        wanted = self._settings.cursor
        if wanted is None:
            return None
        if found := find_name(wanted, names):
            return found
        raise FetchError(
            f'There is no column "{wanted}" to serve as the cursor.',
            self._settings.at("cursor"),
            suggest(wanted, names),
            code=ErrorCode.UNKNOWN_COLUMN,
            fields={"column": wanted},
        )


def _why_state_is_void(state: State, basis: State) -> str:
    """Return why the rows before the cursor's position cannot be trusted to be those that were fetched, or ""."""
    causes = {
        "cursor": "the cursor is another column",
        "database": "the URL names another database",
        # The earlier rows would lack a new column's values.
        "columns": "the columns have changed",
    }
    return next((cause for part, cause in causes.items() if state.get(part) != basis[part]), "")


def _reporting_errors(database: Database, batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Yield the batches. What goes wrong while they are stored is not laid to the database."""
    with database.reporting_errors("failed while it was read", may_quote_values=True):
        yield from batches
