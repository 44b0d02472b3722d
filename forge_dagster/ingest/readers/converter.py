"""Converts a file's cells to their types, and says exactly why where it cannot."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from decimal import Decimal
from typing import TypeVar

from forge_dagster.config.read_settings import EXCEL_DATE_FORMAT, ReadSettings
from forge_dagster.core import datatypes
from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import ColumnError, ForgeError, Location
from forge_dagster.core.quoting import ident, literal
from forge_dagster.ingest.readers.cells import LINE, FileColumn, ParsedFile
from forge_dagster.sql.casts import dates, numbers
from forge_dagster.sql.casts.values import Conventions, convert_cell_sql, trimmed_cell_sql
from forge_dagster.sql.engine import Engine, SqlError

T = TypeVar("T")
_FIRST_ROWS = 2000
_NO_OTHER = "No other value in the file tells which."


def _name(type_: str) -> str:
    return "timestamptz" if type_ == datatypes.INSTANT else type_.lower()


class FileConverter:
    """`types` holds the type that each of the file's columns is to have, by its cell."""

    def __init__(
        self,
        engine: Engine,
        cells: ParsedFile,
        types: Mapping[str, str],
        label: str,
        settings: ReadSettings,
        known: Conventions,
        lenient: bool,
    ) -> None:
        self._lenient = lenient
        #: Queries for the rows that `run` has left out.
        self.bad_row_queries = [cells.bad_rows_sql] if cells.bad_rows_sql else []
        self._engine = engine
        self._cells = cells
        self._types = types
        self._label = label
        self._settings = settings
        serial = settings.date_format == EXCEL_DATE_FORMAT or (None if settings.date_format else known.serial)
        self.conventions = replace(known, decimal=settings.decimal or known.decimal, serial=serial)

    def run(self, consume: Callable[[str], T]) -> T:
        """Hand over the query for the converted rows, which fails at the first value that does not convert.

        Most files show their conventions early or never need one, so the rest is searched only after a failure.
        """
        try:
            self.settle(f"FROM ({self._cells.query}) LIMIT {_FIRST_ROWS}")
            try:
                return consume(self._query(self._cells.query))
            except SqlError as error:
                if error.systemic:
                    raise
            self.settle(self._cells.query)
            if refusal := self._first_refusal():
                raise refusal
            return consume(self._query(self._without_bad_rows() if self._lenient else self._cells.query))
        except SqlError as error:
            if error.systemic:
                raise
            raise ForgeError(
                f"The file cannot be read: {error}", Location(self._label), "Mend it, or deliver it again."
            ) from None

    def settle(self, rows: str) -> None:
        """Take each open convention from the first value that shows it."""
        texts = [
            (self.present(c), self._types[c.cell], c.machine_numbers)
            for c in self._cells.columns
            if c.cell_type == TEXT
        ]
        signs = {
            "decimal": [
                numbers.detect_decimal_mark(text)
                for text, type_, plain in texts
                if datatypes.is_number(type_) and not plain
            ],
            "day_first": [dates.detect_day_first(text) for text, type_, _ in texts if type_ in datatypes.TIMES],
        }
        times = [text for text, type_, _ in texts if type_ in datatypes.TIMES]
        if times and self.conventions.serial is None and not self._settings.date_format:
            # A stray number among dates is a mistake, so it takes a column that starts with one.
            firsts = ", ".join(f"arg_min({dates.is_excel_serial(text)}, {LINE})" for text in times)
            if any(self._engine.rows(f"SELECT {firsts} FROM ({rows})")[0]):
                self.conventions = replace(self.conventions, serial=True)
        for name, shown in signs.items():
            if shown and getattr(self.conventions, name) is None:
                first = f"SELECT arg_min(coalesce({', '.join(shown)}), {LINE}) FROM ({rows})"
                self.conventions = replace(self.conventions, **{name: self._engine.value(first)})

    def present(self, column: FileColumn) -> str:
        return trimmed_cell_sql(column.cell, column.cell_type, self._settings)

    def value(self, column: FileColumn, type_: str, strict: bool = False, any_year: bool = False) -> str:
        conventions = replace(self.conventions, decimal=".") if column.machine_numbers else self.conventions
        try:
            return convert_cell_sql(column.cell, column.cell_type, type_, self._settings, conventions, strict, any_year)
        except ForgeError as error:
            raise ColumnError(column.name, f'Column "{column.name}": {error}', Location(self._label)) from None

    def refuses(self, column: FileColumn, type_: str) -> str:
        return f"({self.present(column)} IS NOT NULL AND {self.value(column, type_)} IS NULL)"

    def _may_fail(self, column: FileColumn) -> bool:
        return self._types[column.cell] not in (TEXT, column.cell_type)

    def _query(self, rows: str) -> str:
        picks = [
            f"{self.value(column, self._types[column.cell], self._may_fail(column))} AS {ident(column.name)}"
            for column in self._cells.columns
        ]
        return f"SELECT {', '.join([*picks, LINE])} FROM ({rows})"

    def _without_bad_rows(self) -> str:
        """Each is listed with its first value that does not convert."""
        columns = self._cells.columns
        cases = " ".join(
            f"WHEN {self.refuses(c, type_)} THEN [{literal(c.name)}, {c.cell}::TEXT, "
            f"{literal(f'The value does not convert to {_name(type_)} exactly.')}]"
            for c, type_ in ((c, self._types[c.cell]) for c in columns if self._may_fail(c))
        )
        if not cases:
            return self._cells.query
        row = ", ".join(f"{literal(column.name)}, {column.cell}::TEXT" for column in columns)
        judged = f"FROM (SELECT *, CASE {cases} END AS fault FROM ({self._cells.query}))"
        self.bad_row_queries.append(
            f"SELECT {LINE}, fault[1], fault[2], fault[3], json_object({row})::TEXT {judged} WHERE fault IS NOT NULL"
        )
        return f"{judged} WHERE fault IS NULL"

    def _spoils_file(self, column: FileColumn) -> str:
        """The condition that a refused value refuses its file. One that puts the file's conventions in doubt always
        does, since the other rows may then be misread.
        """
        type_, text, known = self._types[column.cell], self.present(column), self.conventions
        if not self._lenient:
            return "true"
        if (
            column.cell_type == TEXT
            and datatypes.is_number(type_)
            and not (self._settings.decimal or column.machine_numbers)
        ):
            either = " OR ".join(numbers.is_number(text, mark) for mark in numbers.DECIMAL_MARKS)
            return f"({either}) AND NOT {numbers.is_number(text, known.decimal)}"
        if column.cell_type == TEXT and type_ in datatypes.TIMES and not self._settings.date_pattern:
            if known.day_first is None:
                return dates.is_ambiguous(text)
            return f"{dates.detect_day_first(text)} <> {literal(known.day_first)}"
        return "false"

    def _first_refusal(self) -> ForgeError | None:
        columns = [column for column in self._cells.columns if self._may_fail(column)]
        cases = " ".join(
            f"WHEN {self.refuses(column, self._types[column.cell])} AND {self._spoils_file(column)} "
            f"THEN ({LINE}, {index}, {self.present(column)}::TEXT)"
            for index, column in enumerate(columns)
        )
        found = columns and self._engine.value(f"SELECT min(CASE {cases} END) FROM ({self._cells.query})")
        if not found:
            return None
        line, index, value = found
        problem, hint = self._diagnosis(columns[index], literal(value))
        value = format(Decimal(value), "f") if re.fullmatch(r"-?\d{1,30}e-\d\d?", value) else value
        shown = value if len(value) <= 80 else f"{value[:77]}..."
        name, location = columns[index].name, Location(self._label, line)
        what, discreet = (f'{text} in column "{name}" {problem}.' for text in (f'"{shown}"', "The value"))
        return ColumnError(name, what, location, hint, discreet)

    def _diagnosis(self, column: FileColumn, text: str) -> tuple[str, str]:
        type_ = self._types[column.cell]
        name = _name(type_)
        inexact = f"does not fit {name} exactly", "Mend the value, or declare a type that holds it."
        if type_ in datatypes.TIMES and self._is_before_year_one(column, text):
            hint = "Mend the value, or declare the column as text."
            if column.cell_type == TEXT:
                hint += " If it stands for no date, list it in read: {nulls: [...]}."
            return f"is not a {name}: it lies before the year 1{' in UTC' if type_ == datatypes.INSTANT else ''}", hint
        if column.cell_type != TEXT:
            return inexact
        if type_ in datatypes.TIMES:
            return self._time_diagnosis(text, name)
        fits = [mark for mark in numbers.DECIMAL_MARKS if self._holds(numbers.is_number(text, mark))]
        if not (fits and datatypes.is_number(type_)):
            return f"is not a valid {name}", "Mend the value, declare another type, or list it in read: {nulls: [...]}."
        mark = "." if column.machine_numbers else self.conventions.decimal
        if mark is None and not self._holds(numbers.is_number(text, None)):
            hint = f'{_NO_OTHER} Set read: {{decimal: "."}} or read: {{decimal: ","}}.'
            return "has either a decimal mark or a thousands separator", hint
        if mark and mark not in fits:
            return f'does not fit the file\'s decimal mark "{mark}"', "Mend the value, or set read: {decimal: ...}."
        return inexact

    def _is_before_year_one(self, column: FileColumn, text: str) -> bool:
        cell = replace(column, cell=f"TRY_CAST({text} AS {column.cell_type})")
        return self._holds(dates.is_before_year_one(self.value(cell, self._types[column.cell], any_year=True)))

    def _time_diagnosis(self, text: str, name: str) -> tuple[str, str]:
        date_format, day_first = self._settings.date_pattern, self.conventions.day_first
        if day_first is None and not date_format and self._holds(dates.is_ambiguous(text)):
            setting = "%d/%m/%Y" if "/" in text else "%d-%m-%Y"
            hint = f'{_NO_OTHER} Set read: {{date_format: "{setting}"}}, or the same with %d and %m swapped.'
            return "has either the day or the month first", hint
        if not (serial := bool(self.conventions.serial)) and self._holds(dates.is_excel_serial(text)):
            return (
                f"is a number, and no {name}",
                f"Mend it, or if it counts Excel's days, set read: {{date_format: {EXCEL_DATE_FORMAT}}}.",
            )
        if not date_format and self._holds(f"{dates.detect_day_first(text)} <> {literal(day_first)}"):
            order = "day" if day_first else "month"
            return (
                f"does not have the {order} first, as an earlier date has",
                "Mend one of them, or set read: {date_format: ...}.",
            )
        if not self._holds(
            f"{dates.parse_datetime(text, 'TIMESTAMP', date_format, day_first, None, serial)} IS NOT NULL"
        ):
            return f"is not a {name}", "Mend the value, or set read: {date_format: ...} or read: {nulls: [...]}."
        if name == "date":
            return "has a time of day", "Declare the column as timestamp."
        return (
            f"does not exist in {self._settings.timezone}",
            "The clocks skip it. Mend the value, or read: {timezone: ...}.",
        )

    def _holds(self, condition: str) -> bool:
        return bool(self._engine.value(f"SELECT {condition}"))
