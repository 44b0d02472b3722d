"""Compares exact numbers with floats, without rounding either.

A float has no exact 0.1, so a number equals its nearest float if that float, rounded to the number's own digits,
gives the number back. Any other number lies just below or above its nearest float:

    number       nearest FLOAT     side
    0.1          0.10000000149...   0
    16777217     16777216           1
    16777215.9   16777216          -1

Comparing the nearest float first and the side second puts floats and exact numbers in one order.
"""

from ctypes import c_float
from decimal import MAX_PREC, Context, Decimal
from fractions import Fraction

from forge_dagster.core.quoting import literal

#: Decimal arithmetic that never rounds, and reads text that is no number as NaN.
UNROUNDED = Context(prec=MAX_PREC, traps=[])
#: A DOUBLE holds every whole number up to this one.
LARGEST_WHOLE = 2**53
TOO_LARGE = "A number is too large to be calculated with a float without losing digits"


def nearest(number: Decimal | Fraction, type_: str) -> float:
    """Return the value of a FLOAT or DOUBLE that is nearest to the number."""
    return c_float(float(number)).value if type_ == "FLOAT" else float(number)


def side(number: Decimal, type_: str) -> int:
    """Return -1 or 1 if a written number is below or above its nearest float, and 0 if it equals that float."""
    if not number.is_finite():
        return 0
    near = Decimal(nearest(number, type_))
    if near.is_finite():
        # The zeros of 0.10 are not among its digits. Those of 1000 are, unless it is written as 1e3.
        digits = UNROUNDED.normalize(number)
        if number == number.to_integral_value():
            digits = number.to_integral_value()
        near = UNROUNDED.quantize(near, digits)
    return int(number.compare(near))


def nearest_sql(exact: str, scale: int, type_: str) -> str:
    """Return SQL for `nearest`, as a DOUBLE. It goes through text, because a decimal's cast can be one float off."""
    return f"{exact}::DECIMAL(38,{scale})::TEXT::{type_}::DOUBLE"


def side_sql(exact: str, scale: int, type_: str) -> str:
    """Return SQL for `side`, for a column of exact numbers with that scale."""
    number = f"{exact}::DECIMAL(38,{scale})"
    places = f"length(rtrim(split_part({number}::TEXT, '.', 2), '0'))"
    printed = f"printf('%.' || {places} || 'f', {nearest_sql(exact, scale, type_)})"
    near = f"TRY_CAST({printed} AS DECIMAL(38,{scale}))"
    # A float that is too large for the decimal type is further from zero than the number.
    return f"coalesce(sign({number} - {near}), -sign({number}))"


def double_sql(exact: str, scale: int) -> str:
    """Return SQL for an exact number in arithmetic with a float. It fails rather than lose digits before the point."""
    near = nearest_sql(exact, scale, "DOUBLE")
    fits = f"abs({near}) < {LARGEST_WHOLE} OR {side_sql(exact, scale, 'DOUBLE')} = 0"
    return f"CASE WHEN {exact} IS NULL OR {fits} THEN {near} ELSE error({literal(TOO_LARGE)}) END"
