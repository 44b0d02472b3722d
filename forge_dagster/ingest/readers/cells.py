"""What every format's reader returns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import ForgeError, Location
from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.ingest.readers.limits import validate_column_count
from forge_dagster.sql.engine import Engine, empty_table_sql, path_list_sql

LINE = "_line"
#: The columns that FORGE adds to raw rows and to history. A file's column of such a name gets the suffix `_1`.
ADDED = ("_file", LINE, "_arrived_at", "_delivery", "_from", "_to")
#: What a batch of cells may hold in memory, in characters and with a fixed cost for each cell.
_BATCH, _CELL = 32 << 20, 60
#: Of the rows that are left out of a file. `row` is the whole row as text.
BAD_ROW_COLUMNS = {"line": "BIGINT", **dict.fromkeys(("column", "value", "reason", "row"), TEXT)}


@dataclass(frozen=True)
class OpenOptions:
    """How to open a file that its user knows as `label`. The `known` names, in lower case, help to find the header.

    If it is `lenient`, a bad row is left out and listed instead of refusing the file.
    """

    label: str
    settings: ReadSettings
    declared_types: Mapping[str, str]
    header_hints: Collection[str]
    header_only: bool
    quarantine: bool


@dataclass(frozen=True)
class FileColumn:
    """`cell` is the column of the query, of type `held`.

    `natural` is its type if undeclared, and None if the file has no value to tell by. `plain` says that its
    numbers are in machine form whatever the file's decimal mark.
    """

    name: str
    cell: str
    cell_type: str = TEXT
    inferred_type: str | None = TEXT
    machine_numbers: bool = False


@dataclass(frozen=True)
class ParsedFile:
    """A file's rows before conversion: a query for each column's cell and for `_line`."""

    query: str
    columns: Sequence[FileColumn]
    #: Whether a column that no row mentions simply has no values.
    sparse: bool = False
    detected: dict[str, Any] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    #: A query for the rows that could not be split into cells, if there are any.
    bad_rows_sql: str | None = None

    @classmethod
    def empty(cls, engine: Engine, label: str) -> "ParsedFile":
        return cls(RowSpool(engine).query(0), [], sparse=True, warnings=[f"{label} is empty."])


def clean_column_names(names: Sequence[str], location: Location) -> list[str]:
    """Names without outer spaces. An empty one is named after its position."""
    validate_column_count(len(names), location)
    cleaned: dict[str, str] = {}
    for position, written in enumerate(names, 1):
        name = written.replace("\0", "").strip().lstrip("\ufeff") or f"column{position}"
        if name.lower() in ADDED:
            name += "_1"
        if name.lower().startswith(INTERNAL_PREFIX):
            name = name.lstrip("_")
        if name.lower() in cleaned:
            raise ForgeError(f'Two columns are named "{name}".', location, "Rename one of them in the file.")
        cleaned[name.lower()] = name
    return list(cleaned.values())


class RowSpool:
    """Rows of text cells that were parsed in Python, on their way to the engine in batches of bounded size."""

    def __init__(self, engine: Engine) -> None:
        self._folder = engine.temporary_folder()
        self._files: list[Path] = []
        self._lines: list[int] = []
        self._rows: list[Sequence[str | None]] = []
        self._size = self._width = 0

    def add(self, line: int, cells: Sequence[str | None]) -> None:
        """A short row has NULL for the rest."""
        self._lines.append(line)
        self._rows.append(cells)
        self._size += sum(map(len, filter(None, cells)))
        self._width = max(self._width, len(cells))
        if self._size + _CELL * (self._width + 1) * len(self._rows) > _BATCH:
            self._write()

    def _write(self) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        cells = {f"c{index}": pa.array(each, pa.large_string()) for index, each in enumerate(zip_longest(*self._rows))}
        self._files.append(self._folder / f"{len(self._files)}.parquet")
        pq.write_table(pa.table({**cells, LINE: pa.array(self._lines, pa.int64())}), self._files[-1])
        self._lines, self._rows, self._size = [], [], 0

    def query(self, width: int) -> str:
        if self._rows:
            self._write()
        if not self._files:
            return empty_table_sql({**{f"c{index}": TEXT for index in range(width)}, LINE: "BIGINT"})
        more = "".join(f", NULL::TEXT AS c{index}" for index in range(self._width, width))
        files = f"read_parquet({path_list_sql(self._files)}, union_by_name = true, hive_partitioning = false)"
        return f"SELECT *{more} FROM {files}"


class BadRows:
    """The rows that cannot be split into cells."""

    def __init__(self, engine: Engine, opening: OpenOptions) -> None:
        self._spool, self._lenient, self._any = RowSpool(engine), opening.quarantine, False

    def add_or_raise(self, error: ForgeError, row: str) -> None:
        [problem] = error.problems
        if not self._lenient or problem.location is None or problem.location.line is None:
            raise error
        self._spool.add(problem.location.line, [None, None, problem.message, row])
        self._any = True

    def query(self) -> str | None:
        return f"SELECT {LINE}, c0, c1, c2, c3 FROM ({self._spool.query(4)})" if self._any else None
