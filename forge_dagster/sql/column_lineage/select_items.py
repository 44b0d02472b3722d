"""Finds the lineage of the entries of a select list, GROUP BY, ORDER BY, DISTINCT and LIMIT."""

from collections.abc import Iterator
from dataclasses import replace

from forge_dagster.sql import binding
from forge_dagster.sql.column_lineage.relations import (
    Relation,
    UnknownColumns,
    Use,
    as_uncertain,
    ask_unknown,
    used_for,
    uses_of,
)
from forge_dagster.sql.column_lineage.scope import NamedUses, Scope
from forge_dagster.sql.functions import is_aggregate
from forge_dagster.sql.tree import Tree, arguments, is_query, walk


def may_expand_struct(item: Tree, scope: Scope) -> bool:
    """Return whether a select item is `value.*` or `unnest(value)`, which give a column for each field of a struct."""
    qualifier = item.get("relation_name", "")
    return binding.is_unnest(item) or (bool(qualifier) and not scope.items_named(qualifier))


def item_columns(item: Tree, scope: Scope) -> tuple[list[NamedUses], UnknownColumns | None]:
    """Return the known columns that a select item gives, and its unknown ones."""
    if item["class"] == "STAR":
        columns, unknown = scope.expand_star(item)
    elif star := _star_with_pattern(item):
        return scope.expand_star(star, pattern=item)
    elif star := _columns_star(item):
        columns, unknown = _for_each_column(item, star, scope)
    else:
        return [NamedUses(binding.output_name(item), scope.uses(item))], None
    if not item["alias"]:
        return columns, unknown
    # The alias of a star is a pattern for new names, so any name may now be any of its columns'.
    nameless = [NamedUses(None, column.uses) for column in columns]
    if unknown is None:
        return nameless, None
    return nameless, lambda _: as_uncertain(ask_unknown(unknown))


def _star_with_pattern(item: Tree) -> Tree | None:
    """Return the star of an item such as `* LIKE 'a%'`."""
    if item["class"] != "FUNCTION" or is_aggregate(item):
        return None
    star = next((argument for argument in arguments(item) if argument["class"] == "STAR"), None)
    return star if star and not star["columns"] else None


def _columns_star(item: Tree) -> Tree | None:
    """Return the `COLUMNS(...)` that repeats an item for each of its columns, as in `max(COLUMNS('^a'))`."""

    def enter(node: Tree) -> bool:
        return node.get("type") not in ("STAR", "OPERATOR_UNPACK") and not is_query(node)

    return next((node for node in walk(item, enter) if node.get("class") == "STAR" and node["columns"]), None)


def _for_each_column(item: Tree, star: Tree, scope: Scope) -> tuple[list[NamedUses], UnknownColumns | None]:
    def item_uses(column: list[Use]) -> list[Use]:
        return replace(scope, current_column=column).uses(item)

    columns, unknown = scope.expand_star(star)
    known = [NamedUses(name, item_uses(uses)) for name, uses in columns]
    if unknown is None:
        return known, None
    return known, lambda name: item_uses(unknown(name))


def position_uses(entry: Tree, relation: Relation) -> list[Use]:
    """Return the output that an entry such as `GROUP BY 2` names. Return nothing if the entry is no number."""
    position = binding.select_position(entry)
    if position is None:
        return []
    if relation.unknown_columns:
        return as_uncertain(relation.all_columns())
    return uses_of(relation.outputs[position - 1 : position])


def modifier_uses(query: Tree, relation: Relation, scope: Scope) -> Iterator[Use]:
    """Yield the columns that a query's DISTINCT, ORDER BY and LIMIT use."""

    def entry_uses(entry: Tree) -> list[Use]:
        is_order_by_all = entry["class"] == "STAR" and not entry["expr"]
        if is_order_by_all:
            return relation.all_columns()
        return position_uses(entry, relation) or scope.uses_with_aliases(entry)

    for modifier in query["modifiers"]:
        if modifier["type"].startswith("DISTINCT"):
            targets = [use for entry in modifier["distinct_on_targets"] for use in entry_uses(entry)]
            yield from used_for("group", targets or relation.all_columns())
        elif modifier["type"].startswith("ORDER"):
            yield from used_for("order", (use for each in modifier["orders"] for use in entry_uses(each["expression"])))
        else:
            yield from used_for("filter", scope.uses(modifier))
