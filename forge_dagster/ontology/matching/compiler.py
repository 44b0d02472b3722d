"""Checks a type's `identity` and its file of weights."""

from collections.abc import Sequence

from forge_dagster.core.errors import Diagnostics, Location
from forge_dagster.core.wording import format_list, suggest
from forge_dagster.ontology.compiler.context import OntologyContext
from forge_dagster.ontology.matching.blocking import WHOLE_RECORD
from forge_dagster.ontology.matching.builder import CompiledIdentity
from forge_dagster.ontology.matching.comparisons import scored_fields
from forge_dagster.ontology.matching.features import compared_fields
from forge_dagster.ontology.matching.spec import Identity, Match, Weights
from forge_dagster.ontology.model import TypeModel


def compile_identity(
    context: OntologyContext, spec: Identity, model: TypeModel, reads: dict[str, Location]
) -> CompiledIdentity:
    """Adds the crosswalk to `reads`."""
    diagnostics, match, crosswalk = context.diagnostics, spec.match, None
    named = [(name, spec.at("keys")) for name in spec.keys]
    if match:
        named += [(name, match.at("compare", name)) for name in match.compare]
        named += [(name, match.at("block", n)) for n, block in enumerate(match.block or ()) for name in block]
        for name in (name for name in match.distinct_within if name not in model.mappings):
            message = f'{model.name} has no mapping "{name}".'
            diagnostics.error(message, match.at("distinct_within"), suggest(name, model.mappings))
    slots = {prop.name: prop for prop in model.slots}
    for name, location in named:
        if name not in slots:
            diagnostics.error(f'{model.name} has no property "{name}".', location, suggest(name, slots))
        elif slots[name].derived:
            diagnostics.error(
                f"{name} is derived, so no record has it to compare.", location, "Map it with sql instead."
            )
        elif slots[name].by_record:
            diagnostics.error(
                f"{name} is keyed by records, so it cannot be compared.", location, "Map the value itself."
            )
    if spec.crosswalk is not None:
        with diagnostics.collect():
            crosswalk = context.names.resolve(spec.crosswalk, spec.at("crosswalk"))
            reads.setdefault(crosswalk, spec.at("crosswalk"))
    files = [each for each in context.declared.weights if each.weights == model.name]
    for second in files[1:]:
        diagnostics.error(f"{files[0].at()} has weights for {model.name} too.", second.at(), "Keep one of them.")
    if match and files:
        _validate_weights(files[0], match, diagnostics)
    return CompiledIdentity(model, spec, crosswalk, files[0] if match and files else None)


def validate_weight_files(weights: Sequence[Weights], matched: Sequence[str], context: OntologyContext) -> None:
    for each in weights:
        if each.weights not in matched and not context.names.is_broken(f"objects.{each.weights}"):
            message = f'There is no type "{each.weights}" with identity.match for these weights.'
            context.diagnostics.error(message, each.at("weights"), suggest(each.weights, matched) or "Remove the file.")


def _validate_weights(weights: Weights, match: Match, diagnostics: Diagnostics) -> None:
    fields, hint = scored_fields(compared_fields(match)), f"Run forge match train {weights.weights}."
    needed = {field.name: {grade.name for grade in field.levels} for field in fields}
    if unfit := [
        name for name in {**needed, **weights.levels} if needed.get(name) != set(weights.levels.get(name, ()))
    ]:
        message = f"These weights do not fit how {weights.weights} compares {format_list(unfit)}."
        return diagnostics.error(message, weights.at("levels", unfit[0]), hint)
    parts = {name for field in fields for name in (field.name, *(f"{field.name}.{part}" for part in field.parts))}
    for number, block in enumerate(() if match.block else weights.blocks):
        if block != (WHOLE_RECORD,) and not parts.issuperset(block):
            diagnostics.error(
                f"{format_list(set(block) - parts)} cannot be blocked on.", weights.at("blocks", number), hint
            )
    if not match.block and not weights.blocks:
        diagnostics.error("These weights have no blocks, and neither has the type.", weights.at(), hint)
    return None
