"""Reports to Dagster what was built outside its runs, a bounded part in each tick of the sensor.

Dagster gives a tick 60 seconds and its result 100 MB. The daemon then stores the events one by one before it starts the
tick's run. So a tick stays far below both limits, and the cursor says where the next one carries on.

Only the latest ledger entry of each dataset is reported: first its materializations, then its check results. An
entry that was reported before comes again, without its checks, if its asset has a wrong badge.
"""

import json
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

import dagster as dg

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.core.errors import ForgeError
from forge_dagster.core.table_names import is_private
from forge_dagster.dagster.badges import has_wrong_badge
from forge_dagster.dagster.events import DatasetEvents, check_result_arguments, progress_after
from forge_dagster.dagster.names import asset_key
from forge_dagster.store.ledger.ledger import Head
from forge_dagster.store.records import Entry, Run
from forge_dagster.store.store import Store

# The limits of one tick.
MAX_EVENTS = 500
MAX_BYTES = 4_000_000
MAX_SECONDS = 15

Event = dg.AssetMaterialization | dg.AssetObservation | dg.AssetCheckEvaluation


@dataclass
class Cursor:
    """How far the ledger has been reported.

    Dagster stores it as the text `AFTER FIRST_RUN`. While there is a backlog, the other fields follow as JSON.
    """

    #: The id of the ledger's first run. It differs once the store has been deleted and started afresh.
    first_run: str
    #: All entries up to this id are reported.
    after: int = 0
    #: Later entries that are reported.
    done: list[int] = field(default_factory=list)
    #: For each partly reported entry, how far its series of partitions has got.
    partitions: dict[int, dict[str, int]] = field(default_factory=dict)
    #: For each partly reported entry, how many of its check results have been sent.
    checks: dict[int, int] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str | None, first_run: str) -> Self:
        """Return the stored cursor. If it is of another ledger or cannot be read, start from the beginning."""
        try:
            after, stored_first_run, *progress = (text or "").split(" ", 2)
            done, partitions, checks = json.loads(progress[0]) if progress else ([], [], [])
            cursor = cls(stored_first_run, int(after), list(done), dict(partitions), dict(checks))
        except (ValueError, TypeError):
            return cls(first_run)
        return cursor if cursor.first_run == first_run else cls(first_run)

    def __str__(self) -> str:
        text = f"{self.after} {self.first_run}"
        progress = [self.done, list(self.partitions.items()), list(self.checks.items())]
        return f"{text} {json.dumps(progress)}" if any(progress) else text


class BacklogBatch:
    """The part of the backlog that one tick reports."""

    def __init__(
        self,
        context: dg.SensorEvaluationContext,
        store: Store,
        compiled: CompiledProject,
        head: Head,
        current: Collection[str],
        started: float,
    ) -> None:
        """`current` are the datasets that need no build. `started` is the `time.monotonic()` when the tick began."""
        self._context = context
        self._store = store
        self._compiled = compiled
        self._head = head
        self._current = current
        self._deadline = started + MAX_SECONDS
        self._bytes = 0
        self.cursor = Cursor.parse(context.cursor, str(store.ledger.first_run_id()))
        self.events: list[Event] = []
        #: Whether anything is left for the next tick.
        self.has_more = False

    def collect(self) -> None:
        """Fill `events` up to the limits of a tick, and move `cursor` past them."""
        entries = self._new_entries()
        reported = set(self.cursor.done)
        unreported = [entry for entry in entries if entry.id not in reported]
        for position, entry in enumerate(unreported):
            # The time goes into counting a dataset's partitions. However slow a tick is, it takes one dataset.
            if position > 0 and (len(self.events) >= MAX_EVENTS or time.monotonic() >= self._deadline):
                break
            try:
                if not self._add_entry(entry):
                    break
                reported.add(entry.id)
            except ForgeError as error:
                self._context.log.error(f"{entry.dataset} cannot be reported, and will be tried again. {error}")
        self._advance_cursor(entries, reported)

    def _advance_cursor(self, entries: Sequence[Entry], reported: set[int]) -> None:
        cursor = self.cursor
        remaining = {entry.id for entry in entries} - reported
        self.has_more = bool(remaining)
        if remaining:
            cursor.done = [entry.id for entry in entries if entry.id in reported]
            cursor.partitions = {entry: sent for entry, sent in cursor.partitions.items() if entry in remaining}
            cursor.checks = {entry: sent for entry, sent in cursor.checks.items() if entry in remaining}
        else:
            self.cursor = Cursor(cursor.first_run, self._head.entry)

    def _new_entries(self) -> list[Entry]:
        """Return each dataset's latest entry, if that is after the cursor or its asset has a wrong badge.

        Upstream datasets come first, because Dagster judges staleness by the order of events.
        """
        latest = self._head.latest
        names = dict.fromkeys([*self._compiled.manifest.nodes, *latest])
        entries = [latest[name] for name in names if name in latest and not is_private(name)]
        wrong = self._with_wrong_badge([entry.dataset for entry in entries if entry.id <= self.cursor.after])
        due = (entry for entry in entries if entry.id > self.cursor.after or entry.dataset in wrong)
        return [entry for entry in due if entry.status != "removed"]

    def _with_wrong_badge(self, datasets: Sequence[str]) -> set[str]:
        names = {asset_key(name): name for name in datasets if name in self._head.states}
        wrong = set()
        for key, event in self._context.instance.get_latest_materialization_events(names).items():
            name, latest = names[key], event and event.asset_materialization
            if latest and has_wrong_badge(self._compiled, self._head, name, latest, is_current=name in self._current):
                wrong.add(name)
        return wrong

    def _add_entry(self, entry: Entry) -> bool:
        """Add the entry's unsent events, and return whether they all fitted."""
        [(run, _)] = self._store.ledger.history(entry.id - 1, entry.id)
        for materialization in self._materializations(entry, run):
            if not self._add_event(materialization):
                return False
            self.cursor.partitions[entry.id] = progress_after(materialization)
        if entry.id <= self.cursor.after:
            return True
        if run.dagster_run and self._context.instance.has_run(run.dagster_run):
            # A run of this Dagster has reported its checks itself.
            return True
        sent = self.cursor.checks.get(entry.id, 0)
        for number, check in enumerate(entry.checks[sent:], sent + 1):
            arguments = check_result_arguments(entry, check)
            if not self._add_event(dg.AssetCheckEvaluation(**arguments, blocking=check.severity == "abort")):
                return False
            self.cursor.checks[entry.id] = number
        return True

    def _materializations(self, entry: Entry, run: Run) -> Iterator[dg.AssetMaterialization]:
        """Yield the materializations that Dagster lacks for an entry's dataset.

        Even Dagster's own run may have left some out, if it was stopped or only ran the checks.
        """
        state = self._head.states.get(entry.dataset)
        has_reached_checks = entry.id in self.cursor.checks
        if state is None or has_reached_checks:
            return
        sent = self.cursor.partitions.get(entry.id, {})
        if entry.status not in ("built", "restored"):
            # This entry made no state, so the events name the one that did.
            run, entry = self._store.ledger.origin_of_state(state.id)
        instance, is_current = self._context.instance, entry.dataset in self._current
        dataset = DatasetEvents(instance, self._store, self._compiled, self._head, run, entry, is_current, sent)
        if dataset.is_unreported:
            yield from dataset.events()

    def _add_event(self, event: Event) -> bool:
        """Add an event if it fits, and return whether it did. The first event of a tick always fits."""
        size = len(dg.serialize_value(event).encode())
        if self.events and (len(self.events) >= MAX_EVENTS or self._bytes + size > MAX_BYTES):
            return False
        self.events.append(event)
        self._bytes += size
        return True
