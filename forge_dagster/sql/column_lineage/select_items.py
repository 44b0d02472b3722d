"""The entries of a select list, of GROUP BY and of ORDER BY."""

from collections.abc import Callable, Iterator

from forge_dagster.sql.column_lineage.edges import UNKNOWN_COLUMNS
from forge_dagster.sql.column_lineage.relations import Relation, Use, as_uncertain, used_for, uses_of
from forge_dagster.sql.column_lineage.scope import Scope, Visible, is_aggregate
from forge_dagster.sql.tree import Tree, arguments, function_name, walk

Rest = Callable[[str], list[Use]]


def spreads(item: Tree, scope: Scope) -> bool:
    """Whether a select item gives a column for each field, if its value is a struct."""
    qualifier = item.get("relation_name", "").lower()
    is_struct = bool(qualifier) and all(leaf.alias.lower() != qualifier for leaf in scope.leaves)
    return is_struct or function_name(item) in ("unnest", "unlist")


def columns_of(item: Tree, scope: Scope) -> tuple[list[Visible], Rest | None]:
    """The outputs of a select item."""
    if item["class"] == "STAR":
        columns, rest = scope.expand(item)
        return [(None if item["alias"] else name, uses) for name, uses in columns], _blurred(rest, bool(item["alias"]))
    stars = [each for each in arguments(item) if each["class"] == "STAR"] if item["class"] == "FUNCTION" else []
    if stars and not stars[0]["columns"] and not is_aggregate(item):
        return scope.expand(stars[0], pattern=item)

    def enters(node: Tree) -> bool:
        return node.get("type") not in ("STAR", "OPERATOR_UNPACK") and not str(node.get("type")).endswith("_NODE")

    if star := next((node for node in walk(item, enters) if node.get("class") == "STAR" and node["columns"]), None):
        columns, more = scope.expand(star)
        named: list[Visible] = [
            (None if item["alias"] else name, scope.uses(item, star=uses)) for name, uses in columns
        ]
        return named, _blurred(more and (lambda name: scope.uses(item, star=more(name))), bool(item["alias"]))
    return [(item["alias"] or item.get("column_names", [None])[-1], scope.uses(item))], None


def _blurred(rest: Rest | None, renamed: bool) -> Rest | None:
    return (lambda _: as_uncertain(rest(UNKNOWN_COLUMNS))) if rest and renamed else rest


def at_position(expression: Tree, relation: Relation) -> list[Use]:
    """What an entry of GROUP BY or ORDER BY means, if it is a number."""
    if expression["class"] != "CONSTANT" or expression["literal"]["kind"] != "INTEGER":
        return []
    place = int(expression["literal"]["text"])
    return as_uncertain(relation.everything()) if relation.rest else uses_of(relation.outputs[place - 1 : place])


def modifier_uses(tree: Tree, relation: Relation, scope: Scope) -> Iterator[Use]:
    def listed(expression: Tree) -> list[Use]:
        means_all = expression["class"] == "STAR" and not expression["expr"]
        return (
            relation.everything()
            if means_all
            else at_position(expression, relation) or scope.uses_or_aliases(expression)
        )

    for modifier in tree["modifiers"]:
        if modifier["type"].startswith("DISTINCT"):
            targets = [use for each in modifier["distinct_on_targets"] for use in listed(each)]
            yield from used_for("group", targets or relation.everything())
        elif modifier["type"].startswith("ORDER"):
            yield from used_for("order", (use for each in modifier["orders"] for use in listed(each["expression"])))
        else:
            yield from used_for("filter", scope.uses(modifier))
