"""Adds deliveries to a raw table, each one whole or not at all."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from forge_dagster.datatypes import TEXT, common_type
from forge_dagster.engine.session import Engine, empty
from forge_dagster.engine.writer import Writer, blank
from forge_dagster.errors import ColumnError, ForgeError, Place
from forge_dagster.quoting import ident, idents, literal, same
from forge_dagster.readers.cells import BAD_COLUMNS, LINE
from forge_dagster.readers.file import DataFile
from forge_dagster.readers.values import strict_cast
from forge_dagster.sources.rows import DELIVERY, RAW_COLUMNS
from forge_dagster.specs.config import Source
from forge_dagster.store.records import Delivery
from forge_dagster.tables import TableState, find_name, new_id

#: A source's columns. One that has had no value so far has no type.
Columns = dict[str, str | None]
QUARANTINE_COLUMNS = {"delivery": "INTEGER", "file": TEXT, **BAD_COLUMNS}


def quarantine_table(source: str) -> str:
    return f"forge.quarantine_{source}"


def widened(known: Mapping[str, str | None], arriving: Mapping[str, str | None], label: str) -> Columns:
    """The source's columns once a file has brought these."""
    columns = dict(known)
    for written, type_ in arriving.items():
        name = find_name(written, columns) or written
        before = columns.get(name)
        columns[name] = common_type(before, type_) if before and type_ else before or type_
        if before and columns[name] is None:
            what = f'Column "{name}" is {type_} here, and was {before} in earlier deliveries.'
            raise ColumnError(name, what, Place(label), "Mend the file, or declare the column's type in forge.yaml.")
    return columns


def typed(columns: Mapping[str, str | None]) -> dict[str, str]:
    return {name: type_ or TEXT for name, type_ in columns.items()}


class Intake:
    """Starts from the `states` of its tables, or with `afresh` from no rows. With `discreet`, no error shows a key."""

    def __init__(
        self, engine: Engine, name: str, source: Source, states: Mapping[str, TableState], afresh: bool, discreet: bool
    ) -> None:
        table, self._aside = f"raw.{name}", quarantine_table(name)
        previous, bad = states.get(table), states.get(self._aside)
        self._bad = bad if bad and not afresh else blank(QUARANTINE_COLUMNS, bad)
        self._table = table
        self._engine, self._discreet = engine, discreet
        self._source = source
        self._writer = Writer(engine, table, keeps_order=False)
        self._last = previous
        self._state = None if afresh else previous
        self._columns: Columns = dict(self._state.notes["columns"]) if self._state else {}

    def take(self, file: DataFile, delivery: Delivery, vet: Callable[[int], None] = lambda _: None) -> tuple[int, int]:
        """Returns the numbers of rows taken and quarantined. `vet` may refuse the former."""
        columns = widened(self._columns, file.columns, delivery.path)
        columns = widened(columns, self._source.columns, delivery.path)
        state = self._reshaped(typed(columns))
        arrival = {"_file": delivery.path, "_arrived_at": delivery.arrived_at, DELIVERY: delivery.number}
        picks = [LINE, *(f"{literal(value)} AS {name}" for name, value in arrival.items())]
        for name, type_ in typed(columns).items():
            own = find_name(name, file.columns)
            held = own and file.columns[own]
            picks.append(f"{strict_cast(ident(name), held, type_, name) if held else 'NULL'} AS {ident(name)}")
        nothing = replace(state, files=())
        new = file.read(lambda rows: self._writer.append(nothing, f"SELECT {', '.join(picks)} FROM ({rows})"))
        if new.rows and self._source.key and LINE not in self._source.order_by:
            self._refuse_ties(self._engine.scan(new), list(columns), delivery.path)
        bad = self._quarantined(file, delivery, new.rows)
        vet(new.rows)
        left_out, self._bad, self._columns = bad.rows - self._bad.rows, bad, columns
        self._last = self._state = replace(new, files=state.files + new.files)
        return new.rows, left_out

    def _quarantined(self, file: DataFile, delivery: Delivery, taken: int) -> TableState:
        """Where no row is sound, the fault is the file's or the declaration's."""
        if not file.conversion.bad:
            return self._bad
        parts = " UNION ALL ".join(f"FROM ({rows})" for rows in (empty(BAD_COLUMNS), *file.conversion.bad))
        rows = f"FROM {self._engine.table(parts)} ORDER BY line"
        for line, column, reason in () if taken else self._engine.rows(f'SELECT line, "column", reason {rows} LIMIT 1'):
            what = f"Every row is bad. {f'Column {column}: ' if column else ''}{reason}"
            raise ForgeError(what, Place(delivery.path, line), "Mend the file or the declaration.")
        origin = f"{delivery.number} AS delivery, {literal(delivery.path)} AS file"
        return Writer(self._engine, self._aside).append(self._bad, f"SELECT {origin}, * {rows}")

    def finish(self, deliveries: int) -> dict[str, TableState]:
        """The tables after this many accepted deliveries. Even one without rows makes a new version."""
        if (state := self._state) is None or not self._columns:
            return {}
        notes = {"columns": self._columns, "deliveries": deliveries}
        tables = {
            self._table: state
            if state.notes == notes
            else self._writer.compact(replace(state, notes=notes, id=new_id()))
        }
        if self._source.on_invalid == "quarantine":
            tables[self._aside] = Writer(self._engine, self._aside).compact(self._bad)
        return tables

    def _reshaped(self, columns: Mapping[str, str]) -> TableState:
        """The rows so far under these columns. Only a changed type calls for rewriting them."""
        state = blank({**columns, **RAW_COLUMNS}, self._last)
        if self._state is None:
            return state
        before = self._state.columns
        if set(self._state.fields) <= set(state.fields):
            return replace(state, files=self._state.files)
        picks = (
            f"{strict_cast(ident(name), before[name], type_, name) if name in before else 'NULL'} AS {ident(name)}"
            for name, type_ in state.columns.items()
        )
        return self._writer.append(state, f"SELECT {', '.join(picks)} FROM ({self._engine.scan(self._state)})")

    def _refuse_ties(self, rows: str, columns: list[str], label: str) -> None:
        key, order = self._source.key, self._source.order_by
        repeated = self._engine.table(f"SELECT {idents(key)} FROM ({rows}) GROUP BY ALL HAVING count(*) > 1")
        rivals = f"SELECT r.* FROM ({rows}) r SEMI JOIN {repeated} k ON {same(key, 'r', 'k')}"
        if order:
            newest = ", ".join(f"{ident(name)} DESC NULLS LAST" for name in order)
            rivals = f"FROM ({rivals}) QUALIFY rank() OVER (PARTITION BY {idents(key)} ORDER BY {newest}) = 1"
        variants = f"SELECT {idents(columns)}, min({LINE}) AS {LINE} FROM ({rivals}) GROUP BY ALL"
        shown = ", ".join(f"{literal(name + ' = ')} || coalesce({ident(name)}::TEXT, 'NULL')" for name in key)
        groups = f"FROM ({variants}) GROUP BY {idents(key)} HAVING count(*) > 1"
        clashes = f"SELECT min({LINE}, 2), concat_ws(', ', {shown}) {groups}"
        for (first, second), value in self._engine.rows(f"{clashes} ORDER BY 1 LIMIT 1"):
            what = (
                f"This row has {'a key' if self._discreet else f'the key {value}'} like line {first}, but other values."
            )
            hint = (
                "Add _line to order_by." if order else "Say which wins with order_by: a column, or _line for the last."
            )
            raise ForgeError(what, Place(label, second), hint)
