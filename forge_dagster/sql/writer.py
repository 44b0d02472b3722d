"""Stages new states of a table, as Parquet files with Iceberg field ids.

Files never change. Rows are added by writing a new data file, and removed by writing a position-delete file, which
lists the file and position of each removed row. Compaction merges such files once there are many.

A staged state is only a description of files in the warehouse. It counts once the store commits it.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import compress

import duckdb

from forge_dagster.core import datatypes
from forge_dagster.core.errors import ErrorCode, ForgeError, UnsupportedSchemaError
from forge_dagster.core.quoting import equal_on, ident, idents, literal
from forge_dagster.core.table_names import find_name, folder_of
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
from forge_dagster.sql.parquet_files import write_file
from forge_dagster.sql.selectivity import most_selective, scan_files_with_keys

#: Compaction starts when a table has more small data files, or more delete files, than this.
MAX_SMALL_FILES = 16
#: A data file with fewer live rows is small.
SMALL_FILE_ROWS = 250_000
#: A data file is rewritten once more than this share of its rows is deleted.
MAX_DELETED_SHARE = 0.25

#: The columns of a position-delete file, with the field ids that the Iceberg spec reserves for them.
DELETE_FIELDS = (Field(2147483546, "file_path", "VARCHAR"), Field(2147483545, "pos", "BIGINT"))

#: Rows are shared with a table's readers only if they are at most this share of the table.
MAX_SHARE_OF_SHARED_ROWS = 0.04
#: How many columns are considered when choosing the one to look rows up by.
_MAX_COLUMNS_TRIED = 16
#: A table with at most this many rows is written anew faster than a change is applied to it.
TINY_TABLE_ROWS = 2_000

#: Is given a state, one of its columns, a query for some keys, and a query with positions for the rows that have them
#: in that column. It returns a query for the same rows.
ShareRows = Callable[[Engine, TableState, str, str, str], str]


class DriftError(ForgeError):
    """A change removes rows that the table does not hold, so it cannot be trusted. Its text names the cause."""


def stored_columns(columns: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Return the types in which the columns of a result are stored. Raises for a name or type that cannot be."""
    stored: dict[str, str] = {}
    seen = set()
    for name, type_ in columns:
        if name.lower() in seen:
            raise ForgeError(
                f'The result has two columns named "{name}".',
                hint="Rename or leave out one of them.",
                code=ErrorCode.DUPLICATE_NAME,
                fields={"column": name},
            )
        if name.lower().startswith(INTERNAL_PREFIX):
            hint = f"Use one that does not start with {INTERNAL_PREFIX}."
            raise ForgeError(f'The column name "{name}" is reserved.', hint=hint, fields={"column": name})
        seen.add(name.lower())
        try:
            stored[name] = datatypes.storable_type(type_)
        except ForgeError as error:
            raise UnsupportedSchemaError(f'Column "{name}": {error}', fields={"column": name}) from None
        except duckdb.Error:
            # DuckDB can make such structs, but does not accept their types when they are written out.
            message = f'Column "{name}": Iceberg cannot store the type {type_}.'
            hint = "Give each struct at least one field, and names that differ."
            raise UnsupportedSchemaError(message, hint=hint, fields={"column": name}) from None
    return stored


def cast_columns_sql(query: str, columns: Iterable[tuple[str, str]]) -> str:
    """Wrap a query with these columns and types, so that each column has the type in which it is stored."""
    casts = [f"{datatypes.to_storable_sql(ident(name), type_)} AS {ident(name)}" for name, type_ in columns]
    return f"SELECT {', '.join(casts)} FROM ({query})"


def empty_state(columns: Mapping[str, str], previous: TableState | None) -> TableState:
    """Return a state with these columns and no rows.

    A column keeps its field id from the `previous` state while its name and type stay. No id is ever used twice.
    """
    known = {(field.name, field.type): field for field in previous.fields} if previous else {}
    last_id = previous.last_field_id if previous else 0
    fields = []
    for name, type_ in columns.items():
        if (name, type_) not in known:
            known[name, type_] = Field(last_id + 1, name, type_)
            last_id += datatypes.field_count(type_)
        fields.append(known[name, type_])
    return TableState(tuple(fields), last_id)


class TableWriter:
    """Writes the files for new states of one table. Methods return the new state, which is not committed yet."""

    def __init__(
        self, engine: Engine, table: str, keeps_order: bool = True, share_rows: ShareRows | None = None
    ) -> None:
        """Make a writer.

        Args:
            keeps_order: If false, rows are written in any order, which saves the memory that DuckDB needs to keep it.
            share_rows: Takes over the search for rows by key, so that the table's readers need not repeat it.
        """
        self._share_rows = share_rows
        self._engine = engine
        self._keeps_order = keeps_order
        self._folder = folder_of(table)

    def rewrite(self, query: str, previous: TableState | None, columns: Sequence[tuple[str, str]] = ()) -> TableState:
        """Write a state with exactly the query's rows. Returns `previous` if that holds the same rows.

        A caller that knows the names and types of the query's `columns` spares DuckDB binding it once more.
        """
        columns = columns or self._engine.describe(query)
        state = self.append(empty_state(stored_columns(columns), previous), cast_columns_sql(query, columns))
        return self.reuse_if_unchanged(state, previous)

    def reuse_if_unchanged(self, state: TableState, previous: TableState | None) -> TableState:
        """Return `previous` in place of a new state with the same rows, so that dependents stay current.

        If only the field ids differ, the new state is kept and takes the previous content version.
        """
        if previous is None or not changes.have_same_rows(self._engine, state, previous):
            return state
        return previous if previous.fields == state.fields else replace(state, version=previous.version)

    def append(self, state: TableState, query: str, only: Collection[str] | None = None) -> TableState:
        """Add a query's rows to a state, without recording them as its change.

        The query has the state's columns, or `only` some of them. The others are then NULL.
        """
        fields = [field for field in state.fields if only is None or field.name in only]
        files = state.files + self._write_data_files(query, fields)
        return replace(state, files=files, change=None, version=new_id(), id=new_id())

    def replace_keys(self, previous: TableState, keys: str, columns: Sequence[str], query: str) -> TableState:
        """Replace the rows whose values in `columns` are in the table `keys` with the rows of a query."""
        return self.replace_rows(previous, self.find_rows(previous, keys, columns), query)

    def find_rows(self, state: TableState, keys: str, columns: Sequence[str]) -> str:
        """Return a table of the rows whose values in `columns` are in the table `keys`, with their positions."""
        scan, on = self._scan_near_keys(state, keys, columns), equal_on(columns, "s", "k")
        return self._engine.materialize(f"SELECT s.* FROM ({scan}) s SEMI JOIN {keys} k ON {on}")

    def replace_rows(self, previous: TableState, old_rows: str, query: str) -> TableState:
        """Replace the rows that `find_rows` has found with the rows of a query."""
        select = f"SELECT {idents(previous.columns)}"
        change = changes.difference_sql(f"{select} FROM {old_rows}", f"{select} FROM ({query})", previous.columns)
        return self.apply_change(previous, change, among=f"FROM {old_rows}")

    def rewrite_keys(self, previous: TableState, keys: str, columns: Sequence[str], query: str) -> TableState:
        """Do the same as `replace_keys` by writing all rows anew. It records no change."""
        on = equal_on(columns, "s", "k")
        others = f"SELECT s.* FROM ({self._engine.scan(previous)}) s ANTI JOIN {keys} k ON {on}"
        rows = f"{others} UNION ALL SELECT {idents(previous.columns)} FROM ({query})"
        return self.reuse_if_unchanged(self.append(empty_state(previous.columns, previous), rows), previous)

    def _scan_near_keys(self, state: TableState, keys: str, columns: Sequence[str]) -> str:
        """Return a query with positions for some of a state's rows, among which are all that have these keys.

        DuckDB pushes a join on one column with `=` into the scan, which then decodes little of the other rows. It does
        not do that for several columns, or where NULL equals NULL. So this joins on the most selective column alone.
        """
        scan = self._engine.scan(state, positions=True)
        if state.rows < SMALL_FILE_ROWS:
            return scan
        key_fields = [field for field in state.fields if find_name(field.name, columns)]
        flat = [field.name for field in key_fields if not datatypes.nested_parts(field.type)[0]][:_MAX_COLUMNS_TRIED]
        if not flat:
            return scan
        checks = ", ".join(f"count({ident(name)}) = count(*)" for name in flat)
        [has_no_nulls] = self._engine.rows(f"SELECT {checks} FROM {keys}")
        usable = {name: name for name in compress(flat, has_no_nulls)}
        if not usable:
            return scan
        name, share = most_selective(self._engine, state, keys, usable)
        values = f"SELECT {ident(name)} FROM {keys}"
        scan = scan_files_with_keys(self._engine, state, name, values)
        rows = f"SELECT s.* FROM ({scan}) s SEMI JOIN {keys} k ON s.{ident(name)} = k.{ident(name)}"
        if self._share_rows and share <= MAX_SHARE_OF_SHARED_ROWS:
            return self._share_rows(self._engine, state, name, values, rows)
        return rows

    def apply_change(self, previous: TableState, change: str, among: str | None = None) -> TableState:
        """Apply a net change to a state, and record it for incremental dependents. Returns `previous` if it is empty.

        Args:
            among: A query with positions that holds every row that the change may remove. It spares a full scan.

        Raises:
            DriftError: The change removes a row that the table does not hold.
        """
        engine = self._engine
        change = f"FROM {engine.materialize(change)}"
        sums = f"coalesce(sum(greatest({WEIGHT}, 0)), 0), coalesce(sum(greatest(-{WEIGHT}, 0)), 0)"
        [(added, removed)] = engine.rows(f"SELECT {sums} FROM ({change})")
        if not added and not removed:
            return previous
        state = previous
        if removed:
            among = among or self._scan_near_keys(previous, f"({change} WHERE {WEIGHT} < 0)", list(previous.columns))
            state = self._delete_rows(state, change, among, removed)
        state = self.append(state, changes.added_rows_sql(change))
        change_file = ChangeFile(previous.version, self._copy(change, "changes").path, added, removed)
        return self.compact(replace(state, change=change_file))

    @staticmethod
    def can_compact(state: TableState) -> bool:
        """Return whether `compact` with a limit of one file would change anything."""
        return bool(_files_to_merge(state, 1)) or len(state.deletes) > 1

    def compact(self, state: TableState, max_small_files: int = MAX_SMALL_FILES) -> TableState:
        """Merge small data files, those with many deleted rows, and the delete files. The rows stay the same."""
        engine = self._engine
        to_merge = _files_to_merge(state, max_small_files)
        if not to_merge and len(state.deletes) <= max_small_files:
            return state
        kept = replace(state, files=tuple(file for file in state.files if file not in to_merge))
        deletes: tuple[DeleteFile, ...] = ()
        if any(file.deleted for file in kept.files):
            deletes = (self._write_delete_file(kept, engine.scan_deletes(kept)),)
        merged = self._write_data_files(engine.scan(replace(state, files=to_merge)), state.fields) if to_merge else ()
        return replace(state, files=kept.files + merged, deletes=deletes)

    def _delete_rows(self, state: TableState, change: str, among: str, expected: int) -> TableState:
        """Add a delete file for the rows that a change removes. For a weight of -n, the first n stored copies go."""
        engine = self._engine
        position, removal_id = f"{FILE_INDEX}, {ROW_POSITION}", f"{INTERNAL_PREFIX}row"
        removals = f"SELECT *, row_number() OVER () AS {removal_id} FROM ({change}) WHERE {WEIGHT} < 0"
        copies = engine.materialize(
            f"SELECT {position}, {removal_id}, {WEIGHT} FROM ({among}) s JOIN ({removals}) g "
            f"ON {identical_sql(state.columns, 's', 'g')}"
        )
        positions = engine.materialize(
            f"SELECT {position} FROM {copies} QUALIFY "
            f"row_number() OVER (PARTITION BY {removal_id} ORDER BY {position}) <= -{WEIGHT}"
        )
        counts = dict(engine.rows(f"SELECT {FILE_INDEX}, count(*) FROM {positions} GROUP BY ALL"))
        if sum(counts.values()) != expected:
            raise DriftError("old rows that came out differently when computed again")
        files = tuple(replace(file, deleted=file.deleted + counts.get(i, 0)) for i, file in enumerate(state.files))
        delete_file = self._write_delete_file(state, f"FROM {positions}")
        return replace(state, files=files, deletes=(*state.deletes, delete_file))

    def _write_delete_file(self, state: TableState, positions: str) -> DeleteFile:
        base = self._engine.warehouse.location
        locations = literal([f"{base}/{file.path}" for file in state.files])
        select_list = f"{locations}[{FILE_INDEX} + 1] AS file_path, {ROW_POSITION} AS pos"
        # pyiceberg reads the paths as a dictionary, which pyarrow cannot fill from the encodings of version 2.
        file = self._copy(f"SELECT {select_list} FROM ({positions}) ORDER BY ALL", "data", DELETE_FIELDS, version=1)
        return DeleteFile(file.path, file.rows, file.size, base)

    def _write_data_files(self, query: str, fields: Sequence[Field]) -> tuple[DataFile, ...]:
        """Write a query's rows to one data file. Returns no file if there are no rows."""
        casts = ", ".join(f"CAST({ident(field.name)} AS {field.type}) AS {ident(field.name)}" for field in fields)
        file = self._copy(f"SELECT {casts} FROM ({query})", "data", fields)
        return (file,) if file.rows else ()

    def _copy(self, query: str, folder: str, fields: Sequence[Field] = (), version: int = 2) -> DataFile:
        """Write a query's rows to a new Parquet file in a folder of the table."""
        folder = f"{self._folder}/{folder}"
        return write_file(self._engine, query, folder, fields, version=version, keeps_order=self._keeps_order)


def _files_to_merge(state: TableState, max_small_files: int) -> tuple[DataFile, ...]:
    files = [file for file in state.files if file.deleted > file.rows * MAX_DELETED_SHARE]
    small = [file for file in state.files if file.rows - file.deleted < SMALL_FILE_ROWS]
    if len(small) > max_small_files:
        files += small
    return tuple(dict.fromkeys(files))
