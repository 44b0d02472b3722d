"""What the readers of workbooks have in common."""

from collections.abc import Iterator
from typing import Any, Protocol

MAX_EXCEL_ROWS = 1_048_576
#: A row's number and its values, without the empty cells at its end.
SheetRow = tuple[int, list[Any]]


class Book(Protocol):
    """An open workbook."""

    @property
    def sheets(self) -> dict[str, bool]:
        """Whether each worksheet is visible, by its name."""

    def has_content(self, sheet: str) -> bool: ...

    def rows(self, sheet: str) -> Iterator[SheetRow]:
        """Yield every row from the first. Values have the narrowest Python type, and an error is its text."""


class NeedsOpenpyxlError(Exception):
    """calamine cannot read this xlsx workbook, or not exactly."""
