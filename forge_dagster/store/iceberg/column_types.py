"""Converts columns to an Iceberg schema, and their bounds to the bytes that a manifest holds."""

import struct
from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from forge_dagster.core import datatypes
from forge_dagster.core.column_stats import parse_bound
from forge_dagster.core.tables import Field

_PRIMITIVES = {
    "BOOLEAN": "boolean",
    "INTEGER": "int",
    "BIGINT": "long",
    "FLOAT": "float",
    "DOUBLE": "double",
    "DATE": "date",
    "TIME": "time",
    "TIMESTAMP": "timestamp",
    datatypes.INSTANT: "timestamptz",
    datatypes.TEXT: "string",
    "BLOB": "binary",
    "UUID": "uuid",
}
#: How `struct` packs the types that Iceberg stores as they are.
_NUMBER_FORMATS = {"BOOLEAN": "<?", "INTEGER": "<i", "BIGINT": "<q", "DOUBLE": "<d"}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def schema_fields(fields: Sequence[Field]) -> list[dict[str, Any]]:
    """Return the `fields` of an Iceberg schema, as they are in its JSON."""
    return [{"id": field.id, "name": field.name, "type": _iceberg_type(field), "required": False} for field in fields]


def highest_field_id(fields: Sequence[Field]) -> int:
    """Return the greatest id that these columns or their nested fields have."""
    return max((field.id + datatypes.field_count(field.type) - 1 for field in fields), default=0)


def _iceberg_type(field: Field) -> str | dict[str, Any]:
    if digits := datatypes.decimal_digits(field.type):
        precision, scale = digits
        return f"decimal({precision}, {scale})"
    kind, _ = datatypes.nested_parts(field.type)
    match kind, list(_nested_fields(field)):
        case "list", [element]:
            return {
                "type": kind,
                "element-id": element.id,
                "element": _iceberg_type(element),
                "element-required": False,
            }
        case "map", [key, value]:
            return {
                "type": kind,
                "key-id": key.id,
                "key": _iceberg_type(key),
                "value-id": value.id,
                "value": _iceberg_type(value),
                "value-required": False,
            }
        case "struct", members:
            return {"type": kind, "fields": schema_fields(members)}
    return _PRIMITIVES[field.type]


def _nested_fields(field: Field) -> Iterator[Field]:
    """Yield the fields directly inside a field. They take the ids after its own, depth first."""
    next_id = field.id + 1
    for name, type_ in datatypes.nested_parts(field.type)[1]:
        yield Field(next_id, name, type_)
        next_id += datatypes.field_count(type_)


def encode_bound(text: str | None, type_: str) -> bytes | None:
    """Return a column's bound in Iceberg's binary form for single values, or None if there is no bound."""
    match value := parse_bound(text, type_):
        case None:
            return None
        case str():
            return value.encode()
        case Decimal():
            return _encode_decimal(value, type_)
        case datetime():
            return _encode_instant(value)
        case time():
            return _encode_instant(datetime.combine(_EPOCH, value))
        case date():
            return struct.pack("<i", (value - _EPOCH.date()).days)
    return struct.pack(_NUMBER_FORMATS[type_], value)


def _encode_instant(value: datetime) -> bytes:
    """Return the microseconds since 1970. A value without a time zone counts as UTC."""
    since_epoch = value.replace(tzinfo=value.tzinfo or UTC) - _EPOCH
    return struct.pack("<q", since_epoch // timedelta(microseconds=1))


def _encode_decimal(value: Decimal, type_: str) -> bytes:
    """Return the digits as one integer, in as few bytes of two's complement as hold it."""
    _, scale = datatypes.decimal_digits(type_) or (0, 0)
    # Decimal's own arithmetic would round to 28 digits.
    numerator, denominator = value.as_integer_ratio()
    unscaled: int = numerator * 10**scale // denominator
    magnitude = unscaled if unscaled >= 0 else ~unscaled
    return unscaled.to_bytes(magnitude.bit_length() // 8 + 1, "big", signed=True)
