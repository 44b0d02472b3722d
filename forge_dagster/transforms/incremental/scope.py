"""What the names in one SELECT refer to."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from forge_dagster.sql import nodes
from forge_dagster.sql.tree import Tree, without_locations
from forge_dagster.transforms.incremental import joins
from forge_dagster.transforms.incremental.template import TableSlot


def has_star(item: Tree) -> bool:
    """Whether a select item may stand for several columns."""
    return any(
        node.get("class") == "STAR" or node.get("function_name") in ("unnest", "unlist")
        for node in nodes.own_nodes([item])
    )


@dataclass(frozen=True)
class Scope:
    """`describe` gives the column names of a FROM clause."""

    tree: Tree
    slots: Sequence[TableSlot]
    describe: Callable[[Tree], list[str]]

    @cached_property
    def source_names(self) -> list[str]:
        return [name.lower() for name in self.describe(self.tree["from_table"])]

    @cached_property
    def aliases(self) -> dict[str, Tree]:
        return {item["alias"].lower(): item for item in self.tree["select_list"] if item.get("alias")}

    def resolved(self, expression: Tree, hidden: frozenset[str] = frozenset()) -> Tree:
        """The expression over the FROM clause alone. As in DuckDB, a column goes before an alias of its name."""

        def rule(node: Tree) -> Tree | None:
            if str(node.get("type")).endswith("_NODE"):
                return node
            names = [name.lower() for name in node.get("column_names", ())]
            if len(names) == 1 and names[0] in self.aliases and names[0] not in (*hidden, *self.source_names):
                return nodes.named(self.resolved(self.aliases[names[0]], hidden | {names[0]}), node["alias"])
            return None

        result: Tree = nodes.rewritten(expression, rule)
        return result

    def item(self, expression: Tree, alias_first: bool = False) -> Tree | None:
        """What an entry of GROUP BY, ORDER BY or DISTINCT ON stands for, or None if a star hides it."""
        if expression["class"] == "CONSTANT" and expression["literal"]["kind"] == "INTEGER":
            items = self.tree["select_list"][: int(expression["literal"]["text"])]
            return None if any(map(has_star, items)) else self.resolved(items[-1])
        if expression["class"] == "POSITIONAL_REFERENCE" or has_star(expression):
            return None
        names = expression.get("column_names", ())
        if alias_first and len(names) == 1 and names[0].lower() in self.aliases:
            expression = self.aliases[names[0].lower()]
        return self.resolved(expression)

    def column_of(self, expression: Tree, source: Tree | None = None) -> tuple[int, str] | None:
        """The slot and its column, if the expression is just that."""
        source = source or self.tree["from_table"]
        names = [name.lower() for name in expression.get("column_names", ())]
        if len(names) not in (1, 2):
            return None
        owners = [
            index
            for index in joins.leaf_slots(source, visible_only=True)
            if names[-1] in self.slots[index].columns and names[:-1] in ([], [self.slots[index].alias.lower()])
        ]
        # Several have it under USING, where the name means the left one unless an outer join says otherwise.
        if not owners or (len(owners) > 1 and any(j["join_type"] in ("RIGHT", "FULL") for j in joins.joins(source))):
            return None
        if (
            len(names) == 1
            and any(leaf["type"] != "SLOT" for leaf in joins.leaves(source))
            and any(join["using_columns"] or join["ref_type"] == "NATURAL" for join in joins.joins(source))
        ):
            return None
        return owners[0], self.slots[owners[0]].columns[names[-1]]

    def identity(self, expression: Tree) -> str:
        """Equal for expressions that are certainly the same."""

        def rule(node: Tree) -> Tree | None:
            if str(node.get("type")).endswith("_NODE") or node.get("class") == "LAMBDA":
                return node
            return {"column": found} if (found := self.column_of(node)) else None

        return json.dumps(without_locations(nodes.rewritten(nodes.named(expression, ""), rule)), sort_keys=True)

    def origins(self, names: Sequence[str]) -> dict[str, Tree]:
        """The expression behind each output column whose origin is certain."""
        items = self.tree["select_list"]
        if not any(map(has_star, items)):
            return {name: self.resolved(item) for name, item in zip(names, items, strict=True)}
        stars = [item for item in items if has_star(item)]
        if any(
            s["class"] != "STAR" or s["columns"] or s["expr"] or s["rename_list"] or s["qualified_exclude_list"]
            for s in stars
        ):
            return {}
        origins = {}
        for name in names:
            found = [self.resolved(item) for item in items if _output_name(item) == name.lower()]
            found += [expression for star in stars for expression in self._from_star(star, name.lower())]
            if len(found) == 1:
                origins[name] = found[0]
        return origins

    def _from_star(self, star: Tree, name: str) -> list[Tree]:
        if name in map(str.lower, star["exclude_list"]):
            return []
        if replaced := [entry["value"] for entry in star["replace_list"] if entry["key"].lower() == name]:
            return replaced
        if not (alias := star["relation_name"]):
            return [nodes.column(name)] * self.source_names.count(name)
        slots = [self.slots[index] for index in joins.leaf_slots(self.tree["from_table"])]
        owner = next((slot for slot in slots if slot.alias.lower() == alias.lower()), None)
        # The fields of a struct or the columns of a table function are not known here, so they count as a rival.
        return [nodes.column(alias, name)] * (2 if owner is None else name in owner.columns)


def _output_name(item: Tree) -> str:
    return str(item.get("alias") or item.get("column_names", [""])[-1]).lower()
