"""Rewrites stored decisions so that they refer to the current version of their type.

The ledger keeps each decision as it was made, so this is done again whenever decisions are applied. It must give the
same result each time. A migration may compute one property from several, while an edit sets only some of them. The
others are therefore taken from the last state before the migration, which never changes, and not from today's data.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from forge_dagster.core.quoting import literal
from forge_dagster.ontology.model import TypeModel, composite_key, split_composite_key
from forge_dagster.ontology.objects.resolution import OBJECT_COLUMN, ObjectResolver, claims_at_sql, instant_sql
from forge_dagster.ontology.objects.state import ObjectState
from forge_dagster.ontology.type_decisions import (
    ACTION,
    edit_mapping_and_record,
    is_about_referrer,
    is_creation,
    is_removal,
    keys_named_by,
    replace_keys,
    set_changes,
)
from forge_dagster.ontology.versions.record_migration import RecordMigrator, TextRow, text_row_sql
from forge_dagster.store.records import Decision, active_decisions

#: For each decision's id, the entries of its `about` to replace.
_Changes = dict[int, dict[str, Any]]


def next_version_to_migrate(model: TypeModel, decisions: Sequence[Decision]) -> int | None:
    """Return the first version from which one of the decisions has to be migrated, or None if none has to."""
    oldest = min((decision.about["version"] for decision in decisions), default=model.number)
    return next((version.number for version in model.earlier[oldest - 1 :] if version.migrates), None)


def migrate_decisions(
    model: TypeModel, decisions: Sequence[Decision], last_states: Mapping[int, ObjectState]
) -> list[Decision]:
    """Return the decisions in the model's version. `last_states` has the last state of each old version that was built.

    They move from one version that was built to the next, since only those have objects to take values from.
    """
    while (number := next_version_to_migrate(model, decisions)) is not None:
        old_state = last_states[max(built for built in last_states if built <= number)]
        next_built = min(built for built in (*last_states, model.number) if built > number)
        new_model = model if next_built == model.number else model.at_version(next_built)
        migrator = RecordMigrator(old_state.engine, new_model, old_state.model.number)
        due = [decision for decision in decisions if decision.about["version"] <= number]
        migrated = {decision.id: decision for decision in DecisionMigrator(old_state, migrator, due).migrate()}
        decisions = [migrated.get(decision.id, decision) for decision in decisions]
    return list(decisions)


class DecisionMigrator:
    """Migrates decisions from the version of an old state to that of a `RecordMigrator`."""

    def __init__(self, old_state: ObjectState, migrator: RecordMigrator, decisions: Sequence[Decision]) -> None:
        self._old_state = old_state
        self._migrator = migrator
        self._decisions = decisions
        self._with_old_keys = old_state.bind_decisions(decisions)

    def migrate(self) -> Iterator[Decision]:
        """Yield every decision in the new version, in the same order.

        One that has nothing left to be about comes out empty. It cannot be dropped, since others refer to its id.
        """
        changes = self._migrate_edits() | self._migrate_creations() | self._migrate_removals()
        changes |= self._migrate_conflict_decisions()
        for decision in self._decisions:
            emptied: dict[str, Any] = {"set": {}} if decision.kind == ACTION else {"reference": None}
            about = {**decision.about, **changes.get(decision.id, emptied), "version": self._migrator.model.number}
            yield replace(decision, about=about)

    def _migrate_edits(self) -> _Changes:
        """Apply each action to its object in turn, migrate the whole object, and read the edited properties from it.

        The edit of a set is a difference, so the object is also migrated as it was before the action.
        """
        edits = self._with_old_keys.edits
        key_by_id = {edit.decision.id: edit.object for edit in edits}
        objects = self._unedited_objects(set(key_by_id.values()))
        new_keys = self._new_keys(objects)

        active = {decision.id for decision in active_decisions(self._decisions)}
        edited_names, rows_before, rows_after, rows_to_check = [], [], [], []
        for decision_id, group in groupby(edits, lambda edit: edit.decision.id):
            own, key = list(group), key_by_id[decision_id]
            about = own[0].decision.about
            sets = {edit.property: about["set"][edit.property] for edit in own if set_changes(about, edit.property)}
            edited = {**objects[key], **{edit.property: edit.value for edit in own}, **sets}
            # What else a set held at the time need not fit the new version.
            added = {name: [edit.value for edit in own if edit.property == name and not edit.removes] for name in sets}
            edited_names.append({edit.property for edit in own})
            rows_before.append({**objects[key], **about.get("before", {})})
            rows_after.append(edited)
            rows_to_check.append(edited | {name: json.dumps(values) for name, values in added.items()})
            if decision_id in active:
                objects[key] = edited

        migrate = self._migrator.migrate_values
        after = before = checked = migrate(rows_after)
        if self._migrator.model.has_sets:
            before, checked = migrate(rows_before), migrate(rows_to_check)
        changes = {}
        for number, (decision_id, key) in enumerate(key_by_id.items()):
            names = self._migrator.editable_successors(edited_names[number])
            (row, _), (row_before, _), (_, faults) = after[number], before[number], checked[number]
            changes[decision_id] = {
                "object": new_keys[key],
                "set": {name: row[name] for name in names},
                "before": {name: row_before[name] for name in self._migrator.sets_among(names)},
                "misfits": {name: faults[name] for name in names if name in faults},
            }
        return changes

    def _migrate_creations(self) -> _Changes:
        """Migrate the record that each creation made."""
        creations = [each for each in self._decisions if is_creation(each) and each.undoes is None]
        if not creations:
            return {}
        model, changes = self._migrator.model, {}
        migrated_rows = self._migrator.migrate_values([creation.about["set"] for creation in creations])
        for creation, (row, faults) in zip(creations, migrated_rows, strict=True):
            key = self._key_in(row)
            if not key and model.defaults_to_record_id(model.key_properties[0]) and not model.is_link:
                _, key = edit_mapping_and_record(creation)
            values = {name: value for name, value in row.items() if value is not None}
            changes[creation.id] = {"object": key, "set": values, "misfits": faults}
        return changes

    def _migrate_removals(self) -> _Changes:
        removals = [each for each in self._decisions if is_removal(each) and each.undoes is None]
        if not removals:
            return {}
        old_model, old_keys = self._old_state.model, [self._with_old_keys.objects[each.id] for each in removals]
        if old_model.is_link:
            ends = [dict(zip(old_model.keys, split_composite_key(key), strict=False)) for key in old_keys]
            new_keys = [self._key_in(row) for row, _ in self._migrator.migrate_values(ends)]
        else:
            new_keys = list(map(self._new_keys(self._unedited_objects(set(old_keys))).__getitem__, old_keys))
        return {removal.id: {"object": key} for removal, key in zip(removals, new_keys, strict=True)}

    def _key_in(self, row: TextRow) -> str:
        """Return the key of a migrated object or link, or "" if it has none."""
        parts = [row[name] or "" for name in self._migrator.model.keys]
        if not all(parts):
            return ""
        return composite_key(parts) if self._migrator.model.is_link else parts[0]

    def _migrate_conflict_decisions(self) -> _Changes:
        """Move each decided conflict to the first new reference that is made from its old one, with the new keys."""
        by_reference: dict[str, list[Decision]] = {}
        for decision in self._with_old_keys.conflict_decisions:
            by_reference.setdefault(decision.about["reference"], []).append(decision)

        changes = {}
        for reference, decisions in by_reference.items():
            successors = self._migrator.successors([reference])
            successor = next((prop.name for prop in self._migrator.model.references if prop.name in successors), None)
            if successor is None:
                continue
            own_keys, target_keys = keys_named_by(decisions)
            rows = self._migrator.migrate_values([{reference: key} for key in target_keys])
            new_target_keys = {key: row[successor] for key, (row, _) in zip(target_keys, rows, strict=True)}
            new_own_keys = self._new_keys(self._unedited_objects(set(own_keys)))
            for decision in decisions:
                about = replace_keys(decision, new_own_keys, new_target_keys)
                about["reference"] = successor
                if is_about_referrer(decision):
                    about["property"] = successor
                changes[decision.id] = about
        return changes

    def _unedited_objects(self, keys: set[str]) -> dict[str, TextRow]:
        """Return the objects as the old state's records give them. Of one that was not valid, only the key is known."""
        state, model = self._old_state, self._old_state.model
        claims = f"FROM ({state.claims_sql}) WHERE object::TEXT IN {literal(sorted(keys))}::TEXT[]"
        resolved = ObjectResolver(model, state.held_sql).resolve_sql(claims_at_sql(claims, instant_sql(state.instant)))
        objects = dict(state.engine.rows(f"SELECT {OBJECT_COLUMN}::TEXT, {text_row_sql(model)} FROM ({resolved})"))
        return {key: objects.get(key, {model.keys[0]: key}) for key in keys}

    def _new_keys(self, objects: Mapping[str, TextRow]) -> dict[str, str]:
        """Map the key of each object to the one that it has in the new version, or to "" if it has none."""
        if not self._migrator.changes_keys or self._old_state.model.is_link:
            return {key: key for key in objects}
        key_property = self._migrator.model.keys[0]
        rows = self._migrator.migrate_values(list(objects.values()))
        return {key: row[key_property] or "" for key, (row, _) in zip(objects, rows, strict=True)}
