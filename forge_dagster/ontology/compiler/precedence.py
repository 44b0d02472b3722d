"""Warns where the rule that picks a property's value compares valid times with arrival times."""

from collections.abc import Sequence

from forge_dagster.core.errors import Diagnostics
from forge_dagster.core.wording import format_list
from forge_dagster.ontology.compiler.declared_types import DeclaredType
from forge_dagster.ontology.records.parsed_mapping import ParsedMapping
from forge_dagster.ontology.spec import ResolveRule


def warn_of_undated_mappings(
    entity: DeclaredType, name: str, feeding: Sequence[ParsedMapping], diagnostics: Diagnostics
) -> None:
    """Warns if the latest value decides between a dated and an undated mapping of the property.

    An undated value counts from its arrival, so it beats a dated correction that is valid from an earlier day.
    """
    if name in entity.keys:
        return
    resolve = entity.properties[name].resolve or ResolveRule(by="latest")
    sharing = [mapper for mapper in feeding if _can_share_objects(entity, mapper)]
    pairs = [
        (one.name, other.name)
        for one in sharing
        for other in sharing
        if "valid_from" in one.metadata_fields
        and "valid_from" not in other.metadata_fields
        and _can_tie(resolve, one, other)
    ]
    if not pairs:
        return
    dated, undated = (list(dict.fromkeys(names)) for names in zip(*pairs, strict=True))
    when = " where their qualities are equal" if resolve.by == "quality" else ""
    message = (
        f"{entity.name}.{name} takes the latest value of dated mappings ({format_list(dated, 9)}) and undated ones "
        f"({format_list(undated, 9)}){when}. An undated value counts from its arrival, so it beats any correction that is "
        "valid from an earlier day."
    )
    choice = f"set resolve: {{leading: [{', '.join([*resolve.leading, *dated])}]}} to prefer the dated values"
    if resolve.by == "quality":
        choice = f"give the mappings different values of quality, each a fixed number, or {choice}"
    diagnostics.warn(message, entity.at(name, "resolve"), f"Add valid_from to {format_list(undated, 9)}, or {choice}.")


def _can_share_objects(entity: DeclaredType, mapper: ParsedMapping) -> bool:
    """A record that gives no key is an object of its own, unless identity merges it with another."""
    return entity.identity is not None or all(key in mapper.fields_by_property for key in entity.keys)


def _can_tie(resolve: ResolveRule, one: ParsedMapping, other: ParsedMapping) -> bool:
    """Whether the rule can rank values of the two mappings equally, so that the latest wins."""
    if resolve.by == "leading":
        return one.name not in resolve.leading and other.name not in resolve.leading
    if resolve.by == "quality":
        first, second = _qualities(one), _qualities(other)
        return first is None or second is None or bool(first & second)
    return True


def _qualities(mapper: ParsedMapping) -> set[float | None] | None:
    """The qualities that the mapping's rows can have, or None if they can have any. Missing qualities are equal too."""
    quality = mapper.spec.quality
    if quality is None:
        return {None}
    try:
        if quality.values is not None:
            return {None, *(float(value) for value in quality.values.values() if value is not None)}
        return {float(quality.sql or "")}
    except ValueError:
        return None
