"""Brings a stored result up to date with its inputs' changes."""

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
from forge_dagster.transforms.incremental.relation import InputRelation, Relation, RelationContext
from forge_dagster.transforms.incremental.running_totals import RunningTotals


@dataclass(frozen=True)
class InputVersions:
    """An input's rows before and after, and a way to its net change unless it has none."""

    old: str
    new: str
    change: Callable[[], str] | None


def _changes_a_variant(root: Relation) -> bool:
    """Nothing tells all variants apart: two may be equal and print alike, and yet hold values of other types."""
    moved = (each for each in root.descendants() if each.has_changed and not isinstance(each, InputRelation))
    return any(re.search(r"\bVARIANT\b", type_) for each in moved for type_ in each.columns.values())


class IncrementalUpdate:
    """Raises NotIncrementalError for a query whose change cannot be shown right. That much needs no data."""

    def __init__(self, engine: Engine, query: str, inputs: Mapping[str, InputVersions]) -> None:
        self._engine = engine
        self._context = RelationContext(engine)
        relations = {
            name: InputRelation(self._context, each.old, each.new, each.change) for name, each in inputs.items()
        }
        self._root = build_relation(self._context, query, relations)
        with sql_errors_as_obstacles():
            self._sums = RunningTotals.of(self._root)
            obstacles = self._sums.block.clauses.obstacles() if self._sums else self._root.obstacles()
            obstacle = next(obstacles, None) if self._root.has_changed else None
            if not obstacle and _changes_a_variant(self._root):
                obstacle = "a VARIANT column in a subquery"
        if obstacle:
            raise NotIncrementalError(obstacle)

    def apply(self, writer: TableWriter, previous: TableState, types: list[str]) -> TableState:
        """`types` are those of the query's columns when it runs whole."""
        root, engine = self._root, self._engine
        if not root.has_changed:
            return previous
        if list(root.columns.values()) != types:
            raise NotIncrementalError("a subquery whose types depend on the query around it")
        names = dict(zip(root.columns, previous.columns, strict=True))

        def stored(rows: str, *more: str) -> str:
            return cast_to_stored_sql(engine, f"FROM ({rows}) t({idents([*previous.columns, *more])})")

        if self._sums:
            keys, rows = self._sums.update(root.with_column_names(engine.scan(previous)))
            if keys is None:
                return writer.apply_change(
                    previous, changes.difference_sql(engine.scan(previous), stored(rows), previous.columns)
                )
        elif keys := root.changed_keys():
            self._context.checks_ties = False
            rows = root.rows_with_keys("new", keys)
        else:
            return writer.apply_change(previous, stored(root.change, WEIGHT))
        columns = [names[name] for name in keys.columns]
        values = cast_to_stored_sql(engine, f"FROM ({keys.rows}) t({idents(columns)})")
        return writer.replace_keys(previous, f"({values})", columns, stored(rows))
