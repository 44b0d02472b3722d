"""Cuts large tables down to the rows that a change can touch, once for all steps of a build.

A *slice* holds the rows of a table that have certain values in one column, such as the line items of the orders that
changed. Most steps that join the two tables need just these rows. The first of them scans the table, and the others
find its slice here.

**Invariant.** A slice has every row with one of the keys that were asked for, and only rows of its table. It may have
been made for more keys or more columns.
"""

import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from forge_dagster.core.quoting import ident, idents, literal
from forge_dagster.core.tables import INTERNAL_PREFIX, TableState
from forge_dagster.sql import changes
from forge_dagster.sql.engine import FILE_INDEX, ROW_POSITION, Engine

#: "old" is the rows as of a step's last build, and "new" the rows that this build reads.
Version = Literal["old", "new"]

#: A slice is made only if a sample suggests that it has at most this share of its table's rows.
MAX_EXPECTED_SHARE = 0.1
#: It is given up if it turns out to have more than this share.
MAX_SHARE = 0.25
_SAMPLE_ROWS = 30_000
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


@dataclass
class _Slice:
    #: A table of its keys, in the column `_KEY`.
    keys: str
    columns: frozenset[str]
    #: The table with its rows in each version. None if it would have been too large.
    tables: dict[Version, str] | None
    #: The keys that it is known to cover, so that they need not be compared again.
    covers: set[Keys] = field(default_factory=set)


class SliceCache:
    """The changes and slices of one build. Their tables last until the engine's database closes."""

    def __init__(self, is_read: Callable[[str, str], bool] = lambda _table, _column: True) -> None:
        """`is_read` tells whether any step of the project may read a column of a table."""
        self._is_read = is_read
        self._lock = threading.RLock()
        self._changes: dict[_Identity, SharedChange] = {}
        self._slices: dict[tuple[_Identity, str], list[_Slice]] = {}
        #: The tables that it has made. Only their names mean the same rows to every step.
        self._own_tables: set[str] = set()

    def change(self, engine: Engine, states: InputStates, change_sql: Callable[[], str]) -> SharedChange:
        """Return the tables with an input's change. `change_sql` is called if no step has asked for it yet."""
        with self._lock:
            if states.identity not in self._changes:
                change = self._share(engine, change_sql())
                parts = (changes.added_rows_sql(f"FROM {change}"), changes.removed_rows_sql(f"FROM {change}"))
                added, removed = (self._share(engine, rows) if engine.exists(rows) else None for rows in parts)
                self._changes[states.identity] = SharedChange(change, added, removed)
            return self._changes[states.identity]

    def slice(
        self, engine: Engine, states: InputStates, column: str, keys: Keys, columns: Collection[str], *, any_size: bool
    ) -> dict[Version, str] | None:
        """Return the tables with an input's old and new rows whose `column` has one of the keys. NULL is a key too.

        The tables have at least the `columns`. Unless `any_size` is set, return None if they would be so large that
        the input might as well be read whole.
        """
        with self._lock:
            known = self._slices.setdefault((states.identity, column), [])
            wanted = frozenset({*columns, column})
            usable = [each for each in known if each.tables is None or wanted <= each.columns]
            found = next((each for each in usable if keys in each.covers), None)
            found = found or next((each for each in usable if _answers(engine, each, keys)), None)
            if found is None:
                if known:
                    # The table is in demand, so this scan takes along what other steps may ask for.
                    wanted |= {name for name in states.new.columns if self._is_read(states.name, name)}
                found = self._cut(engine, states, column, keys, wanted, any_size)
                known.append(found)
            if keys.table in self._own_tables:
                found.covers.add(keys)
            return found.tables

    def _cut(
        self, engine: Engine, states: InputStates, column: str, keys: Keys, columns: frozenset[str], any_size: bool
    ) -> _Slice:
        key_table = self._share(engine, f"SELECT DISTINCT {ident(keys.column)} AS {_KEY} FROM {keys.table}")
        names = idents(name for name in states.new.columns if name in columns)
        max_rows = None if any_size else int(max(states.old.rows, states.new.rows) * MAX_SHARE)

        def cut(state: TableState, positions: bool = False) -> str | None:
            items = f"{names}, {FILE_INDEX}, {ROW_POSITION}" if positions else names
            rows = f"SELECT {items} FROM ({_with_keys_sql(engine.scan(state, positions), column, key_table)})"
            if max_rows is None:
                return self._share(engine, rows)
            table = self._share(engine, f"{rows} LIMIT {max_rows + 1}")
            return table if engine.count(f"FROM {table}") <= max_rows else None

        old = new = None
        if any_size or _expected_share(engine, states.new, column, key_table) <= MAX_EXPECTED_SHARE:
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
    asked, own = f"SELECT {ident(keys.column)} FROM {keys.table}", f"FROM {known.keys}"
    return not engine.exists(f"{asked} EXCEPT {own}" if known.tables else f"{own} EXCEPT {asked}")


def _with_keys_sql(rows: str, column: str, key_table: str) -> str:
    return f"SELECT r.* FROM ({rows}) r SEMI JOIN {key_table} k ON r.{ident(column)} IS NOT DISTINCT FROM k.{_KEY}"


def _expected_share(engine: Engine, state: TableState, column: str, key_table: str) -> float:
    """Estimate the share of a table's rows that have one of the keys, from its first rows."""
    sample = f"SELECT {ident(column)} FROM ({engine.scan(replace(state, deletes=()))}) LIMIT {_SAMPLE_ROWS}"
    return engine.count(_with_keys_sql(sample, column, key_table)) / max(min(state.rows, _SAMPLE_ROWS), 1)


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
