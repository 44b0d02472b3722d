"""Rewrites the files of some states without certain rows or cells, and gives the states that name the new files.

States share their files, so each file is looked at once, however many states it is in. The rows keep their order, and
the position deletes that refer to a file are renumbered.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.table_names import folder_of
from forge_dagster.core.tables import WEIGHT, ChangeFile, DataFile, DeleteFile, Field, TableState
from forge_dagster.sql.engine import ROW_POSITION, Engine
from forge_dagster.sql.parquet_files import write_file
from forge_dagster.sql.writer import DELETE_FIELDS


@dataclass(frozen=True)
class Edit:
    """What to do to each row of a file, as SQL over its columns."""

    removes: str = "false"
    #: By column, the condition under which it changes, and its new value.
    changes: Mapping[str, tuple[str, str]] = field(default_factory=dict)

    @property
    def touches(self) -> str:
        return " OR ".join([self.removes, *(condition for condition, _ in self.changes.values())])

    def apply_sql(self, rows: str) -> str:
        new = ", ".join(
            f"if({when}, {value}, {ident(name)}) AS {ident(name)}" for name, (when, value) in self.changes.items()
        )
        return f"SELECT * {f'REPLACE ({new})' if new else ''} FROM ({rows}) WHERE ({self.removes}) IS NOT TRUE"


#: Returns the edit for a file with these columns.
EditFor = Callable[[Sequence[str]], Edit]


def rewrite_states(
    engine: Engine, table: str, states: Sequence[TableState], edit_for: EditFor | None
) -> dict[str, TableState]:
    """Return the states by id, with their rows edited. Without an edit, the rows go that all of them have deleted."""
    rewriter = _Rewriter(engine, table, states, edit_for)
    return {state.id: rewriter.rewritten(state) for state in states}


class _Rewriter:
    def __init__(self, engine: Engine, table: str, states: Sequence[TableState], edit_for: EditFor | None) -> None:
        self._engine = engine
        self._folder = folder_of(table)
        self._edit_for = edit_for
        #: By the name of each data file that has changed: the new one if any row is left, and the positions that went.
        self._new_files: dict[str, tuple[DataFile | None, list[int]]] = {}
        self._new_deletes: dict[str, tuple[DeleteFile | None, Counter[str]]] = {}
        self._new_changes: dict[str, ChangeFile] = {}
        users: dict[str, list[tuple[TableState, DataFile]]] = {}
        for state in states:
            for file in state.files:
                users.setdefault(file.path, []).append((state, file))
        for uses in users.values():
            with engine.scratch():
                self._rewrite_data_file(uses)

    def rewritten(self, state: TableState) -> TableState:
        if state.change and self._edit_for:
            state = replace(state, change=self._rewrite_change(state.change, self._edit_for))
        if not any(_name(file.path) in self._new_files for file in state.files):
            return state
        deletes = [self._rewrite_deletes(file) for file in state.deletes]
        deleted = sum((counts for _, counts in deletes), Counter())
        files = filter(None, (self._new_files.get(_name(file.path), (file,))[0] for file in state.files))
        return replace(
            state,
            files=tuple(replace(file, deleted=deleted[_name(file.path)]) for file in files),
            deletes=tuple(file for file, _ in deletes if file),
        )

    def _rewrite_data_file(self, uses: Sequence[tuple[TableState, DataFile]]) -> None:
        file = uses[0][1]
        if self._edit_for is None and not all(each.deleted for _, each in uses):
            return
        fields = self._fields_in(file, (item for state, _ in uses for item in state.fields))
        rows = self._engine.scan(TableState(fields, 0, (file,)), positions=True)
        if self._edit_for:
            edit = self._edit_for([item.name for item in fields])
            conditions = ", ".join([edit.removes, *(condition for condition, _ in edit.changes.values())])
            hits = self._engine.rows(f"SELECT {ROW_POSITION}, {conditions} FROM ({rows}) WHERE {edit.touches}")
        else:
            edit, hits = Edit(), [(position, True) for position in self._deleted_in_all(uses)]
        if not hits:
            return
        # A filter by position keeps the rows' order, which a join with the erased values would not.
        removed, *changed = (sorted(hit[0] for hit in hits if hit[at]) for at in range(1, len(hits[0])))
        by_position = Edit(
            _is_at_sql(removed),
            {
                name: (_is_at_sql(at), value)
                for (name, (_, value)), at in zip(edit.changes.items(), changed, strict=True)
            },
        )
        columns = ", ".join(f"CAST({ident(item.name)} AS {item.type}) AS {ident(item.name)}" for item in fields)
        new = write_file(
            self._engine, f"SELECT {columns} FROM ({by_position.apply_sql(rows)})", f"{self._folder}/data", fields
        )
        self._new_files[_name(file.path)] = (new if new.rows else None, removed)

    def _fields_in(self, file: DataFile, known: Iterable[Field]) -> tuple[Field, ...]:
        """Return the fields that a file has. A state may have more, and one that shares it may have fewer."""
        paths = self._engine.warehouse_paths_sql([file.path])
        present = {field_id for (field_id,) in self._engine.rows(f"SELECT field_id FROM parquet_schema({paths})")}
        return tuple({item.id: item for item in known if item.id in present}.values())

    def _deleted_in_all(self, uses: Sequence[tuple[TableState, DataFile]]) -> list[int]:
        fewest: list[TableState] = []
        for state, file in sorted(uses, key=lambda use: len(use[0].deletes)):
            if not any(set(other.deletes) <= set(state.deletes) for other in fewest):
                fewest.append(replace(state, files=(file,)))
        positions = (f"SELECT {ROW_POSITION} FROM ({self._engine.scan_deletes(state)})" for state in fewest)
        return [position for (position,) in self._engine.rows(" INTERSECT ".join(positions))]

    def _rewrite_deletes(self, file: DeleteFile) -> tuple[DeleteFile | None, Counter[str]]:
        """Return a delete file for the new data files, and how many rows it deletes from each, by its name."""
        if file.path in self._new_deletes:
            return self._new_deletes[file.path]
        engine, base = self._engine, self._engine.warehouse.location
        stored = f"read_parquet({engine.warehouse_paths_sql([file.path])}, hive_partitioning = false)"
        rows = f"SELECT file_path, pos, parse_filename(file_path) AS name FROM {stored}"
        counts = Counter(dict(engine.rows(f"SELECT name, count(*) FROM ({rows}) GROUP BY name")))
        new: DeleteFile | None = file
        if moved := counts.keys() & self._new_files.keys():
            here = f"{literal(base)} || substr(file_path, {len(file.base) + 1})"
            parts = [f"SELECT {here} AS file_path, pos FROM ({rows}) WHERE name NOT IN {literal(sorted(moved))}"]
            for name in moved:
                data_file, removed = self._new_files[name]
                gaps = f"FROM unnest({literal(removed)}::BIGINT[]) WITH ORDINALITY AS gaps(gap, n)"
                if data_file:
                    parts.append(
                        f"SELECT {literal(f'{base}/{data_file.path}')}, pos - coalesce(n, 0) FROM ({rows}) "
                        f"ASOF LEFT JOIN ({gaps}) ON pos >= gap "
                        f"WHERE name = {literal(name)} AND pos IS DISTINCT FROM gap"
                    )
            query = f"FROM ({' UNION ALL '.join(parts)}) ORDER BY ALL"
            counts = Counter(dict(engine.rows(f"SELECT parse_filename(file_path), count(*) FROM ({query}) GROUP BY 1")))
            written = write_file(engine, query, f"{self._folder}/data", DELETE_FIELDS, version=1) if counts else None
            new = DeleteFile(written.path, written.rows, written.size, base) if written else None
        self._new_deletes[file.path] = new, counts
        return new, counts

    def _rewrite_change(self, change: ChangeFile, edit_for: EditFor) -> ChangeFile:
        if change.path not in self._new_changes:
            engine, rows = self._engine, self._engine.scan_change(change)
            edit, new = edit_for(list(engine.columns(rows))), change
            if engine.exists(f"{rows} WHERE {edit.touches}"):
                new = replace(change, path=write_file(engine, edit.apply_sql(rows), f"{self._folder}/changes").path)
                sums = f"coalesce(sum(greatest({WEIGHT}, 0)), 0), coalesce(sum(greatest(-{WEIGHT}, 0)), 0)"
                [(added, removed)] = engine.rows(f"SELECT {sums} {engine.scan_change(new)}")
                new = replace(new, added=added, removed=removed)
            self._new_changes[change.path] = new
        return self._new_changes[change.path]


def _name(path: str) -> str:
    return PurePosixPath(path).name


def _is_at_sql(positions: Sequence[int]) -> str:
    """Return the condition that a row is at one of some positions, as a lookup in a string of bits."""
    if not positions:
        return "false"
    bits = bytearray(positions[-1] // 8 + 2)
    for position in positions:
        bits[position // 8] |= 0x80 >> position % 8
    return f"get_bit(unhex('{bits.hex()}')::BIT, least({ROW_POSITION}, {len(bits) * 8 - 1})::INTEGER) = 1"
