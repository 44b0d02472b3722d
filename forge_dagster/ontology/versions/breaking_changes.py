"""Which changes to a type break those who use it, and a migration to start from."""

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


@dataclass(frozen=True)
class BreakingChange:
    """`forward` and `backward` are a first guess at the SQL for the property, where a migration has to give it."""

    property: str
    description: str
    forward: str | None = None
    backward: str | None = None


def find_breaking_changes(old: TypeDefinition, new: TypeDefinition, units: UnitConverter) -> list[BreakingChange]:
    before, after = old.all_properties, new.all_properties
    found = []
    if old.keys != new.keys:
        found.append(
            BreakingChange(new.keys[0], f"the key is {format_list(new.keys)}, and was {format_list(old.keys)}")
        )
    heirs = _heirs(old, new)
    for name in (name for name in before if name not in after):
        found.append(
            BreakingChange(name, f"{name} is removed", backward=_column(heirs[name]) if name in heirs else "NULL")
        )
    for name, spec in after.items():
        if name in before:
            found += _of_property(name, old, new, units)
        elif spec.required or name in new.keys:
            guess = next((_column(gone) for gone, heir in heirs.items() if heir == name), "NULL")
            found.append(BreakingChange(name, f"{name} is new and required", forward=None if spec.derived else guess))
    return found


def _heirs(old: TypeDefinition, new: TypeDefinition) -> dict[str, str]:
    """Where one property goes and one comes, the second is probably the first in a new form."""
    gone, added = (
        [name for name, spec in one.all_properties.items() if name not in other.all_properties and not spec.derived]
        for one, other in ((old, new), (new, old))
    )
    return {gone[0]: added[0]} if len(gone) == len(added) == 1 else {}


def _of_property(name: str, old: TypeDefinition, new: TypeDefinition, units: UnitConverter) -> Iterator[BreakingChange]:
    before, after, column = old.all_properties[name], new.all_properties[name], _column(name)

    def changed(what: str, forward: str, backward: str) -> BreakingChange:
        source = forward if before.derived is None else "NULL"
        return BreakingChange(name, f"{name} {what}", source if after.derived is None else None, backward)

    if (before.type, before.scale, before.to) != (after.type, after.scale, after.to):
        what = f"is {_kind(after)}, and was {_kind(before)}"
        yield changed(what, column, column)
    elif old.targets.get(name) != new.targets.get(name):
        yield changed(f"points to {after.to}, which has a new kind of key", column, column)
    elif before.unit != after.unit:
        what = f"is in {after.unit or 'no unit'}, and was in {before.unit or 'none'}"
        yield changed(
            what, _scaled(column, before.unit, after.unit, units), _scaled(column, after.unit, before.unit, units)
        )
    old_values, new_values = before.values or {}, after.values or {}
    lost = [value for value in old_values if new_values and value not in new_values]
    changed_in_meaning = [
        value for value, was in old_values.items() if was and new_values.get(value) not in (None, "", was)
    ]
    cases = " ".join(f"WHEN {literal(value)} THEN {literal(value)}" for value in (*lost, *changed_in_meaning))
    recoded = f"CASE {column} {cases} ELSE {column} END"
    yield from (changed(f"has lost the value {value}", recoded, column) for value in lost)
    yield from (changed(f"has a new meaning for {value}", recoded, recoded) for value in changed_in_meaning)
    if after.required and not before.required and name not in new.keys:
        yield BreakingChange(name, f"{name} has become required")
    if after.derived is not None and before.derived is None:
        yield BreakingChange(name, f"{name} has become derived, which drops its edits")


def draft_migration(
    name: str, number: int, old: TypeDefinition, new: TypeDefinition, found: list[BreakingChange]
) -> str:
    forward = {heir: _column(gone) for gone, heir in _heirs(old, new).items()}
    forward |= {each.property: each.forward for each in found if each.forward}
    backward = {each.property: each.backward for each in found if each.backward}
    return as_yaml({"migration": name, "to": number, "forward": forward, "backward": backward})


def _column(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) else ident(name)


def _kind(spec: Property) -> str:
    return (
        f"a reference to {spec.to}" if spec.to else spec.type + (f" with scale {spec.scale}" * (spec.scale is not None))
    )


def _scaled(column: str, given: str | None, wanted: str | None, units: UnitConverter) -> str:
    try:
        scaling = units.scaling(given, wanted, Location("")) if given and wanted else None
    except ForgeError:
        scaling = None
    if scaling is None:
        return column
    sql = column + f" * {scaling.factor}" * (scaling.factor != 1)
    sql = f"({sql} + {scaling.offset})" if scaling.offset else sql
    return sql + f" / {scaling.divisor}" * (scaling.divisor != 1)
