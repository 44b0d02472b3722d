"""The relation of `ORDER BY ... LIMIT`, which sorts and cuts the rows of the same query without these clauses.

    before:  SELECT name FROM players ORDER BY score DESC LIMIT 10
    child:   SELECT name, score AS key0 FROM players
    Limit:   SELECT name FROM <child> ORDER BY key0 DESC LIMIT 10

It has no change of its own. If its child's rows are stored (see `stages`), it is cheap to run again.
"""

from collections.abc import Iterator, Sequence

from forge_dagster.core.errors import NotIncrementalError
from forge_dagster.core.quoting import ident, idents
from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.pipeline.slices import Version
from forge_dagster.sql import nodes
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.tree import Tree, is_query, render, walk
from forge_dagster.transforms.incremental.relation import Relation, RelationContext

_FIRST, _LAST = f"{INTERNAL_PREFIX}first", f"{INTERNAL_PREFIX}last"
_DIRECTIONS = {"ASCENDING": " ASC", "DESCENDING": " DESC"}
_NULL_ORDERS = {"NULLS FIRST": " NULLS FIRST", "NULLS LAST": " NULLS LAST"}


def cut_positions(engine: Engine, limit: Tree) -> tuple[int, int] | None:
    """Return after how many rows a LIMIT clause starts and stops taking rows. None unless both are constants."""
    if limit["limit_type"] != "ROW_COUNT" or not limit["limit"] or any(map(is_query, walk(limit))):
        return None
    bounds = [limit["offset"] or nodes.constant("INTEGER", "0"), limit["limit"]]
    [(offset, count)] = engine.rows(render(engine, nodes.select(bounds)))
    return (offset, offset + count) if isinstance(offset, int) and isinstance(count, int) else None


def sort_sql(orders: Sequence[Tree], columns: Sequence[str]) -> str:
    """Return an ORDER BY clause with the directions of these entries, over one column for each."""
    entries = [
        ident(column) + _DIRECTIONS.get(order["type"], "") + _NULL_ORDERS.get(order["null_order"], "")
        for order, column in zip(orders, columns, strict=True)
    ]
    return f"ORDER BY {', '.join(entries)}" if entries else ""


def _rows_at_cut_sql(rows: str, order_by: str, cuts: Sequence[int]) -> str:
    """Return the rows that tie with one on the other side of a cut, with the first and last position of their tie."""
    ranked = f"SELECT *, rank() OVER ({order_by}) AS {_FIRST}, count(*) OVER ({order_by}) AS {_LAST} FROM ({rows})"
    return f"FROM ({ranked}) WHERE {' OR '.join(f'({_FIRST} <= {cut} AND {cut} < {_LAST})' for cut in cuts)}"


def ties_at_cut_sql(rows: str, order_by: str, cuts: Sequence[int]) -> str:
    """Return a query that has a row if a LIMIT may take either of two different rows."""
    different_rows = f"SELECT DISTINCT * FROM ({_rows_at_cut_sql(rows, order_by, cuts)})"
    return f"SELECT 1 FROM ({different_rows}) GROUP BY {_FIRST} HAVING count(*) > 1"


class Limit(Relation):
    """Some of its child's rows. It has the child's first columns, while the others are only there to sort by."""

    def __init__(
        self, context: RelationContext, tree: Tree, child: Relation, width: int, order_by: str, cuts: tuple[int, int]
    ) -> None:
        super().__init__(context, [child])
        #: The whole query, which tells where it is in the user's file.
        self.tree = tree
        self.child = child
        self.is_sorted = bool(order_by)
        self._width = width
        self._order_by = order_by
        self._cuts = cuts

    def over(self, tables: Sequence[str]) -> str:
        start, stop = self._cuts
        columns = idents(list(self.child.columns)[: self._width])
        return f"SELECT {columns} FROM {tables[0]} {self._order_by} LIMIT {stop - start} OFFSET {start}"

    def own_obstacles(self) -> Iterator[str]:
        yield "LIMIT"

    def _change_sql(self) -> str:
        raise NotIncrementalError("LIMIT")

    def _check_own_ties(self, version: Version) -> None:
        engine, order_by, rows = self.engine, self._order_by, self.child.rows(version)
        # One row more than is needed shows whether there is a tie at all, without sorting the others.
        top = engine.materialize(f"{rows} {order_by} LIMIT {self._cuts[1] + 1}")
        has_tie = engine.exists(_rows_at_cut_sql(f"FROM {top}", order_by, self._cuts))
        if has_tie and engine.exists(ties_at_cut_sql(rows, order_by, self._cuts)):
            raise NotIncrementalError("ties in the order of LIMIT")
        self._views[version] = engine.create_view(self.over([top]))
