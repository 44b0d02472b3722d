"""One sheet of an Excel workbook. Its cells keep their types, and a row's line is its number in the sheet."""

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
from typing import Any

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
from forge_dagster.ingest.readers.dialect import SAMPLE_LINES, detect_dialect
from forge_dagster.ingest.readers.encoding import BLOCK_SIZE
from forge_dagster.sql.casts.dates import EXCEL_SERIALS
from forge_dagster.sql.engine import Engine

MAX_EXCEL_ROWS = 1_048_576
_NATURAL = {
    frozenset([bool]): "BOOLEAN",
    frozenset([int]): "BIGINT",
    frozenset([float]): "DOUBLE",
    frozenset([int, float]): "DOUBLE",
    frozenset([date]): "DATE",
    frozenset([datetime]): "TIMESTAMP",
    frozenset([date, datetime]): "TIMESTAMP",
    frozenset([time]): "TIME",
}
Row = tuple[int, list[Any]]


def read_workbook(engine: Engine, path: Path, opening: OpenOptions) -> ParsedFile:
    label = opening.label
    with _guarded(label), ExitStack() as stack:
        has_formulas, is_uncalculated = _survey(path, label)
        book, formulas = (
            load_workbook(stack.enter_context(path.open("rb")), read_only=True, data_only=values, keep_links=False)
            if values or has_formulas
            else None
            for values in (True, False)
        )
        assert book is not None
        name = _sheet(book, opening)
        rows = _Sheet(book[name], formulas[name] if formulas else None, is_uncalculated, label).rows()
        top = list(islice(rows, SAMPLE_LINES + (opening.settings.header_line or 0)))
        header_line = _header_line(top, opening)
        if header_line is None:
            return ParsedFile.empty(engine, label)
        header = [_text(value) or "" for value in top[header_line - 1][1]]
        cells = _Table(engine, opening, header, book.epoch).read(chain(top[header_line:], rows), header_line)
    cells.detected.update(sheet=name, header_line=header_line)
    return cells


@contextmanager
def _guarded(label: str) -> Iterator[None]:
    """openpyxl warns of what it leaves out, such as styles, and has no error of its own for a damaged file."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (ForgeError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        message = f"This is not a whole xlsx workbook ({type(error).__name__})."
        raise ForgeError(message, Location(label), "Save it again as xlsx or CSV.") from None


def _survey(path: Path, label: str) -> tuple[bool, bool]:
    """Whether it has formulas, and whether its writer says that their stored results are placeholders."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        limits.validate_unpacked_size(sum(each.file_size for each in members), path.stat().st_size, label)
        if "xl/workbook.xml" not in archive.namelist():
            message = "This is an archive or a spreadsheet, but no xlsx workbook."
            raise ForgeError(message, Location(label), "Unpack it, or save it as xlsx or CSV.")
        is_uncalculated = re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml")) is not None
        for member in (each for each in members if each.filename.startswith("xl/worksheets/")):
            with archive.open(member) as sheet:
                tail = b""
                while block := sheet.read(BLOCK_SIZE):
                    if re.search(rb"[<:]f[ />]", tail + block):
                        return True, is_uncalculated
                    tail = block[-2:]
    return False, is_uncalculated


def _sheet(book: Any, opening: OpenOptions) -> str:
    names, location = [sheet.title for sheet in book.worksheets], Location(opening.label)
    if wanted := opening.settings.sheet:
        if found := find_name(wanted, names):
            return found
        raise ForgeError(f'The workbook has no sheet "{wanted}".', location, suggest(wanted, names))
    visible = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
    used = [sheet.title for sheet in visible if any(row for _, row in _Sheet(sheet, None, False, opening.label).rows())]
    if len(used) > 1:
        message = f"The workbook has several sheets with content: {format_list(used, 12)}."
        raise ForgeError(message, location, f'Say which is meant, as in read: {{sheet: "{used[0]}"}}.')
    return str((used or names)[0])


@dataclass(frozen=True)
class _Sheet:
    """`formulas` is the same sheet with each formula in place of its stored result."""

    values: Any
    formulas: Any
    is_uncalculated: bool
    label: str

    def rows(self) -> Iterator[Row]:
        """Without empty cells at their ends. The size that a sheet states of itself is often wrong."""
        for sheet in filter(None, (self.values, self.formulas)):
            sheet.reset_dimensions()
        written = self.formulas.iter_rows() if self.formulas else repeat(())
        for line, (cells, sources) in enumerate(zip(self.values.iter_rows(), written, strict=False), 1):
            if line > MAX_EXCEL_ROWS:
                raise ForgeError("The sheet has more rows than Excel allows.", Location(self.label), "Save it as CSV.")
            for cell, source in zip(cells, sources, strict=False):
                if source.data_type == "f" and cell.data_type == "n" and self._is_placeholder(cell.value):
                    message = f"The formula in {source.coordinate} has no stored result."
                    raise ForgeError(
                        message, Location(self.label, line), "Open the file in a spreadsheet program, and save it."
                    )
            values = [None if cell.value is None else _value(cell) for cell in cells]
            while values and values[-1] is None:
                values.pop()
            yield line, values

    def _is_placeholder(self, result: object) -> bool:
        return result is None or (self.is_uncalculated and result == 0)


def _value(cell: Any) -> Any:
    """A whole number whose format pads it with zeros is a code, such as a postcode."""
    match value := cell.value:
        case str():
            return (
                unescape(value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
                if "_x" in value
                else value or None
            )
        case datetime():
            return value.date() if value.time() == time() else value
        case float() if value.is_integer() and abs(value) < 1e15:
            value = int(value)
    if type(value) is int and value >= 0 and re.fullmatch("00+", cell.number_format or ""):
        return str(value).zfill(len(cell.number_format))
    return value


def _text(value: Any) -> str | None:
    match value:
        case None:
            return None
        case bool():
            return str(value).lower()
        case float():
            # Excel works with 15 digits. A sum's noise beyond them is no part of the value, and larger numbers have
            # lost theirs, which the exponent shows.
            short = Decimal(f"{value:.15g}")
            exact = short if len(short.as_tuple().digits) <= 12 else Decimal(repr(value)).normalize()
            return format(exact, "f" if -20 < exact.adjusted() < 15 else "E")
        case timedelta():
            minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
            return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value)


def _header_line(top: list[Row], opening: OpenOptions) -> int | None:
    """Found as in the same sheet saved as text."""
    width = min(max((len(row) for _, row in top), default=0), limits.MAX_COLUMNS)
    texts = ([re.sub(r'[\t\r\n"]', " ", _text(value) or "") for value in row[:width]] for _, row in top)
    lines = ["\t".join(row + [""] * (width - len(row))) + "\n" for row in texts]
    dialect = detect_dialect(
        lines, opening.label, opening.header_hints, opening.settings.model_copy(update={"delimiter": "\t"})
    )
    return dialect.header_line if dialect else None


class _Table:
    def __init__(self, engine: Engine, opening: OpenOptions, header: list[str], epoch: datetime) -> None:
        self._opening, self._header, self._epoch = opening, header, epoch
        self._spool = RowSpool(engine)
        declared = {name.lower(): type_ for name, type_ in opening.declared_types.items()}
        self._types = {
            index: declared[n] for index, name in enumerate(header) if (n := name.strip().lower()) in declared
        }
        self._numeric = {index for index, type_ in self._types.items() if datatypes.is_number(type_)}

    def read(self, rows: Iterator[Row], header_line: int) -> ParsedFile:
        opening = self._opening
        kinds: list[set[type]] = [set() for _ in self._header]
        for line, row in rows:
            if any(type(value) is not str or value.strip() for value in row if value is not None):
                limits.validate_column_count(len(row), Location(opening.label, line))
                kinds += [set() for _ in row[len(kinds) :]]
                for seen, value in zip(kinds, row, strict=False):
                    if value is not None and not (
                        type(value) is str and value.strip() in ("", *opening.settings.nulls)
                    ):
                        seen.add(type(value))
                if not opening.header_only:
                    self._spool.add(line, [self._cell(index, value) for index, value in enumerate(row)])
        header = self._header + [""] * (len(kinds) - len(self._header))
        names = clean_column_names(header, Location(opening.label, header_line))
        columns = [
            FileColumn(
                name,
                f"c{index}",
                inferred_type=_NATURAL.get(frozenset(seen), TEXT) if seen else None,
                machine_numbers=float in seen and index not in self._numeric,
            )
            for index, (name, seen) in enumerate(zip(names, kinds, strict=True))
            if seen or header[index].strip()
        ]
        return ParsedFile(self._spool.query(len(kinds)), columns)

    def _cell(self, index: int, value: Any) -> str | None:
        """Text among numbers has a decimal mark of its own, so a number is written without any."""
        if type(value) in (int, float) and self._types.get(index) in datatypes.TIMES and int(value) in EXCEL_SERIALS:
            return str(from_excel(value, self._epoch))
        text = _text(value)
        if type(value) is float and index in self._numeric and text and re.fullmatch(r"-?\d+\.\d+", text):
            return f"{text.replace('.', '')}e-{len(text.partition('.')[2])}"
        return text
