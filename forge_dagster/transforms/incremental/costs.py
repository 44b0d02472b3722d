"""Decides whether updating a query's result should cost less than computing it again, and remembers how it went.

Sizes decide first. Small inputs are read faster than an update is planned, and a change to much of an input saves
nothing. Planning also grows with the tables that a query names, so a long query that runs fast is just run again.

Beyond that no estimate holds for every query. So an update gets the time that the last full build took. If it needs
more, it is given up, and the next few changes of that size go straight to a full build.

Times are read from the engine's `clock`. Whichever way is taken, the rows are the same.
"""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Self

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import NotIncrementalError
from forge_dagster.core.tables import TableState
from forge_dagster.pipeline.context import BuildContext
from forge_dagster.sql.time_limit import TimeLimit
from forge_dagster.transforms.incremental.inputs import LARGE_INPUT_ROWS, Budget, columns_read
from forge_dagster.transforms.incremental.outline import QueryOutline
from forge_dagster.transforms.incremental.stages.stage import Stage

#: A query over small inputs is worth updating only if its full build takes at least this long.
SLOW_BUILD_SECONDS = 0.5
#: An update gets at least this long, since shorter times say more about the machine than about the query.
MIN_UPDATE_SECONDS = 0.25
#: About how many values (rows times columns) DuckDB reads from Parquet. A text counts as several.
SCANNED_VALUES_PER_SECOND = 100_000_000
_VALUES_PER_TEXT = 3
#: What each table in a query adds to the planning of its update. For the first few, that is too little to matter.
PLANNING_SECONDS_PER_TABLE = 0.025
_TABLES_PLANNED_FOR_FREE = 3
#: A full build that has not been timed is assumed to take this many times as long as reading its inputs.
_UNTIMED_FACTOR = 10
#: What did not pay is tried again after this many builds, as the data or the machine may have changed.
BUILDS_BEFORE_RETRY = 8
#: A slow update says nothing about a change that is this many times smaller.
MUCH_SMALLER = 4

_NOTE = "incremental"


@dataclass(frozen=True)
class BuildMemory:
    """What a query's earlier builds have learned. It is kept in the state's notes, so its field names are stored."""

    #: The time of the last full build, and how many rows its inputs had. 0 if it is not known.
    seconds: float = 0
    rows: int = 0
    stages: Sequence[Stage] = ()
    #: For how many more full builds it is not worth looking for stages, because the last search found none.
    no_stages_for: int = 0
    #: The changed rows of the last update that took too long, and for how many more full builds that counts.
    slow_change: int = 0
    slow_for: int = 0

    @classmethod
    def of(cls, state: TableState | None) -> Self | None:
        """Return None if the table was small at its last full build, or if an earlier release built it."""
        if state is None or _NOTE not in state.notes:
            return None
        stored = state.notes[_NOTE]
        stages = tuple(Stage(name, query, tuple(reads)) for name, query, reads in stored["stages"])
        has_all_tables = {stage.name for stage in stages[:-1]} == state.auxiliary.keys()
        return cls(**{**stored, "stages": stages if has_all_tables else ()})

    def attach_to(self, state: TableState) -> TableState:
        stages = [[name, query, list(reads)] for name, query, reads in self.stages]
        return state.with_notes({**state.notes, _NOTE: {**asdict(self), "stages": stages}})

    @staticmethod
    def remove_from(state: TableState) -> TableState:
        return state.with_notes({key: value for key, value in state.notes.items() if key != _NOTE})


class CostModel:
    """Makes these decisions for one build of one query."""

    def __init__(
        self, context: BuildContext, outline: QueryOutline, inputs: Sequence[str], previous: TableState | None
    ) -> None:
        self._context = context
        self._outline = outline
        self._inputs = inputs
        self._input_rows = sum(context.states[name].rows for name in inputs)
        self.has_large_inputs = self._input_rows >= LARGE_INPUT_ROWS
        #: After a change of the code, or with --full, earlier builds tell nothing.
        self.memory = BuildMemory.of(previous) if context.previous_inputs is not None else None
        self._slow_change = 0

    @property
    def _seconds_to_read(self) -> float:
        """How long reading the inputs should take, once for each place in which the query names one."""
        values = {name.lower(): _count_values(self._context.states[name], self._outline.names) for name in self._inputs}
        return sum(values.get(name, 0) for name in self._outline.references or values) / SCANNED_VALUES_PER_SECOND

    @property
    def _seconds_to_plan(self) -> float:
        return max(len(self._outline.references) - _TABLES_PLANNED_FOR_FREE, 0) * PLANNING_SECONDS_PER_TABLE

    @property
    def _timed_seconds(self) -> float | None:
        """How long a full build should take now, if one has been timed."""
        if not self.memory or not self.memory.seconds:
            return None
        return self.memory.seconds * max(self._input_rows, 1) / max(self.memory.rows, 1)

    @property
    def cause_of_cheap_build(self) -> str | None:
        """Says why a full build is so cheap that no update can be faster, if it is."""
        seconds = self._timed_seconds
        if self._context.always_incremental:
            return None
        if not self.has_large_inputs and (seconds or 0) < SLOW_BUILD_SECONDS:
            return "the small size of its inputs"
        if seconds is not None and seconds < self._seconds_to_plan:
            return "the speed of its last full build"
        return None

    def require_update_pays(self) -> None:
        """Raise NotIncrementalError if a full build should cost less than an update."""
        if self._context.always_incremental:
            return
        if cause := self.cause_of_cheap_build:
            raise NotIncrementalError(cause)
        self._context.require_small_changes(self._inputs)
        memory = self.memory
        if memory and memory.slow_for and self._changed_rows() * MUCH_SMALLER > memory.slow_change:
            raise NotIncrementalError("a recent change of this size for which that was cheaper")

    def budget(self) -> Budget | None:
        """Return what an update that starts now may spend, or None if it is to be made whatever it costs."""
        if self._context.always_incremental:
            return None
        full_build = self._timed_seconds or self._seconds_to_read * _UNTIMED_FACTOR
        seconds = max(full_build, MIN_UPDATE_SECONDS)
        # Work that other steps may share is not counted, up to a point.
        limit = TimeLimit(self._context.engine, seconds, extra_seconds=seconds)
        return Budget(limit, full_build * SCANNED_VALUES_PER_SECOND)

    def note_slow_update(self) -> None:
        self._slow_change = max(self._changed_rows(), 1)

    @property
    def should_try_stages(self) -> bool:
        """Whether a full build should look for stages. That costs time, which only an update can win back."""
        if self._context.always_incremental:
            return True
        memory = self.memory or BuildMemory()
        if not self.has_large_inputs or self._slow_change or memory.slow_for or memory.no_stages_for:
            return False
        return (self._timed_seconds or self._seconds_to_read) >= self._seconds_to_plan

    @property
    def is_untimed(self) -> bool:
        """Whether the table has had no full build that could have found its stages, although they might pay."""
        context = self._context
        return not (self.memory or context.always_incremental or context.rows_per_task) and self.should_try_stages

    def after_full_build(self, seconds: float, stages: Sequence[Stage]) -> BuildMemory | None:
        """Return what to remember. That is nothing for a small table, whose state then depends on its rows alone."""
        if self._context.always_incremental:
            return BuildMemory(stages=stages) if stages else None
        if not self.has_large_inputs and seconds < SLOW_BUILD_SECONDS:
            return None
        memory = self.memory or BuildMemory()
        found_none = self.should_try_stages and not stages
        return replace(
            memory,
            seconds=round(seconds, 3),
            rows=self._input_rows,
            stages=stages,
            no_stages_for=BUILDS_BEFORE_RETRY if found_none else max(memory.no_stages_for - 1, 0),
            slow_change=self._slow_change or memory.slow_change,
            slow_for=BUILDS_BEFORE_RETRY if self._slow_change else max(memory.slow_for - 1, 0),
        )

    def _changed_rows(self) -> int:
        return sum(map(self._context.count_changed_rows, filter(self._context.has_changed, self._inputs)))


def _count_values(state: TableState, names: Collection[str] | None) -> int:
    return state.rows * sum(_VALUES_PER_TEXT if type_ == TEXT else 1 for type_ in columns_read(state, names).values())
