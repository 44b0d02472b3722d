"""Builds syntax trees in the form of DuckDB's parser."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from forge_dagster.sql.tree import Tree, walk


def column(*names: str) -> Tree:
    return {"class": "COLUMN_REF", "type": "COLUMN_REF", "alias": "", "column_names": list(names)}


def named(expression: Tree, alias: str) -> Tree:
    return {**expression, "alias": alias}


def star() -> Tree:
    edits: Tree = {f"{kind}_list": [] for kind in ("exclude", "qualified_exclude", "replace", "rename")}
    return {"class": "STAR", "type": "STAR", "alias": "", "relation_name": "", "columns": False, "expr": None, **edits}


def one() -> Tree:
    return {"class": "CONSTANT", "type": "VALUE_CONSTANT", "alias": "", "literal": {"kind": "INTEGER", "text": "1"}}


def not_distinct(left: Tree, right: Tree) -> Tree:
    return {"class": "COMPARISON", "type": "COMPARE_NOT_DISTINCT_FROM", "left": named(left, ""), "right": right}


def unknown_or_true(condition: Tree) -> Tree:
    return {"class": "OPERATOR", "type": "OPERATOR_COALESCE", "children": [condition, {**one(), "literal": _TRUE}]}


_TRUE = {"kind": "BOOLEAN", "text": "true"}


def conjunction(conditions: Sequence[Tree]) -> Tree | None:
    if len(conditions) < 2:
        return next(iter(conditions), None)
    return {"class": "CONJUNCTION", "type": "CONJUNCTION_AND", "children": list(conditions)}


def conjuncts(condition: Tree | None) -> list[Tree]:
    if condition and condition["type"] == "CONJUNCTION_AND":
        return [part for child in condition["children"] for part in conjuncts(child)]
    return [condition] if condition else []


def exists(query: Tree) -> Tree:
    return {
        "class": "SUBQUERY",
        "type": "SUBQUERY",
        "subquery_type": "EXISTS",
        "subquery": {"node": query},
        "comparison_type": "INVALID",
    }


def select(items: Iterable[Tree], source: Tree, where: Tree | None = None) -> Tree:
    return {
        "type": "SELECT_NODE",
        "modifiers": [],
        "cte_map": {"map": []},
        "select_list": list(items),
        "from_table": source,
        "where_clause": where,
        "aggregate_handling": "STANDARD_HANDLING",
    }


def table(name: str, alias: str, column_aliases: Sequence[str] = ()) -> Tree:
    """`name` is one of the engine's, such as forge.t1."""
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


def own_nodes(expressions: Iterable[Tree | None]) -> Iterator[Tree]:
    """The nodes of expressions, without those of the queries nested in them."""
    for expression in filter(None, expressions):
        yield from walk(expression, lambda node: not str(node.get("type")).endswith("_NODE"))


def rewritten(value: Any, rule: Any) -> Any:
    """A copy in which each node is what `rule` returns for it, or where that is None, a copy of itself."""
    if isinstance(value, list):
        return [rewritten(item, rule) for item in value]
    if not isinstance(value, dict):
        return value
    return rule(value) or {key: rewritten(item, rule) for key, item in value.items()}


def column_names(expressions: Iterable[Tree | None]) -> set[str]:
    """Every part of every column name in expressions and their subqueries, in lower case."""
    found = (node for expression in filter(None, expressions) for node in walk(expression))
    return {name.lower() for node in found for name in node.get("column_names", ())}
