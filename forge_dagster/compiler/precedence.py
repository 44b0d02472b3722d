"""Warns where the rule that picks a property's value compares valid times with arrival times."""

from collections.abc import Hashable, Sequence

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
    rivals: dict[Hashable, list[Mapper]] = {}
    for mapper in feeding:
        if _can_share_objects(entity, mapper):
            rivals.setdefault(_rank(resolve, mapper), []).append(mapper)
    for equals in rivals.values():
        dated = [mapper.name for mapper in equals if "valid_from" in mapper.about]
        undated = [mapper.name for mapper in equals if "valid_from" not in mapper.about]
        if not (dated and undated):
            continue
        what = (
            f"{entity.name}.{name} takes the latest value of dated mappings ({listed(dated, 9)}) and undated ones "
            f"({listed(undated, 9)}). An undated value counts from its arrival, so it beats any correction that is "
            "valid from an earlier day."
        )
        choice = f"set resolve: {{leading: [{', '.join([*resolve.leading, *dated])}]}} to prefer the dated values"
        if resolve.by == "quality":
            choice = "give the mappings different values of quality"
        findings.warn(what, entity.at(name, "resolve"), f"Add valid_from to {listed(undated, 9)}, or {choice}.")


def _can_share_objects(entity: Entity, mapper: Mapper) -> bool:
    """A record that gives no key is an object of its own, unless identity merges it with another."""
    return entity.identity is not None or all(key in mapper.gives for key in entity.keys)


def _rank(resolve: Resolve, mapper: Mapper) -> Hashable:
    """The same for the mappings that the rule ranks equally, among which the latest value wins."""
    if resolve.by == "leading":
        return mapper.name if mapper.name in resolve.leading else None
    if resolve.by == "quality" and (quality := mapper.spec.quality):
        is_constant = (quality.sql or "").replace(".", "", 1).isdecimal()
        return float(quality.sql or "") if is_constant else mapper.name
    return None
