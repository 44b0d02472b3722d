"""From a syntax tree to relations."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache

from forge_dagster.core.errors import NotIncrementalError
from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.sql import nodes
from forge_dagster.sql.determinism import find_order_dependent
from forge_dagster.sql.engine import SqlError
from forge_dagster.sql.tree import Tree, ctes, find_modifier, parse, render, table_name, walk, without_locations
from forge_dagster.transforms.incremental import joins
from forge_dagster.transforms.incremental.relation import Relation, RelationContext
from forge_dagster.transforms.incremental.select import SelectRelation
from forge_dagster.transforms.incremental.set_operations import SetOperation
from forge_dagster.transforms.incremental.template import TableSlot, TemplateRelation, placeholder

#: The relation that each name in lower case stands for, and new names for its columns. None is left as it is.
Names = Mapping[str, Callable[[], tuple[Relation, list[str]]] | None]
_NO_CTES: Tree = {"cte_map": {"map": []}}
#: The most table references in one query and in one FROM clause, and the most nodes in its syntax tree.
_MOST_TABLES, _MOST_JOINED, _MOST_NODES = 150, 32, 50_000
_MOST_QUERIES = 500


def build_relation(context: RelationContext, query: str, inputs: Mapping[str, Relation]) -> Relation:
    """Raises NotIncrementalError for a query whose parts cannot be run apart."""
    engine = context.engine
    if (tree := parse(engine, query)) is None:
        raise NotIncrementalError("PIVOT or UNPIVOT")
    if _is_too_large(tree):
        raise NotIncrementalError("the size of its query")
    if any(node.get("class") == "COLLATE" or node.get("type_name", "").upper() == "COLLATE" for node in walk(tree)):
        raise NotIncrementalError("COLLATE")
    sorts_below = any(
        node is not tree and find_modifier(node, "ORDER") and not find_modifier(node, "DISTINCT") for node in walk(tree)
    )
    if sorts_below and any(find_order_dependent(tree)):
        raise NotIncrementalError("a function that relies on the order of a subquery")
    with sql_errors_as_obstacles():
        if without_locations(parse(engine, render(engine, tree))) != without_locations(tree):
            raise NotIncrementalError("syntax that DuckDB does not write back as it read it")
        return _relation(context, tree, {name.lower(): lambda it=found: (it, []) for name, found in inputs.items()})


def _is_too_large(tree: Tree) -> bool:
    """Each table that changes makes a copy of its SELECT, so the work grows with the square of a query's size."""
    tables = 0
    for number, node in enumerate(walk(tree)):
        tables += node.get("type") == "BASE_TABLE"
        is_wide = "from_table" in node and len(list(joins.leaves(node["from_table"]))) > _MOST_JOINED
        if is_wide or tables > _MOST_TABLES or number > _MOST_NODES:
            return True
    return False


@contextmanager
def sql_errors_as_obstacles() -> Iterator[None]:
    try:
        yield
    except SqlError as error:
        cause = error.problems[0].message.rstrip(".")
        if "nesting depth" in cause:
            raise NotIncrementalError("the depth of its query") from None
        raise NotIncrementalError(f"a subquery that does not stand alone ({cause})") from None


def _relation(context: RelationContext, tree: Tree, names: Names) -> Relation:
    """Raises SqlError for a query that does not stand alone."""
    # A correlated subquery is analysed alone and again in its place, so each level of them doubles the work.
    context.analysed += 1
    if context.analysed > _MOST_QUERIES:
        raise NotIncrementalError("the size of its query")
    names, tree = _with_ctes(context, tree, names), {**tree, **_NO_CTES}
    distinct = find_modifier(tree, "DISTINCT")
    relation: Relation
    if find_modifier(tree, "LIMIT"):
        relation = _opaque(context, tree, names, "LIMIT")
    elif tree["type"] == "SET_OPERATION_NODE":
        kind, by_name, _ = tree["setop_type"].partition("_BY_NAME")
        operator = kind + " ALL" * tree["setop_all"] + " BY NAME" * bool(by_name)
        relation = SetOperation(context, operator, [_relation(context, child, names) for child in tree["children"]])
    elif distinct and not distinct["distinct_on_targets"]:
        relation = SetOperation(context, "UNION", [_relation(context, {**tree, "modifiers": []}, names)])
    elif obstacle := joins.obstacle(tree["from_table"]):
        relation = _opaque(context, tree, names, obstacle)
    else:
        cutter = _Cutter(context)
        relation = SelectRelation(context, cutter.cut(tree, names), cutter.slots)
    relation.view("new")
    return relation


def _opaque(context: RelationContext, tree: Tree, names: Names, obstacle: str) -> Relation:
    cutter = _Cutter(context)
    return TemplateRelation(context, cutter.cut(tree, names), cutter.slots, obstacle)


def _with_ctes(context: RelationContext, tree: Tree, names: Names) -> Names:
    for name, cte in ctes(tree):
        names = {**names, name: cache(lambda name=name, cte=cte, names=names: _cte(context, name, cte, names))}
    return names


def _cte(context: RelationContext, name: str, cte: Tree, names: Names) -> tuple[Relation, list[str]]:
    if cte["query_node"]["type"] != "RECURSIVE_CTE_NODE":
        return _relation(context, cte["query_node"], names), cte["aliases"]
    cutter = _Cutter(context)
    body = cutter.cut(cte["query_node"], {**names, name: None, f"recurring.{name}": None})
    whole = nodes.select(
        [nodes.star()], {**nodes.table("_", ""), "table_name": name, "qualified_name": {"path": [name]}}
    )
    whole["cte_map"] = {"map": [{"key": name, "value": {**cte, "query_node": body}}]}
    return TemplateRelation(context, whole, cutter.slots, "a recursive CTE"), []


class _Cutter:
    """Cuts the tables and self-contained subqueries out of one query. Correlated subqueries stay in it."""

    def __init__(self, context: RelationContext) -> None:
        self._context = context
        self.slots: list[TableSlot] = []

    def cut(self, query: Tree, names: Names) -> Tree:
        names = _with_ctes(self._context, query, names)
        cut: Tree = {
            key: nodes.rewritten(value, lambda node: self._rule(node, names))
            for key, value in {**query, **_NO_CTES}.items()
        }
        return cut

    def _rule(self, node: Tree, names: Names) -> Tree | None:
        kind = node.get("type")
        if kind == "BASE_TABLE":
            if (find := names[table_name(node).lower()]) is None:
                return node
            relation, renamed = find()
            aliases = [*node["column_name_alias"], *renamed[len(node["column_name_alias"]) :]]
            return self._slot(relation, node["alias"] or node["table_name"], aliases)
        if kind == "JOIN" and node["is_implicit"]:
            # A comma binds less tightly than the joins that may be put around it.
            explicit: Tree = nodes.rewritten({**node, "is_implicit": False}, lambda inner: self._rule(inner, names))
            return explicit
        if kind == "SUBQUERY" and (relation_or_none := self._standalone(node["subquery"]["node"], names)):
            if "class" not in node:
                return self._slot(relation_or_none, node["alias"], node["column_name_alias"])
            slot = self._slot(relation_or_none, "", [])
            whole = {**nodes.select([nodes.star()], slot), "whole": slot["slot"]}
            child = nodes.rewritten(node.get("child"), lambda inner: self._rule(inner, names))
            return {**node, "child": child, "subquery": {"node": whole}}
        return self.cut(node, names) if str(kind).endswith("_NODE") else None

    def _standalone(self, query: Tree, names: Names) -> Relation | None:
        if any(find is None for find in names.values()):
            return None
        try:
            return _relation(self._context, query, names)
        except SqlError:
            return None

    def _slot(self, relation: Relation, alias: str, column_aliases: list[str]) -> Tree:
        self.slots.append(TableSlot(relation, alias or f"{INTERNAL_PREFIX}slot{len(self.slots)}", column_aliases))
        return placeholder(len(self.slots) - 1)
