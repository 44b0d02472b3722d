"""Writes column chunks: copies of a delivery's, and those for the origin of its rows.

A chunk holds the values of one column in one row group. It is a series of pages, of which the first may be a
dictionary. Each function here writes one at the end of `target`, and returns its metadata. That of a copy has no
bounds yet.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from io import BytesIO
from typing import Any, BinaryIO, NamedTuple

from thrift.protocol.TCompactProtocol import makeZigZag, writeVarint

from forge_dagster.ingest.splicing.columns import Column
from forge_dagster.ingest.splicing.errors import CannotSpliceError
from forge_dagster.ingest.splicing.structs import (
    Codec,
    ColumnChunk,
    ColumnMetaData,
    DataPageHeader,
    DataPageHeaderV2,
    DictionaryPageHeader,
    Encoding,
    PageHeader,
    PageType,
    PhysicalType,
    Repetition,
    Statistics,
)

#: A chunk is held in memory while it is copied.
_MAX_CHUNK_BYTES = 256 << 20
_DICTIONARY_ENCODINGS = (Encoding.PLAIN_DICTIONARY, Encoding.RLE_DICTIONARY)
#: Besides the plain and the dictionary encodings, each type may have the one that version 2 of Parquet made usual.
_USUAL_ENCODINGS: dict[int | None, Encoding] = {
    PhysicalType.BOOLEAN: Encoding.RLE,
    PhysicalType.INT32: Encoding.DELTA_BINARY_PACKED,
    PhysicalType.INT64: Encoding.DELTA_BINARY_PACKED,
    PhysicalType.FLOAT: Encoding.BYTE_STREAM_SPLIT,
    PhysicalType.DOUBLE: Encoding.BYTE_STREAM_SPLIT,
    PhysicalType.BYTE_ARRAY: Encoding.DELTA_LENGTH_BYTE_ARRAY,
}
#: The delta encoding packs values in blocks, each with some miniblocks. These sizes are DuckDB's.
_BLOCK_VALUES, _MINIBLOCKS = 2048, 8


class _Page(NamedTuple):
    header: DataPageHeader | DataPageHeaderV2 | DictionaryPageHeader
    content: bytes | memoryview
    uncompressed_size: int


def copy_chunk(target: BinaryIO, column: Column, source: BinaryIO, chunk: ColumnChunk, rows: int) -> ColumnMetaData:
    """Copy the pages of a delivered chunk. They get new headers, since those may have statistics too."""
    delivered = chunk.meta_data
    if delivered is None or chunk.file_path is not None or delivered.start < 0:
        raise CannotSpliceError("a chunk is not in the file")
    if delivered.codec not in list(Codec):
        raise CannotSpliceError("a chunk has a codec that is slow or rare")
    if not 0 < delivered.total_compressed_size <= _MAX_CHUNK_BYTES:
        raise CannotSpliceError("a chunk is empty or very large")
    source.seek(delivered.start)
    pages = _split_into_pages(source.read(delivered.total_compressed_size), column)
    copy = _write_pages(target, column, pages, delivered.codec)
    if not rows == copy.num_values == delivered.num_values:
        raise CannotSpliceError("a chunk does not have one value for each row")
    return copy


def write_constant(target: BinaryIO, column: Column, value: Any, rows: int) -> ColumnMetaData:
    """Write one physical value for all rows, as a dictionary of that value and one run of its index."""
    entry = column.to_bytes(value)
    if column.element.type == PhysicalType.BYTE_ARRAY:
        entry = len(entry).to_bytes(4, "little") + entry
    bit_width, index = b"\1", b"\0"
    # The lowest bit of a run's length is 0 if it repeats one value.
    run = bit_width + _varints(rows << 1) + index
    pages = [
        _Page(DictionaryPageHeader(1, Encoding.PLAIN), entry, len(entry)),
        _Page(DataPageHeader(rows, Encoding.RLE_DICTIONARY), run, len(run)),
    ]
    chunk = _write_pages(target, column, pages, Codec.UNCOMPRESSED)
    return replace(chunk, statistics=column.statistics(0, value, value))


def write_sequence(target: BinaryIO, column: Column, first: int, rows: int) -> ColumnMetaData:
    """Write consecutive numbers in the delta encoding. Each block says only that all of its differences are 1."""
    least_difference, bit_widths = _varints(makeZigZag(1, 64)), bytes(_MINIBLOCKS)
    content = _varints(_BLOCK_VALUES, _MINIBLOCKS, rows, makeZigZag(first, 64))
    content += (least_difference + bit_widths) * math.ceil((rows - 1) / _BLOCK_VALUES)
    page = _Page(DataPageHeader(rows, Encoding.DELTA_BINARY_PACKED), content, len(content))
    chunk = _write_pages(target, column, [page], Codec.UNCOMPRESSED)
    return replace(chunk, statistics=column.statistics(0, first, first + rows - 1))


def _varints(*numbers: int) -> bytes:
    buffer = BytesIO()
    for number in numbers:
        writeVarint(buffer, number)
    return buffer.getvalue()


def _split_into_pages(chunk: bytes, column: Column) -> Iterator[_Page]:
    """Yield the pages of a delivered chunk, and raise at one that not every reader is sure to take."""
    encodings = [Encoding.PLAIN, _USUAL_ENCODINGS.get(column.element.type)]
    offset = 0
    while offset < len(chunk):
        header, start = PageHeader.decode(chunk, offset)
        end = start + header.compressed_page_size
        if not start <= end <= len(chunk) or header.uncompressed_page_size < 0:
            raise CannotSpliceError("a page has a wrong size")
        content = memoryview(chunk)[start:end]
        dictionary = header.dictionary_page_header
        if header.type == PageType.DICTIONARY_PAGE and dictionary and offset == 0:
            if dictionary.num_values < 0 or dictionary.encoding not in (Encoding.PLAIN, Encoding.PLAIN_DICTIONARY):
                raise CannotSpliceError("a dictionary is unusual")
            encodings += _DICTIONARY_ENCODINGS
            yield _Page(dictionary, content, header.uncompressed_page_size)
        else:
            data = _data_header(header, column)
            if data.encoding not in encodings or data.num_values <= 0:
                raise CannotSpliceError("a page is empty or has an unusual encoding")
            yield _Page(data, content, header.uncompressed_page_size)
        offset = end


def _data_header(header: PageHeader, column: Column) -> DataPageHeader | DataPageHeaderV2:
    """Return the header for the copy of a data page. Raise if readers might understand it differently."""
    if header.type == PageType.DATA_PAGE and (first := header.data_page_header):
        # DuckDB reads the levels as RLE, whatever the header says. The new one makes other readers do so too.
        return DataPageHeader(first.num_values, first.encoding)
    if header.type == PageType.DATA_PAGE_V2 and (second := header.data_page_header_v2):
        is_flat = second.num_rows == second.num_values and second.repetition_levels_byte_length == 0
        is_optional = column.element.repetition_type == Repetition.OPTIONAL
        has_levels = second.definition_levels_byte_length > 0
        if is_flat and has_levels == is_optional and 0 <= second.num_nulls <= second.num_values:
            return second
    raise CannotSpliceError("a page is of an unusual kind")


def _write_pages(target: BinaryIO, column: Column, pages: Iterable[_Page], codec: int) -> ColumnMetaData:
    """Write a chunk. If its pages tell how many NULLs they hold, its statistics have that number."""
    start = target.tell()
    chunk = ColumnMetaData(
        column.element.type,
        path_in_schema=[column.field.name],
        codec=codec,
        num_values=0,
        total_uncompressed_size=0,
        data_page_offset=start,
    )
    # The levels, which tell the NULLs, are always in RLE.
    encodings: set[int] = {Encoding.RLE}
    null_counts = []
    for page in pages:
        chunk.total_uncompressed_size += target.write(_page_header(page).encode()) + page.uncompressed_size
        target.write(page.content)
        encodings.add(page.header.encoding)
        if isinstance(page.header, DictionaryPageHeader):
            chunk.dictionary_page_offset, chunk.data_page_offset = start, target.tell()
        else:
            chunk.num_values += page.header.num_values
        if isinstance(page.header, DataPageHeaderV2):
            null_counts.append(page.header.num_nulls)
    chunk.encodings = sorted(encodings)
    chunk.total_compressed_size = target.tell() - start
    if null_counts:
        chunk.statistics = Statistics(null_count=sum(null_counts))
    return chunk


def _page_header(page: _Page) -> PageHeader:
    sizes = page.uncompressed_size, len(page.content)
    if isinstance(page.header, DictionaryPageHeader):
        return PageHeader(PageType.DICTIONARY_PAGE, *sizes, dictionary_page_header=page.header)
    if isinstance(page.header, DataPageHeaderV2):
        return PageHeader(PageType.DATA_PAGE_V2, *sizes, data_page_header_v2=page.header)
    return PageHeader(PageType.DATA_PAGE, *sizes, data_page_header=page.header)
