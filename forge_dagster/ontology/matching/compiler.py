"""Validates a type's `identity` and its file of weights against the type."""

from collections.abc import Iterator, Sequence

from forge_dagster.core.errors import Diagnostics, ErrorCode, Location
from forge_dagster.core.table_names import Namespace
from forge_dagster.core.wording import format_list, suggest
from forge_dagster.ontology.compiler.context import OntologyContext
from forge_dagster.ontology.matching import rivals
from forge_dagster.ontology.matching.blocking import WHOLE_RECORD, neighbour_rule
from forge_dagster.ontology.matching.builder import CompiledIdentity
from forge_dagster.ontology.matching.comparisons import ComparedField, scored_fields
from forge_dagster.ontology.matching.features import compared_fields
from forge_dagster.ontology.matching.spec import Identity, Match, Weights
from forge_dagster.ontology.model import TypeModel


def compile_identity(
    context: OntologyContext, spec: Identity, model: TypeModel, reads: dict[str, Location]
) -> CompiledIdentity:
    """Report what is wrong with a type's `identity`, and return it compiled. The crosswalk is added to `reads`."""
    diagnostics = context.diagnostics
    if spec.match:
        _validate_distinct_within(spec.match, model, diagnostics)
    for name, location in _named_properties(spec):
        _validate_property(name, location, model, diagnostics)

    crosswalk = None
    if spec.crosswalk is not None:
        with diagnostics.collect():
            crosswalk = context.names.resolve(spec.crosswalk, spec.at("crosswalk"))
            reads.setdefault(crosswalk, spec.at("crosswalk"))

    files = [weights for weights in context.declared.weights if weights.weights == model.name]
    for duplicate in files[1:]:
        message = f"{files[0].at()} has weights for {model.name} too."
        diagnostics.error(
            message, duplicate.at(), "Keep one of them.", code=ErrorCode.DUPLICATE_NAME, fields={"type": model.name}
        )
    if not spec.match or not files:
        return CompiledIdentity(model, spec, crosswalk, weights=None)
    _validate_weights(files[0], spec.match, diagnostics)
    return CompiledIdentity(model, spec, crosswalk, files[0])


def validate_weight_files(files: Sequence[Weights], matched_types: Sequence[str], context: OntologyContext) -> None:
    """Report each file of weights that is not for one of the types with `identity.match`."""
    for weights in files:
        type_name = weights.weights
        if type_name not in matched_types and not context.names.is_broken(Namespace.OBJECTS.table(type_name)):
            context.diagnostics.error(
                f'There is no type "{type_name}" with identity.match for these weights.',
                weights.at("weights"),
                suggest(type_name, matched_types) or "Remove the file.",
                code=ErrorCode.UNKNOWN_NAME,
                fields={"type": type_name},
            )


def _named_properties(spec: Identity) -> Iterator[tuple[str, Location]]:
    for name in spec.keys:
        yield name, spec.at("keys")
    if not spec.match:
        return
    for name in spec.match.compare:
        yield name, spec.match.at("compare", name)
    for number, rule in enumerate(spec.match.block or ()):
        for name in rule:
            yield name, spec.match.at("block", number)


def _validate_property(name: str, location: Location, model: TypeModel, diagnostics: Diagnostics) -> None:
    """Report a property unless each record has its own value for it, before any objects exist."""
    properties = {prop.name: prop for prop in model.slots}
    code = ErrorCode.INVALID_SETTING
    if name not in properties:
        message, hint = f'{model.name} has no property "{name}".', suggest(name, properties)
        code = ErrorCode.UNKNOWN_NAME
    elif properties[name].derived:
        message, hint = f"{name} is derived, so no record has it to compare.", "Map it with sql instead."
    elif properties[name].by_record:
        message, hint = f"{name} is keyed by records, so it cannot be compared.", "Map the value itself."
    else:
        return
    diagnostics.error(message, location, hint, code=code, fields={"type": model.name, "property": name})


def _validate_distinct_within(match: Match, model: TypeModel, diagnostics: Diagnostics) -> None:
    for name in match.distinct_within:
        if name not in model.mappings:
            diagnostics.error(
                f'{model.name} has no mapping "{name}".',
                match.at("distinct_within"),
                suggest(name, model.mappings),
                code=ErrorCode.UNKNOWN_NAME,
                fields={"type": model.name, "mapping": name},
            )


def _validate_weights(weights: Weights, match: Match, diagnostics: Diagnostics) -> None:
    """Report a file of weights that was trained for other comparisons than the type has now."""

    def report(message: str, location: Location) -> None:
        hint = f"Run forge match train {weights.weights}."
        diagnostics.error(message, location, hint, code=ErrorCode.INVALID_SETTING, fields={"type": weights.weights})

    fields = scored_fields(compared_fields(match, weights.edition))
    needed = {field.name: {level.name for level in field.levels} for field in fields}
    written = {name: set(levels) for name, levels in weights.levels.items()}
    if unfit := [name for name in needed | written if needed.get(name) != written.get(name)]:
        properties = dict.fromkeys(name.partition(".")[0] for name in unfit)
        message = f"These weights do not fit how {weights.weights} compares {format_list(properties)}."
        report(message, weights.at("levels", unfit[0]))
        return
    if weights.rivals and not match.distinct_within:
        report(f"These weights rank rivals, but {weights.weights} has no distinct_within.", weights.at("rivals"))
    elif weights.rivals and weights.rivals.keys() != set(rivals.LEVELS):
        report(f"rivals needs the levels {format_list(rivals.LEVELS, 5)}.", weights.at("rivals"))
    if match.block:
        # The type's own rules replace those in the file.
        return
    if not weights.blocks:
        report("These weights have no blocks, and neither has the type.", weights.at())
    terms = _blocking_terms(fields)
    for number, rule in enumerate(weights.blocks):
        unknown = [term for term in dict.fromkeys(rule) if term not in terms]
        if unknown and rule not in ((WHOLE_RECORD,), *(neighbour_rule(field) for field in fields if field.gram_text)):
            report(f"{format_list(unknown)} cannot be blocked on.", weights.at("blocks", number))


def _blocking_terms(fields: Sequence[ComparedField]) -> set[str]:
    parts = {f"{field.name}.{part}" for field in fields for part in field.parts}
    return {field.name for field in fields if not field.is_detail} | parts
