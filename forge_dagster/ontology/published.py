"""Reads a published state of an object type or link, at any valid time.

The table holds the objects that were valid when it was built. For another time they are resolved anew from the
records that the state pins, with the type and the decisions that it was built with.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import groupby, product
from typing import Self

from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.core.caching import cached_property
from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import ErrorCode, ForgeError
from forge_dagster.core.quoting import literal
from forge_dagster.core.tables import VALID_RANGE_NOTE, TableState
from forge_dagster.ontology.model import PropertyDef, TypeModel, composite_key, side_table, split_composite_key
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

    #: If set, the decisions about objects with other keys are left out. It is from `about_objects`.
    only_keys: frozenset[str] | None = None

    @property
    def applied_until(self) -> int:
        """The id of the last decision that the objects show."""
        return self.last_decision

    @cached_property
    def type_decisions(self) -> TypeDecisions:
        """The decisions that the objects show."""
        decisions = self._load_decisions()
        if self.only_keys is not None:
            ids = {each.id for each in decisions if each.about.get("object") in self.only_keys}
            decisions = [each for each in decisions if (each.undoes or each.id) in ids]
        return self.bind_decisions(decisions)

    def _load_decisions(self) -> list[Decision]:
        return load_decisions(self.engine, self.ledger, self.model, self.applied_until)

    def about_objects(self, keys: Collection[str]) -> Self:
        """Return the type for reading only these objects. Each edit is a part of the SQL, so fewer are faster."""
        if not self.model.is_link:
            return replace(self, only_keys=frozenset(self._with_aliases(self.model.name, keys)))
        spellings: set[str] = set()
        for ends in map(split_composite_key, keys):
            targets = (prop.target.name for prop in self.model.key_properties if prop.target)
            choices = [self._with_aliases(target, [end]) for target, end in zip(targets, ends, strict=True)]
            spellings.update(map(composite_key, product(*choices)))
        return replace(self, only_keys=frozenset(spellings))

    def _with_aliases(self, type_name: str, keys: Collection[str]) -> list[str]:
        """Return the keys of objects of this type or of a target, and all keys that have been merged into them."""
        aliases = self.pinned_state(side_table("aliases", type_name))
        if aliases is None or not aliases.rows:
            return list(keys)
        is_wanted = f"object IN ({_typed_list(keys, aliases.columns['object'])})"
        merged = self.engine.rows(f"SELECT key::TEXT FROM ({self.engine.scan(aliases)}) WHERE {is_wanted}")
        return list(dict.fromkeys([*keys, *(alias for (alias,) in merged)]))

    @cached_property
    def resolver(self) -> ObjectResolver:
        decisions = self.type_decisions
        return ObjectResolver(self.model, self.held_sql, decisions.edit_queries, decisions.removals_sql)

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
        return self._canonical(self.model.name, self.model.key_properties[0], text)

    def canonical_link(self, ends: Sequence[str]) -> str:
        """Return the key of a link, given the keys of its two ends as a user writes them."""
        pairs = zip(self.model.key_properties, ends, strict=True)
        return composite_key(self._canonical(prop.target.name, prop, end) for prop, end in pairs if prop.target)

    def _canonical(self, type_name: str, prop: PropertyDef, text: str) -> str:
        key = text
        if prop.type != TEXT:
            typed = convert_cell_sql(literal(text), TEXT, prop.type, ReadSettings(), Conventions("."))
            key = self.engine.value(f"SELECT ({typed})::TEXT") or text
        aliases = self.pinned_state(side_table("aliases", type_name))
        if aliases is None or not aliases.rows:
            return key
        is_alias = f"key = {_typed_list([key], prop.type)}"
        return self.engine.value(f"SELECT object::TEXT FROM ({self.engine.scan(aliases)}) WHERE {is_alias}") or key

    def object_claims_sql(self, key: str) -> str:
        """Return the part of `claims_sql` that belongs to one object."""
        return self.claims_of_sql([key])

    def claims_of_sql(self, keys: Collection[str]) -> str:
        """Return the part of `claims_sql` that belongs to some objects or links."""
        claims = self.key_resolver.claims_sql(self.prefilter_records_sql(self.records_sql, keys))
        return f"FROM ({claims}) WHERE object::TEXT IN ({', '.join(map(literal, keys))})"

    def prefilter_records_sql(self, records: str, keys: Collection[str]) -> str:
        """Return `records` without rows that cannot belong to these objects, by a filter that a scan applies."""
        prop = self.model.key_properties[0]
        if prop.target is None:
            values = self._with_aliases(self.model.name, keys)
        elif prop.by_record:
            return records
        else:
            values = self._with_aliases(prop.target.name, [split_composite_key(key)[0] for key in keys])
        return f"FROM ({records}) WHERE {prop.value_column} IN ({_typed_list(values, prop.type)})"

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


def _typed_list(texts: Iterable[str], type_: str) -> str:
    """Return the items of an IN list, which an index and a file's statistics can serve."""
    return ", ".join(literal(text) if type_ == TEXT else f"TRY_CAST({literal(text)} AS {type_})" for text in texts)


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
