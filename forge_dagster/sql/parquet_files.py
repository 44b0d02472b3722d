"""Writes one Parquet file into the warehouse, and reads the column statistics from the footer of such a file."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from forge_dagster.core import datatypes
from forge_dagster.core.column_stats import MAX_TEXT_LENGTH, parse_bound, shorten_upper_bound
from forge_dagster.core.quoting import literal
from forge_dagster.core.tables import ColumnStats, DataFile, Field, new_id
from forge_dagster.sql.engine import Engine

#: Only so many columns of a file get statistics, since each state of its table repeats them in the ledger.
MAX_COLUMNS_WITH_STATS = 32

#: Matches the text of a 32-bit number, decimal or date that is far from zero.
_LARGE_VALUE = re.compile(r"infinity|\d{7}-|\d{10}")


class _Chunk(NamedTuple):
    """What a footer says about one column in one row group."""

    column: str
    row_group: int
    rows: int
    nulls: int | None
    lower: str | None
    upper: str | None
    physical_type: str
    encodings: str


def write_file(
    engine: Engine, query: str, folder: str, fields: Sequence[Field] = (), *, version: int = 2, keeps_order: bool = True
) -> DataFile:
    """Stage a query's rows as a new Parquet file in a folder of the warehouse, even if there are no rows.

    Args:
        fields: The query's columns, if Iceberg is to read the file. It then has their field ids and statistics.
        version: The newest version of Parquet whose encodings may be used.
        keeps_order: If false, rows are written in any order, which saves the memory that DuckDB needs to keep it.
    """
    path = (engine.staging_prefix / folder / f"{new_id()}.parquet").as_posix()
    target = engine.warehouse.folder / path
    target.parent.mkdir(parents=True, exist_ok=True)
    engine.staged_paths.append(path)
    options = "FORMAT parquet"
    if fields:
        options += f", FIELD_IDS {literal({field.name: _field_ids(field.id, field.type) for field in fields})}"
    if not keeps_order:
        options += ", PRESERVE_ORDER false"

    def write(parquet_version: int) -> tuple[int, list[_Chunk]]:
        rows = int(engine.value(f"COPY ({query}) TO {literal(target)} ({options}, PARQUET_VERSION v{parquet_version})"))
        return rows, _read_footer(engine, path) if fields and rows else []

    rows, chunks = write(version)
    if any(map(_has_wide_deltas, chunks)):
        rows, chunks = write(1)
    return DataFile(path, rows, target.stat().st_size, stats=_column_stats(chunks, fields))


def read_stats(engine: Engine, path: str, fields: Sequence[Field]) -> tuple[ColumnStats, ...]:
    """Return the statistics for the `DataFile` of a Parquet file in the warehouse, whoever wrote it.

    The fields are found in the file by name, and must have the same types there.
    """
    return _column_stats(_read_footer(engine, path), fields)


def _field_ids(field_id: int, type_: str) -> object:
    """Return a column's value in DuckDB's FIELD_IDS option. Nested fields take the ids after its own, depth first."""
    _, children = datatypes.nested_parts(type_)
    ids: dict[str, object] = {"__duckdb_field_id": field_id}
    next_id = field_id + 1
    for name, child_type in children:
        ids[name] = _field_ids(next_id, child_type)
        next_id += datatypes.field_count(child_type)
    return ids if len(ids) > 1 else field_id


def _read_footer(engine: Engine, path: str) -> list[_Chunk]:
    rows = engine.rows(
        "SELECT path_in_schema, row_group_id, row_group_num_rows, stats_null_count, stats_min_value, stats_max_value, "
        f"type, encodings FROM parquet_metadata({engine.warehouse_paths_sql([path])})"
    )
    return [_Chunk(*row) for row in rows]


def _has_wide_deltas(chunk: _Chunk) -> bool:
    """Return whether a chunk has delta-encoded 32-bit values that are very large.

    DuckDB may pack their differences in 33 bits, which no other reader takes.
    """
    if chunk.physical_type != "INT32" or "DELTA" not in chunk.encodings:
        return False
    return _LARGE_VALUE.search(f"{chunk.lower} {chunk.upper}") is not None


def _column_stats(chunks: Sequence[_Chunk], fields: Sequence[Field]) -> tuple[ColumnStats, ...]:
    """Combine the row groups' statistics into the file's, for the first columns that are not nested."""
    by_column = defaultdict(list)
    for chunk in chunks:
        by_column[chunk.column].append(chunk)
    row_groups = len({chunk.row_group for chunk in chunks})
    stats = []
    for field in fields:
        nested_kind, _ = datatypes.nested_parts(field.type)
        own = [] if nested_kind else by_column[field.name]
        # A column has too many chunks if its name is also the path of a nested field, such as "address, city".
        if own and len(own) == row_groups and all(chunk.nulls is not None for chunk in own):
            stats.append(_combine(own, field))
        if len(stats) == MAX_COLUMNS_WITH_STATS:
            break
    return tuple(stats)


def _combine(chunks: Sequence[_Chunk], field: Field) -> ColumnStats:
    with_values = [chunk for chunk in chunks if chunk.nulls != chunk.rows]
    lower = _extreme(min, [chunk.lower for chunk in with_values], field.type)
    upper = _extreme(max, [chunk.upper for chunk in with_values], field.type)
    if field.type == datatypes.TEXT:
        lower = lower and lower[:MAX_TEXT_LENGTH]
        upper = upper and shorten_upper_bound(upper)
    elif field.type == "DOUBLE":
        # To Iceberg, -0.0 is less than 0.0. A footer may name either for both.
        lower = "-0.0" if lower == "0.0" else lower
        upper = "0.0" if upper == "-0.0" else upper
    return ColumnStats(field.id, sum(chunk.nulls or 0 for chunk in chunks), lower, upper)


def _extreme(choose: Callable[..., Any], bounds: Sequence[str | None], type_: str) -> str | None:
    """Return the least or the greatest of some bounds, or None unless all of them are known."""
    values = {text: parse_bound(text, type_) for text in bounds}
    for text, value in values.items():
        # Another writer may cut a text in the middle of a character. DuckDB then shows escaped bytes.
        if text is None or value is None or "\\x" in text or (type_ == "DOUBLE" and "nan" in text):
            return None
    extreme: str | None = choose(values, key=values.get, default=None)
    return extreme
