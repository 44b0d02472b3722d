"""Updates the first rows of each key from the stored ones and the added ones, without reading the keys' other rows.

**Idea.** A row that lost to the stored rows still loses after more rows have come:

    before:  SELECT * FROM events QUALIFY row_number() OVER (PARTITION BY id ORDER BY at DESC) = 1
    after:   SELECT * FROM (<stored rows of the changed ids> UNION ALL <added events>) QUALIFY ...

**Invariant.** That holds only while the stored rows stay. A key that loses one is computed again from all its rows.
"""

from dataclasses import dataclass
from typing import Self

from forge_dagster.core.datatypes import storable_type
from forge_dagster.core.quoting import equal_on, ident, idents
from forge_dagster.sql import nodes
from forge_dagster.sql.binding import is_dot_call, select_position
from forge_dagster.sql.functions import UNNESTING_MACROS
from forge_dagster.sql.tree import Tree, find_modifier, function_name, is_query, is_window, walk
from forge_dagster.transforms.incremental.relation import KeySet, Relation
from forge_dagster.transforms.incremental.select import SelectRelation


@dataclass(frozen=True)
class TopRows:
    """A SELECT that keeps the first rows of each key of one table, and shows all columns that it needs to do so."""

    select: SelectRelation
    #: Maps each column of the table that the SELECT passes on to its own name for it.
    passed_on: dict[str, str]

    @classmethod
    def from_relation(cls, relation: Relation) -> Self | None:
        """Return None unless the relation is such a SELECT."""
        if not isinstance(relation, SelectRelation) or not _keeps_first_rows(relation):
            return None
        tree, scope, expressions = relation.tree, relation.scope, relation.output_expressions
        has_subquery = any(is_query(node) for node in walk(tree) if node is not tree)
        if relation.source["type"] != "SLOT" or relation.slots[0].column_aliases or has_subquery:
            return None
        passed_on = {column[1]: name for name, each in expressions.items() if (column := scope.column_of(each))}
        needed = [*expressions.values(), *filter(None, [tree["qualify"]]), *tree["modifiers"]]
        for node in (node for clause in needed for node in walk(clause)):
            if node.get("class") in ("STAR", "LAMBDA", "POSITIONAL_REFERENCE") or is_dot_call(node):
                return None
            if function_name(node) in UNNESTING_MACROS:
                return None
            if node.get("class") == "COLUMN_REF" and (scope.column_of(node) or (0, ""))[1] not in passed_on:
                return None
        # A value that is stored in another type, as an enum is, would be compared differently.
        has_same_types = all(storable_type(type_) == type_ for type_ in relation.columns.values())
        return cls(relation, passed_on) if has_same_types and list(expressions) == list(relation.columns) else None

    def rows(self, keys: KeySet, stored_rows: str) -> str:
        """Return a query for the new rows of the changed keys. `stored_rows` has their old ones, in its own columns."""
        select, engine = self.select, self.select.engine
        signed = dict(select.slots[0].relation.signed_rows)
        items = [f"{ident(name)} AS {ident(own)}" for own, name in self.passed_on.items()]
        stored = f"SELECT {', '.join(items)} FROM ({stored_rows})"
        candidates = f"{stored} UNION ALL FROM ({self._filtered(signed[1])})" if 1 in signed else stored
        rows = select.with_column_names(select.sql(self._without_where, {0: candidates}))
        if -1 not in signed:
            return rows
        is_removed = " AND ".join(
            f"s.{ident(name)} IS NOT DISTINCT FROM r.{ident(own)}" for own, name in self.passed_on.items()
        )
        lost = f"SELECT {idents(keys.columns, 's')} FROM ({stored_rows}) s SEMI JOIN ({signed[-1]}) r ON {is_removed}"
        lost_keys = KeySet.from_queries(engine, list(keys.columns), [lost])
        if not engine.exists(lost_keys.rows):
            return rows
        others = f"SELECT r.* FROM ({rows}) r ANTI JOIN ({lost_keys.rows}) k ON {equal_on(keys.columns, 'r', 'k')}"
        return f"{others} UNION ALL FROM ({select.rows_with_keys('new', lost_keys)})"

    def _filtered(self, rows: str) -> str:
        """Return the columns that are passed on, of those rows of the table that meet WHERE."""
        select, where = self.select, self.select.tree["where_clause"]
        items = [nodes.column(select.slots[0].alias, name) for name in self.passed_on]
        return select.sql(nodes.select(items, select.source, where and select.scope.inline_aliases(where)), {0: rows})

    @property
    def _without_where(self) -> Tree:
        # A star would now give fewer columns. The aliases stay, since ORDER BY and DISTINCT ON may mean them.
        items = [nodes.with_alias(expression, name) for name, expression in self.select.output_expressions.items()]
        return {**self.select.tree, "select_list": items, "where_clause": None}


def _keeps_first_rows(select: SelectRelation) -> bool:
    """Return whether a SELECT combines rows only through DISTINCT ON, or through `QUALIFY row_number() ... <= n`."""
    grouping, qualify = select.grouping, select.tree["qualify"]
    if grouping.is_grouped:
        return False
    if find_modifier(select.tree, "DISTINCT"):
        return not grouping.windows
    if not qualify or qualify["class"] != "COMPARISON" or len(grouping.windows) != 1:
        return False
    window, bound = qualify["left"], select_position(qualify["right"])
    is_ranking = is_window(window) and function_name(window) in ("row_number", "rank", "dense_rank")
    is_prefix = qualify["type"] in ("COMPARE_LESSTHAN", "COMPARE_LESSTHANOREQUALTO")
    is_first = qualify["type"] == "COMPARE_EQUAL" and bound == 1
    return is_ranking and not window["arg_orders"] and bound is not None and (is_prefix or is_first)
