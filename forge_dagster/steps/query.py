"""Builds a table from a query over a step's inputs: from their changes where that can be shown right."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from forge_dagster.engine.writer import Writer, stored_columns
from forge_dagster.incremental.relation import NotIncrementalError
from forge_dagster.incremental.update import Moved, Update
from forge_dagster.steps.cuts import cuts_for
from forge_dagster.steps.division import States
from forge_dagster.steps.work import Staged, Work, as_settled
from forge_dagster.tables import TableState


def plan_update(work: Work, query: str, inputs: Sequence[str]) -> Update:
    moved = {
        name: Moved(work.old_rows(name), work.rows(name), partial(work.change, name) if work.has_moved(name) else None)
        for name in inputs
    }
    return Update(work.engine, query, moved)


def derive(
    work: Work,
    table: str,
    query: str,
    inputs: Sequence[str],
    pivots: bool = False,
    stage: Callable[[Work], Staged] | None = None,
) -> Staged:
    """`pivots` says that the query's columns come from the data, which DuckDB does not allow in a view.

    A full build can be divided if the step gives its `stage`, which each task then runs on its share.
    """
    engine, writer = work.engine, Writer(work.engine, table)
    for name in inputs:
        engine.bind(name, work.rows(name))

    def update(previous: TableState) -> TableState:
        planned = plan_update(work, query, inputs)
        work.require_small_changes(inputs)
        columns = engine.describe(query)
        if not previous.has_columns(stored_columns(columns)):
            raise NotIncrementalError("a change of its columns")
        return planned.apply(writer, previous, [type_ for _, type_ in columns])

    def rebuild() -> TableState:
        if stage and (tasks := work.tasks_for(*(work.states[name] for name in inputs))) > 1:
            work.divide(cuts_for(work, query, inputs, tasks), partial(_part, stage), as_settled)
        return writer.rewrite(f"FROM {engine.table(query) if pivots else engine.view(query)}", work.states.get(table))

    return work.update_or_rebuild(table, inputs, update, rebuild)


def _part(stage: Callable[[Work], Staged], work: Work) -> States:
    return stage(replace(work, since=None)).tables
