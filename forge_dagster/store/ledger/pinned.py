"""The ledger for a server, which answers many requests between two changes.

Each request first reads the ledger's `Position`, with one small query. It then sees the ledger as of that position, and
most of its questions are answered from what earlier requests have read.
"""

import threading
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import sqlalchemy as sa

from forge_dagster.core.tables import TableState
from forge_dagster.store.ledger import branches, schema
from forge_dagster.store.ledger.database import Database
from forge_dagster.store.ledger.ledger import Head, Ledger
from forge_dagster.store.records import Decision, OutboxMessage, Release

_ID = attrgetter("id")
#: Requests share it, so it is never changed.
_DecisionsByDataset = Mapping[str, list[Decision]]


def _with_decisions(known: _DecisionsByDataset, newer: Sequence[Decision]) -> _DecisionsByDataset:
    grown = {dataset: list(known.get(dataset, ())) for dataset in {decision.dataset for decision in newer}}
    for decision in newer:
        grown[decision.dataset].append(decision)
    return {**known, **grown}


class Position(NamedTuple):
    """How far a ledger has come. While this stays the same, so does all that a reader can see."""

    entry: int
    decision: int
    release: int
    #: Grows whenever a token is created or revoked.
    tokens: int
    #: How many erasures have changed what earlier entries and decisions hold.
    erasures: int
    #: When the data branch began. If it begins anew, the ids above mean something else.
    begun_at: datetime | None

    @property
    def history(self) -> object:
        """While this stays the same, the ledger only grows."""
        return self.begun_at, self.erasures


@lru_cache(maxsize=64)
def _position_query(branch: str) -> sa.Select[Any]:
    entries, decisions = (branches.visible_rows(branch, table) for table in (schema.entries, schema.decisions))
    last_ids = (sa.func.coalesce(sa.func.max(table.c.id), 0) for table in (entries, decisions, schema.releases))
    parts = [
        *map(sa.select, last_ids),
        sa.select(sa.func.count() + sa.func.count(schema.tokens.c.revoked_at)),
        sa.select(sa.func.count()).where(schema.erasures.c.stage != "begun"),
        sa.select(schema.branches.c.begun_at).where(schema.branches.c.name == branch),
    ]
    return sa.select(*(part.scalar_subquery().label(name) for name, part in zip(Position._fields, parts, strict=True)))


@dataclass
class _EntryCache:
    """What has been read while one entry was the last."""

    entry: int
    release: int
    head: Head | None = None
    releases: list[Release] | None = None
    states: dict[str, TableState | None] = field(default_factory=dict)
    histories: dict[str, list[tuple[datetime, TableState | None]]] = field(default_factory=dict)


class LedgerCache:
    """What the requests to one server share of one branch's ledger."""

    def __init__(self, database: Database, branch: str) -> None:
        self._database, self._branch = database, branch
        self._lock = threading.Lock()
        self._history: object = None
        self._entry_cache = _EntryCache(0, 0)
        #: All decisions so far. Each has its position in this list as its id, counting from 1.
        self._decisions: tuple[Decision, ...] = ()
        self._by_dataset: _DecisionsByDataset = {}

    def pin(self) -> "PinnedLedger":
        """Return the ledger as it is now."""
        with self._lock:
            rows = self._database.select(_position_query(self._branch))
            position = Position(**rows[0]) if rows else Position(0, 0, 0, 0, 0, None)
            if position.history != self._history or position.decision < len(self._decisions):
                self._history, self._entry_cache, self._decisions = position.history, _EntryCache(0, 0), ()
                self._by_dataset = {}
            if (position.entry, position.release) != (self._entry_cache.entry, self._entry_cache.release):
                self._entry_cache = _EntryCache(position.entry, position.release)
            if position.decision > len(self._decisions):
                ledger = Ledger(self._database, self._branch)
                newer = ledger.decisions(until=position.decision, after=len(self._decisions))
                self._decisions += tuple(newer)
                self._by_dataset = _with_decisions(self._by_dataset, newer)
            return PinnedLedger(
                self._database, self._branch, position, self._entry_cache, self._decisions, self._by_dataset
            )


class PinnedLedger(Ledger):
    """The ledger as of a position, for one request. It moves on only by the decisions that it records itself."""

    def __init__(
        self,
        database: Database,
        branch: str,
        position: Position,
        cache: _EntryCache,
        decisions: Sequence[Decision],
        by_dataset: _DecisionsByDataset,
    ) -> None:
        super().__init__(database, branch)
        self.position = position
        self._cache = cache
        self._pinned_decisions = decisions
        self._by_dataset = by_dataset

    def last_entry_id(self, at: datetime | None = None) -> int:
        return self.position.entry if at is None else min(super().last_entry_id(at), self.position.entry)

    def head(self, entry: int | None = None) -> Head:
        """Return a head that requests share, and so must not change. Its `last_decision_ids` may be out of date."""
        if entry not in (None, self.position.entry):
            return super().head(entry)
        if self._cache.head is None:
            self._cache.head = super().head(self.position.entry)
        return self._cache.head

    def find_state(self, state_id: str) -> TableState | None:
        if state_id not in self._cache.states:
            self._cache.states[state_id] = super().find_state(state_id)
        return self._cache.states[state_id]

    def state_history(self, table: str, until: int) -> list[tuple[datetime, TableState | None]]:
        if until != self.position.entry:
            return super().state_history(table, until)
        if table not in self._cache.histories:
            self._cache.histories[table] = super().state_history(table, until)
        return self._cache.histories[table]

    def releases(self) -> list[Release]:
        if self._cache.releases is None:
            self._cache.releases = [release for release in super().releases() if release.id <= self.position.release]
        return self._cache.releases

    def current_release(self) -> Release | None:
        return next(reversed(self.releases()), None)

    def last_decision_id(self, at: datetime | None = None) -> int:
        known = (each.id for each in reversed(self._pinned_decisions) if at is None or each.decided_at <= at)
        return next(known, 0)

    def decisions(self, dataset: str | None = None, until: int | None = None, after: int = 0) -> list[Decision]:
        if dataset is None:
            return list(self._pinned_decisions[after:until])
        last = len(self._pinned_decisions) if until is None else min(until, len(self._pinned_decisions))
        own = self._by_dataset.get(dataset, [])
        return own[bisect_right(own, after, key=_ID) : bisect_right(own, last, key=_ID)]

    def record_decision(
        self, decision: Decision, seen: Sequence[Decision], message: OutboxMessage | None = None
    ) -> Decision:
        recorded = super().record_decision(decision, seen, message)
        self._pinned_decisions = (*self._pinned_decisions, recorded)
        self._by_dataset = _with_decisions(self._by_dataset, [recorded])
        return recorded
