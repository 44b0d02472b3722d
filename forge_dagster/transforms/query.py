"""Builds a table from a query over a step's inputs: from their changes if that is safe and cheaper, or else in full.

SQL transforms use this, and so do the steps whose query FORGE writes.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from forge_dagster.core.tables import States, TableState
from forge_dagster.pipeline.context import BuildContext, StagedResult
from forge_dagster.pipeline.distribution import DistributedJob, plan_job, stage_partitions, task_count
from forge_dagster.pipeline.update import update_or_rebuild
from forge_dagster.transforms.incremental.builder import QueryBuilder
from forge_dagster.transforms.input_partitions import choose_partition_specs

StageLocally = Callable[[BuildContext], StagedResult]


def stage_query(
    context: BuildContext,
    table: str,
    query: str,
    inputs: Sequence[str],
    *,
    has_dynamic_pivot: bool = False,
    columns: Sequence[tuple[str, str]] = (),
    stage: StageLocally | None = None,
) -> StagedResult | DistributedJob:
    """Write the next state of a table that holds the result of a query.

    If the step passes its own `stage` method, a large full build is returned as a job in which each task calls that.
    It may also pass the result's `columns`, if it has them from `describe_result` anyway.
    """
    builder = QueryBuilder(context, table, query, inputs)

    def rebuild() -> TableState | DistributedJob:
        if stage and (job := _plan_distributed_build(context, query, inputs, stage)):
            return job
        return builder.rebuild(has_dynamic_pivot, columns)

    return update_or_rebuild(context, table, inputs, builder.update, rebuild)


def _plan_distributed_build(
    context: BuildContext, query: str, inputs: Sequence[str], stage: StageLocally
) -> DistributedJob | None:
    tasks = task_count(context, *(context.states[name] for name in inputs))
    if tasks <= 1:
        return None
    partition_specs = choose_partition_specs(context, query, inputs, tasks)
    return plan_job(context, partition_specs, partial(_build_partition, stage), stage_partitions)


def _build_partition(stage: StageLocally, context: BuildContext) -> States:
    return stage(replace(context, previous_inputs=None)).tables
