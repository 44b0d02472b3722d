"""The lineage of one query or expression."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import Location
from forge_dagster.core.tables import InferredSchema
from forge_dagster.sql.column_lineage.analysis import QueryAnalyser
from forge_dagster.sql.column_lineage.edges import ROWS, UNKNOWN_COLUMNS, Column, Edge, Flow
from forge_dagster.sql.column_lineage.relations import InputTable, Pivot, Relation, Select, Use, as_uncertain, edges_of
from forge_dagster.sql.determinism import name_set
from forge_dagster.sql.engine import Engine, empty_table_sql
from forge_dagster.sql.statement import Statement
from forge_dagster.sql.tree import function_name

#: Aggregates that pick one of their values, and so tell nothing of how many rows they had. Even a sum may be a count.
_PICKING = name_set("any_value arg_max arg_min argmax argmin first last max max_by min min_by")


def analyse_query(
    engine: Engine, query: str, inputs: Mapping[str, InferredSchema], bind: Callable[[], None] | None = None
) -> Relation:
    """`bind` gives the engine the inputs' rows. Without it they are empty, and only bound if a name is in doubt."""

    def bind_empty() -> None:
        for table, schema in inputs.items():
            engine.bind(table, empty_table_sql(schema.columns or {"unknown": TEXT}))

    tables = {table.lower(): InputTable(table, schema.columns, schema.complete) for table, schema in inputs.items()}
    tree = Statement.parse(engine, query, Location("query", 1)).tree
    return QueryAnalyser(engine, tables, cache(bind or bind_empty), has_rows=bind is not None).query(tree)


def query_flow(engine: Engine, query: str, inputs: Mapping[str, InferredSchema], result: InferredSchema) -> Flow:
    """`result` holds the columns that the query is known to give."""
    with engine.scratch():
        relation = analyse_query(engine, query, inputs)
    uses: dict[str, list[Use]] = {ROWS: [Use(relation.rows)]}
    if result.complete and not relation.rest and len(relation.outputs) == len(result.columns):
        uses |= {name: [Use(output)] for name, output in zip(result.columns, relation.outputs, strict=True)}
    else:
        own = [] if result.complete else [output.name for output in relation.outputs if output.name]
        spellings = {name.lower(): name for name in (*own, *result.columns)}
        uses |= {name: relation.column(name) or as_uncertain(relation.everything()) for name in spellings.values()}
        if not result.complete and (unnamed := relation.column(UNKNOWN_COLUMNS)):
            uses[UNKNOWN_COLUMNS] = unnamed
    return {name: frozenset(edges_of(found)) for name, found in uses.items()}


def may_reveal_row_count(
    engine: Engine, query: str, inputs: Mapping[str, InferredSchema], columns: Iterable[str]
) -> bool:
    """Whether one of these columns of a query's result may tell how many rows went into it."""
    with engine.scratch():
        relation = analyse_query(engine, query, inputs)
    waiting, seen = [use for name in columns for use in relation.column(name)], set()
    while waiting:
        use = waiting.pop()
        owner = use.output.owner
        is_cell = isinstance(owner, Pivot) and use.output in owner.cells
        is_count = isinstance(owner, Select) and use.output is owner.counted
        if is_cell or is_count or set(map(function_name, use.within)) - _PICKING:
            return True
        if use.output not in seen:
            seen.add(use.output)
            waiting += [each for each in use.output.uses if each.way == "value"]
    return False


def expression_edges(engine: Engine, sql: str, table: str, schema: InferredSchema) -> frozenset[Edge]:
    """Of an expression over one row of a table."""
    flow = query_flow(engine, f"SELECT {sql} AS value FROM t", {"t": schema}, InferredSchema({"value": TEXT}))
    return frozenset(edge._replace(source=Column(table, edge.source.name)) for edge in flow["value"])


def columns_used(engine: Engine, sql: str, columns: Mapping[str, str]) -> tuple[str, ...]:
    used = {edge.source.name for edge in expression_edges(engine, sql, "", InferredSchema(columns))}
    return tuple(name for name in columns if name in used)
