"""Splits a query into a tree of relations.

**Idea.** Every table, CTE and uncorrelated subquery becomes a relation, and leaves a slot in the query that read it:

    WITH big AS (SELECT * FROM orders WHERE amount > 100)
    SELECT DISTINCT customer FROM big WHERE customer IN (SELECT id FROM customers)

    SetOperation        DISTINCT
      SelectRelation    SELECT customer FROM <slot 0> WHERE customer IN (SELECT * FROM <slot 1>)
        SelectRelation  SELECT * FROM <slot 0> WHERE amount > 100
          InputRelation   orders
        SelectRelation  SELECT id FROM <slot 0>
          InputRelation   customers

A subquery counts as uncorrelated if DuckDB can bind it alone. A correlated one stays in the query around it, and its
tables become slots of that query.

**Invariant.** Each relation can be run alone, and gives the rows that it gives inside the whole query.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

from forge_dagster.core.errors import NotIncrementalError
from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.sql import nodes
from forge_dagster.sql.binding import apply_column_aliases, table_alias, table_key
from forge_dagster.sql.determinism import find_order_dependent
from forge_dagster.sql.engine import SqlError
from forge_dagster.sql.tree import (
    Tree,
    ctes,
    find_modifier,
    has_plain_distinct,
    is_query,
    is_recursive,
    parse,
    render,
    rewrite,
    walk,
    without_locations,
)
from forge_dagster.transforms.incremental import joins
from forge_dagster.transforms.incremental.limit import Limit, cut_positions
from forge_dagster.transforms.incremental.pivots import pivot_relation
from forge_dagster.transforms.incremental.relation import Relation, RelationContext
from forge_dagster.transforms.incremental.select import SelectRelation
from forge_dagster.transforms.incremental.set_operations import SetOperation
from forge_dagster.transforms.incremental.sort_columns import sort_columns
from forge_dagster.transforms.incremental.template import TableSlot, TemplateRelation, select_from_slot, slot_node

# Each table that changes makes a copy of its SELECT, so the work grows with the square of a query's size.
_MAX_TABLE_REFERENCES = 150
_MAX_TABLES_IN_FROM = 32
_MAX_TREE_NODES = 50_000
# A correlated subquery is analysed alone and again in its place, so each level of them doubles the work.
_MAX_ANALYSED_QUERIES = 500
_NO_CTES: Tree = {"cte_map": {"map": []}}


class _NamedRelation(NamedTuple):
    """An input or a CTE, with the column names that `WITH name(a, b)` gives it."""

    relation: Relation
    column_aliases: Sequence[str] = ()


#: What each table name means, in lower case. The values are functions, so that a CTE is analysed only if it is read.
#: None marks a recursive CTE while its own body is analysed, where its name has to stay as it is.
_Catalog = Mapping[str, Callable[[], _NamedRelation] | None]


def build_relation(context: RelationContext, query: str, inputs: Mapping[str, Relation]) -> Relation:
    """Return the relation of a whole query. Raise NotIncrementalError if its parts cannot be run separately."""
    engine = context.engine
    if (tree := parse(engine, query)) is None:
        raise NotIncrementalError("a PIVOT whose columns come from the data")
    if _is_too_large(tree):
        raise NotIncrementalError("the size of its query")
    if has_collation(tree):
        raise NotIncrementalError("COLLATE")
    if _has_sorted_subquery(tree):
        if any(find_order_dependent(tree)):
            raise NotIncrementalError("a function that relies on the order of a subquery")
        if any(map(_takes_rows_as_they_come, walk(tree))):
            raise NotIncrementalError("a LIMIT, DISTINCT ON or POSITIONAL JOIN that relies on the order of a subquery")
    with sql_errors_as_obstacles():
        if without_locations(parse(engine, render(engine, tree))) != without_locations(tree):
            raise NotIncrementalError("syntax that DuckDB does not write back as it read it")
        catalog = {name.lower(): partial(_NamedRelation, relation) for name, relation in inputs.items()}
        return _query_relation(context, tree, catalog)


def _is_too_large(tree: Tree) -> bool:
    tables = 0
    for number, node in enumerate(walk(tree)):
        tables += node.get("type") == "BASE_TABLE"
        is_wide = "from_table" in node and len(list(joins.leaves(node["from_table"]))) > _MAX_TABLES_IN_FROM
        if is_wide or tables > _MAX_TABLE_REFERENCES or number > _MAX_TREE_NODES:
            return True
    return False


def has_collation(tree: Tree) -> bool:
    return any(node.get("class") == "COLLATE" or node.get("type_name", "").upper() == "COLLATE" for node in walk(tree))


def _has_sorted_subquery(tree: Tree) -> bool:
    return any(node is not tree and find_modifier(node, "ORDER") for node in walk(tree))


def _takes_rows_as_they_come(node: Tree) -> bool:
    takes_first = find_modifier(node, "LIMIT") or (find_modifier(node, "DISTINCT") and not has_plain_distinct(node))
    return bool(takes_first and not find_modifier(node, "ORDER")) or node.get("ref_type") == "POSITIONAL"


@contextmanager
def sql_errors_as_obstacles() -> Iterator[None]:
    """Turn an SqlError into NotIncrementalError. The whole query is valid, so the error comes from splitting it."""
    try:
        yield
    except SqlError as error:
        cause = error.problems[0].message.rstrip(".")
        if "nesting depth" in cause:
            raise NotIncrementalError("the depth of its query") from None
        raise NotIncrementalError(f"a subquery that does not stand alone ({cause})") from None


def _query_relation(context: RelationContext, tree: Tree, catalog: _Catalog) -> Relation:
    """Return the relation of a query or subquery. Raise SqlError if it is correlated."""
    context.analysed_queries += 1
    if context.analysed_queries > _MAX_ANALYSED_QUERIES:
        raise NotIncrementalError("the size of its query")
    catalog, tree = _with_ctes(context, tree, catalog), {**tree, **_NO_CTES}
    builder = _TemplateBuilder(context)
    relation: Relation
    if find_modifier(tree, "LIMIT"):
        relation = _limit_relation(context, tree, catalog) or TemplateRelation(
            context, builder.build(tree, catalog), builder.slots, "LIMIT"
        )
    elif tree["type"] == "SET_OPERATION_NODE":
        children = [_query_relation(context, child, catalog) for child in tree["children"]]
        relation = SetOperation(context, _set_operator(tree), children)
    elif has_plain_distinct(tree):
        relation = SetOperation(context, "UNION", [_query_relation(context, {**tree, "modifiers": []}, catalog)])
    else:
        template = builder.build(tree, catalog)
        if obstacle := joins.find_obstacle(template["from_table"]):
            relation = TemplateRelation(context, template, builder.slots, obstacle)
        else:
            relation = SelectRelation(context, template, builder.slots)
    return _bound(relation)


def _bound(relation: Relation) -> Relation:
    """Let DuckDB bind a relation, which raises SqlError if it is correlated."""
    _ = relation.columns
    return relation


def _limit_relation(context: RelationContext, tree: Tree, catalog: _Catalog) -> Limit | None:
    """Split a query into its ORDER BY and LIMIT, and the rest. Return None if its sorting is in doubt."""
    limit, order, distinct = (find_modifier(tree, kind) for kind in ("LIMIT", "ORDER", "DISTINCT"))
    assert limit is not None
    if (cuts := cut_positions(context.engine, limit)) is None:
        return None
    # DISTINCT ON takes the first row in the order of ORDER BY.
    modifiers = [distinct] if has_plain_distinct(tree) else [distinct, order] if distinct else []
    child = _query_relation(context, {**tree, "modifiers": list(filter(None, modifiers))}, catalog)
    width = len(child.columns)
    if (found := sort_columns(child, order["orders"] if order else [])) is None:
        return None
    child, order_by = found
    return Limit(context, tree, child, width, order_by, cuts)


def _set_operator(tree: Tree) -> str:
    operator: str = tree["setop_type"].removesuffix("_BY_NAME")
    if tree["setop_all"]:
        operator += " ALL"
    if tree["setop_type"].endswith("_BY_NAME"):
        operator += " BY NAME"
    return operator


def _with_ctes(context: RelationContext, tree: Tree, catalog: _Catalog) -> _Catalog:
    """Add a query's own CTEs to the catalog. Each sees those before it."""
    for name, cte in ctes(tree):
        catalog = {**catalog, name: cache(partial(_cte_relation, context, name, cte, catalog))}
    return catalog


def _cte_relation(context: RelationContext, name: str, cte: Tree, catalog: _Catalog) -> _NamedRelation:
    if not is_recursive(cte):
        return _NamedRelation(_query_relation(context, cte["query_node"], catalog), cte["aliases"])
    # A recursive CTE cannot be split. Its template is `WITH RECURSIVE name AS (...) SELECT * FROM name`.
    builder = _TemplateBuilder(context)
    body = builder.build(cte["query_node"], {**catalog, name: None})
    # The name is set afterwards, because `nodes.table` would split it at a dot.
    query = nodes.select_all({**nodes.table("_", ""), "table_name": name, "qualified_name": {"path": [name]}})
    query["cte_map"] = {"map": [{"key": name, "value": {**cte, "query_node": body}}]}
    return _NamedRelation(TemplateRelation(context, query, builder.slots, "a recursive CTE"))


class _TemplateBuilder:
    """Replaces the tables and uncorrelated subqueries of one query by slots, which it collects in `slots`."""

    def __init__(self, context: RelationContext) -> None:
        self._context = context
        self.slots: list[TableSlot] = []

    def build(self, query: Tree, catalog: _Catalog) -> Tree:
        """Return the template of a query. It has no WITH clause, since the CTEs that it reads are slots too."""
        catalog = _with_ctes(self._context, query, catalog)
        return {key: self._rewrite(value, catalog) for key, value in {**query, **_NO_CTES}.items()}

    def _rewrite(self, value: Tree | None, catalog: _Catalog) -> Tree | None:
        rewritten: Tree | None = rewrite(value, lambda node: self._replacement(node, catalog))
        return rewritten

    def _replacement(self, node: Tree, catalog: _Catalog) -> Tree | None:
        kind = node.get("type")
        if kind == "BASE_TABLE":
            return self._replace_table(node, catalog)
        if kind == "JOIN" and node["is_implicit"]:
            # Write a comma as CROSS JOIN, because it binds less tightly than a join that may be put around it later.
            return self._rewrite({**node, "is_implicit": False}, catalog)
        if kind == "PIVOT":
            return self._replace_pivot(node, catalog)
        if kind == "SUBQUERY":
            return self._replace_subquery(node, catalog)
        if is_query(node):
            return self.build(node, catalog)
        return None

    def _replace_table(self, node: Tree, catalog: _Catalog) -> Tree:
        find = catalog[table_key(node)]
        if find is None:
            return node
        relation, cte_aliases = find()
        column_aliases = apply_column_aliases(node["column_name_alias"], cte_aliases)
        return slot_node(self._add_slot(relation, table_alias(node), column_aliases))

    def _replace_pivot(self, node: Tree, catalog: _Catalog) -> Tree | None:
        """Return None for a PIVOT or UNPIVOT that has to stay in place."""
        if None in catalog.values():
            return None
        builder = _TemplateBuilder(self._context)
        pivot = {key: builder._rewrite(value, catalog) for key, value in node.items()}
        try:
            relation = _bound(pivot_relation(self._context, pivot, builder.slots))
        except SqlError:
            return None
        return slot_node(self._add_slot(relation, node["alias"], node["column_name_alias"]))

    def _replace_subquery(self, node: Tree, catalog: _Catalog) -> Tree | None:
        """Return None for a subquery that has to stay in place."""
        is_inside_recursion = None in catalog.values()
        if is_inside_recursion:
            return None
        try:
            relation = _query_relation(self._context, node["subquery"]["node"], catalog)
        except SqlError:
            return None
        is_in_from_clause = "class" not in node
        if is_in_from_clause:
            return slot_node(self._add_slot(relation, node["alias"], node["column_name_alias"]))
        query = select_from_slot(self._add_slot(relation, "", []))
        # The child is the x of `x IN (...)`.
        return {**node, "child": self._rewrite(node.get("child"), catalog), "subquery": {"node": query}}

    def _add_slot(self, relation: Relation, alias: str, column_aliases: Sequence[str]) -> int:
        index = len(self.slots)
        self.slots.append(TableSlot(relation, alias or f"{INTERNAL_PREFIX}slot{index}", column_aliases))
        return index
