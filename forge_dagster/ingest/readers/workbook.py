"""Reads one sheet of an xlsx, xls or ods workbook. A row's line is its number in the sheet.

Values become text cells, and the kinds of value that a column has had give its type. A formula gives the result that
is stored with it.
"""

import re
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Any

from forge_dagster.core import datatypes
from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import ForgeError, Location
from forge_dagster.core.table_names import find_name
from forge_dagster.core.wording import format_list, suggest
from forge_dagster.ingest.readers import limits
from forge_dagster.ingest.readers.cells import FileColumn, OpenOptions, ParsedFile, RowSpool
from forge_dagster.ingest.readers.errors import UnreadableFileError
from forge_dagster.ingest.readers.names import clean_column_names, declared_spellings
from forge_dagster.ingest.readers.sheets.archive import inspect_workbook
from forge_dagster.ingest.readers.sheets.base import Book, NeedsOpenpyxlError, SheetRow, from_serial
from forge_dagster.ingest.readers.table.footer import MAX_FOOTER_ROWS, Footer, find_footer, skipped_footer
from forge_dagster.ingest.readers.table.header import MAX_SAMPLE_LINES, find_header, headings, repeated_header_remark
from forge_dagster.ingest.readers.table.rows import Row
from forge_dagster.sql.casts.dates import EXCEL_SERIALS
from forge_dagster.sql.engine import Engine

#: The table is looked for in so many rows, not counting comments and those with a single cell.
_SAMPLE_ROWS = 200
#: The type of a column whose values have these Python types. Any other mix is text.
_INFERRED_TYPES = {
    frozenset([bool]): "BOOLEAN",
    frozenset([int]): "BIGINT",
    frozenset([float]): "DOUBLE",
    frozenset([int, float]): "DOUBLE",
    frozenset([date]): "DATE",
    frozenset([datetime]): "TIMESTAMP",
    frozenset([date, datetime]): "TIMESTAMP",
    frozenset([time]): "TIME",
}


def read_workbook(engine: Engine, path: Path, options: OpenOptions) -> ParsedFile:
    with _translate_errors(options.label), ExitStack() as stack:
        facts = inspect_workbook(path, options.label)
        # Each library is imported only for a workbook that needs it.
        if facts.kind == "xls":
            from forge_dagster.ingest.readers.sheets.xlrd_book import XlrdBook

            return _read_table(engine, XlrdBook(path, options.label), options)
        if not facts.needs_openpyxl:
            from forge_dagster.ingest.readers.sheets.calamine_book import CalamineBook

            with suppress(NeedsOpenpyxlError):
                return _read_table(engine, CalamineBook(path, options.label, facts), options)
        from forge_dagster.ingest.readers.sheets.openpyxl_book import OpenpyxlBook

        return _read_table(engine, OpenpyxlBook(path, options.label, facts, stack), options)


def _read_table(engine: Engine, book: Book, options: OpenOptions) -> ParsedFile:
    settings, label = options.settings, options.label
    sheet = _choose_sheet(book, options)
    rows = islice(book.rows(sheet), settings.first_line - 1, None)
    top = _take_sample(rows)
    width = min(max((len(values) for _, values in top), default=0), limits.MAX_COLUMNS)
    sample = list(_as_text_rows(top, width))
    if not sample:
        return ParsedFile.empty()
    header = find_header(sample, options.header_hints, settings, options.earlier_header_line)
    header.require_certain(label)
    header_line = header.row.line
    header_values = dict(top)[header_line]
    data_line = max(settings.data_line or 0, header_line + settings.header)

    def below_header(rows: Iterable[SheetRow]) -> Iterator[SheetRow]:
        return (row for row in rows if row[0] >= data_line)

    cells = [_to_text(value) or "" for value in header_values] if settings.header else header.row.cells
    body = _BodyReader(engine, options, headings(cells, options, header_line), header_line, book)
    # The last rows are held back until it is known which of them are a footer.
    held_back: deque[SheetRow] = deque()
    for line, values in below_header(chain(top, rows)):
        if not _is_blank(values):
            held_back.append((line, values))
        if len(held_back) > max(MAX_FOOTER_ROWS, settings.skip_footer or 0):
            body.add(*held_back.popleft())

    footer = Footer()
    first_rows = [row for row in sample if row.line >= data_line]
    tail = list(_as_text_rows(held_back, width))
    if settings.skip_footer:
        last_line = tail[-1].line if tail else header_line
        footer = skipped_footer(first_rows, tail, last_line, settings.skip_footer, Location(label, data_line))
    elif settings.skip_footer is None and tail:
        footer = find_footer(
            first_rows, tail, tail[-1].line, width, lambda: _as_text_rows(below_header(book.rows(sheet)), width)
        )
    for line, values in held_back:
        if footer.first_line is None or line < footer.first_line:
            body.add(line, values)
    return replace(
        body.finish(),
        detected={"sheet": sheet, **header.detected(settings), **footer.detected},
        remarks=[*header.remarks(sample, settings), *footer.remarks, *repeated_header_remark(body.repeated_headers)],
    )


def _take_sample(rows: Iterator[SheetRow]) -> list[SheetRow]:
    """Take the first rows that are not blank."""
    sample: list[SheetRow] = []
    wide_count = 0
    for line, values in rows:
        if not _is_blank(values):
            sample.append((line, values))
            wide_count += len(values) - values.count(None) > 1 and not str(values[0]).startswith("# ")
        if wide_count == _SAMPLE_ROWS or len(sample) == MAX_SAMPLE_LINES:
            break
    return sample


def _is_blank(values: list[Any]) -> bool:
    return all(value is None or (type(value) is str and not value.strip()) for value in values)


def _as_text_rows(rows: Iterable[SheetRow], width: int) -> Iterator[Row]:
    """Yield the rows that are not blank as a spreadsheet would save them as CSV, at least `width` cells wide."""
    next_line = None
    for line, values in rows:
        cells = [(_to_text(value) or "").strip() for value in values]
        if any(cells):
            yield Row(line, cells + [""] * (width - len(cells)), after_gap=line > (next_line or line))
            next_line = line + 1


@contextmanager
def _translate_errors(label: str) -> Iterator[None]:
    """Report any failure as a damaged file, since openpyxl has no error of its own for that.

    Its warnings are dropped. They are about what it does not read, such as styles.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (ForgeError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            # This comes from the machine, and not from the file.
            raise
        message = f"This is not a whole xlsx workbook ({type(error).__name__})."
        raise UnreadableFileError(message, Location(label), "Save it again as xlsx or CSV.") from None


def _choose_sheet(book: Book, options: OpenOptions) -> str:
    """Return the name of the sheet that is set, or else of the only visible one with content."""
    names = list(book.sheets)
    location, fields = Location(options.label), {"setting": "sheet"}
    if wanted := options.settings.sheet:
        if name := find_name(wanted, names):
            return name
        message = f'The workbook has no sheet "{wanted}".'
        raise UnreadableFileError(message, location, suggest(wanted, names), fields=fields)
    used = [name for name, is_visible in book.sheets.items() if is_visible and book.has_content(name)]
    if len(used) > 1:
        message = f"The workbook has several sheets with content: {format_list(used, 12)}."
        hint = f'Say which is meant, as in read: {{sheet: "{used[0]}"}}.'
        raise UnreadableFileError(message, location, hint, fields=fields)
    return used[0] if used else names[0]


def _to_text(value: Any) -> str | None:
    match value:
        case None | str():
            return value
        case bool():
            return str(value).lower()
        case float():
            return _float_to_text(value)
        case timedelta():
            sign = "-" if value.days < 0 else ""
            minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
            return f"{sign}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value)


def _float_to_text(value: float) -> str:
    """Return the digits that Excel means, which works with 15 of them.

    A short number with noise after those, such as the sum 0.30000000000000004, is written without the noise. A number
    of more than 15 whole digits has lost some. It gets an exponent, by which an exact type knows to refuse it.
    """
    text = repr(value)
    if len(text) <= 16 and "e" not in text and not value.is_integer():
        return text
    number = Decimal(f"{value:.15g}")
    if len(number.as_tuple().digits) > 12:
        number = Decimal(text).normalize()
    return format(number, "f" if -20 < number.adjusted() < 15 else "E")


class _BodyReader:
    """Turns the rows below the header into text cells."""

    def __init__(self, engine: Engine, options: OpenOptions, header: list[str], header_line: int, book: Book) -> None:
        self._options = options
        self._header = header
        self._location = Location(options.label, header_line)
        self._counts_from_1904 = book.counts_from_1904
        self._spool = RowSpool(engine)
        self._null_texts = {"", *options.settings.nulls}
        self._kinds_by_column: list[set[type]] = [set() for _ in header]

        names = declared_spellings(clean_column_names(header, self._location), options.declared_types)
        types = [options.declared_types.get(name, TEXT) for name in names]
        #: The positions of the columns that are declared as numbers, and as dates or timestamps.
        self._number_columns = {index for index, type_ in enumerate(types) if datatypes.is_number(type_)}
        self._date_columns = {index for index, type_ in enumerate(types) if type_ in datatypes.TIMES}

        may_repeat = options.settings.header and len(header) > 1 and not options.is_from_first_release
        self._header_cells = [name or None for name in header] if may_repeat else None
        #: The lines that repeat the header, and are left out.
        self.repeated_headers: list[int] = []

    def add(self, line: int, values: list[Any]) -> None:
        cells = [value if type(value) is str else self._to_cell(index, value) for index, value in enumerate(values)]
        if cells == self._header_cells:
            self.repeated_headers.append(line)
            return
        if len(values) > len(self._kinds_by_column):
            limits.validate_column_count(len(values), Location(self._options.label, line))
            self._kinds_by_column += [set() for _ in values[len(self._kinds_by_column) :]]
        for kinds, value in zip(self._kinds_by_column, values, strict=False):
            kind = type(value)
            if kind not in kinds and value is not None and not (kind is str and value.strip() in self._null_texts):
                kinds.add(kind)
        if not self._options.header_only:
            self._spool.add(line, cells)

    def finish(self) -> ParsedFile:
        return ParsedFile(self._spool.query(len(self._kinds_by_column)), self._columns())

    def _columns(self) -> list[FileColumn]:
        """Return the columns that have a name or a value."""
        kinds_by_column = self._kinds_by_column
        header = self._header + [""] * (len(kinds_by_column) - len(self._header))
        names = clean_column_names(header, self._location)
        return [
            FileColumn(
                name,
                f"c{index}",
                inferred_type=_INFERRED_TYPES.get(frozenset(kinds), TEXT) if kinds else None,
                machine_numbers=float in kinds and index not in self._number_columns,
            )
            for index, (name, kinds) in enumerate(zip(names, kinds_by_column, strict=True))
            if kinds or header[index].strip()
        ]

    def _to_cell(self, index: int, value: Any) -> str | None:
        if index in self._date_columns and type(value) in (int, float) and int(value) in EXCEL_SERIALS:
            return str(from_serial(value, counts_from_1904=self._counts_from_1904))
        if type(value) is int:
            return str(value)
        text = _to_text(value)
        if index in self._number_columns and type(value) is float and text and re.fullmatch(r"-?\d+\.\d+", text):
            # Text cells in the column may use a decimal comma. As 125e-2, the number 1.25 fits either mark.
            whole, _, fraction = text.partition(".")
            return f"{whole}{fraction}e-{len(fraction)}"
        return text
