"""The interface of a relation: a part of a query that can tell its rows before and after, and its change."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from forge_dagster.core.quoting import ident, idents
from forge_dagster.core.tables import INTERNAL_PREFIX, WEIGHT
from forge_dagster.sql.engine import Engine

#: "old" is the rows as of the last build, and "new" the rows that this build reads.
Version = Literal["old", "new"]


@dataclass
class RelationContext:
    """What all relations of one query share."""

    engine: Engine
    #: Whether to refuse ties (see `Relation.check_ties`). It is off while rows are computed that replace all stored
    #: rows of their keys, since it does not matter then how the last build broke a tie.
    checks_ties: bool = True
    #: How many queries and subqueries have been analysed so far.
    analysed_queries: int = 0


def key_column(index: int) -> str:
    """Return the name of a key column in a table of keys. No user's column can have it."""
    return f"{INTERNAL_PREFIX}key{index}"


def key_columns(count: int) -> list[str]:
    return [key_column(index) for index in range(count)]


@dataclass(frozen=True)
class KeySet:
    """A set of values for some columns of a relation, such as the customers whose orders changed."""

    #: The engine's table that holds the values.
    table: str
    #: Maps each of these columns of the relation to its column in `table`.
    columns: Mapping[str, str]

    @classmethod
    def from_queries(cls, engine: Engine, columns: Sequence[str], queries: Sequence[str]) -> "KeySet":
        """Collect the distinct rows of some queries, each of which returns these columns in this order."""
        stored = key_columns(len(columns))
        rows = " UNION ALL ".join(f"FROM ({query})" for query in queries)
        table = engine.materialize(f"SELECT DISTINCT * FROM ({rows}) k({idents(stored)})")
        return cls(table, dict(zip(columns, stored, strict=True)))

    @property
    def rows(self) -> str:
        """A query for the keys, under the relation's column names."""
        items = ", ".join(f"{stored} AS {ident(name)}" for name, stored in self.columns.items())
        return f"SELECT {items} FROM {self.table}"

    def filter(self, rows: str) -> str:
        """Restrict a query to the rows that have one of these keys. NULL is a key like any other.

        SELECT r.* FROM (rows) r SEMI JOIN forge.t1 k ON r."customer" IS NOT DISTINCT FROM k._forge_key0
        """
        matches = (f"r.{ident(name)} IS NOT DISTINCT FROM k.{stored}" for name, stored in self.columns.items())
        return f"SELECT r.* FROM ({rows}) r SEMI JOIN {self.table} k ON {' AND '.join(matches)}"


class Relation(ABC):
    """An input, a SELECT or a set operation within a query.

    Rows are passed around as SQL: a method that gives rows returns a query with the relation's `columns`.
    """

    def __init__(self, context: RelationContext, children: Sequence["Relation"]) -> None:
        self.context = context
        self.engine = context.engine
        #: The relations that it reads.
        self.children = children
        #: Whether it reads an input that has changed. Its own rows may still be the same.
        self.has_changed: bool = any(child.has_changed for child in children)
        self._views: dict[Version, str] = {}

    @abstractmethod
    def _rows_sql(self, version: Version) -> str:
        """Return a query for all rows, under any column names."""

    @abstractmethod
    def _change_sql(self) -> str:
        """Return a query for the net change: the relation's columns, followed by the weight."""

    def obstacles(self) -> Iterator[str]:
        """Yield the constructs that keep it from computing its change, whatever the data."""
        for child in self.children:
            if child.has_changed:
                yield from child.obstacles()

    def descendants(self) -> set["Relation"]:
        """Return its children, their children, and so on."""
        found, waiting = set(), list(self.children)
        while waiting:
            if (relation := waiting.pop()) not in found:
                found.add(relation)
                waiting += relation.children
        return found

    def check_ties(self, version: Version) -> None:
        """Raise NotIncrementalError if computing all its rows again could break a tie differently than last time.

        Old rows are not stored but computed again. If `row_number() = 1` then picked another of two tied rows, the
        change would remove a row that the stored result never had.
        """
        for child in self.children:
            child.check_ties(version)

    def view(self, version: Version) -> str:
        """Return the name of a view of all rows. Call `check_ties` before reading it, or use `rows`."""
        if not self.has_changed:
            version = "new"
        if version not in self._views:
            query = self._rows_sql(version)
            # The view of the new rows is what defines the column names.
            if version == "old":
                query = self.with_column_names(query)
            self._views[version] = self.engine.create_view(query)
        return self._views[version]

    @cached_property
    def columns(self) -> dict[str, str]:
        """The type of each column, by name."""
        return self.engine.columns(f"FROM {self.view('new')}")

    def with_column_names(self, query: str) -> str:
        """Give the columns of a query this relation's names.

        DuckDB names an expression without an alias after its text, which differs with the tables filled into it.
        """
        return f"FROM ({query}) t({idents(self.columns)})"

    def rows(self, version: Version) -> str:
        """Return a query for all rows."""
        self.check_ties(version)
        return f"FROM {self.view(version)}"

    def rows_with_keys(self, version: Version, keys: KeySet) -> str:
        """Return a query for exactly the rows that have one of these keys. Subclasses push the filter down."""
        return keys.filter(self.rows(version))

    def changed_keys(self) -> KeySet | None:
        """Return keys that cover every changed row, or None if finding them would mean computing old rows."""
        return None

    @cached_property
    def change(self) -> str:
        """A query for the net change, which is computed once and kept in a table."""
        return f"FROM {self.engine.materialize(self._change_sql())}"

    @property
    def changed_rows(self) -> str:
        """A query for the rows that were added or removed, without their weights."""
        return f"SELECT * EXCLUDE ({WEIGHT}) FROM ({self.change})"


class InputRelation(Relation):
    """A table that the query reads. `old` and `new` are queries, and `change` is None if it has not changed."""

    def __init__(self, context: RelationContext, old: str, new: str, change: Callable[[], str] | None) -> None:
        super().__init__(context, ())
        self.has_changed = change is not None
        self._queries: dict[Version, str] = {"old": old, "new": new}
        self._get_change = change

    def _rows_sql(self, version: Version) -> str:
        return self._queries[version]

    def _change_sql(self) -> str:
        assert self._get_change is not None
        return self._get_change()

    @cached_property
    def change(self) -> str:
        """A query for the net change. It is already stored, and need not be copied into a table."""
        return self._change_sql()
