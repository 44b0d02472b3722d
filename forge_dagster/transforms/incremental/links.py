"""Finds the columns of a SELECT's slots that must be equal for two rows to meet.

**Idea.** In `FROM orders o JOIN items i ON i.order_id = o.id`, an item matters only if some order has its `order_id`.
That is a *link* from `o.id` to `i.order_id`. Equalities in ON, USING and WHERE make links, and so do `x IN (...)` and
the equalities that correlate a subquery:

    FROM orders o WHERE NOT EXISTS (FROM items i WHERE i.order_id = o.id)

Here the link leads from `o.id` to `i.order_id` and not back, since an order without items matters too.

**Invariant.** Whatever rows the slots have, the SELECT gives the same result if a link's target slot keeps only the
rows whose column has a value that the source slot has. Missing a link costs only time.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from forge_dagster.core.datatypes import INTEGERS
from forge_dagster.sql.binding import column_path
from forge_dagster.sql.tree import Tree, conjuncts, walk_outside_subqueries
from forge_dagster.transforms.incremental import joins
from forge_dagster.transforms.incremental.joins import SlotColumn
from forge_dagster.transforms.incremental.scope import SlotScope


class Link(NamedTuple):
    source: SlotColumn
    target: SlotColumn


class _Names(NamedTuple):
    """The FROM clause in which a name is looked up, and that of the query around it."""

    scope: SlotScope
    source: Tree
    outer: "_Names | None" = None

    def column_of(self, expression: Tree) -> SlotColumn | None:
        if column := self.scope.column_of(expression, self.source):
            return column
        path = column_path(expression)
        if self.outer is None or not path or self._may_define(path[0].lower()):
            return None
        return self.outer.column_of(expression)

    def _may_define(self, name: str) -> bool:
        for leaf in joins.leaves(self.source):
            if leaf["type"] != "SLOT":
                return True
            slot = self.scope.slots[leaf["slot"]]
            if name in slot.columns or name == slot.alias.lower():
                return True
        return name in self.scope.aliases


def find_links(scope: SlotScope, source: Tree, where: Tree | None = None, per_row: Sequence[Tree] = ()) -> list[Link]:
    """Return the links of `FROM source WHERE where`, and of the subqueries in the expressions `per_row`."""

    def type_of(column: SlotColumn) -> str:
        type_ = scope.slots[column[0]].relation.columns[column[1]]
        return "BIGINT" if type_ in INTEGERS else type_

    # Values of different types are compared after a cast, which a set of keys would not repeat.
    return [
        link
        for link in dict.fromkeys(_select_links(_Names(scope, source), where, per_row))
        if link.source[0] != link.target[0] and type_of(link.source) == type_of(link.target)
    ]


def _select_links(names: _Names, where: Tree | None, per_row: Sequence[Tree]) -> Iterator[Link]:
    for join in joins.walk_joins(names.source):
        yield from _join_links(names.scope, join)
        if join["right"]["type"] == "SUBQUERY":
            # It is LATERAL, or else it would be a slot. It sees what is joined before it.
            yield from _subquery_links(
                join["right"]["subquery"]["node"], names._replace(source=join["left"], outer=None)
            )
    yield from _where_links(names, where)
    for node in walk_outside_subqueries(per_row):
        if node.get("class") == "SUBQUERY":
            yield from _subquery_links(node["subquery"]["node"], names)


def _join_links(scope: SlotScope, join: Tree) -> Iterator[Link]:
    for side in ("left", "right"):
        keeps_unmatched_rows = join["join_type"] in ("FULL", side.upper()) or (side, join["join_type"]) == (
            "left",
            "ANTI",
        )
        if not keeps_unmatched_rows:
            linear_slots = joins.linear_slots(join[side])
            for column, partner in joins.equal_columns(join, side, scope.column_of):
                if column[0] in linear_slots:
                    yield Link(partner, column)


def _where_links(names: _Names, where: Tree | None) -> Iterator[Link]:
    linear_slots = joins.linear_slots(names.source)
    for one, other in joins.equal_pairs(where):
        source, target = names.column_of(one), names.column_of(other)
        if source and target and target[0] in linear_slots:
            yield Link(source, target)
    for part in conjuncts(where):
        is_in = part.get("subquery_type") == "ANY" and part["comparison_type"] == "COMPARE_EQUAL"
        index = part["subquery"]["node"].get("whole_slot") if is_in else None
        if index is not None and (column := names.column_of(part["child"])):
            listed, *more = names.scope.slots[index].relation.columns
            if not more:
                yield Link(column, (index, listed))
                if column[0] in linear_slots:
                    yield Link((index, listed), column)


def _subquery_links(query: Tree, outer: _Names) -> Iterator[Link]:
    """Yield the links of a correlated subquery. What it does after its FROM and WHERE makes no difference."""
    if query["type"] == "SET_OPERATION_NODE":
        for child in query["children"]:
            yield from _subquery_links(child, outer)
    elif query["type"] == "SELECT_NODE" and not joins.find_obstacle(query["from_table"]):
        names, where = _Names(replace(outer.scope, tree=query), query["from_table"], outer), query["where_clause"]
        yield from _select_links(names, where, conjuncts(where))


def linked_drivers(links: Sequence[Link], linear_slots: Sequence[int], index: int) -> dict[int, dict[str, str]]:
    """Return the linear slots whose rows meet only those rows of a slot that have the same key.

    Each comes with its key columns, mapped to the slot's. Links that hand one column on count too, as in
    `a.id -> b.id -> c.id`. The nearest slots come first.
    """
    drivers: dict[int, dict[str, str]] = {}
    for key in dict.fromkeys(link.target for link in links if link.target[0] == index):
        reached = [key]
        for column in reached:
            sources = (link.source for link in links if link.target == column and link.source[0] != index)
            reached += [source for source in dict.fromkeys(sources) if source not in reached]
        for slot, name in reached[1:]:
            if slot in linear_slots:
                drivers.setdefault(slot, {}).setdefault(name, key[1])
    return drivers
