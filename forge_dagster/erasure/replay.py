"""Cleans one state of a transform, by computing it again from its cleaned inputs.

The result has nothing of the erased rows, whatever the query does with them. Mostly it is the old state less some rows
or cells. If it is not, as with a sum, it is no longer what was known at the time. It is stored all the same, since
rollbacks and later states need it, but a read at that time is refused.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import date

from forge_dagster.core.errors import ForgeError
from forge_dagster.core.quoting import ident
from forge_dagster.core.tables import States, TableState
from forge_dagster.lineage.recipes import recipe_of
from forge_dagster.pipeline.context import BuildContext
from forge_dagster.pipeline.recipe import SqlRecipe
from forge_dagster.pipeline.step import Step, Transform
from forge_dagster.pipeline.today import TODAY_CODE
from forge_dagster.sql import changes
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.value_comparison import added_and_removed_rows
from forge_dagster.sql.writer import TableWriter, cast_columns_sql, stored_columns
from forge_dagster.store.records import Entry
from forge_dagster.store.store import Store

#: More new rows than this are not compared with the old ones, which takes their number squared.
_MAX_ROWS_WITH_BLANKS = 20_000


@dataclass(frozen=True)
class Replayed:
    """How a state's rows have to change."""

    #: A table of the net change. None if the columns have changed, or if the transform could not be run.
    change: str | None
    #: In that case, the state that takes its place.
    replacement: TableState | None = None
    is_row_by_row: bool = False
    has_failed: bool = False


@dataclass(frozen=True)
class Replayer:
    engine: Engine
    store: Store
    #: Those of today's code. A state stores the text of a query, but not that of a Python function.
    steps: Mapping[str, Step]

    def replay(self, table: str, state: TableState, entry: Entry, inputs: States) -> Replayed:
        engine = self.engine
        try:
            rows = self._rows_sql(table, state, entry, inputs)
            columns = engine.describe(rows)
            if not state.has_columns(stored_columns(columns)):
                return Replayed(None, TableWriter(engine, table).rewrite(rows, state.without_rows()))
            difference = changes.difference_sql(engine.scan(state), cast_columns_sql(rows, columns), state.columns)
            change = engine.materialize(difference)
        except ForgeError as error:
            if error.systemic:
                raise
            return self.failed(state)
        return Replayed(change, is_row_by_row=self._only_loses(f"FROM {change}", state.columns))

    @staticmethod
    def failed(state: TableState) -> Replayed:
        return Replayed(None, state.without_rows(), has_failed=True)

    def _rows_sql(self, table: str, state: TableState, entry: Entry, inputs: States) -> str:
        engine, recipe = self.engine, recipe_of(state)
        if isinstance(recipe, SqlRecipe):
            for name, each in inputs.items():
                engine.bind(name, engine.scan(each))
            return f"FROM {engine.materialize(recipe.query)}"
        step = self.steps.get(table)
        if isinstance(step, Transform) and step.run_date and TODAY_CODE in entry.code:
            step = step.on_date(date.fromisoformat(entry.code[TODAY_CODE]))
        if step is None or not step.code.items() <= entry.code.items():
            raise ForgeError("The code that built it has changed.")
        return engine.scan(step.stage_locally(BuildContext(engine, self.store, inputs, is_replay=True)).tables[table])

    def _only_loses(self, change: str, columns: Mapping[str, str]) -> bool:
        """Return whether each row that a change adds is one that it removes, with some values missing."""
        added, removed = added_and_removed_rows(self.engine, change, columns)
        if self.engine.count(added) > _MAX_ROWS_WITH_BLANKS:
            return False
        is_part = " AND ".join(
            f"(a.{name} IS NULL OR a.{name} IS NOT DISTINCT FROM r.{name})" for name in map(ident, columns)
        )
        return not self.engine.exists(f"FROM ({added}) a ANTI JOIN ({removed}) r ON {is_part}")

    def apply(self, table: str, state: TableState, replayed: Replayed) -> TableState:
        """Return a state with the same id and content version, and the replayed rows."""
        new = replayed.replacement or TableWriter(self.engine, table).apply_change(state, f"FROM {replayed.change}")
        return replace(new, id=state.id, version=state.version, notes=state.notes, change=None, auxiliary={})
