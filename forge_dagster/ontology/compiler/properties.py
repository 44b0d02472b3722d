"""A declared property or parameter as a slot."""

from typing import Literal

from forge_dagster.core.quoting import literal
from forge_dagster.ontology.model import PropertyDef, ReferenceTarget
from forge_dagster.ontology.spec import Property, TypedValueSpec
from forge_dagster.ontology.values.conversion import storage_type
from forge_dagster.ontology.values.units import UnitConverter
from forge_dagster.ontology.versions.spec import TargetKey
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.expression import validate_pattern


def compile_property(name: str, spec: TypedValueSpec, target: TargetKey | None) -> PropertyDef:
    """With what the declaration alone tells. `target` is a reference's."""
    unit = f" {spec.unit}" if spec.unit else ""
    sides: dict[Literal["<", ">"], tuple[object, str]] = {
        "<": (spec.min, "below the minimum"),
        ">": (spec.max, "above the maximum"),
    }
    declared = spec if isinstance(spec, Property) else Property(type="text")
    return PropertyDef(
        name=name,
        kind=spec.type,
        type=target.stored if target else storage_type(spec),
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
        target=ReferenceTarget(name=spec.to, key=target.key) if spec.to and target else None,
    )


def validate_unit_and_pattern(engine: Engine, units: UnitConverter, spec: TypedValueSpec) -> None:
    if spec.unit is not None:
        units.scaling(spec.unit, spec.unit, spec.at("unit"))
    if spec.pattern is not None:
        validate_pattern(engine, spec.pattern, spec.at("pattern"))
