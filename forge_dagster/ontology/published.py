"""A published state of an object type or link, which can be read at any valid time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import groupby
from typing import Any

from forge_dagster.datatypes import TEXT
from forge_dagster.engine.session import Engine
from forge_dagster.errors import ForgeError
from forge_dagster.ontology.carrying import carried, next_migration
from forge_dagster.ontology.claims import Claims
from forge_dagster.ontology.decided import Decided
from forge_dagster.ontology.model import Model, records_table
from forge_dagster.ontology.resolution import Resolution, holding
from forge_dagster.ontology.withdrawn import returned
from forge_dagster.quoting import literal
from forge_dagster.readers.values import Conventions, converted
from forge_dagster.specs.config import ReadSettings
from forge_dagster.store.ledger import Ledger
from forge_dagster.store.records import Decision, microseconds
from forge_dagster.tables import DECIDED, VALID, TableState


def within(valid: Sequence[int | None]) -> int:
    """An instant between two bounds, in microseconds."""
    since, until = valid
    return since if since is not None else 0 if until is None else until - 1


def notes_of(
    model: Model, parts: Mapping[str, TableState], valid: tuple[int | None, int | None], decided: int
) -> dict[str, Any]:
    """A state pins the tables that it was made from and with. So they are published together, whatever came after."""
    return {
        "model": model.model_dump(mode="json", exclude_defaults=True),
        "parts": {table: state.id for table, state in parts.items()},
        VALID: list(valid),
        DECIDED: decided,
    }


def is_resolved(state: TableState) -> bool:
    return "model" in state.notes


@dataclass(frozen=True)
class Published:
    engine: Engine
    ledger: Ledger
    state: TableState

    @cached_property
    def model(self) -> Model:
        return Model.model_validate(self.state.notes["model"])

    def state_of(self, table: str) -> TableState | None:
        pinned = self.state.notes["parts"].get(table)
        return self.ledger.state(pinned) if pinned else None

    def part(self, table: str) -> str | None:
        state = self.state_of(table)
        return self.engine.scan(state) if state else None

    @cached_property
    def records(self) -> TableState:
        return self.ledger.state(self.state.notes["parts"][records_table(self.model.name)])

    @cached_property
    def following(self) -> Claims:
        return Claims(self.model, {table: self.part(table) or "" for table in self.model.lookups})

    @property
    def claims(self) -> str:
        return self.following.of(self.engine.scan(self.records))

    @cached_property
    def resolution(self) -> Resolution:
        return self.resolution_with(self.decided)

    def resolution_with(self, decided: Decided) -> Resolution:
        return Resolution(self.model, self.held, decided.edited)

    @property
    def held(self) -> str | None:
        return self.part(self.model.side_table("held"))

    @cached_property
    def decided(self) -> Decided:
        """What the state was built with."""
        return self.deciding(present_decisions(self.engine, self.ledger, self.model, self.state.notes[DECIDED]))

    def deciding(self, decisions: Sequence[Decision]) -> Decided:
        return Decided(self.engine, self.following, decisions)

    def key_named(self, text: str) -> str:
        """An object's key as DuckDB writes it, for a key that a user wrote or that has become an alias."""
        typed = converted(literal(text), TEXT, self.model.key_slots[0].type, ReadSettings(), Conventions("."))
        key = self.engine.value(f"SELECT ({typed})::TEXT") or text
        if aliases := self.part(self.model.side_table("aliases")):
            return self.engine.value(f"SELECT object::TEXT FROM ({aliases}) WHERE key::TEXT = {literal(key)}") or key
        return key

    def claims_of(self, key: str) -> str:
        claims = self.following.of(self.narrowed(self.engine.scan(self.records), key))
        return f"FROM ({claims}) WHERE object::TEXT = {literal(key)}"

    def narrowed(self, records: str, key: str) -> str:
        """Leaves out rows that cannot be of this object, by a condition that a scan can apply."""
        if self.model.is_link:
            return records
        keys = [key]
        if aliases := self.part(self.model.side_table("aliases")):
            merged = f"SELECT key::TEXT FROM ({aliases}) WHERE object::TEXT = {literal(key)}"
            keys += [alias for (alias,) in self.engine.rows(merged)]
        slot = self.model.key_slots[0]
        typed = ", ".join(f"TRY_CAST({literal(each)} AS {slot.type})" for each in dict.fromkeys(keys))
        return f"FROM ({records}) WHERE {slot.value} IN ({typed})"

    def unknown(self, key: str) -> ForgeError:
        similar = f"jaro_winkler_similarity(lower(object::TEXT), lower({literal(key)}))"
        nearest = f"SELECT arg_max(object::TEXT, {similar}) FROM ({self.claims}) WHERE {similar} > 0.8"
        near = self.engine.value(nearest)
        hint = f'Did you mean "{near}"?' if near else "If its rows were refused, forge status or forge.rejects says so."
        return ForgeError(f'There is no {self.model.name} "{key}".', hint=hint)

    @property
    def instant(self) -> int:
        """One at which the stored rows hold."""
        return within(self.state.notes[VALID])

    def is_stored_for(self, instant: datetime) -> bool:
        """Whether no valid time begins or ends between this instant and that of the stored rows."""
        since, until = self.state.notes[VALID]
        return (since is None or since <= microseconds(instant)) and (until is None or microseconds(instant) < until)

    def resolved(self, instant: datetime) -> str:
        return self.resolution.resolved(holding(self.claims, literal(instant)))

    def objects(self, instant: datetime) -> str:
        if self.is_stored_for(instant):
            return self.engine.scan(self.state)
        return self.resolution.objects(self.resolved(instant))

    def identity(self) -> str:
        return f"SELECT DISTINCT record, object FROM ({self.claims})"

    def withheld(self, instant: datetime) -> str | None:
        stored = self.part(self.model.side_table("withheld"))
        if stored is None or self.is_stored_for(instant):
            return stored
        return self.resolution.withheld(self.resolved(instant), holding(self.claims, literal(instant)))


def present_decisions(engine: Engine, ledger: Ledger, model: Model, until: int | None = None) -> list[Decision]:
    """The decisions about a type up to an id, in the model's version."""
    decisions = ledger.decisions(model.table, until)
    rolled_back = decisions and any(each.restores for each in ledger.releases())
    if not rolled_back and next_migration(model, decisions) is None:
        return decisions
    eras = list(_eras(engine, ledger, model.table))
    lasts = {
        era.model.number: era for _, era in eras if era.model.number < model.number and model.descends_from(era.model)
    }
    return carried(model, returned(model, decisions, eras), lasts)


def _eras(engine: Engine, ledger: Ledger, table: str) -> Iterator[tuple[datetime, Published]]:
    """For each stretch of time in one form, its start and its last state."""
    states = ((at, state) for at, state in ledger.states_of(table, ledger.last_entry()) if state and is_resolved(state))
    for _, group in groupby(states, lambda pair: [pair[1].notes["model"][key] for key in ("number", "form")]):
        era = list(group)
        yield era[0][0], Published(engine, ledger, era[-1][1])
