"""The engine: a DuckDB connection that can reach FORGE's own files and nothing else.

It reads table states, runs SQL and stages Parquet files. It commits nothing: only the store does.

Throughout FORGE a set of rows is passed around as the text of a query, and larger queries are built around it:

    orders = engine.scan(state)                                       # SELECT ... FROM read_parquet([...])
    large = engine.materialize(f"FROM ({orders}) WHERE total > 100")  # forge.t000000001
    engine.count(f"FROM {large}")

Each statement is logged at DEBUG level before it runs, without the values of its parameters.
"""

import copy
import dataclasses
import glob
import json
import logging
import re
import shutil
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import TYPE_CHECKING, Any, Self

import duckdb
import duckdb.func

from forge_dagster.core.datatypes import OFFLINE
from forge_dagster.core.errors import ErrorCode, ForgeError, InvalidError, Location
from forge_dagster.core.quoting import ident, idents, literal, table_ident
from forge_dagster.core.tables import INTERNAL_PREFIX, ChangeFile, TableState, new_id
from forge_dagster.sql.shared_clock import SharedClock
from forge_dagster.store.warehouse.base import Warehouse

if TYPE_CHECKING:
    import pyarrow as pa

logger = logging.getLogger(__name__)

#: The columns that tell where a scanned row is stored: its file's index in the state, and its position in that file.
FILE_INDEX, ROW_POSITION = f"{INTERNAL_PREFIX}file", f"{INTERNAL_PREFIX}position"
#: More rows than any file has. `file index * this + position` identifies a row in one integer.
_MAX_FILE_ROWS = 1 << 40

#: The catalog of the tables that several steps may read.
_SHARED_CATALOG = "forge_shared"
#: These settings would otherwise apply to one connection only, and not to the workers of an engine.
_SETTINGS_FOR_ALL_CONNECTIONS = {
    "TimeZone": "UTC",
    "Calendar": "gregorian",
    "errors_as_json": True,
    "python_enable_replacements": False,
    "parquet_metadata_cache": True,
}

_VERIFY_HINT = "Run forge verify, which finds missing and damaged files."
#: DuckDB raises errors of these kinds before it reads any row, so they quote none.
_KINDS_WITHOUT_DATA = ("Parser", "Binder", "Catalog", "Syntax")
#: What to say in place of DuckDB's message where that might quote a marked value, by kind of error.
_REDACTED_MESSAGES = {
    "Conversion": "Conversion error: a value does not fit the type that it is converted to.",
    "Out of Range": "Overflow: a value is out of range for its type or its function.",
    "Invalid Input": "Invalid input: a function or a subquery cannot work with a value.",
}
#: When FORGE's S3 file system raises, DuckDB passes on only the text of the traceback. Its last line has the error.
_STORAGE_TRACEBACK = re.compile(
    r"Traceback \(most recent call last\):\n(?:  .*\n)*"
    r"(?:\w+\.)*(?P<kind>OutageError|NoKeysError|FileNotFoundError): (?P<text>.*)"
)
_WAREHOUSE_FILE = re.compile(r"warehouse/\S*[0-9a-f]{20}\.parquet")

_MAX_PREPARED = 200


class SqlError(ForgeError):
    """DuckDB failed to run a statement."""

    def __init__(self, error: duckdb.Error, statement: str = "") -> None:
        details, message = _parse_duckdb_error(error)
        #: The fields of DuckDB's JSON error, such as `exception_type`. Empty if the error is plain text.
        self.details = details
        #: DuckDB's whole message. The error's own text has only its first line.
        self.message = message
        #: The position of the error in the statement, in bytes, if DuckDB tells it.
        self.offset = int(self.details["position"]) if "position" in self.details else None
        #: The same position as a line of the statement, from 1.
        self.line = self.line_in(statement)
        kind = self.details.get("exception_type", type(error).__name__.removesuffix("Exception"))

        # Users' SQL can raise any text too, but never with this type.
        is_from_python = self.details.get("exception_type") == "Invalid"
        storage_error = _STORAGE_TRACEBACK.match(self.message) if is_from_python else None
        #: Whether a file on S3 could not be read, so that the statement is not at fault.
        self.from_storage = storage_error is not None
        if storage_error:
            self.message = storage_error["text"].removeprefix("[Errno 2] ")
        self.systemic = self.from_storage or isinstance(error, duckdb.OutOfMemoryException | duckdb.IOException)
        if not self.systemic and kind not in _KINDS_WITHOUT_DATA:
            self.redacted = _REDACTED_MESSAGES.get(kind, f"{kind} error.")

        summary = self.message.strip().partition("\n")[0].rstrip(".!:") + "."
        hint = ""
        code = ErrorCode.UNAVAILABLE if self.systemic else ErrorCode.SQL_FAILED
        if summary.startswith(("Max expression depth", "Maximum tree depth")):
            summary = "The SQL is nested more than 1,000 levels deep, which is DuckDB's limit."
            code = ErrorCode.LIMIT_EXCEEDED
            hint = "Each term of a sum and each CTE adds one. Group terms in brackets, or split the query."
        elif storage_error:
            if storage_error["kind"] == "FileNotFoundError":
                hint, code = _VERIFY_HINT, ErrorCode.DAMAGED_STORE
        elif isinstance(error, duckdb.OutOfMemoryException):
            hint = "Raise engine.memory_limit or lower engine.threads in forge.yaml."
        elif _WAREHOUSE_FILE.search(self.message) and "write" not in self.message:
            hint, code = _VERIFY_HINT, ErrorCode.DAMAGED_STORE
        super().__init__(summary, hint=hint, code=code)

    def line_in(self, statement: str) -> int | None:
        """Return the line of a statement on which the error's offset lies, if it lies in it."""
        text = statement.encode()
        if self.offset is None or self.offset > len(text):
            return None
        return text[: self.offset].count(b"\n") + 1


def _parse_duckdb_error(error: duckdb.Error) -> tuple[dict[str, str], str]:
    """Return the fields and the message of an error. With `errors_as_json`, most errors hold a JSON object."""
    text = str(error)
    try:
        details, _ = json.JSONDecoder().raw_decode(text[text.index("{") :])
        return details, details["exception_message"]
    except (ValueError, KeyError):
        return {}, text


@contextmanager
def locate_sql_errors(location: Location) -> Iterator[None]:
    """Report the block's SQL errors at a location in the project: the declaration that the SQL was generated from."""
    try:
        yield
    except SqlError as error:
        raise error.at(location) from None


@dataclasses.dataclass
class _Database:
    """What an engine shares with its workers."""

    #: The engine's own connection. While there are workers, only the holder of the lock may use it.
    connection: duckdb.DuckDBPyConnection
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    functions: set[str] = dataclasses.field(default_factory=set)
    has_shared_catalog: bool = False
    worker_connections: list[duckdb.DuckDBPyConnection] = dataclasses.field(default_factory=list)
    is_stopped: bool = False


@dataclasses.dataclass(frozen=True)
class ResidentCopy:
    """One of the engine's tables that has the same rows as a state."""

    state: TableState
    table: str
    #: The table lasts as long as this object.
    keeps_alive: object

    def holds(self, state: TableState) -> bool:
        """Return whether it has just the rows of a state, and at least its columns."""
        has_same_files = (state.files, state.deletes) == (self.state.files, self.state.deletes)
        return has_same_files and set(state.fields) <= set(self.state.fields)


class Engine:
    """One in-memory DuckDB database over a warehouse.

    The views and tables that it makes for itself are in the schema `forge`, which no dataset or CTE can shadow.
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
        """Open a database and lock its configuration.

        Args:
            options: DuckDB settings, such as `memory_limit`.
            spill: The parent of its temporary folder, to which DuckDB spills. By default the system's.
            connection: A connection to take over, in place of a new one.
            reach: The folders that SQL may access, in place of the warehouse.
        """
        self.warehouse = warehouse
        self.options = dict(options or {})
        #: The warehouse files that it has written, for the store to publish or discard.
        self.staged_paths: list[str] = []
        #: Where in the warehouse it writes them. With an absolute path, they are written outside of the warehouse,
        #: where they can be read but never published.
        self.staging_prefix = Path()
        if spill:
            spill.mkdir(parents=True, exist_ok=True)
        self._temporary = TemporaryDirectory(prefix="forge-", dir=spill, ignore_cleanup_errors=True)
        #: Its own temporary folder, which is deleted when it closes.
        self.folder = Path(self._temporary.name).resolve()
        self._allowed_folders = [self.folder, *([warehouse.folder] if reach is None else reach)]
        self._reads_warehouse = reach is None
        self._name_counter = count(1)
        #: Measures what a step costs. That is CPU time, which other programs do not distort, unless the files are
        #: elsewhere and most of the time goes into waiting for them.
        self.clock = SharedClock(time.process_time if warehouse.url.startswith("file:") else time.monotonic)
        #: Whether any of its statements has failed for lack of memory.
        self.has_run_out_of_memory = False
        #: The copies that `scan` reads in place of files, by content version.
        self.resident: Mapping[str, ResidentCopy] = {}
        #: What `scratch` has to drop, oldest first: a view or table as its kind and name, or a folder.
        self._created: list[tuple[str, str] | Path] = []
        #: The names of the connection's prepared statements by their keys, oldest first.
        self._prepared: dict[Hashable, str] = {}
        self.connection = connection or duckdb.connect(config=dict(OFFLINE))
        self._database = _Database(self.connection)
        try:
            self._configure()
        except SqlError as error:
            self.close()
            raise InvalidError(f"DuckDB refused a setting: {error}", code=ErrorCode.INVALID_SETTING) from None

    def _configure(self) -> None:
        """Apply the settings, confine SQL to the allowed folders, and lock both against users' SQL."""
        allowed: list[str | Path] = []
        if self._reads_warehouse:
            allowed += self.warehouse.register_with_duckdb(self.connection)
        for folder in self._allowed_folders:
            allowed += [folder, _escape_wildcards(folder)]
        settings = {
            **OFFLINE,
            **self.options,
            **{f"GLOBAL {name}": value for name, value in _SETTINGS_FOR_ALL_CONNECTIONS.items()},
            **_SETTINGS_FOR_ALL_CONNECTIONS,
            "enable_progress_bar": False,
            "enable_external_file_cache": False,
            "temp_directory": self.folder / "spill",
            "allowed_directories": allowed,
            "enable_external_access": False,
            "lock_configuration": True,
        }
        self.execute("".join(f"SET {name} = {literal(value)};" for name, value in settings.items()))
        self.execute("CREATE SCHEMA forge")

    def can_access(self, path: Path) -> bool:
        """Return whether SQL may read a local file."""
        return any(map(path.resolve().is_relative_to, self._allowed_folders))

    def is_usable(self) -> bool:
        """Return False after a fatal error, since DuckDB then refuses every statement."""
        try:
            self.connection.execute("SELECT 1").fetchall()
        except duckdb.Error:
            return False
        return True

    def close(self) -> None:
        self.connection.close()
        self._temporary.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Running steps side by side

    def resources(self) -> tuple[int, int]:
        """Return the number of DuckDB's threads, and its memory limit in bytes."""
        [(threads, limit)] = self.rows("SELECT current_setting('threads'), current_setting('memory_limit')")
        # DuckDB shows no number that it could read again if there is no limit.
        return threads, self.value(f"SELECT try(parse_formatted_bytes({literal(limit)}))") or sys.maxsize

    @contextmanager
    def worker(self) -> Iterator[Self]:
        """Yield an engine for another thread. It uses the same database, and so the same threads and memory limit.

        Its views and tables are in a catalog of its own, so they may have the same names as another worker's. This
        engine must run nothing meanwhile.
        """
        database, catalog = self._database, f"forge_worker_{new_id()}"
        worker = copy.copy(self)
        worker.staged_paths, worker._created, worker.has_run_out_of_memory = [], [], False
        worker._prepared = {}
        with database.lock, self.translate_errors():
            worker.connection = database.connection.cursor()
            database.worker_connections.append(worker.connection)
        try:
            worker.execute(f"ATTACH ':memory:' AS {catalog}; USE {catalog}; CREATE SCHEMA forge")
            with self.clock.running_step():
                yield worker
        finally:
            with database.lock, suppress(duckdb.Error):
                database.worker_connections.remove(worker.connection)
                worker.connection.close()
                database.connection.execute(f"DETACH DATABASE IF EXISTS {catalog}")

    def stop_workers(self) -> None:
        """Interrupt the statements of all workers. From now on, every statement raises KeyboardInterrupt."""
        with self._database.lock:
            self._database.is_stopped = True
            for connection in self._database.worker_connections:
                with suppress(duckdb.Error):
                    connection.interrupt()

    # Running SQL

    @contextmanager
    def translate_errors(self, statement: str = "") -> Iterator[None]:
        """Turn DuckDB's errors into SqlError, and its interruption into KeyboardInterrupt.

        Use it around direct calls on `connection`. It also logs the `statement` that the block is about to run.
        """
        if self._database.is_stopped:
            raise KeyboardInterrupt
        if statement:
            logger.debug("%s", statement)
        try:
            yield
        except duckdb.InterruptException:
            raise KeyboardInterrupt from None
        except duckdb.Error as error:
            self.has_run_out_of_memory |= isinstance(error, duckdb.OutOfMemoryException)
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
        """Run a query and return all of its rows."""
        with self.translate_errors(query):
            return self.connection.execute(query, parameters).fetchall()

    def prepared_rows(
        self, key: Hashable, make_query: Callable[[], str], texts: Iterable[str | None]
    ) -> list[tuple[Any, ...]]:
        """Run a query that reads no table, but only the values of one `parameter_row_sql`.

        Planning such a query takes ten times as long as running it. So it is made and planned once for each `key`.
        """
        if key not in self._prepared:
            if len(self._prepared) >= _MAX_PREPARED:
                self.execute(f"DEALLOCATE {self._prepared.pop(next(iter(self._prepared)))}")
            name = f"p{new_id()}"
            self.execute(f"PREPARE {name} AS {make_query()}")
            self._prepared[key] = name
        return self.rows(f"EXECUTE {self._prepared[key]}({literal(list(texts))}::TEXT[])")

    def value(self, query: str, *parameters: object) -> Any:
        """Return the first value of a query's first row, or None."""
        rows = self.rows(query, *parameters)
        return rows[0][0] if rows else None

    def count(self, query: str) -> int:
        return int(self.value(f"SELECT count(*) FROM ({query})"))

    def exists(self, query: str) -> bool:
        """Return whether a query has any row."""
        return bool(self.rows(f"SELECT 1 FROM ({query}) LIMIT 1"))

    def records(self, query: str) -> list[dict[str, Any]]:
        """Run a query and return each of its rows by the names of the columns."""
        rows = self.rows(query)
        names = [column[0] for column in self.connection.description]
        return [dict(zip(names, row, strict=True)) for row in rows]

    def sample(self, query: str, most: int) -> list[dict[str, str | None]]:
        """Return at most so many rows of a query, with every value as text."""
        return self.records(f"SELECT CAST(COLUMNS(*) AS TEXT) FROM ({query}) LIMIT {most}")

    def arrow(self, query: str) -> "pa.Table":
        with self.translate_errors(query):
            return self.connection.sql(query).to_arrow_table()

    def describe(self, query: str) -> list[tuple[str, str]]:
        """Return the name and type of each column of a query, without running it. Names may repeat."""
        return [(name, type_) for name, type_, *_ in self.rows(f"DESCRIBE {query}")]

    def columns(self, query: str) -> dict[str, str]:
        """Return the types of a query's columns by name, without running it."""
        return dict(self.describe(query))

    # Views, tables and functions

    @contextmanager
    def scratch(self) -> Iterator[None]:
        """Drop the views, tables and temporary folders that the block creates, when it ends."""
        start = len(self._created)
        try:
            yield
        finally:
            while len(self._created) > start:
                self._drop(self._created.pop())

    def _drop(self, created: tuple[str, str] | Path) -> None:
        if isinstance(created, Path):
            shutil.rmtree(created, ignore_errors=True)
            return
        kind, name = created
        statement = f"DROP {kind} IF EXISTS {name}"
        logger.debug("%s", statement)
        with suppress(duckdb.Error):
            self.connection.execute(statement)

    def temporary_folder(self) -> Path:
        """Create a folder that SQL may access."""
        folder = Path(mkdtemp(dir=self.folder))
        self._created.append(folder)
        return folder

    def bind(self, table: str, query: str) -> None:
        """Create a view with the name by which users' SQL reads a table, such as `orders` or `raw.orders`."""
        schema, dot, _ = table.partition(".")
        create_schema = f"CREATE SCHEMA IF NOT EXISTS {ident(schema)};" if dot else ""
        self.execute(f"{create_schema}CREATE OR REPLACE VIEW {table_ident(table)} AS {query}")
        self._created.append(("VIEW", table_ident(table)))

    def create_view(self, query: str) -> str:
        """Create a view of a query, and return its name. DuckDB refuses a view that writes, even from inside a CTE."""
        return self._create("VIEW", query)

    def materialize(self, query: str) -> str:
        """Run a query into a new table, and return the table's name."""
        return self._create("TABLE", query)

    def materialize_shared(self, query: str) -> str:
        """Run a query into a table that several steps may read, also on other workers. `scratch` does not drop it."""
        with self._database.lock:
            if not self._database.has_shared_catalog:
                self.execute(f"ATTACH ':memory:' AS {_SHARED_CATALOG}")
                self._database.has_shared_catalog = True
        name = f"{_SHARED_CATALOG}.t{new_id()}"
        self.execute(self.create_statement(query, "TABLE", name))
        return name

    def _create(self, kind: str, query: str) -> str:
        name = f"forge.t{next(self._name_counter):09}"
        self.execute(self.create_statement(query, kind, name))
        self._created.append((kind, name))
        return name

    @staticmethod
    def create_statement(query: str, kind: str = "VIEW", name: str = "forge.t000000000") -> str:
        """Return the statement that `create_view` or `materialize` runs for a query.

        The offset of an error in a view counts from the start of this statement. The part before the query always has
        the same length, so the offset can be found without knowing the kind or the name.
        """
        return f"CREATE {kind:5} {name} AS {query}"

    def load_arrow(self, data: Any) -> str:
        """Copy an Arrow table or stream into a new table, and return the table's name."""
        name = f"{INTERNAL_PREFIX}incoming"
        with self.translate_errors():
            self.connection.register(name, data)
        try:
            return self.materialize(f"FROM {name}")
        finally:
            self.connection.unregister(name)

    def register_function(self, function: Callable[..., "pa.Array"], parameters: Sequence[str], result: str) -> str:
        """Make a Python function of Arrow arrays callable from SQL, and return its name there.

        `parameters` and `result` are DuckDB types. The function sees no NULL, and runs once however often its result
        is used.
        """
        name = INTERNAL_PREFIX + function.__name__
        # A function belongs to the whole database, but lasts only as long as the connection that made it.
        database, connection = self._database, self._database.connection
        with database.lock:
            if name not in database.functions:
                types: list[Any] = [connection.sqltype(type_) for type_ in parameters]
                arrow = duckdb.func.PythonUDFType.ARROW
                connection.create_function(
                    name, function, types, connection.sqltype(result), type=arrow, side_effects=True
                )
                database.functions.add(name)
        return name

    # Reading table states

    def scan(self, state: TableState, positions: bool = False) -> str:
        """Return the query for the rows of a table state. With `positions`, it adds FILE_INDEX and ROW_POSITION.

        Columns are matched by field id, so one that a file lacks is NULL. Deleted rows are left out:

            SELECT c1 AS "id", c2 AS "city"
            FROM read_parquet([...], schema = MAP {1: {name: 'c1', type: 'BIGINT', ...}, 2: ...})
            WHERE (<file and row> IN (<position deletes>)) IS NOT TRUE
        """
        if state.expired:
            message = "This needs an earlier state of a dataset, which forge maintain has removed."
            hint = "keep in forge.yaml says how long they stay. The raw tables and the objects keep all their history."
            raise ForgeError(message, hint=hint, code=ErrorCode.NOT_FOUND)
        if state.view:
            assert not positions, "The rows of a view have no positions."
            tables = {name: self.scan(table) for name, table in state.view.tables.items()}
            views = {view.name: view.local_sql or view.sql for view in state.view.queries}
            rows = f"{with_clause_sql(tables | views)} FROM {ident(state.view.queries[-1].name)}"
            return f"SELECT {idents(state.columns)} FROM ({rows})"
        if not state.files:
            position_columns = {FILE_INDEX: "BIGINT", ROW_POSITION: "BIGINT"} if positions else {}
            return empty_table_sql({**state.columns, **position_columns})
        if not positions and (resident := self.resident.get(state.version)) and resident.holds(state):
            return f"SELECT {idents(state.columns)} FROM {resident.table}"
        select_list = [f"c{field.id} AS {ident(field.name)}" for field in state.fields]
        if positions:
            select_list += [f"file_index::BIGINT AS {FILE_INDEX}", f"file_row_number AS {ROW_POSITION}"]
        schema = ", ".join(
            f"{field.id}: {{name: 'c{field.id}', type: {literal(field.type)}, default_value: NULL}}"
            for field in state.fields
        )
        files = self.warehouse_paths_sql([file.path for file in state.files])
        reader = f"read_parquet({files}, schema = MAP {{{schema}}}, hive_partitioning = false)"
        query = f"SELECT {', '.join(select_list)} FROM {reader}"
        if not state.deletes:
            return query
        return f"{query} WHERE {self.is_not_deleted(state, 'file_index::BIGINT', 'file_row_number')}"

    def is_not_deleted(self, state: TableState, file: str = FILE_INDEX, position: str = ROW_POSITION) -> str:
        """Return the condition that no delete file of a state names the row at a position.

        An anti join or NOT IN would say the same. But DuckDB would order such a join among those of the user's
        query, and then often picks a plan that is several times slower.
        """
        deleted = f"SELECT {FILE_INDEX} * {_MAX_FILE_ROWS} + {ROW_POSITION} FROM ({self.scan_deletes(state)})"
        return f"({file} * {_MAX_FILE_ROWS} + {position} IN ({deleted})) IS NOT TRUE"

    def scan_deletes(self, state: TableState) -> str:
        """Return the query for the FILE_INDEX and ROW_POSITION of a state's deleted rows.

        Delete files hold full paths, but only the file names are compared, so that a warehouse can move.
        """
        names = ", ".join(f"({literal(Path(file.path).name)}, {index})" for index, file in enumerate(state.files))
        deletes = self.warehouse_paths_sql([file.path for file in state.deletes])
        return (
            f"SELECT {FILE_INDEX}::BIGINT AS {FILE_INDEX}, pos AS {ROW_POSITION} "
            f"FROM read_parquet({deletes}, hive_partitioning = false) "
            f"JOIN (VALUES {names}) files(name, {FILE_INDEX}) ON name = parse_filename(file_path)"
        )

    def scan_change(self, change: ChangeFile) -> str:
        """Return the query for the weighted rows of a recorded change."""
        return f"FROM read_parquet({self.warehouse_paths_sql([change.path])}, hive_partitioning = false)"

    def warehouse_paths_sql(self, files: Sequence[str]) -> str:
        """Return a SQL list of warehouse files, as DuckDB's readers take it."""
        return literal([self.warehouse.duckdb_path(file) for file in files])


def path_list_sql(files: Sequence[Path]) -> str:
    """Return a SQL list of local files, as DuckDB's readers take it."""
    return literal([_escape_wildcards(file) for file in files])


def _escape_wildcards(path: Path) -> str:
    """Escape * ? and [ in a path, which DuckDB's readers would take as wildcards."""
    return glob.escape(str(path))


def with_clause_sql(queries: Mapping[str, str]) -> str:
    """Return a WITH clause whose queries DuckDB treats as it does views: as a part of whatever reads them."""
    return "WITH " + ", ".join(f"{ident(name)} AS NOT MATERIALIZED ({query})" for name, query in queries.items())


def empty_table_sql(columns: Mapping[str, str]) -> str:
    """Return a query with these columns and no rows: `SELECT CAST(NULL AS BIGINT) AS "id" WHERE false`."""
    select_list = ", ".join(f"CAST(NULL AS {type_}) AS {ident(name)}" for name, type_ in columns.items())
    return f"SELECT {select_list} WHERE false"


def parameter_row_sql(columns: Iterable[str]) -> str:
    """Return the query for the one row of texts that `Engine.prepared_rows` is given."""
    values = (f"texts[{number}] AS {ident(name)}" for number, name in enumerate(columns, 1))
    return f"SELECT {', '.join(values)} FROM (SELECT $1::TEXT[] AS texts)"


def values_sql(columns: Mapping[str, str], rows: Iterable[Sequence[Any]]) -> str:
    """Return a query for a few rows of Python values. It has its columns even if there are no rows."""
    values = ", ".join(f"({', '.join(map(literal, row))})" for row in rows)
    return empty_table_sql(columns) + (f" UNION ALL VALUES {values}" if values else "")
