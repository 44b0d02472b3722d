"""What the readers of workbooks have in common."""

import re
from collections.abc import Iterator
from datetime import datetime, time, timedelta
from typing import Any, Protocol

MAX_EXCEL_ROWS = 1_048_576
#: A row's number and its values, without the empty cells at its end.
SheetRow = tuple[int, list[Any]]


class Book(Protocol):
    """An open workbook."""

    #: Whether its serial numbers count days from 1904, and not from 1900.
    counts_from_1904: bool

    @property
    def sheets(self) -> dict[str, bool]:
        """Whether each worksheet is visible, by its name."""

    def has_content(self, sheet: str) -> bool: ...

    def rows(self, sheet: str) -> Iterator[SheetRow]:
        """Yield every row from the first. Values have the narrowest Python type, and an error is its text."""


class NeedsOpenpyxlError(Exception):
    """calamine cannot read this xlsx workbook, or not exactly."""


def narrowed(value: Any) -> Any:
    """Return a whole float as an int and a midnight as a date, since Excel has only floats and timestamps."""
    if type(value) is float and value.is_integer() and abs(value) < 1e15:
        return int(value)
    if type(value) is datetime and value.time() == time():
        return value.date()
    return value


def with_leading_zeros(value: Any, number_format: str) -> Any:
    """Return a whole number as text if its format pads it with zeros. It is then a code, such as a postcode."""
    if type(value) is int and value >= 0 and re.fullmatch("00+", number_format):
        return str(value).zfill(len(number_format))
    return value


def from_serial(days: float, *, counts_from_1904: bool) -> datetime:
    """Return the time that a serial number stands for, to the millisecond as Excel has it."""
    whole_days, fraction = divmod(days, 1)
    epoch = datetime.fromisoformat("1904-01-01" if counts_from_1904 else "1899-12-30")
    if not counts_from_1904 and 0 < whole_days < 60:
        # Excel counts a 29 February 1900.
        whole_days += 1
    return epoch + timedelta(days=whole_days, milliseconds=round(fraction * 86_400_000))


def trimmed(values: list[Any]) -> list[Any]:
    """Drop the empty cells at the end of a row."""
    while values and values[-1] is None:
        values.pop()
    return values
