"""The texts that stand for parts of a compiled type in stored digests.

The first release digested the `repr` of its classes. These functions spell out the same texts, so that the classes can
be renamed or gain fields without making any stored table stale. Nothing inside the quotes may change. A new field that
affects results is appended only when it differs from its default.
"""

from collections.abc import Mapping

from forge_dagster.ontology.model import Formula, Slot, Target


def target_form(target: Target | None) -> str:
    if target is None:
        return "None"
    return f"Target(name={target.name!r}, key={target.key!r}, merges={target.merges!r})"


def formulas_form(formulas: Mapping[str, Formula]) -> dict[str, str]:
    return {name: f"Formula(sql={formula.sql!r}, uses={formula.uses!r})" for name, formula in formulas.items()}


def property_form(slot: Slot) -> str:
    return (
        f"Slot(name={slot.name!r}, kind={slot.kind!r}, type={slot.type!r}, unit={slot.unit!r}, scale={slot.scale!r}, "
        f"bounds={slot.bounds!r}, pattern={slot.pattern!r}, values={slot.values!r}, markings={slot.markings!r}, "
        f"unmark={slot.unmark!r}, derived={slot.derived!r}, uses={slot.uses!r}, fed_by={slot.fed_by!r}, "
        f"resolve={slot.resolve!r}, leading={slot.leading!r}, target={target_form(slot.target)}, "
        f"by_record={slot.by_record!r}, one_to_one={slot.one_to_one!r})"
    )
