"""Which rows of a SELECT's FROM clause meet in one result row: through GROUP BY, windows or DISTINCT ON."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from forge_dagster.sql import nodes
from forge_dagster.sql.determinism import AGGREGATES, ORDER_SENSITIVE_AGGREGATES, ORDER_SENSITIVE_WINDOWS, name_set
from forge_dagster.sql.tree import Tree, arguments, find_modifier, function_name
from forge_dagster.transforms.incremental.scope import Scope, has_star

#: These pick the first argument of the row that has the least or greatest second one.
_PICKING = name_set(
    "arg_max arg_max_null arg_max_nulls_last arg_min arg_min_null arg_min_nulls_last argmax argmin max_by min_by"
)
_ARBITRARY = name_set(
    "approx_quantile approx_top_k json_group_object lttb mode variant_group_array variant_group_object"
)
#: These return one of their values, or a number that depends on which of two equal ones they took.
_CHOOSING = name_set("histogram mad max median min quantile quantile_cont quantile_disc")


@dataclass(frozen=True)
class Tie:
    """The result is repeatable if rows that agree in `rank` also agree in `values`. None stands for the whole row."""

    construct: str
    rank: Sequence[Tree]
    values: Sequence[Tree] | None


@dataclass(frozen=True)
class Choice:
    """Of rows that are equal in `values`, the construct keeps any one. That matters if they are not identical.

    `is_over_groups` says that the values belong to the groups, and not to the rows of the FROM clause.
    """

    construct: str
    values: Sequence[Tree]
    is_over_groups: bool = False


def is_aggregate(node: Tree) -> bool:
    return node.get("class") == "FUNCTION" and function_name(node) in AGGREGATES


def _spans_rows(expression: Tree) -> bool:
    return any(is_aggregate(node) or node.get("class") == "WINDOW" for node in nodes.own_nodes([expression]))


@dataclass(frozen=True)
class Grouping:
    scope: Scope

    @property
    def _tree(self) -> Tree:
        return self.scope.tree

    @cached_property
    def _upper(self) -> list[Tree]:
        """The expressions that are evaluated after FROM and WHERE."""
        tree, order = self._tree, find_modifier(self._tree, "ORDER")
        orders = [entry["expression"] for entry in order["orders"]] if order else []
        return [*tree["select_list"], *filter(None, [tree["having"], tree["qualify"]]), *orders, *self._distinct_on]

    @cached_property
    def _distinct_on(self) -> list[Tree]:
        distinct = find_modifier(self._tree, "DISTINCT")
        return distinct["distinct_on_targets"] if distinct else []

    @cached_property
    def aggregates(self) -> list[Tree]:
        return [node for node in nodes.own_nodes(self._upper) if is_aggregate(node)]

    @cached_property
    def windows(self) -> list[Tree]:
        return [node for node in nodes.own_nodes(self._upper) if node.get("class") == "WINDOW"]

    @cached_property
    def groups(self) -> bool:
        by_all = self._tree["aggregate_handling"] == "FORCE_AGGREGATES"
        return bool(self.aggregates or self._tree["group_sets"] or self._tree["having"] or by_all)

    @property
    def is_row_wise(self) -> bool:
        return not (self.groups or self.windows or self._distinct_on)

    @property
    def is_plain_group_by(self) -> bool:
        plain = len(self._tree["group_sets"]) <= 1 and not self._tree["having"]
        return self.groups and plain and not self.windows and not self._distinct_on

    @cached_property
    def row_wise(self) -> list[Tree]:
        """The expressions that are evaluated on the FROM clause's rows, and so change only with the rows' keys."""
        tree = self._tree
        lower = [*filter(None, [tree["where_clause"]])]
        if not self.groups:
            return [*lower, *tree["select_list"]] if self.is_row_wise else [*lower, *filter(self._is_key, self._upper)]
        return [*lower, *self.aggregates]

    def _is_key(self, expression: Tree) -> bool:
        return not _spans_rows(expression)

    @cached_property
    def group_by(self) -> list[Tree | None]:
        """The expressions that every grouping set has. None stands for some that a star hides."""
        tree = self._tree
        if tree["aggregate_handling"] == "FORCE_AGGREGATES":
            items = [None if has_star(item) else self.scope.resolved(item) for item in tree["select_list"]]
            return [item for item in items if item is None or not _spans_rows(item)]
        shared = set.intersection(*map(set, tree["group_sets"])) if tree["group_sets"] else set()
        return [self.scope.item(tree["group_expressions"][index]) for index in sorted(shared)]

    @cached_property
    def keys(self) -> list[Tree]:
        """Expressions over the FROM clause. Rows that differ in one of them never meet."""
        if self._distinct_on:
            lists = [[self.scope.item(target, alias_first=True) for target in self._distinct_on]]
            lists += [self.group_by] if self.groups else []
        else:
            lists = [] if self.windows and len(self._tree["group_sets"]) <= 1 else [self.group_by]
        lists += [[self.scope.resolved(each) for each in window["partitions"]] for window in self.windows]
        usable = [{self.scope.identity(key): key for key in keys if key and self._is_usable(key)} for keys in lists]
        return [key for identity, key in usable[0].items() if all(identity in others for others in usable)]

    def _is_usable(self, key: Tree) -> bool:
        own = list(nodes.own_nodes([key]))
        if _spans_rows(key) or has_star(key) or any(node.get("class") == "SUBQUERY" for node in own):
            return False
        # Above GROUP BY, a name that is not grouped by means the alias even where a column has it too.
        shadowed = {
            name
            for name, item in self.scope.aliases.items()
            if self.scope.identity(item) != self.scope.identity(nodes.column(name))
        }
        grouped = {self.scope.identity(each) for each in self.group_by if each}
        ambiguous = self.groups and self.scope.identity(key) not in grouped and shadowed & nodes.column_names([key])
        return not ambiguous and any(node.get("class") == "COLUMN_REF" for node in own)

    @property
    def obstacle(self) -> str:
        if self.is_row_wise or self.keys:
            return ""
        if any(not window["partitions"] for window in self.windows):
            return "a window without PARTITION BY"
        if self.windows:
            return "windows that share no PARTITION BY column"
        if len(self._tree["group_sets"]) > 1:
            return "ROLLUP, CUBE or GROUPING SETS"
        return (
            "an aggregate over all rows" if self.groups and not self.group_by else "keys that are no plain expressions"
        )

    @cached_property
    def ties(self) -> list[Tie]:
        return [*self._aggregate_ties(), *self._window_ties(), *self._distinct_ties()]

    @cached_property
    def choices(self) -> list[Choice]:
        group, found = [key for key in self.group_by if key], []
        keys = [self.scope.item(each) for each in self._tree["group_expressions"]]
        if self._tree["aggregate_handling"] == "FORCE_AGGREGATES" or None in keys:
            keys = [item for item in self._resolved(self._tree["select_list"]) if not _spans_rows(item)]
        if self.groups and keys:
            found.append(Choice("GROUP BY", [key for key in keys if key]))
        for call in (*self.aggregates, *self.windows):
            if function_name(call) in _CHOOSING or (call["distinct"] and function_name(call) != "count"):
                is_window = call["class"] == "WINDOW"
                values = [*(self._resolved(call["partitions"]) if is_window else group)]
                values += self._resolved(arguments(call)[:1])
                found.append(Choice(function_name(call), values, is_over_groups=is_window and self.groups))
        return found

    def _aggregate_ties(self) -> Iterator[Tie]:
        group = [key for key in self.group_by if key]
        for call in self.aggregates:
            name, values = function_name(call), self._resolved(arguments(call))
            if name in ORDER_SENSITIVE_AGGREGATES | _ARBITRARY:
                yield Tie(name, group + self._ranks(call["order_bys"]["orders"]), values)
            elif name in _PICKING:
                yield Tie(name, group + values[1:2], values[:1])

    def _window_ties(self) -> Iterator[Tie]:
        for window in self.windows:
            name, partition = function_name(window), self._resolved(window["partitions"])
            counts_rows = (
                any(window[end].endswith("ROWS") for end in ("start", "end")) or window["exclude_clause"] != "NO_OTHER"
            )
            if name in _PICKING | _ARBITRARY or window["arg_orders"]:
                yield Tie(name, partition, None)
            elif name in ORDER_SENSITIVE_WINDOWS | ORDER_SENSITIVE_AGGREGATES or counts_rows:
                yield Tie(name, partition + self._ranks(window["orders"]), None)

    def _distinct_ties(self) -> Iterator[Tie]:
        if self._distinct_on:
            order = find_modifier(self._tree, "ORDER")
            entries = [*self._distinct_on, *(entry["expression"] for entry in (order["orders"] if order else ()))]
            yield Tie("DISTINCT ON", [*filter(None, (self.scope.item(e, alias_first=True) for e in entries))], None)

    def _ranks(self, orders: Iterable[Tree]) -> list[Tree]:
        return self._resolved(entry["expression"] for entry in orders)

    def _resolved(self, expressions: Iterable[Tree]) -> list[Tree]:
        return [self.scope.resolved(expression) for expression in expressions]
