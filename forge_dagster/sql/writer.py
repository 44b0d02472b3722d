"""Stages new states of a table: Parquet files with Iceberg field ids, and position deletes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import duckdb

from forge_dagster.core import datatypes
from forge_dagster.core.errors import ForgeError, UnsupportedSchemaError
from forge_dagster.core.quoting import ident, idents, literal, same
from forge_dagster.core.table_names import folder_of
from forge_dagster.core.tables import (
    INTERNAL_PREFIX,
    WEIGHT,
    ChangeFile,
    DataFile,
    DeleteFile,
    Field,
    TableState,
    new_id,
)
from forge_dagster.sql import changes
from forge_dagster.sql.engine import FILE_INDEX, ROW_POSITION, Engine
from forge_dagster.sql.lookalikes import identical_sql

#: Compaction starts when a table has more small data files, or more delete files, than this.
MAX_SMALL_FILES = 16
SMALL_ROWS = 250_000
#: A data file is rewritten once this share of its rows is deleted.
MOST_DELETED = 0.25

_DELETE_FIELDS = (Field(2147483546, "file_path", "VARCHAR"), Field(2147483545, "pos", "BIGINT"))


class DriftError(ForgeError):
    """A change removes rows that the table does not hold, so it cannot be trusted. Its text names the cause."""


def stored_columns(columns: Sequence[tuple[str, str]]) -> dict[str, str]:
    """The columns that a result with these names and types is stored with."""
    stored: dict[str, str] = {}
    seen = set()
    for name, type_ in columns:
        if name.lower() in seen:
            raise ForgeError(f'The result has two columns named "{name}".', hint="Rename or leave out one of them.")
        if name.lower().startswith(INTERNAL_PREFIX):
            raise ForgeError(
                f'The column name "{name}" is reserved.', hint=f"Use one that does not start with {INTERNAL_PREFIX}."
            )
        seen.add(name.lower())
        try:
            stored[name] = datatypes.storable(type_)
        except ForgeError as error:
            raise UnsupportedSchemaError(f'Column "{name}": {error}') from None
        except duckdb.Error:
            # DuckDB can make such structs, but does not accept their types when they are written out.
            message = f'Column "{name}": Iceberg cannot store the type {type_}.'
            raise UnsupportedSchemaError(
                message, hint="Give each struct at least one field, and names that differ."
            ) from None
    return stored


def cast_to_stored_sql(engine: Engine, query: str) -> str:
    """The query with each column in its storable type."""
    picks = [f"{datatypes.stored_value(ident(name), type_)} AS {ident(name)}" for name, type_ in engine.describe(query)]
    return f"SELECT {', '.join(picks)} FROM ({query})"


def empty_state(columns: Mapping[str, str], previous: TableState | None) -> TableState:
    """A state without rows. A column keeps its field id while its name and type stay; no id is used twice."""
    known = {(field.name, field.type): field for field in previous.fields} if previous else {}
    last = previous.last_field_id if previous else 0
    fields = []
    for name, type_ in columns.items():
        if (name, type_) not in known:
            known[name, type_] = Field(last + 1, name, type_)
            last += datatypes.width(type_)
        fields.append(known[name, type_])
    return TableState(tuple(fields), last)


class TableWriter:
    """Every method returns a state that no ledger entry names yet, or its argument if no row changed."""

    def __init__(self, engine: Engine, table: str, keeps_order: bool = True) -> None:
        """To keep the order of its rows, DuckDB holds those that it has read faster than it can write."""
        self._engine, self._order = engine, "" if keeps_order else ", PRESERVE_ORDER false"
        self._folder = folder_of(table)

    def rewrite(self, query: str, previous: TableState | None) -> TableState:
        """The table with exactly the query's rows."""
        columns = stored_columns(self._engine.describe(query))
        return self.reuse_if_unchanged(
            self.append(empty_state(columns, previous), cast_to_stored_sql(self._engine, query)), previous
        )

    def reuse_if_unchanged(self, state: TableState, previous: TableState | None) -> TableState:
        """Keep the previous state if it holds the same rows, so that dependents stay current."""
        if previous is None or not changes.have_same_rows(self._engine, state, previous):
            return state
        return previous if previous.fields == state.fields else replace(state, version=previous.version)

    def append(self, state: TableState, query: str, only: Collection[str] | None = None) -> TableState:
        """Add rows that have the state's columns, or `only` some with the rest NULL, and record no change."""
        files = state.files + self._data_files(query, [f for f in state.fields if only is None or f.name in only])
        return replace(state, files=files, change=None, version=new_id(), id=new_id())

    def replace_keys(self, previous: TableState, keys: str, columns: Sequence[str], query: str) -> TableState:
        """Put the query's rows in place of those whose values in `columns` are among `keys`."""
        engine = self._engine
        scan = engine.scan(previous, positions=True)
        old = engine.materialize(f"SELECT s.* FROM ({scan}) s SEMI JOIN {keys} k ON {same(columns, 's', 'k')}")
        names = idents(previous.columns)
        change = changes.difference_sql(
            f"SELECT {names} FROM {old}", f"SELECT {names} FROM ({query})", previous.columns
        )
        return self.apply_change(previous, change, among=f"FROM {old}")

    def apply_change(self, previous: TableState, change: str, among: str | None = None) -> TableState:
        """Apply a net change as position deletes and a new file. `among` holds every row that it may remove."""
        engine = self._engine
        change = f"FROM {engine.materialize(change)}"
        sums = f"coalesce(sum(greatest({WEIGHT}, 0)), 0), coalesce(sum(greatest(-{WEIGHT}, 0)), 0)"
        [(added, removed)] = engine.rows(f"SELECT {sums} FROM ({change})")
        if not added and not removed:
            return previous
        state = previous
        if removed:
            state = self._delete(state, change, among or engine.scan(previous, positions=True), removed)
        state = self.append(state, changes.added_rows_sql(change))
        path, _, _ = self._copy(change, "changes")
        return self.compact(replace(state, change=ChangeFile(previous.version, path, added, removed)))

    @staticmethod
    def can_compact(state: TableState) -> bool:
        return bool(_to_merge(state, 1)) or len(state.deletes) > 1

    def compact(self, state: TableState, most_pieces: int = MAX_SMALL_FILES) -> TableState:
        """Bound the number of files and of deleted rows that a reader has to deal with."""
        merged = _to_merge(state, most_pieces)
        if not merged and len(state.deletes) <= most_pieces:
            return state
        kept = replace(state, files=tuple(file for file in state.files if file not in merged))
        deletes = (
            (self._delete_file(kept, self._engine.scan_deletes(kept)),) if any(f.deleted for f in kept.files) else ()
        )
        files = self._data_files(self._engine.scan(replace(state, files=merged)), state.fields) if merged else ()
        return replace(state, files=kept.files + files, deletes=deletes)

    def _delete(self, state: TableState, change: str, among: str, expected: int) -> TableState:
        engine = self._engine
        gone = f"SELECT *, row_number() OVER () AS {INTERNAL_PREFIX}row FROM ({change}) WHERE {WEIGHT} < 0"
        found = engine.materialize(
            f"SELECT {FILE_INDEX}, {ROW_POSITION}, {INTERNAL_PREFIX}row, {WEIGHT} FROM ({among}) s JOIN ({gone}) g "
            f"ON {identical_sql(state.columns, 's', 'g')}"
        )
        positions = engine.materialize(
            f"SELECT {FILE_INDEX}, {ROW_POSITION} FROM {found} QUALIFY "
            f"row_number() OVER (PARTITION BY {INTERNAL_PREFIX}row ORDER BY {FILE_INDEX}, {ROW_POSITION}) <= -{WEIGHT}"
        )
        counts = dict(engine.rows(f"SELECT {FILE_INDEX}, count(*) FROM {positions} GROUP BY ALL"))
        if sum(counts.values()) != expected:
            raise DriftError("old rows that came out differently when computed again")
        files = tuple(replace(file, deleted=file.deleted + counts.get(i, 0)) for i, file in enumerate(state.files))
        return replace(state, files=files, deletes=(*state.deletes, self._delete_file(state, f"FROM {positions}")))

    def _delete_file(self, state: TableState, positions: str) -> DeleteFile:
        base = self._engine.warehouse.location
        locations = literal([f"{base}/{file.path}" for file in state.files])
        query = (
            f"SELECT {locations}[{FILE_INDEX} + 1] AS file_path, {ROW_POSITION} AS pos FROM ({positions}) ORDER BY ALL"
        )
        # pyiceberg reads the paths as a dictionary, which pyarrow cannot fill from the encodings of version 2.
        return DeleteFile(*self._copy(query, "data", _DELETE_FIELDS, version=1), base)

    def _data_files(self, query: str, fields: Sequence[Field]) -> tuple[DataFile, ...]:
        picks = ", ".join(f"CAST({ident(f.name)} AS {f.type}) AS {ident(f.name)}" for f in fields)
        file = DataFile(*self._copy(f"SELECT {picks} FROM ({query})", "data", fields))
        return (file,) if file.rows else ()

    def _copy(self, query: str, folder: str, fields: Sequence[Field] = (), version: int = 2) -> tuple[str, int, int]:
        path = (self._engine.staging_prefix / self._folder / folder / f"{new_id()}.parquet").as_posix()
        target = self._engine.warehouse.folder / path
        target.parent.mkdir(parents=True, exist_ok=True)
        self._engine.staged_paths.append(path)
        ids = f", FIELD_IDS {literal({f.name: _field_ids(f.id, f.type) for f in fields})}" if fields else ""
        copy = f"COPY ({query}) TO {literal(target)} (FORMAT parquet{ids}{self._order}, PARQUET_VERSION"
        rows = self._engine.value(f"{copy} v{version})")
        if fields and self._has_wide_deltas(path):
            rows = self._engine.value(f"{copy} v1)")
        return path, rows, target.stat().st_size

    def _has_wide_deltas(self, path: str) -> bool:
        """DuckDB may pack the differences of large 32-bit values in 33 bits, which no other reader takes."""
        large = r"regexp_matches(concat(stats_min_value, ' ', stats_max_value), 'infinity|\d{7}-|\d{10}')"
        columns = f"FROM parquet_metadata({self._engine.warehouse_paths_sql([path])}) WHERE type = 'INT32'"
        return self._engine.exists(f"{columns} AND contains(encodings, 'DELTA') AND {large}")


def _to_merge(state: TableState, most_pieces: int) -> tuple[DataFile, ...]:
    small = [file for file in state.files if file.rows - file.deleted < SMALL_ROWS]
    worn = [file for file in state.files if file.deleted > file.rows * MOST_DELETED]
    return tuple(dict.fromkeys(worn + (small if len(small) > most_pieces else [])))


def _field_ids(own: int, type_: str) -> object:
    ids: dict[str, object] = {"__duckdb_field_id": own}
    following = own + 1
    for name, part in datatypes.nested(type_)[1]:
        ids[name] = _field_ids(following, part)
        following += datatypes.width(part)
    return ids if len(ids) > 1 else own
