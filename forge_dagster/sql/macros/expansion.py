"""Replaces the calls of macros in a query by their bodies.

The query is rewritten as a syntax tree, and DuckDB turns that back into text. A new line starts wherever the text comes
from another line of the user's files, so that an error in it can still be told by its file and line.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from typing import Any

from forge_dagster.core.errors import ErrorCode, InvalidError, Location, Problem
from forge_dagster.sql import nodes
from forge_dagster.sql.binding import column_path
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.functions import is_aggregate
from forge_dagster.sql.macros.definitions import Macro, Macros, Overload, restore_parameters, tree_with_origins
from forge_dagster.sql.macros.substitution import ORIGIN, Origin, substitute, with_first_argument
from forge_dagster.sql.statement import Statement
from forge_dagster.sql.text import splice
from forge_dagster.sql.tree import Tree, function_name, is_window, parse, render, rewrite, walk, walk_outside_subqueries

#: Macros that call each other, or use a parameter twice, can make a query grow exponentially.
MAX_NODES = 200_000

_declared: ContextVar[Macros] = ContextVar("macros")


@dataclass(frozen=True)
class ExpandedStatement(Statement):
    """A query in which the bodies of macros stand for their calls."""

    #: The query as the user wrote it.
    original: Statement
    #: The fingerprint of each macro that it calls, directly or not.
    macros: Mapping[str, str]
    #: Where each line of `text` was written.
    origins: tuple[Origin, ...]

    @property
    def written(self) -> Statement:
        return self.original

    @property
    def code(self) -> dict[str, str]:
        return self.original.code | {f"macro {name}": digest for name, digest in sorted(self.macros.items())}

    def line_location(self, line: int) -> Location:
        return self._origin(line).location

    def problem_at(self, line: int, problem: Problem) -> Problem:
        location, macro, caller = self._origin(line)
        context = f" That is in the macro {macro}, called from {caller}." if macro else ""
        return replace(problem, message=problem.message + context, location=location)

    def _origin(self, line: int) -> Origin:
        return self.origins[min(line, len(self.origins)) - 1]


@contextmanager
def declaring(macros: Macros) -> Iterator[None]:
    """Let `expand_macros` use these macros within the block."""
    token = _declared.set(macros)
    try:
        yield
    finally:
        _declared.reset(token)


def expand_macros(engine: Engine, statement: Statement, names_columns: bool = True) -> Statement:
    """Return the statement without calls of macros. One that has none is returned as it is.

    With `names_columns`, a result column without an alias keeps the name that DuckDB gives the call.
    """
    macros = _declared.get({})
    if not macros or not any(function_name(node) in macros for node in walk(statement.tree)):
        return statement
    if statement.has_dynamic_pivot:
        hint = "List them with IN (...), or call the macro in a view that this query reads."
        raise InvalidError("A query that calls a macro needs the values of its PIVOT.", statement.location, hint)
    expander = _Expander(engine, macros, statement.location)
    tree = expander.expand(tree_with_origins(engine, statement))
    if not names_columns:
        tree["select_list"] = [nodes.with_alias(item, "") for item in tree["select_list"]]
    text, origins = _render_in_lines(engine, tree, Origin(statement.location))
    parsed = Statement.parse(engine, restore_parameters(text), statement.location)
    return ExpandedStatement(parsed.text, parsed.location, parsed.tree, False, statement, expander.used, origins)


class _Expander:
    """Expands the calls in one query."""

    def __init__(self, engine: Engine, macros: Macros, location: Location) -> None:
        #: The fingerprint of each macro that it has expanded.
        self.used: dict[str, str] = {}
        self._engine = engine
        self._macros = macros
        self._location = location
        #: The macros whose bodies it is in, outermost first.
        self._open: list[str] = []
        self._node_count = 0

    def expand(self, tree: Any) -> Any:
        return rewrite(tree, self._expand_node)

    def _expand_node(self, node: Tree) -> Tree | None:
        self._node_count += 1
        if self._node_count > MAX_NODES:
            message = f"With its macros written out, this query has more than {MAX_NODES:,} parts."
            raise InvalidError(message, self._location, "Compute a part of it in a CTE.", code=ErrorCode.LIMIT_EXCEEDED)
        if node.get("type") == "TABLE_FUNCTION" and function_name(node["function"]) in self._macros:
            call = {**node["function"], ORIGIN: node.get(ORIGIN)}
            if node["with_ordinality"] != "WITHOUT_ORDINALITY":
                raise self._error(call, "WITH ORDINALITY does not work on a macro.", "Number the rows in its query.")
            kept = {key: node[key] for key in ("alias", "column_name_alias", "sample")}
            return nodes.subquery(self._expand_call(call, is_table=True)) | kept
        if function_name(node) in self._macros:
            return nodes.with_alias(self._expand_call(node, is_table=False), node["alias"])
        if node.get("type") == "SELECT_NODE":
            select = {**node, "select_list": [self._named(item) for item in node["select_list"]]}
            groups = [self._expand_entry(entry, ("CONSTANT",)) for entry in select.pop("group_expressions")]
            return {key: self.expand(value) for key, value in select.items()} | {"group_expressions": groups}
        if "null_order" in node and "expression" in node:
            return {**node, "expression": self._expand_entry(node["expression"], ("CONSTANT", "COLUMN_REF"))}
        return None

    def _named(self, item: Tree) -> Tree:
        """Give a select item that calls a macro the name that DuckDB would, such as `gross(amount)`."""
        has_star = any(node.get("class") == "STAR" for node in walk_outside_subqueries([item]))
        if item["alias"] or has_star or not any(function_name(node) in self._macros for node in walk(item)):
            return item
        text = render(self._engine, _without_origins(nodes.select([item])))
        return nodes.with_alias(item, text.removeprefix("SELECT "))

    def _expand_entry(self, entry: Tree, ambiguous: tuple[str, ...]) -> Tree:
        """Expand an entry of GROUP BY or ORDER BY, where a bare number or name would mean a column of the result."""
        expanded: Tree = self.expand(entry)
        is_call = function_name(entry) in self._macros
        return nodes.coalesce(expanded) if is_call and expanded["class"] in ambiguous else expanded

    def _expand_call(self, call: Tree, is_table: bool) -> Tree:
        macro = self._macros[function_name(call)]
        if macro.problems:
            raise InvalidError.of(*macro.problems)
        if macro.name in self._open:
            cycle = " -> ".join([*self._open[self._open.index(macro.name) :], macro.name])
            raise self._error(call, f"These macros call each other: {cycle}.", "A macro cannot be recursive.")
        if not is_window(call) and (call["distinct"] or call["filter"] or call["order_bys"]["orders"]):
            raise self._error(call, "A macro takes no DISTINCT, FILTER or ORDER BY.", "Put that into its body.")
        self.used[macro.name.lower()] = macro.fingerprint
        given = self.expand(with_first_argument(call)["arguments"])
        overload, arguments = self._choose_overload(macro, call, given, is_table)
        origin = call.get(ORIGIN) or Origin(self._location)
        body = substitute(_called_from(overload.body, origin.caller or origin.location), arguments)
        self._open.append(macro.name)
        expanded: Tree = self.expand(body)
        self._open.pop()
        return self._over_window(call, expanded) if is_window(call) else expanded

    def _choose_overload(
        self, macro: Macro, call: Tree, given: list[Tree], is_table: bool
    ) -> tuple[Overload, dict[str, Tree]]:
        candidates = [overload for overload in macro.overloads if overload.is_table == is_table]
        if not candidates:
            kind, hint = ("one value", "Call it in SELECT.") if is_table else ("a table", "Call it in FROM.")
            raise self._error(call, f"The macro {macro.name} gives {kind}.", hint)
        fitting = [(each, arguments) for each in candidates if (arguments := _bind(each, given)) is not None]
        if len(fitting) > 1:
            message = f"Several forms of the macro {macro.name} in {macro.location} fit this call."
            raise self._error(call, message, "FORGE does not choose by type, so give them different names.")
        if not fitting:
            forms = (f"{macro.name}({', '.join(each.name for each in form.parameters)})" for form in candidates)
            hint = f"{macro.location} declares {' and '.join(forms)}."
            raise self._error(call, f"These arguments do not fit the macro {macro.name}.", hint)
        return fitting[0]

    def _over_window(self, call: Tree, body: Tree) -> Tree:
        """Give the call's OVER clause to the one aggregate in the body."""
        aggregates = [node for node in walk_outside_subqueries([body]) if is_aggregate(node)]
        if len(aggregates) != 1:
            raise self._error(call, "OVER needs a macro with exactly one aggregate.", "Put OVER into its body.")
        [aggregate] = aggregates
        window = {key: self.expand(value) for key, value in call.items() if key != "arguments"}
        window |= {key: aggregate[key] for key in ("alias", "function_name", "qualified_name", "arguments")}
        conditions = [condition for condition in (window["filter_expr"], aggregate["filter"]) if condition]
        window |= {
            "filter_expr": nodes.conjunction(conditions),
            "distinct": window["distinct"] or aggregate["distinct"],
            "arg_orders": window["arg_orders"] or aggregate["order_bys"]["orders"],
        }
        windowed: Tree = rewrite(body, lambda node: window if node is aggregate else None)
        return windowed

    def _error(self, call: Tree, message: str, hint: str) -> InvalidError:
        origin = call.get(ORIGIN) or Origin(self._location)
        return InvalidError(message, origin.location, hint, fields={"macro": function_name(call)})


def _bind(overload: Overload, given: list[Tree]) -> dict[str, Tree] | None:
    """Return the argument for each parameter, or None if the given ones do not fit."""
    names = [parameter.name for parameter in overload.parameters]
    if len(given) > len(names):
        return None
    values = {each["name"].lower() or name: each["expression"] for name, each in zip(names, given, strict=False)}
    if len(values) < len(given) or not values.keys() <= set(names):
        return None
    for name, cast, default in overload.parameters:
        if (value := values.get(name, default)) is None:
            return None
        value = nodes.with_alias(value, "")
        values[name] = {**cast, "child": value} if cast else value
    return values


def _called_from(body: Tree, caller: Location) -> Tree:
    copy: Tree = rewrite(body, lambda _: None)
    for node in walk(copy):
        if ORIGIN in node:
            node[ORIGIN] = node[ORIGIN]._replace(caller=caller)
    return copy


def _without_origins(tree: Tree) -> Tree:
    copy: Tree = rewrite(tree, lambda _: None)
    for node in walk(copy):
        node.pop(ORIGIN, None)
    return copy


def _render_in_lines(engine: Engine, tree: Tree, first: Origin) -> tuple[str, tuple[Origin, ...]]:
    """Return the SQL of a tree, and the origin of each of its lines."""
    text = render(engine, _without_origins(tree))
    content = text.encode()
    starts = {
        parsed["query_location"]: written[ORIGIN]
        for written, parsed in _corresponding_nodes(tree, parse(engine, text) or {})
        if written.get(ORIGIN) and parsed.get("query_location", len(content)) < len(content)
    }
    origins, breaks, end = [first], {}, 0
    for offset, origin in sorted(starts.items()):
        # A text literal may span lines.
        origins += [origins[-1]] * content.count(b"\n", end, offset)
        end = offset
        if origin != origins[-1]:
            origins.append(origin)
            breaks[offset] = 0, "\n"
    return splice(text, breaks), tuple(origins)


def _corresponding_nodes(written: Tree, parsed: Tree) -> Iterator[tuple[Tree, Tree]]:
    """Pair the expressions and tables of a tree with those that DuckDB finds in its text, which are nearly the same."""

    def labelled(tree: Tree) -> tuple[list[Tree], list[tuple[str, ...]]]:
        found = [node for node in _in_fixed_order(tree) if "class" in node or node.get("type") == "BASE_TABLE"]
        return found, [(node["type"], function_name(node), *column_path(node)) for node in found]

    (left, left_labels), (right, right_labels) = labelled(written), labelled(parsed)
    for start, other_start, size in SequenceMatcher(None, left_labels, right_labels).get_matching_blocks():
        yield from zip(left[start : start + size], right[other_start : other_start + size], strict=True)


def _in_fixed_order(value: Any) -> Iterator[Tree]:
    """Yield the nodes of a tree in an order that does not depend on the order of their keys."""
    if isinstance(value, dict):
        yield value
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list):
        for item in value:
            yield from _in_fixed_order(item)
