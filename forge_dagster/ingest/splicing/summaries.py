"""Decodes every value of a file, and finds the count and the bounds of each column in each row group."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.quoting import ident
from forge_dagster.ingest.splicing.columns import Column
from forge_dagster.ingest.splicing.errors import CannotSpliceError
from forge_dagster.ingest.splicing.structs import FileMetaData
from forge_dagster.sql.engine import Engine, SqlError, path_list_sql


class Summary(NamedTuple):
    """The number of a chunk's values that are not NULL, and their physical bounds if it has any."""

    values: int
    least: Any
    greatest: Any


def common_text_bounds(delivered: FileMetaData, columns: Sequence[Column]) -> dict[str, tuple[str, str]]:
    """Return the bounds of each text column for which all of a delivery's row groups claim the same.

    That is typical of codes and categories. Checking such bounds is much faster than finding them.
    """
    bounds = {}
    for position, column in enumerate(columns):
        chunks = [group.columns[position].meta_data for group in delivered.row_groups]
        claims = {
            (chunk.statistics.min_value, chunk.statistics.max_value) if chunk and chunk.statistics else (None, None)
            for chunk in chunks
        }
        if column.field.type == TEXT and len(claims) == 1:
            [(least, greatest)] = claims
            if least is not None and greatest is not None:
                bounds[column.field.name] = least.decode(errors="replace"), greatest.decode(errors="replace")
    return bounds


def summarize(
    engine: Engine, path: Path, columns: Sequence[Column], group_number: str, claimed: Mapping[str, tuple[str, str]]
) -> list[list[Summary]]:
    """Return the summaries by row group and column. `claimed` bounds are only checked, and left out where wrong.

    `group_number` names the column that tells the row groups apart:

        SELECT (count(id), min(id), max(id)), ... FROM file GROUP BY group_number ORDER BY group_number
    """
    items = []
    parameters: list[str] = []
    for column in columns:
        name = ident(column.field.name)
        bounds = [f"min({name})", f"max({name})"]
        if column.field.name in claimed:
            # As parameters, the values stay out of the log.
            parameters += claimed[column.field.name]
            least, greatest = f"${len(parameters) - 1}", f"${len(parameters)}"
            bounds = [
                f"if(bool_and({name} BETWEEN {least} AND {greatest}), {each}, NULL)" for each in (least, greatest)
            ]
        items.append(f"(count({name}), {', '.join(map(column.physical_value_sql, bounds))})")
    rows = f"read_parquet({path_list_sql([path])}, hive_partitioning = false)"
    query = f"SELECT {', '.join(items)} FROM {rows} GROUP BY {group_number} ORDER BY {group_number}"
    try:
        return [[Summary(*summary) for summary in group] for group in engine.rows(query, *parameters)]
    except SqlError:
        raise CannotSpliceError("a page cannot be decoded") from None
