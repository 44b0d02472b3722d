"""Finds the keys by which a SELECT combines rows, through GROUP BY, windows or DISTINCT ON.

**Idea.** If rows that differ in some expression never affect the same result row, that expression is a *key*. When a
row changes, only the result rows of its key have to be computed again.

    SELECT region, day, sum(amount), rank() OVER (PARTITION BY region ORDER BY sum(amount))
    FROM orders GROUP BY region, day

Here `region` is a key. `day` is not, because the window combines the days of a region.

**Invariant.** Every key is shared by all constructs of the SELECT that combine rows. Missing a key costs only time.

Computing old rows again must also give what it gave last time. `TieBreak` and `Pick` describe the places where
DuckDB is free to choose, for `SelectRelation` to check on the data.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from forge_dagster.core.caching import cached_property
from forge_dagster.sql import nodes
from forge_dagster.sql.binding import column_path, function_qualifier, is_dot_call, may_expand, name_parts
from forge_dagster.sql.functions import ORDER_SENSITIVE_AGGREGATES, ORDER_SENSITIVE_WINDOWS, is_aggregate, name_set
from forge_dagster.sql.tree import (
    Tree,
    arguments,
    find_modifier,
    function_name,
    is_group_by_all,
    is_window,
    walk_outside_subqueries,
)
from forge_dagster.transforms.incremental.scope import SlotScope

#: Aggregates that return their first argument from the row with the least or greatest second argument.
_ARG_MIN_MAX = name_set(
    "arg_max arg_max_null arg_max_nulls_last arg_min arg_min_null arg_min_nulls_last argmax argmin max_by min_by"
)
#: Further aggregates whose result may depend on the order in which DuckDB meets the rows.
_ARBITRARY = name_set(
    "approx_quantile approx_top_k json_group_object lttb mode variant_group_array variant_group_object"
)
#: Aggregates that return one of their values, or a number that depends on which of two equal values they took.
_VALUE_PICKING = name_set("histogram mad max median min quantile quantile_cont quantile_disc")


@dataclass(frozen=True)
class TieBreak:
    """A construct that orders rows. It is repeatable if rows that agree in `rank` also agree in `values`."""

    #: Its name for messages, such as "row_number".
    construct: str
    #: The group or partition, followed by the ORDER BY.
    rank: Sequence[Tree]
    #: What it takes from a row. None stands for the whole row.
    values: Sequence[Tree] | None


@dataclass(frozen=True)
class Pick:
    """A construct that keeps any one of several equal values, as `max` does with 0.0 and -0.0.

    It is repeatable if the rows that are equal in `values` are also identical in them.
    """

    construct: str
    values: Sequence[Tree]
    #: Whether the values belong to the groups of GROUP BY, and not to the rows of the FROM clause.
    is_over_groups: bool = False


def _combines_rows(expression: Tree) -> bool:
    return any(is_aggregate(node) or is_window(node) for node in walk_outside_subqueries([expression]))


def reads_a_column(expression: Tree) -> bool:
    """Return whether an expression has a name, outside of subqueries, that is not the parameter of a lambda."""
    found = list(walk_outside_subqueries([expression]))
    parameters = name_parts(node["lhs"] for node in found if node.get("syntax_type") == "LAMBDA_KEYWORD")
    paths = (column_path(node) or (function_qualifier(node) if is_dot_call(node) else []) for node in found)
    return any(path[0].lower() not in parameters for path in paths if path)


@dataclass(frozen=True)
class Grouping:
    """How one SELECT combines the rows of its FROM clause."""

    scope: SlotScope

    @property
    def _tree(self) -> Tree:
        return self.scope.tree

    @cached_property
    def _order_by(self) -> list[Tree]:
        order = find_modifier(self._tree, "ORDER")
        return [entry["expression"] for entry in order["orders"]] if order else []

    @cached_property
    def _distinct_on(self) -> list[Tree]:
        distinct = find_modifier(self._tree, "DISTINCT")
        return distinct["distinct_on_targets"] if distinct else []

    @cached_property
    def _after_where(self) -> list[Tree]:
        """The expressions that are evaluated after FROM and WHERE."""
        conditions = filter(None, [self._tree["having"], self._tree["qualify"]])
        return [*self._tree["select_list"], *conditions, *self._order_by, *self._distinct_on]

    @cached_property
    def aggregates(self) -> list[Tree]:
        return [node for node in walk_outside_subqueries(self._after_where) if is_aggregate(node)]

    @cached_property
    def windows(self) -> list[Tree]:
        return [node for node in walk_outside_subqueries(self._after_where) if is_window(node)]

    @cached_property
    def is_grouped(self) -> bool:
        """Whether it returns one row for each group, or one row for all rows."""
        return bool(self.aggregates or self._tree["group_sets"] or self._tree["having"] or is_group_by_all(self._tree))

    @property
    def has_grouping_sets(self) -> bool:
        """Whether it groups in several ways, through ROLLUP, CUBE or GROUPING SETS."""
        return len(self._tree["group_sets"]) > 1

    @property
    def is_row_wise(self) -> bool:
        """Whether it treats each row of the FROM clause on its own."""
        return not (self.is_grouped or self.windows or self._distinct_on)

    @property
    def is_plain_group_by(self) -> bool:
        """Whether it groups in one way, and does nothing more with the groups."""
        does_more = self.has_grouping_sets or self._tree["having"] or self.windows or self._distinct_on
        return self.is_grouped and not does_more

    @cached_property
    def row_expressions(self) -> list[Tree]:
        """The expressions that are evaluated for each row of the FROM clause, and not for groups or partitions."""
        where = [self._tree["where_clause"]] if self._tree["where_clause"] else []
        if self.is_grouped:
            return [*where, *self.aggregates]
        if self.is_row_wise:
            return [*where, *self._tree["select_list"]]
        return [*where, *(expression for expression in self._after_where if not _combines_rows(expression))]

    @cached_property
    def group_by(self) -> list[Tree | None]:
        """The GROUP BY expressions that every grouping set has. None stands for those that a star hides."""
        tree = self._tree
        if is_group_by_all(tree):
            items = [None if may_expand(item) else self.scope.inline_aliases(item) for item in tree["select_list"]]
            return [item for item in items if item is None or not _combines_rows(item)]
        if not tree["group_sets"]:
            return []
        shared = set.intersection(*map(set, tree["group_sets"]))
        return [self.scope.resolve_entry(tree["group_expressions"][index]) for index in sorted(shared)]

    @property
    def _known_group_by(self) -> list[Tree]:
        return [expression for expression in self.group_by if expression]

    @cached_property
    def keys(self) -> list[Tree]:
        """Expressions over the FROM clause, such that rows that differ in one never affect the same result row."""
        first, *others = (
            {self.scope.canonical_form(key): key for key in candidates if key and self._can_be_key(key)}
            for candidates in self._key_candidates()
        )
        return [key for form, key in first.items() if all(form in keys for keys in others)]

    def _key_candidates(self) -> Iterator[Sequence[Tree | None]]:
        """Yield, for each construct that combines rows, the expressions by which it keeps rows apart."""
        if self._distinct_on:
            yield [self.scope.resolve_entry(target, aliases_first=True) for target in self._distinct_on]
            if self.is_grouped:
                yield self.group_by
        elif not self.windows or self.has_grouping_sets:
            # A window over a single GROUP BY can only partition by what is grouped, so its list is enough.
            yield self.group_by
        for window in self.windows:
            yield self._inline_aliases(window["partitions"])

    def _can_be_key(self, expression: Tree) -> bool:
        """Return whether an expression can be evaluated on one row of the FROM clause, and depends on that row."""
        classes = {node.get("class") for node in walk_outside_subqueries([expression])}
        if _combines_rows(expression) or may_expand(expression) or "SUBQUERY" in classes:
            return False
        return not self._is_ambiguous(expression) and reads_a_column(expression)

    def _is_ambiguous(self, expression: Tree) -> bool:
        """After GROUP BY, a name that is not grouped by means an alias, even if a column has that name too."""
        form = self.scope.canonical_form
        if not self.is_grouped or form(expression) in map(form, self._known_group_by):
            return False
        shadowing = {name for name, item in self.scope.aliases.items() if form(item) != form(nodes.column(name))}
        return bool(shadowing & name_parts([expression]))

    @property
    def obstacle(self) -> str | None:
        """Names the construct through which one changed row can affect every result row, if there is one."""
        if self.is_row_wise or self.keys:
            return None
        if any(not window["partitions"] for window in self.windows):
            return "a window without PARTITION BY"
        if self.windows:
            return "windows that share no PARTITION BY column"
        if self.has_grouping_sets:
            return "ROLLUP, CUBE or GROUPING SETS"
        if self.is_grouped and not self.group_by:
            return "an aggregate over all rows"
        return "keys that are not plain expressions"

    @cached_property
    def tie_breaks(self) -> list[TieBreak]:
        return [*self._aggregate_tie_breaks(), *self._window_tie_breaks(), *self._distinct_on_tie_breaks()]

    def _aggregate_tie_breaks(self) -> Iterator[TieBreak]:
        group = self._known_group_by
        for call in self.aggregates:
            name, values = function_name(call), self._inline_aliases(arguments(call))
            if name in ORDER_SENSITIVE_AGGREGATES | _ARBITRARY:
                yield TieBreak(name, group + self._sort_expressions(call["order_bys"]["orders"]), values)
            elif name in _ARG_MIN_MAX:
                yield TieBreak(name, group + values[1:2], values[:1])

    def _window_tie_breaks(self) -> Iterator[TieBreak]:
        for window in self.windows:
            name, partition = function_name(window), self._inline_aliases(window["partitions"])
            has_rows_frame = window["start"].endswith("ROWS") or window["end"].endswith("ROWS")
            frame_splits_ties = has_rows_frame or window["exclude_clause"] != "NO_OTHER"
            if name in _ARG_MIN_MAX | _ARBITRARY or window["arg_orders"]:
                yield TieBreak(name, partition, None)
            elif name in ORDER_SENSITIVE_WINDOWS | ORDER_SENSITIVE_AGGREGATES or frame_splits_ties:
                yield TieBreak(name, partition + self._sort_expressions(window["orders"]), None)

    def _distinct_on_tie_breaks(self) -> Iterator[TieBreak]:
        if self._distinct_on:
            entries = [*self._distinct_on, *self._order_by]
            rank = [self.scope.resolve_entry(entry, aliases_first=True) for entry in entries]
            yield TieBreak("DISTINCT ON", [expression for expression in rank if expression], None)

    @cached_property
    def picks(self) -> list[Pick]:
        found = []
        if self.is_grouped and (grouped_by := self._all_group_expressions()):
            found.append(Pick("GROUP BY", grouped_by))
        for call in (*self.aggregates, *self.windows):
            name = function_name(call)
            if name in _VALUE_PICKING or (call["distinct"] and name != "count"):
                group = self._inline_aliases(call["partitions"]) if is_window(call) else self._known_group_by
                values = group + self._inline_aliases(arguments(call)[:1])
                found.append(Pick(name, values, is_over_groups=is_window(call) and self.is_grouped))
        return found

    def _all_group_expressions(self) -> list[Tree]:
        """Return what any grouping set groups by. If a star hides some of it, the select list stands in."""
        entries = [self.scope.resolve_entry(entry) for entry in self._tree["group_expressions"]]
        if is_group_by_all(self._tree) or None in entries:
            return [item for item in self._inline_aliases(self._tree["select_list"]) if not _combines_rows(item)]
        return [entry for entry in entries if entry]

    def _sort_expressions(self, orders: Iterable[Tree]) -> list[Tree]:
        return self._inline_aliases(entry["expression"] for entry in orders)

    def _inline_aliases(self, expressions: Iterable[Tree]) -> list[Tree]:
        return [self.scope.inline_aliases(expression) for expression in expressions]
