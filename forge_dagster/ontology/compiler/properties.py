"""Compiles the declaration of one property, or of one parameter of an action."""

from collections.abc import Iterable
from typing import Literal

from forge_dagster.core.errors import ErrorCode, InvalidError, Location
from forge_dagster.core.quoting import literal
from forge_dagster.core.wording import suggest
from forge_dagster.ontology.model import PropertyDef, ReferenceTarget
from forge_dagster.ontology.spec import Property, TypedValueSpec
from forge_dagster.ontology.values.units import UnitConverter
from forge_dagster.ontology.versions.spec import TargetKey
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.expression import validate_pattern


def compile_property(name: str, spec: TypedValueSpec, target_key: TargetKey | None) -> PropertyDef:
    """Return the property as far as its declaration tells. `ModelCompiler` adds what depends on the mappings."""
    value_type = target_key.stored if target_key else spec.storage_type
    return PropertyDef(
        name=name,
        kind=spec.type,
        type=f"{value_type}[]" if spec.many else value_type,
        many=spec.many,
        unit=spec.unit,
        scale=spec.scale,
        bounds=_compile_bounds(spec),
        pattern=spec.pattern,
        values=None if spec.values is None else tuple(spec.values),
        markings=spec.markings if isinstance(spec, Property) else (),
        unmark=spec.unmark if isinstance(spec, Property) else (),
        derived=isinstance(spec, Property) and spec.derived is not None,
        target=ReferenceTarget(name=spec.to, key=target_key.key) if spec.to and target_key else None,
    )


def _compile_bounds(spec: TypedValueSpec) -> dict[Literal["<", ">"], tuple[str, str]]:
    """Return `PropertyDef.bounds`. Their words go into digests, so they must not change."""
    unit = f" {spec.unit}" if spec.unit else ""
    bounds: dict[Literal["<", ">"], tuple[str, str]] = {}
    if spec.min is not None:
        bounds["<"] = literal(spec.min), f"below the minimum of {spec.min}{unit}"
    if spec.max is not None:
        bounds[">"] = literal(spec.max), f"above the maximum of {spec.max}{unit}"
    return bounds


def validate_unit_and_pattern(engine: Engine, units: UnitConverter, spec: TypedValueSpec) -> None:
    """Raise if Pint does not know the unit, or DuckDB cannot compile the pattern."""
    if spec.unit is not None:
        units.scaling(spec.unit, spec.unit, spec.at("unit"))
    if spec.pattern is not None:
        validate_pattern(engine, spec.pattern, spec.at("pattern"))


def unknown_property_error(type_name: str, name: str, location: Location, known: Iterable[str]) -> InvalidError:
    """Return the error for a property that a type does not have. It suggests one that it has."""
    return InvalidError(
        f'{type_name} has no property "{name}".',
        location,
        suggest(name, known),
        code=ErrorCode.UNKNOWN_NAME,
        fields={"type": type_name, "property": name},
    )
