"""Checks on the data that a SELECT's ASOF JOINs and correlated subqueries have only one right answer.

    SELECT id, (SELECT status FROM events e WHERE e.order_id = o.id ORDER BY day DESC LIMIT 1) FROM orders o

If an order's last two events are of the same day, DuckDB may take either. Computed again, the old row could then
differ from the stored one. So the check looks for an order with such a tie:

    SELECT 1 FROM orders o WHERE EXISTS (<the events of o that share a day across the LIMIT, but not their status>)

`SelectRelation` does the same for the constructs of its own clauses, which `grouping` lists.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from forge_dagster.core.errors import NotIncrementalError
from forge_dagster.core.quoting import idents
from forge_dagster.sql import nodes
from forge_dagster.sql.lookalikes import discriminators
from forge_dagster.sql.tree import Tree, find_modifier, has_plain_distinct, is_query, walk
from forge_dagster.transforms.incremental import joins
from forge_dagster.transforms.incremental.grouping import Grouping
from forge_dagster.transforms.incremental.limit import cut_positions, sort_sql, ties_at_cut_sql
from forge_dagster.transforms.incremental.relation import key_column, key_columns
from forge_dagster.transforms.incremental.scope import SlotScope
from forge_dagster.transforms.incremental.template import SlotRows, TemplateRelation


def ties_sql(rows: str, rank: Sequence[str], columns: Mapping[str, str] | None = None) -> str:
    """Return a query that has a row if two different rows agree in the columns `rank`.

    Given the types of the `columns`, it also tells rows apart that are equal but not identical.
    """
    different_rows = f"SELECT DISTINCT {', '.join(['*', *discriminators(columns or {})])} FROM ({rows})"
    return f"SELECT 1 FROM ({different_rows}) GROUP BY ({idents(rank)}) HAVING count(*) > 1"


def with_key_columns(items: Sequence[Tree], expressions: Sequence[Tree]) -> list[Tree]:
    """Return a select list followed by some expressions, which get the names of key columns."""
    return [*items, *(nodes.with_alias(each, key_column(index)) for index, each in enumerate(expressions))]


def refuse_nested_ties(select: TemplateRelation, scope: SlotScope, slot_rows: SlotRows) -> None:
    """Raise NotIncrementalError if an ASOF JOIN or a correlated subquery has a choice among these rows."""
    source = select.tree["from_table"]
    for join in filter(joins.is_asof, joins.walk_joins(source)):
        _refuse_asof_ties(select, scope, join, slot_rows)
    for query in walk(select.tree):
        if is_query(query) and query is not select.tree and "whole_slot" not in query:
            for construct, ties in _subquery_ties(select, scope, query, slot_rows):
                outer_rows = select.sql(nodes.select([nodes.constant("INTEGER", "1")], source), slot_rows)
                if select.engine.exists(f"{outer_rows} WHERE EXISTS ({ties})"):
                    raise NotIncrementalError(f"ties in the order of {construct}")


def _refuse_asof_ties(select: TemplateRelation, scope: SlotScope, join: Tree, slot_rows: SlotRows) -> None:
    if join["right"]["type"] != "SLOT":
        raise NotIncrementalError("an ASOF JOIN with several tables on its right")
    compared = {name for _, name in joins.asof_columns(join, scope.column_of)}
    relation = select.slots[join["right"]["slot"]].relation
    all_rows = relation.with_column_names(select.sql(nodes.select_all(join["right"]), slot_rows))
    rows = f"SELECT {idents(relation.columns)} FROM ({all_rows})"
    if select.engine.exists(ties_sql(rows, sorted(compared), relation.columns)):
        raise NotIncrementalError("ties in the order of ASOF JOIN")


def _subquery_ties(
    select: TemplateRelation, outer: SlotScope, query: Tree, slot_rows: SlotRows
) -> Iterator[tuple[str, str]]:
    """Yield each construct of a correlated subquery that orders rows, with a correlated query for its ties."""
    limit = find_modifier(query, "LIMIT")
    if query["type"] != "SELECT_NODE":
        if limit:
            raise NotIncrementalError("LIMIT over a correlated set operation")
        return
    source = query["from_table"]
    if any(map(joins.is_asof, joins.walk_joins(source))):
        raise NotIncrementalError("an ASOF JOIN in a correlated subquery")
    names = [name for index in joins.leaf_slots(source, visible_only=True) for name in select.slots[index].columns]
    scope = replace(outer, tree=query, describe_source=lambda: names)
    grouping = Grouping(scope)

    def rows_sql(items: Sequence[Tree], expressions: Sequence[Tree], **clauses: object) -> str:
        tree = {**query, "select_list": with_key_columns(items, expressions), "modifiers": [], **clauses}
        return select.sql(tree, slot_rows)

    for tie_break in grouping.tie_breaks:
        if tie_break.values is None:
            items = query["select_list"] if grouping.is_grouped else [*query["select_list"], nodes.star()]
            rows = rows_sql(items, tie_break.rank, qualify=None)
        else:
            values = with_key_columns([], [*tie_break.rank, *tie_break.values])
            where = query["where_clause"] and scope.inline_aliases(query["where_clause"])
            rows = select.sql(nodes.select(values, source, where), slot_rows)
        yield tie_break.construct, ties_sql(rows, key_columns(len(tie_break.rank)))

    if limit and not _is_only_counted(select.tree, query):
        orders = (find_modifier(query, "ORDER") or {}).get("orders", [])
        sorted_by = [scope.resolve_entry(order["expression"], aliases_first=True) for order in orders]
        cuts = cut_positions(select.engine, limit)
        renames = any(item.get("replace_list") or item.get("rename_list") for item in query["select_list"])
        if cuts is None or None in sorted_by or renames or has_plain_distinct(query):
            raise NotIncrementalError("LIMIT in a correlated subquery")
        rows = rows_sql(query["select_list"], [each for each in sorted_by if each])
        yield "LIMIT", ties_at_cut_sql(rows, sort_sql(orders, key_columns(len(orders))), cuts)


def _is_only_counted(outer: Tree, query: Tree) -> bool:
    """Return whether a query is that of an EXISTS, to which it does not matter which rows it has."""
    return any(node.get("subquery_type") == "EXISTS" and node["subquery"]["node"] is query for node in walk(outer))
