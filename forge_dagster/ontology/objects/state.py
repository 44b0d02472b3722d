"""What the state of an object table stores besides its rows, and how to get at it.

Its notes hold the compiled type, and *pin* the states of all tables that it was made from or with: the records, the
aliases and the side tables. Readers reach those through the pins alone. So a type's tables are always seen together,
whatever has been built since, and an old state is resolved by the rules of its own time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from forge_dagster.core.caching import cached_property
from forge_dagster.core.tables import LAST_DECISION_NOTE, VALID_RANGE_NOTE, TableState
from forge_dagster.ontology.model import TypeModel, records_table
from forge_dagster.ontology.objects.claims import KeyResolver
from forge_dagster.ontology.type_decisions import TypeDecisions
from forge_dagster.sql.engine import Engine
from forge_dagster.store.ledger.ledger import Ledger
from forge_dagster.store.records import Decision

MODEL_NOTE = "model"
_PINS_NOTE = "parts"

#: The start and the end of the valid time for which the stored objects are right, in microseconds since 1970.
#: No record's row and no edit begins or ends in between. None is an open end.
ValidRange = Sequence[int | None]


def instant_within(valid_range: ValidRange) -> int:
    """Return an instant in the range. It is always the same one."""
    since, until = valid_range
    if since is not None:
        return since
    return 0 if until is None else until - 1


def is_within(instant: int, valid_range: ValidRange) -> bool:
    since, until = valid_range
    return (since is None or since <= instant) and (until is None or instant < until)


def range_after_change(old: ValidRange, of_added: ValidRange, of_removed: ValidRange) -> ValidRange | None:
    """Return the range around an instant after a change, given those of the old, the added and the removed rows.

    Return None if a removed row may have been the only one at an end of the range.
    """
    ends = []
    for nearest, before, added, removed in zip((max, min), old, of_added, of_removed, strict=True):
        end = nearest((each for each in (before, added) if each is not None), default=None)
        if removed is not None and end == removed and end != added:
            return None
        ends.append(end)
    return ends


def object_state_notes(
    model: TypeModel, pinned: Mapping[str, TableState], valid_range: ValidRange, last_decision: int
) -> dict[str, Any]:
    """Return the notes for a new state of an object table."""
    return {
        MODEL_NOTE: model.model_dump(mode="json", exclude_defaults=True),
        _PINS_NOTE: {table: state.id for table, state in pinned.items()},
        VALID_RANGE_NOTE: list(valid_range),
        LAST_DECISION_NOTE: last_decision,
    }


@dataclass(frozen=True)
class _StoredModel:
    state_id: str
    content: Mapping[str, Any] = field(compare=False)


@lru_cache(maxsize=256)
def _parse_model(stored: _StoredModel) -> TypeModel:
    """A server reads the same few states for every request."""
    return TypeModel.model_validate(stored.content)


@dataclass(frozen=True)
class ObjectState:
    """A state of an object table with the tables that it pins. `PublishedType` adds its decisions, for reading."""

    engine: Engine
    ledger: Ledger
    state: TableState

    @cached_property
    def model(self) -> TypeModel:
        """The type as it was when the state was built."""
        return _parse_model(_StoredModel(self.state.id, self.state.notes[MODEL_NOTE]))

    @property
    def instant(self) -> int:
        """An instant at which the stored objects are valid, in microseconds since 1970."""
        return instant_within(self.state.notes[VALID_RANGE_NOTE])

    @property
    def last_decision(self) -> int:
        """The id of the last decision that the state was built with, or 0."""
        return int(self.state.notes[LAST_DECISION_NOTE])

    def pinned_state(self, table: str) -> TableState | None:
        """Return the pinned state of a table, or None if this type has no such table."""
        state_id = self.state.notes[_PINS_NOTE].get(table)
        return self.ledger.state(state_id) if state_id else None

    def scan_pinned(self, table: str) -> str | None:
        """Return the query for the rows of a pinned table, or None if this type has no such table."""
        state = self.pinned_state(table)
        return self.engine.scan(state) if state else None

    @cached_property
    def records(self) -> TableState:
        """The state of the records from which the objects were resolved."""
        return self.ledger.state(self.state.notes[_PINS_NOTE][records_table(self.model.name)])

    @cached_property
    def key_resolver(self) -> KeyResolver:
        return KeyResolver(self.model, {table: self.scan_pinned(table) or "" for table in self.model.lookup_tables})

    @property
    def records_sql(self) -> str:
        return self.engine.scan(self.records)

    @property
    def claims_sql(self) -> str:
        """The query for all rows of the records, each with its `object`."""
        return self.key_resolver.claims_sql(self.records_sql)

    @property
    def held_sql(self) -> str | None:
        """The query for the references that conflicts hold back, if the type has references."""
        return self.scan_pinned(self.model.side_table("held"))

    def bind_decisions(self, decisions: Sequence[Decision]) -> TypeDecisions:
        """Return the decisions with the keys that the objects have in this state."""
        return TypeDecisions(self.engine, self.key_resolver, decisions)
