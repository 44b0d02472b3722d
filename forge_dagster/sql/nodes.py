"""Builds syntax tree nodes in the form of DuckDB's parser, for `tree.render` to turn into SQL.

For example, `select([column("o", "id")], table("forge.t1", "o"))` is `SELECT o.id FROM forge.t1 AS o`.
"""

from collections.abc import Iterable, Sequence

from forge_dagster.sql.tree import Tree


def column(*path: str) -> Tree:
    return {"class": "COLUMN_REF", "type": "COLUMN_REF", "alias": "", "column_names": list(path)}


def with_alias(expression: Tree, alias: str) -> Tree:
    """`expression AS alias`. An empty alias removes the one that it has."""
    return {**expression, "alias": alias}


def star() -> Tree:
    edits: Tree = {f"{kind}_list": [] for kind in ("exclude", "qualified_exclude", "replace", "rename")}
    return {"class": "STAR", "type": "STAR", "alias": "", "relation_name": "", "columns": False, "expr": None, **edits}


def constant(kind: str, text: str) -> Tree:
    """A literal. `kind` is "INTEGER", "BOOLEAN" or "STRING"."""
    return {"class": "CONSTANT", "type": "VALUE_CONSTANT", "alias": "", "literal": {"kind": kind, "text": text}}


def not_distinct(left: Tree, right: Tree) -> Tree:
    """`left IS NOT DISTINCT FROM right`"""
    return {"class": "COMPARISON", "type": "COMPARE_NOT_DISTINCT_FROM", "left": with_alias(left, ""), "right": right}


def null_or_true(condition: Tree) -> Tree:
    """`coalesce(condition, true)`"""
    return coalesce(condition, constant("BOOLEAN", "true"))


def coalesce(*values: Tree) -> Tree:
    return {"class": "OPERATOR", "type": "OPERATOR_COALESCE", "alias": "", "children": list(values)}


def call(name: str, *arguments: Tree, where: Tree | None = None) -> Tree:
    """`name(arguments) FILTER (where)`"""
    return {
        "class": "FUNCTION",
        "type": "FUNCTION",
        "alias": "",
        "function_name": name,
        "qualified_name": {"path": [name]},
        "arguments": [{"name": "", "expression": with_alias(argument, "")} for argument in arguments],
        "filter": where,
        "order_bys": {"type": "ORDER_MODIFIER", "orders": []},
        "distinct": False,
        "export_state": False,
    }


def conjunction(conditions: Sequence[Tree]) -> Tree | None:
    """Join conditions with AND. Return None if there are none."""
    if len(conditions) < 2:
        return next(iter(conditions), None)
    return {"class": "CONJUNCTION", "type": "CONJUNCTION_AND", "children": list(conditions)}


def exists(source: Tree, where: Tree | None) -> Tree:
    """`EXISTS (SELECT 1 FROM source WHERE where)`"""
    return {
        "class": "SUBQUERY",
        "type": "SUBQUERY",
        "subquery_type": "EXISTS",
        "subquery": {"node": select([constant("INTEGER", "1")], source, where)},
        "comparison_type": "INVALID",
    }


def select(items: Iterable[Tree], source: Tree | None = None, where: Tree | None = None) -> Tree:
    """`SELECT items FROM source WHERE where`"""
    return {
        "type": "SELECT_NODE",
        "modifiers": [],
        "cte_map": {"map": []},
        "select_list": list(items),
        "from_table": source or {"type": "EMPTY"},
        "where_clause": where,
        "group_expressions": [],
        "group_sets": [],
        "aggregate_handling": "STANDARD_HANDLING",
        "having": None,
        "qualify": None,
    }


def group_by_first(query: Tree, count: int) -> Tree:
    """`query GROUP BY 1, 2, ..., count`"""
    positions = [constant("INTEGER", str(index + 1)) for index in range(count)]
    return {**query, "group_expressions": positions, "group_sets": [list(range(count))] if count else []}


def select_all(source: Tree) -> Tree:
    """`SELECT * FROM source`"""
    return select([star()], source)


def table(name: str, alias: str, column_aliases: Sequence[str] = ()) -> Tree:
    """`name AS alias(column_aliases)`, where `name` is one that the engine made, such as forge.t1."""
    path = name.split(".")
    return {
        "type": "BASE_TABLE",
        "alias": alias,
        "schema_name": ".".join(path[:-1]),
        "table_name": path[-1],
        "qualified_name": {"path": path},
        "column_name_alias": list(column_aliases),
    }


def subquery(query: Tree) -> Tree:
    """`(query)` as a member of a FROM clause."""
    return {"type": "SUBQUERY", "alias": "", "subquery": {"node": query}, "column_name_alias": []}


def semi_join(left: Tree, right: Tree, condition: Tree | None) -> Tree:
    return {
        "type": "JOIN",
        "left": left,
        "right": right,
        "condition": condition,
        "join_type": "SEMI",
        "ref_type": "REGULAR",
    }
