"""Reads xls with xlrd, which sees number formats and dates before 1900."""

import io
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import xlrd

from forge_dagster.core.errors import Location
from forge_dagster.ingest.readers.errors import UnreadableFileError
from forge_dagster.ingest.readers.sheets.base import SheetRow, from_serial, narrowed, trimmed, with_leading_zeros


class XlrdBook:
    def __init__(self, path: Path, label: str) -> None:
        try:
            # xlrd prints its warnings, unless it has a file for them.
            self._book = xlrd.open_workbook(path, logfile=io.StringIO(), formatting_info=True, ragged_rows=True)
        except (MemoryError, OSError):
            raise
        except Exception:
            # It has no one error for a damaged file.
            message = "This is not a whole xls workbook, or it has a password."
            raise UnreadableFileError(message, Location(label), "Save it as xlsx or CSV.") from None
        self.counts_from_1904: bool = self._book.datemode == 1
        formats = (self._book.format_map.get(style.format_key) for style in self._book.xf_list)
        self._formats: list[str] = [each.format_str or "" if each else "" for each in formats]

    @property
    def sheets(self) -> dict[str, bool]:
        return {sheet.name: sheet.visibility == 0 for sheet in self._book.sheets()}

    def has_content(self, sheet: str) -> bool:
        return any(values for _, values in self.rows(sheet))

    def rows(self, sheet: str) -> Iterator[SheetRow]:
        for line, cells in enumerate(self._book.sheet_by_name(sheet).get_rows(), 1):
            yield line, trimmed([self._value(cell) for cell in cells])

    def _value(self, cell: Any) -> Any:
        match cell.ctype:
            case xlrd.XL_CELL_NUMBER:
                return with_leading_zeros(narrowed(cell.value), self._formats[cell.xf_index])
            case xlrd.XL_CELL_DATE:
                return self._time_value(cell.value, self._formats[cell.xf_index])
            case xlrd.XL_CELL_BOOLEAN:
                return bool(cell.value)
            case xlrd.XL_CELL_ERROR:
                return xlrd.error_text_from_code.get(cell.value, "#N/A")
        return cell.value or None

    def _time_value(self, days: float, number_format: str) -> Any:
        try:
            if number_format.lower().startswith(("[h", "[m]", "[mm]", "[s]", "[ss]")):
                return timedelta(days=days)
            moment = from_serial(days, counts_from_1904=self.counts_from_1904)
        except OverflowError:
            return narrowed(days)
        return moment.time() if 0 <= days < 1 else narrowed(moment)
