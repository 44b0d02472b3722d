"""Warns where the rule that picks a property's value compares valid times with arrival times."""

from collections.abc import Sequence

from forge_dagster.compiler.entities import Entity
from forge_dagster.errors import Findings, listed
from forge_dagster.ontology.mapper import Mapper
from forge_dagster.specs.ontology import Resolve


def warn_of_undated_rivals(entity: Entity, name: str, feeding: Sequence[Mapper], findings: Findings) -> None:
    """Warns if the latest value decides between a dated and an undated mapping of the property.

    An undated value counts from its arrival, so it beats a dated correction that is valid from an earlier day.
    """
    if name in entity.keys:
        return
    resolve = entity.properties[name].resolve or Resolve(by="latest")
    sharing = [mapper for mapper in feeding if _can_share_objects(entity, mapper)]
    pairs = [
        (one.name, other.name)
        for one in sharing
        for other in sharing
        if "valid_from" in one.about and "valid_from" not in other.about and _can_tie(resolve, one, other)
    ]
    if not pairs:
        return
    dated, undated = (list(dict.fromkeys(names)) for names in zip(*pairs, strict=True))
    when = " where their qualities are equal" if resolve.by == "quality" else ""
    what = (
        f"{entity.name}.{name} takes the latest value of dated mappings ({listed(dated, 9)}) and undated ones "
        f"({listed(undated, 9)}){when}. An undated value counts from its arrival, so it beats any correction that is "
        "valid from an earlier day."
    )
    choice = f"set resolve: {{leading: [{', '.join([*resolve.leading, *dated])}]}} to prefer the dated values"
    if resolve.by == "quality":
        choice = f"give the mappings different values of quality, each a fixed number, or {choice}"
    findings.warn(what, entity.at(name, "resolve"), f"Add valid_from to {listed(undated, 9)}, or {choice}.")


def _can_share_objects(entity: Entity, mapper: Mapper) -> bool:
    """A record that gives no key is an object of its own, unless identity merges it with another."""
    return entity.identity is not None or all(key in mapper.gives for key in entity.keys)


def _can_tie(resolve: Resolve, one: Mapper, other: Mapper) -> bool:
    """Whether the rule can rank values of the two mappings equally, so that the latest wins."""
    if resolve.by == "leading":
        return one.name not in resolve.leading and other.name not in resolve.leading
    if resolve.by == "quality":
        first, second = _qualities(one), _qualities(other)
        return first is None or second is None or bool(first & second)
    return True


def _qualities(mapper: Mapper) -> set[float | None] | None:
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
