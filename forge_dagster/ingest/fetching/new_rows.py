"""Tells the new rows of an extract from those that earlier fetches have stored.

With a key, a row is *known* if it equals the last stored row with that key. So a row that goes from A to B and back to
A is stored three times. Without a key, rows are counted: if two equal rows were stored and three are read, one is new.
"""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from forge_dagster.core.datatypes import TEXT, UNTYPED, common_type
from forge_dagster.core.quoting import equal_on, ident, idents, literal
from forge_dagster.core.table_names import find_name
from forge_dagster.ingest.fetching.extract import Extract, ExtractWriter, read_batches
from forge_dagster.sql.engine import Engine, path_list_sql

_FILE, _ROW, _COPY = "_forge_file", "_forge_row", "_forge_copy"


class RowComparison:
    """Compares an extract with the files of earlier fetches, which are given oldest first."""

    def __init__(self, engine: Engine, extract: Extract, earlier: Sequence[Path]) -> None:
        self._engine = engine
        self._extract = extract
        self._earlier = list(earlier)
        new_types = engine.columns(_scan([extract.path]))
        old_types = engine.columns(_scan(earlier))
        del new_types[_FILE], old_types[_FILE]
        self._has_same_columns = new_types.keys() == old_types.keys()
        self._types = _common_types(old_types, new_types)
        self._old_names, self._new_names = old_types.keys(), new_types.keys()

    def has_same_rows(self) -> bool:
        """Return whether both sides have the same rows in any order. They must have equally many."""
        if not self._has_same_columns:
            return False
        old, new = (f"SELECT {idents(self._types)} FROM ({rows})" for rows in (self._old_rows(), self._new_rows()))
        # Different checksums settle it in one pass, and nearly always do.
        checksum = f"sum(hash(hash({idents(self._types)})))"
        if len({self._engine.value(f"SELECT {checksum} FROM ({rows})") for rows in (old, new)}) > 1:
            return False
        return not self._engine.exists(f"({old}) EXCEPT ALL ({new})")

    def known_rows(self, key: Sequence[str]) -> pa.ChunkedArray:
        """Return the positions in the extract of the rows that are known."""
        key_columns = [find_name(name, self._new_names) for name in key]
        if key and all(key_columns):
            old, new = self._by_key([name for name in key_columns if name])
        else:
            old, new = self._by_copy()
        same = equal_on([*self._types, _COPY], "n", "o")
        return self._engine.arrow(f"SELECT {_ROW} FROM ({new}) n SEMI JOIN ({old}) o ON {same}")[_ROW]

    def _by_key(self, key: Sequence[str]) -> tuple[str, str]:
        """Return the last stored row of each key, and the new rows. Both lack a key that one file has twice."""
        # Two fetches with the same bytes are one file, of which only the later counts here.
        self._earlier = list(reversed(dict.fromkeys(reversed(self._earlier))))
        age = f"list_position({literal([str(path) for path in self._earlier])}, {_FILE})"
        latest = f"FROM ({self._old_rows_like_new(key)}) QUALIFY {age} = max({age}) OVER (PARTITION BY {idents(key)})"
        is_alone = f"count(*) OVER (PARTITION BY {idents(key)}) = 1"
        old, new = (f"SELECT *, 1 AS {_COPY} FROM ({rows}) QUALIFY {is_alone}" for rows in (latest, self._new_rows()))
        return old, new

    def _by_copy(self) -> tuple[str, str]:
        """Return the stored and the new rows, with equal rows numbered on each side."""
        copy = f"row_number() OVER (PARTITION BY {idents(self._types)}) AS {_COPY}"
        sides = self._old_rows_like_new(list(self._types)), self._new_rows()
        old, new = (f"SELECT *, {copy} FROM ({rows})" for rows in sides)
        return old, new

    def _old_rows_like_new(self, columns: Sequence[str]) -> str:
        is_alike = equal_on(columns, "o", "n")
        return f"SELECT o.* FROM ({self._old_rows()}) o SEMI JOIN ({self._new_rows()}) n ON {is_alike}"

    def _old_rows(self) -> str:
        return f"SELECT {self._casts(self._old_names)}, {_FILE} FROM ({_scan(self._earlier)})"

    def _new_rows(self) -> str:
        position = f"row_number() OVER () - 1 AS {_ROW}"
        return f"SELECT {self._casts(self._new_names)}, {position} FROM ({_scan([self._extract.path])})"

    def _casts(self, present: Collection[str]) -> str:
        return ", ".join(
            f"CAST({ident(name) if name in present else 'NULL'} AS {type_}) AS {ident(name)}"
            for name, type_ in self._types.items()
        )


def _scan(paths: Sequence[Path]) -> str:
    options = f"union_by_name = true, hive_partitioning = false, filename = {literal(_FILE)}"
    return f"FROM read_parquet({path_list_sql(paths)}, {options})"


def _common_types(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str]:
    """Return the type in which each column is compared. Text serves where the two sides have none in common."""
    types = {}
    for name in {**old, **new}:
        found = [side[name] for side in (old, new) if side.get(name, UNTYPED) != UNTYPED] or [TEXT]
        types[name] = common_type(found[0], found[-1]) or TEXT
    return types


def without_rows(extract: Extract, positions: pa.ChunkedArray) -> Extract:
    """Write an extract anew, without the rows at these positions."""
    is_kept = np.ones(extract.rows, dtype=bool)
    is_kept[positions.to_numpy()] = False
    with ExtractWriter(extract.path.parent) as writer:
        start = 0
        for batch in read_batches(extract.path):
            writer.add(batch.filter(is_kept[start : start + batch.num_rows]))
            start += batch.num_rows
        remaining = writer.finish()
    assert remaining is not None
    return remaining
