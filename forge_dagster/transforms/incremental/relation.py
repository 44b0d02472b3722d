"""What every part of a query can tell about its rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from forge_dagster.core.quoting import ident, idents
from forge_dagster.core.tables import INTERNAL_PREFIX, WEIGHT
from forge_dagster.sql import changes
from forge_dagster.sql.engine import Engine

Side = Literal["old", "new"]


@dataclass
class RelationContext:
    """`checks_ties` is off while rows are computed that replace stored ones, where any order of ties will do."""

    engine: Engine
    checks_ties: bool = True
    #: How many queries and subqueries have been analysed.
    analysed: int = 0


def key_column(index: int) -> str:
    return f"{INTERNAL_PREFIX}key{index}"


@dataclass(frozen=True)
class KeySet:
    """Some values of some columns. `columns` maps each of a relation's to the column of `table` that holds them."""

    table: str
    columns: Mapping[str, str]

    @classmethod
    def from_queries(cls, engine: Engine, columns: Sequence[str], queries: Sequence[str]) -> "KeySet":
        """The distinct rows of queries that each give these columns, in this order."""
        own = [key_column(index) for index in range(len(columns))]
        rows = " UNION ALL ".join(f"FROM ({query})" for query in queries)
        return cls(
            engine.materialize(f"SELECT DISTINCT * FROM ({rows}) k({idents(own)})"),
            dict(zip(columns, own, strict=True)),
        )

    @property
    def rows(self) -> str:
        """The keys under the relation's column names."""
        picks = ", ".join(f"{own} AS {ident(name)}" for name, own in self.columns.items())
        return f"SELECT {picks} FROM {self.table}"

    def filter(self, rows: str) -> str:
        match = " AND ".join(f"r.{ident(name)} IS NOT DISTINCT FROM k.{own}" for name, own in self.columns.items())
        return f"SELECT r.* FROM ({rows}) r SEMI JOIN {self.table} k ON {match}"


class Relation(ABC):
    """Every method but `obstacles` returns a query with the relation's `columns`."""

    def __init__(self, context: RelationContext, parts: Sequence["Relation"]) -> None:
        self.context = context
        self.engine = context.engine
        self.children = parts
        #: Whether it reads an input that has changed.
        self.has_changed: bool = any(part.has_changed for part in parts)
        self._views: dict[Side, str] = {}

    @abstractmethod
    def _query(self, side: Side) -> str:
        """All rows, under any column names."""

    @abstractmethod
    def _change(self) -> str: ...

    def obstacles(self) -> Iterator[str]:
        """The constructs that keep it from telling its change, whatever the data."""
        for part in self.children:
            if part.has_changed:
                yield from part.obstacles()

    def descendants(self) -> set["Relation"]:
        """Its parts, theirs, and so on."""
        found, waiting = set(), list(self.children)
        while waiting:
            if (part := waiting.pop()) not in found:
                found.add(part)
                waiting += part.children
        return found

    def check_ties(self, side: Side) -> None:
        """Raise if computing all rows again might break a tie another way than last time."""
        for part in self.children:
            part.check_ties(side)

    def view(self, side: Side) -> str:
        """The name of all rows. Whoever reads them checks their ties."""
        side = side if self.has_changed else "new"
        if side not in self._views:
            self._views[side] = self.engine.create_view(
                self._query(side) if side == "new" else self.with_column_names(self._query(side))
            )
        return self._views[side]

    @cached_property
    def columns(self) -> dict[str, str]:
        return self.engine.columns(f"FROM {self.view('new')}")

    def with_column_names(self, query: str) -> str:
        """An expression without an alias is named after its text, which holds the tables of the moment."""
        return f"FROM ({query}) t({idents(self.columns)})"

    def rows(self, side: Side) -> str:
        self.check_ties(side)
        return f"FROM {self.view(side)}"

    def rows_with_keys(self, side: Side, keys: KeySet) -> str:
        """Exactly the rows that have one of these keys."""
        return keys.filter(self.rows(side))

    def changed_keys(self) -> KeySet | None:
        """Keys that cover every changed row, if they can be told without computing any old row."""
        return None

    @cached_property
    def change(self) -> str:
        """The net change, computed once."""
        return f"FROM {self.engine.materialize(self._change())}"

    def change_within(self, keys: KeySet) -> str:
        return changes.difference_sql(self.rows_with_keys("old", keys), self.rows_with_keys("new", keys), self.columns)

    @property
    def changed_rows(self) -> str:
        return f"SELECT * EXCLUDE ({WEIGHT}) FROM ({self.change})"


class InputRelation(Relation):
    """A table that the query names. `change` is None if it has not changed."""

    def __init__(self, context: RelationContext, old: str, new: str, change: Callable[[], str] | None) -> None:
        super().__init__(context, ())
        self.has_changed = change is not None
        self._sides: dict[Side, str] = {"old": old, "new": new}
        self._get_change = change

    def _query(self, side: Side) -> str:
        return self._sides[side]

    def _change(self) -> str:
        assert self._get_change is not None
        return self._get_change()

    @cached_property
    def change(self) -> str:
        return self._change()
