"""A published state of an object type or link, which can be read at any valid time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import groupby
from typing import Any

from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import ForgeError
from forge_dagster.core.quoting import literal
from forge_dagster.core.tables import LAST_DECISION_NOTE, VALID_RANGE_NOTE, TableState
from forge_dagster.ontology.model import TypeModel, records_table
from forge_dagster.ontology.objects.claims import KeyResolver
from forge_dagster.ontology.objects.resolution import ObjectResolver, claims_at_sql
from forge_dagster.ontology.type_decisions import TypeDecisions
from forge_dagster.ontology.versions.decision_migration import migrate_decisions, next_version_to_migrate
from forge_dagster.ontology.versions.decision_rollback import migrate_rolled_back_decisions
from forge_dagster.sql.casts.values import Conventions, convert_cell_sql
from forge_dagster.sql.engine import Engine
from forge_dagster.store.ledger.ledger import Ledger
from forge_dagster.store.records import Decision, epoch_microseconds


def instant_within(valid: Sequence[int | None]) -> int:
    """An instant between two bounds, in microseconds."""
    since, until = valid
    return since if since is not None else 0 if until is None else until - 1


def object_state_notes(
    model: TypeModel, parts: Mapping[str, TableState], valid: tuple[int | None, int | None], decided: int
) -> dict[str, Any]:
    """A state pins the tables that it was made from and with. So they are published together, whatever came after."""
    return {
        "model": model.model_dump(mode="json", exclude_defaults=True),
        "parts": {table: state.id for table, state in parts.items()},
        VALID_RANGE_NOTE: list(valid),
        LAST_DECISION_NOTE: decided,
    }


def is_object_state(state: TableState) -> bool:
    return "model" in state.notes


@dataclass(frozen=True)
class PublishedType:
    engine: Engine
    ledger: Ledger
    state: TableState

    @cached_property
    def model(self) -> TypeModel:
        return TypeModel.model_validate(self.state.notes["model"])

    def pinned_state(self, table: str) -> TableState | None:
        pinned = self.state.notes["parts"].get(table)
        return self.ledger.state(pinned) if pinned else None

    def scan_pinned(self, table: str) -> str | None:
        state = self.pinned_state(table)
        return self.engine.scan(state) if state else None

    @cached_property
    def records(self) -> TableState:
        return self.ledger.state(self.state.notes["parts"][records_table(self.model.name)])

    @cached_property
    def key_resolver(self) -> KeyResolver:
        return KeyResolver(self.model, {table: self.scan_pinned(table) or "" for table in self.model.lookup_tables})

    @property
    def claims_sql(self) -> str:
        return self.key_resolver.claims_sql(self.engine.scan(self.records))

    @cached_property
    def resolver(self) -> ObjectResolver:
        return self.resolver_with(self.type_decisions)

    def resolver_with(self, decided: TypeDecisions) -> ObjectResolver:
        return ObjectResolver(self.model, self.held_sql, decided.edit_queries)

    @property
    def held_sql(self) -> str | None:
        return self.scan_pinned(self.model.side_table("held"))

    @cached_property
    def type_decisions(self) -> TypeDecisions:
        """What the state was built with."""
        return self.bind_decisions(
            load_decisions(self.engine, self.ledger, self.model, self.state.notes[LAST_DECISION_NOTE])
        )

    def bind_decisions(self, decisions: Sequence[Decision]) -> TypeDecisions:
        return TypeDecisions(self.engine, self.key_resolver, decisions)

    def canonical_key(self, text: str) -> str:
        """An object's key as DuckDB writes it, for a key that a user wrote or that has become an alias."""
        typed = convert_cell_sql(
            literal(text), TEXT, self.model.key_properties[0].type, ReadSettings(), Conventions(".")
        )
        key = self.engine.value(f"SELECT ({typed})::TEXT") or text
        if aliases := self.scan_pinned(self.model.side_table("aliases")):
            return self.engine.value(f"SELECT object::TEXT FROM ({aliases}) WHERE key::TEXT = {literal(key)}") or key
        return key

    def object_claims_sql(self, key: str) -> str:
        claims = self.key_resolver.claims_sql(self.prefilter_records_sql(self.engine.scan(self.records), key))
        return f"FROM ({claims}) WHERE object::TEXT = {literal(key)}"

    def prefilter_records_sql(self, records: str, key: str) -> str:
        """Leaves out rows that cannot be of this object, by a condition that a scan can apply."""
        if self.model.is_link:
            return records
        keys = [key]
        if aliases := self.scan_pinned(self.model.side_table("aliases")):
            merged = f"SELECT key::TEXT FROM ({aliases}) WHERE object::TEXT = {literal(key)}"
            keys += [alias for (alias,) in self.engine.rows(merged)]
        prop = self.model.key_properties[0]
        typed = ", ".join(f"TRY_CAST({literal(each)} AS {prop.type})" for each in dict.fromkeys(keys))
        return f"FROM ({records}) WHERE {prop.value_column} IN ({typed})"

    def unknown_key_error(self, key: str) -> ForgeError:
        similar = f"jaro_winkler_similarity(lower(object::TEXT), lower({literal(key)}))"
        nearest = f"SELECT arg_max(object::TEXT, {similar}) FROM ({self.claims_sql}) WHERE {similar} > 0.8"
        near = self.engine.value(nearest)
        hint = f'Did you mean "{near}"?' if near else "If its rows were refused, forge status or forge.rejects says so."
        return ForgeError(f'There is no {self.model.name} "{key}".', hint=hint)

    @property
    def instant(self) -> int:
        """One at which the stored rows hold."""
        return instant_within(self.state.notes[VALID_RANGE_NOTE])

    def is_stored_for(self, instant: datetime) -> bool:
        """Whether no valid time begins or ends between this instant and that of the stored rows."""
        since, until = self.state.notes[VALID_RANGE_NOTE]
        return (since is None or since <= epoch_microseconds(instant)) and (
            until is None or epoch_microseconds(instant) < until
        )

    def resolved_sql(self, instant: datetime) -> str:
        return self.resolver.resolve_sql(claims_at_sql(self.claims_sql, literal(instant)))

    def objects_sql(self, instant: datetime) -> str:
        if self.is_stored_for(instant):
            return self.engine.scan(self.state)
        return self.resolver.objects_sql(self.resolved_sql(instant))

    def identity_sql(self) -> str:
        return f"SELECT DISTINCT record, object FROM ({self.claims_sql})"

    def withheld_sql(self, instant: datetime) -> str | None:
        stored = self.scan_pinned(self.model.side_table("withheld"))
        if stored is None or self.is_stored_for(instant):
            return stored
        return self.resolver.withheld_sql(self.resolved_sql(instant), claims_at_sql(self.claims_sql, literal(instant)))


def load_decisions(engine: Engine, ledger: Ledger, model: TypeModel, until: int | None = None) -> list[Decision]:
    """The decisions about a type up to an id, in the model's version."""
    decisions = ledger.decisions(model.table, until)
    rolled_back = decisions and any(each.restores for each in ledger.releases())
    if not rolled_back and next_version_to_migrate(model, decisions) is None:
        return decisions
    eras = list(_eras(engine, ledger, model.table))
    lasts = {
        era.model.number: era for _, era in eras if era.model.number < model.number and model.descends_from(era.model)
    }
    return migrate_decisions(model, migrate_rolled_back_decisions(model, decisions, eras), lasts)


def _eras(engine: Engine, ledger: Ledger, table: str) -> Iterator[tuple[datetime, PublishedType]]:
    """For each stretch of time in one form, its start and its last state."""
    states = (
        (at, state)
        for at, state in ledger.state_history(table, ledger.last_entry_id())
        if state and is_object_state(state)
    )
    for _, group in groupby(states, lambda pair: [pair[1].notes["model"][key] for key in ("number", "form")]):
        era = list(group)
        yield era[0][0], PublishedType(engine, ledger, era[-1][1])
