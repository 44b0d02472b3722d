"""The values of parsed JSON: the type that they suggest, and their text with all of its digits."""

import json
from decimal import Decimal
from typing import Any

from forge_dagster.core.datatypes import TEXT
from forge_dagster.ingest.readers import limits

#: The most significant digits that a DOUBLE is ever written with.
_DOUBLE_DIGITS = 17


class LongNumber:
    """The kind of a number that is too long for BIGINT or DOUBLE. It stays text, which keeps its digits."""


def value_kind(value: Any) -> type | None:
    if value is None:
        return None
    if type(value) is int and abs(value) >= 2**63:
        return LongNumber
    # The length of the text is the cheaper test.
    if type(value) is Decimal and len(str(value)) > _DOUBLE_DIGITS:
        significant_digits = bytes(value.as_tuple().digits).rstrip(b"\0")
        if len(significant_digits) > _DOUBLE_DIGITS:
            return LongNumber
    return type(value)


def infer_type(kinds: set[type | None]) -> str | None:
    """Return the type of a column that has had values of these kinds, or None if they were all null."""
    kinds = kinds - {None}
    if not kinds:
        return None
    if kinds == {bool}:
        return "BOOLEAN"
    if kinds == {int}:
        return "BIGINT"
    if kinds <= {int, Decimal}:
        return "DOUBLE"
    return TEXT


def to_json(value: Any, depth: int = 1) -> str:
    """Return a value as JSON text. `json.dumps` cannot write a Decimal with its own digits."""
    if type(value) is int:
        return str(value)
    if type(value) is Decimal:
        return format(value, "f") if abs(value.adjusted()) < 40 else str(value)
    if depth > limits.MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        members = (f"{to_json(key, depth)}:{to_json(item, depth + 1)}" for key, item in value.items())
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(to_json(item, depth + 1) for item in value) + "]"
    return json.dumps(value, ensure_ascii=False)
