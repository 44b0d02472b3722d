"""The interface of a relation: a part of a query that can tell its rows before and after, and its change."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from forge_dagster.core.caching import cached_property
from forge_dagster.core.datatypes import is_stored_type
from forge_dagster.core.quoting import ident, idents
from forge_dagster.core.tables import INTERNAL_PREFIX, WEIGHT
from forge_dagster.pipeline.slices import SliceCache, Version
from forge_dagster.sql import changes
from forge_dagster.sql.engine import Engine, empty_table_sql

#: The rows of a version, or no rows at all. A query over "empty" relations is only described, which is then fast.
Rows = Version | Literal["empty"]


def table_named_by(rows: str) -> str | None:
    """Return the name in a query that is just `FROM name`."""
    match = re.fullmatch(r"FROM ([\w.]+)", rows)
    return match[1] if match else None


@dataclass
class RelationContext:
    """What all relations of one query share."""

    engine: Engine
    slices: SliceCache = field(default_factory=SliceCache)
    #: Whether to refuse ties (see `Relation.check_ties`). It is off while rows are computed that replace all stored
    #: rows of their keys, since it does not matter then how the last build broke a tie.
    checks_ties: bool = True
    #: How many queries and subqueries have been analysed so far.
    analysed_queries: int = 0
    _tables: dict[str, str] = field(default_factory=dict)

    def table_of(self, rows: str) -> str:
        """Return a table with the rows of a query. The same query is run only once."""
        if rows not in self._tables:
            self._tables[rows] = table_named_by(rows) or self.engine.materialize(rows)
        return self._tables[rows]


def key_column(index: int) -> str:
    """Return the name of a key column in a table of keys. No user's column can have it."""
    return f"{INTERNAL_PREFIX}key{index}"


def key_columns(count: int) -> list[str]:
    return [key_column(index) for index in range(count)]


@dataclass(frozen=True)
class KeySet:
    """A set of values for some columns of a relation, such as the customers whose orders changed."""

    #: The engine's table that holds the values. It may repeat them, and have further columns.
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
        items = ", ".join(f"{ident(stored)} AS {ident(name)}" for name, stored in self.columns.items())
        return f"SELECT {items} FROM {self.table}"

    def filter(self, rows: str) -> str:
        """Restrict a query to the rows that have one of these keys. NULL is a key like any other.

        SELECT r.* FROM (rows) r SEMI JOIN forge.t1 k ON r."customer" IS NOT DISTINCT FROM k._forge_key0
        """
        matches = (f"r.{ident(name)} IS NOT DISTINCT FROM k.{ident(stored)}" for name, stored in self.columns.items())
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
        #: Whether it reads so many rows that it pays to restrict it to some keys.
        self.is_large: bool = any(child.is_large for child in children)
        self._views: dict[Rows, str] = {}
        self._checked_for_ties: set[Version] = set()
        self._tables_by_keys: dict[object, str] = {}

    def _rows_sql(self, version: Rows) -> str:
        return self.over([child.view(version) for child in self.children])

    @abstractmethod
    def _change_sql(self) -> str:
        """Return a query for the net change: the relation's columns, followed by the weight."""

    @abstractmethod
    def over(self, tables: Sequence[str]) -> str:
        """Return a query for all rows, under any column names, with these tables in the place of its children."""

    def obstacles(self) -> Iterator[str]:
        """Yield the constructs that keep it from computing its change, whatever the data."""
        yield from self.own_obstacles()
        yield from self.obstacles_below()

    def obstacles_below(self) -> Iterator[str]:
        """Yield those of the `obstacles` that are in its descendants."""
        for relation in self.descendants():
            if relation.has_changed:
                yield from relation.own_obstacles()

    def own_obstacles(self) -> Iterator[str]:
        """Yield those of the `obstacles` that are not its children's."""
        yield from ()

    def descendants(self) -> list["Relation"]:
        """Return its children, their children, and so on."""
        found = list(dict.fromkeys(self.children))
        for relation in found:
            found += [child for child in dict.fromkeys(relation.children) if child not in found]
        return found

    def check_ties(self, version: Version) -> None:
        """Raise NotIncrementalError if computing all its rows again could break a tie differently than last time.

        Old rows are not stored but computed again. If `row_number() = 1` then picked another of two tied rows, the
        change would remove a row that the stored result never had.
        """
        if not self.has_changed:
            version = "new"
        if self.context.checks_ties and version not in self._checked_for_ties:
            for child in self.children:
                child.check_ties(version)
            self._check_own_ties(version)
            self._checked_for_ties.add(version)

    @abstractmethod
    def _check_own_ties(self, version: Version) -> None:
        """Do the part of `check_ties` that is not its children's."""

    def accept_ties(self) -> None:
        """Spare it the check for ties, because any way to break them will do."""
        self._checked_for_ties = {"old", "new"}

    def view(self, version: Rows) -> str:
        """Return the name of a view of all rows. Call `check_ties` before reading it, or use `rows`."""
        if version == "old" and not self.has_changed:
            version = "new"
        if version not in self._views:
            # A view that names no other is bound faster, but not every type can be written out.
            if version == "empty" and all(
                type_ == "HUGEINT" or is_stored_type(type_) for type_ in self.columns.values()
            ):
                query = empty_table_sql(self.columns)
            else:
                query = self.with_column_names(self._rows_sql(version))
            self._views[version] = self.engine.create_view(query)
        return self._views[version]

    @cached_property
    def columns(self) -> dict[str, str]:
        """The type of each column, by name. Asking for it raises SqlError if the relation is a correlated subquery."""
        return self.engine.columns(f"FROM ({self._rows_sql('empty')})")

    def rename_columns(self, names: Iterable[str]) -> None:
        """Give the columns other names. Call it before any other relation reads this one."""
        self.columns = dict(zip(names, self.columns.values(), strict=True))

    def with_column_names(self, query: str) -> str:
        """Give the columns of a query this relation's names.

        DuckDB names an expression without an alias after its text, which differs with the tables filled into it.
        """
        return f"FROM ({query}) t({idents(self.columns)})"

    def own_columns(self, rows: str) -> str:
        """Leave out the further columns that a table with some of its rows may have."""
        return f"SELECT {idents(self.columns)} FROM ({rows})"

    def rows(self, version: Version) -> str:
        """Return a query for all rows."""
        self.check_ties(version)
        return f"FROM {self.view(version)}"

    def rows_with_keys(self, version: Version, keys: KeySet) -> str:
        """Return a query for exactly the rows that have one of these keys. Subclasses push the filter down."""
        return keys.filter(self.rows(version))

    def table_with_keys(self, version: Version, keys: KeySet) -> str | None:
        """Return a table with the rows that have one of these keys, and perhaps others of its rows.

        Return None if that would be most of them.
        """
        if not self.has_changed:
            version = "new"
        request = version, keys.table, frozenset(keys.columns.items())
        if request not in self._tables_by_keys:
            self._tables_by_keys[request] = self.context.table_of(self.rows_with_keys(version, keys))
        return self._tables_by_keys[request]

    def changed_keys(self) -> KeySet | None:
        """Return keys that cover every changed row, or None if finding them would mean computing old rows."""
        return None

    @cached_property
    def change_table(self) -> str:
        """The table with the net change, which is computed once."""
        return self.engine.materialize(self._change_sql())

    @property
    def change(self) -> str:
        """A query for the net change."""
        return f"FROM {self.change_table}"

    @property
    def changed_rows(self) -> str:
        """A query for the rows that were added or removed, without their weights."""
        return f"SELECT {idents(self.columns)} FROM {self.change_table}"

    @cached_property
    def signed_rows(self) -> list[tuple[int, str]]:
        """A query for the added rows, with 1, and one for the removed rows, with -1. Empty ones are left out."""
        if not self.has_changed:
            return []
        signs = f"SELECT DISTINCT sign({WEIGHT}) {self.change}"
        parts = {1: changes.added_rows_sql(self.change), -1: changes.removed_rows_sql(self.change)}
        return [(sign, parts[sign]) for (sign,) in sorted(self.engine.rows(signs), reverse=True)]


class InputRelation(Relation):
    """A table that the query reads, as far as analysing the query needs it: its name and columns, but no rows."""

    def __init__(self, context: RelationContext, name: str, columns: Mapping[str, str], has_changed: bool) -> None:
        super().__init__(context, ())
        self.name = name
        self.columns = dict(columns)
        self.has_changed = has_changed

    def over(self, tables: Sequence[str]) -> str:
        return empty_table_sql(self.columns)

    def _check_own_ties(self, version: Version) -> None:
        """A table has none."""

    def _change_sql(self) -> str:
        return empty_table_sql({**self.columns, WEIGHT: "BIGINT"})
