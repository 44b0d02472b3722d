"""Explains why a value does not convert to its column's type, and which setting or change would help."""

import json
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from forge_dagster.config.read_settings import EXCEL_DATE_FORMAT, ReadSettings
from forge_dagster.core import datatypes
from forge_dagster.core.datatypes import INSTANT, TEXT
from forge_dagster.core.errors import ColumnError, Location
from forge_dagster.core.quoting import literal
from forge_dagster.ingest.readers.cells import FileColumn
from forge_dagster.ingest.readers.table.rows import PLACEHOLDERS, Kind, kind_of
from forge_dagster.sql.casts import dates, numbers
from forge_dagster.sql.casts.values import Conventions, convert_cell_sql
from forge_dagster.sql.engine import Engine

_MAX_SHOWN_LENGTH = 80
_NO_OTHER_VALUE_TELLS = "No other value in the file tells which."


class _Diagnosis(NamedTuple):
    #: Completes the sentence 'The value in column "x" ...'.
    fault: str
    hint: str


def type_name(type_: str) -> str:
    """Return a type's name as users write it in forge.yaml."""
    return "timestamptz" if type_ == INSTANT else type_.lower()


@dataclass(frozen=True)
class BadValue:
    """A value of `column` that did not convert to `type_`. It is diagnosed with the same SQL that refused it."""

    engine: Engine
    text: str
    column: FileColumn
    type_: str
    settings: ReadSettings
    conventions: Conventions
    #: The amount as the file has it, if `text` is its plain number.
    written: str | None = None
    #: The fields that lead to it, if it lies inside a nested value.
    path: tuple[str, ...] = ()
    #: Whether it is on the line directly below the header.
    is_below_header: bool = False

    def error(self, location: Location) -> ColumnError:
        fault, hint = self._diagnose()
        if self.is_below_header and location.line and kind_of(self.text) is Kind.TEXT:
            hint += f" If this line is no row, such as one of units, set read: {{data_line: {location.line + 1}}}."
        rest = f'in column "{".".join([self.column.name, *self.path])}" {fault}.'
        return ColumnError(self.column.name, f'"{self._shown}" {rest}', location, hint, redacted=f"The value {rest}")

    @property
    def _shown(self) -> str:
        text = self.written or self.text
        if re.fullmatch(r"-?\d{1,30}e-\d\d?", text):
            # The workbook reader writes 1.25 as 125e-2, which the user would not recognise.
            text = format(Decimal(text), "f")
        return text if len(text) <= _MAX_SHOWN_LENGTH else f"{text[: _MAX_SHOWN_LENGTH - 3]}..."

    def _diagnose(self) -> _Diagnosis:
        if self.column.cell_type == TEXT and self.text.lower() in PLACEHOLDERS:
            nulls = json.dumps([*self.settings.nulls, self.text], ensure_ascii=False)
            hint = f"If it stands for a missing value, set read: {{nulls: {nulls}}}."
            return _Diagnosis(f"is not a valid {type_name(self.type_)}", hint)
        is_date = self.type_ in datatypes.TIMES
        if is_date and self._is_before_year_one():
            return self._before_year_one()
        if self.column.cell_type != TEXT:
            return self._inexact()
        return self._diagnose_date() if is_date else self._diagnose_other()

    def _inexact(self) -> _Diagnosis:
        fault = f"does not fit {type_name(self.type_)} exactly"
        return _Diagnosis(fault, "Mend the value, or declare a type that holds it.")

    def _is_before_year_one(self) -> bool:
        cell_type = self.column.cell_type
        cell = f"TRY_CAST({literal(self.text)} AS {cell_type})"
        value = convert_cell_sql(cell, cell_type, self.type_, self.settings, self.conventions, any_year=True)
        return self._holds(dates.is_before_year_one(value))

    def _before_year_one(self) -> _Diagnosis:
        fault = f"is not a {type_name(self.type_)}: it lies before the year 1"
        if self.type_ == INSTANT:
            fault += " in UTC"
        hint = "Mend the value, or declare the column as text."
        if self.column.cell_type == TEXT:
            hint += " If it stands for no date, list it in read: {nulls: [...]}."
        return _Diagnosis(fault, hint)

    def _diagnose_other(self) -> _Diagnosis:
        text, mark = literal(self.text), self.conventions.decimal
        fitting_marks = [other for other in numbers.DECIMAL_MARKS if self._holds(numbers.is_number(text, other))]
        if not fitting_marks or not datatypes.is_number(self.type_):
            return _Diagnosis(
                f"is not a valid {type_name(self.type_)}",
                "Mend the value, declare another type, or list it in read: {nulls: [...]}.",
            )
        if mark is None and not self._holds(numbers.is_number(text, None)):
            return _Diagnosis(
                "has either a decimal mark or a thousands separator",
                f'{_NO_OTHER_VALUE_TELLS} Set read: {{decimal: "."}} or read: {{decimal: ","}}.',
            )
        if mark and mark not in fitting_marks:
            return _Diagnosis(
                f'does not fit the file\'s decimal mark "{mark}"', "Mend the value, or set read: {decimal: ...}."
            )
        return self._inexact()

    def _diagnose_date(self) -> _Diagnosis:
        text, name = literal(self.text), type_name(self.type_)
        date_format, day_first = self.settings.date_pattern, self.conventions.day_first
        excel_serials = bool(self.conventions.serial)
        if day_first is None and not date_format and self._holds(dates.is_ambiguous(text)):
            example = "%d/%m/%Y" if "/" in self.text else "%d-%m-%Y"
            return _Diagnosis(
                "has either the day or the month first",
                f'{_NO_OTHER_VALUE_TELLS} Set read: {{date_format: "{example}"}}, or the same with %d and %m swapped.',
            )
        if not excel_serials and self._holds(dates.is_excel_serial(text)):
            return _Diagnosis(
                f"is a number, and no {name}",
                f"Mend it, or if it counts Excel's days, set read: {{date_format: {EXCEL_DATE_FORMAT}}}.",
            )
        if not date_format and self._holds(f"{dates.detect_day_first(text)} <> {literal(day_first)}"):
            return _Diagnosis(
                f"does not have the {'day' if day_first else 'month'} first, as an earlier date has",
                "Mend one of them, or set read: {date_format: ...}.",
            )
        timestamp = dates.parse_datetime(text, "TIMESTAMP", date_format, day_first, None, excel_serials=excel_serials)
        if not self._holds(f"{timestamp} IS NOT NULL"):
            return _Diagnosis(
                f"is not a {name}", "Mend the value, or set read: {date_format: ...} or read: {nulls: [...]}."
            )
        # It is a valid local time, so only its conversion to the column's type can have failed.
        if self.type_ == "DATE":
            return _Diagnosis("has a time of day", "Declare the column as timestamp.")
        return _Diagnosis(
            f"does not exist in {self.settings.timezone}",
            "The clocks skip it. Mend the value, or read: {timezone: ...}.",
        )

    def _holds(self, condition: str) -> bool:
        return bool(self.engine.value(f"SELECT {condition}"))
