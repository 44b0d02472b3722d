"""What a step is given to build from, and what it returns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple

from forge_dagster.core.errors import NotIncrementalError, Problem
from forge_dagster.core.tables import WEIGHT, ChangeFile, States, TableState
from forge_dagster.pipeline.landing_file import LandingFile
from forge_dagster.pipeline.masking import MaskedColumns
from forge_dagster.pipeline.slices import InputStates, SharedChange, SliceCache
from forge_dagster.sql import changes
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.writer import TableWriter
from forge_dagster.store.records import Delivery, now
from forge_dagster.store.store import Store

#: The fraction of an input's old and new rows that may change before a full build is the cheaper way.
MAX_CHANGE_IN_SMALL_TABLE = 0.5
MAX_CHANGE_IN_LARGE_TABLE = 0.2
LARGE_TABLE_ROWS = 100_000


class ColumnImpact(NamedTuple):
    """A sentence that says what depends on a column. If `sure`, something is known to use the column."""

    sentence: str
    sure: bool


@dataclass(frozen=True)
class BuildContext:
    """Everything that a step may use while it builds its tables."""

    engine: Engine
    store: Store
    #: The current states of the step's inputs, and of its own tables if it has been built before.
    states: States
    #: The input states from which its own tables were built. None means that it must build in full.
    previous_inputs: States | None = None
    #: The new landing files, for the step that takes a source's deliveries.
    pending: Sequence[LandingFile] = ()
    #: Called with a few words about what the step is doing.
    progress: Callable[[str], None] = lambda _: None
    #: When the run began. New statements are known from then on.
    started_at: datetime = field(default_factory=now)
    #: The columns whose values no message may show.
    masked_columns: MaskedColumns = field(default_factory=MaskedColumns)
    #: Tells what depends on a column of a source, given the source and the column.
    column_impact: Callable[[str, str], ColumnImpact] = lambda *_: ColumnImpact("", sure=False)
    #: The parts of large tables that the steps of this build share.
    slices: SliceCache = field(default_factory=SliceCache)
    #: The views whose queries have become part of the step's own. Their markings count as those of inputs.
    inlined_views: Sequence[str] = ()

    #: Set by `forge verify`: use the clock and the decisions of the published build, and keep nothing.
    is_replay: bool = False
    #: Whether to take the incremental way wherever there is one, even if a full build would cost less.
    always_incremental: bool = False
    #: Entered around each call of a user's function. Unit tests use it to forbid side effects.
    guard: Callable[[], AbstractContextManager[None]] = nullcontext

    #: Set on Spark: a full build with more rows than this may be returned as a `DistributedJob`.
    rows_per_task: int | None = None
    #: In one task of such a job: the query for the task's partition of each of the job's inputs.
    partitions: Mapping[str, str] = field(default_factory=dict)

    _changes: dict[str, str] = field(default_factory=dict, init=False)

    def without_view(self, table: str) -> "BuildContext":
        """Forget a step's own table if that has been a view so far. It has no rows to build upon or to compare with."""
        if table not in self.states or not self.states[table].view:
            return self
        return replace(self, states={name: state for name, state in self.states.items() if name != table})

    def writer(self, table: str) -> TableWriter:
        """Return a writer that shares the rows which it looks up with the later steps of the build."""
        return TableWriter(self.engine, table, share_rows=self.slices.share_rows)

    def rows_sql(self, table: str) -> str:
        """Return the query for a table's current rows, or for this task's partition of them."""
        return self.partitions.get(table) or self.engine.scan(self.states[table])

    def previous_rows_sql(self, table: str) -> str:
        """Return the query for an input's rows at the time of the step's last build."""
        return self.engine.scan(self._previous(table))

    def has_changed(self, table: str) -> bool:
        """Return whether an input has other rows than at the step's last build."""
        return self._previous(table).version != self.states[table].version

    def change_sql(self, table: str) -> str:
        """Return the query for the rows that an input has gained and lost since then, each with its `WEIGHT`."""
        if table not in self._changes:
            _, old, new = self.input_states(table)
            later = [new] if self._recorded_change(table) else self.store.ledger.states_after(table, old.id)
            self._changes[table] = changes.between_states(self.engine, old, later, new)
        return self._changes[table]

    def shared_change(self, table: str) -> SharedChange:
        """Return the same change as tables, which are made once for all steps of the build."""
        return self.slices.change(self.engine, self.input_states(table), lambda: self.change_sql(table))

    def input_states(self, table: str) -> InputStates:
        return InputStates(table, self._previous(table), self.states[table])

    def _recorded_change(self, table: str) -> ChangeFile | None:
        """Return the file with an input's whole change, if one build made all of it."""
        change = self.states[table].change
        return change if change and change.since == self._previous(table).version else None

    def forget_changes(self) -> None:
        """Call this once the engine has dropped the temporary tables that `change_sql` made."""
        self._changes.clear()

    def require_same_columns(self, tables: Iterable[str]) -> None:
        """Raise NotIncrementalError if one of these inputs has other columns than at the last build."""
        for table in tables:
            if not self._previous(table).has_columns(self.states[table].columns):
                raise NotIncrementalError(f"new columns in {table}")

    def require_small_changes(self, tables: Iterable[str]) -> None:
        """Raise NotIncrementalError if one of these inputs has changed so much that a full build costs less."""
        if self.always_incremental:
            return
        for table in filter(self.has_changed, tables):
            old_rows, new_rows = self._previous(table).rows, self.states[table].rows
            fraction = MAX_CHANGE_IN_LARGE_TABLE if new_rows > LARGE_TABLE_ROWS else MAX_CHANGE_IN_SMALL_TABLE
            limit = (old_rows + new_rows) * fraction
            # The row counts often settle it without computing the change.
            if abs(new_rows - old_rows) > limit or self.count_changed_rows(table) > limit:
                raise NotIncrementalError(f"the size of the change in {table}")

    def count_changed_rows(self, table: str) -> int:
        """Return how many rows an input has gained and lost."""
        if change := self._recorded_change(table):
            return change.added + change.removed
        return int(self.engine.value(f"SELECT sum(abs({WEIGHT})) FROM ({self.change_sql(table)})") or 0)

    def _previous(self, table: str) -> TableState:
        assert self.previous_inputs is not None
        return self.previous_inputs[table]


@dataclass(frozen=True)
class StagedResult:
    """The new states of a step's tables. Their files are written, but nothing is published yet."""

    tables: States
    incremental: bool = False
    #: Completes "built in full because of ...", if there was an earlier state that could not be updated.
    full_build_cause: str = ""
    warnings: Sequence[str] = ()

    # Only the step that takes a source's deliveries sets the rest. It can accept some files and refuse others.
    deliveries: Sequence[Delivery] = ()
    #: The pending files that were not accepted.
    files_left: Sequence[LandingFile] = ()
    #: Why they were refused. These fail the step, although its tables are published.
    problems: Sequence[Problem] = ()
