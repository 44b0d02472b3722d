"""Suggests a type for each column of some files, for `forge source add`.

A build never guesses: an undeclared column of a CSV file is text. Here a column gets the narrowest type that holds
every one of its values exactly, for the user to review.
"""

from dataclasses import dataclass, field

from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.core import datatypes
from forge_dagster.core.datatypes import INSTANT, TEXT
from forge_dagster.ingest.readers.cells import FileColumn
from forge_dagster.ingest.readers.data_file import DataFile
from forge_dagster.sql.casts import dates, numbers
from forge_dagster.sql.casts.values import Conventions, convert_cell_sql, trimmed_cell_sql
from forge_dagster.sql.engine import Engine


@dataclass(frozen=True)
class _Values:
    """The distinct values of one column, in a temporary table whose column is named `v`."""

    engine: Engine
    table: str

    def any(self, condition: str) -> bool:
        return self.engine.exists(f"FROM {self.table} WHERE {condition}")

    def all(self, condition: str) -> bool:
        return not self.any(f"({condition}) IS NOT TRUE")

    def all_fit(self, type_: str, conventions: Conventions) -> bool:
        return self.all(f"{convert_cell_sql('v', TEXT, type_, ReadSettings(), conventions)} IS NOT NULL")


@dataclass
class TypeInference:
    """Collects the columns of several files, and widens their types as files are added."""

    engine: Engine
    #: Sentences about the columns that stay text because a file does not show how to read them.
    doubts: list[str] = field(default_factory=list)
    #: The first spelling and the type so far, by name in lower case. The type is None until a value has been seen.
    _columns: dict[str, tuple[str, str | None]] = field(default_factory=dict)
    #: The decimal mark of each file, from its first column that shows one.
    _decimal_marks: dict[str, str] = field(default_factory=dict)

    @property
    def columns(self) -> dict[str, str]:
        return {name: type_ or TEXT for name, type_ in self._columns.values()}

    def add(self, file: DataFile, label: str) -> None:
        for column in file.parsed.columns:
            name, earlier_type = self._columns.get(column.name.lower(), (column.name, None))
            type_ = self._infer(file, column, label)
            if earlier_type and type_:
                type_ = datatypes.common_type(earlier_type, type_) or TEXT
            self._columns[name.lower()] = name, type_ or earlier_type

    def _infer(self, file: DataFile, column: FileColumn, label: str) -> str | None:
        # A DOUBLE from JSON or a workbook is looked at again, since it may be an amount that a DECIMAL holds exactly.
        if column.cell_type != TEXT or column.inferred_type not in (TEXT, "DOUBLE"):
            return file.columns[column.name]
        trimmed = trimmed_cell_sql(column.cell, TEXT, ReadSettings())
        distinct = f"SELECT DISTINCT {trimmed} AS v FROM ({file.parsed.query}) WHERE v IS NOT NULL"
        values = _Values(self.engine, self.engine.materialize(distinct))

        if not values.any("true"):
            return None
        if values.all("lower(v) IN ('true', 'false')"):
            return "BOOLEAN"
        if values.any("regexp_full_match(v, '[-+]?0\\d+|\\+\\d+')"):
            # A leading zero or plus sign makes a code, such as a postcode or a phone number.
            return TEXT
        if values.all("regexp_full_match(v, '-?\\d+')"):
            return "BIGINT" if values.all_fit("BIGINT", Conventions()) else TEXT
        marks = [mark for mark in numbers.DECIMAL_MARKS if values.all(numbers.is_number("v", mark))]
        if len(marks) == 1 or (marks and column.machine_numbers):
            return self._infer_number(values, marks[0], column, label)
        if marks and values.any("regexp_matches(v, '[.,]')"):
            return self._stay_text(column, label, "its decimal mark is unclear. Declare it with read.decimal.")
        return self._infer_date(values, column, label)

    def _infer_number(self, values: _Values, mark: str, column: FileColumn, label: str) -> str:
        if not values.any(f"contains(v, '{mark}')") and not values.all("length(v) < 8"):
            # Long groups of three without a fraction are as likely an address or a code.
            return TEXT
        if not column.machine_numbers and mark != self._decimal_marks.setdefault(label, mark):
            return self._stay_text(column, label, "its decimal mark is not that of the other columns.")
        scale = self.engine.value(f"SELECT max(length(regexp_extract(v, '[{mark}](\\d*)', 1))) FROM {values.table}")
        # Many places, but no more digits than a DOUBLE has, are the mark of measurements and not of amounts.
        if scale > 6 and values.all("length(regexp_replace(v, '[eE].*|\\D', '', 'g').trim('0')) <= 17"):
            return "DOUBLE"
        for digits in (18, 38):
            type_ = f"DECIMAL({digits},{scale})"
            if scale <= digits and values.all_fit(type_, Conventions(decimal=mark)):
                return type_
        return "DOUBLE" if values.any("v ILIKE '%e%'") else TEXT

    def _infer_date(self, values: _Values, column: FileColumn, label: str) -> str:
        day_first = self.engine.value(f"SELECT min({dates.detect_day_first('v')}) FROM {values.table}")
        candidates = [INSTANT] if values.any(dates.has_offset("v")) else ["DATE", "TIMESTAMP"]
        for type_ in candidates:
            if values.all_fit(type_, Conventions(day_first=day_first)):
                return type_
        if day_first is None and values.all_fit("TIMESTAMP", Conventions(day_first=True)):
            return self._stay_text(column, label, "day and month may be swapped. Declare it with read.date_format.")
        return TEXT

    def _stay_text(self, column: FileColumn, label: str, reason: str) -> str:
        self.doubts.append(f'{label}: "{column.name}" stays text, as {reason}')
        return TEXT
