"""Builds a table from a query over a step's inputs: from their changes if that is safe and cheaper, or else in full.

SQL transforms use this, and so do the steps whose query FORGE writes.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from forge_dagster.core.errors import NotIncrementalError
from forge_dagster.core.quoting import idents
from forge_dagster.core.tables import States, TableState
from forge_dagster.pipeline.context import BuildContext, StagedResult
from forge_dagster.pipeline.distribution import DistributedJob, plan_job, stage_partitions, task_count
from forge_dagster.pipeline.update import update_or_rebuild
from forge_dagster.sql import binding
from forge_dagster.sql.engine import SqlError
from forge_dagster.sql.result_columns import describe_result
from forge_dagster.sql.time_limit import TimeLimitError
from forge_dagster.sql.tree import parse, walk
from forge_dagster.sql.writer import stored_columns
from forge_dagster.transforms.incremental.analysis import DYNAMIC_PIVOT, build_relation
from forge_dagster.transforms.incremental.costs import BuildMemory, CostModel
from forge_dagster.transforms.incremental.inputs import TooCostlyError, bind_input, columns_read
from forge_dagster.transforms.incremental.relation import InputRelation, RelationContext
from forge_dagster.transforms.incremental.select import SelectRelation
from forge_dagster.transforms.incremental.stages.planner import StagePlanner, may_have_stages
from forge_dagster.transforms.incremental.stages.running import StageRunner
from forge_dagster.transforms.incremental.stages.stage import Stage
from forge_dagster.transforms.incremental.update import IncrementalUpdate
from forge_dagster.transforms.input_partitions import choose_partition_specs

logger = logging.getLogger(__name__)

StageLocally = Callable[[BuildContext], StagedResult]

_ROWS_IN_LARGE_GROUP = 100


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


class QueryBuilder:
    """One build of one query."""

    def __init__(self, context: BuildContext, table: str, query: str, inputs: Sequence[str]) -> None:
        self._context = context
        self._engine = context.engine
        self._query = query
        self._inputs = inputs
        self._previous = context.states.get(table)
        self._writer = context.writer(table)
        #: None for a PIVOT whose columns come from the data.
        self._tree = tree = parse(context.engine, query)
        self._names = binding.referenced_names(tree) if tree else None
        references = [binding.table_key(node) for node in walk(tree or {}) if node.get("type") == "BASE_TABLE"]
        self._costs = CostModel(context, self._previous, inputs, references, self._names)

    @property
    def _stages(self) -> Sequence[Stage]:
        memory = self._costs.memory
        return memory.stages if memory and memory.stages else [Stage("", self._query, self._inputs)]

    def _result_columns(self) -> list[tuple[str, str]]:
        """Return the query's columns. Call it while the inputs are not bound."""
        inputs = {name: self._context.states[name].columns for name in self._inputs}
        return describe_result(self._engine, self._query, inputs)

    def _bind_inputs(self) -> None:
        for name in self._inputs:
            bind_input(self._context, name, self._names)

    def require_incremental(self) -> None:
        """Raise NotIncrementalError if the query keeps a build that is not cheap anyway from being incremental."""
        if self._costs.cause_of_cheap_build:
            return
        runner = StageRunner(self._context, self._writer, self._names)
        for stage in self._stages:
            if not stage.reads_a_stage and (obstacle := runner.plan_update(stage).obstacle):
                raise NotIncrementalError(obstacle)

    def update(self, previous: TableState) -> TableState:
        """Return the state that follows from the changes of the inputs, or raise NotIncrementalError."""
        context, costs = self._context, self._costs
        costs.require_update_pays()
        if self._tree is None:
            raise NotIncrementalError(DYNAMIC_PIVOT)
        columns = self._result_columns()
        if not previous.has_columns(stored_columns(columns)):
            raise NotIncrementalError("a change of its columns")
        budget = costs.budget()
        try:
            with budget.limit.enforced() if budget else nullcontext():
                return self._update(StageRunner(context, self._writer, self._names, budget), previous, columns)
        except TooCostlyError:
            costs.note_slow_update()
            raise
        except TimeLimitError:
            costs.note_slow_update()
            raise NotIncrementalError("an update that was taking longer than a full build") from None

    def _update(self, runner: StageRunner, previous: TableState, columns: Sequence[tuple[str, str]]) -> TableState:
        if len(self._stages) > 1:
            return runner.update_all(self._stages, previous).with_notes(previous.notes)
        update = runner.plan_update(self._stages[0])
        if update.obstacle:
            raise NotIncrementalError(update.obstacle)
        if list(update.root.columns.values()) != [type_ for _, type_ in columns]:
            raise NotIncrementalError("a subquery whose types depend on the query around it")
        if self._costs.is_untimed and self._would_gain_stages(update, previous):
            raise NotIncrementalError("the totals that it keeps from now on")
        return runner.apply(update, previous).with_notes(previous.notes)

    def _would_gain_stages(self, update: IncrementalUpdate, previous: TableState) -> bool:
        """Return whether the result is a few groups, each of which an update would compute again from many rows."""
        relations = [update.root, *update.root.descendants()]
        is_grouped = any(isinstance(each, SelectRelation) and each.grouping.is_grouped for each in relations)
        most_rows = max(self._context.states[name].rows for name in self._inputs)
        return is_grouped and not update.totals and previous.rows * _ROWS_IN_LARGE_GROUP <= most_rows

    def rebuild(self, has_dynamic_pivot: bool, columns: Sequence[tuple[str, str]]) -> TableState:
        """Return the state with the query's whole result, and with the stages that later updates will need."""
        start = self._engine.clock.now()
        state, stages = self._rebuild_in_stages() or (self._rebuild_whole(has_dynamic_pivot, columns), ())
        if memory := self._costs.after_full_build(self._engine.clock.now() - start, stages):
            return memory.attach_to(state)
        return BuildMemory.remove_from(state)

    def _rebuild_whole(self, has_dynamic_pivot: bool, columns: Sequence[tuple[str, str]]) -> TableState:
        self._bind_inputs()
        # DuckDB allows no view whose columns come from the data.
        create = self._engine.materialize if has_dynamic_pivot else self._engine.create_view
        return self._writer.rewrite(f"FROM {create(self._query)}", self._previous, columns).with_auxiliary({})

    def _rebuild_in_stages(self) -> tuple[TableState, Sequence[Stage]] | None:
        """Return None if the query has no stages, or if they fail. The user's own query then runs, or says why not."""
        context = self._context
        if context.is_replay or context.partitions or not self._costs.should_try_stages:
            return None
        if self._tree is None or not may_have_stages(self._tree):
            return None
        try:
            with self._engine.scratch():
                return self._compute_stages()
        except (NotIncrementalError, SqlError) as error:
            logger.debug("No stages are kept: %s", error)
            return None

    def _compute_stages(self) -> tuple[TableState, Sequence[Stage]] | None:
        context, engine = self._context, self._engine
        columns = self._result_columns()
        self._bind_inputs()
        relations, states = RelationContext(engine), {name: context.states[name] for name in self._inputs}
        inputs = {
            name: InputRelation(relations, name, columns_read(state, self._names), has_changed=True)
            for name, state in states.items()
        }
        sizes = {name: state.rows for name, state in states.items()}
        planner = StagePlanner(engine, sizes, keeps_all=context.always_incremental)
        if (planned := planner.plan(build_relation(relations, self._query, inputs))) is None:
            return None
        last, last_for_now = planned
        rows = last_for_now.rows_sql(engine)
        if [type_ for _, type_ in engine.describe(rows)] != [type_ for _, type_ in columns]:
            return None
        state = self._writer.rewrite(f"FROM ({rows}) t({idents(stored_columns(columns))})", self._previous)
        auxiliary = {stage.name: self._writer.rewrite(f"FROM {stage.name}", None) for stage in planner.stages}
        return state.with_auxiliary(auxiliary), [*planner.stages, last] if auxiliary else ()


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
