"""Adds the lineage that comes from a condition making two columns equal.

After `bank JOIN people ON bank.iban = people.iban`, the column `bank.iban` shows values of `people.iban`. So each
of the two comes to use the other, and a marking on either one reaches whatever the query makes of them. If the key
was prepared in a subquery, as with `upper(iban) AS key`, the same goes for the column that it was made from.
"""

from collections.abc import Collection, Iterable, Sequence

from forge_dagster.sql.binding import function_qualifier
from forge_dagster.sql.column_lineage.edges import ROWS, Way
from forge_dagster.sql.column_lineage.relations import FromItem, InputTable, OutputColumn, Select, Use, used_for
from forge_dagster.sql.functions import name_set
from forge_dagster.sql.tree import Tree, arguments, function_name

_EQUAL = ("COMPARE_EQUAL", "COMPARE_NOT_DISTINCT_FROM", "COMPARE_IN")
_UNEQUAL = ("COMPARE_NOTEQUAL", "COMPARE_DISTINCT_FROM", "COMPARE_NOT_IN")
#: `x IN some_list`, LIKE and ILIKE reach the syntax tree as calls of these functions.
_MATCHING_FUNCTIONS = name_set("array_contains array_has contains list_contains list_has ~~ ~~*")


def equal_operands(node: Tree, is_negated: bool) -> Sequence[Tree]:
    """Return the operands of a comparison that holds where its first operand equals one of the others.

    That is `a = b` or `a IN (b, c)`, or under NOT `a <> b`. For any other node it returns nothing.
    """
    if node.get("type") in (_UNEQUAL if is_negated else _EQUAL):
        return node.get("children") or [node["left"], node["right"]]
    is_match = node.get("class") == "FUNCTION" and function_name(node) in _MATCHING_FUNCTIONS
    if is_match and not is_negated and function_qualifier(node) in ([], ["main"]) and len(node["arguments"]) == 2:
        return arguments(node)
    return ()


def equate(one: Sequence[Use], other: Sequence[Use], from_items: Collection[FromItem], way: Way) -> None:
    """Make the columns of `from_items` on each side of an equality use the values on the other side."""
    for side, opposite in ((one, other), (other, one)):
        values = [use for use in opposite if use.way == "value" and use.output.name != ROWS]
        for column in _columns_behind(side, from_items):
            origins = _origins(column)
            for output in column.owner.outputs:
                if output is column or origins & _origins(output):
                    output.uses += used_for(way, (use for use in values if use.output is not output or use.route.field))


def _columns_behind(uses: Iterable[Use], from_items: Collection[FromItem]) -> list[OutputColumn]:
    """Return the columns of `from_items` whose values are used, directly or through an alias of the select list."""
    found, waiting = [], list(uses)
    while waiting:
        use = waiting.pop()
        owner = use.output.owner
        if use.way != "value":
            continue
        if owner in from_items:
            found.append(use.output)
            waiting += [each for each in use.output.uses if _only_renames(each.output.owner)]
        elif _only_renames(owner) or (
            isinstance(owner, Select) and any(item in from_items for item in owner.from_items)
        ):
            waiting += use.output.uses
    return list(dict.fromkeys(found))


def _only_renames(owner: object) -> bool:
    """Return whether this is a SELECT without tables, which can only pass on the columns of a query around it."""
    return isinstance(owner, Select) and not owner.from_items


def _origins(column: OutputColumn) -> set[OutputColumn]:
    """Return the columns of the query's inputs whose values flow into a column."""
    if column.origins is None:
        seen, waiting = {column}, [column]
        while waiting:
            sources = {use.output for use in waiting.pop().uses if use.way == "value"} - seen
            seen |= sources
            waiting += sources
        column.origins = {output for output in seen if isinstance(output.owner, InputTable) and output.name != ROWS}
    return column.origins
