"""From a query's syntax tree to its relations. Where a name or a position is in doubt, every candidate counts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from forge_dagster.sql import nodes
from forge_dagster.sql.column_lineage import pivots, select_items
from forge_dagster.sql.column_lineage.edges import UNKNOWN_COLUMNS
from forge_dagster.sql.column_lineage.relations import (
    FromItem,
    OutputColumn,
    Relation,
    Select,
    SetOperation,
    Use,
    as_uncertain,
    used_for,
    uses_of,
)
from forge_dagster.sql.column_lineage.scope import Scope, Visible, is_aggregate
from forge_dagster.sql.engine import Engine, SqlError
from forge_dagster.sql.tree import Tree, arguments, function_name, render, table_name


def standalone_sql(engine: Engine, query: Tree, ctes: Sequence[Tree]) -> str:
    """A part of a query as SQL, with the CTEs that it can see."""
    for entries in reversed(ctes):
        query = {**nodes.select([nodes.star()], nodes.subquery(query)), "cte_map": entries}
    return render(engine, query)


@dataclass(frozen=True)
class QueryAnalyser:
    """`tables` has the relation for each name in lower case. `bind` makes the inputs known to the engine.

    With `has_rows`, they are bound to their data, which tells the columns of a PIVOT without a list of values.
    """

    engine: Engine
    tables: Mapping[str, Relation]
    bind: Callable[[], None]
    has_rows: bool = False
    ctes: tuple[Tree, ...] = ()
    _renamed: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def query(self, tree: Tree, outer: Scope | None = None) -> Relation:
        inner = self._with_ctes(tree, outer)
        if tree["type"] == "SELECT_NODE":
            return inner._select(tree, outer, self.ctes)
        relation = inner._recursion(tree, outer) if "cte_name" in tree else inner._combination(tree, outer, self.ctes)
        scope = self.scope(outer)
        scope.visible = [(output.name, [Use(output)]) for output in relation.outputs]
        scope.leaves.append(FromItem(relation, {}, "", ()))
        relation.rows.uses += select_items.modifier_uses(tree, relation, scope)
        return relation

    def scope(self, outer: Scope | None) -> Scope:
        return Scope(self.engine, self.query, outer)

    def names(self, relation: Relation) -> list[str] | None:
        """What DuckDB calls a relation's columns, if it binds."""
        if relation.query is not None:
            with suppress(SqlError):
                self.bind()
                return [
                    name for name, _ in self.engine.describe(standalone_sql(self.engine, relation.query, relation.ctes))
                ]
        return None

    def _with_ctes(self, tree: Tree, outer: Scope | None) -> "QueryAnalyser":
        inner, entries = self, tree.get("cte_map", {}).get("map", [])
        for number, entry in enumerate(entries, 1):
            relation = inner.query(entry["value"]["query_node"], outer)
            inner = replace(
                inner._naming(entry["key"], relation, entry["value"]["aliases"]),
                ctes=(*self.ctes, {"map": entries[:number]}),
            )
        return inner

    def _naming(self, name: str, relation: Relation, columns: Sequence[str]) -> "QueryAnalyser":
        key = name.lower()
        return replace(self, tables={**self.tables, key: relation}, _renamed={**self._renamed, key: columns})

    def _recursion(self, tree: Tree, outer: Scope | None) -> Relation:
        relation, first = Relation(), self.query(tree["left"], outer)
        _merge(relation, first)
        later = self._naming(tree["cte_name"], relation, tree["aliases"]).query(tree["right"], outer)
        _merge(relation, later)
        if not tree["union_all"] or tree["key_targets"]:
            relation.rows.uses += used_for("group", relation.everything())
        return relation

    def _combination(self, tree: Tree, outer: Scope | None, ctes: Sequence[Tree]) -> Relation:
        relation, kind = SetOperation(tree, ctes), tree["setop_type"]
        for number, child in enumerate(tree["children"]):
            part = self.query(child, outer)
            if number and kind == "EXCEPT":
                relation.rows.uses += [Use(part.rows), *used_for("filter", part.everything())]
            else:
                relation.places[part] = _merge(relation, part, by_name=kind == "UNION_BY_NAME")
        if not (tree["setop_all"] and kind.startswith("UNION")):
            relation.rows.uses += used_for("group" if kind.startswith("UNION") else "filter", relation.everything())
        return relation

    def _select(self, tree: Tree, outer: Scope | None, ctes: Sequence[Tree]) -> Select:
        block, scope = Select(tree, ctes), self.scope(outer)
        scope.visible = self._from(tree["from_table"], scope, block.rows)
        block.leaves, scope.counted = scope.leaves, block.counted
        grouping = self._select_list(block, scope, tree["select_list"])
        own = nodes.own_nodes([*tree["select_list"], tree.get("having"), tree.get("qualify"), *tree["modifiers"]])
        block.aggregates = bool(tree.get("group_expressions")) or any(map(is_aggregate, own))
        conditions = block.rows.uses
        conditions += used_for("filter", scope.requiring("filter").uses(tree["where_clause"]))
        for clause in ("having", "qualify"):
            conditions += used_for("filter", scope.requiring("filter").uses_or_aliases(tree.get(clause)))
        for expression in tree.get("group_expressions", ()):
            conditions += used_for("group", select_items.at_position(expression, block) or scope.uses(expression))
        if tree["aggregate_handling"] == "FORCE_AGGREGATES":
            block.aggregates = True
            conditions += used_for("group", grouping)
        conditions += select_items.modifier_uses(tree, block, scope)
        return block

    def _select_list(self, block: Select, scope: Scope, listed: Sequence[Tree]) -> list[Use]:
        """Adds the outputs, and returns what GROUP BY ALL would group by."""
        rests: list[select_items.Rest] = []
        spreading: list[OutputColumn] = []
        gathered: list[OutputColumn] = []
        grouping: list[Use] = []
        for item in listed:
            columns, rest = select_items.columns_of(item, scope)
            added = [block.add(name, uses) for name, uses in columns]
            if select_items.spreads(item, scope):
                spreading += added or [block.add(None, rest(UNKNOWN_COLUMNS) if rest else ())]
                block.rows.uses += used_for("join", uses_of(added))
            else:
                rests += [rest] if rest else []
            if item["alias"] and len(added) == 1:
                scope.aliases[item["alias"].lower()] = added[0]
            gathers = any(is_aggregate(node) or node.get("class") == "WINDOW" for node in nodes.own_nodes([item]))
            if gathers or any(use.output in gathered for output in added for use in output.uses):
                gathered += added
            else:
                grouping += uses_of(added) + (rest(UNKNOWN_COLUMNS) if rest else [])
        nameless = any(output.name is None for output in block.outputs)
        names = self.names(block) if (spreading or nameless) and not rests else None
        if names and len(spreading) == 1:
            place, extra = block.outputs.index(spreading[0]), len(names) - len(block.outputs)
            block.outputs[place:place] = [OutputColumn(block, None, spreading[0].uses) for _ in range(extra)]
        if names and len(names) == len(block.outputs):
            for output, name in zip(block.outputs, names, strict=True):
                output.name = name
        elif spreading:
            rests.append(lambda _: as_uncertain(uses_of(spreading)))
        if rests:
            block.rest = lambda name: [use for rest in rests for use in rest(name)]
        return grouping

    def _from(self, node: Tree, scope: Scope, rows: OutputColumn) -> list[Visible]:
        """Adds the leaves to the scope and the conditions to `rows`, and returns the columns that a star gives."""
        if node["type"] == "EMPTY":
            return []
        if node["type"] == "JOIN":
            return self._join(node, scope, rows)
        name = table_name(node).lower().removeprefix("recurring.") if node["type"] == "BASE_TABLE" else ""
        given, inherited = node.get("column_name_alias", []), self._renamed.get(name, ())
        alias = node.get("alias") or node.get("table_name") or function_name(node.get("function", {}))
        inner = self.tables[name] if name else self._source(node, scope)
        leaf = FromItem(inner, node, alias, [*given, *inherited[len(given) :]])
        scope.leaves.append(leaf)
        rows.uses.append(Use(leaf.rows))
        return [(output.name, [Use(output)]) for output in leaf.outputs]

    def _source(self, node: Tree, scope: Scope) -> Relation:
        if node["type"] == "SUBQUERY":
            return self.query(node["subquery"]["node"], replace(scope, leaves=list(scope.leaves), condition="join"))
        if node["type"] == "PIVOT":
            source, own = Select(nodes.select([nodes.star()], node["source"]), self.ctes), self.scope(scope.outer)
            own.visible = self._from(node["source"], own, source.rows)
            source.leaves = own.leaves
            self._select_list(source, own, source.query["select_list"] if source.query else [])
            if self.has_rows:
                pivots.list_values(self.engine, node, lambda query: standalone_sql(self.engine, query, self.ctes))
            return pivots.turned(node, source, own, self.names)
        relation = Relation()
        if node["type"] == "EXPRESSION_LIST":
            for place, cells in enumerate(zip(*node["values"], strict=True)):
                relation.add(f"col{place}", (use for cell in cells for use in scope.uses(cell)))
            return relation
        call = node.get("function", {})
        uses = [use for each in (arguments(call) if call else ()) for use in scope.uses(each)]
        relation.rows.uses += used_for("join", uses)
        for name in _generated(node):
            relation.add(name, uses)
        return relation

    def _join(self, node: Tree, scope: Scope, rows: OutputColumn) -> list[Visible]:
        before, count = scope.visible, len(scope.leaves)
        left = self._from(node["left"], scope, rows)
        scope.visible, middle = before + left, len(scope.leaves)
        right = self._from(node["right"], scope, rows)
        scope.visible = before + left + right
        is_anti = node["join_type"] == "ANTI"
        rows.uses += used_for("join", (scope if is_anti else scope.requiring("join")).uses(node["condition"]))
        sides = [
            replace(scope, outer=None, leaves=leaves, visible=visible)
            for leaves, visible in ((scope.leaves[count:middle], left), (scope.leaves[middle:], right))
        ]
        shared = [name.lower() for name in node["using_columns"]]
        if node["ref_type"] == "NATURAL":
            shared = [name for name in _lowered(left) if name in _lowered(right)]
            if any(leaf.rest for leaf in scope.leaves[count:]):
                rows.uses += used_for("join", as_uncertain(use for side in sides for use in side.everything()))
        merged = {}
        for name in shared:
            one, other = (side.resolve([name]) for side in sides)
            rows.uses += used_for("join", one + other)
            # The last column of an ASOF join is matched with the nearest value, and not with an equal one.
            is_equal = not is_anti and not (node["ref_type"] == "ASOF" and name == shared[-1])
            if is_equal:
                scope.requiring("join").equate(one, other)
            is_either = node["join_type"] == "FULL" or (node["join_type"] == "INNER" and is_equal)
            merged[name] = one + other if is_either else {"RIGHT": other}.get(node["join_type"], one)
        scope.visible = before
        if node["join_type"] in ("SEMI", "ANTI"):
            del scope.leaves[middle:]
            return left
        unseen: list[Visible] = [(name, uses) for name, uses in merged.items() if name not in _lowered(left)]
        kept = [(name, merged.get((name or "").lower(), uses)) for name, uses in left]
        return kept + unseen + [(name, uses) for name, uses in right if (name or "").lower() not in merged]


def _lowered(columns: Sequence[Visible]) -> list[str]:
    return [name.lower() for name, _ in columns if name]


def _generated(node: Tree) -> Iterator[str | None]:
    """The columns of a table function. One without a name stands for any number of them."""
    name, given = function_name(node.get("function", {})), node.get("column_name_alias", [])
    yield from given or [name if name in ("range", "generate_series", "unnest") else None]
    if name not in ("range", "generate_series", "unnest") and given:
        yield None
    if node.get("with_ordinality") == "WITH_ORDINALITY" and len(given) < 2:
        yield "ordinality"


def _merge(relation: Relation, part: Relation, by_name: bool = False) -> list[int | None]:
    """Let a part's rows flow into a set operation. Returns the position in the part of each output so far."""
    is_first, earlier = not relation.rows.uses, relation.rest
    relation.rows.uses.append(Use(part.rows))
    if is_first or by_name:
        for output in relation.outputs:
            output.uses += part.column(output.name) if output.name else as_uncertain(part.everything())
        places = [next((part.outputs.index(o) for o in part.named(each.name or "")), None) for each in relation.outputs]
        for place, output in enumerate(part.outputs):
            if place not in places:
                relation.add(output.name, [Use(output), *(earlier(output.name or UNKNOWN_COLUMNS) if earlier else ())])
                places.append(place)
        if rests := [rest for rest in (earlier, part.rest) if rest]:
            relation.rest = lambda name: [use for rest in rests for use in rest(name)]
        return places
    if earlier or part.rest or len(part.outputs) != len(relation.outputs):
        for output in relation.outputs:
            output.uses += as_uncertain(part.everything())
        relation.rest = earlier and (lambda name: earlier(name) + as_uncertain(part.everything()))
        return []
    for output, other in zip(relation.outputs, part.outputs, strict=True):
        output.uses.append(Use(other))
    return list(range(len(part.outputs)))
