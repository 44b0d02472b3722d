"""Helps to look rows up by key: which files can be skipped, and which key column narrows the rows down most."""

from collections.abc import Mapping
from dataclasses import replace

from forge_dagster.core.column_stats import files_that_may_hold
from forge_dagster.core.datatypes import INTEGERS, TEXT
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.tables import TableState
from forge_dagster.sql.engine import FILE_INDEX, ROW_POSITION, Engine

_SAMPLE_ROWS = 30_000
#: No better column is sought than one that leaves at most this share of the rows.
_SELECTIVE_ENOUGH = 0.015
#: Of the columns with the most keys, so many are sampled.
_MAX_COLUMNS_SAMPLED = 3
#: The types of the keys by which files are skipped.
_TYPES_WITH_RANGES = (*INTEGERS, TEXT, "DATE")


def scan_files_with_keys(engine: Engine, state: TableState, column: str, keys: str) -> str:
    """Return a scan with positions that leaves out the files whose statistics rule out all values of the query `keys`.

    Such a file is not even opened. In the others, DuckDB skips row groups in the same way.
    """
    scan = engine.scan(state, positions=True)
    if len(state.files) < 2 or state.columns[column] not in _TYPES_WITH_RANGES:
        return scan
    [(low, high, has_null)] = engine.rows(f"SELECT min(key), max(key), count(key) < count(*) FROM ({keys}) k(key)")
    needed = files_that_may_hold(state, column, low, high, or_null=has_null)
    if len(needed) == len(state.files):
        return scan
    only_needed = engine.scan(replace(state, files=tuple(needed.values())), positions=True)
    index_in_state = f"({literal(list(needed))}::BIGINT[])[{FILE_INDEX} + 1]"
    return f"SELECT * REPLACE ({index_in_state} AS {FILE_INDEX}) FROM ({only_needed})"


def share_with_keys(engine: Engine, state: TableState, column: str, keys: str, enough: float) -> float:
    """Estimate the share of a table's rows whose value in a column is among those of the query `keys`.

    It looks at the first rows of the largest file. If their share is more than `enough`, it looks at the middle too and
    takes the lower one, as the file may be sorted by the column.
    """
    if not state.files:
        return 0
    file = max(state.files, key=lambda each: each.rows)
    size = min(file.rows, _SAMPLE_ROWS)
    rows = engine.scan(replace(state.only_columns([column]), files=(file,), deletes=()), positions=True)

    def share_from(start: int) -> float:
        sample = f"FROM ({rows}) WHERE {ROW_POSITION} BETWEEN {start} AND {start + size - 1}"
        matches = f"FROM ({sample}) r SEMI JOIN ({keys}) k(key) ON r.{ident(column)} IS NOT DISTINCT FROM k.key"
        return engine.count(matches) / size

    first = share_from(0)
    return first if first <= enough else min(first, share_from((file.rows - size) // 2))


def most_selective(engine: Engine, state: TableState, keys: str, columns: Mapping[str, str]) -> tuple[str, float]:
    """Return the column of a table by which the fewest of its rows have one of the keys, and their estimated share.

    Args:
        keys: A table, or a query in brackets.
        columns: Maps each column to choose from to its column in `keys`.
    """
    names = list(columns)
    if len(names) > 1:
        counts = ", ".join(f"approx_count_distinct({ident(stored)})" for stored in columns.values())
        [distinct_values] = engine.rows(f"SELECT {counts} FROM {keys}")
        names.sort(key=dict(zip(names, distinct_values, strict=True)).__getitem__, reverse=True)
    shares = {}
    for name in names[:_MAX_COLUMNS_SAMPLED]:
        values = f"SELECT {ident(columns[name])} FROM {keys}"
        shares[name] = share_with_keys(engine, state, name, values, _SELECTIVE_ENOUGH)
        if shares[name] <= _SELECTIVE_ENOUGH:
            break
    return min(shares.items(), key=lambda item: item[1])
