"""What a step builds from, and what it returns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from datetime import datetime
from math import ceil
from typing import NamedTuple

from forge_dagster.engine import changes
from forge_dagster.engine.session import Engine, SqlError
from forge_dagster.engine.writer import DriftError, Writer
from forge_dagster.incremental.relation import NotIncrementalError
from forge_dagster.lineage.markings import Markings
from forge_dagster.plan.arrivals import LandingFile
from forge_dagster.plan.landing import Landing
from forge_dagster.steps.division import MOST_TASKS, Cut, DividedError, Division, Finish, States
from forge_dagster.store.records import Delivery, now
from forge_dagster.store.store import Store
from forge_dagster.tables import WEIGHT, TableState

#: The share of an input's rows that may change before a build is full: for a small table, and for a large one.
SMALL_SHARE, LARGE_SHARE, LARGE_TABLE = 0.5, 0.2, 100_000

Tables = Callable[[], States]


class Reach(NamedTuple):
    """`sure` says that the sentence names something that is known to use the column."""

    sentence: str
    sure: bool


@dataclass(frozen=True)
class Work:
    """What a step builds from. `states` holds its inputs and its own earlier tables.

    `since` holds the input states that those tables were built from. It is None if they cannot be built upon.
    """

    engine: Engine
    store: Store
    states: Mapping[str, TableState]
    since: Mapping[str, TableState] | None = None
    landing: Landing | None = None
    pending: Sequence[LandingFile] = ()
    progress: Callable[[str], None] = lambda _: None
    #: Entered around each call of a user's function.
    guard: Callable[[], AbstractContextManager[None]] = nullcontext
    #: Whether a large change may be answered with a full build. Tests want the incremental way at any size.
    economical: bool = True
    #: When the run began. It is the arrival of each statement that is new.
    arrival: datetime = field(default_factory=now)
    #: Whether to build with the clock and the decisions that the step's published tables were built with.
    replays: bool = False
    #: The markings whose values no message may show.
    secrets: Markings = field(default_factory=Markings)
    #: Tells in a sentence what a column of a source reaches, if anything.
    reach: Callable[[str, str], Reach] = lambda *_: Reach("", sure=False)
    #: Set where a larger full build can be handed to a cluster, by raising DividedError.
    rows_per_task: int | None = None
    #: In a part of such a build: the query for its share of each cut.
    shares: Mapping[str, str] = field(default_factory=dict)
    _changes: dict[str, str] = field(default_factory=dict, init=False)

    def rows(self, table: str) -> str:
        return self.shares.get(table) or self.engine.scan(self.states[table])

    def tasks_for(self, *states: TableState) -> int:
        largest = max((state.rows for state in states), default=0)
        return min(ceil(largest / self.rows_per_task), MOST_TASKS) if self.rows_per_task else 1

    def divide(self, cuts: Mapping[str, Cut], part: Callable[["Work"], States], finish: Finish) -> None:
        """Leave the rest to a cluster, if there is one and a table is large enough. The functions travel there."""
        if (tasks := self.tasks_for(*(cut.state for cut in cuts.values()))) > 1:
            raise DividedError(Division(tasks, cuts, part, finish))

    def settled(self, tables: States) -> dict[str, TableState]:
        """Tables that tasks have made in parts, as their next states."""
        writers = {name: Writer(self.engine, name) for name in tables}
        return {
            name: writer.settle(writer.compact(tables[name]), self.states.get(name)) for name, writer in writers.items()
        }

    def _old(self, table: str) -> TableState:
        assert self.since is not None
        return self.since[table]

    def old_rows(self, table: str) -> str:
        return self.engine.scan(self._old(table))

    def has_moved(self, table: str) -> bool:
        return self._old(table).version != self.states[table].version

    def change(self, table: str) -> str:
        """The query for an input's net change since the step's tables were built."""
        if table not in self._changes:
            later = self.store.ledger.states_after(table, self._old(table).id)
            self._changes[table] = changes.between(self.engine, self._old(table), later, self.states[table])
        return self._changes[table]

    def update_or_rebuild(
        self,
        table: str,
        inputs: Sequence[str],
        update: Callable[[TableState], TableState],
        rebuild: Callable[[], TableState],
    ) -> "Staged":
        """Build on the table's last state where there is one and that can be shown right, and else say why not."""
        if table not in self.states:
            return Staged({table: rebuild()})
        return self.update_or_rebuild_all(
            inputs, lambda: {table: update(self.states[table])}, lambda: {table: rebuild()}
        )

    def update_or_rebuild_all(self, inputs: Sequence[str], update: Tables, rebuild: Tables) -> "Staged":
        cause = ""
        if self.since is not None:
            try:
                with self.engine.scratch():
                    self.require_same_columns(inputs)
                    return Staged(update(), incremental=True)
            except (NotIncrementalError, DriftError) as obstacle:
                cause = str(obstacle)
            except SqlError as error:
                # Old and new rows meet in the terms of a change, where they may fail though each state is sound.
                is_marked = any(map(self.secrets.in_table, inputs))
                said = (is_marked and error.redacted) or error.problems[0].what
                cause = f"an error in its change ({said.rstrip('.')})"
            finally:
                self._changes.clear()
        try:
            return Staged(rebuild(), cause=cause)
        except DividedError as divided:
            raise DividedError(divided.division, cause) from None

    def require_same_columns(self, tables: Iterable[str]) -> None:
        for table in tables:
            if not self._old(table).has_columns(self.states[table].columns):
                raise NotIncrementalError(f"new columns in {table}")

    def require_small_changes(self, tables: Iterable[str]) -> None:
        """Beyond a point, computing rows before and after costs more than computing all of them once."""
        for table in filter(self.has_moved, tables if self.economical else ()):
            old, new = self._old(table).rows, self.states[table].rows
            most = (old + new) * (LARGE_SHARE if new > LARGE_TABLE else SMALL_SHARE)
            if (
                abs(new - old) > most
                or (self.engine.value(f"SELECT sum(abs({WEIGHT})) FROM ({self.change(table)})") or 0) > most
            ):
                raise NotIncrementalError(f"the size of the change in {table}")


@dataclass(frozen=True)
class Staged:
    """New states that are not published yet.

    Only a raw step has an `error` as well: it publishes the files that it accepted, and lists the others in `left`.
    """

    tables: Mapping[str, TableState]
    incremental: bool = False
    #: Completes "built in full because of ...", where there was a state to build upon.
    cause: str = ""
    warnings: Sequence[str] = ()
    deliveries: Sequence[Delivery] = ()
    left: Sequence[LandingFile] = ()
    error: str | None = None


def as_settled(work: Work, tables: States) -> Staged:
    """The finish of a division that needs no more."""
    return Staged(work.settled(tables))
