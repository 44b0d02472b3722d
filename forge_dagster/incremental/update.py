"""Brings a stored result up to date with its inputs' changes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from forge_dagster.engine import changes
from forge_dagster.engine.session import Engine
from forge_dagster.engine.writer import Writer, as_stored
from forge_dagster.incremental.analysis import analysed, standing_alone
from forge_dagster.incremental.relation import Context, Input, NotIncrementalError, Relation
from forge_dagster.incremental.sums import Sums
from forge_dagster.quoting import idents
from forge_dagster.tables import WEIGHT, TableState


@dataclass(frozen=True)
class Moved:
    """An input's rows before and after, and a way to its net change unless it has none."""

    old: str
    new: str
    change: Callable[[], str] | None


def _changes_a_variant(root: Relation) -> bool:
    """Nothing tells all variants apart: two may be equal and print alike, and yet hold values of other types."""
    moved = (each for each in root.below() if each.moved and not isinstance(each, Input))
    return any(re.search(r"\bVARIANT\b", type_) for each in moved for type_ in each.columns.values())


class Update:
    """Raises NotIncrementalError for a query whose change cannot be shown right. That much needs no data."""

    def __init__(self, engine: Engine, query: str, inputs: Mapping[str, Moved]) -> None:
        self._engine = engine
        self._context = Context(engine)
        relations = {name: Input(self._context, each.old, each.new, each.change) for name, each in inputs.items()}
        self._root = analysed(self._context, query, relations)
        with standing_alone():
            self._sums = Sums.of(self._root)
            obstacles = self._sums.block.clauses.obstacles() if self._sums else self._root.obstacles()
            obstacle = next(obstacles, None) if self._root.moved else None
            if not obstacle and _changes_a_variant(self._root):
                obstacle = "a VARIANT column in a subquery"
        if obstacle:
            raise NotIncrementalError(obstacle)

    def apply(self, writer: Writer, previous: TableState, types: list[str]) -> TableState:
        """`types` are those of the query's columns when it runs whole."""
        root, engine = self._root, self._engine
        if not root.moved:
            return previous
        if list(root.columns.values()) != types:
            raise NotIncrementalError("a subquery whose types depend on the query around it")
        names = dict(zip(root.columns, previous.columns, strict=True))

        def stored(rows: str, *more: str) -> str:
            return as_stored(engine, f"FROM ({rows}) t({idents([*previous.columns, *more])})")

        if self._sums:
            keys, rows = self._sums.update(root.renamed(engine.scan(previous)))
            if keys is None:
                return writer.patch(previous, changes.difference(engine.scan(previous), stored(rows), previous.columns))
        elif keys := root.touched():
            self._context.checks_ties = False
            rows = root.narrowed("new", keys)
        else:
            return writer.patch(previous, stored(root.change, WEIGHT))
        columns = [names[name] for name in keys.columns]
        values = as_stored(engine, f"FROM ({keys.rows}) t({idents(columns)})")
        return writer.replace_keys(previous, f"({values})", columns, stored(rows))
