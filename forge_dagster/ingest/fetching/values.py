"""Turns a column of Python values into an Arrow array without changing any of them.

Arrow's own inference would make floats of decimals that stand beside floats, and take a time without a zone for UTC.
Here a column gets a type only if that holds all its values exactly. Otherwise it is text, which a build converts to the
declared type or refuses. Lists and dicts become JSON text, as they do in a JSON file.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc

from forge_dagster.ingest.fetching.reader import FetchError

MAX_DECIMAL_DIGITS = 38
INSTANT = pa.timestamp("us", "UTC")
#: A decimal without a declared size has room for so many digits before the point, so that later fetches fit too.
_WHOLE_DIGITS = 18
#: A subclass comes before its base.
_KINDS = (Enum, bool, int, float, Decimal, str, bytes, datetime, date, time, timedelta, UUID, Mapping, list, tuple)
_PLAIN_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string(), date: pa.date32()}


def to_array(column: str, values: Sequence[Any], expected: pa.DataType | None = None) -> pa.Array:
    """Return the values in the `expected` type if they fit it exactly, and otherwise in one that they do fit."""
    try:
        array = _infer(values)
    except UnicodeEncodeError:
        raise FetchError(
            f'Column "{column}" has text with half of a character.', hint="Mend it at the source."
        ) from None
    except (TypeError, RecursionError) as error:
        cause = "values that are nested too deeply" if isinstance(error, RecursionError) else f"a {error}"
        hint = "Turn it into text, a number, a date or a time."
        raise FetchError(f'Column "{column}" has {cause}, which cannot be stored.', hint=hint) from None
    return array if expected is None or array.type == expected else _as_expected(array, expected)


def _infer(values: Sequence[Any]) -> pa.Array:
    kinds = {_kind_of(type_) for type_ in set(map(type, values)) - {type(None)}}
    if kinds & {Enum, None}:
        return _infer([_plain_value(value) for value in values])
    if not kinds:
        return pa.nulls(len(values))
    with suppress(OverflowError, pa.ArrowInvalid):
        if type_ := _arrow_type(kinds, values):
            return pa.array(values, type_)
    if kinds == {UUID}:
        return pa.array([value and value.bytes for value in values], pa.binary(16)).cast(pa.uuid())
    if kinds == {timedelta} and all(value is None or value.days == 0 for value in values):
        # MySQL's TIME comes as a duration.
        return pa.array(values, pa.duration("us")).cast(pa.int64()).cast(pa.time64("us"))
    if bytes in kinds:
        return pa.array([value if isinstance(value, bytes) else _to_text(value) for value in values], pa.binary())
    text = to_text(values)
    return narrowest_decimal(text) if kinds <= {int, Decimal} else text


def _kind_of(type_: type) -> type | None:
    return next((kind for kind in _KINDS if issubclass(type_, kind)), None)


def _plain_value(value: Any) -> Any:
    """Return the value that an enum's member, a buffer or one of NumPy's numbers stands for."""
    if isinstance(value, Enum):
        return _plain_value(value.value)
    if value is None or isinstance(value, _KINDS):
        return value
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if type(value).__module__ == "numpy":
        return value.tolist()
    raise TypeError(type(value).__name__)


def _arrow_type(kinds: set[type | None], values: Sequence[Any]) -> pa.DataType | None:
    """Return the type to which Arrow converts these values exactly, or else raises."""
    if kinds == {int, float}:
        return pa.float64()
    if len(kinds) > 1:
        return None
    [kind] = kinds
    if kind in (datetime, time):
        have_zone = {value.tzinfo is not None for value in values if value is not None}
        if have_zone == {False}:
            return pa.timestamp("us") if kind is datetime else pa.time64("us")
        return INSTANT if kind is datetime and have_zone == {True} else None
    return pa.binary() if kind is bytes else _PLAIN_TYPES.get(kind or object)


def _as_expected(array: pa.Array, expected: pa.DataType) -> pa.Array:
    """Cast an array where that changes no value. A database's declared type does not bind SQLite's values."""
    found = array.type
    if found == pa.timestamp("us") and expected == INSTANT:
        return array.cast(expected)
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        if found == pa.float64() and pa.types.is_decimal(expected):
            # The shortest text of 0.1 is what was inserted, whereas a cast would round any float to fit.
            return array.cast(pa.string()).cast(expected)
        is_iso_text = found == pa.string() and pa.types.is_temporal(expected)
        is_number = pa.types.is_decimal(found) or found == pa.int64()
        if pa.types.is_null(found) or is_iso_text:
            return array.cast(expected)
        if is_number and pa.types.is_decimal(expected):
            return array.cast(pa.decimal128(MAX_DECIMAL_DIGITS, expected.scale)).cast(expected)
        if found in (pa.int64(), pa.float64()) and expected != pa.string():
            cast = array.cast(expected)
            if not pa.types.is_temporal(expected) and cast.cast(found).equals(array):
                return cast
    return array


def narrowest_decimal(text: pa.Array) -> pa.Array:
    """Return numbers that are given as text as decimals with as many places as they need, if there is such a type."""
    if text.null_count == len(text):
        return pa.nulls(len(text))
    parts = pc.extract_regex(text, r"^-?0*(?P<whole>\d*)\.?(?P<places>\d*)$")
    if parts.null_count > text.null_count:
        return text
    whole, places = (pc.max(pc.binary_length(part)).as_py() for part in parts.flatten())
    if whole + places > MAX_DECIMAL_DIGITS:
        return text
    return text.cast(pa.decimal128(min(max(whole, _WHOLE_DIGITS) + places, MAX_DECIMAL_DIGITS), places))


def to_text(values: Sequence[Any]) -> pa.Array:
    return pa.array(map(_to_text, values), pa.string(), size=len(values))


def _to_text(value: Any) -> str | None:
    match value:
        case None | str():
            return value
        case Decimal():
            return format(value, "f") if value.is_finite() and abs(value.adjusted()) < 100 else str(value)
        case date() | time():
            return value.isoformat()
        case timedelta():
            seconds, fraction = divmod(abs(value), timedelta(seconds=1))
            text = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}.{fraction.microseconds:06}"
            return ("-" if value.days < 0 else "") + text.removesuffix(".000000")
        case bytes():
            return value.hex()
        case UUID():
            return str(value)
    return _to_json(value)


def _to_json(value: Any) -> str:
    """Return a value as JSON text, in which a Decimal is a number with its own digits."""
    value = _plain_value(value)
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{_to_json(_to_text(key))}:{_to_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_to_json, value)) + "]"
    if isinstance(value, Decimal):
        return str(_to_text(value))
    is_json_value = value is None or isinstance(value, bool | int | float)
    return json.dumps(value if is_json_value else _to_text(value), ensure_ascii=False)
