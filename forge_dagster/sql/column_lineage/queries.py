"""The entry points for the column lineage of one SQL query or expression."""

import json
from collections.abc import Callable, Iterable, Mapping
from functools import cache

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import Location
from forge_dagster.core.tables import InferredSchema
from forge_dagster.sql.column_lineage.analysis import QueryAnalyser
from forge_dagster.sql.column_lineage.edges import ROWS, UNKNOWN_COLUMNS, Column, Edge, Flow
from forge_dagster.sql.column_lineage.fields import Route
from forge_dagster.sql.column_lineage.relations import (
    InputTable,
    Pivot,
    Relation,
    Select,
    Use,
    as_uncertain,
    copy_of,
    edges_of,
)
from forge_dagster.sql.engine import Engine, empty_table_sql
from forge_dagster.sql.functions import name_set
from forge_dagster.sql.memo import remembered
from forge_dagster.sql.statement import Statement
from forge_dagster.sql.tree import function_name

#: Aggregates that pick one of their values, and so tell nothing of how many rows they had. Even a sum may be a count.
_VALUE_PICKING = name_set("any_value arg_max arg_min argmax argmin first last max max_by min min_by")


def analyse_query(
    engine: Engine, query: str, inputs: Mapping[str, InferredSchema], bind_rows: Callable[[], None] | None = None
) -> Relation:
    """Return the relation of a whole query.

    `bind_rows` gives the engine the inputs' rows. Without it, empty tables stand in for them.
    """

    def bind_empty() -> None:
        for table, schema in inputs.items():
            engine.bind(table, empty_table_sql(schema.columns or {"unknown": TEXT}))

    tables = {table.lower(): InputTable(table, schema.columns, schema.complete) for table, schema in inputs.items()}
    tree = Statement.parse(engine, query, Location("query", 1)).tree
    return QueryAnalyser(engine, tables, cache(bind_rows or bind_empty), has_rows=bind_rows is not None).analyse(tree)


def query_flow(engine: Engine, query: str, inputs: Mapping[str, InferredSchema], result: InferredSchema) -> Flow:
    """Return the edges into each column of a query's result. `result` has the columns that it is known to give."""

    def compute() -> str:
        flow = _analyse_flow(engine, query, inputs, result)
        return json.dumps({name: list(edges) for name, edges in flow.items()})

    schemas = [(list(schema.columns.items()), schema.complete) for schema in (result, *inputs.values())]
    stored = remembered(("flow", query, list(inputs), schemas), compute)
    return {
        name: frozenset(
            Edge(Column(*source), way, sure, Route(tuple(field), tuple(into), is_copy))
            for source, way, sure, (field, into, is_copy) in edges
        )
        for name, edges in stored.items()
    }


def _analyse_flow(engine: Engine, query: str, inputs: Mapping[str, InferredSchema], result: InferredSchema) -> Flow:
    with engine.scratch():
        relation = analyse_query(engine, query, inputs)
    uses = {ROWS: [Use(relation.rows)], **_result_uses(relation, result)}
    return {name: frozenset(edges_of(column_uses)) for name, column_uses in uses.items()}


def _result_uses(relation: Relation, result: InferredSchema) -> dict[str, list[Use]]:
    """Match the result's columns with the relation's outputs: by position if all are known, and else by name."""
    if result.complete and not relation.unknown_columns and len(relation.outputs) == len(result.columns):
        return {name: [copy_of(output)] for name, output in zip(result.columns, relation.outputs, strict=True)}
    output_names = [] if result.complete else [output.name for output in relation.outputs if output.name]
    spellings = {name.lower(): name for name in (*output_names, *result.columns)}
    uses = {name: relation.column(name) or as_uncertain(relation.all_columns()) for name in spellings.values()}
    if not result.complete and (unknown := relation.column(UNKNOWN_COLUMNS)):
        uses[UNKNOWN_COLUMNS] = unknown
    return uses


def may_reveal_row_count(
    engine: Engine, query: str, inputs: Mapping[str, InferredSchema], columns: Iterable[str]
) -> bool:
    """Return whether one of these result columns may tell how many rows went into it, as `count(*)` does."""
    with engine.scratch():
        relation = analyse_query(engine, query, inputs)
    waiting, seen = [use for name in columns for use in relation.column(name)], set()
    while waiting:
        use = waiting.pop()
        owner = use.output.owner
        is_pivot_cell = isinstance(owner, Pivot) and use.output in owner.cell_conditions
        is_count = isinstance(owner, Select) and use.output is owner.source_rows
        if is_pivot_cell or is_count or any(function_name(call) not in _VALUE_PICKING for call in use.within):
            return True
        if use.output not in seen:
            seen.add(use.output)
            waiting += [each for each in use.output.uses if each.way == "value"]
    return False


def expression_edges(engine: Engine, sql: str, table: str, schema: InferredSchema) -> frozenset[Edge]:
    """Return the edges into an expression over one row of a table."""
    flow = query_flow(engine, f"SELECT {sql} AS value FROM t", {"t": schema}, InferredSchema({"value": TEXT}))
    return frozenset(
        edge._replace(source=Column(table, edge.source.name), route=edge.route.computed) for edge in flow["value"]
    )


def columns_used(engine: Engine, sql: str, columns: Mapping[str, str]) -> tuple[str, ...]:
    """Return those of some columns that an expression uses, in their order."""
    used = {edge.source.name for edge in expression_edges(engine, sql, "", InferredSchema(columns))}
    return tuple(name for name in columns if name in used)
