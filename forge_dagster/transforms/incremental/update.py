"""Brings the stored result of a query up to date with the changes of its inputs.

It takes the first of three ways that fits the query:

1. For a GROUP BY of exact sums, counts, minima and maxima, add the change to the stored totals (`running_totals`).
2. If the keys of the changed result rows are known, compute the new rows of these keys, and replace the stored ones.
   No old result rows have to be computed for that. The latest row of each key may need no old rows at all (`top_rows`).
3. Otherwise compute the change of the whole query, and apply it to the stored rows.
"""

import re
from collections.abc import Mapping

from forge_dagster.core.errors import NotIncrementalError
from forge_dagster.core.quoting import idents
from forge_dagster.core.tables import WEIGHT, TableState
from forge_dagster.sql.writer import TINY_TABLE_ROWS, TableWriter, cast_columns_sql
from forge_dagster.transforms.incremental.analysis import build_relation, sql_errors_as_obstacles
from forge_dagster.transforms.incremental.relation import InputRelation, KeySet, RelationContext
from forge_dagster.transforms.incremental.running_totals import RunningTotals
from forge_dagster.transforms.incremental.top_rows import TopRows


class IncrementalUpdate:
    """The plan for updating one query's result.

    Making the plan reads no rows. `apply` raises NotIncrementalError for an obstacle in the data, such as a tie.
    """

    def __init__(self, context: RelationContext, query: str, inputs: Mapping[str, InputRelation]) -> None:
        self._context = context
        self.root = build_relation(context, query, inputs)
        with sql_errors_as_obstacles():
            self.totals = RunningTotals.from_relation(self.root)
            #: The construct in the query that rules the update out, if there is one.
            self.obstacle = self._find_obstacle()

    def _find_obstacle(self) -> str | None:
        if not self.root.has_changed:
            return None
        if obstacle := next((self.totals or self.root).obstacles(), None):
            return obstacle
        # Two variants may be equal, print alike and still hold different types, so a change between them is invisible.
        for relation in self.root.descendants():
            is_changed_subquery = relation.has_changed and not isinstance(relation, InputRelation)
            if is_changed_subquery and any(re.search(r"\bVARIANT\b", type_) for type_ in relation.columns.values()):
                return "a VARIANT column in a subquery"
        return None

    def apply(self, writer: TableWriter, previous: TableState, may_rewrite: bool) -> TableState:
        """Stage the state that follows `previous`. Its columns are the query's, under any names.

        With `may_rewrite`, a tiny table is written anew, where a larger one gets further files.
        """
        root, engine = self.root, self._context.engine
        if self.obstacle:
            raise NotIncrementalError(self.obstacle)
        if not root.has_changed:
            return previous
        stored_names = dict(zip(root.columns, previous.columns, strict=True))

        types = {**dict(zip(previous.columns, root.columns.values(), strict=True)), WEIGHT: "BIGINT"}

        def as_stored(rows: str, *columns: str) -> str:
            return cast_columns_sql(f"FROM ({rows}) t({idents(columns)})", [(name, types[name]) for name in columns])

        def stored_keys(keys: KeySet) -> tuple[str, list[str]]:
            names = [stored_names[name] for name in keys.columns]
            return f"({as_stored(keys.rows, *names)})", names

        if self.totals:
            keys, rows = self.totals.update(root.with_column_names(engine.scan(previous)))
            if keys is None:
                return writer.rewrite(f"FROM ({rows}) t({idents(previous.columns)})", previous)
        elif keys := root.changed_keys():
            self._context.checks_ties = False
            if top_rows := TopRows.from_relation(root):
                found = writer.find_rows(previous, *stored_keys(keys))
                rows = top_rows.rows(keys, root.with_column_names(f"SELECT {idents(previous.columns)} FROM {found}"))
                return writer.replace_rows(previous, found, as_stored(rows, *previous.columns))
            rows = root.rows_with_keys("new", keys)
        else:
            return writer.apply_change(previous, as_stored(root.change, *previous.columns, WEIGHT))
        write = writer.rewrite_keys if may_rewrite and previous.rows <= TINY_TABLE_ROWS else writer.replace_keys
        return write(previous, *stored_keys(keys), as_stored(rows, *previous.columns))
