"""Builds a table from a query over a step's inputs."""

from collections.abc import Sequence

from forge_dagster.engine.writer import Writer
from forge_dagster.steps.base import Staged, Work


def derive(work: Work, table: str, query: str, inputs: Sequence[str], pivots: bool = False) -> Staged:
    """`pivots` says that the query's columns come from the data, which DuckDB does not allow in a view."""
    engine = work.engine
    for name in inputs:
        engine.bind(name, work.rows(name))
    result = engine.table(query) if pivots else engine.view(query)
    return Staged({table: Writer(engine, table).rewrite(f"FROM {result}", work.states.get(table))})
