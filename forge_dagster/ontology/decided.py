"""What people have decided about a type's objects, in its present version and with the keys of today."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any

from forge_dagster.datatypes import INSTANT, TEXT
from forge_dagster.engine.session import Engine, constant
from forge_dagster.errors import ForgeError, Place
from forge_dagster.ontology.claims import Claims
from forge_dagster.ontology.conversion import Conversion, limits
from forge_dagster.ontology.intervals import FUTURE
from forge_dagster.ontology.migration import MISFITS, Carrier
from forge_dagster.ontology.model import Model, Target, side_table
from forge_dagster.quoting import ident, literal
from forge_dagster.store.records import Decision, in_force
from forge_dagster.tables import INTERNAL

ACTION = "action"
#: A row of a type, with each value as text.
Row = Mapping[str, str | None]
_EDIT_COLUMNS = {
    **dict.fromkeys(("object", "mapping", "record", "value"), TEXT),
    **dict.fromkeys(("since", "arrived"), INSTANT),
    "decision": "BIGINT",
}


@dataclass(frozen=True)
class Edit:
    """One value that an action set. `misfit` says why a migration could not carry it, if so."""

    decision: Decision
    object: str
    property: str
    value: str | None
    misfit: str | None = None


def edit_names(decision: Decision) -> tuple[str, str]:
    """What stands for the mapping and the record. No mapping has a colon in its name."""
    mapping = f"{ACTION}:{decision.about['action']}"
    return mapping, f"{mapping}:{decision.id}"


def valid_from(decision: Decision) -> datetime:
    return datetime.fromisoformat(decision.about["valid_from"])


@dataclass(frozen=True)
class Decided:
    """`records` is a query for the type's stored rows. `decisions` includes the undone ones and their undoing."""

    engine: Engine
    following: Claims
    records: str
    decisions: Sequence[Decision]

    @property
    def _model(self) -> Model:
        return self.following.model

    @cached_property
    def rulings(self) -> list[Decision]:
        """The decisions about conflicts."""
        return [moved for each in self.decisions if each.kind != ACTION for moved in self._ruling(each)]

    @cached_property
    def edits(self) -> list[Edit]:
        """Undone ones too."""
        actions = [each for each in self.decisions if each.kind == ACTION and each.undoes is None]
        numbers = sorted({each.about["version"] for each in actions})
        edits = [edit for n in numbers for edit in self._edits(n, [a for a in actions if a.about["version"] == n])]
        for slot in self._model.references:
            now = self._aliases(slot.target, (e.value for e in edits if e.property == slot.name))
            edits = [replace(e, value=now.get(e.value, e.value)) if e.property == slot.name else e for e in edits]
        return edits

    @cached_property
    def standing(self) -> list[Edit]:
        ids = {each.id for each in in_force(self.decisions)}
        return [edit for edit in self.edits if edit.decision.id in ids]

    @cached_property
    def edited(self) -> dict[str, str]:
        """For each edited property, a query for its edits. Each holds `until` one that was made later begins."""
        queries = {}
        for name in dict.fromkeys(edit.property for edit in self.standing):
            rows = (
                [
                    e.object,
                    *edit_names(e.decision),
                    e.value,
                    valid_from(e.decision),
                    e.decision.decided_at,
                    e.decision.id,
                ]
                for e in self.standing
                if e.property == name
            )
            later = "PARTITION BY object ORDER BY decision ROWS BETWEEN 1 FOLLOWING AND UNBOUNDED FOLLOWING"
            picks = f"* REPLACE (value::{self._model.slot(name).type} AS value)"
            picks += f", coalesce(min(since) OVER ({later}), {FUTURE})"
            queries[name] = f"SELECT {picks} AS until FROM ({constant(_EDIT_COLUMNS, rows)}) QUALIFY since < until"
        return queries

    def refuse_misfits(self, place: Place) -> None:
        for decision, name, reason in self.misfits():
            what = f"The {name} that decision {decision} set no longer fits {self._model.name}: {reason}."
            raise ForgeError(what, place, f"Carry it with a migration, or run forge undo {decision}.")

    def misfits(self) -> Iterator[tuple[int, str, str]]:
        """Each edit in force that the type no longer allows: its decision, its property and the reason."""
        yield from ((edit.decision.id, edit.property, edit.misfit) for edit in self.standing if edit.misfit)
        for name, edits in self.edited.items():
            check = Conversion.of_value("", "value", TEXT)
            check.faults += limits(self._model.slot(name), "value")
            reasons = f"SELECT decision, {literal(name)}, {check.reason} AS reason FROM ({edits})"
            yield from self.engine.rows(f"{reasons} WHERE reason IS NOT NULL ORDER BY 1")

    def _edits(self, number: int, actions: Sequence[Decision]) -> Iterator[Edit]:
        carrier = Carrier(self.engine, self._model, number)
        rows = self._carried(carrier, [{**each.about["before"], **each.about["set"]} for each in actions])
        keys = self._own_keys(carrier, {each.about["object"]: each.about["record"] for each in actions})
        for each, (row, misfits) in zip(actions, rows, strict=True):
            for name in carrier.touched(each.about["set"]):
                if name not in self._model.keys:
                    yield Edit(each, keys[each.about["object"]], name, row[name], misfits.get(name))

    def _ruling(self, decision: Decision) -> Iterator[Decision]:
        """A conflict has the type's own keys on one side and its target's on the other. Its reference may be gone."""
        about, carrier = decision.about, Carrier(self.engine, self._model, decision.about["version"])
        forwards = about["property"] == about["reference"]
        targets = about["candidates"] if forwards else [about["object"]]
        own = self._own_keys(carrier, about["records"])
        for slot in (each for each in self._model.references if each.name in carrier.touched([about["reference"]])):
            carried = [row[slot.name] for row, _ in self._carried(carrier, [{about["reference"]: k} for k in targets])]
            now = self._aliases(slot.target, carried)
            others = {old: now.get(key, key) for old, key in zip(targets, carried, strict=True)}
            subjects, choices = (own, others) if forwards else (others, own)
            moved: dict[str, Any] = {
                "object": subjects[about["object"]],
                "chosen": choices[about["chosen"]],
                "candidates": [choices[key] for key in about["candidates"]],
                "reference": slot.name,
                "property": slot.name if forwards else about["property"],
            }
            yield replace(decision, about={**about, **moved})

    def _carried(self, carrier: Carrier, rows: Sequence[Row]) -> list[tuple[Row, dict[str, str]]]:
        """Each row in the present version, with the reason for each value that did not convert."""
        if not carrier.migrates:
            return [(row, {}) for row in rows]
        slots, place = self._model.versions[carrier.number - 1].stored, f"{INTERNAL}place"
        given = constant(
            {place: "BIGINT", **{slot.name: TEXT for slot in slots}},
            ([number, *(row.get(slot.name) for slot in slots)] for number, row in enumerate(rows)),
        )
        typed = ", ".join(f"{ident(slot.name)}::{slot.type} AS {ident(slot.name)}" for slot in slots)
        texts = ", ".join(f"{ident(slot.name)}: {ident(slot.name)}::TEXT" for slot in self._model.stored)
        carried = carrier.objects(f"SELECT {place}, {typed} FROM ({given})", [place])
        found = self.engine.rows(f"SELECT {{{texts}}}, {MISFITS} FROM ({carried}) ORDER BY {place}")
        return [(row, {each["property"]: each["reason"] for each in misfits}) for row, misfits in found]

    def _own_keys(self, carrier: Carrier, records: Mapping[str, str]) -> dict[str, str]:
        """Today's key for each of these, which comes with one of its records. A new kind of key follows that."""
        if not carrier.rekeys:
            return {key: key for key in records} | self._aliases(self._model, records)
        named = f"record IN {literal(sorted(records.values()))}::TEXT[]"
        now = dict(
            self.engine.rows(f"SELECT record, object::TEXT FROM ({self.following.of(self.records)}) WHERE {named}")
        )
        return {key: now.get(record, record) for key, record in records.items()}

    def _aliases(self, of: Model | Target | None, keys: Iterable[str | None]) -> dict[Any, str]:
        table, wanted = (
            self.following.lookups.get(side_table("aliases", of.name if of else "")),
            sorted(set(filter(None, keys))),
        )
        if not table or not wanted:
            return {}
        return dict(
            self.engine.rows(f"SELECT key::TEXT, object::TEXT FROM ({table}) WHERE key::TEXT IN {literal(wanted)}")
        )
