"""The build in which a migration takes effect: it is tried on all that exists before anything is written."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from forge_dagster.core.errors import ForgeError, Location, SafeTextError
from forge_dagster.core.quoting import ident, idents, literal, same
from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.core.wording import pluralize
from forge_dagster.ontology.masking import mask_of_type
from forge_dagster.ontology.model import PropertyDef, TypeModel
from forge_dagster.ontology.objects.claims import KeyResolver
from forge_dagster.ontology.objects.resolution import (
    OBJECT_COLUMN,
    ObjectResolver,
    claims_at_sql,
    instant_sql,
    winner_column,
)
from forge_dagster.ontology.published import PublishedType, load_decisions
from forge_dagster.ontology.type_decisions import TypeDecisions
from forge_dagster.ontology.versions.record_migration import MIGRATION_FAULTS, RecordMigrator, downgrade_sql
from forge_dagster.pipeline.context import BuildContext
from forge_dagster.pipeline.masking import mask_if
from forge_dagster.sql.changes import RELATIVE_TOLERANCE
from forge_dagster.sql.engine import SqlError

_KEY = f"{INTERNAL_PREFIX}key"
_UNCHANGED = "Nothing has changed."


def _differ(prop: PropertyDef, one: str, other: str) -> str:
    """A float that went another way may differ in its last digits."""
    close = (
        f" AND (abs({one} - {other}) <= {RELATIVE_TOLERANCE} * abs({other})) IS NOT TRUE"
        if prop.type == "DOUBLE"
        else ""
    )
    return f"({one} IS DISTINCT FROM {other}{close})"


@dataclass(frozen=True)
class MigrationCheck:
    """`published` is the type as it stands, in a version before `model`'s. `place` is that of the last migration."""

    context: BuildContext
    model: TypeModel
    published: PublishedType
    location: Location

    @cached_property
    def _carrier(self) -> RecordMigrator:
        return RecordMigrator(self.context.engine, self.model, self.published.model.number)

    @property
    def _noun(self) -> str:
        return "link" if self.model.is_link else "object"

    @cached_property
    def records(self) -> str:
        """A query for the stored rows in the new form. Raises unless they, the objects and the edits all fit it."""
        engine, stored = self.context.engine, self.published.records
        rows = engine.materialize(self._carrier.records_sql(engine.scan(stored), list(stored.columns)))
        self._refuse(f"SELECT record AS name, unnest(faults, recursive := true) FROM {rows}", "record")
        self._try_objects()
        decisions = load_decisions(engine, self.context.store.ledger, self.model)
        TypeDecisions(engine, KeyResolver(self.model, {}), decisions).validate_edits(self.location)
        return f"SELECT {idents(self.model.record_columns)} FROM {rows}"

    @property
    def keys(self) -> str | None:
        """A query for each `old` key with its `new` one, if they differ."""
        if not self._carrier.changes_keys:
            return None
        old, new = (model.key_properties[0].value_column for model in (self.published.model, self.model))
        both = f"FROM ({self.context.engine.scan(self.published.records)}) o JOIN ({self.records}) n USING (record)"
        return f"SELECT o.{old} AS old, min(n.{new}) AS new {both} GROUP BY 1"

    def _try_objects(self) -> None:
        engine, model, noun = self.context.engine, self.model, self._noun
        key = f"concat_ws('|', {idents(self.published.model.keys)}) AS {_KEY}"
        published = f"SELECT *, {key} FROM ({engine.scan(self.published.state)})"
        objects = engine.materialize(self._carrier.objects_sql(published, [_KEY]))
        self._refuse(f"SELECT {_KEY} AS name, unnest({MIGRATION_FAULTS}, recursive := true) FROM {objects}", noun)
        resolution = ObjectResolver(model, None)
        stated = ", ".join(f"{ident(name)} AS {winner_column(name)}" for name in model.keys)
        derived = resolution.with_derived_sql(f"SELECT *, {stated} FROM {objects}")
        if model.constraints:
            breaches = f"SELECT {_KEY} AS name, unnest({resolution.violations_sql}, recursive := true) FROM ({derived})"
            self._refuse(f"SELECT * REPLACE (split_part(reason, ', so the', 1) AS reason) FROM ({breaches})", noun)
        if self._carrier.changes_keys:
            filled = " AND ".join(f"{ident(name)} IS NOT NULL" for name in model.keys)
            reason = f"if({filled}, 'another one gets the same key', 'the key is empty') AS reason"
            twins = f"count(*) OVER (PARTITION BY {idents(model.keys)}) > 1 OR NOT ({filled})"
            picks = f"{_KEY} AS name, {literal(model.keys[0])} AS property, {ident(model.keys[0])}::TEXT AS value"
            self._refuse(f"SELECT {picks}, {reason} FROM {objects} QUALIFY {twins}", noun)
        for version in (each for each in model.earlier if each.readable):
            try:
                engine.rows(f"SELECT max(hash(*COLUMNS(*))) FROM ({downgrade_sql(model, derived, version.number)})")
            except SqlError as error:
                message = f"{model.name}@{version.number} cannot be read after the migration: {error}"
                raise ForgeError(message, self.location, f"{_UNCHANGED} Mend backward.") from None

    def _refuse(self, faults: str, noun: str, way_out: str = "Mend forward, or the type.") -> None:
        """`faults` has a `name`, `property`, `value` and `reason`."""
        engine = self.context.engine
        if count := engine.count(f"SELECT DISTINCT name FROM ({faults})"):
            [(name, property_, value, reason)] = engine.rows(
                f"SELECT name, property, value, reason FROM ({faults}) ORDER BY ALL LIMIT 1"
            )
            secrets = mask_of_type(self.context.masked_columns, self.model)
            shown, name = mask_if(value, secrets.hides(property_)), mask_if(name, secrets.key or secrets.record)
            example = f"such as {name} ({' '.join(filter(None, [property_, shown]))}): {reason}"
            message = f"The migration of {self.model.name} fails for {pluralize(count, noun)}, {example}."
            raise SafeTextError(message, self.location, f"{_UNCHANGED} {way_out}")

    @cached_property
    def _made(self) -> list[PropertyDef]:
        """The properties that a formula makes."""
        names = {name for version in self.model.earlier[self.published.model.number - 1 :] for name in version.forward}
        return [prop for prop in self.model.stored_properties if prop.name in names]

    def compare(self, records: str) -> list[str]:
        """Hold the records that the mappings give now against the migration. Returns warnings."""
        self._refuse_losses(records)
        return list(self._differences(records))

    def _refuse_losses(self, records: str) -> None:
        """Records migrate one by one, which must give the same as migrating their object.

        Where it does not, the mappings may make up for it. What they give then is new data, and no loss.
        """
        engine, old = self.context.engine, self.published
        slots = [prop for prop in self._made if not prop.target and prop.name not in self.model.keys]
        if not slots:
            return
        instant, names = (
            instant_sql(old.instant),
            f"SELECT DISTINCT record, object::TEXT AS object FROM ({old.claims_sql})",
        )
        before = ObjectResolver(old.model, None).resolve_sql(claims_at_sql(old.claims_sql, instant))
        expected = self._carrier.objects_sql(f"SELECT *, {OBJECT_COLUMN}::TEXT AS {_KEY} FROM ({before})", [_KEY])
        resolution = ObjectResolver(self.model.model_copy(update={"merges": False, "derivation": ()}), None)
        carried, now = (
            engine.materialize(
                resolution.resolve_sql(claims_at_sql(f"FROM ({rows}) JOIN ({names}) USING (record)", instant))
            )
            for rows in (self.records, records)
        )
        joined = f"FROM ({expected}) e JOIN {carried} c ON c.{OBJECT_COLUMN} = {_KEY} JOIN {now} n ON n.{OBJECT_COLUMN} = {_KEY}"
        for prop in slots:
            wanted, migrated, given = (f"{side}.{ident(prop.name)}" for side in "ecn")
            if prop.fed_by:
                reason = "its records, which migrate one by one, give another value than the object does"
                way_out = "Give the value in one mapping, or derive it."
            else:
                reason = "no mapping gives this, so it would be lost"
                way_out = f"Map it, or let a mapping name {self.model.name}@{old.model.number}."
            picks = f"{_KEY} AS name, {literal(prop.name)} AS property, {prop.as_text_sql(wanted)} AS value"
            lost = f"{_differ(prop, migrated, wanted)} AND NOT {_differ(prop, given, migrated)}"
            self._refuse(f"SELECT {picks}, {literal(reason)} AS reason {joined} WHERE {lost}", self._noun, way_out)

    def _differences(self, records: str) -> Iterator[str]:
        """Raises for a mapping that gives every value as before though the migration changes it: it is forgotten."""
        engine, old, row = self.context.engine, self.published, ["record", "valid_from"]
        single = "QUALIFY count(*) OVER (PARTITION BY record, valid_from) = 1"
        now, carried, before = (
            f"(FROM ({each}) {single})" for each in (records, self.records, engine.scan(old.records))
        )
        joined = f"FROM {now} n JOIN {carried} c ON {same(row, 'n', 'c')} JOIN {before} b ON {same(row, 'n', 'b')}"
        for prop in self._made:
            origins = [old.model.get_property(name) for name in self._carrier.sources.get(prop.name, ())]
            given, migrated = f"n.{prop.value_column}", f"c.{prop.value_column}"
            was = f"TRY_CAST(b.{origins[0].value_column} AS {prop.type})" if len(origins) == 1 else f"NULL::{prop.type}"
            changes = f"{was} IS NOT NULL AND {_differ(prop, was, migrated)}"
            conditions = _differ(prop, given, migrated), changes, f"{changes} AND {was} = {given}"
            counts = ", ".join(f"count_if({condition})" for condition in conditions)
            filled = f"{given} IS NOT NULL AND {migrated} IS NOT NULL"
            found = engine.rows(f"SELECT n.mapping, {counts} {joined} WHERE {filled} GROUP BY 1 ORDER BY 1")
            for mapping, differing, changed, kept in found if origins else ():
                if changed and changed == kept:
                    hint = f"Convert it in the mapping, or let the mapping name {self.model.name}@{old.model.number}."
                    message = f"The mapping {mapping} still gives {prop.name} in its old form."
                    raise SafeTextError(message, self.location, f"{_UNCHANGED} {hint}")
                if differing:
                    rows = pluralize(differing, "row")
                    yield f"The mapping {mapping} gives another {prop.name} than the migration does, in {rows}."
