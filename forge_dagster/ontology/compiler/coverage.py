"""Checks the mappings of a type as a whole: that they give what it requires, and suit its `resolve` rules."""

from collections.abc import Sequence

from forge_dagster.core.errors import Diagnostics, ErrorCode
from forge_dagster.core.wording import format_list, suggest
from forge_dagster.ontology.compiler.context import OntologyContext
from forge_dagster.ontology.compiler.declared_types import DeclaredType
from forge_dagster.ontology.consumer_spec import Action
from forge_dagster.ontology.records.parsed_mapping import ParsedMapping
from forge_dagster.ontology.spec import ResolveRule


def validate_mapping_coverage(
    declared: DeclaredType, mappings: Sequence[ParsedMapping], context: OntologyContext
) -> None:
    """Report required properties that no mapping gives, and `resolve` rules that cannot work as they are meant to."""
    diagnostics = context.diagnostics
    if not mappings:
        actions = (each for each in context.declared.consumers if isinstance(each, Action) and each.creates)
        if any(action.subject.partition("@")[0] == declared.name for action in actions):
            return
        hint = f"Add a document with mapping, {declared.keyword}: {declared.name}, reads, key and properties."
        diagnostics.warn(f"{declared.name} has no mapping, so it is empty.", declared.location, hint)
        return
    for name, spec in declared.properties.items():
        feeding = [mapping for mapping in mappings if name in mapping.fields_by_property]
        if spec.required and spec.derived is None and not feeding and name not in declared.keys:
            hint = "Map it."
            if context.declared.migrations_of(declared.name):
                hint = "Map it, or let a mapping name the version before the migration that gives it."
            message = f'Every {declared.name} needs "{name}", but no mapping gives it.'
            diagnostics.error(message, declared.at(name), hint)
        if spec.resolve:
            _validate_leading(declared, name, spec.resolve, mappings, diagnostics)
            if spec.resolve.by == "quality" and not any("quality" in mapping.metadata_fields for mapping in feeding):
                message = f"{name} resolves by quality, but none of its mappings has one."
                diagnostics.warn(message, declared.at(name, "resolve"), "Add quality: to them.")
        if name not in declared.keys and not spec.many:
            _warn_of_undated_mappings(declared, name, feeding, diagnostics)


def _validate_leading(
    declared: DeclaredType, name: str, rule: ResolveRule, mappings: Sequence[ParsedMapping], diagnostics: Diagnostics
) -> None:
    known = [mapping.name for mapping in mappings]
    for leading in rule.leading:
        if leading not in known:
            diagnostics.error(
                f'{declared.name} has no mapping "{leading}".',
                declared.at(name, "resolve"),
                suggest(leading, known),
                code=ErrorCode.UNKNOWN_NAME,
                fields={"type": declared.name, "mapping": leading},
            )


def _warn_of_undated_mappings(
    declared: DeclaredType, name: str, feeding: Sequence[ParsedMapping], diagnostics: Diagnostics
) -> None:
    """Warn if the latest value decides between a dated and an undated mapping of the property.

    An undated value counts from its arrival, so it beats a dated correction that is valid from an earlier day.
    """
    rule = declared.properties[name].resolve or ResolveRule(by="latest")
    sharing = [mapping for mapping in feeding if _can_share_objects(declared, mapping)]
    pairs = [
        (one.name, other.name)
        for one in sharing
        for other in sharing
        if _is_dated(one) and not _is_dated(other) and _can_tie(rule, one, other)
    ]
    if not pairs:
        return
    dated = list(dict.fromkeys(dated_name for dated_name, _ in pairs))
    undated = list(dict.fromkeys(undated_name for _, undated_name in pairs))
    when = ""
    remedy = f"set resolve: {{leading: [{', '.join([*rule.leading, *dated])}]}} to prefer the dated values"
    if rule.by == "quality":
        when = " where their qualities are equal"
        remedy = f"give the mappings different values of quality, each a fixed number, or {remedy}"
    diagnostics.warn(
        f"{declared.name}.{name} takes the latest value of dated mappings ({format_list(dated, 9)}) and undated ones "
        f"({format_list(undated, 9)}){when}. An undated value counts from its arrival, so it beats any correction "
        "that is valid from an earlier day.",
        declared.at(name, "resolve"),
        f"Add valid_from to {format_list(undated, 9)}, or {remedy}.",
        fields={"type": declared.name, "property": name},
    )


def _is_dated(mapping: ParsedMapping) -> bool:
    return "valid_from" in mapping.metadata_fields


def _can_share_objects(declared: DeclaredType, mapping: ParsedMapping) -> bool:
    """Return whether its records can meet others in one object. Without a key, only matching can bring that about."""
    return declared.identity is not None or all(key in mapping.fields_by_property for key in declared.keys)


def _can_tie(rule: ResolveRule, one: ParsedMapping, other: ParsedMapping) -> bool:
    """Return whether the rule can rank values of the two mappings equally, so that the latest wins."""
    if rule.by == "leading":
        return one.name not in rule.leading and other.name not in rule.leading
    if rule.by == "quality":
        first, second = _possible_qualities(one), _possible_qualities(other)
        return first is None or second is None or bool(first & second)
    return True


def _possible_qualities(mapping: ParsedMapping) -> set[float | None] | None:
    """Return the qualities that a mapping's rows can have, or None if they can have any. Two missing ones are equal."""
    quality = mapping.spec.quality
    if quality is None:
        return {None}
    try:
        if quality.values is not None:
            return {None, *(float(value) for value in quality.values.values() if value is not None)}
        return {float(quality.sql or "")}
    except ValueError:
        return None
