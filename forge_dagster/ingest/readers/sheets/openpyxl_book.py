"""Reads xlsx with openpyxl, which sees formulas and number formats, and holds one row at a time."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import repeat
from pathlib import Path
from typing import Any

from openpyxl import load_workbook
from openpyxl.utils.escape import unescape

from forge_dagster.core.errors import Location
from forge_dagster.ingest.readers.errors import UnreadableFileError
from forge_dagster.ingest.readers.sheets.archive import WorkbookFacts
from forge_dagster.ingest.readers.sheets.base import MAX_EXCEL_ROWS, SheetRow, narrowed, trimmed, with_leading_zeros


class OpenpyxlBook:
    """The files that it opens are closed with `stack`."""

    def __init__(self, path: Path, label: str, facts: WorkbookFacts, stack: ExitStack) -> None:
        def load(*, data_only: bool) -> Any:
            file = stack.enter_context(path.open("rb"))
            return load_workbook(file, read_only=True, data_only=data_only, keep_links=False)

        self.counts_from_1904 = facts.counts_from_1904
        self._label = label
        self._is_uncalculated = facts.is_uncalculated
        self._results = load(data_only=True)
        # openpyxl gives either formulas or their results, so seeing both takes a second pass.
        self._formulas = load(data_only=False) if facts.has_formulas else None

    @property
    def sheets(self) -> dict[str, bool]:
        return {sheet.title: sheet.sheet_state == "visible" for sheet in self._results.worksheets}

    def has_content(self, sheet: str) -> bool:
        return any(values for _, values in self._rows(sheet, repeat(())))

    def rows(self, sheet: str) -> Iterator[SheetRow]:
        return self._rows(sheet, _cells(self._formulas[sheet]) if self._formulas else repeat(()))

    def _rows(self, sheet: str, formula_rows: Iterator[Any]) -> Iterator[SheetRow]:
        for line, (cells, formula_cells) in enumerate(zip(_cells(self._results[sheet]), formula_rows, strict=False), 1):
            if line > MAX_EXCEL_ROWS:
                message = "The sheet has more rows than Excel allows."
                raise UnreadableFileError(message, Location(self._label), "Save it as CSV.")
            self._require_results(line, cells, formula_cells)
            yield line, trimmed([None if cell.value is None else _cell_value(cell) for cell in cells])

    def _require_results(self, line: int, cells: Any, formula_cells: Any) -> None:
        """Raise if a formula was never calculated, as in a workbook that a script has written."""
        for cell, formula in zip(cells, formula_cells, strict=False):
            if formula.data_type != "f" or cell.data_type != "n":
                continue
            if cell.value is None or (self._is_uncalculated and cell.value == 0):
                raise UnreadableFileError(
                    f"The formula in {formula.coordinate} has no stored result.",
                    Location(self._label, line),
                    "Open the file in a spreadsheet program, and save it.",
                )


def _cells(sheet: Any) -> Iterator[Any]:
    # The size that a sheet states of itself is often wrong.
    sheet.reset_dimensions()
    yield from sheet.iter_rows()


def _cell_value(cell: Any) -> Any:
    match value := cell.value:
        case str() if "_x" in value:
            # Excel escapes a character as _xD83D_, and one beyond 16 bits as two halves that must be joined.
            return unescape(value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        case str():
            return value or None
    return with_leading_zeros(narrowed(value), cell.number_format or "")
