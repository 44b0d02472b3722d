"""Brings the stored result of a query up to date with the changes of its inputs.

It takes the first of three ways that fits the query:

1. For a GROUP BY of exact sums and counts, add the change to the stored totals (`running_totals`).
2. If the keys of the changed result rows are known, compute the new rows of these keys, and replace the stored ones.
   No old result rows have to be computed for that.
3. Otherwise compute the change of the whole query, and apply it to the stored rows.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from forge_dagster.core.errors import NotIncrementalError
from forge_dagster.core.quoting import idents
from forge_dagster.core.tables import WEIGHT, TableState
from forge_dagster.sql import changes
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.writer import TableWriter, cast_to_stored_sql
from forge_dagster.transforms.incremental.analysis import build_relation, sql_errors_as_obstacles
from forge_dagster.transforms.incremental.relation import InputRelation, RelationContext
from forge_dagster.transforms.incremental.running_totals import RunningTotals


@dataclass(frozen=True)
class InputVersions:
    """Queries for an input's rows as of the last build, and for its rows now."""

    old: str
    new: str
    #: Returns a query for the net change between the two. None if the input has not changed.
    change: Callable[[], str] | None


class IncrementalUpdate:
    """The plan for updating one query's result.

    Making the plan reads no rows, and raises NotIncrementalError for an obstacle in the query. `apply` raises it for
    an obstacle in the data, such as a tie.
    """

    def __init__(self, engine: Engine, query: str, inputs: Mapping[str, InputVersions]) -> None:
        self._engine = engine
        self._context = RelationContext(engine)
        relations = {
            name: InputRelation(self._context, versions.old, versions.new, versions.change)
            for name, versions in inputs.items()
        }
        self._root = build_relation(self._context, query, relations)
        with sql_errors_as_obstacles():
            self._totals = RunningTotals.from_relation(self._root)
            obstacle = self._find_obstacle()
        if obstacle:
            raise NotIncrementalError(obstacle)

    def _find_obstacle(self) -> str | None:
        if not self._root.has_changed:
            return None
        # Running totals need no keys, so only their FROM and WHERE clauses can be in the way.
        obstacles = self._totals.select.change_terms.obstacles() if self._totals else self._root.obstacles()
        if obstacle := next(obstacles, None):
            return obstacle
        # Two variants may be equal, print alike and still hold different types, so a change between them is invisible.
        for relation in self._root.descendants():
            is_changed_subquery = relation.has_changed and not isinstance(relation, InputRelation)
            if is_changed_subquery and any(re.search(r"\bVARIANT\b", type_) for type_ in relation.columns.values()):
                return "a VARIANT column in a subquery"
        return None

    def apply(self, writer: TableWriter, previous: TableState, types: list[str]) -> TableState:
        """Stage the state that follows `previous`. `types` are the column types of the user's unsplit query."""
        root, engine = self._root, self._engine
        if not root.has_changed:
            return previous
        if list(root.columns.values()) != types:
            raise NotIncrementalError("a subquery whose types depend on the query around it")
        stored_names = dict(zip(root.columns, previous.columns, strict=True))

        def as_stored(rows: str, *columns: str) -> str:
            return cast_to_stored_sql(engine, f"FROM ({rows}) t({idents(columns)})")

        if self._totals:
            keys, rows = self._totals.update(root.with_column_names(engine.scan(previous)))
            if keys is None:
                new_row = as_stored(rows, *previous.columns)
                change = changes.difference_sql(engine.scan(previous), new_row, previous.columns)
                return writer.apply_change(previous, change)
        elif keys := root.changed_keys():
            self._context.checks_ties = False
            rows = root.rows_with_keys("new", keys)
        else:
            return writer.apply_change(previous, as_stored(root.change, *previous.columns, WEIGHT))
        key_names = [stored_names[name] for name in keys.columns]
        key_values = as_stored(keys.rows, *key_names)
        return writer.replace_keys(previous, f"({key_values})", key_names, as_stored(rows, *previous.columns))
