"""Decides whether updating a query's result should cost less than computing it again, and remembers how it went.

Sizes decide first. Small inputs are read faster than an update is planned, and a change to much of an input saves
nothing. Beyond that no estimate holds for every query. So an update gets the time that the last full build took. If
it needs more, it is given up, and the next few changes of that size go straight to a full build.

Whichever way is taken, the rows are the same.
"""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Self

from forge_dagster.core.errors import NotIncrementalError
from forge_dagster.core.tables import TableState
from forge_dagster.pipeline.context import BuildContext
from forge_dagster.sql.shared_clock import SharedClock
from forge_dagster.sql.time_limit import TimeLimit
from forge_dagster.transforms.incremental.inputs import LARGE_INPUT_ROWS, Budget
from forge_dagster.transforms.incremental.stages.stage import Stage

#: A query over small inputs is worth updating only if its full build takes at least this long.
SLOW_BUILD_SECONDS = 0.5
#: An update gets at least this long, since shorter times say more about the machine than about the query.
MIN_UPDATE_SECONDS = 0.5
#: The speed that is assumed for a query whose full build has not been timed.
ASSUMED_ROWS_PER_SECOND = 2_000_000
#: About how fast DuckDB reads Parquet on one core.
SCANNED_VALUES_PER_SECOND = 100_000_000
#: What did not pay is tried again after this many builds, as the data or the machine may have changed.
BUILDS_BEFORE_RETRY = 8
#: A slow update says nothing about a change that is this many times smaller.
MUCH_SMALLER = 4

_NOTE = "incremental"


@dataclass(frozen=True)
class BuildMemory:
    """What a query's earlier builds have learned. It is kept in the state's notes, so its field names are stored."""

    #: The elapsed time of the last full build, and how many rows its inputs had. 0 if it is not known.
    seconds: float = 0
    rows: int = 0
    stages: Sequence[Stage] = ()
    #: The full builds in a row that have kept no stages.
    builds_without_stages: int = 0
    #: The changed rows of the last update that took too long, and for how many more builds that counts.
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

    def __init__(self, context: BuildContext, inputs: Sequence[str], previous: TableState | None) -> None:
        self._context = context
        self._inputs = inputs
        self._input_rows = sum(context.states[name].rows for name in inputs)
        self.has_large_inputs = self._input_rows >= LARGE_INPUT_ROWS
        #: After a change of the code, or with --full, earlier builds tell nothing.
        self.memory = BuildMemory.of(previous) if context.previous_inputs is not None else None
        self._slow_change = 0

    @property
    def is_small(self) -> bool:
        """Whether a full build is so cheap that no update can be faster."""
        is_slow = self.memory is not None and self.memory.seconds >= SLOW_BUILD_SECONDS
        return not (self._context.always_incremental or self.has_large_inputs or is_slow)

    @property
    def should_try_stages(self) -> bool:
        """Whether a full build should look for stages. Looking costs time even if it finds none."""
        if self._context.always_incremental:
            return True
        return self.has_large_inputs and (self.memory or BuildMemory()).builds_without_stages % BUILDS_BEFORE_RETRY == 0

    @property
    def is_untimed(self) -> bool:
        """Whether the table is large, and has had no full build that could have found its stages."""
        context = self._context
        return self.has_large_inputs and not (self.memory or context.always_incremental or context.rows_per_task)

    def require_update_pays(self) -> None:
        """Raise NotIncrementalError if a full build should cost less than an update."""
        if self._context.always_incremental:
            return
        if self.is_small:
            raise NotIncrementalError("the small size of its inputs")
        self._context.require_small_changes(self._inputs)
        memory = self.memory
        if memory and memory.slow_for and self._changed_rows() * MUCH_SMALLER > memory.slow_change:
            raise NotIncrementalError("a recent change of this size for which that was cheaper")

    def budget(self) -> Budget | None:
        """Return what an update that starts now may spend, or None if it is to be made whatever it costs."""
        if self._context.always_incremental:
            return None
        if self.memory and self.memory.seconds:
            full_build = self.memory.seconds * self._input_rows / max(self.memory.rows, 1)
        else:
            full_build = self._input_rows / ASSUMED_ROWS_PER_SECOND
        seconds = max(full_build, MIN_UPDATE_SECONDS)
        # Work that other steps may share is not counted, up to a point.
        limit = TimeLimit(self._context.engine, seconds, extra_seconds=seconds)
        return Budget(limit, full_build * SCANNED_VALUES_PER_SECOND)

    def note_slow_update(self) -> None:
        self._slow_change = max(self._changed_rows(), 1)

    def after_full_build(self, stopwatch: "Stopwatch", stages: Sequence[Stage]) -> BuildMemory | None:
        """Return what to remember. That is nothing for a small table, whose state then depends on its rows alone."""
        memory = replace(self.memory or BuildMemory(), stages=stages)
        if self._context.always_incremental:
            return BuildMemory(stages=stages) if stages else None
        if not self.has_large_inputs and not stopwatch.has_worked_for(SLOW_BUILD_SECONDS):
            return None
        return replace(
            memory,
            seconds=round(stopwatch.elapsed, 3),
            rows=self._input_rows,
            builds_without_stages=0 if stages else memory.builds_without_stages + 1,
            slow_change=self._slow_change or memory.slow_change,
            slow_for=BUILDS_BEFORE_RETRY if self._slow_change else max(memory.slow_for - 1, 0),
        )

    def _changed_rows(self) -> int:
        return sum(map(self._context.count_changed_rows, filter(self._context.has_changed, self._inputs)))


class Stopwatch:
    """Measures from the moment at which it is made."""

    def __init__(self, clock: SharedClock) -> None:
        self._clock = clock
        self._start, self._start_of_cpu = clock.now(), time.process_time()

    @property
    def elapsed(self) -> float:
        return self._clock.now() - self._start

    def has_worked_for(self, seconds: float) -> bool:
        """Return whether so much time has passed, and not just in waiting for a busy machine."""
        return min(self.elapsed, time.process_time() - self._start_of_cpu) >= seconds
