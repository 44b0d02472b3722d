"""The columns that a condition makes equal.

After `bank JOIN people ON bank.iban = people.iban`, the column `bank.iban` shows values of `people.iban`. So each
of the two comes to use the other, and a marking on either one reaches whatever the query makes of them. If the key
was prepared in a subquery, as with `upper(iban) AS key`, the same goes for the column that it was made from.
"""

from collections.abc import Collection, Iterable, Sequence

from forge_dagster.sql.column_lineage.edges import ROWS, Way
from forge_dagster.sql.column_lineage.relations import FromItem, InputTable, OutputColumn, Use, used_for
from forge_dagster.sql.determinism import name_set
from forge_dagster.sql.tree import Tree, arguments, function_name

_EQUAL = ("COMPARE_EQUAL", "COMPARE_NOT_DISTINCT_FROM", "COMPARE_IN")
_UNEQUAL = ("COMPARE_NOTEQUAL", "COMPARE_DISTINCT_FROM", "COMPARE_NOT_IN")
#: `x IN some_list`, LIKE and ILIKE reach the syntax tree as such functions.
_MATCHING = name_set("array_contains array_has contains list_contains list_has ~~ ~~*")


def equal_sides(node: Tree, is_negated: bool) -> Sequence[Tree]:
    """The operands of a comparison that holds where the first equals one of the others. Nothing for other nodes."""
    if node.get("type") in (_UNEQUAL if is_negated else _EQUAL):
        return node.get("children") or [node["left"], node["right"]]
    if node.get("class") == "FUNCTION" and function_name(node) in _MATCHING and not is_negated:
        return arguments(node) if len(node["arguments"]) == 2 else ()
    return ()


def equate(one: Sequence[Use], other: Sequence[Use], leaves: Collection[FromItem], way: Way) -> None:
    """Note that the columns of these tables on either side of an equality show the values on the other side."""
    for own, partners in ((one, other), (other, one)):
        values = [use for use in partners if use.way == "value" and use.output.name != ROWS]
        for column in _columns_behind(own, leaves):
            origins = _origins(column)
            for output in column.owner.outputs:
                if output is column or origins & _origins(output):
                    output.uses += used_for(way, (use for use in values if use.output is not output))


def _columns_behind(uses: Iterable[Use], leaves: Collection[FromItem]) -> list[OutputColumn]:
    """The columns of these tables whose values the uses stand for, also by way of an alias."""
    found, waiting = [], list(uses)
    while waiting:
        if (use := waiting.pop()).way != "value":
            continue
        if use.output.owner in leaves:
            found.append(use.output)
        elif any(leaf in leaves for leaf in getattr(use.output.owner, "leaves", ())):
            waiting += use.output.uses
    return list(dict.fromkeys(found))


def _origins(column: OutputColumn) -> set[OutputColumn]:
    """The columns of the query's inputs whose values flow into a column."""
    if column.origins is None:
        seen, waiting = {column}, [column]
        while waiting:
            sources = {use.output for use in waiting.pop().uses if use.way == "value"} - seen
            seen |= sources
            waiting += sources
        column.origins = {output for output in seen if isinstance(output.owner, InputTable) and output.name != ROWS}
    return column.origins
