"""What the reader of every format is given and what it returns, and two buffers for readers that parse in Python."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import ForgeError
from forge_dagster.sql.engine import Engine, empty_table_sql, path_list_sql

#: The column with the line on which a row starts in its file.
LINE = "_line"
#: The columns of the list of rows that are left out of a file. `row` is the whole row as text.
BAD_ROW_COLUMNS = {"line": "BIGINT", "column": TEXT, "value": TEXT, "reason": TEXT, "row": TEXT}
#: A larger file is not held in memory for a batch.
MAX_BYTES_FOR_BATCH = 128 << 10

#: How much memory a batch of rows may take, and what each cell takes besides its characters.
_BATCH_BYTES = 32 << 20
_CELL_OVERHEAD_BYTES = 60


@dataclass(frozen=True)
class OpenOptions:
    """What a reader is told about the file that it is to read."""

    #: The name under which the user knows the file.
    label: str
    settings: ReadSettings
    #: The type that the user has declared for each column.
    declared_types: Mapping[str, str]
    #: Column names, as `loose_name` spells them, that help to tell the header from a title.
    header_hints: Collection[str]
    #: Whether only the columns are wanted. The reader's query is then never run.
    header_only: bool
    #: Whether the file is assumed to be faultless, and only its `rows` or `unnumbered` are wanted.
    for_shortcut: bool
    #: Whether a bad row is left out and listed. Otherwise it refuses the whole file.
    quarantine: bool
    #: Whether the first release accepted the file. It then keeps the rows that it had.
    is_from_first_release: bool = False
    #: The header of an earlier reading, if the settings may have changed since.
    earlier_header_line: int | None = None

    @property
    def keeps_quarantined_rows(self) -> bool:
        """Whether rows that the first release could not read must stay in quarantine."""
        return self.quarantine and self.is_from_first_release


@dataclass(frozen=True)
class FileColumn:
    """One column of a file, before its values are converted."""

    name: str
    #: Its name in the reader's query, such as `c0`, and its type there.
    cell: str
    cell_type: str = TEXT
    #: The type that it gets unless one is declared. None if the file has no value to tell by.
    inferred_type: str | None = TEXT
    #: Whether its numbers have a decimal point whatever the rest of the file has, as in JSON.
    machine_numbers: bool = False


@dataclass(frozen=True)
class UnnumberedRows:
    """The rows of a text file in their order, for DuckDB to read on several threads."""

    #: Selects the `cell` of each column, and NULL as `_line`.
    query: str
    first_line: int
    #: Returns the number of lines from that on, or None. The query is only right if it gives as many rows.
    count_lines: Callable[[], int | None]


@dataclass(frozen=True)
class ParsedFile:
    """A file that is split into rows and cells, but not converted yet."""

    #: Selects the `cell` of each column, and `_line`.
    query: str
    columns: Sequence[FileColumn]
    #: Whether a column may be absent just because it has no values, as in JSON. No declared column is then missed.
    sparse: bool = False
    #: The read settings that the reader has detected, such as the delimiter.
    detected: dict[str, Any] = field(default_factory=dict)
    #: Sentences for the build to show, about lines that are left out or in doubt. They quote no value.
    remarks: Sequence[str] = ()
    #: Whether the file does not even have a header.
    is_empty: bool = False
    #: A query with `BAD_ROW_COLUMNS` for the rows that could not be split into cells, if there are any.
    bad_rows_sql: str | None = None
    #: The file, if it is Parquet and the cells are its columns as they are.
    parquet_path: Path | None = None
    #: For a shortcut, a small file may give each row as its line and then its cells, and a large one `unnumbered`.
    rows: Sequence[Sequence[int | str | None]] = ()
    unnumbered: UnnumberedRows | None = None

    @classmethod
    def empty(cls) -> "ParsedFile":
        return cls(empty_table_sql({LINE: "BIGINT"}), [], sparse=True, is_empty=True)


def has_value_sql(columns: Sequence[FileColumn]) -> str:
    """Return the condition that any of these text cells holds more than white space."""
    cells = ", ".join(column.cell for column in columns)
    # Most rows start with a visible ASCII character, which is many times faster to see.
    return rf"if({columns[0].cell} BETWEEN '!' AND '~', true, regexp_matches(concat({cells}), '[^\s\pZ]'))"


class RowSpool:
    """Passes rows of text cells from Python to DuckDB through temporary Parquet files, so that memory stays bounded."""

    def __init__(self, engine: Engine) -> None:
        self._folder = engine.temporary_folder()
        self._files: list[Path] = []
        #: The most cells that any row has had.
        self._width = 0
        # The batch that is not written yet.
        self._lines: list[int] = []
        self._rows: list[Sequence[str | None]] = []
        self._characters = 0

    def add(self, line: int, cells: Sequence[str | None]) -> None:
        """Add a row. If it is shorter than others, its remaining cells are NULL."""
        self._lines.append(line)
        self._rows.append(cells)
        self._characters += sum(map(len, filter(None, cells)))
        self._width = max(self._width, len(cells))
        if self._characters + _CELL_OVERHEAD_BYTES * (self._width + 1) * len(self._rows) > _BATCH_BYTES:
            self._write_batch()

    def query(self, width: int) -> str:
        """Return the query for all rows, with `_line` and at least `width` columns named `c0`, `c1` and so on."""
        if self._rows:
            self._write_batch()
        if not self._files:
            return empty_table_sql({**{f"c{index}": TEXT for index in range(width)}, LINE: "BIGINT"})
        padding = "".join(f", NULL::TEXT AS c{index}" for index in range(self._width, width))
        files = f"read_parquet({path_list_sql(self._files)}, union_by_name = true, hive_partitioning = false)"
        return f"SELECT *{padding} FROM {files}"

    def _write_batch(self) -> None:
        # Most CSV files never come here, and need not pay for this import.
        import pyarrow as pa
        import pyarrow.parquet as pq

        columns = enumerate(zip_longest(*self._rows))
        arrays = {f"c{index}": pa.array(values, pa.large_string()) for index, values in columns}
        file = self._folder / f"{len(self._files)}.parquet"
        pq.write_table(pa.table({**arrays, LINE: pa.array(self._lines, pa.int64())}), file)
        self._files.append(file)
        self._lines = []
        self._rows = []
        self._characters = 0


class BadRows:
    """Collects the rows that cannot be split into cells, for a source that quarantines them."""

    def __init__(self, engine: Engine, options: OpenOptions) -> None:
        self._spool = RowSpool(engine)
        self._quarantine = options.quarantine
        self._has_rows = False

    def add_or_raise(self, error: ForgeError, row: str) -> None:
        """List the row with its error. Raise that if there is no quarantine, or if it is not about one line."""
        [problem] = error.problems
        if not self._quarantine or problem.location is None or problem.location.line is None:
            raise error
        self._spool.add(problem.location.line, [None, None, problem.message, row])
        self._has_rows = True

    def query(self) -> str | None:
        """Return the query for the rows with `BAD_ROW_COLUMNS`, or None if there are none."""
        if not self._has_rows:
            return None
        return f"SELECT {LINE}, c0, c1, c2, c3 FROM ({self._spool.query(4)})"
