"""What the names and stars in the expressions of one SELECT stand for."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from typing import Optional

from forge_dagster.core.quoting import ident
from forge_dagster.sql import nodes
from forge_dagster.sql.column_lineage.edges import UNKNOWN_COLUMNS, Way
from forge_dagster.sql.column_lineage.equalities import equal_sides, equate
from forge_dagster.sql.column_lineage.relations import (
    FromItem,
    OutputColumn,
    Relation,
    Use,
    as_uncertain,
    used_for,
    uses_of,
)
from forge_dagster.sql.determinism import AGGREGATES
from forge_dagster.sql.engine import Engine, SqlError
from forge_dagster.sql.tree import Tree, arguments, children, function_name, render

#: A column of a FROM clause. Under USING it is made from several.
Visible = tuple[str | None, list[Use]]
_WAYS: dict[str, Way] = {
    **dict.fromkeys(("filter", "filter_expr"), "filter"),
    "partitions": "group",
    **dict.fromkeys(("orders", "order_bys", "arg_orders", "start_expr", "end_expr"), "order"),
}
#: These take their values from WITHIN GROUP (ORDER BY ...).
_WITHIN_GROUP = ("mode", "percentile_cont", "percentile_disc", "quantile_cont", "quantile_disc")
_SCHEMAS = ("main", "system", "pg_catalog")


def is_aggregate(node: Tree) -> bool:
    return node.get("class") == "FUNCTION" and (
        function_name(node) in AGGREGATES or function_name(node) in _WITHIN_GROUP
    )


@dataclass
class Scope:
    """`subquery` analyses a query inside an expression. `aliases` holds the outputs that have a name of their own.

    `counted` is what a function uses that takes no values, but counts or ranks the rows. `condition` is set while
    a condition is analysed that this scope's rows must meet, and `is_negated` while that is under a NOT.
    """

    engine: Engine
    subquery: Callable[[Tree, "Scope"], Relation]
    outer: Optional["Scope"] = None
    leaves: list[FromItem] = field(default_factory=list)
    visible: list[Visible] = field(default_factory=list)
    aliases: dict[str, OutputColumn] = field(default_factory=dict)
    counted: OutputColumn | None = None
    condition: Way | None = None
    is_negated: bool = False

    def uses(
        self, node: Tree | None, bound: frozenset[str] = frozenset(), star: Sequence[Use] | None = None
    ) -> list[Use]:
        """`bound` holds the parameters of lambdas, and `star` what COLUMNS() stands for this time."""
        if not node:
            return []
        match node.get("class"):
            case "COLUMN_REF":
                return [] if node["column_names"][0].lower() in bound else self.resolve(node["column_names"])
            case "POSITIONAL_REFERENCE":
                return as_uncertain(self.everything()) if self._open else self.visible[node["index"] - 1][1]
            case "STAR" if star is not None and node["columns"]:
                return list(star)
            case "STAR":
                columns, rest = self.expand(node)
                return [use for _, uses in columns for use in uses] + (rest(UNKNOWN_COLUMNS) if rest else [])
            case "OPERATOR" if node["type"] == "OPERATOR_UNPACK":
                return self.uses(node["children"][0], bound)
            case "OPERATOR" if node["type"] == "OPERATOR_NOT":
                return replace(self, is_negated=not self.is_negated).uses(node["children"][0], bound, star)
            case "LAMBDA" if node["syntax_type"] != "SINGLE_ARROW":
                return self.uses(node["expr"], bound | nodes.column_names([node["lhs"]]), star)
            case "SUBQUERY":
                inner = self.subquery(node["subquery"]["node"], self)
                values = [] if node["subquery_type"] == "EXISTS" else inner.everything()
                compared = self.uses(node.get("child"), bound, star)
                if self.condition and node["comparison_type"] == "COMPARE_EQUAL" and not self.is_negated:
                    self.equate(compared, values)
                return [*values, Use(inner.rows), *compared]
        if self.condition and _qualifier(node) in ([], ["main"]) and (sides := equal_sides(node, self.is_negated)):
            first, *others = (self.uses(side, bound, star) for side in sides)
            self.equate(first, list(chain(*others)))
            return list(chain(first, *others))
        found = [use for way, part in _parts(node) for use in used_for(way, self.uses(part, bound, star))]
        if (path := _qualifier(node)) and path[0].lower() not in bound:
            # As in name.upper().
            found += self.resolve(path, strict=path[0].lower() in _SCHEMAS)
        if not is_aggregate(node) and node.get("class") != "WINDOW":
            return found
        # The offset and default of lag and lead are those of the row itself.
        own = (
            [use for each in arguments(node)[1:] for use in self.uses(each, bound, star)]
            if function_name(node) in ("lag", "lead")
            else []
        )
        if own:
            found = self.uses({**node, "arguments": node["arguments"][:1]}, bound, star)
            return found + own
        if self.counted and not any(use.way == "value" for use in found):
            found.append(Use(self.counted))
        return [replace(use, within=(node, *use.within)) for use in found]

    def requiring(self, way: Way) -> "Scope":
        """This scope, for analysing a condition that its rows must meet."""
        return replace(self, condition=way)

    def equate(self, one: Sequence[Use], other: Sequence[Use]) -> None:
        """Note that the present condition makes two values equal. In EXISTS or LATERAL, that holds outside too."""
        assert self.condition is not None
        leaves, scope = list(self.leaves), self
        while scope.outer and scope.outer.condition and not scope.outer.is_negated:
            scope = scope.outer
            leaves += scope.leaves
        equate(one, other, leaves, self.condition)

    def uses_or_aliases(self, node: Tree | None) -> list[Use]:
        """Behind the select list, a name that is both a column and an alias may be either."""
        names = (each["column_names"] for each in nodes.own_nodes([node]) if "column_names" in each)
        both = [name[0].lower() for name in names if len(name) == 1 and name[0].lower() in self.aliases]
        return self.uses(node) + uses_of(self.aliases[name] for name in both)

    @property
    def _open(self) -> list[FromItem]:
        return [leaf for leaf in self.leaves if leaf.rest or any(each.name is None for each in leaf.outputs)]

    def everything(self) -> list[Use]:
        return [use for leaf in self.leaves for use in leaf.everything()]

    def resolve(self, names: Sequence[str], strict: bool = False) -> list[Use]:
        """A name that nothing is known to have may be in any relation whose columns are not all known."""
        candidates: list[list[Use]] = []
        for scope in self._outwards():
            if found := scope._known(names):
                return found + [use for uses in candidates for use in as_uncertain(uses)]
            candidates += [leaf.column(names[0]) for leaf in scope._open]
        if strict:
            return []
        if len(candidates) == 1:
            return candidates[0]
        return as_uncertain(
            use for uses in candidates or [each.everything() for each in self._outwards()] for use in uses
        )

    def _outwards(self) -> Iterator["Scope"]:
        yield self
        yield from self.outer._outwards() if self.outer else ()

    def _known(self, names: Sequence[str]) -> list[Use]:
        first = names[0].lower()
        for alias, column in pairwise(names[:4]):
            if found := [use for leaf in self._aliased(alias) for use in leaf.column(column)]:
                return found
        if matches := [uses for name, uses in self.visible if name and name.lower() == first]:
            return matches[0] if len(matches) == 1 else as_uncertain(use for uses in matches for use in uses)
        rivals = [use for leaf in self._open for use in as_uncertain(leaf.column(names[0]))]
        if first in self.aliases:
            return [Use(self.aliases[first]), *rivals]
        return [use for leaf in self._aliased(first) for use in leaf.everything()]

    def _aliased(self, alias: str) -> list[FromItem]:
        return [leaf for leaf in self.leaves if leaf.alias.lower() == alias.lower()]

    def expand(
        self, star: Tree, pattern: Tree | None = None
    ) -> tuple[list[Visible], Callable[[str], list[Use]] | None]:
        """The columns of a star, and the `rest` that it may have besides. `pattern` is `* LIKE ...` around it."""
        qualifier = star["relation_name"]
        leaves = self._aliased(qualifier) if qualifier else self.leaves
        if qualifier and not leaves:
            fields = self.resolve([qualifier])
            return [], lambda _: fields
        given = [(out.name, [Use(out)]) for leaf in leaves for out in leaf.outputs] if qualifier else self.visible
        columns = list(self._edited(star, given))
        if star["expr"] or pattern:
            columns = self._selected(pattern or {**nodes.star(), "columns": True, "expr": star["expr"]}, columns)
        rests = [leaf.rest for leaf in leaves if leaf.rest]
        if not rests:
            return columns, None
        return columns, lambda name: [replace(u, sure=u.sure and not rests[1:]) for rest in rests for u in rest(name)]

    def _edited(self, star: Tree, columns: Iterable[Visible]) -> Iterator[Visible]:
        replaced = {each["key"].lower(): each["value"] for each in star["replace_list"]}
        unseen = dict(replaced)
        for name, uses in columns:
            owner = uses[0].output.owner if uses else None
            own = {(table.lower(), (name or "").lower()) for table in ("", getattr(owner, "alias", ""))}
            excluded = [{"table": "", "column": each} for each in star["exclude_list"]] + star["qualified_exclude_list"]
            if any(_key(each) in own for each in excluded):
                continue
            renamed = next((each["value"] for each in star["rename_list"] if _key(each["key"]) in own), name)
            unseen.pop((name or "").lower(), None)
            yield renamed, self.uses(replaced[name.lower()]) if name and name.lower() in replaced else uses
        # These name columns that are not known yet.
        yield from ((name, self.uses(value)) for name, value in unseen.items())
        for each in star["rename_list"] if self._open else ():
            if not self._known([each["key"]["column"]]):
                yield each["value"], self.resolve([each["key"]["column"]])

    def _selected(self, selector: Tree, columns: list[Visible]) -> list[Visible]:
        """DuckDB applies the pattern, list or lambda to a row whose values are their columns' positions."""
        names = list(dict.fromkeys(name for name, _ in columns if name))
        nameless = [(name, as_uncertain(uses)) for name, uses in columns if name is None]
        plain = nodes.rewritten(
            nodes.named(selector, ""), lambda node: nodes.star() if node is not None and _is_bare_star(node) else None
        )
        try:
            with self.engine.scratch():
                row = self.engine.create_view(
                    f"SELECT {', '.join(f'{n} AS {ident(name)}' for n, name in enumerate(names))}"
                )
                [chosen] = self.engine.rows(render(self.engine, nodes.select([plain], nodes.table(row, ""))))
        except SqlError:
            return [(name, as_uncertain(uses)) for name, uses in columns]
        return [column for place in chosen for column in columns if column[0] == names[place]] + nameless


def _qualifier(node: Tree) -> list[str]:
    """What stands before the name of a function: a schema, or its first argument."""
    return node["qualified_name"]["path"][:-1] if node.get("class") == "FUNCTION" and "qualified_name" in node else []


def _is_bare_star(node: Tree) -> bool:
    return node.get("class") == "STAR" and not node.get("expr")


def _key(column: Tree) -> tuple[str, str]:
    return column["table"].lower(), column["column"].lower()


def _parts(node: Tree) -> Iterator[tuple[Way, Tree]]:
    ranked = function_name(node).replace("_", "").startswith(("argmin", "argmax", "minby", "maxby"))
    for key, value in node.items():
        if key == "order_bys" and function_name(node) in _WITHIN_GROUP:
            yield from (("value", each["expression"]) for each in value["orders"])
        elif key == "arguments" and ranked:
            yield from (("order" if place else "value", each) for place, each in enumerate(arguments(node)))
        elif isinstance(value, dict | list):
            yield from ((_WAYS.get(key, "value"), child) for child in children({key: value}))
