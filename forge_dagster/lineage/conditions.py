"""The uses of a WHERE or ON condition, and the columns that it makes equal.

After `bank JOIN people ON bank.iban = people.iban`, the column `bank.iban` shows values of `people.iban`. So each
of the two comes to use the other, and a marking on either one reaches whatever the query makes of them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from forge_dagster.lineage.edges import ROWS, Way
from forge_dagster.lineage.relations import Leaf, Use, used_to
from forge_dagster.lineage.scope import Scope
from forge_dagster.sql.tree import Tree

_EQUALITIES = ("COMPARE_EQUAL", "COMPARE_NOT_DISTINCT_FROM")


def condition_uses(condition: Tree | None, scope: Scope, way: Way) -> list[Use]:
    """The uses of a condition that a row must meet to be kept. Its equalities are noted as uses of this `way`."""
    if condition is None:
        return []
    if condition["class"] == "CONJUNCTION":
        return [use for part in condition["children"] for use in condition_uses(part, scope, way)]
    if condition["type"] in _EQUALITIES:
        one, other = scope.uses(condition["left"]), scope.uses(condition["right"])
    elif condition["type"] == "COMPARE_IN":
        first, *listed = condition["children"]
        one, other = scope.uses(first), [use for each in listed for use in scope.uses(each)]
    elif condition["class"] == "SUBQUERY":
        uses = replace(scope, keeps_matches=True).uses({**condition, "child": None})
        if condition["subquery_type"] != "ANY" or condition["comparison_type"] not in _EQUALITIES:
            return uses + scope.uses(condition.get("child"))
        one, other = scope.uses(condition["child"]), uses
    else:
        return scope.uses(condition)
    equate(one, other, scope, way)
    return one + other


def equate(one: Sequence[Use], other: Sequence[Use], scope: Scope, way: Way) -> None:
    """Note that the columns on either side of an equality show the values of those on the other."""
    leaves = set(_matched_leaves(scope))
    for own, partners in ((one, other), (other, one)):
        values = [use for use in partners if use.way == "value" and use.output.name != ROWS]
        for use in own:
            if use.way == "value" and use.output.owner in leaves:
                use.output.uses += used_to(way, (each for each in values if each.output is not use.output))


def _matched_leaves(scope: Scope) -> Iterator[Leaf]:
    """The tables whose rows a condition in this scope selects: its own, and those of a query that it filters."""
    yield from scope.leaves
    if scope.outer and scope.outer.keeps_matches:
        yield from _matched_leaves(scope.outer)
