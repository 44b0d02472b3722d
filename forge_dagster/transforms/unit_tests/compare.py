"""Compares small results in any order of their rows, and shows how they differ."""

import math
from collections.abc import Sequence
from typing import Any

from forge_dagster.sql.changes import ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE

#: How many rows of each side a diff shows.
_MAX_ROWS_SHOWN = 20
Row = dict[str, Any]


def values_match(one: Any, other: Any) -> bool:
    """Return whether two values are equal, allowing for rounding in floats, also inside lists and structs."""
    if isinstance(one, float) and isinstance(other, float):
        both_nan = math.isnan(one) and math.isnan(other)
        return both_nan or math.isclose(one, other, rel_tol=RELATIVE_TOLERANCE, abs_tol=ABSOLUTE_TOLERANCE)
    if isinstance(one, dict) and isinstance(other, dict):
        return list(one) == list(other) and values_match(list(one.values()), list(other.values()))
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(values_match, one, other))
    return bool(one == other)


def row_diff(
    expected: Sequence[Row], actual: Sequence[Row], labels: tuple[str, str] = ("missing", "unexpected")
) -> str:
    """Return the rows that only one side has as a table of text, or "" if there are none.

                  id  amount
    - missing     1   2.50
    + unexpected  1   2.00
    """
    missing, unexpected = [], list(actual)
    for row in expected:
        index = next((index for index, other in enumerate(unexpected) if values_match(row, other)), None)
        if index is None:
            missing.append(row)
        else:
            del unexpected[index]
    if not missing and not unexpected:
        return ""
    shown = [(f"- {labels[0]}", row) for row in missing[:_MAX_ROWS_SHOWN]]
    shown += [(f"+ {labels[1]}", row) for row in unexpected[:_MAX_ROWS_SHOWN]]
    lines = _format_table(shown)
    if more := len(missing) + len(unexpected) - len(shown):
        lines.append(f"and {more} more")
    return "\n".join(lines)


def _format_table(labelled_rows: Sequence[tuple[str, Row]]) -> list[str]:
    names = list(dict.fromkeys(name for _, row in labelled_rows for name in row))
    cells = [["", *names]]
    cells += [[label, *(_format_value(row.get(name)) for name in names)] for label, row in labelled_rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]


def _format_value(value: Any) -> str:
    if value is None:
        return "NULL"
    return repr(value) if isinstance(value, str) else str(value)
