"""Reads one sheet of an Excel workbook. A row's line is its number in the sheet.

Values become text cells, and the kinds of value that a column has had give its type. A formula gives the result that
is stored with it.
"""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

from openpyxl import load_workbook
from openpyxl.utils.datetime import from_excel
from openpyxl.utils.escape import unescape

from forge_dagster.core import datatypes
from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import ForgeError, Location
from forge_dagster.core.table_names import find_name
from forge_dagster.core.wording import format_list, suggest
from forge_dagster.ingest.readers import limits
from forge_dagster.ingest.readers.cells import FileColumn, OpenOptions, ParsedFile, RowSpool, clean_column_names
from forge_dagster.ingest.readers.compression import BLOCK_SIZE
from forge_dagster.ingest.readers.dialect import SAMPLE_LINES, detect_dialect
from forge_dagster.ingest.readers.errors import UnreadableFileError
from forge_dagster.sql.casts.dates import EXCEL_SERIALS
from forge_dagster.sql.engine import Engine

MAX_EXCEL_ROWS = 1_048_576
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
#: A row's line and its values.
_Row = tuple[int, list[Any]]


def read_workbook(engine: Engine, path: Path, options: OpenOptions) -> ParsedFile:
    label = options.label
    with _translate_errors(label), ExitStack() as stack:

        def load(*, data_only: bool) -> Any:
            file = stack.enter_context(path.open("rb"))
            return load_workbook(file, read_only=True, data_only=data_only, keep_links=False)

        archive = _inspect_archive(path, label)
        book = load(data_only=True)
        name = _choose_sheet(book, options)
        # openpyxl gives either formulas or their results, so seeing both takes a second pass.
        formulas = load(data_only=False)[name] if archive.has_formulas else None
        rows = _Sheet(label, book[name], formulas, archive.is_uncalculated).rows()

        top = list(islice(rows, SAMPLE_LINES + (options.settings.header_line or 0)))
        header_line = _find_header_line(top, options)
        if header_line is None:
            return ParsedFile.empty()
        _, header_values = top[header_line - 1]
        header = [_to_text(value) or "" for value in header_values]
        parsed = _BodyReader(engine, options, header, book.epoch).read(chain(top[header_line:], rows), header_line)
    parsed.detected.update(sheet=name, header_line=header_line)
    return parsed


@contextmanager
def _translate_errors(label: str) -> Iterator[None]:
    """Report any failure of openpyxl as a damaged file, since it has no error of its own for that.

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


class _ArchiveFacts(NamedTuple):
    has_formulas: bool
    #: Whether the program that wrote it says that the stored results of its formulas are only placeholders.
    is_uncalculated: bool


def _inspect_archive(path: Path, label: str) -> _ArchiveFacts:
    """Check the zip file before openpyxl unpacks it, and look for formulas in its XML without parsing that."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        limits.validate_unpacked_size(sum(member.file_size for member in members), path.stat().st_size, label)
        if "xl/workbook.xml" not in archive.namelist():
            message = "This is an archive or a spreadsheet, but no xlsx workbook."
            raise UnreadableFileError(message, Location(label), "Unpack it, or save it as xlsx or CSV.")
        sheets = [member for member in members if member.filename.startswith("xl/worksheets/")]
        return _ArchiveFacts(
            has_formulas=any(_has_formulas(archive, sheet) for sheet in sheets),
            is_uncalculated=bool(re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml"))),
        )


def _has_formulas(archive: zipfile.ZipFile, sheet: zipfile.ZipInfo) -> bool:
    with archive.open(sheet) as xml:
        overlap = b""
        while block := xml.read(BLOCK_SIZE):
            if re.search(rb"[<:]f[ />]", overlap + block):
                return True
            overlap = block[-2:]
    return False


def _choose_sheet(book: Any, options: OpenOptions) -> str:
    """Return the name of the sheet that is set, or else of the only visible one with content."""
    names: list[str] = [sheet.title for sheet in book.worksheets]
    location, fields = Location(options.label), {"setting": "sheet"}
    if wanted := options.settings.sheet:
        if name := find_name(wanted, names):
            return name
        message = f'The workbook has no sheet "{wanted}".'
        raise UnreadableFileError(message, location, suggest(wanted, names), fields=fields)
    used: list[str] = [
        sheet.title
        for sheet in book.worksheets
        if sheet.sheet_state == "visible" and any(values for _, values in _Sheet(options.label, sheet).rows())
    ]
    if len(used) > 1:
        message = f"The workbook has several sheets with content: {format_list(used, 12)}."
        hint = f'Say which is meant, as in read: {{sheet: "{used[0]}"}}.'
        raise UnreadableFileError(message, location, hint, fields=fields)
    return used[0] if used else names[0]


@dataclass(frozen=True)
class _Sheet:
    label: str
    #: openpyxl's sheet, with the stored result in place of each formula.
    results: Any
    #: The same sheet with the formulas themselves, if the workbook has any.
    formulas: Any = None
    is_uncalculated: bool = False

    def rows(self) -> Iterator[_Row]:
        """Yield each row without the empty cells at its end."""
        # The size that a sheet states of itself is often wrong.
        self.results.reset_dimensions()
        formula_rows: Iterator[Any] = repeat(())
        if self.formulas:
            self.formulas.reset_dimensions()
            formula_rows = self.formulas.iter_rows()
        for line, (cells, formula_cells) in enumerate(zip(self.results.iter_rows(), formula_rows, strict=False), 1):
            if line > MAX_EXCEL_ROWS:
                message = "The sheet has more rows than Excel allows."
                raise UnreadableFileError(message, Location(self.label), "Save it as CSV.")
            self._require_results(line, cells, formula_cells)
            values = [None if cell.value is None else _cell_value(cell) for cell in cells]
            while values and values[-1] is None:
                values.pop()
            yield line, values

    def _require_results(self, line: int, cells: Any, formula_cells: Any) -> None:
        """Raise if a formula was never calculated, as in a workbook that a script has written."""
        for cell, formula in zip(cells, formula_cells, strict=False):
            if formula.data_type != "f" or cell.data_type != "n":
                continue
            if cell.value is None or (self.is_uncalculated and cell.value == 0):
                raise UnreadableFileError(
                    f"The formula in {formula.coordinate} has no stored result.",
                    Location(self.label, line),
                    "Open the file in a spreadsheet program, and save it.",
                )


def _cell_value(cell: Any) -> Any:
    """Return a cell's value in the narrowest Python type, since Excel has only floats and timestamps."""
    match value := cell.value:
        case str() if "_x" in value:
            # Excel escapes a character as _xD83D_, and one beyond 16 bits as two halves that must be joined.
            return unescape(value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        case str():
            return value or None
        case datetime():
            return value.date() if value.time() == time() else value
        case float() if value.is_integer() and abs(value) < 1e15:
            value = int(value)
    if type(value) is int and value >= 0 and re.fullmatch("00+", cell.number_format or ""):
        # A whole number whose format pads it with zeros is a code, such as a postcode.
        return str(value).zfill(len(cell.number_format))
    return value


def _to_text(value: Any) -> str | None:
    match value:
        case None:
            return None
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
    number = Decimal(f"{value:.15g}")
    if len(number.as_tuple().digits) > 12:
        number = Decimal(repr(value)).normalize()
    return format(number, "f" if -20 < number.adjusted() < 15 else "E")


def _find_header_line(top: list[_Row], options: OpenOptions) -> int | None:
    """Find the header as in the same rows saved as tab-separated text. Return None if they are all empty."""
    width = min(max((len(values) for _, values in top), default=0), limits.MAX_COLUMNS)
    lines = []
    for _, values in top:
        cells = [re.sub(r'[\t\r\n"]', " ", _to_text(value) or "") for value in values[:width]]
        lines.append("\t".join(cells + [""] * (width - len(cells))) + "\n")
    settings = options.settings.model_copy(update={"delimiter": "\t"})
    dialect = detect_dialect(lines, options.label, options.header_hints, settings)
    return dialect.header_line if dialect else None


class _BodyReader:
    """Turns the rows below the header into text cells. `epoch` is the day from which the workbook counts its dates."""

    def __init__(self, engine: Engine, options: OpenOptions, header: list[str], epoch: datetime) -> None:
        self._options = options
        self._header = header
        self._epoch = epoch
        self._spool = RowSpool(engine)
        declared = {name.lower(): type_ for name, type_ in options.declared_types.items()}
        types = [declared.get(name.strip().lower(), TEXT) for name in header]
        #: The positions of the columns that are declared as numbers, and as dates or timestamps.
        self._number_columns = {index for index, type_ in enumerate(types) if datatypes.is_number(type_)}
        self._date_columns = {index for index, type_ in enumerate(types) if type_ in datatypes.TIMES}

    def read(self, rows: Iterator[_Row], header_line: int) -> ParsedFile:
        options = self._options
        null_texts = ("", *options.settings.nulls)
        kinds_by_column: list[set[type]] = [set() for _ in self._header]
        for line, values in rows:
            if all(value is None or (type(value) is str and not value.strip()) for value in values):
                continue
            limits.validate_column_count(len(values), Location(options.label, line))
            kinds_by_column += [set() for _ in values[len(kinds_by_column) :]]
            for kinds, value in zip(kinds_by_column, values, strict=False):
                is_null = value is None or (type(value) is str and value.strip() in null_texts)
                if not is_null:
                    kinds.add(type(value))
            if not options.header_only:
                self._spool.add(line, [self._to_cell(index, value) for index, value in enumerate(values)])
        return ParsedFile(self._spool.query(len(kinds_by_column)), self._columns(kinds_by_column, header_line))

    def _columns(self, kinds_by_column: list[set[type]], header_line: int) -> list[FileColumn]:
        """Return the columns that have a name or a value."""
        header = self._header + [""] * (len(kinds_by_column) - len(self._header))
        names = clean_column_names(header, Location(self._options.label, header_line))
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
            return str(from_excel(value, self._epoch))
        text = _to_text(value)
        if index in self._number_columns and type(value) is float and text and re.fullmatch(r"-?\d+\.\d+", text):
            # Text cells in the column may use a decimal comma. As 125e-2, the number 1.25 fits either mark.
            whole, _, fraction = text.partition(".")
            return f"{whole}{fraction}e-{len(fraction)}"
        return text
