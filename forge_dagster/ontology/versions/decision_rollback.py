"""Rewrites the decisions that were made in a version which a rollback has withdrawn, so that they still count.

Such a version is no longer among the type's, so no migration starts from it. This module makes one up, as a model whose
`earlier` versions lead from the withdrawn version to one that stands, and hands that to `DecisionMigrator`:

- If a new version has taken the withdrawn one's number, and stores the decision's properties alike, it moves there.
- Otherwise it goes back along the `backward` formulas, to the last version that both histories share.

The properties that get lost on the way are listed in the decision's `about` as `dormant`. The ledger still has them,
so they count again if their version returns.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from forge_dagster.ontology.model import Formula, TypeModel, TypeVersion
from forge_dagster.ontology.objects.state import ObjectState
from forge_dagster.ontology.type_decisions import ACTION
from forge_dagster.ontology.versions.decision_migration import DecisionMigrator
from forge_dagster.ontology.versions.record_migration import RecordMigrator
from forge_dagster.store.records import Decision

_NULL = Formula(sql="NULL", uses=())


class VersionPeriod(NamedTuple):
    """An unbroken stretch of time for which a type was published in one version."""

    started_at: datetime
    last_state: ObjectState


def migrate_rolled_back_decisions(
    model: TypeModel, decisions: Sequence[Decision], periods: Sequence[VersionPeriod]
) -> list[Decision]:
    """Return the decisions, with those of withdrawn versions moved to one of the model's own versions."""
    decided_at = {decision.id: decision.decided_at for decision in decisions}
    # By the index of their period, and by whether they can move to the replacement of its version.
    groups: dict[tuple[int, bool], list[Decision]] = {}
    for decision in decisions:
        # An undo goes wherever the decision goes that it undoes.
        index = _find_period(periods, decision.about["version"], decided_at[decision.undoes or decision.id])
        if index is None:
            continue
        made_in = periods[index].last_state.model
        if not model.descends_from(made_in):
            groups.setdefault((index, _fits_replacement(model, made_in, decision)), []).append(decision)

    migrated: dict[int, Decision] = {}
    for (index, fits_replacement), group in groups.items():
        state = periods[index].last_state
        path = _path_to_replacement(model, state.model) if fits_replacement else _path_to_ancestor(model, state.model)
        migrator = RecordMigrator(state.engine, path, from_version=1)
        migrated |= {decision.id: decision for decision in _migrate_what_fits(state, migrator, group)}
    return [migrated.get(decision.id, decision) for decision in decisions]


def _find_period(periods: Sequence[VersionPeriod], version: int, moment: datetime) -> int | None:
    """Return the index of the last period of a version with this number that had begun by some moment."""
    matching = [
        index
        for index, period in enumerate(periods)
        if period.started_at <= moment and period.last_state.model.number == version
    ]
    return max(matching, default=None)


def _properties_of(decision: Decision) -> list[str]:
    return list(decision.about["set"]) if decision.kind == ACTION else [decision.about["reference"]]


def _fits_replacement(model: TypeModel, withdrawn: TypeModel, decision: Decision) -> bool:
    """Return whether the model has a version of the same number that stores the key and these properties alike."""
    if model.number < withdrawn.number:
        return False
    replacement = model.versions[withdrawn.number - 1]
    return replacement.keys == withdrawn.keys and all(
        replacement.storage_signatures.get(name) == withdrawn.storage_signatures[name]
        for name in (*withdrawn.keys, *_properties_of(decision))
    )


def _path_to_replacement(model: TypeModel, withdrawn: TypeModel) -> TypeModel:
    """Return the version that has the withdrawn one's number, as if that led to it and lost whatever differs."""
    replacement = model.at_version(withdrawn.number)
    differing = [
        name
        for name, signature in replacement.storage_signatures.items()
        if withdrawn.storage_signatures.get(name) != signature
    ]
    start = withdrawn.model_copy(update={"forward": dict.fromkeys(differing, _NULL)})
    return replacement.model_copy(update={"earlier": (start,)})


def _path_to_ancestor(model: TypeModel, withdrawn: TypeModel) -> TypeModel:
    """Return the last version that both models share, as if the withdrawn ones led to it, the newest first."""
    shared = max(model.last_shared_version(withdrawn), 1)
    steps = [_reverse_migration(older, newer) for older, newer in pairwise(withdrawn.versions[shared - 1 :])]
    return model.at_version(shared).model_copy(update={"earlier": tuple(reversed(steps)) or (withdrawn,)})


def _reverse_migration(older: TypeVersion, newer: TypeVersion) -> TypeVersion:
    """Return the newer version with `forward` formulas that lead to the older one.

    A property that the migration changed is lost, unless `backward` restores it from stored properties alone.
    """
    formulas = {name: _NULL for name in older.forward if name in older.stored_columns}
    for name, formula in older.backward.items():
        if name not in older.stored_columns:
            continue
        if all(used in newer.stored_columns for used in formula.uses):
            formulas[name] = Formula(sql=f"CAST({formula.sql} AS {older.columns[name]})", uses=formula.uses)
        else:
            formulas[name] = _NULL
    return newer.model_copy(update={"forward": formulas})


def _migrate_what_fits(
    state: ObjectState, migrator: RecordMigrator, decisions: Sequence[Decision]
) -> Iterator[Decision]:
    """Yield the migrated decisions. A value that does not fit becomes dormant, since a rollback must not fail on it."""
    for before, after in zip(decisions, DecisionMigrator(state, migrator, decisions).migrate(), strict=True):
        about = dict(after.about)
        if before.kind == ACTION:
            misfits = about.pop("misfits", {})
            kept = {name: value for name, value in about["set"].items() if about["object"] and name not in misfits}
            about["set"] = kept
            about["dormant"] = [
                name for name in _properties_of(before) if kept.keys().isdisjoint(migrator.editable_successors([name]))
            ]
        else:
            about["dormant"] = [] if about["reference"] else _properties_of(before)
        yield replace(after, about=about)
