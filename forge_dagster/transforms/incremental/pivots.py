"""The relations of PIVOT and UNPIVOT.

UNPIVOT treats each row on its own, so it is run on the added and on the removed rows.

PIVOT is a GROUP BY whose groups are then spread over columns. Written that way, its groups can be stored (see
`stages`), and only the spreading is run again:

    before:  PIVOT sales ON year IN (2024, 2025) USING sum(amount) GROUP BY city
    after:   PIVOT (SELECT city, year AS key0, sum(amount) AS key1 FROM sales GROUP BY city, year)
             ON key0 IN (2024, 2025) USING any_value(key1) GROUP BY city
"""

from collections.abc import Sequence

from forge_dagster.core.tables import WEIGHT
from forge_dagster.sql import changes, nodes
from forge_dagster.sql.binding import name_parts
from forge_dagster.sql.engine import empty_table_sql
from forge_dagster.sql.functions import name_set
from forge_dagster.sql.tree import Tree, function_name
from forge_dagster.transforms.incremental.relation import Relation, RelationContext, key_column
from forge_dagster.transforms.incremental.select import SelectRelation
from forge_dagster.transforms.incremental.template import TableSlot, TemplateRelation, slot_node

#: An empty cell of a PIVOT has the value of its aggregate over no rows. That is 0 for these, and NULL for the next.
COUNTS = name_set("count count_star")
NULL_WHEN_EMPTY = name_set("avg bool_and bool_or max mean median min stddev stddev_pop stddev_samp sum variance")


class Unpivot(TemplateRelation):
    """An UNPIVOT of one slot."""

    def _change_sql(self) -> str:
        source = self.slots[0].relation
        # A table of changed rows may have further columns, which UNPIVOT would pass on.
        terms = [
            changes.weighted_sql(self.with_column_names(self.sql(self.tree, {0: source.own_columns(rows)})), sign)
            for sign, rows in source.signed_rows
        ]
        return changes.net_sql(terms, self.columns) if terms else empty_table_sql({**self.columns, WEIGHT: "BIGINT"})


def pivot_relation(context: RelationContext, pivot: Tree, slots: Sequence[TableSlot]) -> Relation:
    """Return the relation of a PIVOT or UNPIVOT, given as a member of a FROM clause in which tables are slots."""
    query = nodes.select_all({**pivot, "alias": "", "column_name_alias": []})
    whole = TemplateRelation(context, query, slots, "PIVOT or UNPIVOT")
    if pivot["source"]["type"] != "SLOT" or len(slots) > 1:
        return whole
    if pivot["unpivot_names"]:
        return Unpivot(context, query, slots)
    aggregates = pivot["aggregates"] or [nodes.call("count_star")]
    if not all(function_name(call) in COUNTS | NULL_WHEN_EMPTY for call in aggregates):
        return whole
    spread = _over_groups(context, query["from_table"], slots[0], aggregates)
    if list(spread.columns.values()) != list(whole.columns.values()):
        return whole
    spread.rename_columns(whole.columns)
    return spread


def _over_groups(context: RelationContext, pivot: Tree, source: TableSlot, aggregates: Sequence[Tree]) -> Relation:
    """Rewrite a PIVOT as in this module's example. Its columns may get other names."""
    spread_by = [expression for entry in pivot["pivots"] for expression in entry["pivot_expressions"]]
    named = name_parts([*spread_by, *aggregates])
    groups = pivot["groups"] or [name for name in source.columns if name not in named]
    items = [*(nodes.column(name) for name in groups), *spread_by, *aggregates]
    stored = iter(nodes.column(key_column(index)) for index in range(len(groups), len(items)))
    aliased = [nodes.with_alias(item, key_column(index)) for index, item in enumerate(items)]
    grouped = nodes.group_by_first(nodes.select(aliased, slot_node(0)), len(groups) + len(spread_by))
    pivots = [
        {**entry, "pivot_expressions": [next(stored) for _ in entry["pivot_expressions"]]} for entry in pivot["pivots"]
    ]
    cells = [_cell(call, next(stored)) for call in aggregates]
    kept = [key_column(index) for index in range(len(groups))]
    query = nodes.select_all({**pivot, "pivots": pivots, "aggregates": cells, "groups": kept})
    slot = TableSlot(SelectRelation(context, grouped, [source]), source.alias)
    return TemplateRelation(context, query, [slot], "PIVOT or UNPIVOT")


def _cell(aggregate: Tree, stored: Tree) -> Tree:
    value = nodes.call("any_value", stored)
    return nodes.coalesce(value, nodes.constant("INTEGER", "0")) if function_name(aggregate) in COUNTS else value
