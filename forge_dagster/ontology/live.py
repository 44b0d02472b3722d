"""Reads a published type together with the actions that no build has applied yet.

An object depends only on its own records and decisions. So the stored objects stay right, except for those that a
*pending* action or undo is about. These few are resolved anew into an *overlay*, which takes their place:

    FROM <stored objects> ANTI JOIN <overlay> USING (key)  UNION ALL  FROM <overlay> WHERE <it exists>

Whatever involves other objects waits for the build: matching, and conflicts that an undo opens again.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

from forge_dagster.core.caching import cached_property
from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.quoting import ident, idents, literal
from forge_dagster.core.tables import INTERNAL_PREFIX, LAST_DECISION_NOTE
from forge_dagster.ontology.creations import created_records_sql, creations_in_force
from forge_dagster.ontology.model import split_composite_key
from forge_dagster.ontology.objects.resolution import claims_at_sql
from forge_dagster.ontology.published import PublishedType
from forge_dagster.ontology.type_decisions import ACTION, edit_mapping_and_record, edit_valid_from, is_creation
from forge_dagster.sql.engine import values_sql
from forge_dagster.store.records import Decision

#: The columns that an overlay has besides the properties: the object's key as text, and whether it exists.
OVERLAY_KEY, _EXISTS = f"{INTERNAL_PREFIX}key", f"{INTERNAL_PREFIX}exists"


class Overlays(Protocol):
    """Keeps overlays from one read to the next."""

    def table_for(self, live: "LiveType", instant: datetime) -> str:
        """Return the name of a table with the rows of `overlay_sql` for all pending objects."""


@dataclass(frozen=True, kw_only=True)
class LiveType(PublishedType):
    """A published type with all actions up to a decision."""

    until: int
    overlays: Overlays | None = None
    #: An action that is not recorded, to see what it would do.
    trial: Decision | None = None

    @property
    def applied_until(self) -> int:
        return max(self.until, self.last_decision)

    def _load_decisions(self) -> list[Decision]:
        return [*super()._load_decisions(), *filter(None, [self.trial])]

    def _is_pending(self, decision: Decision) -> bool:
        """A creation is applied by the step before that of the objects."""
        applied = self.records.notes[LAST_DECISION_NOTE] if is_creation(decision) else self.last_decision
        return decision.kind == ACTION and decision.id > applied

    @cached_property
    def pending(self) -> list[Decision]:
        """The actions and undos that the stored objects lack."""
        return list(filter(self._is_pending, self.type_decisions.decisions)) if self.last_pending else []

    @cached_property
    def last_pending(self) -> int:
        """The id of the last pending decision, or 0. Every read asks for it, so it migrates none of them."""
        if self.trial:
            return self.trial.id
        applied = min(self.records.notes[LAST_DECISION_NOTE], self.last_decision)
        newer = self.ledger.decisions(self.model.table, self.applied_until, after=applied)
        return next((decision.id for decision in reversed(newer) if self._is_pending(decision)), 0)

    @property
    def records_sql(self) -> str:
        stored = super().records_sql
        in_records = self.records.notes[LAST_DECISION_NOTE]
        pending = [decision for decision in self.pending if is_creation(decision)]
        if undone := [each.undoes for each in pending if each.undoes and each.undoes <= in_records]:
            records = [edit_mapping_and_record(each)[1] for each in self.type_decisions.decisions if each.id in undone]
            stored = f"FROM ({stored}) WHERE record NOT IN {literal(records)}"
        if created := creations_in_force(pending):
            return f"FROM ({stored}) UNION ALL BY NAME FROM ({created_records_sql(self.model, created)})"
        return stored

    def pending_objects(self, instant: datetime) -> Mapping[str, object]:
        """Return the keys of the objects that pending decisions are about.

        Each has a value that stays the same for as long as the object does, in this state.
        """
        decisions = self.type_decisions
        signatures: dict[str, list[tuple[int, bool]]] = {decisions.objects[each.id]: [] for each in self.pending}
        for decision in decisions.actions:
            if (key := decisions.objects[decision.id]) in signatures:
                signatures[key].append((decision.id, edit_valid_from(decision) <= instant))
        return signatures

    def overlay_sql(self, keys: Collection[str], instant: datetime) -> str:
        """Return the query for one row for each of these keys: the object if it exists, and else only its key."""
        model, narrowed = self.model, self.about_objects(keys)
        claims = claims_at_sql(narrowed.claims_of_sql(keys), literal(instant))
        objects = narrowed.resolver.objects_sql(narrowed.resolver.resolve_sql(claims))
        columns = dict.fromkeys([OVERLAY_KEY, *model.keys], TEXT)
        parts = ([key, *(split_composite_key(key) if model.is_link else [key])] for key in keys)
        typed = ", ".join(
            f"TRY_CAST({ident(prop.name)} AS {prop.type}) AS {ident(prop.name)}" for prop in model.key_properties
        )
        return (
            f"SELECT {OVERLAY_KEY}, {idents(model.columns)}, {_EXISTS} "
            f"FROM (SELECT {OVERLAY_KEY}, {typed} FROM ({values_sql(columns, parts)})) "
            f"LEFT JOIN (SELECT *, true AS {_EXISTS} FROM ({objects})) USING ({idents(model.keys)})"
        )

    def objects_sql(self, instant: datetime) -> str:
        objects = super().objects_sql(instant)
        if not self.last_pending or not self.is_stored_for(instant):
            return objects
        if self.overlays:
            overlay = self.overlays.table_for(self, instant)
        else:
            overlay = self.engine.materialize(self.overlay_sql(self.pending_objects(instant), instant))
        return (
            f"FROM ({objects}) ANTI JOIN {overlay} USING ({idents(self.model.keys)}) "
            f"UNION ALL SELECT {idents(self.model.columns)} FROM {overlay} WHERE {_EXISTS}"
        )

    def stored_object_sql(self, key: str, instant: datetime) -> str | None:
        """Return the query for one object, if that can be read without resolving it. A withheld one has no row."""
        if self.model.is_link or not self.is_stored_for(instant):
            return None
        is_pending = self.last_pending and self.about_objects([key]).pending
        if is_pending and not self.overlays:
            return None
        objects = self.objects_sql(instant) if is_pending else self.engine.scan(self.state)
        prop = self.model.key_properties[0]
        is_wanted = f"{ident(prop.name)} = TRY_CAST({literal(key)} AS {prop.type})"
        return f"FROM ({objects}) WHERE {is_wanted} AND {ident(prop.name)}::TEXT = {literal(key)}"

    def withheld_sql(self, instant: datetime) -> str | None:
        withheld = super().withheld_sql(instant)
        if withheld is None or not self.pending or not self.is_stored_for(instant):
            return withheld
        keys = list(self.pending_objects(instant))
        narrowed = self.about_objects(keys)
        claims = claims_at_sql(narrowed.claims_of_sql(keys), literal(instant))
        anew = narrowed.resolver.withheld_sql(narrowed.resolver.resolve_sql(claims), claims)
        return f"FROM ({withheld}) WHERE object NOT IN {literal(keys)} UNION ALL FROM ({anew})"
