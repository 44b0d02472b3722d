"""Finds the columns that an expression in one SELECT uses, and the way in which it uses each.

    sum(o.amount) FILTER (o.paid) OVER (PARTITION BY region ORDER BY day)

uses `amount` as a value, `paid` to filter, `region` to group and `day` to order.

Names are resolved by the rules of `sql.binding`. Markings depend on the result, so it must never miss a column: where
a name is in doubt, because a table's columns are not all known, every candidate counts as an uncertain use.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

from forge_dagster.core.quoting import ident
from forge_dagster.sql import binding, nodes
from forge_dagster.sql.binding import Meaning
from forge_dagster.sql.column_lineage.edges import Way
from forge_dagster.sql.column_lineage.equalities import equal_operands, equate
from forge_dagster.sql.column_lineage.fields import Route
from forge_dagster.sql.column_lineage.relations import (
    FromItem,
    OutputColumn,
    Relation,
    UnknownColumns,
    Use,
    along,
    any_unknown,
    as_uncertain,
    ask_unknown,
    computed_from,
    copy_of,
    field_of,
    used_for,
    uses_of,
)
from forge_dagster.sql.engine import Engine, SqlError
from forge_dagster.sql.functions import is_aggregate
from forge_dagster.sql.tree import (
    Tree,
    arguments,
    children,
    function_name,
    is_window,
    render,
    rewrite,
    walk_outside_subqueries,
)

#: The way in which a call uses its parts, by their key in the tree. Any other part is used as a value.
_WAY_OF_PART: dict[str, Way] = {
    **dict.fromkeys(("filter", "filter_expr"), "filter"),
    "partitions": "group",
    **dict.fromkeys(("orders", "order_bys", "arg_orders", "start_expr", "end_expr"), "order"),
}
#: These take their values from WITHIN GROUP (ORDER BY ...).
_WITHIN_GROUP = ("mode", "percentile_cont", "percentile_disc", "quantile_cont", "quantile_disc")
_BUILT_IN_SCHEMAS = ("main", "system", "pg_catalog")


class NamedUses(NamedTuple):
    """A column as a star or a select item gives it. One that USING merges has several uses."""

    name: str | None
    uses: list[Use]


def visible_columns(relation: Relation) -> list[NamedUses]:
    return [NamedUses(output.name, [copy_of(output)]) for output in relation.outputs]


@dataclass
class Scope:
    """The columns and aliases that the expressions of one SELECT can refer to."""

    engine: Engine
    #: Analyses a subquery of an expression, with this scope as the one around it.
    analyse_subquery: Callable[[Tree, "Scope"], Relation]
    #: The scope of the query around this one.
    outer: "Scope | None" = None
    from_items: list[FromItem] = field(default_factory=list)
    #: The columns of the FROM clause, as `*` lists them.
    visible: list[NamedUses] = field(default_factory=list)
    #: The outputs so far that have an alias, by that alias in lower case.
    aliases: dict[str, OutputColumn] = field(default_factory=dict)
    #: What a call such as `count(*)` uses, which takes no values. See `Select.source_rows`.
    source_rows: OutputColumn | None = None
    #: "filter" or "join" while a condition is analysed that the rows must meet. Its equalities then count.
    condition: Way | None = None
    #: Whether that part of the condition is under a NOT.
    is_negated: bool = False
    #: Whether the clause runs after the select list, so that an alias hides a table of the same name.
    is_after_select: bool = False
    #: The parameters of the lambdas around the expression. They hide columns of the same names.
    lambda_parameters: frozenset[str] = frozenset()
    #: The one column that `COLUMNS(...)` stands for, while an expression is analysed for each of its columns.
    current_column: Sequence[Use] | None = None

    # Expressions

    def uses(self, node: Tree | None) -> list[Use]:
        """Return the columns that an expression uses."""
        if not node:
            return []
        uses = self._uses_by_field(node)
        return computed_from(self._computed_uses(node)) if uses is None else uses

    def _uses_by_field(self, node: Tree) -> list[Use] | None:
        """Return the uses of an expression that only picks or packs fields, and None for any other."""
        if node.get("class") == "COLUMN_REF":
            path = binding.column_path(node)
            return [] if path[0].lower() in self.lambda_parameters else self.resolve(path)
        if node.get("type") in ("STRUCT_EXTRACT", "ARRAY_EXTRACT") and len(node["children"]) == 2:
            value, index = node["children"]
            constant = index["literal"] if index["class"] == "CONSTANT" else {}
            if constant.get("kind") in ("STRING", "INTEGER") and value["class"] != "STAR":
                # An element of a list has the same fields as the list.
                return field_of(self.uses(value), [constant["text"]] if constant["kind"] == "STRING" else [])
        is_struct = function_name(node) == "struct_pack" and not binding.function_qualifier(node)
        if is_struct and all(argument["name"] for argument in node["arguments"]):
            routes = [Route(into=(argument["name"].lower(),), is_copy=True) for argument in node["arguments"]]
            fields = zip(routes, arguments(node), strict=True)
            return [use for route, value in fields for use in along(route, self.uses(value))]
        return None

    def _computed_uses(self, node: Tree) -> list[Use]:
        match node.get("class"):
            case "POSITIONAL_REFERENCE":
                if self._open_items:
                    return as_uncertain(self.all_columns())
                position: int = node["index"]
                return self.visible[position - 1].uses
            case "STAR" if self.current_column is not None and node["columns"]:
                return list(self.current_column)
            case "STAR":
                columns, unknown = self._outside_expression().expand_star(node)
                return [use for column in columns for use in column.uses] + ask_unknown(unknown)
            case "OPERATOR" if node["type"] == "OPERATOR_UNPACK":
                return replace(self, current_column=None).uses(node["children"][0])
            case "OPERATOR" if node["type"] == "OPERATOR_NOT":
                return replace(self, is_negated=not self.is_negated).uses(node["children"][0])
            case "LAMBDA" if node["syntax_type"] != "SINGLE_ARROW":
                # `x -> y` may also be the JSON operator, so its names count as columns.
                parameters = self.lambda_parameters | binding.name_parts([node["lhs"]])
                return replace(self, lambda_parameters=parameters).uses(node["expr"])
            case "SUBQUERY":
                return self._subquery_uses(node)
        if self.condition and (operands := equal_operands(node, self.is_negated)):
            first, *others = map(self.uses, operands)
            self.equate(first, list(chain(*others)))
            return list(chain(first, *others))
        uses = [use for way, part in _parts(node) for use in used_for(way, self.uses(part))]
        qualifier = binding.function_qualifier(node)
        if qualifier and qualifier[0].lower() not in self.lambda_parameters:
            uses += self.resolve(qualifier, known_only=qualifier[0].lower() in _BUILT_IN_SCHEMAS)
        if is_aggregate(node) or is_window(node):
            return self._uses_across_rows(node, uses)
        return uses

    def _outside_expression(self) -> "Scope":
        return replace(self, lambda_parameters=frozenset(), current_column=None)

    def _subquery_uses(self, node: Tree) -> list[Use]:
        inner = self.analyse_subquery(node["subquery"]["node"], self)
        values = [] if node["subquery_type"] == "EXISTS" else inner.all_columns()
        # The child is the x of `x IN (...)`.
        compared = self.uses(node.get("child"))
        if self.condition and node["comparison_type"] == "COMPARE_EQUAL" and not self.is_negated:
            self.equate(compared, values)
        return [*values, Use(inner.rows), *compared]

    def _uses_across_rows(self, call: Tree, uses: list[Use]) -> list[Use]:
        """Mark the uses of an aggregate or a window as being within that call."""
        if function_name(call) in ("lag", "lead"):
            # Their offset and default are taken from the current row, so they are not within the window.
            of_current_row = [use for argument in arguments(call)[1:] for use in self.uses(argument)]
            if of_current_row:
                return self.uses({**call, "arguments": call["arguments"][:1]}) + of_current_row
        if self.source_rows and not any(use.way == "value" for use in uses):
            uses = [*uses, Use(self.source_rows)]
        return [replace(use, within=(call, *use.within)) for use in uses]

    def uses_with_aliases(self, node: Tree | None) -> list[Use]:
        """Like `uses`, for HAVING, QUALIFY and ORDER BY. There a name that is a column and an alias counts as both."""
        names = map(binding.bare_name, walk_outside_subqueries([node]))
        return replace(self, is_after_select=True).uses(node) + uses_of(
            self.aliases[name] for name in names if name in self.aliases
        )

    def in_condition(self, way: Way) -> "Scope":
        """Return this scope for analysing a condition that its rows must meet."""
        return replace(self, condition=way)

    def equate(self, one: Sequence[Use], other: Sequence[Use]) -> None:
        """Note that the current condition makes two values equal. In EXISTS or LATERAL, that holds outside too."""
        assert self.condition is not None
        from_items, scope = list(self.from_items), self
        while scope.outer and scope.outer.condition and not scope.outer.is_negated:
            scope = scope.outer
            from_items += scope.from_items
        equate(one, other, from_items, self.condition)

    # Names

    def resolve(self, path: Sequence[str], known_only: bool = False) -> list[Use]:
        """Return the uses that a dotted name stands for, searching from this scope outwards.

        A name that no known column has may belong to any table whose columns are not all known. With `known_only`,
        such a name stands for nothing.
        """
        candidates: list[list[Use]] = []
        for scope in self._outwards():
            if found := binding.resolve(path, scope._look_up, rows_last=scope.is_after_select):
                return field_of(found.target, found.meaning.fields) + as_uncertain(chain(*candidates))
            candidates += [item.column(path[0]) for item in scope._open_items]
        if known_only:
            return []
        if len(candidates) == 1:
            return computed_from(candidates[0])
        return as_uncertain(chain(*(candidates or [scope.all_columns() for scope in self._outwards()])))

    def _look_up(self, meaning: Meaning) -> list[Use]:
        """Return the uses for one meaning of a name, or none if it does not exist in this scope."""
        name = meaning.name.lower()
        if meaning.kind == "row":
            row = [use for item in self.items_named(name) for use in item.all_columns()]
            return self._or_unknown_column(row, meaning.name)
        if meaning.kind == "alias":
            return self._or_unknown_column([copy_of(self.aliases[name])] if name in self.aliases else [], meaning.name)
        if meaning.table:
            return [use for item in self.items_named(meaning.table) for use in item.column(meaning.name)]
        matches = [column.uses for column in self.visible if column.name and column.name.lower() == name]
        return matches[0] if len(matches) == 1 else as_uncertain(chain(*matches))

    def _or_unknown_column(self, uses: list[Use], name: str) -> list[Use]:
        """Add the unknown columns of this name to the uses of a row or an alias, since a column would come first."""
        if not uses:
            return []
        return uses + as_uncertain(use for item in self._open_items for use in item.column(name))

    def _outwards(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.outer

    @property
    def _open_items(self) -> list[FromItem]:
        """The members of the FROM clause that have columns whose names are not known."""
        return [
            item
            for item in self.from_items
            if item.unknown_columns or any(output.name is None for output in item.outputs)
        ]

    def items_named(self, alias: str) -> list[FromItem]:
        return [item for item in self.from_items if item.alias.lower() == alias.lower()]

    def all_columns(self) -> list[Use]:
        return [use for item in self.from_items for use in item.all_columns()]

    # Stars

    def expand_star(self, star: Tree, pattern: Tree | None = None) -> tuple[list[NamedUses], UnknownColumns | None]:
        """Return the known columns of a star, and its unknown ones. `pattern` is a `* LIKE ...` around the star."""
        items, columns = self.from_items, self.visible
        if qualifier := star["relation_name"]:
            items = self.items_named(qualifier)
            if not items:
                # It expands a struct, whose fields are not known.
                struct = computed_from(self.resolve([qualifier]))
                return [], lambda _: struct
            columns = [column for item in items for column in visible_columns(item)]
        columns = list(self._edit_columns(star, columns))
        if star["expr"] or pattern:
            columns = self._match_columns(pattern or {**nodes.star(), "columns": True, "expr": star["expr"]}, columns)
        sources = [item.unknown_columns for item in items if item.unknown_columns]
        unknown = any_unknown(sources)
        if len(sources) > 1:
            return columns, lambda name: as_uncertain(ask_unknown(unknown, name))
        return columns, unknown

    def _edit_columns(self, star: Tree, columns: Iterable[NamedUses]) -> Iterator[NamedUses]:
        """Apply a star's EXCLUDE, REPLACE and RENAME."""
        replacements = binding.star_replacements(star)
        unmatched = dict(replacements)
        for name, uses in columns:
            owner = uses[0].output.owner if uses else None
            table, column = owner.alias if isinstance(owner, FromItem) else "", (name or "").lower()
            if binding.star_excludes(star, table, column):
                continue
            unmatched.pop(column, None)
            new_uses = self.uses(replacements[column]) if column in replacements else uses
            yield NamedUses(binding.star_new_name(star, table, column) or name, new_uses)
        # Any other entries of REPLACE and RENAME are about columns that are not known yet.
        for name, replacement in unmatched.items():
            yield NamedUses(name, self.uses(replacement))
        if self._open_items:
            for entry in star["rename_list"]:
                path = [entry["key"]["column"]]
                if not binding.resolve(path, self._look_up):
                    yield NamedUses(entry["value"], self.resolve(path))

    def _match_columns(self, selector: Tree, columns: list[NamedUses]) -> list[NamedUses]:
        """Return the columns that a pattern, list or lambda selects.

        DuckDB does the matching, on one row in which each column's value is its position:

            SELECT COLUMNS('^a') FROM (SELECT 0 AS amount, 1 AS day, 2 AS area)      gives 0, 2
        """
        names = list(dict.fromkeys(name for name, _ in columns if name))
        positions = ", ".join(f"{position} AS {ident(name)}" for position, name in enumerate(names))
        item = rewrite(nodes.with_alias(selector, ""), _without_star_edits)
        try:
            with self.engine.scratch():
                row = self.engine.create_view(f"SELECT {positions}")
                [matched] = self.engine.rows(render(self.engine, nodes.select([item], nodes.table(row, ""))))
        except SqlError:
            return [NamedUses(name, as_uncertain(uses)) for name, uses in columns]
        nameless = [NamedUses(None, as_uncertain(uses)) for name, uses in columns if name is None]
        return [column for position in matched for column in columns if column.name == names[position]] + nameless


def _without_star_edits(node: Tree) -> Tree | None:
    """Replace a star by a plain `*`, since its qualifier and edits have been applied already."""
    return nodes.star() if node.get("class") == "STAR" and not node.get("expr") else None


def _parts(node: Tree) -> Iterator[tuple[Way, Tree]]:
    """Yield the children of an expression, each with the way in which the expression uses it."""
    name = function_name(node)
    # arg_max(a, b) returns a value of a, and only orders by b.
    is_arg_min_max = name.replace("_", "").startswith(("argmin", "argmax", "minby", "maxby"))
    for key, value in node.items():
        if key == "order_bys" and name in _WITHIN_GROUP:
            yield from (("value", entry["expression"]) for entry in value["orders"])
        elif key == "arguments" and is_arg_min_max:
            yield from (("order" if position else "value", each) for position, each in enumerate(arguments(node)))
        elif isinstance(value, dict | list):
            yield from ((_WAY_OF_PART.get(key, "value"), child) for child in children({key: value}))
