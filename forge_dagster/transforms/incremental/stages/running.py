"""Brings the stages of a query up to date, from the first to the last."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from forge_dagster.core.errors import NotIncrementalError
from forge_dagster.core.tables import States, TableState
from forge_dagster.pipeline.context import BuildContext
from forge_dagster.sql.writer import TableWriter
from forge_dagster.transforms.incremental.inputs import LARGE_INPUT_ROWS, Budget, StoredInput, bind_input
from forge_dagster.transforms.incremental.relation import RelationContext
from forge_dagster.transforms.incremental.stages.stage import Stage, is_stage
from forge_dagster.transforms.incremental.update import IncrementalUpdate


@dataclass(frozen=True)
class StageRunner:
    """Runs stages over the states of a build's context, in which stages count as inputs."""

    context: BuildContext
    writer: TableWriter
    #: The names in the user's query that may be columns, if it reads no others.
    names: Collection[str] | None
    #: None if the update is to be made whatever it costs.
    budget: Budget | None = None

    def plan_update(self, stage: Stage) -> IncrementalUpdate:
        """Analyse a stage, without reading any rows."""
        relations = RelationContext(self.context.engine, self.context.slices)
        largest = self._largest_input_rows(stage)
        inputs = {
            name: StoredInput(relations, self.context, name, self._names_in(name), self.budget, largest)
            for name in stage.reads
        }
        return IncrementalUpdate(relations, stage.query, inputs)

    def _largest_input_rows(self, stage: Stage) -> int:
        return max((self.context.states[name].rows for name in stage.reads), default=0)

    def _names_in(self, table: str) -> Collection[str] | None:
        return None if is_stage(table) else self.names

    def apply(self, update: IncrementalUpdate, previous: TableState) -> TableState:
        return update.apply(self.writer, previous, may_rewrite=self.budget is not None)

    def update_all(self, stages: Sequence[Stage], previous: TableState) -> TableState:
        """Return the state that follows `previous`, with its auxiliary tables."""
        runner, auxiliary = self, {}
        for stage in stages[:-1]:
            old = previous.auxiliary[stage.name]
            auxiliary[stage.name] = runner._update(stage, old)
            runner = runner._with_stages({stage.name: old}, auxiliary)
        return runner._update(stages[-1], previous).with_auxiliary(auxiliary)

    def _with_stages(self, old: States, new: States) -> "StageRunner":
        context = self.context
        states, previous_inputs = {**context.states, **new}, {**(context.previous_inputs or {}), **old}
        return replace(self, context=replace(context, states=states, previous_inputs=previous_inputs))

    def _update(self, stage: Stage, previous: TableState) -> TableState:
        """Update one stage. One that reads an earlier stage is run again if its inputs are small or it has to be."""
        context, engine = self.context, self.context.engine
        if not any(map(context.has_changed, stage.reads)):
            return previous
        with engine.scratch():
            if not stage.reads_a_stage:
                return self.apply(self.plan_update(stage), previous)
            if context.always_incremental or self._largest_input_rows(stage) >= LARGE_INPUT_ROWS:
                with suppress(NotIncrementalError):
                    context.require_small_changes(stage.reads)
                    return self.apply(self.plan_update(stage), previous)
            for name in stage.reads:
                bind_input(context, name, self._names_in(name))
            return self.writer.rewrite(stage.rows_sql(engine, previous.columns), previous)
