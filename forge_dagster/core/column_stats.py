"""What a data file's column statistics say, so that a reader can skip the files that cannot hold a value.

The statistics describe all rows of a file, also those that were deleted later. Bounds are values from the data, so they
must never reach a message, a report or a system table.
"""

import sys
from collections.abc import Callable
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

from forge_dagster.core import datatypes
from forge_dagster.core.tables import ColumnStats, DataFile, Field, TableState

#: Longer texts are shortened to bounds of this many characters.
MAX_TEXT_LENGTH = 32

#: The types that have bounds, besides decimals, each with the function that reads DuckDB's text of a value. Iceberg's
#: readers disagree on how to compare a bound of FLOAT or UUID, and those of a BLOB rarely tell anything.
_PARSERS: dict[str, Callable[[str], Any]] = {
    "BOOLEAN": lambda text: text == "true",
    "INTEGER": int,
    "BIGINT": int,
    "DOUBLE": float,
    "DATE": date.fromisoformat,
    "TIME": time.fromisoformat,
    "TIMESTAMP": datetime.fromisoformat,
    datatypes.INSTANT: datetime.fromisoformat,
    datatypes.TEXT: str,
}
_SURROGATES = range(0xD800, 0xE000)


def parse_bound(text: str | None, type_: str) -> Any:
    """Return a bound as a Python value, or None if the type has no bounds or Python has no such value."""
    parse = Decimal if datatypes.decimal_digits(type_) else _PARSERS.get(type_)
    # Some releases of Python would read the time 24:00:00 as midnight, the least of all times.
    if text is None or parse is None or (type_ == "TIME" and text.startswith("24")):
        return None
    try:
        return parse(text)
    except (ValueError, ArithmeticError):
        return None


def shorten_upper_bound(text: str) -> str | None:
    """Return a short text that is not less than this one, or None if there is none. `abcdef` may become `abd`."""
    if len(text) <= MAX_TEXT_LENGTH:
        return text
    for index in reversed(range(MAX_TEXT_LENGTH)):
        following = ord(text[index]) + 1
        if following <= sys.maxunicode and following not in _SURROGATES:
            return text[:index] + chr(following)
    return None


def files_that_may_hold(
    state: TableState, column: str, low: Any, high: Any, *, or_null: bool = False
) -> dict[int, DataFile]:
    """Return the files in which a column may have a value from `low` to `high`, both included, by index in the state.

    A file is only left out if that is certain. `Engine.scan` numbers the files of the state that it is given. So after
    a scan of only these files, its number n stands for the n-th key of the result.

    Args:
        low: A value of the column's type, as DuckDB hands it to Python. None leaves this end open, as with `high`.
        or_null: Also return the files in which the column may be NULL.
    """
    [field] = (field for field in state.fields if field.name == column)
    found = {}
    for index, file in enumerate(state.files):
        stats = file.stats_of(field)
        if (
            stats is None
            or (or_null and stats.nulls)
            or (stats.nulls < file.rows and _overlaps(stats, field, low, high))
        ):
            found[index] = file
    return found


def _overlaps(stats: ColumnStats, field: Field, low: Any, high: Any) -> bool:
    if field.type in datatypes.FLOATS:
        # Parquet's bounds leave out NaN, which DuckDB takes for the greatest number.
        return True
    lower, upper = parse_bound(stats.lower, field.type), parse_bound(stats.upper, field.type)
    return not (_is_certainly_less(upper, low) or _is_certainly_less(high, lower))


def _is_certainly_less(left: Any, right: Any) -> bool:
    """Compare two values of the same type. Others are unknown: DuckDB hands over a date before the year 1 as text."""
    return left is not None and type(left) is type(right) and left < right
