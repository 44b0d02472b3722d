"""Finds the changes of a type that would break its data or its consumers, and drafts a migration for them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from forge_dagster.config.yaml import as_yaml
from forge_dagster.core.errors import ForgeError, Location
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.wording import format_list
from forge_dagster.ontology.spec import Property
from forge_dagster.ontology.values.units import UnitConverter
from forge_dagster.ontology.versions.spec import TypeDefinition

#: What a drafted formula calls each value of a set.
_EACH = "x"


@dataclass(frozen=True)
class BreakingChange:
    """One change that needs a migration."""

    property: str
    #: Such as "weight is in g, and was in kg".
    description: str
    #: Set if the migration's `forward` has to give the property. It is a first guess at the SQL.
    forward: str | None = None
    #: The same for `backward`, without which the old version can no longer be read.
    backward: str | None = None


def find_breaking_changes(old: TypeDefinition, new: TypeDefinition, units: UnitConverter) -> list[BreakingChange]:
    """Return the breaking changes between two successive versions. Adding an optional property is none."""
    before, after = old.all_properties, new.all_properties
    renames = _guess_renames(old, new)
    old_names = {new_name: old_name for old_name, new_name in renames.items()}
    changes = []
    if old.keys != new.keys:
        description = f"the key is {format_list(new.keys)}, and was {format_list(old.keys)}"
        changes.append(BreakingChange(new.keys[0], description))
    for name in before:
        if name not in after:
            guess = _value_sql(renames[name], new, before[name]) if name in renames else "NULL"
            changes.append(BreakingChange(name, f"{name} is removed", backward=guess))
    for name, spec in after.items():
        if name in before:
            changes += _changes_of_property(name, old, new, units)
        elif spec.required or name in new.keys:
            guess = _value_sql(old_names[name], old, spec) if name in old_names else "NULL"
            changes.append(BreakingChange(name, f"{name} is new and required", None if spec.derived else guess))
    return changes


def draft_migration(
    name: str, number: int, old: TypeDefinition, new: TypeDefinition, changes: list[BreakingChange]
) -> str:
    """Return the YAML of a migration to version `number`, for the user to start from."""
    forward = {
        new_name: _value_sql(old_name, old, new.all_properties[new_name])
        for old_name, new_name in _guess_renames(old, new).items()
    }
    forward |= {change.property: change.forward for change in changes if change.forward}
    backward = {change.property: change.backward for change in changes if change.backward}
    return as_yaml({"migration": name, "to": number, "forward": forward, "backward": backward})


def _guess_renames(old: TypeDefinition, new: TypeDefinition) -> dict[str, str]:
    """Map an old name to a new one if exactly one stored property goes and one comes, which is probably a rename."""
    removed, added = _stored_only_in(old, new), _stored_only_in(new, old)
    return {removed[0]: added[0]} if len(removed) == len(added) == 1 else {}


def _stored_only_in(one: TypeDefinition, other: TypeDefinition) -> list[str]:
    return [name for name, spec in one.all_properties.items() if name not in other.all_properties and not spec.derived]


def _changes_of_property(
    name: str, old: TypeDefinition, new: TypeDefinition, units: UnitConverter
) -> Iterator[BreakingChange]:
    """Yield the breaking changes of a property that both versions have."""
    before, after = old.all_properties[name], new.all_properties[name]
    old_value, new_value = _single_value_sql(name, before, after), _single_value_sql(name, after, before)

    def needs_conversion(description: str, forward: str, backward: str) -> BreakingChange:
        forward, backward = _reshaped_sql(forward, name, before, after), _reshaped_sql(backward, name, after, before)
        if after.derived is not None:
            # No record stores it any more, so there is nothing to convert.
            return BreakingChange(name, f"{name} {description}", backward=backward)
        return BreakingChange(name, f"{name} {description}", forward if before.derived is None else "NULL", backward)

    if before.many != after.many:
        yield needs_conversion(
            f"holds {_describe_count(after)}, and held {_describe_count(before)}", old_value, new_value
        )
    if (before.type, before.scale, before.to) != (after.type, after.scale, after.to):
        yield needs_conversion(f"is {_describe_type(after)}, and was {_describe_type(before)}", old_value, new_value)
    elif old.targets.get(name) != new.targets.get(name):
        yield needs_conversion(f"points to {after.to}, which has a new kind of key", old_value, new_value)
    elif before.unit != after.unit:
        yield needs_conversion(
            f"is in {after.unit or 'no unit'}, and was in {before.unit or 'none'}",
            _unit_conversion_sql(old_value, before.unit, after.unit, units),
            _unit_conversion_sql(new_value, after.unit, before.unit, units),
        )

    lost, redefined = _changed_enum_values(before, after)
    # The draft maps each of these values to itself, for the user to fill in.
    cases = " ".join(f"WHEN {literal(value)} THEN {literal(value)}" for value in (*lost, *redefined))
    recoded, restored = (f"CASE {each} {cases} ELSE {each} END" for each in (old_value, new_value))
    for value in lost:
        yield needs_conversion(f"has lost the value {value}", recoded, new_value)
    for value in redefined:
        yield needs_conversion(f"has a new meaning for {value}", recoded, restored)

    if after.required and not before.required and name not in new.keys:
        yield BreakingChange(name, f"{name} has become required")
    if after.derived is not None and before.derived is None:
        yield BreakingChange(name, f"{name} has become derived, which drops its edits")


def _changed_enum_values(before: Property, after: Property) -> tuple[list[str], list[str]]:
    """Return the values that an enum has lost, and those that had a meaning and now have another."""
    if not before.values or not after.values:
        return [], []
    lost = [value for value in before.values if value not in after.values]
    redefined = [
        value
        for value, meaning in before.values.items()
        if meaning and after.values.get(value) not in (None, "", meaning)
    ]
    return lost, redefined


def _column(name: str) -> str:
    """Return a property's name as a person would write it in SQL, with quotes only if it needs them."""
    return name if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) else ident(name)


def _value_sql(name: str, source: TypeDefinition, target: Property) -> str:
    """Return SQL that hands a property's value on to one of another version."""
    spec = source.all_properties[name]
    return _reshaped_sql(_single_value_sql(name, spec, target), name, spec, target)


def _single_value_sql(name: str, source: Property, target: Property) -> str:
    """Return SQL for one value of a property, as a formula for another one reads it."""
    if not source.many:
        return _column(name)
    return _EACH if target.many else f"{_column(name)}[1]"


def _reshaped_sql(value: str, name: str, source: Property, target: Property) -> str:
    """Return the formula for a whole property, given SQL for one value that is based on `_single_value_sql`."""
    if not target.many:
        return value
    if not source.many:
        return f"[{value}]"
    return _column(name) if value == _EACH else f"[{value} FOR {_EACH} IN {_column(name)}]"


def _describe_count(spec: Property) -> str:
    return "several values" if spec.many else "one value"


def _describe_type(spec: Property) -> str:
    if spec.to:
        return f"a reference to {spec.to}"
    if spec.scale is not None:
        return f"{spec.type} with scale {spec.scale}"
    return spec.type


def _unit_conversion_sql(column: str, from_unit: str | None, to_unit: str | None, units: UnitConverter) -> str:
    """Return readable SQL such as `weight * 1000`, or the column alone if the units do not convert."""
    if not from_unit or not to_unit:
        return column
    try:
        scaling = units.scaling(from_unit, to_unit, Location(""))
    except ForgeError:
        return column
    sql = column
    if scaling.factor != 1:
        sql = f"{sql} * {scaling.factor}"
    if scaling.offset:
        sql = f"({sql} + {scaling.offset})"
    if scaling.divisor != 1:
        sql = f"{sql} / {scaling.divisor}"
    return sql
