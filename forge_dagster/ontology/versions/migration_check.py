"""Tries a migration on everything that exists, in the build in which it takes effect and before anything is published.

The stored records, the objects and the edits must all fit the new version. Then the migrated records are compared with
those that the mappings give now, which catches a value that would be lost and a mapping that was forgotten.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from forge_dagster.core.caching import cached_property
from forge_dagster.core.errors import ErrorCode, ForgeError, Location, SafeTextError
from forge_dagster.core.quoting import equal_on, ident, idents, literal
from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.core.wording import pluralize
from forge_dagster.ontology.masking import mask_of_type
from forge_dagster.ontology.model import WITHHELD_SUFFIX, PropertyDef, TypeModel
from forge_dagster.ontology.objects.claims import KeyResolver
from forge_dagster.ontology.objects.resolution import (
    OBJECT_COLUMN,
    ObjectResolver,
    claims_at_sql,
    instant_sql,
    winner_column,
    with_derived_sql,
)
from forge_dagster.ontology.published import PublishedType, load_decisions
from forge_dagster.ontology.type_decisions import TypeDecisions
from forge_dagster.ontology.versions.record_migration import MIGRATION_FAULTS, RecordMigrator, downgrade_sql
from forge_dagster.pipeline.context import BuildContext
from forge_dagster.pipeline.masking import mask_if
from forge_dagster.sql.changes import RELATIVE_TOLERANCE
from forge_dagster.sql.engine import SqlError

#: The column with the key that an object had before the migration, as text.
_OLD_KEY = f"{INTERNAL_PREFIX}key"
_UNCHANGED = "Nothing has changed."


@dataclass(frozen=True)
class MigrationCheck:
    """Migrates the stored records of a type, and raises if the migration would damage anything."""

    context: BuildContext
    #: The new version.
    model: TypeModel
    #: The type as it is published, in an earlier version.
    published: PublishedType
    #: Where the last migration is declared.
    location: Location

    @cached_property
    def _migrator(self) -> RecordMigrator:
        return RecordMigrator(self.context.engine, self.model, self.published.model.number)

    @cached_property
    def _computed_properties(self) -> list[PropertyDef]:
        """The stored properties that a `forward` formula gives."""
        names = {name for version in self.model.earlier[self.published.model.number - 1 :] for name in version.forward}
        return [prop for prop in self.model.stored_properties if prop.name in names]

    @property
    def _old_version_name(self) -> str:
        return f"{self.model.name}@{self.published.model.number}"

    @cached_property
    def migrated_records_sql(self) -> str:
        """The query for the stored records in the new version. It raises unless they, the objects and the edits fit."""
        engine, stored = self.context.engine, self.published.records
        rows = engine.materialize(self._migrator.records_sql(engine.scan(stored), list(stored.columns)))
        self._raise_for_faults(f"SELECT record AS name, unnest(faults, recursive := true) FROM {rows}", "record")
        self._validate_objects()
        decisions = load_decisions(engine, self.context.store.ledger, self.model)
        TypeDecisions(engine, KeyResolver(self.model, {}), decisions).validate_edits(self.location)
        return f"SELECT {idents(self.model.record_columns)} FROM {rows}"

    @property
    def new_keys_sql(self) -> str | None:
        """The query for each `old` key with its `new` one, or None if the migration leaves the keys alone."""
        if not self._migrator.changes_keys:
            return None
        old_key = self.published.model.key_properties[0].value_column
        new_key = self.model.key_properties[0].value_column
        return (
            f"SELECT o.{old_key} AS old, min(n.{new_key}) AS new "
            f"FROM ({self.context.engine.scan(self.published.records)}) o "
            f"JOIN ({self.migrated_records_sql}) n USING (record) GROUP BY 1"
        )

    def compare_with_mappings(self, mapped_records: str) -> list[str]:
        """Compare the records that the mappings give now with the migrated ones. Return warnings, or raise."""
        self._validate_nothing_lost(mapped_records)
        return [warning for prop in self._computed_properties for warning in self._compare(prop, mapped_records)]

    def _validate_objects(self) -> None:
        """Raise unless every published object migrates to a valid one, with a key of its own, that can be read back."""
        engine, model = self.context.engine, self.model
        old_key = f"concat_ws('|', {idents(self.published.model.keys)}) AS {_OLD_KEY}"
        old_objects = f"SELECT *, {old_key} FROM ({engine.scan(self.published.state)})"
        objects = engine.materialize(self._migrator.objects_sql(old_objects, [_OLD_KEY]))
        faults = f"SELECT {_OLD_KEY} AS name, unnest({MIGRATION_FAULTS}, recursive := true) FROM {objects}"
        self._raise_for_faults(faults, model.noun)

        resolver = ObjectResolver(model, held=None)
        # The constraint for a required key asks whether a record gave it. Here any key counts as given.
        winners = ", ".join(f"{ident(name)} AS {winner_column(name)}" for name in model.keys)
        resolved = with_derived_sql(resolver.model, f"SELECT *, {winners} FROM {objects}")
        if model.constraints:
            violations = (
                f"SELECT {_OLD_KEY} AS name, unnest({resolver.violations_sql}, recursive := true) FROM ({resolved})"
            )
            reason = f"replace(reason, {literal(WITHHELD_SUFFIX)}, '')"
            self._raise_for_faults(f"SELECT * REPLACE ({reason} AS reason) FROM ({violations})", model.noun)
        if self._migrator.changes_keys:
            self._validate_new_keys(objects)
        self._validate_readable(resolved)

    def _validate_new_keys(self, objects: str) -> None:
        keys = self.model.keys
        has_key = " AND ".join(f"{ident(name)} IS NOT NULL" for name in keys)
        faults = (
            f"SELECT {_OLD_KEY} AS name, {literal(keys[0])} AS property, {ident(keys[0])}::TEXT AS value, "
            f"if({has_key}, 'another one gets the same key', 'the key is empty') AS reason FROM {objects} "
            f"QUALIFY count(*) OVER (PARTITION BY {idents(keys)}) > 1 OR NOT ({has_key})"
        )
        self._raise_for_faults(faults, self.model.noun)

    def _validate_readable(self, objects: str) -> None:
        """Raise if a `backward` formula fails for one of the migrated objects."""
        for version in self.model.earlier:
            if not version.readable:
                continue
            old_objects = downgrade_sql(self.model, objects, version.number)
            try:
                # The hash makes DuckDB compute every value.
                self.context.engine.rows(f"SELECT max(hash(*COLUMNS(*))) FROM ({old_objects})")
            except SqlError as error:
                raise ForgeError(
                    f"{self.model.name}@{version.number} cannot be read after the migration: {error}",
                    self.location,
                    f"{_UNCHANGED} Mend backward.",
                    code=ErrorCode.MIGRATION_FAILED,
                    fields={"type": self.model.name, "version": version.number},
                ) from None

    def _validate_nothing_lost(self, mapped_records: str) -> None:
        """Raise if resolving the migrated records gives another value than migrating the resolved object does.

        Records migrate one by one, so a formula over properties from different records finds NULL for some. The
        mappings may make up for it: if they give another value now, that is new data and no loss.
        """
        old = self.published
        properties = [
            prop for prop in self._computed_properties if not prop.target and prop.name not in self.model.keys
        ]
        if not properties:
            return
        instant = instant_sql(old.instant)
        old_objects = ObjectResolver(old.model, held=None).resolve_sql(claims_at_sql(old.claims_sql, instant))
        expected = self._migrator.objects_sql(
            f"SELECT *, {OBJECT_COLUMN}::TEXT AS {_OLD_KEY} FROM ({old_objects})", [_OLD_KEY]
        )
        joined = (
            f"FROM ({expected}) e "
            f"JOIN {self._resolve_under_old_keys(self.migrated_records_sql)} m ON m.{OBJECT_COLUMN} = {_OLD_KEY} "
            f"JOIN {self._resolve_under_old_keys(mapped_records)} n ON n.{OBJECT_COLUMN} = {_OLD_KEY}"
        )
        for prop in properties:
            column = ident(prop.name)
            wanted, migrated, mapped = f"e.{column}", f"m.{column}", f"n.{column}"
            if prop.fed_by:
                reason = "its records, which migrate one by one, give another value than the object does"
                hint = "Give the value in one mapping, or derive it."
            else:
                reason = "no mapping gives this, so it would be lost"
                hint = f"Map it, or let a mapping name {self._old_version_name}."
            faults = (
                f"SELECT {_OLD_KEY} AS name, {literal(prop.name)} AS property, {prop.as_text_sql(wanted)} AS value, "
                f"{literal(reason)} AS reason {joined} "
                f"WHERE {self._is_lost_sql(prop, migrated, wanted)} AND NOT {_differs_sql(prop, mapped, migrated)}"
            )
            self._raise_for_faults(faults, self.model.noun, hint)

    def _is_lost_sql(self, prop: PropertyDef, migrated: str, wanted: str) -> str:
        """Return the condition that the migrated records fall short of the value that the migrated object has.

        A new set also takes the values that used to lose. Where a set becomes one value, `resolve` now picks a record.
        """
        if prop.many:
            return f"NOT list_has_all({migrated}, {wanted})"
        if any(self.published.model.get_property(name).many for name in self._migrator.sources.get(prop.name, ())):
            return f"{migrated} IS NULL AND {wanted} IS NOT NULL"
        return _differs_sql(prop, migrated, wanted)

    def _resolve_under_old_keys(self, records: str) -> str:
        """Resolve records of the new version into the objects that they were published in. Return the table's name."""
        old = self.published
        old_identity = f"SELECT DISTINCT record, object::TEXT AS object FROM ({old.claims_sql})"
        claims = claims_at_sql(f"FROM ({records}) JOIN ({old_identity}) USING (record)", instant_sql(old.instant))
        resolver = ObjectResolver(self.model.model_copy(update={"merges": False, "derivation": ()}), held=None)
        return self.context.engine.materialize(resolver.resolve_sql(claims))

    def _compare(self, prop: PropertyDef, mapped_records: str) -> Iterator[str]:
        """Yield a warning for each mapping that gives other values of a property than the migration does.

        Raise for one that gives every value as before although the migration changes it. That mapping was forgotten.
        """
        engine, old = self.context.engine, self.published
        sources = [old.model.get_property(name) for name in self._migrator.sources.get(prop.name, ())]
        if not sources:
            return
        mapped, migrated = f"n.{prop.value_column}", f"m.{prop.value_column}"
        before = f"TRY_CAST(b.{sources[0].value_column} AS {prop.type})" if len(sources) == 1 else f"NULL::{prop.type}"
        is_changed = f"{before} IS NOT NULL AND {_differs_sql(prop, before, migrated)}"
        row = ["record", "valid_from"]
        counts = engine.rows(
            f"SELECT n.mapping, count_if({_differs_sql(prop, mapped, migrated)}), count_if({is_changed}), "
            f"count_if({is_changed} AND {before} = {mapped}) "
            f"FROM ({_unambiguous_rows_sql(mapped_records)}) n "
            f"JOIN ({_unambiguous_rows_sql(self.migrated_records_sql)}) m ON {equal_on(row, 'n', 'm')} "
            f"JOIN ({_unambiguous_rows_sql(engine.scan(old.records))}) b ON {equal_on(row, 'n', 'b')} "
            f"WHERE {mapped} IS NOT NULL AND {migrated} IS NOT NULL GROUP BY 1 ORDER BY 1"
        )
        for mapping, differing, changed_by_migration, mapped_as_before in counts:
            if changed_by_migration and changed_by_migration == mapped_as_before:
                raise SafeTextError(
                    f"The mapping {mapping} still gives {prop.name} in its old form.",
                    self.location,
                    f"{_UNCHANGED} Convert it in the mapping, or let the mapping name {self._old_version_name}.",
                    code=ErrorCode.MIGRATION_FAILED,
                    fields={"type": self.model.name, "mapping": mapping, "property": prop.name},
                )
            if differing:
                rows = pluralize(differing, "row")
                yield f"The mapping {mapping} gives another {prop.name} than the migration does, in {rows}."

    def _raise_for_faults(self, faults: str, noun: str, hint: str = "Mend forward, or the type.") -> None:
        """Raise with a count and an example if a query for `name`, `property`, `value` and `reason` has any rows."""
        engine = self.context.engine
        count = engine.count(f"SELECT DISTINCT name FROM ({faults})")
        if not count:
            return
        [(name, property_name, value, reason)] = engine.rows(
            f"SELECT name, property, value, reason FROM ({faults}) ORDER BY ALL LIMIT 1"
        )
        mask = mask_of_type(self.context.masked_columns, self.model)
        name = mask_if(name, mask.key or mask.record)
        detail = " ".join(filter(None, [property_name, mask_if(value, mask.hides(property_name))]))
        example = f"such as {name} ({detail}): {reason}"
        raise SafeTextError(
            f"The migration of {self.model.name} fails for {pluralize(count, noun)}, {example}.",
            self.location,
            f"{_UNCHANGED} {hint}",
            code=ErrorCode.MIGRATION_FAILED,
            fields={"type": self.model.name, "count": count},
        )


def _differs_sql(prop: PropertyDef, one: str, other: str) -> str:
    """Return the condition that two values differ. Floats that were computed in two ways may, in their last digits."""
    condition = f"{one} IS DISTINCT FROM {other}"
    if prop.type == "DOUBLE":
        condition += f" AND (abs({one} - {other}) <= {RELATIVE_TOLERANCE} * abs({other})) IS NOT TRUE"
    return f"({condition})"


def _unambiguous_rows_sql(records: str) -> str:
    """Return the rows that their record and start identify, so that they can be paired with those of another query."""
    return f"FROM ({records}) QUALIFY count(*) OVER (PARTITION BY record, valid_from) = 1"
