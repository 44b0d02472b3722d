"""People's decisions about the objects of one type, in the form in which a build applies them.

There are two kinds. Their `Decision.about` is stored, and holds the type's `version` and:

- For an action: the `action`'s name, the `object`, the values that it `set` as text, and their `valid_from`. Its
  `effect` says if it creates or removes the object. A link's `object` is its two ends as one text. An edit of a
  property with `many` also holds the set as it was `before`. Only the difference between the two is applied.
- For a decided conflict: the `reference`, the `object` that had several `candidates`, and the `chosen` one. Its
  `property` is the reference again, or the table of a one-to-one link if several objects competed for one target.

A decision holds the keys of its day. Objects may have merged since, so each key is looked up among the aliases.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import chain
from typing import Any, NamedTuple

from forge_dagster.core.caching import cached_property
from forge_dagster.core.datatypes import INSTANT, TEXT
from forge_dagster.core.errors import ErrorCode, ForgeError, Location
from forge_dagster.core.quoting import literal
from forge_dagster.ontology.intervals import FUTURE
from forge_dagster.ontology.model import PropertyDef, TypeModel, composite_key, side_table, split_composite_key
from forge_dagster.ontology.objects.claims import KeyResolver
from forge_dagster.ontology.values.conversion import Conversion, limit_faults
from forge_dagster.sql.engine import Engine, values_sql
from forge_dagster.store.records import Decision, active_decisions

#: The `Decision.kind` of an action that was run.
ACTION = "action"
#: The `effect` of an action that does not edit.
CREATES, REMOVES = "creates", "removes"
_EDIT_COLUMNS = {
    "object": TEXT,
    "mapping": TEXT,
    "record": TEXT,
    "value": TEXT,
    "since": INSTANT,
    "arrived": INSTANT,
    "decision": "BIGINT",
    "removes": "BOOLEAN",
}


@dataclass(frozen=True)
class Edit:
    """One value that an action has set, or that it has added to a set or removed from it."""

    decision: Decision
    object: str
    property: str
    value: str | None
    removes: bool = False


class SetChanges(NamedTuple):
    added: list[str]
    removed: list[str]


def set_changes(about: Mapping[str, Any], name: str) -> SetChanges | None:
    """Return how an action has changed a property that it sets, or None if that holds a single value."""
    if name not in about.get("before", ()):
        return None
    before, after = (dict.fromkeys(json.loads(about[side][name])) for side in ("before", "set"))
    return SetChanges([each for each in after if each not in before], [each for each in before if each not in after])


def _edits_of(action: Decision, key: str) -> Iterator[Edit]:
    for name, value in action.about["set"].items():
        if changes := set_changes(action.about, name):
            yield from (Edit(action, key, name, each) for each in changes.added)
            yield from (Edit(action, key, name, each, removes=True) for each in changes.removed)
        else:
            yield Edit(action, key, name, value)


def edit_mapping_and_record(decision: Decision) -> tuple[str, str]:
    """Return what an edit shows as its mapping and its record, such as `action:move` and `action:move:7`.

    A real mapping cannot have a colon in its name, so these never collide with one.
    """
    action = decision.about["action"]
    return f"{ACTION}:{action}", action_record(action, decision.id)


def action_record(action: str, decision_id: int) -> str:
    return f"{ACTION}:{action}:{decision_id}"


def is_creation(decision: Decision) -> bool:
    """Return whether a decision creates an object or a link, or undoes that."""
    return decision.kind == ACTION and decision.about.get("effect") == CREATES


def is_removal(decision: Decision) -> bool:
    """Return whether a decision removes an object or a link, or undoes that."""
    return decision.kind == ACTION and decision.about.get("effect") == REMOVES


def edit_valid_from(decision: Decision) -> datetime:
    return datetime.fromisoformat(decision.about["valid_from"])


def is_about_referrer(decision: Decision) -> bool:
    """Return True if a decided conflict chose a target for an object, and False if it chose an object for a target."""
    return bool(decision.about["property"] == decision.about["reference"])


def keys_named_by(decisions: Iterable[Decision]) -> tuple[list[str], list[str]]:
    """Return the keys that decided conflicts name: those of the type's own objects, and those of their targets."""
    own_keys: list[str] = []
    target_keys: list[str] = []
    for decision in decisions:
        subjects, choices = (own_keys, target_keys) if is_about_referrer(decision) else (target_keys, own_keys)
        subjects.append(decision.about["object"])
        choices.extend(decision.about["candidates"])
    return own_keys, target_keys


def replace_keys(
    decision: Decision, own_keys: Mapping[str, str | None], target_keys: Mapping[str, str | None]
) -> dict[str, Any]:
    """Return the `about` of a decided conflict with every key replaced by its new one."""
    subjects, choices = (own_keys, target_keys) if is_about_referrer(decision) else (target_keys, own_keys)
    return {
        **decision.about,
        "object": subjects[decision.about["object"]],
        "chosen": choices[decision.about["chosen"]],
        "candidates": [choices[key] for key in decision.about["candidates"]],
    }


@dataclass(frozen=True)
class TypeDecisions:
    """The edits and decided conflicts of a type, with the keys that the objects have now."""

    engine: Engine
    key_resolver: KeyResolver
    #: Migrated to the model's version already. Those that were undone are included, and so are the undos.
    decisions: Sequence[Decision]

    @property
    def _model(self) -> TypeModel:
        return self.key_resolver.model

    @cached_property
    def conflict_decisions(self) -> list[Decision]:
        """The decisions about conflicts in the order of their ids, including those that were undone."""
        rekeyed = []
        for prop in self._model.references:
            decisions = [
                decision
                for decision in self.decisions
                if decision.kind != ACTION and decision.about["reference"] == prop.name
            ]
            own_keys, target_keys = keys_named_by(decisions)
            own_now = self._current_keys(self._model.name, own_keys)
            targets_now = self._current_target_keys(prop, target_keys)
            rekeyed += [replace(decision, about=replace_keys(decision, own_now, targets_now)) for decision in decisions]
        return sorted(rekeyed, key=lambda decision: decision.id)

    @cached_property
    def actions(self) -> list[Decision]:
        """The decisions that run an action or undo one."""
        return [decision for decision in self.decisions if decision.kind == ACTION]

    @cached_property
    def objects(self) -> dict[int, str]:
        """For the id of each of `actions`, the key that its object has now."""
        then = {action.id: action.about["object"] for action in self.actions if action.undoes is None}
        if self._model.is_link:
            ends = {key: split_composite_key(key) for key in then.values() if key}
            current_ends = [
                self._current_target_keys(prop, [pair[index] for pair in ends.values()])
                for index, prop in enumerate(self._model.key_properties)
            ]
            current = {key: composite_key(map(dict.__getitem__, current_ends, pair)) for key, pair in ends.items()}
        else:
            current = self._current_keys(self._model.name, list(then.values()))
        return {action.id: current.get(then[action.undoes or action.id], "") for action in self.actions}

    @cached_property
    def removals_sql(self) -> str | None:
        """The query for each `object` that is removed, `since` when, and `until` an action has created it again."""
        removals: dict[str, list[list[Any]]] = {}
        for action in active_decisions(self.actions):
            key, start = self.objects[action.id], edit_valid_from(action)
            if is_removal(action):
                removals.setdefault(key, []).append([key, start, None])
            elif is_creation(action):
                for removal in removals.get(key, ()):
                    removal[-1] = min(removal[-1] or start, start)
        if not removals:
            return None
        rows = values_sql({"object": TEXT, "since": INSTANT, "until": INSTANT}, chain(*removals.values()))
        return f"SELECT object, since, coalesce(until, {FUTURE}) AS until FROM ({rows})"

    @cached_property
    def edits(self) -> list[Edit]:
        """Every edit, including those that were undone."""
        edits = [
            edit
            for action in self.actions
            if action.undoes is None and "effect" not in action.about
            for edit in _edits_of(action, self.objects[action.id])
        ]
        for prop in self._model.references:
            targets = self._current_target_keys(prop, [edit.value for edit in edits if edit.property == prop.name])
            edits = [replace(edit, value=targets[edit.value]) if edit.property == prop.name else edit for edit in edits]
        return edits

    @property
    def removals_as_edits(self) -> list[Edit]:
        """Every removal in the form in which statements show it: as an edit that takes the key away."""
        removals = (action for action in self.actions if is_removal(action) and action.undoes is None)
        return [Edit(action, self.objects[action.id], self._model.keys[0], None) for action in removals]

    @cached_property
    def edits_in_force(self) -> list[Edit]:
        """The edits that have not been undone."""
        active = {decision.id for decision in active_decisions(self.decisions)}
        return [edit for edit in self.edits if edit.decision.id in active]

    @cached_property
    def edit_queries(self) -> dict[str, str]:
        """For each edited property, a query for its edits in force, with the time `since` and `until` each is valid."""
        names = dict.fromkeys(edit.property for edit in self.edits_in_force)
        return {name: self._edits_sql(self._model.get_property(name)) for name in names}

    def _edits_sql(self, prop: PropertyDef) -> str:
        """Return the query for one property's edits. Each is valid until one that was made after it begins.

        In a set, only an edit of the same value ends another.
        """
        rows = []
        for edit in self.edits_in_force:
            if edit.property == prop.name:
                decision = edit.decision
                mapping, record = edit_mapping_and_record(decision)
                since = edit_valid_from(decision)
                rows.append(
                    [edit.object, mapping, record, edit.value, since, decision.decided_at, decision.id, edit.removes]
                )
        subject = "object, value" if prop.many else "object"
        made_later = f"PARTITION BY {subject} ORDER BY decision ROWS BETWEEN 1 FOLLOWING AND UNBOUNDED FOLLOWING"
        return (
            f"SELECT * REPLACE (value::{prop.element.type} AS value), "
            f"coalesce(min(since) OVER ({made_later}), {FUTURE}) AS until "
            f"FROM ({values_sql(_EDIT_COLUMNS, rows)}) QUALIFY since < until"
        )

    def validate_edits(self, location: Location) -> None:
        """Raise if an edit or a creation in force has a value that the type no longer allows."""
        if invalid := next(self._invalid_edits(), None):
            decision_id, name, reason = invalid
            raise ForgeError(
                f"The {name} that decision {decision_id} set no longer fits {self._model.name}: {reason}.",
                location,
                f"Convert it with a migration, or run forge undo {decision_id}.",
                code=ErrorCode.INVALID_VALUE,
                fields={"type": self._model.name, "property": name, "decision": decision_id},
            )

    def _invalid_edits(self) -> Iterator[tuple[int, str, str]]:
        """Yield the decision's id, the property and the reason for each such edit."""
        for decision in active_decisions(self.decisions):
            # `DecisionMigrator` lists the values that a migration could not convert.
            for name, reason in decision.about.get("misfits", {}).items():
                yield decision.id, name, reason
        created = [decision for decision in active_decisions(self.actions) if is_creation(decision)]
        queries = [(name, f"FROM ({edits}) WHERE NOT removes") for name, edits in self.edit_queries.items()]
        for name in dict.fromkeys(name for decision in created for name in decision.about["set"]):
            values = values_sql(
                {"decision": "BIGINT", "value": TEXT}, ([each.id, each.about["set"].get(name)] for each in created)
            )
            prop = self._model.get_property(name)
            value = f"unnest({prop.decode_sql('value')})" if prop.many else prop.decode_sql("value")
            queries.append((name, f"SELECT decision, {value} AS value FROM ({values})"))
        for name, edits in queries:
            check = Conversion.of_value("", "value", TEXT)
            check.faults += limit_faults(self._model.get_property(name).element, "value")
            reasons = f"SELECT decision, {literal(name)}, {check.reason_sql} AS reason FROM ({edits})"
            yield from self.engine.rows(f"{reasons} WHERE reason IS NOT NULL ORDER BY 1")

    def _current_target_keys(self, reference: PropertyDef, keys: Sequence[Any]) -> dict[Any, Any]:
        assert reference.target is not None
        return self._current_keys(reference.target.name, keys)

    def _current_keys(self, type_name: str, keys: Sequence[Any]) -> dict[Any, Any]:
        """Map each key to that of the object which it names now. A key that is no alias, or None, maps to itself."""
        current = {key: key for key in keys}
        aliases = self.key_resolver.lookups.get(side_table("aliases", type_name))
        if aliases and keys:
            wanted = f"key::TEXT IN {literal(sorted(set(filter(None, keys))))}::TEXT[]"
            current.update(self.engine.rows(f"SELECT key::TEXT, object::TEXT FROM ({aliases}) WHERE {wanted}"))
        return current
