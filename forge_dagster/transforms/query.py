"""Builds a table from a query over a step's inputs: from their changes if that is safe, and otherwise in full.

SQL transforms use this, and so do the steps whose query FORGE writes.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from forge_dagster.core.errors import NotIncrementalError
from forge_dagster.core.tables import States, TableState
from forge_dagster.pipeline.context import BuildContext, StagedResult
from forge_dagster.pipeline.distribution import DistributedJob, plan_job, stage_partitions, task_count
from forge_dagster.pipeline.update import update_or_rebuild
from forge_dagster.sql.writer import TableWriter, stored_columns
from forge_dagster.transforms.incremental.update import IncrementalUpdate, InputVersions
from forge_dagster.transforms.input_partitions import choose_partition_specs

Stage = Callable[[BuildContext], StagedResult]


def plan_update(context: BuildContext, query: str, inputs: Sequence[str]) -> IncrementalUpdate:
    """Work out how the query's result follows the changes of its inputs. Raise NotIncrementalError if it cannot."""
    versions = {}
    for name in inputs:
        change = partial(context.change_sql, name) if context.has_changed(name) else None
        versions[name] = InputVersions(context.previous_rows_sql(name), context.rows_sql(name), change)
    return IncrementalUpdate(context.engine, query, versions)


def stage_query(
    context: BuildContext,
    table: str,
    query: str,
    inputs: Sequence[str],
    *,
    has_dynamic_pivot: bool = False,
    stage: Stage | None = None,
) -> StagedResult | DistributedJob:
    """Write the next state of a table that holds the result of a query.

    If the step passes its own `stage` method, a large full build is returned as a job in which each task calls that.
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
        if stage and (job := _plan_distributed_build(context, query, inputs, stage)):
            return job
        # DuckDB allows no view whose columns come from the data.
        result = engine.materialize(query) if has_dynamic_pivot else engine.create_view(query)
        return writer.rewrite(f"FROM {result}", context.states.get(table))

    return update_or_rebuild(context, table, inputs, update, rebuild)


def _plan_distributed_build(
    context: BuildContext, query: str, inputs: Sequence[str], stage: Stage
) -> DistributedJob | None:
    tasks = task_count(context, *(context.states[name] for name in inputs))
    if tasks <= 1:
        return None
    partition_specs = choose_partition_specs(context, query, inputs, tasks)
    return plan_job(context, partition_specs, partial(_build_partition, stage), stage_partitions)


def _build_partition(stage: Stage, context: BuildContext) -> States:
    return stage(replace(context, previous_inputs=None)).tables
