"""Replaces values by their ranks, which pandas compares exactly whatever type the values have.

    the column  2024-03-01, 9999-12-31, NULL, 2024-03-01   becomes  2, 3, NaN, 2
    min_value   2024-01-01                                  becomes  1

DuckDB sorts the values of the columns together with those of the arguments. So two ranks are equal, or one is
smaller, exactly where DuckDB says so of the values.
"""

from collections.abc import Sequence
from typing import Any

from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.expectations.gx.operands import Operand, in_common_type
from forge_dagster.sql.engine import Engine

#: The column that numbers the rows under check in their stored order.
ROW = f"{INTERNAL_PREFIX}row"


def rank_values(
    engine: Engine, rows: str, columns: Sequence[Operand], values: Sequence[Any] = (), ordered: bool = False
) -> tuple[list[Any], list[int | None]]:
    """Return a series of ranks for each column, and the rank of each value. None stays None.

    A value that no column can hold gets a negative number of its own.
    """
    present = {index: value for index, value in enumerate(values) if value is not None}
    keys, literals = in_common_type(engine, columns, list(present.values()), ordered)
    parts = [f"SELECT {key} AS v FROM ({rows})" for key in keys]
    arguments = f"SELECT unnest({list(present)}) AS position, unnest([{', '.join(literals)}]) AS v"
    if present:
        parts.append(f"SELECT v FROM ({arguments})")
    distinct = f"SELECT DISTINCT v FROM ({' UNION ALL '.join(parts)}) WHERE v IS NOT NULL"
    ranks = engine.materialize(f"SELECT v, row_number() OVER (ORDER BY v) AS rank FROM ({distinct})")
    join = f"LEFT JOIN {ranks} known ON own.v IS NOT DISTINCT FROM known.v"
    series = [
        fetch_series(engine, f"FROM (SELECT {ROW}, {key} AS v FROM ({rows})) own {join}", "rank::DOUBLE")
        for key in keys
    ]
    value_ranks = {}
    if present:
        value_ranks = dict(engine.rows(f"SELECT position, coalesce(rank, -1 - position) FROM ({arguments}) own {join}"))
    return series, [value_ranks.get(index) for index in range(len(values))]


def fetch_series(engine: Engine, rows: str, sql: str) -> Any:
    """Return the value of `sql` for each row, in stored order, as a pandas series."""
    return engine.arrow(f"SELECT {sql} FROM ({rows}) ORDER BY {ROW}").column(0).to_pandas()
