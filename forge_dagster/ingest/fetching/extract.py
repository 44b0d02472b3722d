"""Writes the batches of one fetch into one Parquet file, with little memory however many there are.

A later batch may bring a new column, or values that need a wider type. A file's schema is fixed, so the writer then
starts another part, and in the end joins all parts in the widest schema.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.parquet as pq

from forge_dagster.core.tables import new_id
from forge_dagster.ingest.fetching.reader import FetchError
from forge_dagster.ingest.fetching.values import MAX_DECIMAL_DIGITS, to_text

_ROW_GROUP_ROWS = 120_000
_ROW_GROUP_BYTES = 32 << 20


class Extract(NamedTuple):
    """A Parquet file of fetched rows."""

    path: Path
    rows: int
    columns: list[str]


class ExtractWriter:
    """Collects batches of rows in a folder. `on_rows` is called with the number of rows so far."""

    def __init__(self, folder: Path, on_rows: Callable[[int], None] = lambda _: None) -> None:
        self._folder = folder
        self._on_rows = on_rows
        self._rows = 0
        self._schema = pa.schema([])
        self._parts: list[Path] = []
        self._writer: pq.ParquetWriter | None = None
        #: The batches that do not make a row group yet, and their size.
        self._waiting: list[pa.Table] = []
        self._waiting_rows = self._waiting_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._writer:
            self._writer.close()

    def add(self, batch: pa.Table) -> None:
        if not batch.num_columns:
            return
        if batch.schema != self._schema:
            require_distinct_names(batch.column_names)
            if (schema := _widen(self._schema, batch.schema)) != self._schema:
                self._start_part(schema)
            batch = _conform(batch, schema)
        self._rows += batch.num_rows
        self._waiting.append(batch)
        self._waiting_rows += batch.num_rows
        self._waiting_bytes += batch.nbytes
        if self._waiting_rows >= _ROW_GROUP_ROWS or self._waiting_bytes >= _ROW_GROUP_BYTES:
            self._write_row_group()
        self._on_rows(self._rows)

    def finish(self) -> Extract | None:
        """Return the file with all rows, or None if no batch had a column."""
        self._close_part()
        if len(self._parts) <= 1:
            return Extract(self._parts[0], self._rows, self._schema.names) if self._parts else None
        with ExtractWriter(self._folder) as whole:
            whole.add(empty_table(self._schema))
            for part in self._parts:
                for batch in read_batches(part):
                    whole.add(_conform(batch, self._schema))
                part.unlink()
            return whole.finish()

    def _start_part(self, schema: pa.Schema) -> None:
        self._close_part()
        self._schema = schema
        self._parts.append(self._folder / f"part-{new_id()}")
        try:
            # Iceberg stores short decimals as integers, so a build can then take the pages as they are.
            self._writer = pq.ParquetWriter(self._parts[-1], schema, store_decimal_as_integer=True)
        except pa.ArrowNotImplementedError as error:
            raise FetchError(f"A column cannot be stored as Parquet: {error}", hint="Turn it into text.") from None

    def _write_row_group(self) -> None:
        if self._writer and self._waiting_rows:
            self._writer.write_table(pa.concat_tables(self._waiting))
        self._waiting, self._waiting_rows, self._waiting_bytes = [], 0, 0

    def _close_part(self) -> None:
        self._write_row_group()
        if self._writer:
            self._writer.close()
            self._writer = None


def empty_table(schema: pa.Schema) -> pa.Table:
    """Return a batch that only tells the columns. Arrow's own method fails for a list of UUIDs."""
    return pa.Table.from_batches([], schema)


def read_batches(path: Path) -> Iterator[pa.Table]:
    """Yield the rows of an extract, a row group at a time."""
    with pq.ParquetFile(path) as file:
        for index in range(file.num_row_groups):
            yield file.read_row_group(index)


def require_distinct_names(names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise FetchError(f'{count} columns are named "{name}".', hint="Give each a name of its own, with AS.")


def _widen(known: pa.Schema, arriving: pa.Schema) -> pa.Schema:
    types = dict(zip(known.names, known.types, strict=True))
    for field in arriving:
        types[field.name] = _common_type(types.get(field.name, field.type), field.type)
    return pa.schema(types)


def _common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    """Return a type that holds the values of both. Text does, where no other can."""
    if one == other:
        return one
    if any(map(pa.types.is_floating, (one, other))) and any(map(pa.types.is_decimal, (one, other))):
        return pa.string()
    if pa.types.is_decimal(one) or pa.types.is_decimal(other):
        # Arrow would leave room for only 18 of an integer's 19 digits.
        one, other = (pa.decimal128(19, 0) if pa.types.is_integer(type_) else type_ for type_ in (one, other))
    with suppress(pa.ArrowTypeError, pa.ArrowInvalid):
        schemas = [pa.schema({"value": type_}) for type_ in (one, other)]
        common = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        if not pa.types.is_decimal(common) or common.precision <= MAX_DECIMAL_DIGITS:
            return common
    return pa.string()


def _conform(batch: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return a batch in a wider schema."""
    names = set(batch.column_names)
    columns = [
        _cast(batch[field.name], field) if field.name in names else pa.nulls(batch.num_rows, field.type)
        for field in schema
    ]
    return pa.Table.from_arrays(columns, schema=schema)


def _cast(column: pa.ChunkedArray, field: pa.Field) -> pa.ChunkedArray | pa.Array:
    if column.type == field.type:
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), field.type)
    if field.type == pa.string():
        return to_text(column.to_pylist())
    try:
        return column.cast(field.type)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise FetchError(
            f'Column "{field.name}" has values of the types {column.type} and {field.type}, and neither holds both.',
            hint="Give them one type.",
        ) from None
