"""Converts the cells of a file to their types.

Some values can only be read once the file's *conventions* are known: `1.234` needs the decimal mark, and `03/04/2024`
the order of day and month. Each convention is taken from the first value that allows only one reading, and then holds
for the whole file. A value that needs one that the file never shows is refused, and not guessed.

Most files show their conventions early or need none, so the first attempt looks for them in the first rows only, and
converts the file in one pass. Only if that fails is the whole file searched, for conventions and then for bad values.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

from forge_dagster.config.read_settings import EXCEL_DATE_FORMAT
from forge_dagster.core import datatypes
from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import ColumnError, ForgeError, Location
from forge_dagster.core.quoting import ident, literal
from forge_dagster.ingest.readers.cells import LINE, FileColumn, OpenOptions, ParsedFile
from forge_dagster.ingest.readers.diagnosis import BadValue, type_name
from forge_dagster.ingest.readers.errors import UnreadableFileError
from forge_dagster.sql.casts import dates, numbers
from forge_dagster.sql.casts.values import Conventions, convert_cell_sql, trimmed_cell_sql
from forge_dagster.sql.engine import Engine, SqlError

T = TypeVar("T")
_ROWS_IN_FIRST_ATTEMPT = 2000


class FileConverter:
    """Converts one file. `types` holds the type that each column is to have, by the name of its cell.

    `recorded` holds the conventions that an earlier reading of the file has found. Settings overrule them.
    """

    def __init__(
        self, engine: Engine, parsed: ParsedFile, types: Mapping[str, str], options: OpenOptions, recorded: Conventions
    ) -> None:
        self._engine = engine
        self._parsed = parsed
        self._types = types
        self._label = options.label
        self._settings = options.settings
        self._quarantine = options.quarantine
        serial = recorded.serial or None
        if self._settings.date_format:
            serial = True if self._settings.date_format == EXCEL_DATE_FORMAT else None
        #: The conventions that are known so far. `run` adds to them.
        self.conventions = replace(recorded, decimal=self._settings.decimal or recorded.decimal, serial=serial)
        #: The queries for the rows that are left out. `run` adds to them.
        self.bad_row_queries = [parsed.bad_rows_sql] if parsed.bad_rows_sql else []

    def run(self, consume: Callable[[str], T]) -> T:
        """Call `consume` with the query for the converted rows, or raise for the first value that refuses the file."""
        try:
            return self._run_attempts(consume)
        except SqlError as error:
            if error.systemic:
                raise
            message = f"The file cannot be read: {error}"
            raise UnreadableFileError(message, Location(self._label), "Mend it, or deliver it again.") from None

    def _run_attempts(self, consume: Callable[[str], T]) -> T:
        rows = self._parsed.query
        self._detect_conventions(f"FROM ({rows}) LIMIT {_ROWS_IN_FIRST_ATTEMPT}")
        try:
            return consume(self._converted_rows_sql(rows))
        except SqlError as error:
            if error.systemic:
                raise
        self._detect_conventions(rows)
        self._raise_for_first_fatal_value()
        if self._quarantine:
            rows = self._set_bad_rows_aside(rows)
        return consume(self._converted_rows_sql(rows))

    def _detect_conventions(self, rows: str) -> None:
        """Take each convention that is still unknown from the first of these rows that shows it."""
        text_columns = [column for column in self._parsed.columns if column.cell_type == TEXT]
        date_cells = [self._trimmed(column) for column in text_columns if self._type(column) in datatypes.TIMES]
        number_cells = [
            self._trimmed(column)
            for column in text_columns
            if datatypes.is_number(self._type(column)) and not column.machine_numbers
        ]
        if date_cells and self.conventions.serial is None and not self._settings.date_format:
            # A stray number among dates is a mistake, so it takes a column whose first value is such a number.
            first_is_serial = ", ".join(f"arg_min({dates.is_excel_serial(cell)}, {LINE})" for cell in date_cells)
            if any(self._engine.rows(f"SELECT {first_is_serial} FROM ({rows})")[0]):
                self.conventions = replace(self.conventions, serial=True)
        if number_cells and self.conventions.decimal is None:
            mark = self._engine.value(_first_value_sql(list(map(numbers.detect_decimal_mark, number_cells)), rows))
            self.conventions = replace(self.conventions, decimal=mark)
        if date_cells and self.conventions.day_first is None:
            day_first = self._engine.value(_first_value_sql(list(map(dates.detect_day_first, date_cells)), rows))
            self.conventions = replace(self.conventions, day_first=day_first)

    def _converted_rows_sql(self, rows: str) -> str:
        """Return the query for the converted rows, which fails at the first value that does not convert."""
        values = [
            f"{self._value_sql(column, strict=self._may_fail(column))} AS {ident(column.name)}"
            for column in self._parsed.columns
        ]
        return f"SELECT {', '.join([*values, LINE])} FROM ({rows})"

    def _raise_for_first_fatal_value(self) -> None:
        columns = list(filter(self._may_fail, self._parsed.columns))
        if not columns:
            return
        cases = " ".join(
            f"WHEN {self._is_bad_sql(column)} AND {self._is_fatal_sql(column)} "
            f"THEN ({LINE}, {index}, {self._trimmed(column)}::TEXT)"
            for index, column in enumerate(columns)
        )
        if first := self._engine.value(f"SELECT min(CASE {cases} END) FROM ({self._parsed.query})"):
            line, index, text = first
            column = columns[index]
            bad_value = BadValue(
                self._engine, text, column, self._type(column), self._settings, self._conventions_for(column)
            )
            raise bad_value.error(Location(self._label, line))

    def _is_fatal_sql(self, column: FileColumn) -> str:
        """Return the condition that a bad value refuses its whole file, and does not just go to quarantine.

        That is so for a value that puts the file's conventions in doubt, since the other rows may then be misread.
        """
        if not self._quarantine:
            return "true"
        if column.cell_type != TEXT:
            return "false"
        type_, text = self._type(column), self._trimmed(column)
        if datatypes.is_number(type_) and not self._settings.decimal and not column.machine_numbers:
            under_any_mark = " OR ".join(numbers.is_number(text, mark) for mark in numbers.DECIMAL_MARKS)
            return f"({under_any_mark}) AND NOT {numbers.is_number(text, self.conventions.decimal)}"
        if type_ in datatypes.TIMES and not self._settings.date_pattern:
            if self.conventions.day_first is None:
                return dates.is_ambiguous(text)
            return f"{dates.detect_day_first(text)} <> {literal(self.conventions.day_first)}"
        return "false"

    def _set_bad_rows_aside(self, rows: str) -> str:
        """List each bad row with its first value that does not convert, and return the query for the other rows."""
        cases = []
        for column in filter(self._may_fail, self._parsed.columns):
            reason = f"The value does not convert to {type_name(self._type(column))} exactly."
            fault = f"[{literal(column.name)}, {column.cell}::TEXT, {literal(reason)}]"
            cases.append(f"WHEN {self._is_bad_sql(column)} THEN {fault}")
        if not cases:
            return rows
        with_faults = f"FROM (SELECT *, CASE {' '.join(cases)} END AS fault FROM ({rows}))"
        whole_row = ", ".join(f"{literal(column.name)}, {column.cell}::TEXT" for column in self._parsed.columns)
        self.bad_row_queries.append(
            f"SELECT {LINE}, fault[1], fault[2], fault[3], json_object({whole_row})::TEXT "
            f"{with_faults} WHERE fault IS NOT NULL"
        )
        return f"{with_faults} WHERE fault IS NULL"

    def _is_bad_sql(self, column: FileColumn) -> str:
        return f"({self._trimmed(column)} IS NOT NULL AND {self._value_sql(column)} IS NULL)"

    def _value_sql(self, column: FileColumn, *, strict: bool = False) -> str:
        conventions = self._conventions_for(column)
        try:
            return convert_cell_sql(
                column.cell, column.cell_type, self._type(column), self._settings, conventions, strict=strict
            )
        except ForgeError as error:
            message = f'Column "{column.name}": {error}'
            raise ColumnError(column.name, message, Location(self._label), code=error.code) from None

    def _conventions_for(self, column: FileColumn) -> Conventions:
        return replace(self.conventions, decimal=".") if column.machine_numbers else self.conventions

    def _trimmed(self, column: FileColumn) -> str:
        return trimmed_cell_sql(column.cell, column.cell_type, self._settings)

    def _type(self, column: FileColumn) -> str:
        return self._types[column.cell]

    def _may_fail(self, column: FileColumn) -> bool:
        return self._type(column) not in (TEXT, column.cell_type)


def _first_value_sql(expressions: list[str], rows: str) -> str:
    """Return the query for the first of these expressions that is not NULL, in the first row that has one."""
    return f"SELECT arg_min(coalesce({', '.join(expressions)}), {LINE}) FROM ({rows})"
