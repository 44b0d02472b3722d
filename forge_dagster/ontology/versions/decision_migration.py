"""Decisions that were made before a migration, in the terms of the present version.

The ledger keeps them as they were made. They are carried whenever they are applied, each with its object as the last
state before the migration had it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from forge_dagster.core.quoting import ident, literal
from forge_dagster.ontology.model import TypeModel
from forge_dagster.ontology.objects.resolution import OBJECT_COLUMN, ObjectResolver, claims_at_sql, instant_sql
from forge_dagster.ontology.type_decisions import ACTION, is_about_referrer, keys_named_by, replace_keys
from forge_dagster.ontology.versions.record_migration import RecordMigrator, TextRow
from forge_dagster.store.records import Decision, active_decisions

if TYPE_CHECKING:
    from forge_dagster.ontology.published import PublishedType


def next_version_to_migrate(model: TypeModel, decisions: Sequence[Decision]) -> int | None:
    """The first version from which any of them has to be migrated."""
    oldest = min((each.about["version"] for each in decisions), default=model.number)
    return next((version.number for version in model.earlier[oldest - 1 :] if version.migrates), None)


def migrate_decisions(
    model: TypeModel, decisions: Sequence[Decision], lasts: Mapping[int, "PublishedType"]
) -> list[Decision]:
    """`lasts` holds the last state of each earlier version that was built."""
    while (number := next_version_to_migrate(model, decisions)) is not None:
        old = lasts[max(each for each in lasts if each <= number)]
        later = min(each for each in (*lasts, model.number) if each > number)
        new = model if later == model.number else model.at_version(later)
        due = [each for each in decisions if each.about["version"] <= number]
        moved = {
            each.id: each
            for each in DecisionMigrator(old, RecordMigrator(old.engine, new, old.model.number), due).migrate()
        }
        decisions = [moved.get(each.id, each) for each in decisions]
    return list(decisions)


class DecisionMigrator:
    """Of the decisions that are `due`, from the version of `old` by way of the carrier."""

    def __init__(self, old: "PublishedType", carrier: RecordMigrator, due: Sequence[Decision]) -> None:
        self._old, self._carrier, self._due = old, carrier, due
        self._decided = old.bind_decisions(due)

    def migrate(self) -> Iterator[Decision]:
        """One whose object or reference is gone comes out empty, since other decisions count by its id."""
        about = self._edits() | self._rulings()
        for each in self._due:
            empty: dict[str, Any] = {"set": {}} if each.kind == ACTION else {"reference": None}
            changed = about.get(each.id, empty)
            yield replace(each, about={**each.about, **changed, "version": self._carrier.model.number})

    def _objects(self, keys: set[str]) -> dict[str, TextRow]:
        """What the sources give for each. Of one that does not hold, only the key is known."""
        old, model = self._old, self._old.model
        claims = f"FROM ({old.claims_sql}) WHERE object::TEXT IN {literal(sorted(keys))}::TEXT[]"
        resolved = ObjectResolver(model, old.held_sql).resolve_sql(claims_at_sql(claims, instant_sql(old.instant)))
        texts = ", ".join(f"{ident(prop.name)}: {ident(prop.name)}::TEXT" for prop in model.stored_properties)
        found = dict(old.engine.rows(f"SELECT {OBJECT_COLUMN}::TEXT, {{{texts}}} FROM ({resolved})"))
        return {key: found.get(key, {model.keys[0]: key}) for key in keys}

    def _new_keys(self, objects: Mapping[str, TextRow]) -> dict[str, str]:
        if not self._carrier.changes_keys or self._old.model.is_link:
            return {key: key for key in objects}
        rows = self._carrier.migrate_values(list(objects.values()))
        return {key: row[self._carrier.model.keys[0]] or "" for key, (row, _) in zip(objects, rows, strict=True)}

    def _edits(self) -> dict[int, dict[str, Any]]:
        """A property that is made from several takes the others from the sources and the edits before this one."""
        values: dict[int, dict[str, str | None]] = {}
        keys: dict[int, str] = {}
        for edit in self._decided.edits:
            values.setdefault(edit.decision.id, {})[edit.property] = edit.value
            keys[edit.decision.id] = edit.object
        objects, standing = self._objects(set(keys.values())), {each.id for each in active_decisions(self._due)}
        new_keys, rows = self._new_keys(objects), []
        for number, key in keys.items():
            rows.append({**objects[key], **values[number]})
            objects[key] = rows[-1] if number in standing else objects[key]
        about = {}
        for (number, key), (row, misfits) in zip(keys.items(), self._carrier.migrate_values(rows), strict=True):
            names = self._carrier.editable_successors(values[number])
            faults = {name: misfits[name] for name in names if name in misfits}
            about[number] = {"object": new_keys[key], "set": {name: row[name] for name in names}, "misfits": faults}
        return about

    def _rulings(self) -> dict[int, dict[str, Any]]:
        """Each goes with its reference, to the first that this flows into."""
        found = {}
        for reference in dict.fromkeys(each.about["reference"] for each in self._decided.conflict_decisions):
            heirs = self._carrier.successors([reference])
            heir = next((prop.name for prop in self._carrier.model.references if prop.name in heirs), None)
            if heir is None:
                continue
            rulings = [each for each in self._decided.conflict_decisions if each.about["reference"] == reference]
            own, targets = keys_named_by(rulings)
            rows = self._carrier.migrate_values([{reference: key} for key in targets])
            new_own = self._new_keys(self._objects(set(own)))
            new_targets = {key: row[heir] for key, (row, _) in zip(targets, rows, strict=True)}
            for each in rulings:
                names = {"reference": heir, "property": heir if is_about_referrer(each) else each.about["property"]}
                found[each.id] = replace_keys(each, new_own, new_targets) | names
        return found
