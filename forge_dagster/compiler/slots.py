"""A declared property or parameter as a slot."""

from typing import Literal

from forge_dagster.engine.session import Engine
from forge_dagster.ontology.conversion import property_type
from forge_dagster.ontology.model import Slot, Target
from forge_dagster.ontology.units import Units
from forge_dagster.quoting import literal
from forge_dagster.specs.ontology import Property, Typed
from forge_dagster.specs.versions import TargetKey
from forge_dagster.sql.expression import vet_pattern


def slot_of(name: str, spec: Typed, target: TargetKey | None) -> Slot:
    """With what the declaration alone tells. `target` is a reference's."""
    unit = f" {spec.unit}" if spec.unit else ""
    sides: dict[Literal["<", ">"], tuple[object, str]] = {
        "<": (spec.min, "below the minimum"),
        ">": (spec.max, "above the maximum"),
    }
    declared = spec if isinstance(spec, Property) else Property(type="text")
    return Slot(
        name=name,
        kind=spec.type,
        type=target.stored if target else property_type(spec),
        unit=spec.unit,
        scale=spec.scale,
        bounds={
            sign: (literal(bound), f"{words} of {bound}{unit}")
            for sign, (bound, words) in sides.items()
            if bound is not None
        },
        pattern=spec.pattern,
        values=None if spec.values is None else tuple(spec.values),
        markings=declared.markings,
        unmark=declared.unmark,
        derived=declared.derived is not None,
        target=Target(name=spec.to, key=target.key) if spec.to and target else None,
    )


def vet_format(engine: Engine, units: Units, spec: Typed) -> None:
    if spec.unit is not None:
        units.scaling(spec.unit, spec.unit, spec.at("unit"))
    if spec.pattern is not None:
        vet_pattern(engine, spec.pattern, spec.at("pattern"))
