"""Checks a type's `identity` and its file of weights."""

from collections.abc import Sequence

from forge_dagster.compiler.datasets import Datasets
from forge_dagster.errors import Findings, Place, listed, suggest
from forge_dagster.identity.blocking import WHOLE
from forge_dagster.identity.comparisons import graded
from forge_dagster.identity.features import fields_of
from forge_dagster.ontology.model import Model
from forge_dagster.specs.identity import Identity, Match, Weights
from forge_dagster.steps.identity import Identifying


def compile_identity(datasets: Datasets, spec: Identity, model: Model, reads: dict[str, Place]) -> Identifying:
    """Adds the crosswalk to `reads`."""
    findings, match, crosswalk = datasets.findings, spec.match, None
    named = [(name, spec.at("keys")) for name in spec.keys]
    if match:
        named += [(name, match.at("compare", name)) for name in match.compare]
        named += [(name, match.at("block", n)) for n, block in enumerate(match.block or ()) for name in block]
        for name in (name for name in match.distinct_within if name not in model.mappings):
            what = f'{model.name} has no mapping "{name}".'
            findings.error(what, match.at("distinct_within"), suggest(name, model.mappings))
    slots = {slot.name: slot for slot in model.slots}
    for name, place in named:
        if name not in slots:
            findings.error(f'{model.name} has no property "{name}".', place, suggest(name, slots))
        elif slots[name].derived:
            findings.error(f"{name} is derived, so no record has it to compare.", place, "Map it with sql instead.")
        elif slots[name].by_record:
            findings.error(f"{name} is keyed by records, so it cannot be compared.", place, "Map the value itself.")
    if spec.crosswalk is not None:
        with findings.gathering():
            crosswalk = datasets.names.resolve(spec.crosswalk, spec.at("crosswalk"))
            reads.setdefault(crosswalk, spec.at("crosswalk"))
    files = [each for each in datasets.declared.weights if each.weights == model.name]
    for second in files[1:]:
        findings.error(f"{files[0].at()} has weights for {model.name} too.", second.at(), "Keep one of them.")
    if match and files:
        _vet_weights(files[0], match, findings)
    return Identifying(model, spec, crosswalk, files[0] if match and files else None)


def vet_owners(weights: Sequence[Weights], matched: Sequence[str], datasets: Datasets) -> None:
    for each in weights:
        if each.weights not in matched and not datasets.names.is_broken(f"objects.{each.weights}"):
            what = f'There is no type "{each.weights}" with identity.match for these weights.'
            datasets.findings.error(what, each.at("weights"), suggest(each.weights, matched) or "Remove the file.")


def _vet_weights(weights: Weights, match: Match, findings: Findings) -> None:
    fields, hint = graded(fields_of(match)), f"Run forge match train {weights.weights}."
    needed = {field.name: {grade.name for grade in field.grades} for field in fields}
    if unfit := [
        name for name in {**needed, **weights.levels} if needed.get(name) != set(weights.levels.get(name, ()))
    ]:
        what = f"These weights do not fit how {weights.weights} compares {listed(unfit)}."
        return findings.error(what, weights.at("levels", unfit[0]), hint)
    parts = {name for field in fields for name in (field.name, *(f"{field.name}.{part}" for part in field.parts))}
    for number, block in enumerate(() if match.block else weights.blocks):
        if block != (WHOLE,) and not parts.issuperset(block):
            findings.error(f"{listed(set(block) - parts)} cannot be blocked on.", weights.at("blocks", number), hint)
    if not match.block and not weights.blocks:
        findings.error("These weights have no blocks, and neither has the type.", weights.at(), hint)
    return None
