"""Converts a file's cells to their types, and says exactly why where it cannot."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

from forge_dagster import datatypes
from forge_dagster.datatypes import TEXT
from forge_dagster.engine.session import Engine, SqlError
from forge_dagster.errors import ColumnError, ForgeError, Place
from forge_dagster.quoting import ident, literal
from forge_dagster.readers import dates, numbers
from forge_dagster.readers.cells import LINE, Cells, Column
from forge_dagster.readers.values import Conventions, converted, present
from forge_dagster.specs.config import ReadSettings

T = TypeVar("T")
_FIRST_ROWS = 2000
_NO_OTHER = "No other value in the file tells which."


class Conversion:
    """`types` holds the type that each of the file's columns is to have, by its cell."""

    def __init__(
        self,
        engine: Engine,
        cells: Cells,
        types: Mapping[str, str],
        label: str,
        settings: ReadSettings,
        known: Conventions,
    ) -> None:
        self._engine = engine
        self._cells = cells
        self._types = types
        self._label = label
        self._settings = settings
        self.conventions = replace(known, decimal=settings.decimal or known.decimal)

    def run(self, consume: Callable[[str], T]) -> T:
        """Hand over the query for the converted rows, which fails at the first value that does not convert.

        Most files show their conventions early or never need one, so the rest is searched only after a failure.
        """
        try:
            self.settle(f"FROM ({self._cells.query}) LIMIT {_FIRST_ROWS}")
            try:
                return consume(self._query())
            except SqlError as error:
                if error.systemic:
                    raise
            self.settle(self._cells.query)
            if refusal := self._first_refusal():
                raise refusal
            return consume(self._query())
        except SqlError as error:
            if error.systemic:
                raise
            raise ForgeError(
                f"The file cannot be read: {error}", Place(self._label), "Mend it, or deliver it again."
            ) from None

    def settle(self, rows: str) -> None:
        """Take each open convention from the first value that shows it."""
        texts = [(self.present(c), self._types[c.cell], c.plain) for c in self._cells.columns if c.held == TEXT]
        signs = {
            "decimal": [
                numbers.mark_shown(text) for text, type_, plain in texts if datatypes.is_number(type_) and not plain
            ],
            "day_first": [dates.day_first_shown(text) for text, type_, _ in texts if type_ in datatypes.TIMES],
        }
        for name, shown in signs.items():
            if shown and getattr(self.conventions, name) is None:
                first = f"SELECT arg_min(coalesce({', '.join(shown)}), {LINE}) FROM ({rows})"
                self.conventions = replace(self.conventions, **{name: self._engine.value(first)})

    def present(self, column: Column) -> str:
        return present(column.cell, column.held, self._settings)

    def value(self, column: Column, type_: str) -> str:
        conventions = replace(self.conventions, decimal=".") if column.plain else self.conventions
        try:
            return converted(column.cell, column.held, type_, self._settings, conventions)
        except ForgeError as error:
            raise ColumnError(column.name, f'Column "{column.name}": {error}', Place(self._label)) from None

    def refuses(self, column: Column, type_: str) -> str:
        return f"({self.present(column)} IS NOT NULL AND {self.value(column, type_)} IS NULL)"

    def _may_fail(self, column: Column) -> bool:
        return self._types[column.cell] not in (TEXT, column.held)

    def _query(self) -> str:
        picks = []
        for column in self._cells.columns:
            value = self.value(column, self._types[column.cell])
            if self._may_fail(column):
                refusal = f"if({self.present(column)} IS NULL, NULL, error('a value does not convert'))"
                value = f"coalesce({value}, {refusal})"
            picks.append(f"{value} AS {ident(column.name)}")
        return f"SELECT {', '.join([*picks, LINE])} FROM ({self._cells.query})"

    def _first_refusal(self) -> ForgeError | None:
        columns = [column for column in self._cells.columns if self._may_fail(column)]
        cases = " ".join(
            f"WHEN {self.refuses(column, self._types[column.cell])} "
            f"THEN ({LINE}, {index}, {self.present(column)}::TEXT)"
            for index, column in enumerate(columns)
        )
        found = columns and self._engine.value(f"SELECT min(CASE {cases} END) FROM ({self._cells.query})")
        if not found:
            return None
        line, index, value = found
        problem, hint = self._diagnosis(columns[index], literal(value))
        shown = value if len(value) <= 80 else f"{value[:77]}..."
        name, place = columns[index].name, Place(self._label, line)
        what, discreet = (f'{text} in column "{name}" {problem}.' for text in (f'"{shown}"', "The value"))
        return ColumnError(name, what, place, hint, discreet)

    def _diagnosis(self, column: Column, text: str) -> tuple[str, str]:
        type_ = self._types[column.cell]
        name = "timestamptz" if type_ == datatypes.INSTANT else type_.lower()
        inexact = f"does not fit {name} exactly", "Mend the value, or declare a type that holds it."
        if column.held != TEXT:
            return inexact
        if type_ in datatypes.TIMES:
            return self._time_diagnosis(text, name)
        fits = [mark for mark in numbers.MARKS if self._holds(numbers.is_number(text, mark))]
        if not (fits and datatypes.is_number(type_)):
            return f"is not a valid {name}", "Mend the value, declare another type, or list it in read: {nulls: [...]}."
        mark = "." if column.plain else self.conventions.decimal
        if mark is None and not self._holds(numbers.is_number(text, None)):
            hint = f'{_NO_OTHER} Set read: {{decimal: "."}} or read: {{decimal: ","}}.'
            return "has either a decimal mark or a thousands separator", hint
        if mark and mark not in fits:
            return f'does not fit the file\'s decimal mark "{mark}"', "Mend the value, or set read: {decimal: ...}."
        return inexact

    def _time_diagnosis(self, text: str, name: str) -> tuple[str, str]:
        date_format, day_first = self._settings.date_format, self.conventions.day_first
        if day_first is None and not date_format and self._holds(dates.is_ambiguous(text)):
            setting = "%d/%m/%Y" if "/" in text else "%d-%m-%Y"
            hint = f'{_NO_OTHER} Set read: {{date_format: "{setting}"}}, or the same with %d and %m swapped.'
            return "has either the day or the month first", hint
        if not self._holds(f"{dates.to_time(text, 'TIMESTAMP', date_format, day_first, None)} IS NOT NULL"):
            return f"is not a {name}", "Mend the value, or set read: {date_format: ...} or read: {nulls: [...]}."
        if name == "date":
            return "has a time of day", "Declare the column as timestamp."
        return (
            f"does not exist in {self._settings.timezone}",
            "The clocks skip it. Mend the value, or read: {timezone: ...}.",
        )

    def _holds(self, condition: str) -> bool:
        return bool(self._engine.value(f"SELECT {condition}"))
