"""Compares small results, and shows how they differ."""

import math
from collections.abc import Sequence
from typing import Any

from forge_dagster.sql.changes import ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE

_MOST_SHOWN = 20
Row = dict[str, Any]


def values_match(one: Any, other: Any) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=RELATIVE_TOLERANCE, abs_tol=ABSOLUTE_TOLERANCE) or (
            math.isnan(one) and math.isnan(other)
        )
    if isinstance(one, dict) and isinstance(other, dict):
        return list(one) == list(other) and values_match(list(one.values()), list(other.values()))
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(values_match, one, other))
    return bool(one == other)


def row_diff(
    expected: Sequence[Row], actual: Sequence[Row], labels: tuple[str, str] = ("missing", "unexpected")
) -> str:
    """A table of the rows that only one side has, or nothing if both have the same in any order."""
    missing, unexpected = [], list(actual)
    for row in expected:
        match = next((index for index, other in enumerate(unexpected) if values_match(row, other)), None)
        if match is None:
            missing.append(row)
        else:
            del unexpected[match]
    if not missing and not unexpected:
        return ""
    marked = [(f"- {labels[0]}", row) for row in missing[:_MOST_SHOWN]]
    marked += [(f"+ {labels[1]}", row) for row in unexpected[:_MOST_SHOWN]]
    names = list(dict.fromkeys(name for _, row in marked for name in row))
    lines = [["", *names], *([label, *(_shown(row.get(name)) for name in names)] for label, row in marked)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    if more := len(missing) + len(unexpected) - len(marked):
        table.append(f"and {more} more")
    return "\n".join(table)


def _shown(value: Any) -> str:
    return "NULL" if value is None else repr(value) if isinstance(value, str) else str(value)
