"""A DuckDB connection that can reach FORGE's own files and nothing else."""

import glob
import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import TYPE_CHECKING, Any, Self

import duckdb
import duckdb.func

from forge_dagster.core.datatypes import OFFLINE
from forge_dagster.core.errors import ForgeError, InvalidError, Location
from forge_dagster.core.quoting import ident, literal, table_ident
from forge_dagster.core.tables import INTERNAL_PREFIX, ChangeFile, TableState
from forge_dagster.store.warehouse.base import Warehouse

if TYPE_CHECKING:
    import pyarrow as pa

#: Where a scanned row is stored: its file's index in the state, and its position in that file.
FILE_INDEX, ROW_POSITION = f"{INTERNAL_PREFIX}file", f"{INTERNAL_PREFIX}position"


#: DuckDB raises these before it reads any row, so they quote none.
_ABOUT_THE_QUERY = ("Parser", "Binder", "Catalog", "Syntax")
TOO_DEEP_MESSAGE = "The SQL is nested more than 1,000 levels deep, which is DuckDB's limit."
_RUN_VERIFY = "Run forge verify, which finds missing and damaged files."
_KINDS = {
    "Conversion": "Conversion error: a value does not fit the type that it is converted to.",
    "Out of Range": "Overflow: a value is out of range for its type or its function.",
    "Invalid Input": "Invalid input: a function or a subquery cannot work with a value.",
}
#: When FORGE's S3 file system raises, DuckDB passes on only the text of the traceback. Its last line has the error.
_FROM_STORAGE = re.compile(
    r"Traceback \(most recent call last\):\n(?:  .*\n)*"
    r"(?:\w+\.)*(?P<kind>OutageError|NoKeysError|FileNotFoundError): (?P<text>.*)"
)


class SqlError(ForgeError):
    """DuckDB refused a statement. `line` counts within it, where DuckDB says so.

    `from_storage` says that the statement is not at fault: a file in a bucket could not be read.
    """

    def __init__(self, error: duckdb.Error, statement: str = "") -> None:
        text = str(error)
        try:
            self.details: dict[str, str] = json.JSONDecoder().raw_decode(text[text.index("{") :])[0]
            self.message = self.details["exception_message"]
        except (ValueError, KeyError):
            self.details, self.message = {}, text
        self.offset = int(self.details["position"]) if "position" in self.details else None
        self.line = self.line_in(statement)
        # Users' SQL can raise any text too, but never with this type.
        cause = _FROM_STORAGE.match(self.message) if self.details.get("exception_type") == "Invalid" else None
        self.from_storage = cause is not None
        if cause:
            self.message = cause["text"].removeprefix("[Errno 2] ")
        self.systemic = self.from_storage or isinstance(error, duckdb.OutOfMemoryException | duckdb.IOException)
        hint = "Raise engine.memory_limit or lower engine.threads in forge.yaml."
        first = self.message.strip().partition("\n")[0].rstrip(".!:") + "."
        if not isinstance(error, duckdb.OutOfMemoryException):
            is_stored = re.search(r"warehouse/\S*[0-9a-f]{20}\.parquet", self.message) and "write" not in self.message
            hint = _RUN_VERIFY if is_stored else ""
        if cause:
            hint = _RUN_VERIFY if cause["kind"] == "FileNotFoundError" else ""
        kind = self.details.get("exception_type", type(error).__name__.removesuffix("Exception"))
        if not self.systemic and kind not in _ABOUT_THE_QUERY:
            self.redacted = _KINDS.get(kind, f"{kind} error.")
        if first.startswith(("Max expression depth", "Maximum tree depth")):
            first = TOO_DEEP_MESSAGE
            hint = "Each term of a sum and each CTE adds one. Group terms in brackets, or split the query."
        super().__init__(first, hint=hint)

    def line_in(self, statement: str) -> int | None:
        text = statement.encode()
        return None if self.offset is None or self.offset > len(text) else text[: self.offset].count(b"\n") + 1


@contextmanager
def locate_sql_errors(location: Location) -> Iterator[None]:
    """For SQL that FORGE made from what its user wrote there."""
    try:
        yield
    except SqlError as error:
        raise error.at(location) from None


class Engine:
    """One in-memory database over a warehouse.

    What it makes for itself lives in the schema `forge`, which no dataset or CTE can shadow.
    """

    def __init__(
        self,
        warehouse: Warehouse,
        options: Mapping[str, Any] | None = None,
        *,
        spill: Path | None = None,
        connection: duckdb.DuckDBPyConnection | None = None,
        reach: Sequence[Path] | None = None,
    ) -> None:
        """`reach` lists the folders that it may use, in place of the warehouse."""
        self.warehouse = warehouse
        self.options = dict(options or {})
        #: Warehouse files that were staged, for the store to keep or discard.
        self.staged_paths: list[str] = []
        #: Where files are staged. Anywhere but in the warehouse, they can be read but never published.
        self.staging_prefix = Path()
        if spill:
            spill.mkdir(parents=True, exist_ok=True)
        self._folder = TemporaryDirectory(prefix="forge-", dir=spill, ignore_cleanup_errors=True)
        self.folder = Path(self._folder.name).resolve()
        self._reach = [self.folder, *([warehouse.folder] if reach is None else reach)]
        self._reads_warehouse = reach is None
        self._numbers = count(1)
        self._functions: set[str] = set()
        self._made: list[tuple[str, str] | Path] = []
        self.connection = connection or duckdb.connect(config=dict(OFFLINE))
        try:
            self._confine()
        except SqlError as error:
            self.close()
            raise InvalidError(f"DuckDB refused a setting: {error}") from None

    def _confine(self) -> None:
        remote = self.warehouse.register_with_duckdb(self.connection) if self._reads_warehouse else []
        settings = {
            **OFFLINE,
            **self.options,
            "TimeZone": "UTC",
            "Calendar": "gregorian",
            "errors_as_json": True,
            "enable_progress_bar": False,
            "python_enable_replacements": False,
            "parquet_metadata_cache": True,
            "enable_external_file_cache": False,
            "temp_directory": self.folder / "spill",
            "allowed_directories": [*remote, *(each for path in self._reach for each in (path, _as_pattern(path)))],
            "enable_external_access": False,
            "lock_configuration": True,
        }
        self.execute("".join(f"SET {name} = {literal(value)};" for name, value in settings.items()))
        self.execute("CREATE SCHEMA forge")

    def can_access(self, path: Path) -> bool:
        return any(map(path.resolve().is_relative_to, self._reach))

    def close(self) -> None:
        self.connection.close()
        self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def translate_errors(self, statement: str = "") -> Iterator[None]:
        """Turn what DuckDB raises into FORGE's errors."""
        try:
            yield
        except duckdb.InterruptException:
            raise KeyboardInterrupt from None
        except duckdb.Error as error:
            raise SqlError(error, statement) from None
        except RuntimeError as error:
            if "interrupted" in str(error):
                raise KeyboardInterrupt from None
            raise

    def execute(self, statement: str) -> None:
        with self.translate_errors(statement):
            # A result that is left unfinished would make DuckDB refuse the next relation.
            self.connection.execute(statement).fetchall()

    def rows(self, query: str, *parameters: object) -> list[tuple[Any, ...]]:
        with self.translate_errors(query):
            return self.connection.execute(query, parameters).fetchall()

    def value(self, query: str, *parameters: object) -> Any:
        """The first value of the first row, or None."""
        rows = self.rows(query, *parameters)
        return rows[0][0] if rows else None

    def count(self, query: str) -> int:
        return int(self.value(f"SELECT count(*) FROM ({query})"))

    def exists(self, query: str) -> bool:
        return bool(self.rows(f"SELECT 1 FROM ({query}) LIMIT 1"))

    def sample(self, query: str, most: int) -> list[dict[str, str | None]]:
        """Some rows, with every value as text."""
        rows = self.rows(f"SELECT CAST(COLUMNS(*) AS TEXT) FROM ({query}) LIMIT {most}")
        names = [column[0] for column in self.connection.description]
        return [dict(zip(names, row, strict=True)) for row in rows]

    def arrow(self, query: str) -> "pa.Table":
        with self.translate_errors(query):
            return self.connection.sql(query).to_arrow_table()

    def describe(self, query: str) -> list[tuple[str, str]]:
        """A query's column names, which may repeat, and types."""
        return [(name, type_) for name, type_, *_ in self.rows(f"DESCRIBE {query}")]

    def columns(self, query: str) -> dict[str, str]:
        return dict(self.describe(query))

    @contextmanager
    def scratch(self) -> Iterator[None]:
        """Drop the views, tables and folders that the block makes."""
        start = len(self._made)
        try:
            yield
        finally:
            while len(self._made) > start:
                made = self._made.pop()
                if isinstance(made, Path):
                    shutil.rmtree(made, ignore_errors=True)
                else:
                    with suppress(duckdb.Error):
                        self.connection.execute(f"DROP {made[0]} IF EXISTS {made[1]}")

    def temporary_folder(self) -> Path:
        folder = Path(mkdtemp(dir=self.folder))
        self._made.append(folder)
        return folder

    def bind(self, table: str, query: str) -> None:
        """Give a query the name by which users' SQL reads it."""
        schema, dot, _ = table.partition(".")
        prefix = f"CREATE SCHEMA IF NOT EXISTS {ident(schema)};" if dot else ""
        self.execute(f"{prefix}CREATE OR REPLACE VIEW {table_ident(table)} AS {query}")
        self._made.append(("VIEW", table_ident(table)))

    def create_view(self, query: str) -> str:
        """Name a query. DuckDB refuses a view that writes, even from inside a CTE."""
        return self._create("VIEW", query)

    def materialize(self, query: str) -> str:
        """Compute a query once, and name its rows."""
        return self._create("TABLE", query)

    def _create(self, kind: str, query: str) -> str:
        name = f"forge.t{next(self._numbers):09}"
        self.execute(self.create_statement(query, kind, name))
        self._made.append((kind, name))
        return name

    @staticmethod
    def create_statement(query: str, kind: str = "VIEW", name: str = "forge.t000000000") -> str:
        """The statement that names a query. Errors met while reading a view count their offset in it."""
        return f"CREATE {kind:5} {name} AS {query}"

    def load_arrow(self, data: Any) -> str:
        """Copy an Arrow table or stream into the engine, and name its rows."""
        with self.translate_errors():
            self.connection.register(f"{INTERNAL_PREFIX}incoming", data)
        try:
            return self.materialize(f"FROM {INTERNAL_PREFIX}incoming")
        finally:
            self.connection.unregister(f"{INTERNAL_PREFIX}incoming")

    def register_function(self, function: Callable[..., "pa.Array"], parameters: Sequence[str], result: str) -> str:
        """Name a function of Arrow arrays for SQL. It sees no NULL, and runs once however often its result is used."""
        name = INTERNAL_PREFIX + function.__name__
        if name not in self._functions:
            given: list[Any] = [self.connection.sqltype(type_) for type_ in parameters]
            arrow = duckdb.func.PythonUDFType.ARROW
            self.connection.create_function(
                name, function, given, self.connection.sqltype(result), type=arrow, side_effects=True
            )
            self._functions.add(name)
        return name

    def scan(self, state: TableState, positions: bool = False) -> str:
        """The query for a state's rows. Columns are matched by field id, so one that a file lacks is NULL."""
        if not state.files:
            return empty_table_sql(
                {**state.columns, **({FILE_INDEX: "BIGINT", ROW_POSITION: "BIGINT"} if positions else {})}
            )
        picks = [f"c{field.id} AS {ident(field.name)}" for field in state.fields]
        if positions:
            picks += [f"file_index::BIGINT AS {FILE_INDEX}", f"file_row_number AS {ROW_POSITION}"]
        schema = ", ".join(
            f"{field.id}: {{name: 'c{field.id}', type: {literal(field.type)}, default_value: NULL}}"
            for field in state.fields
        )
        files = self.warehouse_paths_sql([file.path for file in state.files])
        reader = f"read_parquet({files}, schema = MAP {{{schema}}}, hive_partitioning = false)"
        query = f"SELECT {', '.join(picks)} FROM {reader}"
        if not state.deletes:
            return query
        return (
            f"{query} ANTI JOIN ({self.scan_deletes(state)}) gone "
            f"ON gone.{FILE_INDEX} * {1 << 40} + gone.{ROW_POSITION} = file_index::BIGINT * {1 << 40} + file_row_number"
        )

    def scan_deletes(self, state: TableState) -> str:
        """The query for a state's position deletes. They match files by name, so a warehouse can move."""
        names = ", ".join(f"({literal(Path(file.path).name)}, {index})" for index, file in enumerate(state.files))
        deletes = self.warehouse_paths_sql([file.path for file in state.deletes])
        return (
            f"SELECT {FILE_INDEX}::BIGINT AS {FILE_INDEX}, pos AS {ROW_POSITION} "
            f"FROM read_parquet({deletes}, hive_partitioning = false) "
            f"JOIN (VALUES {names}) files(name, {FILE_INDEX}) ON name = parse_filename(file_path)"
        )

    def scan_change(self, change: ChangeFile) -> str:
        return f"FROM read_parquet({self.warehouse_paths_sql([change.path])}, hive_partitioning = false)"

    def warehouse_paths_sql(self, files: Sequence[str]) -> str:
        return literal([self.warehouse.duckdb_path(file) for file in files])


def path_list_sql(files: Sequence[Path]) -> str:
    return literal([_as_pattern(file) for file in files])


def _as_pattern(path: Path) -> str:
    """DuckDB's readers would take * ? and [ in a path as wildcards."""
    return glob.escape(str(path))


def empty_table_sql(columns: Mapping[str, str]) -> str:
    picks = ", ".join(f"CAST(NULL AS {type_}) AS {ident(name)}" for name, type_ in columns.items())
    return f"SELECT {picks} WHERE false"


def values_sql(columns: Mapping[str, str], rows: Iterable[Sequence[Any]]) -> str:
    """A query for a few given rows, which has its columns also where there are none."""
    values = ", ".join(f"({', '.join(map(literal, row))})" for row in rows)
    return empty_table_sql(columns) + (f" UNION ALL VALUES {values}" if values else "")
