"""Puts the arguments of a call into the body of a macro.

    CREATE MACRO gross(net) AS net * 1.19;    gross(a + b)   becomes   (a + b) * 1.19

The names in an argument belong to the caller, and the body must not capture them. A lambda of the body could, so its
variables are renamed where they clash. So could a query of the body, if its tables have a column of the same name.
Their columns are not known here, so such arguments are computed outside of the query:

    CREATE MACRO rate_of(code) AS (SELECT rate FROM rates WHERE currency = code);

    rate_of(currency)   becomes   (SELECT result.*
                                   FROM (SELECT currency AS code) arguments,
                                        (SELECT rate FROM rates WHERE currency = arguments.code) result)
"""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from forge_dagster.core.errors import Location
from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.sql import nodes
from forge_dagster.sql.binding import column_path, function_qualifier, is_dot_call, name_parts, table_alias
from forge_dagster.sql.tree import Tree, children, ctes, is_query, rewrite, table_name, walk

#: The key under which a node holds its `Origin`. It is removed before the tree is rendered.
ORIGIN = "origin"
_MEMBERS_OF_FROM = ("BASE_TABLE", "SUBQUERY", "TABLE_FUNCTION", "EXPRESSION_LIST", "PIVOT")

#: Expressions by the names, in lower case, that they replace.
Arguments = Mapping[str, Tree]


class Origin(NamedTuple):
    """Where a part of a query was written."""

    location: Location
    #: The macro in whose body that is, if any.
    macro: str = ""
    #: The line of the query itself that has led to that macro.
    caller: Location | None = None


def substitute(body: Tree, arguments: Arguments, tables: Collection[str] | None = None) -> Tree:
    """Return a copy of an expression or a query, with an argument in the place of each use of its name.

    Within a query, `tables` are the names of its tables, and the arguments are already safe from capture by them.
    """

    def replace(node: Tree) -> Tree | None:
        if is_query(node) and tables is None:
            return _substitute_in_query(node, arguments)
        return _substitute_in_node(node, arguments, tables)

    result: Tree = rewrite(body, replace)
    return result


def free_columns(expression: Tree) -> Iterator[Tree]:
    """Yield the column references outside of subqueries that are no variables of a lambda."""
    waiting = [(expression, frozenset[str]())]
    while waiting:
        node, variables = waiting.pop()
        if node.get("class") == "LAMBDA" and not _is_arrow(node):
            variables |= name_parts([node["lhs"]])
        if (path := column_path(node)) and path[0].lower() not in variables:
            yield node
        if not is_query(node):
            waiting += [(child, variables) for child in children(node)]


def with_first_argument(call: Tree) -> Tree:
    """Turn `name.f(1)` into `f(name, 1)`, and `main.f(1)` into `f(1)`."""
    first = [{"name": "", "expression": nodes.column(*function_qualifier(call))}] if is_dot_call(call) else []
    plain_name = {"schema": "", "catalog": "", "qualified_name": {"path": [call["function_name"]]}}
    return {**call, **plain_name, "arguments": [*first, *call["arguments"]]}


def _substitute_in_node(node: Tree, arguments: Arguments, tables: Collection[str] | None) -> Tree | None:
    """Return what replaces a node, or None to go on with its children. `tables` is as for `substitute`."""
    if node.get("class") == "LAMBDA" and not _is_arrow(node):
        return _substitute_in_lambda(node, arguments, tables)
    if is_dot_call(node) and function_qualifier(node)[0].lower() in arguments:
        return substitute(with_first_argument(node), arguments, tables)
    name, *fields = column_path(node) or [""]
    if name.lower() not in arguments or (fields and name.lower() in (tables or ())):
        return None
    value = arguments[name.lower()]
    for field in fields:
        value = nodes.call("struct_extract", value, nodes.constant("STRING", field))
    return nodes.with_alias(value, node["alias"])


def _substitute_in_lambda(node: Tree, arguments: Arguments, tables: Collection[str] | None) -> Tree:
    variables = name_parts([node["lhs"]])
    visible = {name: value for name, value in arguments.items() if name not in variables}
    taken = name_parts(visible.values())
    renamed = {name: nodes.column(_unused_name(name, taken | name_parts([node]))) for name in variables & taken}
    return {
        **node,
        "lhs": substitute(node["lhs"], renamed),
        "expr": substitute(node["expr"], visible | renamed, tables),
    }


def _substitute_in_query(query: Tree, arguments: Arguments) -> Tree:
    tables = {table_alias(node).lower() for node in walk(query) if _is_member_of_from(node)}
    used = name_parts([query]) | {part.lower() for node in walk(query) for part in function_qualifier(node)}
    own_ctes = {name.lower() for node in walk(query) if is_query(node) for name, _ in ctes(node)}
    at_risk = {
        name: value
        for name, value in arguments.items()
        if name in used and (_may_be_captured(value, tables) or _reads_any(value, own_ctes))
    }
    if not at_risk:
        return substitute(query, arguments, tables)
    alias = _unused_name("arguments", tables | name_parts(arguments.values()))
    passed = {name: nodes.column(alias, INTERNAL_PREFIX + name) for name in at_risk}
    values = nodes.select(nodes.with_alias(value, INTERNAL_PREFIX + name) for name, value in at_risk.items())
    left = {**nodes.subquery(values), "alias": alias}
    right = {**nodes.subquery(substitute(query, {**arguments, **passed}, tables)), "alias": f"{alias}_result"}
    join = {"type": "JOIN", "left": left, "right": right, "join_type": "INNER", "ref_type": "CROSS"}
    return nodes.select([{**nodes.star(), "relation_name": right["alias"]}], join)


def _may_be_captured(argument: Tree, tables: Collection[str]) -> bool:
    """Return whether an argument has a name that one of these tables, or an alias beside them, could provide."""
    paths = (column_path(node) or function_qualifier(node) for node in walk(argument))
    return any(len(path) == 1 or path[0].lower() in tables for path in paths if path and path != ["main"])


def _reads_any(argument: Tree, tables: Collection[str]) -> bool:
    return any(node.get("type") == "BASE_TABLE" and table_name(node).lower() in tables for node in walk(argument))


def _is_member_of_from(node: Tree) -> bool:
    return "class" not in node and node.get("type") in _MEMBERS_OF_FROM


def _is_arrow(node: Tree) -> bool:
    """Return whether a node is `json -> path`, which DuckDB's parser gives as a lambda too."""
    return bool(node["syntax_type"] != "LAMBDA_KEYWORD")


def _unused_name(name: str, taken: Collection[str]) -> str:
    name = INTERNAL_PREFIX + name
    while name in taken:
        name += "_"
    return name
