"""A published state of an object type or link, which can be read at any valid time."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from forge_dagster.engine.session import Engine
from forge_dagster.ontology.claims import Claims
from forge_dagster.ontology.model import Model, records_table
from forge_dagster.ontology.resolution import Resolution, holding
from forge_dagster.quoting import literal
from forge_dagster.store.ledger import Ledger
from forge_dagster.store.records import microseconds
from forge_dagster.tables import DECIDED, VALID, TableState


def instant_sql(microseconds: int) -> str:
    return f"make_timestamptz({literal(microseconds)}::BIGINT)"


def notes_of(
    model: Model, parts: Mapping[str, TableState], valid: tuple[int | None, int | None], decided: int
) -> dict[str, Any]:
    """A state pins the tables that it was made from and with. So they are published together, whatever came after."""
    return {
        "model": model.model_dump(mode="json"),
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
        return Resolution(self.model, self.part(self.model.side_table("held")))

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
