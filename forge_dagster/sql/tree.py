"""Syntax trees from DuckDB's own parser, so that what FORGE analyses is what DuckDB runs."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from forge_dagster.sql.engine import Engine

Tree = dict[str, Any]
#: DuckDB nests expressions up to 1,000 deep, as in a sum of that many terms. Python's default limit of 1,000 calls
#: is too low to load or walk such a tree, which takes up to eight calls for each level.
_RECURSION_LIMIT = 10_000


def allow_deep_trees() -> None:
    """The limit stays raised, since it is one for all threads."""
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _RECURSION_LIMIT))


def parse(engine: Engine, query: str) -> Tree | None:
    """The tree of one SELECT, or None for anything else."""
    allow_deep_trees()
    parsed = json.loads(engine.value("SELECT json_serialize_sql(?::TEXT)", query))
    if parsed["error"] or len(parsed["statements"]) != 1:
        return None
    tree: Tree = parsed["statements"][0]["node"]
    return tree


def render(engine: Engine, tree: Tree) -> str:
    statement = json.dumps({"error": False, "statements": [{"node": tree}]})
    return str(engine.value("SELECT json_deserialize_sql(?::JSON)", statement))


def children(node: Tree) -> Iterator[Tree]:
    waiting = list(node.values())
    for value in waiting:
        if isinstance(value, dict):
            yield value
        elif isinstance(value, list):
            waiting += value


def walk(node: Tree, enter: Callable[[Tree], bool] = lambda _: True) -> Iterator[Tree]:
    """The node and everything in it, parents first. `enter` can keep the walk out of a node."""
    waiting = [node]
    while waiting:
        current = waiting.pop()
        yield current
        if enter(current):
            waiting += reversed(list(children(current)))


def ctes(node: Tree) -> list[tuple[str, Tree]]:
    """The names, in lower case, and definitions of a query's own CTEs."""
    return [(entry["key"].lower(), entry["value"]) for entry in node.get("cte_map", {}).get("map", ())]


def table_name(reference: Tree) -> str:
    return ".".join(reference["qualified_name"]["path"])


def table_references(node: Tree, visible: Mapping[str, Tree] | None = None) -> Iterator[tuple[Tree, Tree | None]]:
    """Each table that a query names, with the CTE that the name means there, if any."""
    waiting = [(node, dict(visible or {}))]
    while waiting:
        current, scope = waiting.pop()
        if current.get("type") == "BASE_TABLE":
            name = table_name(current).lower()
            yield current, scope.get(name.removeprefix("recurring."))
        for name, cte in ctes(current):
            recursive = cte["query_node"]["type"] == "RECURSIVE_CTE_NODE"
            waiting.append((cte, {**scope, name: cte} if recursive else scope))
            scope = {**scope, name: cte}
        waiting += [(child, scope) for child in children(current) if child is not current.get("cte_map")]


def without_locations(value: Any) -> Any:
    """A copy that is blind to comments and layout."""
    if isinstance(value, dict):
        return {key: without_locations(item) for key, item in value.items() if not key.startswith("query_location")}
    return [without_locations(item) for item in value] if isinstance(value, list) else value


def function_name(node: Tree) -> str:
    return str(node.get("function_name", "")).lower()


def arguments(call: Tree) -> list[Tree]:
    return [argument["expression"] for argument in call["arguments"]]


def find_modifier(query: Tree, kind: str) -> Tree | None:
    """A query's DISTINCT, ORDER or LIMIT."""
    return next((item for item in query.get("modifiers", ()) if item["type"].startswith(kind)), None)
