"""Resolves the names in one SELECT template to its slots' columns and its aliases, by the rules of `sql.binding`.

A wrong answer would make an incremental build wrong, while no answer only makes it slower or full. So every method
returns None, or leaves a column out, unless it is certain.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from forge_dagster.core.caching import cached_property
from forge_dagster.sql import binding, nodes
from forge_dagster.sql.binding import Meaning, may_expand
from forge_dagster.sql.tree import Tree, is_query, rewrite, without_locations
from forge_dagster.transforms.incremental import joins
from forge_dagster.transforms.incremental.joins import SlotColumn
from forge_dagster.transforms.incremental.template import TableSlot


@dataclass(frozen=True)
class SlotScope:
    """The slots and aliases that the names in one SELECT can refer to."""

    tree: Tree
    slots: Sequence[TableSlot]
    #: Asks DuckDB for the column names of the FROM clause, which include those of table functions.
    describe_source: Callable[[], list[str]]
    #: Whether the clause runs after the select list, so that an alias hides a table of the same name.
    is_after_select: bool = False

    @cached_property
    def _source_names(self) -> list[str]:
        return [name.lower() for name in self.describe_source()]

    def is_source_name(self, name: str) -> bool:
        """Return whether the FROM clause has a column or a table of this name."""
        return name.lower() in self._source_names or name.lower() in self._table_aliases

    @cached_property
    def _table_aliases(self) -> set[str]:
        return {
            (self.slots[leaf["slot"]].alias if leaf["type"] == "SLOT" else binding.table_alias(leaf)).lower()
            for leaf in joins.leaves(self.tree["from_table"], visible_only=True)
        }

    @cached_property
    def aliases(self) -> dict[str, Tree]:
        """The select items that have an alias, by that alias in lower case."""
        return {item["alias"].lower(): item for item in self.tree["select_list"] if item.get("alias")}

    def _alias_meant_by(self, node: Tree, aliases_first: bool = False) -> str | None:
        """Return the alias of the select list that a node refers to, if it does."""
        name = binding.bare_name(node)
        if name is None or name not in self.aliases:
            return None

        def exists(meaning: Meaning) -> bool:
            if meaning.kind == "row":
                return name in self._table_aliases
            return meaning.kind == "alias" or name in self._source_names

        found = binding.resolve([name], exists, aliases_first=aliases_first, rows_last=self.is_after_select)
        return name if found and found.meaning.kind == "alias" else None

    def inline_aliases(self, expression: Tree, inlining: frozenset[str] = frozenset()) -> Tree:
        """Rewrite an expression so that it needs only the FROM clause, and not the select list.

        In `SELECT price * 2 AS gross FROM t WHERE gross > 9`, the condition becomes `price * 2 > 9`. `inlining` holds
        the aliases whose own expression this is, and which it therefore cannot mean.
        """

        def inline(node: Tree) -> Tree | None:
            if is_query(node):
                return node
            alias = self._alias_meant_by(node)
            if alias is None or alias in inlining:
                return None
            return nodes.with_alias(self.inline_aliases(self.aliases[alias], inlining | {alias}), node["alias"])

        inlined: Tree = rewrite(expression, inline)
        return inlined

    def resolve_entry(self, entry: Tree, aliases_first: bool = False) -> Tree | None:
        """Return the expression that an entry of GROUP BY, ORDER BY or DISTINCT ON means. None if a star hides it."""
        if (position := binding.select_position(entry)) is not None:
            items = self.tree["select_list"][:position]
            return None if any(map(may_expand, items)) else self.inline_aliases(items[-1])
        if entry["class"] == "POSITIONAL_REFERENCE" or may_expand(entry):
            return None
        if not aliases_first:
            return self.inline_aliases(entry)
        if alias := self._alias_meant_by(entry, aliases_first=True):
            return self.inline_aliases(self.aliases[alias])
        return replace(self, is_after_select=True).inline_aliases(entry)

    def column_of(self, expression: Tree, source: Tree | None = None) -> SlotColumn | None:
        """Return the slot and column that an expression names, if it is certainly just that column.

        `source` is the part of the FROM clause to look in. By default that is all of it.
        """
        path = binding.column_path(expression)
        if len(path) not in (1, 2):
            return None
        source = source or self.tree["from_table"]
        visible_slots = joins.leaf_slots(source, visible_only=True)
        found = binding.resolve(path, lambda meaning: self._slot_columns(meaning, visible_slots))
        if found is None:
            return None
        # Several slots have the column if USING merges it. It is the first one's unless a join takes it from the right.
        if len(found.target) > 1 and any("right" in binding.using_sides(join) for join in joins.walk_joins(source)):
            return None
        if not found.meaning.table and _merges_unknown_columns(source):
            return None
        return found.target[0]

    def _slot_columns(self, meaning: Meaning, indexes: Sequence[int]) -> list[SlotColumn]:
        """Return the columns of these slots that fit a meaning. A field of a column is not that column."""
        if meaning.kind != "column" or meaning.fields:
            return []
        name, table = meaning.name.lower(), meaning.table.lower()
        return [
            (index, self.slots[index].columns[name])
            for index in indexes
            if name in self.slots[index].columns and table in ("", self.slots[index].alias.lower())
        ]

    def canonical_form(self, expression: Tree) -> str:
        """Return a text that two expressions share only if they are the same, such as `o.id + 1` and `ID+1`."""

        def name_by_slot(node: Tree) -> Tree | None:
            if is_query(node) or node.get("class") == "LAMBDA":
                return node
            column = self.column_of(node)
            return {"column": column} if column else None

        return json.dumps(without_locations(rewrite(nodes.with_alias(expression, ""), name_by_slot)), sort_keys=True)

    def output_expressions(self, names: Sequence[str]) -> dict[str, Tree]:
        """Return the expression behind each of the SELECT's output columns, leaving out those in doubt."""
        items = self.tree["select_list"]
        stars = [item for item in items if may_expand(item)]
        if not stars:
            return {name: self.inline_aliases(item) for name, item in zip(names, items, strict=True)}
        if not all(map(_is_simple_star, stars)):
            return {}
        expressions = {}
        for name in names:
            key = name.lower()
            candidates = [
                self.inline_aliases(item) for item in items if (binding.output_name(item) or "").lower() == key
            ]
            candidates += [candidate for star in stars for candidate in self._star_candidates(star, key)]
            if len(candidates) == 1:
                expressions[name] = candidates[0]
        return expressions

    def _star_candidates(self, star: Tree, name: str) -> list[Tree]:
        """Return an expression for each column of this name that a star may give."""
        alias = star["relation_name"]
        if binding.star_excludes(star, alias, name):
            return []
        if replacement := binding.star_replacements(star).get(name):
            return [replacement]
        if not alias:
            return [nodes.column(name)] * self._source_names.count(name)
        slots = [self.slots[index] for index in joins.leaf_slots(self.tree["from_table"])]
        slot = next((slot for slot in slots if slot.alias.lower() == alias.lower()), None)
        if slot is None:
            # The star expands a struct or a table function, whose columns are not known. Two candidates mean doubt.
            return [nodes.column(alias, name)] * 2
        return [nodes.column(alias, name)] if name in slot.columns else []


def _is_simple_star(item: Tree) -> bool:
    """Return whether a select item is `*` or `t.*`, with at most REPLACE and an EXCLUDE of unqualified names."""
    if item["class"] != "STAR":
        return False
    return not (item["columns"] or item["expr"] or item["rename_list"] or item["qualified_exclude_list"])


def _merges_unknown_columns(source: Tree) -> bool:
    """Return whether USING or NATURAL may merge a slot's column with one of a table function or VALUES."""
    has_other_members = any(leaf["type"] != "SLOT" for leaf in joins.leaves(source))
    return has_other_members and any(
        join["using_columns"] or join["ref_type"] == "NATURAL" for join in joins.walk_joins(source)
    )
