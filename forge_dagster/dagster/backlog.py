"""Reports to Dagster what was built outside its runs, a bounded part in each tick of the sensor.

Dagster gives a tick 60 seconds and its result 100 MB. The daemon then stores the events one by one before it starts the
tick's run. So a tick stays far below both limits, and the cursor says where the next one carries on.

Only the latest ledger entry of each dataset is reported: first its materializations, then its check results.
"""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

import dagster as dg

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.core.errors import ForgeError
from forge_dagster.core.table_names import is_private
from forge_dagster.dagster.events import DatasetEvents, check_result_arguments, progress_after
from forge_dagster.store.ledger.ledger import Head
from forge_dagster.store.records import Entry, Run
from forge_dagster.store.store import Store

MOST_EVENTS, MOST_BYTES, MOST_SECONDS = 500, 4_000_000, 15

Event = dg.AssetMaterialization | dg.AssetObservation | dg.AssetCheckEvaluation


@dataclass
class Cursor:
    """How far the ledger has been reported. Its text is `AFTER FIRST_RUN`, and while there is a backlog, JSON too.

    All entries up to `after` are reported, and so are those in `done`. For an entry that is partly reported,
    `partitions` and `checks` count what has been sent. `first_run` tells a ledger that was started afresh.
    """

    first_run: str
    after: int = 0
    done: list[int] = field(default_factory=list)
    partitions: dict[int, dict[str, int]] = field(default_factory=dict)
    checks: dict[int, int] = field(default_factory=dict)

    @classmethod
    def read(cls, text: str | None, first_run: str) -> Self:
        """Starts from the beginning if the text is of another ledger, or was edited into something else."""
        try:
            after, of_run, *rest = (text or "").split(" ", 2)
            done, partitions, checks = json.loads(rest[0]) if rest else ([], [], [])
            cursor = cls(of_run, int(after), list(done), dict(partitions), dict(checks))
        except (ValueError, TypeError):
            return cls(first_run)
        return cursor if of_run == first_run else cls(first_run)

    def __str__(self) -> str:
        progress = [self.done, list(self.partitions.items()), list(self.checks.items())]
        return f"{self.after} {self.first_run}" + (f" {json.dumps(progress)}" if any(progress) else "")


class BacklogBatch:
    """One tick's share of the backlog. `collect` fills `events` and moves the `cursor` past them."""

    def __init__(
        self, context: dg.SensorEvaluationContext, store: Store, compiled: CompiledProject, head: Head, started: float
    ) -> None:
        """`started` is the `time.monotonic()` at which the tick began."""
        self._context, self._store, self._compiled, self._head = context, store, compiled, head
        self._deadline = started + MOST_SECONDS
        self._bytes = 0
        self.cursor = Cursor.read(context.cursor, str(store.ledger.first_run_id()))
        self.events: list[Event] = []
        #: Whether anything is left for the next tick.
        self.has_more = False

    def collect(self) -> None:
        entries, reported = self._entries(), set(self.cursor.done)
        is_first = True
        for entry in (each for each in entries if each.id not in reported):
            # The time goes into counting a dataset's partitions. However slow a tick is, it takes one dataset.
            if not is_first and (len(self.events) >= MOST_EVENTS or time.monotonic() >= self._deadline):
                break
            is_first = False
            try:
                if not self._add_entry(entry):
                    break
                reported.add(entry.id)
            except ForgeError as error:
                self._context.log.error(f"{entry.dataset} cannot be reported, and will be tried again. {error}")
        left = {entry.id for entry in entries} - reported
        self.has_more = bool(left)
        if not left:
            self.cursor = Cursor(self.cursor.first_run, self._head.entry)
            return
        self.cursor.done = [entry.id for entry in entries if entry.id in reported]
        self.cursor.partitions = {entry: sent for entry, sent in self.cursor.partitions.items() if entry in left}
        self.cursor.checks = {entry: sent for entry, sent in self.cursor.checks.items() if entry in left}

    def _entries(self) -> list[Entry]:
        """The latest entries since the cursor, upstream first, since Dagster judges staleness by the events' order."""
        latest = self._head.latest
        entries = (latest[name] for name in dict.fromkeys([*self._compiled.manifest.nodes, *latest]) if name in latest)
        return [e for e in entries if e.id > self.cursor.after and e.status != "removed" and not is_private(e.dataset)]

    def _add_entry(self, entry: Entry) -> bool:
        """Add the entry's unsent events, and return whether they all fitted."""
        [(run, _)] = self._store.ledger.history(entry.id - 1, entry.id)
        for materialization in self._materializations(entry, run):
            if not self._add(materialization):
                return False
            self.cursor.partitions[entry.id] = progress_after(materialization)
        if run.dagster_run and self._context.instance.has_run(run.dagster_run):
            return True
        sent = self.cursor.checks.get(entry.id, 0)
        for number, check in enumerate(entry.checks[sent:], sent + 1):
            if not self._add(
                dg.AssetCheckEvaluation(**check_result_arguments(entry, check), blocking=check.severity == "abort")
            ):
                return False
            self.cursor.checks[entry.id] = number
        return True

    def _materializations(self, entry: Entry, run: Run) -> Iterator[dg.AssetMaterialization]:
        """Those that Dagster lacks. Its own run may have left some, if it was stopped or only ran the checks."""
        state = self._head.states.get(entry.dataset)
        if state is None or entry.id in self.cursor.checks:
            return
        credited = (
            (run, entry) if entry.status in ("built", "restored") else self._store.ledger.origin_of_state(state.id)
        )
        sent = self.cursor.partitions.get(entry.id, {})
        publication = DatasetEvents(self._context.instance, self._store, self._compiled, self._head, *credited, sent)
        if publication.is_unreported:
            yield from publication.events()

    def _add(self, event: Event) -> bool:
        """The first event of a tick always fits."""
        size = len(dg.serialize_value(event).encode())
        if self.events and (len(self.events) >= MOST_EVENTS or self._bytes + size > MOST_BYTES):
            return False
        self.events.append(event)
        self._bytes += size
        return True
