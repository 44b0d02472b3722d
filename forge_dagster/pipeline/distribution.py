"""Describes a full build that is too large for one task, so that an executor can run it on a cluster.

A step returns a `DistributedJob` in place of its result. The executor splits the job's inputs into partitions, calls
`build_partition` in one task for each, and then calls `finish` in one task with the union of their tables. The
functions travel to other processes, so they hold no engine or connection.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import ceil

from forge_dagster.core.tables import States, TableState
from forge_dagster.pipeline.context import BuildContext, StagedResult
from forge_dagster.sql.writer import TableWriter

MAX_TASKS = 2000

#: The last stage of a job. It may return a further job, as matching does after mapping.
Finish = Callable[[BuildContext, States], "StagedResult | DistributedJob"]


@dataclass(frozen=True)
class PartitionSpec:
    """How to split one table among the tasks."""

    state: TableState
    #: Rows with the same values of this SQL go to the same task. Without it, each task takes a range of the files.
    hash_sql: str = ""
    #: Turns the query for some of the table's rows into the query for what the tasks receive.
    prepare: Callable[[BuildContext, str], str] = lambda _, rows: rows


@dataclass(frozen=True)
class DistributedJob:
    """A full build as work for many tasks."""

    tasks: int
    #: A task finds its partition of each under the same name, with `context.rows_sql`.
    inputs: Mapping[str, PartitionSpec]
    #: It sees the step's own tables without rows, and so keeps their field ids. It may return no table at all.
    build_partition: Callable[[BuildContext], States]
    finish: Finish
    #: As in `StagedResult`.
    full_build_cause: str = ""


def task_count(context: BuildContext, *states: TableState) -> int:
    """Return how many tasks the largest of these tables calls for. It is at most 1 where there is no cluster."""
    if not context.rows_per_task:
        return 1
    largest = max((state.rows for state in states), default=0)
    return min(ceil(largest / context.rows_per_task), MAX_TASKS)


def plan_job(
    context: BuildContext,
    inputs: Mapping[str, PartitionSpec],
    build_partition: Callable[[BuildContext], States],
    finish: Finish,
) -> DistributedJob | None:
    """Return a job if there is a cluster and an input is large enough. With None, the step builds in this task."""
    tasks = task_count(context, *(spec.state for spec in inputs.values()))
    return DistributedJob(tasks, inputs, build_partition, finish) if tasks > 1 else None


def combine_partitions(context: BuildContext, tables: States) -> dict[str, TableState]:
    """Turn the tables that the tasks have written into the step's next states, merging small files."""
    combined = {}
    for name, state in tables.items():
        writer = TableWriter(context.engine, name)
        # The tasks have not kept the previous state's auxiliary tables up to date.
        combined[name] = writer.reuse_if_unchanged(writer.compact(state), context.states.get(name)).with_auxiliary({})
    return combined


def stage_partitions(context: BuildContext, tables: States) -> StagedResult:
    """The `finish` of a job whose partitions together are already the whole result."""
    return StagedResult(combine_partitions(context, tables))
