"""A query in which each table or self-contained subquery is a slot that can be filled with other rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from forge_dagster.core.errors import NotIncrementalError
from forge_dagster.sql import nodes
from forge_dagster.sql.tree import Tree, render, walk
from forge_dagster.transforms.incremental.relation import Relation, RelationContext, Side

#: For some slots: a query for the rows to fill it with, or the side whose rows they all are.
Filling = Mapping[int, str]


@dataclass(frozen=True)
class TableSlot:
    relation: Relation
    alias: str
    column_aliases: Sequence[str] = ()

    @cached_property
    def columns(self) -> dict[str, str]:
        """The relation's column for each name that the query sees, in lower case."""
        own = list(self.relation.columns)
        seen = [*self.column_aliases, *own[len(self.column_aliases) :]]
        return {name.lower(): column for name, column in zip(seen, own, strict=False)}


def placeholder(index: int) -> Tree:
    return {"type": "SLOT", "slot": index}


def slots_in(tree: Tree | None) -> list[int]:
    return [node["slot"] for node in walk(tree) if node.get("type") == "SLOT"] if tree else []


class TemplateRelation(Relation):
    """A relation with a tree of its own. Unless a subclass knows better, `obstacle` says why it has no change."""

    def __init__(self, context: RelationContext, tree: Tree, slots: Sequence[TableSlot], obstacle: str = "") -> None:
        super().__init__(context, [slot.relation for slot in slots])
        self.tree = tree
        self.slots = slots
        self._obstacle = obstacle
        self._names: dict[str, str] = {}

    def at(self, side: Side) -> dict[int, str]:
        return dict.fromkeys(range(len(self.slots)), side)

    def fill(self, tree: Tree, filling: Filling, check: bool = True) -> Tree:
        """The tree with those of its slots filled that the filling names."""

        def filled(node: Tree) -> Tree | None:
            if node.get("type") != "SLOT" or node["slot"] not in filling:
                return None
            slot, rows = self.slots[node["slot"]], filling[node["slot"]]
            if rows in ("old", "new"):
                side: Side = "old" if rows == "old" else "new"
                if check:
                    slot.relation.check_ties(side)
                name = slot.relation.view(side)
            else:
                name = self._names.get(rows) or self._names.setdefault(rows, self.engine.create_view(rows))
            return nodes.table(name, slot.alias, slot.column_aliases)

        result: Tree = nodes.rewritten(tree, filled)
        return result

    def sql(self, tree: Tree, filling: Filling, check: bool = True) -> str:
        return render(self.engine, self.fill(tree, filling, check))

    def _query(self, side: Side) -> str:
        return self.sql(self.tree, self.at(side), check=False)

    def obstacles(self) -> Iterator[str]:
        if self._obstacle:
            yield self._obstacle
        yield from super().obstacles()

    def _change(self) -> str:
        raise NotIncrementalError(self._obstacle)
