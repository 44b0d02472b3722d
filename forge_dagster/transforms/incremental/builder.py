"""Builds one query's table in either way: by updating it, or in full, together with the stages that updates need."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext

from forge_dagster.core.errors import NotIncrementalError
from forge_dagster.core.tables import TableState
from forge_dagster.pipeline.context import BuildContext
from forge_dagster.sql.engine import SqlError
from forge_dagster.sql.result_columns import describe_result
from forge_dagster.sql.time_limit import TimeLimitError
from forge_dagster.sql.writer import stored_columns
from forge_dagster.transforms.incremental.analysis import build_relation
from forge_dagster.transforms.incremental.costs import BuildMemory, CostModel
from forge_dagster.transforms.incremental.inputs import TooCostlyError, bind_input, columns_read
from forge_dagster.transforms.incremental.outline import QueryOutline
from forge_dagster.transforms.incremental.relation import InputRelation, Relation, RelationContext
from forge_dagster.transforms.incremental.select import SelectRelation
from forge_dagster.transforms.incremental.stages.dynamic_pivot import split_dynamic_pivot
from forge_dagster.transforms.incremental.stages.planner import StagePlanner, may_have_stages
from forge_dagster.transforms.incremental.stages.running import StageRunner
from forge_dagster.transforms.incremental.stages.stage import Stage
from forge_dagster.transforms.incremental.update import IncrementalUpdate

logger = logging.getLogger(__name__)


#: With this many input rows for each result row, keeping totals is cheaper than computing changed groups again.
_ROWS_IN_LARGE_GROUP = 100


class QueryBuilder:
    """One build of one query."""

    def __init__(self, context: BuildContext, table: str, query: str, inputs: Sequence[str]) -> None:
        self._context = context
        self._engine = context.engine
        self._query = query
        self._inputs = inputs
        self._previous = context.states.get(table)
        self._writer = context.writer(table)
        self._outline = QueryOutline(context.engine, query)
        self._costs = CostModel(context, self._outline, inputs, self._previous)

    @property
    def _stages(self) -> Sequence[Stage]:
        memory = self._costs.memory
        return memory.stages if memory and memory.stages else [Stage("", self._query, self._inputs)]

    def _result_columns(self) -> list[tuple[str, str]]:
        """Return the query's columns. Call it while the inputs are not bound."""
        inputs = {name: self._context.states[name].columns for name in self._inputs}
        return describe_result(self._engine, self._query, inputs)

    def _bind_inputs(self) -> None:
        # Leaving out unread columns speeds up planning. For small tables, finding them costs more than it saves.
        is_worth_it = self._costs.has_large_inputs or self._context.always_incremental
        for name in self._inputs:
            bind_input(self._context, name, self._outline.names if is_worth_it else None)

    def require_incremental(self) -> None:
        """Raise NotIncrementalError if the SQL rules out an update, unless a full build would be chosen anyway."""
        if self._costs.cause_of_cheap_build:
            return
        runner = StageRunner(self._context, self._writer, self._outline.names)
        for stage in self._stages:
            if not stage.reads_a_stage and (obstacle := runner.plan_update(stage).obstacle):
                raise NotIncrementalError(obstacle)

    def update(self, previous: TableState) -> TableState:
        """Return the state that follows from the changes of the inputs, or raise NotIncrementalError."""
        context, costs = self._context, self._costs
        costs.require_update_pays()
        if self._outline.tree is not None and not previous.has_columns(stored_columns(self._result_columns())):
            raise NotIncrementalError("a change of its columns")
        budget = costs.budget()
        try:
            with budget.limit.enforced() if budget else nullcontext():
                return self._update(StageRunner(context, self._writer, self._outline.names, budget), previous)
        except TooCostlyError:
            costs.note_slow_update()
            raise
        except TimeLimitError:
            costs.note_slow_update()
            raise NotIncrementalError("an update that was taking longer than a full build") from None

    def _update(self, runner: StageRunner, previous: TableState) -> TableState:
        if len(self._stages) > 1:
            return runner.update_all(self._stages, previous).with_notes(previous.notes)
        update = runner.plan_update(self._stages[0])
        if update.obstacle:
            raise NotIncrementalError(update.obstacle)
        if list(update.root.columns.values()) != [type_ for _, type_ in self._result_columns()]:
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
        if self._outline.tree is not None and not may_have_stages(self._outline.tree):
            return None
        try:
            with self._engine.scratch():
                return self._compute_stages() if self._outline.tree else self._compute_pivot_stages()
        except (NotIncrementalError, SqlError) as error:
            logger.debug("No stages are kept: %s", error)
            return None

    def _compute_stages(self) -> tuple[TableState, Sequence[Stage]] | None:
        columns, planner = self._result_columns(), self._new_planner()
        self._bind_inputs()
        if (planned := planner.plan(self._analyse(self._query))) is None:
            return None
        last, last_for_now = planned
        rows = last_for_now.rows_sql(self._engine, stored_columns(columns))
        if self._engine.describe(rows) != columns:
            return None
        return self._write(rows, planner.stages, last)

    def _compute_pivot_stages(self) -> tuple[TableState, Sequence[Stage]] | None:
        planner = self._new_planner()
        self._bind_inputs()
        split = split_dynamic_pivot(self._engine, self._query)
        last = split and planner.plan_pivot(self._analyse(split.below), split.above)
        return self._write(last.rows_sql(self._engine, ()), planner.stages, last) if last else None

    def _new_planner(self) -> StagePlanner:
        sizes = {name: self._context.states[name].rows for name in self._inputs}
        return StagePlanner(self._engine, sizes, keeps_all=self._context.always_incremental)

    def _analyse(self, query: str) -> Relation:
        """Return the relation of a query over the inputs, any of which may change later."""
        relations, states, names = RelationContext(self._engine), self._context.states, self._outline.names
        inputs = {
            name: InputRelation(relations, name, columns_read(states[name], names), True) for name in self._inputs
        }
        return build_relation(relations, query, inputs)

    def _write(self, rows: str, stages: Sequence[Stage], last: Stage) -> tuple[TableState, Sequence[Stage]]:
        """Write the result and the stages, which are bound in the engine."""
        state = self._writer.rewrite(rows, self._previous)
        auxiliary = {stage.name: self._writer.rewrite(f"FROM {stage.name}", None) for stage in stages}
        return state.with_auxiliary(auxiliary), [*stages, last] if stages else ()
