"""Reads a published state of an object type or link, at any valid time.

The table holds the objects that were valid when it was built. For another time they are resolved anew from the
records that the state pins, with the type and the decisions that it was built with.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby

from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.core.caching import cached_property
from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import ErrorCode, ForgeError
from forge_dagster.core.quoting import literal
from forge_dagster.core.tables import VALID_RANGE_NOTE, TableState
from forge_dagster.ontology.model import TypeModel
from forge_dagster.ontology.objects.resolution import ObjectResolver, claims_at_sql
from forge_dagster.ontology.objects.state import MODEL_NOTE, ObjectState, is_within
from forge_dagster.ontology.type_decisions import TypeDecisions
from forge_dagster.ontology.versions.decision_migration import migrate_decisions, next_version_to_migrate
from forge_dagster.ontology.versions.decision_rollback import VersionPeriod, migrate_rolled_back_decisions
from forge_dagster.sql.casts.values import Conventions, convert_cell_sql
from forge_dagster.sql.engine import Engine
from forge_dagster.store.ledger.ledger import Ledger
from forge_dagster.store.records import Decision, epoch_microseconds


def is_object_state(state: TableState) -> bool:
    """Return whether a state is that of an object type or many-to-many link, which `PublishedType` can read."""
    return MODEL_NOTE in state.notes


@dataclass(frozen=True)
class PublishedType(ObjectState):
    """Gives the queries for the objects of one published state."""

    @cached_property
    def type_decisions(self) -> TypeDecisions:
        """The decisions that the state was built with."""
        return self.bind_decisions(load_decisions(self.engine, self.ledger, self.model, self.last_decision))

    @cached_property
    def resolver(self) -> ObjectResolver:
        return self.resolver_with(self.type_decisions)

    def resolver_with(self, decisions: TypeDecisions) -> ObjectResolver:
        """Return a resolver that applies other edits than those the state was built with."""
        return ObjectResolver(self.model, self.held_sql, decisions.edit_queries)

    def is_stored_for(self, instant: datetime) -> bool:
        """Return whether the stored objects are those of this valid time, so that nothing has to be resolved."""
        return is_within(epoch_microseconds(instant), self.state.notes[VALID_RANGE_NOTE])

    def resolved_sql(self, instant: datetime) -> str:
        """Return the query for the objects at a valid time, including withheld ones and the internal columns."""
        return self.resolver.resolve_sql(claims_at_sql(self.claims_sql, literal(instant)))

    def objects_sql(self, instant: datetime) -> str:
        """Return the query for the objects at a valid time, as users see them."""
        if self.is_stored_for(instant):
            return self.engine.scan(self.state)
        return self.resolver.objects_sql(self.resolved_sql(instant))

    def withheld_sql(self, instant: datetime) -> str | None:
        """Return the query for why objects are withheld at a valid time, or None if the type has no constraints."""
        stored = self.scan_pinned(self.model.side_table("withheld"))
        if stored is None or self.is_stored_for(instant):
            return stored
        return self.resolver.withheld_sql(self.resolved_sql(instant), claims_at_sql(self.claims_sql, literal(instant)))

    def identity_sql(self) -> str:
        """Return the query for each `record` with its `object`."""
        return f"SELECT DISTINCT record, object FROM ({self.claims_sql})"

    def canonical_key(self, text: str) -> str:
        """Return the key of the object that a user means, who may write it in another way or give an alias."""
        key_type = self.model.key_properties[0].type
        typed = convert_cell_sql(literal(text), TEXT, key_type, ReadSettings(), Conventions("."))
        key = self.engine.value(f"SELECT ({typed})::TEXT") or text
        if aliases := self.scan_pinned(self.model.side_table("aliases")):
            return self.engine.value(f"SELECT object::TEXT FROM ({aliases}) WHERE key::TEXT = {literal(key)}") or key
        return key

    def object_claims_sql(self, key: str) -> str:
        """Return the part of `claims_sql` that belongs to one object."""
        claims = self.key_resolver.claims_sql(self.prefilter_records_sql(self.engine.scan(self.records), key))
        return f"FROM ({claims}) WHERE object::TEXT = {literal(key)}"

    def prefilter_records_sql(self, records: str, key: str) -> str:
        """Return `records` without rows that cannot belong to this object, by a filter that a Parquet scan applies."""
        if self.model.is_link:
            return records
        keys = [key]
        if aliases := self.scan_pinned(self.model.side_table("aliases")):
            merged = f"SELECT key::TEXT FROM ({aliases}) WHERE object::TEXT = {literal(key)}"
            keys += [alias for (alias,) in self.engine.rows(merged)]
        prop = self.model.key_properties[0]
        typed_keys = ", ".join(f"TRY_CAST({literal(text)} AS {prop.type})" for text in dict.fromkeys(keys))
        return f"FROM ({records}) WHERE {prop.value_column} IN ({typed_keys})"

    def unknown_key_error(self, key: str) -> ForgeError:
        """Return the error for a key that no object has. It suggests a similar key."""
        similarity = f"jaro_winkler_similarity(lower(object::TEXT), lower({literal(key)}))"
        nearest = self.engine.value(
            f"SELECT arg_max(object::TEXT, {similarity}) FROM ({self.claims_sql}) WHERE {similarity} > 0.8"
        )
        hint = "If its rows were refused, forge status or forge.rejects says so."
        if nearest:
            hint = f'Did you mean "{nearest}"?'
        message = f'There is no {self.model.name} "{key}".'
        return ForgeError(message, hint=hint, code=ErrorCode.NOT_FOUND, fields={"type": self.model.name})


def load_decisions(engine: Engine, ledger: Ledger, model: TypeModel, until: int | None = None) -> list[Decision]:
    """Return the decisions about a type up to the id `until`, migrated to the model's version."""
    decisions = ledger.decisions(model.table, until)
    has_rollback = decisions and any(release.restores for release in ledger.releases())
    if not has_rollback and next_version_to_migrate(model, decisions) is None:
        return decisions
    periods = list(_version_periods(engine, ledger, model.table))
    last_states = {}
    for period in periods:
        old_model = period.last_state.model
        if old_model.number < model.number and model.descends_from(old_model):
            last_states[old_model.number] = period.last_state
    return migrate_decisions(model, migrate_rolled_back_decisions(model, decisions, periods), last_states)


def _version_periods(engine: Engine, ledger: Ledger, table: str) -> Iterator[VersionPeriod]:
    """Yield each unbroken period for which the table was published in one version, the oldest first."""
    history = [
        (published_at, state)
        for published_at, state in ledger.state_history(table, ledger.last_entry_id())
        if state and is_object_state(state)
    ]

    def version_of(publication: tuple[datetime, TableState]) -> tuple[int, str]:
        # After a rollback, another definition can take the same number.
        stored_model = publication[1].notes[MODEL_NOTE]
        return stored_model["number"], stored_model["form"]

    for _, publications in groupby(history, version_of):
        times, states = zip(*publications, strict=True)
        yield VersionPeriod(times[0], ObjectState(engine, ledger, states[-1]))
