"""Brings columns and the values written in YAML to one SQL type, in which they compare without rounding."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Any

from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.core import datatypes
from forge_dagster.core.datatypes import INSTANT, TEXT
from forge_dagster.core.errors import ForgeError, InvalidError
from forge_dagster.core.quoting import literal
from forge_dagster.expectations.base import CAST_HINT
from forge_dagster.expectations.gx import floats
from forge_dagster.expectations.gx.floats import UNROUNDED
from forge_dagster.sql.casts import dates
from forge_dagster.sql.casts.values import Conventions, convert_cell_sql
from forge_dagster.sql.engine import Engine

USE_HOLDS = "Write the check in SQL, with holds."
#: How many digits a value of each whole type can have.
_WHOLE_DIGITS = {"BOOLEAN": 1, "INTEGER": 10, "BIGINT": 19}
#: Larger than any value of an exact type, so it can stand for all larger numbers.
_HUGE = Decimal("1e40")
#: A number that is closer to 0 than this many decimal places is refused, as no column can tell it from 0.
_MAX_PLACES = 400


@dataclass(frozen=True)
class Operand:
    """A column, or SQL over columns. `name` is how messages call it."""

    name: str
    sql: str
    type: str

    @property
    def digits(self) -> tuple[int, int] | None:
        """Its precision and scale, if it is an exact number. A boolean counts as 0 or 1."""
        if self.type in _WHOLE_DIGITS:
            return _WHOLE_DIGITS[self.type], 0
        return datatypes.decimal_digits(self.type)

    @property
    def family(self) -> str:
        """Either "number", "instant" or its type. Operands of one family can be compared with each other."""
        if self.digits or self.type in datatypes.FLOATS:
            return "number"
        if self.type in datatypes.TIMES:
            return "instant"
        return TEXT if self.type == "UUID" else self.type

    def type_error(self, purpose: str, hint: str = CAST_HINT) -> InvalidError:
        """Return the error that its type does not allow a use. `purpose` completes "cannot be ..."."""
        return InvalidError(f'"{self.name}" is {self.type}, which cannot be {purpose}.', hint=hint)


def mark_as_revealing(error: ForgeError) -> ForgeError:
    """Mark an error that tells what a column holds, so that it is redacted if the table has marked columns."""
    error.redacted = "A column holds a value that this check cannot work with."
    return error


def in_common_type(
    engine: Engine, columns: Sequence[Operand], values: Sequence[Any] = (), ordered: bool = False
) -> tuple[list[str], list[str]]:
    """Return SQL for each column and for each value, all of one type.

    `ordered` says that they are compared by size, and not just for equality. Without it, a value of another
    type is allowed, such as "n/a" among numbers. It becomes NULL, and so equals nothing.
    """
    has_date_bound = ordered and any(isinstance(value, date) for value in values)
    if has_date_bound or any(column.family == "instant" for column in columns):
        columns = [_text_as_dates(column) for column in columns]
    first = columns[0]
    for other in columns:
        if other.family != first.family:
            raise first.type_error(f'compared with "{other.name}" of type {other.type}')
    if first.family == "number":
        numbers = [as_number(first, value, ordered) for value in values]
        if all(column.digits for column in columns):
            return _as_exact_numbers(columns, numbers)
        return _as_floats(columns, numbers)
    if first.type == TEXT and ordered and not all(isinstance(value, str) for value in values):
        raise first.type_error("compared with a number")
    type_ = first.type
    if first.family == "instant":
        type_ = INSTANT
    elif any(column.type == TEXT for column in columns):
        type_ = TEXT
    casts = [f"CAST({column.sql} AS {type_})" for column in columns]
    return casts, _parse_values(engine, first, values, type_, ordered)


def as_number(column: Operand, value: Any, required: bool = True) -> Decimal | None:
    """Read a value that is compared with a numeric column, with all of its digits.

    If it is no number, raise if it is `required`, and otherwise return None.
    """
    text = _text(value).strip().lower()
    if text in ("true", "false"):
        return Decimal(text == "true")
    number = UNROUNDED.create_decimal(text)
    if number.is_qnan() and text == "nan" and not column.digits:
        return number
    if not number.is_nan() and number.adjusted() > -_MAX_PLACES:
        return number
    if required:
        raise column.type_error(f"compared with {value}", "Write a number.")
    return None


def as_double(column: Operand) -> str:
    """Return SQL for a number in arithmetic that has both floats and exact numbers."""
    return floats.double_sql(column.sql, column.digits[1]) if column.digits else f"{column.sql}::DOUBLE"


def _as_floats(columns: Sequence[Operand], numbers: Sequence[Decimal | None]) -> tuple[list[str], list[str]]:
    """Return SQL for floats if every number equals one, and otherwise for structs that sort as `floats` describes.

    Beside a FLOAT, 16777217 becomes {near: 16777216, side: 1, exact: 16777217}. The last field keeps apart the numbers
    that are on the same side of the same float.
    """
    type_ = "DOUBLE" if any(column.type == "DOUBLE" for column in columns) else "FLOAT"
    nearest = [None if number is None else floats.nearest(number, type_) for number in numbers]
    nears = [f"CAST({literal(value)} AS DOUBLE)" for value in nearest]
    sides = [0 if number is None else floats.side(number, type_) for number in numbers]
    exact_columns = [column for column in columns if column.digits]
    if not exact_columns and not any(sides):
        return [as_double(column) for column in columns], nears

    between_floats = [number if side else Decimal(0) for number, side in zip(numbers, sides, strict=True)]
    casts, (zero, *exacts) = _as_exact_numbers(exact_columns, [Decimal(0), *between_floats])

    def key(near: str, side: str | int, exact: str) -> str:
        fields = f"near := {near}, side := ({side})::INTEGER, exact := if({side} = 0, {zero}, {exact})"
        return f"if({near} IS NULL, NULL, struct_pack({fields}))"

    keys = []
    for column in columns:
        if column.digits:
            arguments = column.sql, column.digits[1], type_
            keys.append(key(floats.nearest_sql(*arguments), floats.side_sql(*arguments), casts.pop(0)))
        else:
            keys.append(key(as_double(column), 0, zero))
    return keys, list(map(key, nears, sides, exacts))


def _as_exact_numbers(columns: Sequence[Operand], numbers: Sequence[Decimal | None]) -> tuple[list[str], list[str]]:
    """Return SQL for a DECIMAL if 38 digits hold them all, and otherwise for integers of any length, scaled alike."""
    numbers = [None if number is None else max(_HUGE.copy_negate(), min(number, _HUGE)) for number in numbers]
    digits = [column.digits or (0, 0) for column in columns]
    sizes = [(precision - scale, scale) for precision, scale in digits]
    for number in filter(None, numbers):
        whole, _, places = format(number.copy_abs(), "f").partition(".")
        sizes.append((len(whole), len(places)))
    whole_digits, decimal_places = map(max, zip(*sizes, strict=True))
    if whole_digits + decimal_places <= 38:
        type_ = f"DECIMAL({whole_digits + decimal_places},{decimal_places})"
        casts = [f"CAST({column.sql} AS {type_})" for column in columns]
    else:
        type_ = "BIGNUM"
        numbers = [None if number is None else number.scaleb(decimal_places, UNROUNDED) for number in numbers]
        casts = []
        for column, (_, scale) in zip(columns, digits, strict=True):
            without_point = f"replace({column.sql}::DECIMAL(38,{scale})::TEXT, '.', '')"
            casts.append(f"CAST({without_point} || '{'0' * (decimal_places - scale)}' AS BIGNUM)")
    texts = [None if number is None else format(number, "f") for number in numbers]
    return casts, [f"CAST({literal(text)} AS {type_})" for text in texts]


def _parse_values(engine: Engine, column: Operand, values: Sequence[Any], type_: str, ordered: bool) -> list[str]:
    """Return the values as literals of a type that is no number. One that does not parse is NULL, or an error."""
    if values and datatypes.nested_parts(type_)[0]:
        raise column.type_error("compared with a written value", USE_HOLDS)
    texts = [_text(value) for value in values]
    if not texts or type_ == TEXT:
        return [literal(text) for text in texts]
    read = f"TRY_CAST(given AS {type_})"
    if type_ == INSTANT:
        # A year or a month stands for its first day.
        texts = [f"{text}-01-01"[:10] if re.fullmatch(r"\d{4}(-\d\d)?", text) else text for text in texts]
        read = _as_instant("given")
    parsed = engine.rows(f"SELECT given, ({read})::TEXT FROM (SELECT unnest({literal(texts)}) AS given)")
    for text, result in parsed:
        if result is None and type_ == INSTANT and (ordered or re.search(r"\d", text)):
            raise column.type_error(f'compared with "{text}"', "Write a date as 2024-12-31.")
        if result is None and ordered:
            raise column.type_error(f'compared with "{text}"', "Write a value of that type.")
    return [f"CAST({literal(result)} AS {type_})" for _, result in parsed]


def _as_instant(text: str) -> str:
    """Return SQL that reads text as the cell of a file is read. It gives NULL for a bad or ambiguous date."""
    usual, month_first = (
        convert_cell_sql(text, TEXT, INSTANT, ReadSettings(), Conventions(day_first=order)) for order in (None, False)
    )
    return f"if(NOT {dates.detect_day_first(text)}, {month_first}, {usual})"


def _text_as_dates(column: Operand) -> Operand:
    """Prepare a column to be compared with dates. In a text column, a value that is no date is then an error."""
    if column.type != TEXT:
        return column
    complaint = literal(f'"{column.name}" is compared with a date, but holds text that is none')
    sql = f"coalesce({_as_instant(column.sql)}, if({column.sql} IS NULL, NULL, error({complaint})))"
    return Operand(column.name, sql, INSTANT)


def _text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
