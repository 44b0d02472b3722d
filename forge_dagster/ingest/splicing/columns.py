"""How the values of each type are stored in Parquet, for the types whose pages can be copied."""

import math
import struct
from dataclasses import dataclass, replace
from typing import Any, Self

from forge_dagster.core.datatypes import FLOATS, INSTANT, TEXT, decimal_digits
from forge_dagster.core.tables import Field
from forge_dagster.ingest.splicing.errors import CannotSpliceError
from forge_dagster.ingest.splicing.structs import (
    ConvertedType,
    DecimalType,
    Empty,
    LogicalType,
    PhysicalType,
    Repetition,
    SchemaElement,
    Statistics,
    TimestampType,
    TimeUnit,
)

#: A longer text is not kept as a bound, since every reader has to load the footer.
_MAX_BOUND_BYTES = 256
_MICROSECONDS = TimeUnit(micros=Empty())

_ELEMENTS = {
    "BOOLEAN": SchemaElement(PhysicalType.BOOLEAN),
    "INTEGER": SchemaElement(PhysicalType.INT32),
    "BIGINT": SchemaElement(PhysicalType.INT64),
    "FLOAT": SchemaElement(PhysicalType.FLOAT),
    "DOUBLE": SchemaElement(PhysicalType.DOUBLE),
    "BLOB": SchemaElement(PhysicalType.BYTE_ARRAY),
    TEXT: SchemaElement(
        PhysicalType.BYTE_ARRAY, converted_type=ConvertedType.UTF8, logical_type=LogicalType(string=Empty())
    ),
    "DATE": SchemaElement(
        PhysicalType.INT32, converted_type=ConvertedType.DATE, logical_type=LogicalType(date=Empty())
    ),
    **{
        type_: SchemaElement(
            PhysicalType.INT64,
            converted_type=ConvertedType.TIMESTAMP_MICROS,
            logical_type=LogicalType(timestamp=TimestampType(type_ == INSTANT, _MICROSECONDS)),
        )
        for type_ in ("TIMESTAMP", INSTANT)
    },
}
#: The formats of `struct` for Parquet's plain encoding of one value.
_PLAIN_FORMATS: dict[int | None, str] = {
    PhysicalType.BOOLEAN: "?",
    PhysicalType.INT32: "<i",
    PhysicalType.INT64: "<q",
    PhysicalType.FLOAT: "<f",
    PhysicalType.DOUBLE: "<d",
}


def can_be_copied(type_: str) -> bool:
    """Return whether a column of this type may be copied, if it is stored in the usual way."""
    return type_ in _ELEMENTS or decimal_digits(type_) is not None


@dataclass(frozen=True)
class Column:
    """A column of the data file: its field in the table, and its element in the file's schema."""

    field: Field
    element: SchemaElement

    @classmethod
    def required(cls, field: Field) -> Self:
        """Return a column without NULLs, for values that FORGE adds."""
        element = _ELEMENTS[field.type]
        return cls(field, replace(element, name=field.name, field_id=field.id, repetition_type=Repetition.REQUIRED))

    @classmethod
    def copied(cls, field: Field, delivered: SchemaElement) -> Self:
        """Return the column for a delivered one that DuckDB reads in the field's type. Raise if it is unusual."""
        digits = decimal_digits(field.type)
        element = _decimal_element(*digits, delivered) if digits else _ELEMENTS.get(field.type)
        if (
            element is None
            or element.type != delivered.type
            or _counts_microseconds(element) != _counts_microseconds(delivered)
        ):
            raise CannotSpliceError(f"a column of the type {field.type} is not stored as Iceberg's readers expect")
        if delivered.repetition_type not in list(Repetition):
            raise CannotSpliceError("a column is repeated")
        return cls(
            field, replace(element, name=field.name, field_id=field.id, repetition_type=delivered.repetition_type)
        )

    def physical_value_sql(self, value: str) -> str:
        """Return SQL for what Parquet stores of a value, such as 725 for the decimal 7.25. An infinite time is NULL."""
        if decimal_digits(self.field.type):
            return f"CAST(replace(CAST({value} AS TEXT), '.', '') AS HUGEINT)"
        if self.field.type == "DATE":
            return f"if(isfinite({value}), {value} - DATE '1970-01-01', NULL)"
        if _counts_microseconds(self.element):
            return f"if(isfinite({value}), epoch_us({value}), NULL)"
        if self.field.type == TEXT:
            return f"encode({value})"
        return value

    def to_bytes(self, value: Any) -> bytes:
        """Return a physical value in the plain encoding, but without the length that comes before a text."""
        if isinstance(value, bytes):
            return value
        if self.element.type_length:
            return int(value).to_bytes(self.element.type_length, "big", signed=True)
        return struct.pack(_PLAIN_FORMATS[self.element.type], value)

    def statistics(self, nulls: int, least: Any, greatest: Any, *, are_values: bool = True) -> Statistics:
        """Return the statistics of a chunk with these physical bounds. Those that could mislead are left out.

        `are_values` tells whether the chunk is known to hold the bounds themselves.
        """
        if least is None or greatest is None:
            return Statistics(nulls)
        if self.field.type in FLOATS:
            # NaN is the greatest number to DuckDB, and no number at all to other readers.
            if math.isnan(greatest):
                return Statistics(nulls)
            # The two zeros are equal to DuckDB, but Parquet's bounds must take in both.
            least, greatest = least or -0.0, greatest or 0.0
        lower, upper = self.to_bytes(least), self.to_bytes(greatest)
        if max(len(lower), len(upper)) > _MAX_BOUND_BYTES:
            return Statistics(nulls)
        is_exact = are_values and self.field.type not in FLOATS
        return Statistics(nulls, upper, lower, is_max_value_exact=is_exact, is_min_value_exact=is_exact)


def _decimal_element(precision: int, scale: int, delivered: SchemaElement) -> SchemaElement | None:
    """Return the element for a decimal in the delivered physical type, or None unless that suits its precision."""
    length = None
    if delivered.type == PhysicalType.FIXED_LEN_BYTE_ARRAY:
        length = delivered.type_length or 0
        is_suitable = 0 < length <= 16 and 10**precision <= 1 << (8 * length - 1)
    elif precision <= 9:
        is_suitable = delivered.type == PhysicalType.INT32
    else:
        is_suitable = delivered.type == PhysicalType.INT64 and precision <= 18
    if not is_suitable:
        return None
    return SchemaElement(
        delivered.type,
        type_length=length,
        converted_type=ConvertedType.DECIMAL,
        scale=scale,
        precision=precision,
        logical_type=LogicalType(decimal=DecimalType(scale, precision)),
    )


def _counts_microseconds(element: SchemaElement) -> bool:
    """Return whether a column holds timestamps in microseconds. DuckDB gives other units the same type."""
    if element.logical_type and element.logical_type.timestamp:
        return element.logical_type.timestamp.unit == _MICROSECONDS
    return element.converted_type == ConvertedType.TIMESTAMP_MICROS
