"""Decisions that were made in a version which a rollback has withdrawn, in the terms of one that stands.

What no such version can hold is listed as `dormant`. The ledger keeps it, so it counts again once its version returns.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import pairwise
from typing import TYPE_CHECKING

from forge_dagster.ontology.model import Formula, TypeModel, TypeVersion
from forge_dagster.ontology.type_decisions import ACTION
from forge_dagster.ontology.versions.decision_migration import DecisionMigrator
from forge_dagster.ontology.versions.record_migration import RecordMigrator
from forge_dagster.store.records import Decision

if TYPE_CHECKING:
    from forge_dagster.ontology.published import PublishedType

_NOTHING = Formula(sql="NULL", uses=())


def migrate_rolled_back_decisions(
    model: TypeModel, decisions: Sequence[Decision], eras: Sequence[tuple[datetime, "PublishedType"]]
) -> list[Decision]:
    """`eras` holds, for each stretch of time in one version, its start and its last state."""
    made = {each.id: each.decided_at for each in decisions}
    groups: dict[tuple[int, bool], list[Decision]] = {}
    for each in decisions:
        when, number = made[each.undoes or each.id], each.about["version"]
        own = [index for index, (since, era) in enumerate(eras) if since <= when and era.model.number == number]
        if own and not model.descends_from(old := eras[own[-1]][1].model):
            groups.setdefault((own[-1], _fits_successor(model, old, each)), []).append(each)
    moved: dict[int, Decision] = {}
    for (index, fits), due in groups.items():
        published = eras[index][1]
        way = _sideways(model, published.model) if fits else _backwards(model, published.model)
        moved |= {each.id: each for each in _carried(published, RecordMigrator(published.engine, way, 1), due)}
    return [moved.get(each.id, each) for each in decisions]


def _named(decision: Decision) -> list[str]:
    return list(decision.about["set"]) if decision.kind == ACTION else [decision.about["reference"]]


def _fits_successor(model: TypeModel, old: TypeModel, decision: Decision) -> bool:
    """Whether another version has taken the withdrawn one's number, and stores all that the decision names alike."""
    if model.number < old.number:
        return False
    new = model.versions[old.number - 1]
    names = (*old.keys, *_named(decision))
    return new.keys == old.keys and all(
        new.storage_signatures.get(name) == old.storage_signatures[name] for name in names
    )


def _sideways(model: TypeModel, old: TypeModel) -> TypeModel:
    new = model.at_version(old.number)
    unlike = [name for name, stored in new.storage_signatures.items() if old.storage_signatures.get(name) != stored]
    return new.model_copy(update={"earlier": (old.model_copy(update={"forward": dict.fromkeys(unlike, _NOTHING)}),)})


def _backwards(model: TypeModel, old: TypeModel) -> TypeModel:
    """The last version that both share, as if the withdrawn ones led to it."""
    shared = max(model.last_shared_version(old), 1)
    steps = (_reversed(older, newer) for older, newer in pairwise(old.versions[shared - 1 :]))
    return model.at_version(shared).model_copy(update={"earlier": tuple(steps)[::-1] or (old,)})


def _reversed(older: TypeVersion, newer: TypeVersion) -> TypeVersion:
    """What the migration made, and `backward` does not undo from stored values, is lost on the way."""
    formulas = dict.fromkeys(older.forward.keys() & older.storage_signatures.keys(), _NOTHING)
    for name in older.backward.keys() & older.storage_signatures.keys():
        formula = older.backward[name]
        typed = Formula(sql=f"CAST({formula.sql} AS {older.columns[name]})", uses=formula.uses)
        formulas[name] = typed if newer.storage_signatures.keys() >= set(formula.uses) else _NOTHING
    return newer.model_copy(update={"forward": formulas})


def _carried(published: "PublishedType", carrier: RecordMigrator, due: Sequence[Decision]) -> Iterator[Decision]:
    for before, after in zip(due, DecisionMigrator(published, carrier, due).migrate(), strict=True):
        about = dict(after.about)
        if before.kind != ACTION:
            dormant = [] if about["reference"] else _named(before)
        else:
            misfits = about.pop("misfits", {})
            about["set"] = {name: v for name, v in about["set"].items() if name not in misfits and about["object"]}
            dormant = [
                name for name in _named(before) if about["set"].keys().isdisjoint(carrier.editable_successors([name]))
            ]
        yield replace(after, about={**about, "dormant": dormant})
