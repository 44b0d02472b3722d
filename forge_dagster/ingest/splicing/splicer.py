"""Writes the data file for a Parquet delivery: copies its pages, adds the rows' origin, and checks the result."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, BinaryIO

from forge_dagster.core.datatypes import decimal_digits
from forge_dagster.core.table_names import folder_of
from forge_dagster.core.tables import INTERNAL_PREFIX, DataFile, Field, new_id
from forge_dagster.ingest.queries import DELIVERY, RAW_COLUMNS
from forge_dagster.ingest.readers.cells import LINE
from forge_dagster.ingest.splicing import chunks
from forge_dagster.ingest.splicing.columns import Column
from forge_dagster.ingest.splicing.errors import CannotSpliceError
from forge_dagster.ingest.splicing.structs import (
    ColumnChunk,
    ColumnMetaData,
    ColumnOrder,
    Empty,
    Encoding,
    FileMetaData,
    PhysicalType,
    RowGroup,
    SchemaElement,
)
from forge_dagster.ingest.splicing.summaries import common_text_bounds, summarize
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.parquet_files import read_stats
from forge_dagster.store.records import Delivery
from forge_dagster.version import __version__

#: Row groups are copied as they are. With fewer rows on average, every later scan would be slower.
MIN_GROUP_ROWS = 50_000
#: With more rows in one, scans could neither skip much nor share their work among threads.
MAX_GROUP_ROWS = 1 << 21

_MAGIC = b"PAR1"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
#: DuckDB may pack the differences of 32-bit values this far apart in 33 bits, which no other reader takes.
_WIDE_RANGE = 1 << 30
#: The column by which the scan for statistics tells the row groups apart. The finished file does not have it.
_GROUP_NUMBER = Column.required(Field(0, f"{INTERNAL_PREFIX}group", "INTEGER"))


@dataclass(frozen=True)
class _Group:
    """A row group of the data file, with one chunk for each column."""

    rows: int
    copied: list[ColumnMetaData]
    added: list[ColumnMetaData]


def splice(
    engine: Engine,
    table: str,
    fields: Sequence[Field],
    path: Path,
    names: Sequence[str],
    delivery: Delivery,
    first_line: int = 1,
    *,
    is_own: bool = False,
) -> DataFile:
    """Stage a Parquet delivery as a data file of a raw table with these fields.

    Args:
        names: For each column of the delivery, the name of its field. DuckDB must read it in that field's type.
        first_line: The line of the first row. The others follow it.
        is_own: Whether FORGE has written the file. Its row groups and statistics are then taken as they are.

    Raises:
        CannotSpliceError: The file is unusual or damaged. Nothing is staged then.
    """
    by_name = {field.name: field for field in fields}
    draft = engine.temporary_folder() / "draft.parquet"
    with path.open("rb") as source, draft.open("wb") as target:
        footer = _read_footer(source, len(names))
        if not is_own:
            _validate_group_sizes(footer)
        copied = [Column.copied(by_name[name], element) for name, element in zip(names, footer.schema[1:], strict=True)]
        added = [Column.required(by_name[name]) for name in RAW_COLUMNS]
        target.write(_MAGIC)
        groups = []
        for group in footer.row_groups:
            rows = group.num_rows
            copies = [
                chunks.copy_chunk(target, column, source, chunk, rows)
                for column, chunk in zip(copied, group.columns, strict=True)
            ]
            origin = [_write_origin(target, column, delivery, first_line, rows) for column in added]
            groups.append(_Group(rows, copies, origin))
            first_line += rows
        if is_own:
            _copy_statistics(footer, groups)
        else:
            _add_statistics(engine, draft, target, copied, groups, common_text_bounds(footer, copied))
        _write_footer(target, [*copied, *added], groups)

    staged = (engine.staging_prefix / folder_of(table) / "data" / f"{new_id()}.parquet").as_posix()
    engine.staged_paths.append(staged)
    location = engine.warehouse.folder / staged
    location.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(draft, location)
    return DataFile(staged, footer.num_rows, location.stat().st_size, stats=read_stats(engine, staged, fields))


def _read_footer(source: BinaryIO, column_count: int) -> FileMetaData:
    """Return the footer of a file that DuckDB has opened, if its columns are flat."""
    source.seek(-8, os.SEEK_END)
    length = int.from_bytes(source.read(4), "little")
    source.seek(-8 - length, os.SEEK_END)
    footer, _ = FileMetaData.decode(source.read(length))
    if len(footer.schema) != column_count + 1 or any(len(group.columns) != column_count for group in footer.row_groups):
        raise CannotSpliceError("a column is nested")
    return footer


def _validate_group_sizes(footer: FileMetaData) -> None:
    sizes = [group.num_rows for group in footer.row_groups]
    if not sizes or sum(sizes) != footer.num_rows:
        raise CannotSpliceError("the file has no rows, or miscounts them")
    if footer.num_rows < MIN_GROUP_ROWS * max(len(sizes) - 1, 1) or not 0 < min(sizes) <= max(sizes) <= MAX_GROUP_ROWS:
        raise CannotSpliceError("the row groups are too small or too large")


def _write_origin(target: BinaryIO, column: Column, delivery: Delivery, first_line: int, rows: int) -> ColumnMetaData:
    """Write the chunk of one of the `RAW_COLUMNS`."""
    if column.field.name == LINE:
        return chunks.write_sequence(target, column, first_line, rows)
    values: Mapping[str, Any] = {
        "_file": delivery.path.encode(),
        "_arrived_at": (delivery.arrived_at - _EPOCH) // timedelta(microseconds=1),
        DELIVERY: delivery.number,
    }
    return chunks.write_constant(target, column, values[column.field.name], rows)


def _copy_statistics(footer: FileMetaData, groups: Sequence[_Group]) -> None:
    for original, group in zip(footer.row_groups, groups, strict=True):
        for chunk, copy in zip(original.columns, group.copied, strict=True):
            copy.statistics = chunk.meta_data.statistics if chunk.meta_data else None


def _add_statistics(
    engine: Engine,
    draft: Path,
    target: BinaryIO,
    columns: Sequence[Column],
    groups: Sequence[_Group],
    claimed: Mapping[str, tuple[str, str]],
) -> None:
    """Decode every copied value, and give each chunk its statistics. For that, the draft briefly has a footer."""
    end_of_pages = target.tell()
    numbered = []
    for number, group in enumerate(groups):
        # DuckDB would believe the pages' counts of NULLs, which are yet to be checked.
        unchecked = [replace(chunk, statistics=None) for chunk in group.copied]
        numbered.append(
            _Group(group.rows, unchecked, [chunks.write_constant(target, _GROUP_NUMBER, number, group.rows)])
        )
    _write_footer(target, [*columns, _GROUP_NUMBER], numbered)
    target.flush()
    summaries = summarize(engine, draft, columns, _GROUP_NUMBER.field.name, claimed)
    target.seek(end_of_pages)
    target.truncate()

    for group, summary in zip(groups, summaries, strict=True):
        for column, chunk, (count, least, greatest) in zip(columns, group.copied, summary, strict=True):
            nulls = group.rows - count
            if chunk.statistics and chunk.statistics.null_count != nulls:
                raise CannotSpliceError("the pages of a chunk miscount their NULLs")
            if count:
                _validate_range(column, chunk, least, greatest)
            chunk.statistics = column.statistics(nulls, least, greatest, are_values=column.field.name not in claimed)


def _validate_range(column: Column, chunk: ColumnMetaData, least: Any, greatest: Any) -> None:
    """Raise if DuckDB has read values that other readers would refuse."""
    has_narrow_deltas = chunk.type == PhysicalType.INT32 and Encoding.DELTA_BINARY_PACKED in chunk.encodings
    if has_narrow_deltas and (least is None or greatest is None or greatest - least >= _WIDE_RANGE):
        raise CannotSpliceError("the deltas of a 32-bit column may be too wide")
    if digits := decimal_digits(column.field.type):
        precision, _ = digits
        if max(-least, greatest) >= 10**precision:
            raise CannotSpliceError("a decimal has more digits than its type")


def _write_footer(target: BinaryIO, columns: Sequence[Column], groups: Sequence[_Group]) -> None:
    footer = FileMetaData(
        version=2,
        schema=[SchemaElement(name="schema", num_children=len(columns)), *(column.element for column in columns)],
        num_rows=sum(group.rows for group in groups),
        row_groups=[_row_group([*group.copied, *group.added], group.rows) for group in groups],
        # Java's reader ignores the bounds of texts unless this has the form "NAME version NUMBER".
        created_by=f"forge_dagster version {__version__}",
        column_orders=[ColumnOrder(Empty())] * len(columns),
    ).encode()
    target.write(footer + len(footer).to_bytes(4, "little") + _MAGIC)


def _row_group(columns: Sequence[ColumnMetaData], rows: int) -> RowGroup:
    return RowGroup(
        columns=[ColumnChunk(meta_data=chunk) for chunk in columns],
        total_byte_size=sum(chunk.total_uncompressed_size for chunk in columns),
        num_rows=rows,
        file_offset=columns[0].start,
        total_compressed_size=sum(chunk.total_compressed_size for chunk in columns),
    )
