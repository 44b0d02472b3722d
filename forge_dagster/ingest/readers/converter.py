"""Converts the cells of a file to their types.

Most files show their conventions early or need none, so the first attempt looks for them in the first rows only, and
converts the file in one pass. Only if that fails is the whole file searched: for amounts as ledgers write them, for
conventions and then for bad values.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

from forge_dagster.core import datatypes
from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import ColumnError, ForgeError, Location
from forge_dagster.core.quoting import ident, literal
from forge_dagster.ingest.readers.amounts import find_amounts
from forge_dagster.ingest.readers.cells import LINE, FileColumn, OpenOptions, ParsedFile
from forge_dagster.ingest.readers.column_wise import for_each_column
from forge_dagster.ingest.readers.conventions import detect_conventions, known_conventions
from forge_dagster.ingest.readers.diagnosis import BadValue, type_name
from forge_dagster.ingest.readers.errors import UnreadableFileError
from forge_dagster.sql.casts import amounts, dates, nested, numbers
from forge_dagster.sql.casts.values import Conventions, bad_leaf_sql, convert_cell_sql, trimmed_cell_sql
from forge_dagster.sql.engine import Engine, SqlError

T = TypeVar("T")
ROWS_IN_FIRST_ATTEMPT = 2000


class FileConverter:
    """Converts one file. `types` holds the type that each column is to have, by its name.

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
        self._reads_amounts = not options.keeps_quarantined_rows
        #: The cell that holds each column's value as the file has it, by the column's name.
        self._written = {column.name: column.cell for column in parsed.columns}
        #: The currency of each column whose amounts have one. `run` adds to them.
        self.currencies: dict[str, str] = {}
        #: The conventions that are known so far. `run` adds to them.
        self.conventions = known_conventions(self._settings, recorded)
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

    def detect(self, rows: str, known: Mapping[int, Conventions], file_number: str = "0") -> dict[int, Conventions]:
        """Call `detect_conventions` on rows with this file's columns."""
        types = {column: self._type(column) for column in self._parsed.columns}
        return detect_conventions(self._engine, rows, types, self._settings, known, file_number)

    def detect_in_first_rows(self) -> None:
        self._detect_conventions(f"FROM ({self._parsed.query}) LIMIT {ROWS_IN_FIRST_ATTEMPT}")

    def lenient_values(self, names: Iterable[str]) -> dict[str, str]:
        """Return the SQL for those of some columns that are not nested. A value that does not convert is NULL."""
        wanted = set(names)
        columns = [each for each in self._parsed.columns if each.name in wanted]
        flat = [each for each in columns if not datatypes.nested_parts(self._type(each))[0]]
        if any(map(self._may_fail, flat)):
            self.detect_in_first_rows()
        return {column.name: self._value_sql(column) for column in flat}

    def converted_rows_sql(self, rows: str, *also: str) -> str:
        """Return the query for the converted rows with `_line` and `also`. It fails at the first bad value."""
        columns = self._parsed.columns
        rows, values = for_each_column(
            rows, columns, lambda column: self._value_sql(column, strict=self._may_fail(column))
        )
        named = [f"{value} AS {ident(column.name)}" for column, value in zip(columns, values, strict=True)]
        return f"SELECT {', '.join([*named, LINE, *also])} FROM ({rows})"

    def _run_attempts(self, consume: Callable[[str], T]) -> T:
        rows = self._parsed.query
        self.detect_in_first_rows()
        try:
            return consume(self.converted_rows_sql(rows))
        except SqlError as error:
            if error.systemic:
                raise
        self._rewrite_amounts()
        rows = self._parsed.query
        self._detect_conventions(rows)
        self._raise_for_first_fatal_value()
        if self._quarantine:
            rows = self._set_bad_rows_aside(rows)
        return consume(self.converted_rows_sql(rows))

    def _rewrite_amounts(self) -> None:
        """Give each number column that has amounts a second cell with plain numbers, and convert that instead."""
        parsed = self._parsed
        columns = [each for each in parsed.columns if each.cell_type == TEXT and datatypes.is_number(self._type(each))]
        found = (
            find_amounts(self._engine, parsed.query, columns, self._settings, self._label)
            if self._reads_amounts
            else []
        )
        if not found:
            return
        self.currencies = {each.column.name: each.currency for each in found if each.currency}
        plain = {each.column: replace(each.column, cell=f"{each.column.cell}_plain") for each in found}
        cells = ", ".join(f"{amounts.plain_number(self._trimmed(old))} AS {new.cell}" for old, new in plain.items())
        # Stored, since the conversion would repeat the rewriting wherever it uses the cell.
        table = self._engine.materialize(f"SELECT *, {cells} FROM ({parsed.query})")
        self._parsed = replace(
            parsed, query=f"FROM {table}", columns=[plain.get(each, each) for each in parsed.columns]
        )

    def _detect_conventions(self, rows: str) -> None:
        self.conventions = self.detect(rows, {0: self.conventions})[0]

    def _raise_for_first_fatal_value(self) -> None:
        columns = list(filter(self._may_fail, self._parsed.columns))
        if not columns:
            return
        rows, fatal_texts = for_each_column(self._parsed.query, columns, self._fatal_text_sql)
        cases = " ".join(
            f"WHEN {text} IS NOT NULL THEN ({LINE}, {index}, {text}, {self._written[column.name]}::TEXT)"
            for index, (column, text) in enumerate(zip(columns, fatal_texts, strict=True))
        )
        if first := self._engine.value(f"SELECT min(CASE {cases} END) FROM ({rows})"):
            line, index, text, written = first
            column = columns[index]
            bad_value = BadValue(
                self._engine, text, column, self._type(column), self._settings, self._conventions_for(column)
            )
            if column.cell != self._written[column.name]:
                bad_value = replace(bad_value, written=written.strip())
            if line - 1 == self._parsed.detected.get("header_line"):
                bad_value = replace(bad_value, is_below_header=True)
            raise (self._bad_leaf(bad_value, line) or bad_value).error(Location(self._label, line))

    def _bad_leaf(self, whole: BadValue, line: int) -> BadValue | None:
        """Return the plain value inside a nested one that does not convert."""
        column = whole.column
        if not nested.have_same_shape(column.cell_type, whole.type_):
            return None
        for leaves in nested.leaves_to_convert(column.cell, column.cell_type, whole.type_):
            text_sql = bad_leaf_sql(leaves, self._settings, whole.conventions)
            text = self._engine.value(f"SELECT min({text_sql}) FROM ({self._parsed.query}) WHERE {LINE} = {line}")
            if text is not None:
                leaf = replace(column, cell_type=leaves.value_type)
                conventions = replace(whole.conventions, decimal=".")
                return replace(
                    whole, text=text, column=leaf, type_=leaves.type_, conventions=conventions, path=leaves.path
                )
        return None

    def _fatal_text_sql(self, column: FileColumn) -> str:
        """Return SQL for the text of a value that refuses the file, which is NULL for any other."""
        return f"if({self._is_bad_sql(column)} AND {self._is_fatal_sql(column)}, {self._trimmed(column)}::TEXT, NULL)"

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
        columns = list(filter(self._may_fail, self._parsed.columns))
        if not columns:
            return rows
        rows, conditions = for_each_column(rows, columns, self._is_bad_sql)
        cases = []
        for column, is_bad in zip(columns, conditions, strict=True):
            reason = f"The value does not convert to {type_name(self._type(column))} exactly."
            cases.append(
                f"WHEN {is_bad} THEN [{literal(column.name)}, {self._written[column.name]}::TEXT, {literal(reason)}]"
            )
        cells = ", ".join(dict.fromkeys([*(column.cell for column in self._parsed.columns), *self._written.values()]))
        # The unnest keeps DuckDB from pushing a filter on the fault down, which would copy all of its conversions.
        with_faults = f"FROM (SELECT {cells}, {LINE}, unnest([CASE {' '.join(cases)} END]) AS fault FROM ({rows}))"
        whole_row = ", ".join(f"{literal(name)}, {cell}::TEXT" for name, cell in self._written.items())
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
        return self._types[column.name]

    def _may_fail(self, column: FileColumn) -> bool:
        return self._type(column) not in (TEXT, column.cell_type)
