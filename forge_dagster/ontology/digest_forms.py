"""The texts that stand for parts of a compiled type in stored digests.

The first release digested the `repr` of its classes. These functions spell out the same texts, so that the classes can
be renamed or gain fields without making any stored table stale. Nothing inside the quotes may change. A new field that
affects results is appended only when it differs from its default.
"""

from collections.abc import Mapping
from typing import Any

from forge_dagster.ontology.model import Formula, PropertyDef, ReferenceTarget, TypeVersion


def target_form(target: ReferenceTarget | None) -> str:
    if target is None:
        return "None"
    return f"Target(name={target.name!r}, key={target.key!r}, merges={target.merges!r})"


def formulas_form(formulas: Mapping[str, Formula]) -> dict[str, str]:
    return {name: f"Formula(sql={formula.sql!r}, uses={formula.uses!r})" for name, formula in formulas.items()}


def property_form(prop: PropertyDef) -> str:
    return (
        f"Slot(name={prop.name!r}, kind={prop.kind!r}, type={prop.type!r}, unit={prop.unit!r}, scale={prop.scale!r}, "
        f"bounds={prop.bounds!r}, pattern={prop.pattern!r}, values={prop.values!r}, markings={prop.markings!r}, "
        f"unmark={prop.unmark!r}, derived={prop.derived!r}, uses={prop.uses!r}, fed_by={prop.fed_by!r}, "
        f"resolve={prop.resolve!r}, leading={prop.leading!r}, target={target_form(prop.target)}, "
        f"by_record={prop.by_record!r}, one_to_one={prop.one_to_one!r})"
    )


def property_fields(prop: PropertyDef, *left_out: str) -> dict[str, Any]:
    """Return the fields that the first release had. `many` needs no place among them, since `type` shows it."""
    return prop.model_dump(exclude={"many", *left_out})


def version_fields(version: TypeVersion) -> dict[str, Any]:
    return version.model_dump() | {"slots": tuple(map(property_fields, version.slots))}
