"""Chooses how the inputs of a query are dealt out to tasks."""

from collections.abc import Mapping, Sequence
from functools import cache, partial

from forge_dagster.core.quoting import ident
from forge_dagster.pipeline.context import BuildContext
from forge_dagster.pipeline.distribution import PartitionSpec
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.tree import parse, walk
from forge_dagster.transforms.incremental.distribution import DistributionPlanner

#: A task must have less than this share of the work, or one might as well do all.
WORTHWHILE = 0.9
#: So many rows tell which of several columns deals a table out most evenly.
_SAMPLE = 200_000


def choose_partition_specs(
    context: BuildContext, query: str, inputs: Sequence[str], tasks: int
) -> dict[str, PartitionSpec]:
    """None if dividing would not pay."""
    engine, states = context.engine, {name: context.states[name] for name in inputs}
    rows = {name: state.rows for name, state in states.items()}
    # With few tasks no shuffle would pay in time, but it still bounds what one task holds.
    dealing = DistributionPlanner(
        engine, query, {name: state.columns for name, state in states.items()}, rows, max(tasks, 16)
    )
    if not dealing.distributions or (least := dealing.cost(dealing.distributions[0])) > WORTHWHILE * sum(rows.values()):
        return {}

    @cache
    def distinct(table: str, by: str) -> int:
        sample = f"FROM ({context.rows_sql(table)}) LIMIT {_SAMPLE}"
        return int(engine.value(f"SELECT approx_count_distinct({by}) FROM ({sample})")) if by else _SAMPLE

    ways = [way for way in dealing.distributions if dealing.cost(way) == least]
    way = max(ways, key=lambda way: min(distinct(*each) for each in way.items())) if ways[1:] else ways[0]
    idle = unread_columns(engine, query, {table: states[table].columns for table in way})
    return {
        table: PartitionSpec(states[table], by, partial(_without, idle[table]))
        if by and idle[table]
        else PartitionSpec(states[table], by)
        for table, by in way.items()
    }


def unread_columns(engine: Engine, query: str, columns: Mapping[str, Mapping[str, str]]) -> dict[str, dict[str, str]]:
    """The columns that the query neither names nor can reach without their names. Their values need not travel."""
    tree = parse(engine, query)
    assert tree is not None
    tables = [node for node in walk(tree) if node.get("type") == "BASE_TABLE"]
    # A call that is chained to a column has that as its schema.
    chained = [node["qualified_name"]["path"][:-1] for node in walk(tree) if node.get("class") == "FUNCTION"]
    references = [*filter(None, chained), *(n["column_names"] for n in walk(tree) if n.get("class") == "COLUMN_REF")]
    named = {part.lower() for each in (*references, *(n.get("using_columns", ()) for n in walk(tree))) for part in each}
    whole_rows = {(table["alias"] or table["table_name"]).lower() for table in tables}
    whole_rows &= {each[-1].lower() for each in references}
    is_open = any(
        node.get("class") in ("STAR", "POSITIONAL_REFERENCE")
        or node.get("ref_type") == "NATURAL"
        or (node.get("type") == "BASE_TABLE" and node["column_name_alias"])
        for node in walk(tree)
    )
    return {
        table: {} if is_open or whole_rows else {name: it for name, it in own.items() if name.lower() not in named}
        for table, own in columns.items()
    }


def _without(columns: Mapping[str, str], _: BuildContext, rows: str) -> str:
    blanks = ", ".join(f"CAST(NULL AS {type_}) AS {ident(name)}" for name, type_ in columns.items())
    return f"SELECT * REPLACE ({blanks}) FROM ({rows})"
