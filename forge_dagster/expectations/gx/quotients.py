"""Arithmetic on fractions, for the parts of a `row_condition` in which DuckDB would turn exact numbers into floats.

DuckDB's 0.30 / 3 is the DOUBLE 0.09999999999999999. Here it is the fraction 1/10, which equals 0.1.
This runs in Python, row by row, so it is slower than SQL.
"""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

from forge_dagster.core import datatypes
from forge_dagster.core.errors import InvalidError
from forge_dagster.expectations.gx import floats
from forge_dagster.expectations.gx.operands import USE_HOLDS, Operand, as_number, mark_as_revealing
from forge_dagster.expectations.gx.ranks import ROW
from forge_dagster.sql.engine import Engine

Number = Fraction | float | None
_TESTS = {"==": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
#: Stands for a quotient in messages.
_QUOTIENT = Operand("the quotient", "", "DECIMAL(38,0)")


@dataclass(frozen=True)
class Numbers:
    """A number for each row, in stored order."""

    values: Sequence[Number]
    #: FLOAT or DOUBLE, or None if the numbers are exact.
    float_type: str | None = None


def numbers_of(engine: Engine, rows: str, term: Any, required: bool = True) -> Numbers:
    """Return the numbers of an operand or a written value. One that is no number is missing, or `required` raises."""
    if isinstance(term, Numbers):
        return term
    if not isinstance(term, Operand):
        return Numbers([_from_decimal(as_number(_QUOTIENT, term, required))] * engine.count(rows))
    if term.family != "number":
        raise term.type_error("compared with a number")
    stored = [value for (value,) in engine.rows(f"SELECT {term.sql} FROM ({rows}) ORDER BY {ROW}")]
    if term.type in datatypes.FLOATS:
        return Numbers(stored, term.type)
    return Numbers([None if value is None else Fraction(value) for value in stored])


def _from_decimal(number: Decimal | None) -> Number:
    if number is None:
        return None
    return float(number) if math.isinf(number) else Fraction(number)


def calculate(function: Callable[..., Any], parts: Sequence[Numbers]) -> Numbers:
    """Return the function's result for each row. It is exact unless one of the parts is a float."""
    has_float = any(part.float_type for part in parts)
    columns = [list(map(_as_double, part.values)) if has_float else part.values for part in parts]
    results = [_calculate_row(function, row) for row in zip(*columns, strict=True)]
    return Numbers(results, "DOUBLE" if has_float else None)


def _as_double(number: Number) -> Number:
    """Turn a fraction into a float. Raise if that would lose digits before the point."""
    if not isinstance(number, Fraction):
        return number
    size = abs(number)
    if size > sys.float_info.max or (size > floats.LARGEST_WHOLE and float(number) != number):
        raise mark_as_revealing(InvalidError(f"{floats.TOO_LARGE}.", hint=USE_HOLDS))
    return float(number)


def _calculate_row(function: Callable[..., Any], arguments: Sequence[Any]) -> Number:
    """Calculate one row. As in pandas, 1 / 0 is infinity, and both 0 / 0 and 1 % 0 are missing."""
    if any(argument is None for argument in arguments):
        return None
    try:
        result: Fraction | float = function(*arguments)
    except ZeroDivisionError:
        result = arguments[0] * math.inf if function is operator.truediv else math.nan
    return None if _is_nan(result) and not any(map(_is_nan, arguments)) else result


def compare(left: Numbers, comparison: str, others: Sequence[Numbers]) -> list[bool | None]:
    """Return whether the comparison holds in each row, or None where a number is missing.

    There is one other side, except that IN and NOT_IN have one for each item of their list.
    """
    test = _TESTS.get(comparison, operator.eq)
    is_negated = comparison in ("!=", "NOT_IN")
    is_membership = comparison in ("IN", "NOT_IN")
    outcomes: list[bool | None] = []
    for row, number in enumerate(left.values):
        if number is None or (not is_membership and others[0].values[row] is None):
            outcomes.append(None)
            continue
        holds = any(
            test(_sort_key(number, other.float_type), _sort_key(value, left.float_type))
            for other in others
            if (value := other.values[row]) is not None
        )
        outcomes.append(holds != is_negated)
    return outcomes


def _sort_key(number: Fraction | float, float_type: str | None) -> tuple[bool, Fraction | float]:
    """Return the value by which a number is compared with one of `float_type`.

    NaN comes last. Beside a float, a fraction such as 1/3 counts as its nearest float, unless that is a whole number.
    """
    if _is_nan(number):
        return True, 0
    if float_type and isinstance(number, Fraction) and abs(number) < floats.LARGEST_WHOLE:
        near = floats.nearest(number, float_type)
        if not near.is_integer():
            return False, near
    return False, number


def _is_nan(number: Number) -> bool:
    return isinstance(number, float) and math.isnan(number)
