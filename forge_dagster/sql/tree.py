"""Reads and walks the syntax trees of DuckDB's own parser, so that what FORGE analyses is what DuckDB runs.

A tree is the JSON of `json_serialize_sql`, as plain dicts and lists. An expression has a "class" and a "type", while a
query or a member of a FROM clause has only a "type". Shortened, `SELECT o.amount FROM orders o` is:

    {"type": "SELECT_NODE",
     "select_list": [{"class": "COLUMN_REF", "type": "COLUMN_REF", "alias": "", "column_names": ["o", "amount"]}],
     "from_table": {"type": "BASE_TABLE", "table_name": "orders", "alias": "o"},
     "where_clause": None, "modifiers": [], "cte_map": {"map": []}}

To see the tree of any query, run `SELECT json_serialize_sql('...', format := true)` in DuckDB.
"""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from forge_dagster.sql.engine import Engine, SqlError
from forge_dagster.sql.memo import remember_all, remembered

Tree = dict[str, Any]
#: DuckDB nests expressions up to 1,000 deep, as in a sum of that many terms. Python's default limit of 1,000 calls
#: is too low to load or walk such a tree, which takes up to eight calls for each level.
_RECURSION_LIMIT = 10_000


def allow_deep_trees() -> None:
    """Raise Python's recursion limit for deep trees. It is never lowered again, because all threads share it."""
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _RECURSION_LIMIT))


def parse(engine: Engine, query: str) -> Tree | None:
    """Return the tree of one SELECT, or None for any other text."""
    allow_deep_trees()
    parsed = remembered(("tree", query), lambda: engine.value("SELECT json_serialize_sql(?::TEXT)", query))
    if parsed["error"] or len(parsed["statements"]) != 1:
        return None
    tree: Tree = parsed["statements"][0]["node"]
    return tree


def parse_ahead(engine: Engine, queries: Iterable[str]) -> None:
    """Parse many queries in one statement, so that `parse` finds their trees. It alone reports their errors."""

    def serialize(texts: list[str]) -> list[str]:
        return list(engine.value("SELECT list_transform(?::TEXT[], lambda text: json_serialize_sql(text))", texts))

    with suppress(SqlError):
        remember_all("tree", queries, serialize)


def render(engine: Engine, tree: Tree) -> str:
    """Turn the tree of a query back into SQL."""
    statement = json.dumps({"error": False, "statements": [{"node": tree}]})
    return str(engine.value("SELECT json_deserialize_sql(?::JSON)", statement))


def children(node: Tree) -> Iterator[Tree]:
    """Yield the nodes directly below a node, including those in its lists."""
    waiting = list(node.values())
    for value in waiting:
        if isinstance(value, dict):
            yield value
        elif isinstance(value, list):
            waiting += value


def walk(node: Tree, enter: Callable[[Tree], bool] = lambda _: True) -> Iterator[Tree]:
    """Yield a node and all nodes below it, parents first. It skips the children of a node that `enter` rejects."""
    waiting = [node]
    while waiting:
        current = waiting.pop()
        yield current
        if enter(current):
            waiting += reversed(list(children(current)))


def walk_outside_subqueries(expressions: Iterable[Tree | None]) -> Iterator[Tree]:
    """Yield the nodes of some expressions, without going into the queries that are nested in them."""
    for expression in filter(None, expressions):
        yield from walk(expression, lambda node: not is_query(node))


def rewrite(value: Any, rule: Callable[[Tree], Tree | None]) -> Any:
    """Copy a tree, or a list of trees, with each node replaced by what `rule` returns for it.

    Where `rule` returns None, the node is kept and its children are rewritten. A replacement is not visited again.
    """
    if isinstance(value, list):
        return [rewrite(item, rule) for item in value]
    if not isinstance(value, dict):
        return value
    return rule(value) or {key: rewrite(item, rule) for key, item in value.items()}


def without_locations(value: Any) -> Any:
    """Copy a tree without its offsets into the text, so that comments and layout make no difference to it."""
    if isinstance(value, dict):
        return {key: without_locations(item) for key, item in value.items() if not key.startswith("query_location")}
    if isinstance(value, list):
        return [without_locations(item) for item in value]
    return value


def is_query(node: Tree) -> bool:
    """Return whether a node is a whole query, such as a SELECT or a UNION, and not an expression or a table."""
    return str(node.get("type")).endswith("_NODE")


def is_window(node: Tree) -> bool:
    return node.get("class") == "WINDOW"


def ctes(query: Tree) -> list[tuple[str, Tree]]:
    """Return the name, in lower case, and the definition of each CTE in a query's own WITH clause."""
    return [(entry["key"].lower(), entry["value"]) for entry in query.get("cte_map", {}).get("map", ())]


def is_recursive(cte: Tree) -> bool:
    return bool(cte["query_node"]["type"] == "RECURSIVE_CTE_NODE")


def table_name(reference: Tree) -> str:
    """Return the name in a table reference as the query spells it, such as `orders` or `objects.Customer`."""
    return ".".join(reference["qualified_name"]["path"])


def function_name(node: Tree) -> str:
    """Return the name of the function that a node calls, in lower case, or "" if it is no call."""
    return str(node.get("function_name", "")).lower()


def arguments(call: Tree) -> list[Tree]:
    return [argument["expression"] for argument in call["arguments"]]


def conjuncts(condition: Tree | None) -> list[Tree]:
    """Split `a AND (b AND c)` into `[a, b, c]`."""
    if not condition:
        return []
    if condition["type"] == "CONJUNCTION_AND":
        return [part for child in condition["children"] for part in conjuncts(child)]
    return [condition]


def find_modifier(query: Tree, kind: str) -> Tree | None:
    """Return a query's "DISTINCT", "ORDER" or "LIMIT" clause, if it has one."""
    return next((item for item in query.get("modifiers", ()) if item["type"].startswith(kind)), None)


def has_plain_distinct(query: Tree) -> bool:
    """Return whether a query is a SELECT DISTINCT without ON."""
    distinct = find_modifier(query, "DISTINCT")
    return distinct is not None and not distinct["distinct_on_targets"]


def is_group_by_all(query: Tree) -> bool:
    return bool(query["aggregate_handling"] == "FORCE_AGGREGATES")
