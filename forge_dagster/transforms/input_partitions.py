"""Chooses how the inputs of a query are partitioned among the tasks of a distributed build.

`DistributionPlanner` finds the valid choices from the query alone. This module picks one with the help of the data.
"""

from collections.abc import Mapping, Sequence
from functools import cache, partial

from forge_dagster.core.quoting import ident
from forge_dagster.pipeline.context import BuildContext
from forge_dagster.pipeline.distribution import PartitionSpec
from forge_dagster.sql.binding import referenced_names
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.tree import parse
from forge_dagster.transforms.incremental.distribution import ARBITRARY_SPLIT, DistributionPlanner

#: If each task would have more than this share of the whole work, one task might as well do all of it.
_MAX_SHARE_PER_TASK = 0.9
#: Costs are estimated for at least this many tasks. With fewer, no shuffle would save time, but it still limits how
#: much one task has to hold.
_MIN_TASKS_FOR_COSTS = 16
#: How many rows are read to tell which of several keys splits a table most evenly.
_SAMPLE_ROWS = 200_000


def choose_partition_specs(
    context: BuildContext, query: str, inputs: Sequence[str], tasks: int
) -> dict[str, PartitionSpec]:
    """Return how to partition each input that is not broadcast. Return nothing if distributing would not pay."""
    columns = {name: context.states[name].columns for name in inputs}
    rows = {name: context.states[name].rows for name in inputs}
    planner = DistributionPlanner(context.engine, query, columns, rows, max(tasks, _MIN_TASKS_FOR_COSTS))
    if not planner.distributions:
        return {}
    lowest_cost = planner.cost(planner.distributions[0])
    if lowest_cost > _MAX_SHARE_PER_TASK * sum(rows.values()):
        return {}
    cheapest = [distribution for distribution in planner.distributions if planner.cost(distribution) == lowest_cost]
    chosen = _most_even(context, cheapest)
    unread = unread_columns(context.engine, query, {table: columns[table] for table in chosen})
    specs = {}
    for table, key in chosen.items():
        if key != ARBITRARY_SPLIT and unread[table]:
            specs[table] = PartitionSpec(context.states[table], key, partial(_with_nulls, unread[table]))
        else:
            specs[table] = PartitionSpec(context.states[table], key)
    return specs


def _most_even(context: BuildContext, distributions: Sequence[Mapping[str, str]]) -> Mapping[str, str]:
    """Return the distribution whose worst key has the most distinct values."""
    if len(distributions) == 1:
        return distributions[0]

    @cache
    def distinct_values(table: str, key: str) -> int:
        if key == ARBITRARY_SPLIT:
            return _SAMPLE_ROWS
        sample = f"FROM ({context.rows_sql(table)}) LIMIT {_SAMPLE_ROWS}"
        return int(context.engine.value(f"SELECT approx_count_distinct({key}) FROM ({sample})"))

    return max(distributions, key=lambda keys: min(distinct_values(table, key) for table, key in keys.items()))


def unread_columns(engine: Engine, query: str, columns: Mapping[str, Mapping[str, str]]) -> dict[str, dict[str, str]]:
    """Return the columns of each table that a query cannot read, so that a shuffle need not send their values."""
    tree = parse(engine, query)
    assert tree is not None
    names = referenced_names(tree)
    if names is None:
        return {table: {} for table in columns}
    return {
        table: {name: type_ for name, type_ in types.items() if name.lower() not in names}
        for table, types in columns.items()
    }


def _with_nulls(columns: Mapping[str, str], _: BuildContext, rows: str) -> str:
    """Set some columns of a query to NULL: `SELECT * REPLACE (CAST(NULL AS TEXT) AS note) FROM (rows)`."""
    nulls = ", ".join(f"CAST(NULL AS {type_}) AS {ident(name)}" for name, type_ in columns.items())
    return f"SELECT * REPLACE ({nulls}) FROM ({rows})"
