"""The lineage of one query or expression."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache

from forge_dagster.datatypes import TEXT
from forge_dagster.engine.session import Engine, empty
from forge_dagster.errors import Place
from forge_dagster.lineage.analysis import Analysis
from forge_dagster.lineage.edges import OTHERS, ROWS, Column, Edge, Flow
from forge_dagster.lineage.relations import Block, Relation, Table, Turn, Use, doubted, edges_of
from forge_dagster.sql.rules import names
from forge_dagster.sql.statement import Statement
from forge_dagster.sql.tree import function_name
from forge_dagster.tables import Shape

#: Aggregates that pick one of their values, and so tell nothing of how many rows they had. Even a sum may be a count.
_PICKING = names("any_value arg_max arg_min argmax argmin first last max max_by min min_by")


def analyse(
    engine: Engine, query: str, inputs: Mapping[str, Shape], bind: Callable[[], None] | None = None
) -> Relation:
    """`bind` gives the engine the inputs' rows. Without it they are empty, and only bound if a name is in doubt."""

    def bind_empty() -> None:
        for table, shape in inputs.items():
            engine.bind(table, empty(shape.columns or {"unknown": TEXT}))

    tables = {table.lower(): Table(table, shape.columns, shape.complete) for table, shape in inputs.items()}
    tree = Statement.parse(engine, query, Place("query", 1)).tree
    return Analysis(engine, tables, cache(bind or bind_empty), has_rows=bind is not None).query(tree)


def query_flow(engine: Engine, query: str, inputs: Mapping[str, Shape], result: Shape) -> Flow:
    """`result` holds the columns that the query is known to give."""
    with engine.scratch():
        relation = analyse(engine, query, inputs)
    uses: dict[str, list[Use]] = {ROWS: [Use(relation.rows)]}
    if result.complete and not relation.rest and len(relation.outputs) == len(result.columns):
        uses |= {name: [Use(output)] for name, output in zip(result.columns, relation.outputs, strict=True)}
    else:
        own = [] if result.complete else [output.name for output in relation.outputs if output.name]
        spellings = {name.lower(): name for name in (*own, *result.columns)}
        uses |= {name: relation.column(name) or doubted(relation.everything()) for name in spellings.values()}
        if not result.complete and (unnamed := relation.column(OTHERS)):
            uses[OTHERS] = unnamed
    return {name: frozenset(edges_of(found)) for name, found in uses.items()}


def counts_rows(engine: Engine, query: str, inputs: Mapping[str, Shape], columns: Iterable[str]) -> bool:
    """Whether one of these columns of a query's result may tell how many rows went into it."""
    with engine.scratch():
        relation = analyse(engine, query, inputs)
    waiting, seen = [use for name in columns for use in relation.column(name)], set()
    while waiting:
        use = waiting.pop()
        owner = use.output.owner
        is_cell = isinstance(owner, Turn) and use.output in owner.cells
        is_count = isinstance(owner, Block) and use.output is owner.counted
        if is_cell or is_count or set(map(function_name, use.within)) - _PICKING:
            return True
        if use.output not in seen:
            seen.add(use.output)
            waiting += [each for each in use.output.uses if each.way == "value"]
    return False


def expression_edges(engine: Engine, sql: str, table: str, shape: Shape) -> frozenset[Edge]:
    """Of an expression over one row of a table."""
    flow = query_flow(engine, f"SELECT {sql} AS value FROM t", {"t": shape}, Shape({"value": TEXT}))
    return frozenset(edge._replace(source=Column(table, edge.source.name)) for edge in flow["value"])


def columns_used(engine: Engine, sql: str, columns: Mapping[str, str]) -> tuple[str, ...]:
    used = {edge.source.name for edge in expression_edges(engine, sql, "", Shape(columns))}
    return tuple(name for name in columns if name in used)
