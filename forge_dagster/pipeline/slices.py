"""Cuts large tables down to the rows that a change can touch, once for all steps of a build.

A *slice* holds the rows of a table that have certain values in one column, such as the line items of the orders that
changed. Most steps that join the two tables need just these rows. The first of them scans the table, and the others
find its slice here.

**Invariant.** A slice has every row with one of the keys that were asked for, and only rows of its table. It may have
been made for more keys or more columns.
"""

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, NamedTuple

from forge_dagster.core.quoting import ident, idents, literal
from forge_dagster.core.tables import INTERNAL_PREFIX, TableState
from forge_dagster.sql import changes
from forge_dagster.sql.engine import FILE_INDEX, ROW_POSITION, Engine
from forge_dagster.sql.selectivity import scan_files_with_keys, share_with_keys

#: "old" is the rows as of a step's last build, and "new" the rows that this build reads.
Version = Literal["old", "new"]

#: A slice is given up if it turns out to have more than this share of its table's rows.
MAX_SHARE = 0.25
_KEY = f"{INTERNAL_PREFIX}key"
#: A table's name, and its old and its new content version.
_Identity = tuple[str, str, str]


class InputStates(NamedTuple):
    """An input as a step last saw it, and as it is now. The two states have the same columns."""

    name: str
    old: TableState
    new: TableState

    @property
    def has_changed(self) -> bool:
        return self.old.version != self.new.version

    @property
    def identity(self) -> _Identity:
        return self.name, self.old.version, self.new.version


class Keys(NamedTuple):
    """The values in one column of one of the engine's tables."""

    table: str
    column: str


class SharedChange(NamedTuple):
    """The engine's tables with an input's net change, and with its added and its removed rows if it has any."""

    change: str
    added: str | None
    removed: str | None

    @classmethod
    def from_table(cls, engine: Engine, change: str, materialize: Callable[[str], str]) -> "SharedChange":
        """Split the table of a net change into its added and its removed rows. `materialize` makes their tables."""
        parts = changes.added_rows_sql(f"FROM {change}"), changes.removed_rows_sql(f"FROM {change}")
        return cls(change, *(materialize(rows) if engine.exists(rows) else None for rows in parts))


@dataclass
class _Slice:
    #: A table of its keys, in the column `_KEY`.
    keys: str
    columns: frozenset[str]
    #: The table with its rows in each version. None if it would have been too large.
    tables: dict[Version, str] | None
    #: The keys that it is known to cover, so that they need not be compared again.
    covers: set[Keys] = field(default_factory=set)


class _LookedUpRows(NamedTuple):
    """The rows of a state that have some keys, with all columns and their positions."""

    state: TableState
    keys: str
    table: str


class SliceCache:
    """The changes and slices of one build. Their tables last until the engine's database closes."""

    def __init__(self, is_read: Callable[[str, str], bool] = lambda _table, _column: True) -> None:
        """`is_read` tells whether any step of the project may read a column of a table."""
        self._is_read = is_read
        #: A step that needs what another one is making waits for it. Those that need something else go on.
        self._locks: dict[tuple[_Identity, str | None], threading.RLock] = {}
        self._changes: dict[_Identity, SharedChange] = {}
        self._slices: dict[tuple[_Identity, str], list[_Slice]] = {}
        self._common_values: dict[frozenset[Keys], bool] = {}
        #: What the writers of tables have looked up, by content version and column.
        self._looked_up: dict[tuple[str, str], _LookedUpRows] = {}
        #: The tables that it has made. Only their names mean the same rows to every step.
        self._own_tables: set[str] = set()

    def change(self, engine: Engine, states: InputStates, change_sql: Callable[[], str]) -> SharedChange:
        """Return the tables with an input's change. `change_sql` is called if no step has asked for it yet."""
        with self._locks.setdefault((states.identity, None), threading.RLock()):
            if states.identity not in self._changes:
                share = partial(self._share, engine)
                self._changes[states.identity] = SharedChange.from_table(engine, share(change_sql()), share)
            return self._changes[states.identity]

    def share_rows(self, engine: Engine, state: TableState, column: str, keys: str, rows: str) -> str:
        """Keep the rows that a table's writer looks up to replace them. Its readers often need the same keys."""
        key_table = self._share(engine, f"SELECT DISTINCT * FROM ({keys}) k({_KEY})")
        found = self._looked_up[state.version, column] = _LookedUpRows(state, key_table, self._share(engine, rows))
        return f"FROM {found.table}"

    def slice(
        self,
        engine: Engine,
        states: InputStates,
        column: str,
        keys: Keys,
        columns: Collection[str],
        max_expected_share: float | None,
    ) -> dict[Version, str] | None:
        """Return the tables with an input's old and new rows whose `column` has one of the keys. NULL is a key too.

        The tables have at least the `columns`. Return None if they would have to be cut from the input, and a sample
        suggests that they would have more than `max_expected_share` of its rows. If that is None, any size will do.
        """
        with self._locks.setdefault((states.identity, column), threading.RLock()):
            known = self._slices.setdefault((states.identity, column), [])
            wanted = frozenset({*columns, column})
            narrower: list[_Slice] = []
            for found in sorted(known, key=lambda each: (keys not in each.covers, not wanted <= each.columns)):
                if keys in found.covers or _answers(engine, found, keys):
                    if found.tables is None or wanted <= found.columns:
                        break
                    narrower.append(found)
            else:
                made = self._from_writer(engine, states, column, keys) or self._cut(
                    engine, states, column, keys, self._in_demand(states, wanted, narrower), max_expected_share
                )
                if made is None:
                    return None
                known.append(found := made)
            if keys.table in self._own_tables:
                found.covers.add(keys)
            return found.tables

    def have_common_value(self, engine: Engine, one: Keys, other: Keys) -> bool:
        """Return whether two columns share a value other than NULL. For its own tables, it remembers the answer."""
        pair = frozenset({one, other})
        if (answer := self._common_values.get(pair)) is None:
            values = f"SELECT {ident(other.column)} FROM {other.table}"
            answer = engine.exists(f"FROM {one.table} WHERE {ident(one.column)} IN ({values})")
            if {one.table, other.table} <= self._own_tables:
                self._common_values[pair] = answer
        return answer

    def _in_demand(self, states: InputStates, wanted: frozenset[str], narrower: Sequence[_Slice]) -> frozenset[str]:
        """Return the columns for a new slice, given the slices that have its keys and lack a column.

        The more often the same keys are asked for, the more the scan takes along for later steps.
        """
        if len(narrower) > 2:
            return wanted | {name for name in states.new.columns if self._is_read(states.name, name)}
        return wanted.union(*(each.columns for each in narrower))

    def _from_writer(self, engine: Engine, states: InputStates, column: str, keys: Keys) -> _Slice | None:
        """Make a slice of the rows that the input's writer has looked up, and of the files that it has added."""
        _, old, new = states
        found = self._looked_up.get((old.version, column))
        if found is None or not _has_only_grown(found.state, new) or not _has_keys(engine, found.keys, keys):
            return None
        names = idents(new.columns)
        added = engine.scan(replace(new, files=new.files[len(found.state.files) :]))
        kept = f"SELECT {names} FROM {found.table} WHERE {engine.is_not_deleted(new) if new.deletes else 'true'}"
        tables: dict[Version, str] = {
            "old": self._share(engine, f"SELECT {names} FROM {found.table}"),
            "new": self._share(engine, f"{kept} UNION ALL {_with_keys_sql(added, column, found.keys)}"),
        }
        return _Slice(found.keys, frozenset(new.columns), tables)

    def _cut(
        self,
        engine: Engine,
        states: InputStates,
        column: str,
        keys: Keys,
        columns: frozenset[str],
        max_expected_share: float | None,
    ) -> _Slice | None:
        key_table = self._share(engine, f"SELECT DISTINCT {ident(keys.column)} AS {_KEY} FROM {keys.table}")
        most = max_expected_share
        if most is not None and share_with_keys(engine, states.new, column, f"FROM {key_table}", most) > most:
            return None
        names = idents(name for name in states.new.columns if name in columns)
        max_rows = None if max_expected_share is None else int(max(states.old.rows, states.new.rows) * MAX_SHARE)

        def cut(state: TableState, positions: bool = False) -> str | None:
            items = f"{names}, {FILE_INDEX}, {ROW_POSITION}" if positions else names
            scan = scan_files_with_keys(engine, state, column, f"FROM {key_table}")
            rows = f"SELECT {items} FROM ({_with_keys_sql(scan, column, key_table)})"
            if max_rows is None:
                return self._share(engine, rows)
            table = self._share(engine, f"{rows} LIMIT {max_rows + 1}")
            return table if engine.count(f"FROM {table}") <= max_rows else None

        old = new = None
        if not states.has_changed:
            old = new = cut(states.new)
        elif states.old.fields != states.new.fields:
            old, new = cut(states.old), cut(states.new)
        elif stored := cut(both := _all_stored_rows(states), positions=True):
            old, new = (
                self._share(engine, f"SELECT {names} FROM {stored} WHERE {_is_in_sql(engine, state, both)}")
                for state in (states.old, states.new)
            )
        return _Slice(key_table, columns, {"old": old, "new": new} if old and new else None)

    def _share(self, engine: Engine, query: str) -> str:
        table = engine.materialize_shared(query)
        self._own_tables.add(table)
        return table


def _answers(engine: Engine, known: _Slice, keys: Keys) -> bool:
    """Return whether a slice has all of these keys or, if it was too large, whether they include all of its own."""
    if known.tables:
        return _has_keys(engine, known.keys, keys)
    return not engine.exists(f"FROM {known.keys} EXCEPT SELECT {ident(keys.column)} FROM {keys.table}")


def _has_keys(engine: Engine, key_table: str, keys: Keys) -> bool:
    return not engine.exists(f"SELECT {ident(keys.column)} FROM {keys.table} EXCEPT FROM {key_table}")


def _has_only_grown(old: TableState, new: TableState) -> bool:
    """Return whether a state is an earlier one with further data files and delete files, so that positions hold."""
    has_old_files = [file.path for file in new.files[: len(old.files)]] == [file.path for file in old.files]
    return has_old_files and old.fields == new.fields and set(old.deletes) <= set(new.deletes)


def _with_keys_sql(rows: str, column: str, key_table: str) -> str:
    return f"SELECT r.* FROM ({rows}) r SEMI JOIN {key_table} k ON r.{ident(column)} IS NOT DISTINCT FROM k.{_KEY}"


def _all_stored_rows(states: InputStates) -> TableState:
    """Return a state with the files of both versions and no deletes. They share most files, so one scan serves both."""
    files = {file.path: replace(file, deleted=0) for file in (*states.old.files, *states.new.files)}
    return replace(states.new, files=tuple(files.values()), deletes=())


def _is_in_sql(engine: Engine, state: TableState, both: TableState) -> str:
    """Return the condition that a row of `both`, with its position, is one that `state` has."""
    paths = {file.path for file in state.files}
    indexes = [index for index, file in enumerate(both.files) if file.path in paths]
    in_its_files = f"list_contains({literal(indexes)}, {FILE_INDEX})"
    if not state.files or not state.deletes:
        return in_its_files
    return f"{in_its_files} AND {engine.is_not_deleted(replace(both, deletes=state.deletes))}"
