"""A query as a template: each table or uncorrelated subquery in it is a slot, which can be filled with other rows.

    the user's SQL:  SELECT o.id, c.name FROM orders o JOIN customers c USING (customer)
    its template:    SELECT o.id, c.name FROM <slot 0> JOIN <slot 1> USING (customer)
    filled with {0: <query for the added orders>, 1: "old"}:
                     SELECT o.id, c.name FROM forge.t7 AS o JOIN forge.t4 AS c USING (customer)

In the tree, a slot is a node of the type "SLOT", which DuckDB never sees.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from forge_dagster.core.caching import cached_property
from forge_dagster.core.errors import NotIncrementalError
from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.pipeline.slices import Version
from forge_dagster.sql import nodes
from forge_dagster.sql.binding import apply_column_aliases
from forge_dagster.sql.tree import Tree, find_modifier, render, rewrite, walk
from forge_dagster.transforms.incremental.relation import Relation, RelationContext, Rows, table_named_by

#: What to put into each slot, by its index: "old" or "new" for all rows of its relation, "empty" for none, or a query
#: for some rows.
SlotRows = Mapping[int, str]


def as_version(rows: str) -> Version | None:
    """Return the version that a value of `SlotRows` names, or None if it is a query."""
    if rows == "old":
        return "old"
    return "new" if rows == "new" else None


@dataclass(frozen=True)
class TableSlot:
    """The place in a query where it reads a relation, and the names that it gives the relation there."""

    relation: Relation
    alias: str
    column_aliases: Sequence[str] = ()

    @cached_property
    def columns(self) -> dict[str, str]:
        """Maps each column name that the query sees, in lower case, to the relation's own name for that column."""
        own_names = list(self.relation.columns)
        seen_names = apply_column_aliases(self.column_aliases, own_names)
        return {seen.lower(): own for seen, own in zip(seen_names, own_names, strict=False)}

    def filled_with(self, table: str) -> Tree:
        return nodes.table(table, self.alias, self.column_aliases)


def slot_node(index: int) -> Tree:
    return {"type": "SLOT", "slot": index}


def slots_in(tree: Tree) -> list[int]:
    """Return the indexes of the slots anywhere in a tree."""
    return [node["slot"] for node in walk(tree) if node.get("type") == "SLOT"]


def select_from_slot(index: int) -> Tree:
    """Return `SELECT * FROM <slot>`, which takes the place of an uncorrelated subquery in an expression."""
    return {**nodes.select_all(slot_node(index)), "whole_slot": index}


def is_whole_slot(subquery: Tree, index: int) -> bool:
    """Return whether a subquery in an expression is nothing but this slot, as `select_from_slot` made it."""
    return bool(subquery["subquery"]["node"].get("whole_slot") == index)


class TemplateRelation(Relation):
    """A relation whose rows come from a template.

    By itself it can give rows but no change, and `obstacle` names the construct to blame, such as a recursive
    CTE. That does no harm as long as its inputs do not change. The subclass `SelectRelation` can also give its change.
    """

    def __init__(self, context: RelationContext, tree: Tree, slots: Sequence[TableSlot], obstacle: str = "") -> None:
        super().__init__(context, [slot.relation for slot in slots])
        self.tree = tree
        self.slots = slots
        self._obstacle = obstacle
        self._views_by_query: dict[str, str] = {}

    def all_slots(self, version: Rows) -> dict[int, str]:
        """Return the `SlotRows` in which every slot has all rows of one version."""
        return dict.fromkeys(range(len(self.slots)), version)

    def fill(self, tree: Tree, slot_rows: SlotRows) -> Tree:
        """Fill the slots that `slot_rows` names, in the template or in a tree made from parts of it."""

        def fill_slot(node: Tree) -> Tree | None:
            if node.get("type") != "SLOT" or node["slot"] not in slot_rows:
                return None
            slot = self.slots[node["slot"]]
            return slot.filled_with(self._view_of(slot.relation, slot_rows[node["slot"]]))

        filled: Tree = rewrite(tree, fill_slot)
        return filled

    def _view_of(self, relation: Relation, rows: str) -> str:
        if rows == "empty":
            return relation.view("empty")
        if version := as_version(rows):
            relation.check_ties(version)
            return relation.view(version)
        if rows not in self._views_by_query:
            self._views_by_query[rows] = table_named_by(rows) or self.engine.create_view(rows)
        return self._views_by_query[rows]

    def sql(self, tree: Tree, slot_rows: SlotRows) -> str:
        """Fill all slots of a query, and return it as SQL."""
        return render(self.engine, self.fill(tree, slot_rows))

    def over(self, tables: Sequence[str]) -> str:
        return self.tree_over(self.tree, tables)

    def tree_over(self, tree: Tree, tables: Sequence[str]) -> str:
        """Fill each slot of a query with a table. An extra table at the end fills the slot that reads a stage."""
        slots = [*self.slots, TableSlot(self, f"{INTERNAL_PREFIX}further")]

        def fill_slot(node: Tree) -> Tree | None:
            return slots[node["slot"]].filled_with(tables[node["slot"]]) if node.get("type") == "SLOT" else None

        return render(self.engine, rewrite(tree, fill_slot))

    def own_obstacles(self) -> Iterator[str]:
        if self._obstacle:
            yield self._obstacle

    def _check_own_ties(self, version: Version) -> None:
        # They cannot be checked on the data, so whatever could have one is refused.
        if self._obstacle and _orders_rows(self.tree):
            raise NotIncrementalError(self._obstacle)

    def _change_sql(self) -> str:
        raise NotIncrementalError(self._obstacle)


def _orders_rows(tree: Tree) -> bool:
    return any(find_modifier(node, "LIMIT") or node.get("ref_type") in ("ASOF", "POSITIONAL") for node in walk(tree))
