"""Estimates from a sample how much of a table has certain keys, and so which column finds its rows fastest."""

from collections.abc import Mapping
from dataclasses import replace

from forge_dagster.core.quoting import ident
from forge_dagster.core.tables import TableState
from forge_dagster.sql.engine import ROW_POSITION, Engine

_SAMPLE_ROWS = 30_000
#: No better column is sought than one that leaves at most this share of the rows.
_SELECTIVE_ENOUGH = 0.015
#: Of the columns with the most keys, so many are sampled.
_MAX_COLUMNS_SAMPLED = 3


def share_with_keys(engine: Engine, state: TableState, column: str, keys: str, enough: float) -> float:
    """Estimate the share of a table's rows whose value in a column is among those of the query `keys`.

    It looks at the first rows of the largest file. If their share is more than `enough`, it looks at the middle too and
    takes the lower one, as the file may be sorted by the column.
    """
    if not state.files:
        return 0
    file = max(state.files, key=lambda each: each.rows)
    fields, size = tuple(each for each in state.fields if each.name == column), min(file.rows, _SAMPLE_ROWS)
    rows = engine.scan(replace(state, fields=fields, files=(file,), deletes=()), positions=True)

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
