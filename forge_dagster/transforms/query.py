"""Builds a table from a query over a step's inputs: from their changes where that can be shown right."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from forge_dagster.core.errors import NotIncrementalError
from forge_dagster.core.tables import States, TableState
from forge_dagster.pipeline.context import BuildContext, StagedResult
from forge_dagster.pipeline.distribution import (
    DistributedJob,
    plan_job,
    stage_partitions,
    task_count,
)
from forge_dagster.pipeline.update import update_or_rebuild
from forge_dagster.sql.writer import TableWriter, stored_columns
from forge_dagster.transforms.incremental.update import IncrementalUpdate, InputVersions
from forge_dagster.transforms.input_partitions import choose_partition_specs


def plan_update(context: BuildContext, query: str, inputs: Sequence[str]) -> IncrementalUpdate:
    moved = {
        name: InputVersions(
            context.previous_rows_sql(name),
            context.rows_sql(name),
            partial(context.change_sql, name) if context.has_changed(name) else None,
        )
        for name in inputs
    }
    return IncrementalUpdate(context.engine, query, moved)


def stage_query(
    context: BuildContext,
    table: str,
    query: str,
    inputs: Sequence[str],
    pivots: bool = False,
    stage: Callable[[BuildContext], StagedResult] | None = None,
) -> StagedResult | DistributedJob:
    """`pivots` says that the query's columns come from the data, which DuckDB does not allow in a view.

    A full build can be divided if the step gives its `stage`, which each task then runs on its share.
    """
    engine, writer = context.engine, TableWriter(context.engine, table)
    for name in inputs:
        engine.bind(name, context.rows_sql(name))

    def update(previous: TableState) -> TableState:
        planned = plan_update(context, query, inputs)
        context.require_small_changes(inputs)
        columns = engine.describe(query)
        if not previous.has_columns(stored_columns(columns)):
            raise NotIncrementalError("a change of its columns")
        return planned.apply(writer, previous, [type_ for _, type_ in columns])

    def rebuild() -> TableState | DistributedJob:
        if stage and (tasks := task_count(context, *(context.states[name] for name in inputs))) > 1:
            partition_specs = choose_partition_specs(context, query, inputs, tasks)
            if job := plan_job(context, partition_specs, partial(_part, stage), stage_partitions):
                return job
        return writer.rewrite(
            f"FROM {engine.materialize(query) if pivots else engine.create_view(query)}", context.states.get(table)
        )

    return update_or_rebuild(context, table, inputs, update, rebuild)


def _part(stage: Callable[[BuildContext], StagedResult], context: BuildContext) -> States:
    return stage(replace(context, previous_inputs=None)).tables
