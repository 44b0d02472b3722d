"""Parquet's footer and page headers, with the names and field ids of the format's `parquet.thrift`.

Only the fields that FORGE needs are declared. Decoding skips all others, so they cannot pass from a delivery into a
data file.
"""

from dataclasses import dataclass, field, fields
from enum import IntEnum
from functools import cache
from typing import Any, Self

from thrift.protocol.TBase import TBase
from thrift.protocol.TCompactProtocol import TCompactProtocolAccelerated
from thrift.Thrift import TException, TType
from thrift.transport.TTransport import TMemoryBuffer

from forge_dagster.ingest.splicing.errors import CannotSpliceError


class PhysicalType(IntEnum):
    BOOLEAN = 0
    INT32 = 1
    INT64 = 2
    FLOAT = 4
    DOUBLE = 5
    BYTE_ARRAY = 6
    FIXED_LEN_BYTE_ARRAY = 7


class ConvertedType(IntEnum):
    UTF8 = 0
    DECIMAL = 5
    DATE = 6
    TIMESTAMP_MICROS = 10


class Repetition(IntEnum):
    REQUIRED = 0
    OPTIONAL = 1


class Encoding(IntEnum):
    PLAIN = 0
    PLAIN_DICTIONARY = 2
    RLE = 3
    DELTA_BINARY_PACKED = 5
    DELTA_LENGTH_BYTE_ARRAY = 6
    RLE_DICTIONARY = 8
    BYTE_STREAM_SPLIT = 9


class Codec(IntEnum):
    UNCOMPRESSED = 0
    SNAPPY = 1
    ZSTD = 6


class PageType(IntEnum):
    DATA_PAGE = 0
    DICTIONARY_PAGE = 2
    DATA_PAGE_V2 = 3


class Struct(TBase):  # type: ignore[misc]
    """A Thrift struct. A subclass is a dataclass whose fields are made by `_field`."""

    @classmethod
    @cache
    def describe(cls) -> tuple[Any, ...]:
        """Return Thrift's description of the struct, which lists the fields at the positions of their ids."""
        by_id = {}
        for member in fields(cls):
            field_id, (thrift_type, arguments) = member.metadata["id"], member.metadata["kind"]
            by_id[field_id] = (field_id, thrift_type, member.name, arguments, None)
        return tuple(by_id.get(field_id) for field_id in range(max(by_id, default=0) + 1))

    @property
    def thrift_spec(self) -> tuple[Any, ...]:
        return self.describe()

    def encode(self) -> bytes:
        buffer = TMemoryBuffer()
        self.write(TCompactProtocolAccelerated(buffer))
        return bytes(buffer.getvalue())

    @classmethod
    def decode(cls, content: bytes, offset: int = 0) -> tuple[Self, int]:
        """Return the struct that starts at an offset, and the offset after it."""
        struct, buffer = cls(), TMemoryBuffer(content, offset)
        try:
            struct.read(TCompactProtocolAccelerated(buffer, container_length_limit=len(content)))
        except (TException, EOFError, LookupError, OverflowError, TypeError, ValueError):
            raise CannotSpliceError(f"a {cls.__name__} is damaged") from None
        return struct, buffer.cstringio_buf.tell()


#: The kind of a field is its Thrift type with that type's arguments.
_Kind = tuple[int, Any]
_BOOL, _I32, _I64 = (TType.BOOL, None), (TType.I32, None), (TType.I64, None)
_TEXT, _BYTES = (TType.STRING, "UTF8"), (TType.STRING, "BINARY")
#: The value of a required number that a damaged file lacks. No size, count or code is negative.
_MISSING = -1


def _struct(struct: type[Struct]) -> _Kind:
    return TType.STRUCT, [struct, struct.describe()]


def _list(item: _Kind) -> _Kind:
    return TType.LIST, (*item, False)


def _field(field_id: int, kind: _Kind, default: object = None) -> Any:
    return field(default=default, metadata={"id": field_id, "kind": kind})


@dataclass
class Empty(Struct):
    """A member of a union that needs no more than to be present."""


@dataclass
class DecimalType(Struct):
    scale: int = _field(1, _I32)
    precision: int = _field(2, _I32)


@dataclass
class TimeUnit(Struct):
    micros: Empty | None = _field(2, _struct(Empty))


@dataclass
class TimestampType(Struct):
    is_adjusted_to_utc: bool = _field(1, _BOOL)
    unit: TimeUnit = _field(2, _struct(TimeUnit))


@dataclass
class LogicalType(Struct):
    string: Empty | None = _field(1, _struct(Empty))
    decimal: DecimalType | None = _field(5, _struct(DecimalType))
    date: Empty | None = _field(6, _struct(Empty))
    timestamp: TimestampType | None = _field(8, _struct(TimestampType))


@dataclass
class SchemaElement(Struct):
    type: int | None = _field(1, _I32)
    type_length: int | None = _field(2, _I32)
    repetition_type: int | None = _field(3, _I32)
    name: str = _field(4, _TEXT)
    num_children: int | None = _field(5, _I32)
    converted_type: int | None = _field(6, _I32)
    scale: int | None = _field(7, _I32)
    precision: int | None = _field(8, _I32)
    field_id: int | None = _field(9, _I32)
    logical_type: LogicalType | None = _field(10, _struct(LogicalType))


@dataclass
class Statistics(Struct):
    null_count: int | None = _field(3, _I64)
    max_value: bytes | None = _field(5, _BYTES)
    min_value: bytes | None = _field(6, _BYTES)
    is_max_value_exact: bool | None = _field(7, _BOOL)
    is_min_value_exact: bool | None = _field(8, _BOOL)


@dataclass
class ColumnMetaData(Struct):
    type: int | None = _field(1, _I32)
    encodings: list[int] = _field(2, _list(_I32))
    path_in_schema: list[str] = _field(3, _list(_TEXT))
    codec: int = _field(4, _I32, _MISSING)
    num_values: int = _field(5, _I64, _MISSING)
    total_uncompressed_size: int = _field(6, _I64, _MISSING)
    total_compressed_size: int = _field(7, _I64, _MISSING)
    data_page_offset: int = _field(9, _I64, _MISSING)
    dictionary_page_offset: int | None = _field(11, _I64)
    statistics: Statistics | None = _field(12, _struct(Statistics))

    @property
    def start(self) -> int:
        """The offset of the chunk's first page."""
        return self.dictionary_page_offset or self.data_page_offset


@dataclass
class ColumnChunk(Struct):
    file_path: str | None = _field(1, _TEXT)
    file_offset: int = _field(2, _I64, 0)
    meta_data: ColumnMetaData | None = _field(3, _struct(ColumnMetaData))


@dataclass
class RowGroup(Struct):
    columns: list[ColumnChunk] = _field(1, _list(_struct(ColumnChunk)))
    total_byte_size: int = _field(2, _I64)
    num_rows: int = _field(3, _I64)
    file_offset: int | None = _field(5, _I64)
    total_compressed_size: int | None = _field(6, _I64)


@dataclass
class ColumnOrder(Struct):
    type_order: Empty | None = _field(1, _struct(Empty))


@dataclass
class FileMetaData(Struct):
    version: int = _field(1, _I32)
    schema: list[SchemaElement] = _field(2, _list(_struct(SchemaElement)))
    num_rows: int = _field(3, _I64)
    row_groups: list[RowGroup] = _field(4, _list(_struct(RowGroup)))
    created_by: str | None = _field(6, _TEXT)
    column_orders: list[ColumnOrder] | None = _field(7, _list(_struct(ColumnOrder)))


@dataclass
class DataPageHeader(Struct):
    num_values: int = _field(1, _I32, _MISSING)
    encoding: int = _field(2, _I32, _MISSING)
    definition_level_encoding: int = _field(3, _I32, Encoding.RLE)
    repetition_level_encoding: int = _field(4, _I32, Encoding.RLE)


@dataclass
class DataPageHeaderV2(Struct):
    num_values: int = _field(1, _I32, _MISSING)
    num_nulls: int = _field(2, _I32, _MISSING)
    num_rows: int = _field(3, _I32, _MISSING)
    encoding: int = _field(4, _I32, _MISSING)
    definition_levels_byte_length: int = _field(5, _I32, _MISSING)
    repetition_levels_byte_length: int = _field(6, _I32, _MISSING)
    is_compressed: bool | None = _field(7, _BOOL)


@dataclass
class DictionaryPageHeader(Struct):
    num_values: int = _field(1, _I32, _MISSING)
    encoding: int = _field(2, _I32, _MISSING)


@dataclass
class PageHeader(Struct):
    type: int = _field(1, _I32, _MISSING)
    uncompressed_page_size: int = _field(2, _I32, _MISSING)
    compressed_page_size: int = _field(3, _I32, _MISSING)
    data_page_header: DataPageHeader | None = _field(5, _struct(DataPageHeader))
    dictionary_page_header: DictionaryPageHeader | None = _field(7, _struct(DictionaryPageHeader))
    data_page_header_v2: DataPageHeaderV2 | None = _field(8, _struct(DataPageHeaderV2))
