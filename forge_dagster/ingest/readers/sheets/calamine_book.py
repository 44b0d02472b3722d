"""Reads xlsx and ods with calamine."""

import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import time
from pathlib import Path
from typing import Any, BinaryIO

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    PasswordError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from forge_dagster.core.errors import Location
from forge_dagster.ingest.readers.errors import UnreadableFileError
from forge_dagster.ingest.readers.sheets.archive import WorkbookFacts
from forge_dagster.ingest.readers.sheets.base import NeedsOpenpyxlError, SheetRow, narrowed, trimmed

#: A cell of an ods workbook that shows a whole number with leading zeros, or a duration of a day or more.
_SHOWN_DIFFERENTLY = re.compile(
    rb'office:value-type="(?:float" office:value="\d+"(?=[^>]*><text:p>0\d+<)'
    rb'|time" office:time-value="(?:-|PT(?:2[4-9]|[3-9]\d|\d{3,})H)[^"]*")'
)


def _with_shown_texts(path: Path) -> BinaryIO:
    """Return an ods workbook in which those cells are text, since calamine would give 1067 for the postcode 01067."""
    with zipfile.ZipFile(path) as archive:
        content, count = _SHOWN_DIFFERENTLY.subn(b'office:value-type="string"', archive.read("content.xml"))
        if not count:
            return path.open("rb")
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as copy:
            for name in archive.namelist():
                copy.writestr(name, content if name == "content.xml" else archive.read(name))
    buffer.seek(0)
    return buffer


class CalamineBook:
    def __init__(self, path: Path, label: str, facts: WorkbookFacts) -> None:
        self.counts_from_1904 = facts.counts_from_1904
        self._label = label
        self._facts = facts
        # By its path, calamine would take the format from the name, which a copy in the raw zone does not have.
        with self._translate_errors(), _with_shown_texts(path) if facts.kind == "ods" else path.open("rb") as file:
            self._book = CalamineWorkbook.from_filelike(file)
        self._last_loaded: CalamineSheet | None = None

    @property
    def sheets(self) -> dict[str, bool]:
        worksheets = (sheet for sheet in self._book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet)
        return {sheet.name: sheet.visible == SheetVisibleEnum.Visible for sheet in worksheets}

    def has_content(self, sheet: str) -> bool:
        return any(values for _, values in self.rows(sheet))

    def rows(self, sheet: str) -> Iterator[SheetRow]:
        loaded = self._load(sheet)
        if loaded.start is None:
            return
        # calamine gives the empty rows above the first value, but not the empty columns before it.
        margin = [None] * loaded.start[1]
        for line, cells in enumerate(loaded.iter_rows(preserve_errors=True, empty_as_none=True), 1):
            values = [cell or None if type(cell) is str else self._value(cell) for cell in cells]
            yield line, trimmed(margin + values)

    def _load(self, sheet: str) -> CalamineSheet:
        if self._last_loaded is None or self._last_loaded.name != sheet:
            with self._translate_errors():
                self._last_loaded = self._book.get_sheet_by_name(sheet, load_merged_cells=False)
        return self._last_loaded

    def _value(self, cell: Any) -> Any:
        kind = type(cell)
        if kind is CellError:
            return cell.value
        if kind is time and self._facts.has_negative_numbers:
            # calamine makes a time of a date before 1900, whose serial number is negative.
            raise NeedsOpenpyxlError
        return narrowed(cell)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        location = Location(self._label)
        try:
            yield
        except PasswordError:
            message = "This workbook has a password."
            raise UnreadableFileError(message, location, "Save it without one, or as CSV.") from None
        except BaseException as error:
            # A panic in Rust arrives as an exception that cannot be imported, and is no `Exception`.
            if not isinstance(error, CalamineError) and type(error).__name__ != "PanicException":
                raise
            if self._facts.kind == "xlsx":
                raise NeedsOpenpyxlError from None
            message = "This is not a whole ods workbook, or it has too many cells."
            raise UnreadableFileError(message, location, "Save it as xlsx or CSV.") from None
