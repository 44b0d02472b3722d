"""Appends deliveries to a source's raw table, each one whole or not at all."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import ErrorCode, ForgeError, Location, UnsupportedSchemaError
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.table_names import Namespace, find_name
from forge_dagster.core.tables import States, TableState, new_id
from forge_dagster.ingest.columns import ColumnLayout, default_to_text, type_of, with_source_columns
from forge_dagster.ingest.keys import has_repeated_keys, is_known_unique, validate_no_ties
from forge_dagster.ingest.large_csv import write_large_csv
from forge_dagster.ingest.notes import COLUMNS_NOTE, DELIVERY_COUNT_NOTE, UNIQUE_KEY_NOTE
from forge_dagster.ingest.queries import DELIVERY, RAW_COLUMNS
from forge_dagster.ingest.readers.batch import FILE_NUMBER, FileBatch
from forge_dagster.ingest.readers.cells import BAD_ROW_COLUMNS, LINE
from forge_dagster.ingest.readers.data_file import DataFile
from forge_dagster.ingest.readers.errors import NoShortcutError
from forge_dagster.ingest.spec import Source
from forge_dagster.ingest.splicing.errors import CannotSpliceError
from forge_dagster.sql.casts.values import exact_cast
from forge_dagster.sql.engine import Engine, empty_table_sql, values_sql
from forge_dagster.sql.writer import TableWriter, empty_state
from forge_dagster.store.column_limits import require_storable
from forge_dagster.store.records import Delivery

logger = logging.getLogger(__name__)

QUARANTINE_COLUMNS = {"delivery": "INTEGER", "file": TEXT, **BAD_ROW_COLUMNS}


def quarantine_table(source: str) -> str:
    """Return the name of the private table with a source's bad rows."""
    return Namespace.FORGE.table(f"quarantine_{source}")


def empty_raw_tables(source_name: str, source: Source, states: States) -> dict[str, TableState]:
    """Return the raw step's tables for a source without any delivery. They have its declared columns."""
    table, quarantine = Namespace.RAW.table(source_name), quarantine_table(source_name)
    raw = empty_state({**source.columns, **RAW_COLUMNS}, states.get(table))
    tables = {table: raw.with_notes({COLUMNS_NOTE: dict(source.columns), DELIVERY_COUNT_NOTE: 0})}
    if source.quarantines:
        tables[quarantine] = empty_state(QUARANTINE_COLUMNS, states.get(quarantine))
    return tables


def _origin(delivery: Delivery) -> dict[str, object]:
    """Return the values that all raw rows of a delivery share, by column."""
    return {"_file": delivery.path, "_arrived_at": delivery.arrived_at, DELIVERY: delivery.number}


class RowCounts(NamedTuple):
    accepted: int
    quarantined: int


class RawTableWriter:
    """Builds the next states of a raw table and of its quarantine table.

    It goes on from their `states`, or with `start_empty` from no rows. `withdrawn` holds the numbers of the deliveries
    that must not shape the source's columns. With `hide_keys`, no error shows the value of a key.
    """

    def __init__(
        self,
        engine: Engine,
        source_name: str,
        source: Source,
        states: States,
        withdrawn: Collection[int],
        *,
        start_empty: bool,
        hide_keys: bool,
    ) -> None:
        self._engine = engine
        self._source = source
        self._withdrawn = withdrawn
        self._hide_keys = hide_keys

        self._raw_table = Namespace.RAW.table(source_name)
        self._raw_writer = TableWriter(engine, self._raw_table, keeps_order=False)
        #: Even a table that starts empty keeps the field ids of this state.
        self._published_raw = states.get(self._raw_table)
        #: The rows so far, and their columns.
        self._raw = None if start_empty else self._published_raw
        self._layout = ColumnLayout.of(self._raw) if self._raw else ColumnLayout({}, {})
        #: Whether it is known that no two of them have the same key.
        self._has_unique_keys = self._raw is not None and is_known_unique(self._raw, source.key)

        self._quarantine_table = quarantine_table(source_name)
        self._quarantine_writer = TableWriter(engine, self._quarantine_table)
        quarantine = states.get(self._quarantine_table)
        if quarantine is None or start_empty:
            quarantine = empty_state(QUARANTINE_COLUMNS, quarantine)
        self._quarantine = quarantine

    def append(
        self, file: DataFile, delivery: Delivery, validate_row_count: Callable[[int], None] = lambda _: None
    ) -> RowCounts:
        """Add a file's rows. If this raises, as `validate_row_count` may, the tables stay as they were."""
        layout = self._layout_with(file, delivery)
        read_rows = None
        if self._withdrawn and (mixed := self._doubles_that_take_integers(file, layout)):
            # A withdrawn file must never get another refused, so text steps in where a DOUBLE would lose digits.
            read_rows = f"FROM {file.read(self._engine.materialize)}"
            too_large = [name for name in mixed if self._has_integer_beyond_double(name, file, read_rows)]
            layout = replace(layout, raw=layout.raw | dict.fromkeys(too_large, TEXT))
        old_rows = self._old_rows_in(layout)
        origin = ", ".join(f"{literal(value)} AS {name}" for name, value in _origin(delivery).items())
        select_list = f"{self._select_list(file, layout, is_withdrawn=delivery.number in self._withdrawn)}, {origin}"

        def write(rows: str) -> TableState:
            return self._raw_writer.append(replace(old_rows, files=()), f"SELECT {select_list} FROM ({rows})")

        new_rows = write(read_rows) if read_rows else self._splice(file, delivery, layout, old_rows)
        if new_rows is None:
            new_rows = file.read(write)
        has_unique_keys = self._validate_keys(new_rows, layout, delivery)
        quarantine = self._quarantine_with(file, delivery, new_rows.rows)
        validate_row_count(new_rows.rows)

        counts = RowCounts(accepted=new_rows.rows, quarantined=quarantine.rows - self._quarantine.rows)
        self._add(old_rows, new_rows, layout, has_unique_keys=has_unique_keys)
        self._quarantine = quarantine
        return counts

    def append_by_shortcut(self, deliveries: Sequence[Delivery], files: Sequence[DataFile]) -> list[int]:
        """Add one large file or a batch of small ones, and return their numbers of rows.

        They were opened `for_shortcut`. If this raises, the tables stay as they were.
        """
        first_delivery, first_file = deliveries[0], files[0]
        layout = self._layout_with(first_file, first_delivery)
        if self._withdrawn and (
            any(delivery.number in self._withdrawn for delivery in deliveries)
            or self._doubles_that_take_integers(first_file, layout)
        ):
            raise NoShortcutError
        old_rows = self._old_rows_in(layout)
        select_list = self._select_list(first_file, layout, is_withdrawn=False)
        if len(files) == 1:
            new_rows = write_large_csv(self._engine, self._raw_table, old_rows, first_file, select_list, first_delivery)
            row_counts = [new_rows.rows]
        else:
            batch = FileBatch(self._engine, files)
            new_rows = self._write_batch(batch, deliveries, select_list, old_rows)
            row_counts = batch.row_counts
        self._add(old_rows, new_rows, layout, has_unique_keys=self._validate_keys(new_rows, layout, first_delivery))
        return row_counts

    def finish(self, notes: Mapping[str, Any]) -> dict[str, TableState]:
        """Return the tables with these notes on the raw one, or no table if no file has had a header yet."""
        if self._raw is None or not self._layout.raw:
            return {}
        if self._has_unique_keys:
            notes = {**notes, UNIQUE_KEY_NOTE: list(self._source.key)}
        raw = replace(self._raw, notes={COLUMNS_NOTE: self._layout.raw, **notes})
        raw = with_source_columns(raw, self._layout.source, self._published_raw)
        # Even a delivery without rows changes the notes, and so makes a new state.
        if raw != self._raw:
            raw = self._raw_writer.compact(replace(raw, id=new_id()))
        tables = {self._raw_table: raw}
        if self._source.quarantines:
            tables[self._quarantine_table] = self._quarantine_writer.compact(self._quarantine)
        return tables

    def _add(self, old_rows: TableState, new_rows: TableState, layout: ColumnLayout, *, has_unique_keys: bool) -> None:
        self._raw = replace(new_rows, files=old_rows.files + new_rows.files)
        self._layout = layout
        if new_rows.rows:
            self._has_unique_keys = has_unique_keys and not old_rows.rows

    def _write_batch(
        self, batch: FileBatch, deliveries: Sequence[Delivery], select_list: str, raw: TableState
    ) -> TableState:
        """Return a state with just the rows of a batch."""
        columns = {FILE_NUMBER: "INTEGER", **{name: RAW_COLUMNS[name] for name in _origin(deliveries[0])}}
        origins = values_sql(columns, ([number, *_origin(each).values()] for number, each in enumerate(deliveries)))
        return self._raw_writer.append(
            replace(raw, files=()),
            f"SELECT {select_list}, origin.* FROM ({batch.rows_sql()}) JOIN ({origins}) origin USING ({FILE_NUMBER}) "
            f"ORDER BY {DELIVERY}, {LINE}",
        )

    def _layout_with(self, file: DataFile, delivery: Delivery) -> ColumnLayout:
        is_withdrawn = delivery.number in self._withdrawn
        layout = self._layout.with_file(file.columns, self._source.columns, delivery.path, is_withdrawn=is_withdrawn)
        try:
            require_storable(default_to_text(layout.raw))
        except UnsupportedSchemaError as error:
            raise error.at(Location(delivery.path)) from None
        return layout

    def _splice(self, file: DataFile, delivery: Delivery, layout: ColumnLayout, raw: TableState) -> TableState | None:
        """Return a state with just the file's rows, if it is Parquet whose pages can serve as they are."""
        path = file.unconverted_parquet
        if path is None or not all(
            type_ == type_of(name, layout.source) == type_of(name, layout.raw) for name, type_ in file.columns.items()
        ):
            return None
        # Only Parquet and large files need this package, which is slow to import.
        from forge_dagster.ingest.splicing.splicer import splice

        names = [find_name(name, layout.raw) or name for name in file.columns]
        try:
            data_file = splice(self._engine, self._raw_table, raw.fields, path, names, delivery)
        except CannotSpliceError as reason:
            logger.debug("A delivery of %s is written anew, since %s.", self._raw_table, reason)
            return None
        return TableState(raw.fields, raw.last_field_id, files=(data_file,))

    def _validate_keys(self, new_rows: TableState, layout: ColumnLayout, delivery: Delivery) -> bool:
        """Raise if it is unclear which of a file's rows wins a key. Return whether its keys were found to be unique."""
        source, rows = self._source, self._engine.scan(new_rows)
        if not new_rows.rows or not source.key or LINE in source.order_by:
            return False
        if not has_repeated_keys(self._engine, rows, source.key):
            return True
        validate_no_ties(self._engine, source, rows, list(layout.raw), delivery.path, hide_keys=self._hide_keys)
        return False

    def _select_list(self, file: DataFile, layout: ColumnLayout, *, is_withdrawn: bool) -> str:
        """Return the SQL that turns a row of the file into a row of the raw table, but for its delivery."""
        items = [LINE]
        for name in layout.raw:
            value = "NULL"
            if file_type := type_of(name, file.columns):
                value = layout.stored_value_sql(name, ident(name), file_type, is_withdrawn=is_withdrawn)
            items.append(f"{value} AS {ident(name)}")
        return ", ".join(items)

    def _doubles_that_take_integers(self, file: DataFile, layout: ColumnLayout) -> list[str]:
        """Return the raw DOUBLE columns that are to take BIGINT values, which is the one widening that can fail."""
        return [
            name
            for name, type_ in layout.raw.items()
            if type_ == "DOUBLE" and "BIGINT" in (type_of(name, file.columns), self._layout.raw.get(name))
        ]

    def _has_integer_beyond_double(self, name: str, file: DataFile, file_rows: str) -> bool:
        """Return whether a column has an integer that no DOUBLE holds, in the file or in the rows so far."""
        tables = [(file.columns, file_rows)]
        if self._raw:
            tables.append((self._layout.raw, self._engine.scan(self._raw)))
        loses_digits = f"{ident(name)} IS NOT NULL AND {exact_cast(ident(name), 'BIGINT', 'DOUBLE')} IS NULL"
        return any(
            type_of(name, columns) == "BIGINT" and self._engine.exists(f"FROM ({rows}) WHERE {loses_digits}")
            for columns, rows in tables
        )

    def _old_rows_in(self, layout: ColumnLayout) -> TableState:
        """Return the rows so far in a new layout. They are only rewritten if a type has changed."""
        state = empty_state({**default_to_text(layout.raw), **RAW_COLUMNS}, self._raw or self._published_raw)
        if self._raw is None:
            return state
        source_is_retyped = any(type_ and layout.source[name] != type_ for name, type_ in self._layout.source.items())
        if set(self._raw.fields) <= set(state.fields) and not source_is_retyped:
            return replace(state, files=self._raw.files)
        values = [f"{self._old_value_sql(name, layout)} AS {ident(name)}" for name in layout.raw]
        rows = f"SELECT {', '.join([*values, *RAW_COLUMNS])} FROM ({self._engine.scan(self._raw)})"
        return self._raw_writer.append(state, rows)

    def _old_value_sql(self, name: str, layout: ColumnLayout) -> str:
        """Return SQL that converts a column of the rows so far to a new layout."""
        old_type = self._layout.raw.get(name)
        if old_type is None:
            return "NULL"
        directly = layout.stored_value_sql(name, ident(name), old_type, is_withdrawn=True)
        source_type = type_of(name, self._layout.source)
        if not self._withdrawn or source_type is None:
            return directly
        as_in_source = f"CAST({ident(name)} AS {source_type})"
        by_way_of_source = layout.stored_value_sql(name, as_in_source, source_type, is_withdrawn=False)
        return f"if({DELIVERY} IN {literal(sorted(self._withdrawn))}, {directly}, {by_way_of_source})"

    def _quarantine_with(self, file: DataFile, delivery: Delivery, accepted_rows: int) -> TableState:
        """Return the quarantine table with the file's bad rows.

        Raise if it has no others, since the fault is then the file's or the declaration's.
        """
        if not file.bad_row_queries:
            return self._quarantine
        # The empty table gives the union its column names and types.
        queries = (empty_table_sql(BAD_ROW_COLUMNS), *file.bad_row_queries)
        table = self._engine.materialize(" UNION ALL ".join(f"FROM ({query})" for query in queries))
        bad_rows = f"FROM {table} ORDER BY line"
        if not accepted_rows and (first := self._engine.rows(f'SELECT line, "column", reason {bad_rows} LIMIT 1')):
            [(line, column, reason)] = first
            detail = f"Column {column}: {reason}" if column else reason
            raise ForgeError(
                f"Every row is bad. {detail}",
                Location(delivery.path, line),
                "Mend the file or the declaration.",
                code=ErrorCode.DELIVERY_REFUSED,
            )
        origin = f"{delivery.number} AS delivery, {literal(delivery.path)} AS file"
        return self._quarantine_writer.append(self._quarantine, f"SELECT {origin}, * {bad_rows}")
