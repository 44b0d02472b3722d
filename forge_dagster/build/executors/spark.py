"""Runs steps and checks in Spark's tasks, each of which has its own DuckDB.

Spark only carries functions and bytes between machines. Every value is computed by DuckDB, so the result is the same
as on one machine. The driver handles the names of files, and never their rows.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from math import ceil
from typing import Any

from forge_dagster.build.executors.local import LocalExecutor, T
from forge_dagster.build.executors.partitions import RowRange, shuffle_out, split_rows, union_parts, with_partitions
from forge_dagster.build.executors.spark_context import context_for, pyspark, spark_errors
from forge_dagster.build.executors.spark_task import Task, TaskFailure, TaskResult, run_task, software_versions
from forge_dagster.config.settings import SparkSettings
from forge_dagster.core.caching import cached_property
from forge_dagster.core.quoting import idents
from forge_dagster.core.tables import States
from forge_dagster.core.wording import pluralize
from forge_dagster.expectations.base import Expectation
from forge_dagster.expectations.evaluate import check_partition, passed_result
from forge_dagster.pipeline.context import BuildContext, StagedResult
from forge_dagster.pipeline.distribution import DistributedJob, PartitionSpec, task_count
from forge_dagster.pipeline.step import Step
from forge_dagster.sql.engine import Engine
from forge_dagster.store.records import CheckResult
from forge_dagster.store.store import Store

#: A BuildContext that can be sent to a task, and that lacks only the task's engine.
ContextFactory = Callable[[Engine], BuildContext]

_COLUMNS_DIFFER = "Its tasks returned other columns or types, so one task built it again. Declare them under columns."


class SparkExecutor(LocalExecutor):
    """The executor for `engine: spark`."""

    def __init__(self, engine: Engine, store: Store, settings: SparkSettings) -> None:
        super().__init__(engine)
        self._store = store
        self._settings = settings

    @cached_property
    def _spark(self) -> Any:
        return context_for(self._settings)

    def run(self, function: Callable[[Engine], T]) -> T:
        call = self._as_task(function)
        value: T = self._collect(self._spark.parallelize([0], 1).map(lambda _: call()))[0]
        return value

    def stage(self, step: Step, context: BuildContext) -> StagedResult:
        """Start the step in one task. While that returns a job, run the job in many tasks and finish it in one."""
        if not self._settings.is_local and step.needs_local_files(context):
            return super().stage(step, context)
        single_task = _context_factory(context)
        if step.uses_column_impact:
            # This holds all of the project's code, which a task loads only if it has to explain a missing column.
            single_task = partial(single_task, column_impact=partial(_call_pickled, _pickle(context.column_impact)))
        may_distribute = partial(single_task, rows_per_task=self._settings.rows_per_task)
        outcome = self.run(lambda engine: step.stage(may_distribute(engine)))
        cause = ""
        while isinstance(outcome, DistributedJob):
            job, cause = outcome, cause or outcome.full_build_cause
            context.progress(f"dividing {step.helper_for or step.name} among {pluralize(job.tasks, 'task')}")
            own_tables = {name: context.states[name].without_rows() for name in step.tables if name in context.states}
            in_partition = partial(single_task, states={**context.states, **own_tables})
            parts = self._map_partitions(in_partition, job.inputs, job.tasks, job.build_partition)
            if (tables := union_parts(parts)) is None:
                staged = self.run(lambda engine: step.stage_locally(single_task(engine)))
                return replace(staged, warnings=[*staged.warnings, _COLUMNS_DIFFER]) if any(parts) else staged
            outcome = self.run(partial(_finish, job, tables, may_distribute))
        return replace(outcome, full_build_cause=cause or outcome.full_build_cause)

    def precheck(self, table: str, expectations: Sequence[Expectation], states: States) -> list[CheckResult]:
        context = BuildContext(self.engine, self._store, states, rows_per_task=self._settings.rows_per_task)
        tasks = task_count(context, states[table])
        if tasks <= 1:
            return []
        # Expectations that need the same rows in one task, such as all rows of a key, share one pass.
        groups: dict[tuple[str, ...], list[Expectation]] = {}
        for expectation in expectations:
            if expectation.partition_columns is not None:
                groups.setdefault(expectation.partition_columns, []).append(expectation)
        passing = []
        for columns, group in groups.items():
            spec = PartitionSpec(states[table])
            if columns:
                spec = PartitionSpec(states[table], idents(columns), partial(_select_columns, columns))
            check = partial(_check_partition, table, group)
            by_task = self._map_partitions(_context_factory(context), {table: spec}, tasks, check)
            passing += [expectation for expectation, *passed in zip(group, *by_task, strict=True) if all(passed)]
        return [passed_result(expectation, states) for expectation in passing]

    def _map_partitions(
        self,
        make_context: ContextFactory,
        inputs: Mapping[str, PartitionSpec],
        tasks: int,
        function: Callable[[BuildContext], T],
    ) -> list[T]:
        """Call a function in each task, after shuffling the inputs that are partitioned by hash."""
        to_shuffle = [
            (name, row_range)
            for name, spec in inputs.items()
            if spec.hash_sql and spec.state.rows
            for row_range in split_rows(spec.state, min(tasks, ceil(spec.state.rows / self._settings.rows_per_task)))
        ]
        send = self._as_task(lambda engine, name, rows: shuffle_out(make_context(engine), inputs[name], rows, tasks))
        call = self._as_task(
            lambda engine, task, files: function(with_partitions(make_context(engine), inputs, task, tasks, files))
        )
        if to_shuffle:
            sent = self._spark.parallelize(to_shuffle, len(to_shuffle)).flatMap(partial(_send, send))
            received = sent.partitionBy(tasks, int).values()
        else:
            received = self._spark.parallelize([], tasks)
        return self._collect(received.mapPartitionsWithIndex(partial(_receive, call)))

    def _as_task(self, function: Callable[..., Any]) -> Callable[..., TaskResult]:
        return partial(run_task, _pickle(Task(self._store, self.engine.options, function)), software_versions())

    def _collect(self, rdd: Any) -> list[Any]:
        """Wait for the tasks, take note of the files that they wrote, and raise the first error among them."""
        with spark_errors(self._settings):
            results: list[TaskResult] = rdd.collect()
        for result in results:
            self.engine.staged_paths += result.checksums
            self._store.warehouse.checksums.update(result.checksums)
        for result in results:
            if result.failure:
                raise result.failure.to_error()
        return [result.value for result in results]


def _context_factory(context: BuildContext) -> "partial[BuildContext]":
    values = {each.name: getattr(context, each.name) for each in fields(context) if each.init}
    del values["engine"], values["progress"], values["column_impact"], values["slices"]
    return partial(BuildContext, **values)


def _pickle(value: object) -> bytes:
    return bytes(pyspark().cloudpickle.dumps(value))


def _call_pickled(function: bytes, *arguments: Any) -> Any:
    return pickle.loads(function)(*arguments)


def _finish(
    job: DistributedJob, tables: States, make_context: ContextFactory, engine: Engine
) -> StagedResult | DistributedJob:
    return job.finish(make_context(engine), tables)


def _select_columns(columns: Sequence[str], _: BuildContext, rows: str) -> str:
    return f"SELECT {idents(columns)} FROM ({rows})"


def _check_partition(table: str, expectations: Sequence[Expectation], context: BuildContext) -> list[bool]:
    return check_partition(context.engine, context.rows_sql(table), expectations, context.states)


def _send(send: Callable[..., TaskResult], source: tuple[str, RowRange]) -> list[tuple[int, tuple[str, Any]]]:
    """Address each shuffled file to its task. A failure goes to the first task instead, which then reports it."""
    name, row_range = source
    result = send(name, row_range)
    if result.failure:
        return [(0, (name, result.failure))]
    return [(task, (name, content)) for task, content in result.value]


def _receive(call: Callable[..., TaskResult], task: int, items: Iterable[tuple[str, Any]]) -> Iterator[TaskResult]:
    def files() -> Iterator[tuple[str, bytes]]:
        for name, content in items:
            if isinstance(content, TaskFailure):
                raise content.to_error()
            yield name, content

    yield call(task, files())
