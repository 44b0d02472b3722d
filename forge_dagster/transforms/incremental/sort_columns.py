"""Finds the columns of a relation that the entries of an ORDER BY mean, and adds those that it lacks."""

from collections.abc import Sequence

from forge_dagster.sql import binding
from forge_dagster.sql.functions import UNNESTING_MACROS
from forge_dagster.sql.tree import Tree, function_name, is_query, walk
from forge_dagster.transforms.incremental.limit import sort_sql
from forge_dagster.transforms.incremental.relation import Relation, key_column
from forge_dagster.transforms.incremental.select import SelectRelation
from forge_dagster.transforms.incremental.set_operations import SetOperation
from forge_dagster.transforms.incremental.ties import with_key_columns


def sort_columns(relation: Relation, orders: Sequence[Tree]) -> tuple[Relation, str] | None:
    """Return the relation with further columns to sort by, and the ORDER BY clause over it. None if in doubt."""
    if len(orders) == 1 and _is_all(orders[0]["expression"]):
        return relation, sort_sql([orders[0]] * len(relation.columns), list(relation.columns))
    columns: list[str] = []
    extra: list[Tree] = []
    for entry in (order["expression"] for order in orders):
        name = binding.bare_name(entry)
        # DuckDB tells columns of the same name apart by a suffix.
        if name and f"{name}_1" in map(str.lower, relation.columns):
            return None
        if column := _own_column(relation, entry):
            columns.append(column)
        elif isinstance(relation, SelectRelation) and _can_be_selected(entry):
            columns.append(key_column(len(extra)))
            extra.append(entry)
        else:
            return None
    if extra and isinstance(relation, SelectRelation):
        tree = {**relation.tree, "select_list": with_key_columns(relation.tree["select_list"], extra)}
        relation = SelectRelation(relation.context, tree, relation.slots)
    return relation, sort_sql(orders, columns)


def _is_all(entry: Tree) -> bool:
    """Return whether an entry is that of `ORDER BY ALL`."""
    edits = ("expr", "relation_name", "exclude_list", "qualified_exclude_list", "replace_list")
    return entry["class"] == "STAR" and entry["columns"] and not any(entry[edit] for edit in edits)


def _own_column(relation: Relation, entry: Tree) -> str | None:
    """Return the column that an entry names by its position, by its name or by repeating its expression."""
    names = list(relation.columns)
    if position := binding.select_position(entry):
        return names[position - 1]
    if column := next((name for name in names if name.lower() == binding.bare_name(entry)), None):
        return column
    is_distinct = isinstance(relation, SetOperation) and len(relation.children) == 1
    select = relation.children[0] if is_distinct else relation
    return select.column_for(entry) if isinstance(select, SelectRelation) else None


def _can_be_selected(entry: Tree) -> bool:
    """Return whether an entry means the same at the end of the select list."""
    is_position = entry["class"] == "POSITIONAL_REFERENCE"
    is_special = any(is_query(node) or function_name(node) in UNNESTING_MACROS for node in walk(entry))
    return not (is_position or is_special or binding.may_expand(entry))
