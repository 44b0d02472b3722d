"""What people have decided about a type's objects, with the keys that they have today."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any

from forge_dagster.core.datatypes import INSTANT, TEXT
from forge_dagster.core.errors import ForgeError, Location
from forge_dagster.core.quoting import literal
from forge_dagster.ontology.intervals import FUTURE
from forge_dagster.ontology.model import ReferenceTarget, TypeModel, side_table
from forge_dagster.ontology.objects.claims import KeyResolver
from forge_dagster.ontology.values.conversion import Conversion, limit_faults
from forge_dagster.sql.engine import Engine, values_sql
from forge_dagster.store.records import Decision, active_decisions

ACTION = "action"
_EDIT_COLUMNS = {
    **dict.fromkeys(("object", "mapping", "record", "value"), TEXT),
    **dict.fromkeys(("since", "arrived"), INSTANT),
    "decision": "BIGINT",
}


@dataclass(frozen=True)
class Edit:
    """One value that an action set."""

    decision: Decision
    object: str
    property: str
    value: str | None


def edit_mapping_and_record(decision: Decision) -> tuple[str, str]:
    """What stands for the mapping and the record. No mapping has a colon in its name."""
    mapping = f"{ACTION}:{decision.about['action']}"
    return mapping, f"{mapping}:{decision.id}"


def edit_valid_from(decision: Decision) -> datetime:
    return datetime.fromisoformat(decision.about["valid_from"])


def is_about_referrer(ruling: Decision) -> bool:
    """Whether its object is one of the type's own, and its candidates the target's. Otherwise it is the reverse."""
    return bool(ruling.about["property"] == ruling.about["reference"])


def keys_named_by(rulings: Iterable[Decision]) -> tuple[list[str], list[str]]:
    """The type's own keys that they name, and the target's."""
    own: list[str] = []
    targets: list[str] = []
    for ruling in rulings:
        subjects, choices = (own, targets) if is_about_referrer(ruling) else (targets, own)
        subjects.append(ruling.about["object"])
        choices += ruling.about["candidates"]
    return own, targets


def replace_keys(ruling: Decision, own: Mapping[str, str | None], targets: Mapping[str, str | None]) -> dict[str, Any]:
    """What a ruling is about, with each key replaced."""
    subjects, choices = (own, targets) if is_about_referrer(ruling) else (targets, own)
    return {
        **ruling.about,
        "object": subjects[ruling.about["object"]],
        "chosen": choices[ruling.about["chosen"]],
        "candidates": [choices[key] for key in ruling.about["candidates"]],
    }


@dataclass(frozen=True)
class TypeDecisions:
    """`decisions` are in the present version, and include the undone ones and their undoing."""

    engine: Engine
    key_resolver: KeyResolver
    decisions: Sequence[Decision]

    @property
    def _model(self) -> TypeModel:
        return self.key_resolver.model

    @cached_property
    def conflict_decisions(self) -> list[Decision]:
        """The decisions about conflicts."""
        renamed = []
        for prop in self._model.references:
            rulings = [each for each in self.decisions if each.kind != ACTION and each.about["reference"] == prop.name]
            own, targets = keys_named_by(rulings)
            objects = self._objects(self._model, own), self._objects(prop.target, targets)
            renamed += [replace(each, about=replace_keys(each, *objects)) for each in rulings]
        return sorted(renamed, key=lambda each: each.id)

    @cached_property
    def edits(self) -> list[Edit]:
        """Undone ones too."""
        actions = [each for each in self.decisions if each.kind == ACTION and each.undoes is None]
        keys = self._objects(self._model, [each.about["object"] for each in actions])
        edits = [
            Edit(each, keys[each.about["object"]], name, value)
            for each in actions
            for name, value in each.about["set"].items()
        ]
        for prop in self._model.references:
            now = self._objects(prop.target, [edit.value for edit in edits if edit.property == prop.name])
            edits = [replace(edit, value=now[edit.value]) if edit.property == prop.name else edit for edit in edits]
        return edits

    @cached_property
    def edits_in_force(self) -> list[Edit]:
        ids = {each.id for each in active_decisions(self.decisions)}
        return [edit for edit in self.edits if edit.decision.id in ids]

    @cached_property
    def edit_queries(self) -> dict[str, str]:
        """For each edited property, a query for its edits. Each holds `until` one that was made later begins."""
        queries = {}
        for name in dict.fromkeys(edit.property for edit in self.edits_in_force):
            rows = (
                [
                    e.object,
                    *edit_mapping_and_record(e.decision),
                    e.value,
                    edit_valid_from(e.decision),
                    e.decision.decided_at,
                    e.decision.id,
                ]
                for e in self.edits_in_force
                if e.property == name
            )
            later = "PARTITION BY object ORDER BY decision ROWS BETWEEN 1 FOLLOWING AND UNBOUNDED FOLLOWING"
            picks = f"* REPLACE (value::{self._model.get_property(name).type} AS value)"
            picks += f", coalesce(min(since) OVER ({later}), {FUTURE})"
            queries[name] = f"SELECT {picks} AS until FROM ({values_sql(_EDIT_COLUMNS, rows)}) QUALIFY since < until"
        return queries

    def validate_edits(self, location: Location) -> None:
        for decision, name, reason in self._misfits():
            message = f"The {name} that decision {decision} set no longer fits {self._model.name}: {reason}."
            raise ForgeError(message, location, f"Carry it with a migration, or run forge undo {decision}.")

    def _misfits(self) -> Iterator[tuple[int, str, str]]:
        """Each edit in force that the type no longer allows: its decision, its property and the reason."""
        for each in active_decisions(self.decisions):
            yield from ((each.id, name, reason) for name, reason in each.about.get("misfits", {}).items())
        for name, edits in self.edit_queries.items():
            check = Conversion.of_value("", "value", TEXT)
            check.faults += limit_faults(self._model.get_property(name), "value")
            reasons = f"SELECT decision, {literal(name)}, {check.reason_sql} AS reason FROM ({edits})"
            yield from self.engine.rows(f"{reasons} WHERE reason IS NOT NULL ORDER BY 1")

    def _objects(self, of: TypeModel | ReferenceTarget | None, keys: Sequence[Any]) -> dict[Any, Any]:
        """The object that each key names."""
        table = self.key_resolver.lookups.get(side_table("aliases", of.name if of else ""))
        wanted = f"key::TEXT IN {literal(sorted(set(filter(None, keys))))}::TEXT[]"
        found = (
            self.engine.rows(f"SELECT key::TEXT, object::TEXT FROM ({table}) WHERE {wanted}") if table and keys else []
        )
        return {key: key for key in keys} | dict(found)
