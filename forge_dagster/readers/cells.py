"""What every format's reader returns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from forge_dagster.datatypes import TEXT
from forge_dagster.engine.session import Engine, empty, path_list
from forge_dagster.errors import ForgeError, Place
from forge_dagster.tables import INTERNAL

LINE = "_line"
#: The columns that FORGE adds to raw rows and to history. A file's column of such a name gets the suffix `_1`.
ADDED = ("_file", LINE, "_arrived_at", "_delivery", "_from", "_to")
BATCH = 100_000


@dataclass(frozen=True)
class Column:
    """`cell` is the column of the query, of type `held`.

    `natural` is its type if undeclared, and None if the file has no value to tell by. `plain` says that its
    numbers are in machine form whatever the file's decimal mark.
    """

    name: str
    cell: str
    held: str = TEXT
    natural: str | None = TEXT
    plain: bool = False


@dataclass(frozen=True)
class Cells:
    """A file's rows before conversion: a query for each column's cell and for `_line`."""

    query: str
    columns: Sequence[Column]
    #: Whether a column that no row mentions simply has no values.
    sparse: bool = False
    reading: dict[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()


def column_names(names: Sequence[str], place: Place) -> list[str]:
    """Names without outer spaces. An empty one is named after its position."""
    cleaned: dict[str, str] = {}
    for position, written in enumerate(names, 1):
        name = written.strip().lstrip("\ufeff") or f"column{position}"
        if name.lower() in ADDED:
            name += "_1"
        if name.lower().startswith(INTERNAL):
            name = name.lstrip("_")
        if name.lower() in cleaned:
            raise ForgeError(f'Two columns are named "{name}".', place, "Rename one of them in the file.")
        cleaned[name.lower()] = name
    return list(cleaned.values())


class Spool:
    """Text cells that were parsed in Python, on their way to the engine in batches of bounded size."""

    def __init__(self, engine: Engine) -> None:
        self._folder = engine.temporary_folder()
        self._files: list[Path] = []

    def add(self, lines: Sequence[int], columns: Iterable[Sequence[str | None]]) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        cells = {f"c{index}": pa.array(values, pa.large_string()) for index, values in enumerate(columns)}
        self._files.append(self._folder / f"{len(self._files)}.parquet")
        pq.write_table(pa.table({**cells, LINE: pa.array(lines, pa.int64())}), self._files[-1])

    def query(self, width: int) -> str:
        if not self._files:
            return empty({**{f"c{index}": TEXT for index in range(width)}, LINE: "BIGINT"})
        return f"FROM read_parquet({path_list(self._files)}, union_by_name = true, hive_partitioning = false)"
