"""Adds deliveries to a raw table, each one whole or not at all."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import ForgeError, Location, UnsupportedSchemaError
from forge_dagster.core.quoting import ident, idents, literal, same
from forge_dagster.core.tables import TableState, new_id
from forge_dagster.ingest.columns import (
    ColumnLayout,
    default_to_text,
    type_of,
    with_source_columns,
)
from forge_dagster.ingest.queries import DELIVERY, RAW_COLUMNS
from forge_dagster.ingest.readers.cells import BAD_ROW_COLUMNS, LINE
from forge_dagster.ingest.readers.data_file import DataFile
from forge_dagster.ingest.spec import Source
from forge_dagster.sql.casts.values import exact_cast
from forge_dagster.sql.engine import Engine, empty_table_sql
from forge_dagster.sql.writer import TableWriter, empty_state
from forge_dagster.store.column_limits import require_storable
from forge_dagster.store.records import Delivery

QUARANTINE_COLUMNS = {"delivery": "INTEGER", "file": TEXT, **BAD_ROW_COLUMNS}


def quarantine_table(source: str) -> str:
    return f"forge.quarantine_{source}"


class RawTableWriter:
    """Starts from the `states` of its tables, or with `afresh` from no rows. With `discreet`, no error shows a key.

    `withdrawn` holds the numbers of the deliveries that must not shape the source's columns.
    """

    def __init__(
        self,
        engine: Engine,
        name: str,
        source: Source,
        states: Mapping[str, TableState],
        withdrawn: Collection[int],
        *,
        afresh: bool,
        discreet: bool,
    ) -> None:
        table, self._aside = f"raw.{name}", quarantine_table(name)
        previous, bad = states.get(table), states.get(self._aside)
        self._bad = bad if bad and not afresh else empty_state(QUARANTINE_COLUMNS, bad)
        self._table = table
        self._engine, self._discreet = engine, discreet
        self._source, self._withdrawn = source, withdrawn
        self._writer = TableWriter(engine, table, keeps_order=False)
        self._previous = self._last = previous
        self._state = state = None if afresh else previous
        self._layout = ColumnLayout.of(state) if state else ColumnLayout({}, {})

    def append(
        self, file: DataFile, delivery: Delivery, vet: Callable[[int], None] = lambda _: None
    ) -> tuple[int, int]:
        """Returns the numbers of rows taken and quarantined. `vet` may refuse the former."""
        counts = delivery.number not in self._withdrawn
        layout = self._layout.with_file(file.columns, self._source.columns, delivery.path, is_withdrawn=not counts)
        try:
            require_storable(default_to_text(layout.raw))
        except UnsupportedSchemaError as error:
            raise error.at(Location(delivery.path)) from None
        rows = None
        if self._withdrawn and (mixed := self._integers_among_floats(file, layout)):
            rows = f"FROM {file.read(self._engine.materialize)}"
            layout = replace(layout, raw=layout.raw | dict.fromkeys(self._too_large(mixed, file, rows), TEXT))
        state = self._reshaped(layout)
        arrival = {"_file": delivery.path, "_arrived_at": delivery.arrived_at, DELIVERY: delivery.number}
        picks = [LINE, *(f"{literal(value)} AS {name}" for name, value in arrival.items())]
        for name in layout.raw:
            held = type_of(name, file.columns)
            picks.append(
                f"{layout.stored_value_sql(name, ident(name), held, counts) if held else 'NULL'} AS {ident(name)}"
            )

        def write(query: str) -> TableState:
            return self._writer.append(replace(state, files=()), f"SELECT {', '.join(picks)} FROM ({query})")

        new = write(rows) if rows else file.read(write)
        if new.rows and self._source.key and LINE not in self._source.order_by:
            self._refuse_ties(self._engine.scan(new), list(layout.raw), delivery.path)
        bad = self._quarantined(file, delivery, new.rows)
        vet(new.rows)
        left_out, self._bad, self._layout = bad.rows - self._bad.rows, bad, layout
        self._last = self._state = replace(new, files=state.files + new.files)
        return new.rows, left_out

    def _integers_among_floats(self, file: DataFile, layout: ColumnLayout) -> list[str]:
        """The raw table's DOUBLE columns that are to take BIGINT values, which is the one widening that can fail."""
        floats = (name for name, type_ in layout.raw.items() if type_ == "DOUBLE")
        return [name for name in floats if "BIGINT" in (type_of(name, file.columns), self._layout.raw.get(name))]

    def _too_large(self, names: list[str], file: DataFile, rows: str) -> list[str]:
        """Those of these columns that have an integer which no DOUBLE holds, in the file's `rows` or the old ones."""
        tables = [(file.columns, rows)]
        if self._state:
            tables.append((self._layout.raw, self._engine.scan(self._state)))

        def has_one(name: str, query: str) -> bool:
            lost = f"{ident(name)} IS NOT NULL AND {exact_cast(ident(name), 'BIGINT', 'DOUBLE')} IS NULL"
            return self._engine.exists(f"FROM ({query}) WHERE {lost}")

        return [
            name
            for name in names
            if any(type_of(name, columns) == "BIGINT" and has_one(name, query) for columns, query in tables)
        ]

    def _quarantined(self, file: DataFile, delivery: Delivery, taken: int) -> TableState:
        """Where no row is sound, the fault is the file's or the declaration's."""
        if not file.converter.bad_row_queries:
            return self._bad
        parts = " UNION ALL ".join(
            f"FROM ({rows})" for rows in (empty_table_sql(BAD_ROW_COLUMNS), *file.converter.bad_row_queries)
        )
        rows = f"FROM {self._engine.materialize(parts)} ORDER BY line"
        for line, column, reason in () if taken else self._engine.rows(f'SELECT line, "column", reason {rows} LIMIT 1'):
            message = f"Every row is bad. {f'Column {column}: ' if column else ''}{reason}"
            raise ForgeError(message, Location(delivery.path, line), "Mend the file or the declaration.")
        origin = f"{delivery.number} AS delivery, {literal(delivery.path)} AS file"
        return TableWriter(self._engine, self._aside).append(self._bad, f"SELECT {origin}, * {rows}")

    def finish(self, notes: Mapping[str, Any]) -> dict[str, TableState]:
        """The tables, with these notes on the raw one. Even a delivery without rows has made a new version."""
        if self._state is None or not self._layout.raw:
            return {}
        noted = replace(self._state, notes={"columns": self._layout.raw, **notes})
        noted = with_source_columns(noted, self._layout.source, self._previous)
        raw = self._state if noted == self._state else self._writer.compact(replace(noted, id=new_id()))
        tables = {self._table: raw}
        if self._source.on_invalid == "quarantine":
            tables[self._aside] = TableWriter(self._engine, self._aside).compact(self._bad)
        return tables

    def _reshaped(self, layout: ColumnLayout) -> TableState:
        """The rows so far in a new layout. Only a changed type calls for rewriting them."""
        state, old = empty_state({**default_to_text(layout.raw), **RAW_COLUMNS}, self._last), self._layout
        if self._state is None:
            return state
        is_retyped = any(type_ and layout.source[name] != type_ for name, type_ in old.source.items())
        if set(self._state.fields) <= set(state.fields) and not is_retyped:
            return replace(state, files=self._state.files)
        picks = [f"{self._converted(name, layout)} AS {ident(name)}" for name in layout.raw]
        rows = f"SELECT {', '.join([*picks, *RAW_COLUMNS])} FROM ({self._engine.scan(self._state)})"
        return self._writer.append(state, rows)

    def _converted(self, name: str, layout: ColumnLayout) -> str:
        """SQL for the values that a raw column has so far, in a new layout."""
        if (held := self._layout.raw.get(name)) is None:
            return "NULL"
        as_withdrawn = layout.stored_value_sql(name, ident(name), held, counts=False)
        if not self._withdrawn or (narrow := type_of(name, self._layout.source)) is None:
            return as_withdrawn
        as_counting = layout.stored_value_sql(name, f"CAST({ident(name)} AS {narrow})", narrow, counts=True)
        return f"if({DELIVERY} IN {literal(sorted(self._withdrawn))}, {as_withdrawn}, {as_counting})"

    def _refuse_ties(self, rows: str, columns: list[str], label: str) -> None:
        key, order = self._source.key, self._source.order_by
        repeated = self._engine.materialize(f"SELECT {idents(key)} FROM ({rows}) GROUP BY ALL HAVING count(*) > 1")
        rivals = f"SELECT r.* FROM ({rows}) r SEMI JOIN {repeated} k ON {same(key, 'r', 'k')}"
        if order:
            newest = ", ".join(f"{ident(name)} DESC NULLS LAST" for name in order)
            rivals = f"FROM ({rivals}) QUALIFY rank() OVER (PARTITION BY {idents(key)} ORDER BY {newest}) = 1"
        variants = f"SELECT {idents(columns)}, min({LINE}) AS {LINE} FROM ({rivals}) GROUP BY ALL"
        shown = ", ".join(f"{literal(name + ' = ')} || coalesce({ident(name)}::TEXT, 'NULL')" for name in key)
        groups = f"FROM ({variants}) GROUP BY {idents(key)} HAVING count(*) > 1"
        clashes = f"SELECT min({LINE}, 2), concat_ws(', ', {shown}) {groups}"
        for (first, second), value in self._engine.rows(f"{clashes} ORDER BY 1 LIMIT 1"):
            message = (
                f"This row has {'a key' if self._discreet else f'the key {value}'} like line {first}, but other values."
            )
            hint = (
                "Add _line to order_by." if order else "Say which wins with order_by: a column, or _line for the last."
            )
            raise ForgeError(message, Location(label, second), hint)
