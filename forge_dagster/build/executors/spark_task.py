"""What happens inside one Spark task: a function runs on a new DuckDB, and its files are put into the warehouse."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import duckdb

from forge_dagster.core.errors import ErrorCode, ForgeError, Problem, SafeTextError, is_systemic, redacted_text
from forge_dagster.sql.engine import Engine
from forge_dagster.store.store import Store
from forge_dagster.store.warehouse.base import FileChecksum
from forge_dagster.version import __version__

#: Without a limit, the DuckDB of each task would count on most of its machine's memory.
MEMORY_LIMIT = "2GB"


def software_versions() -> str:
    """Return the versions that all tasks must share. They decide results, and the hashes that assign rows to tasks."""
    return f"FORGE {__version__} with DuckDB {duckdb.__version__}"


@dataclass(frozen=True)
class Task:
    """A function with what it needs. They are pickled together, so that all references to the store are to one."""

    store: Store
    engine_options: Mapping[str, Any]
    #: It takes an engine, and then the task's own arguments.
    function: Callable[..., Any]


@dataclass(frozen=True)
class TaskFailure:
    """An error that a task returns as a value. If it were raised, Spark would run the task again."""

    problems: tuple[Problem, ...]
    is_safe_text: bool
    systemic: bool
    redacted: str = ""

    def to_error(self) -> ForgeError:
        error = SafeTextError.of(*self.problems) if self.is_safe_text else ForgeError.of(*self.problems)
        error.systemic, error.redacted = self.systemic, self.redacted
        return error


@dataclass(frozen=True)
class TaskResult:
    """The value or the failure of a task, and the files that it wrote."""

    value: Any = None
    failure: TaskFailure | None = None
    checksums: Mapping[str, FileChecksum] = field(default_factory=dict)


def run_task(pickled_task: bytes, driver_versions: str, *arguments: Any) -> TaskResult:
    """The entry point on a Spark executor."""
    try:
        if software_versions() != driver_versions:
            message = f"An executor has {software_versions()}, but the driver {driver_versions}."
            raise ForgeError(message, hint="Install the same on all.")
        return _run(pickle.loads(pickled_task), arguments)
    except ForgeError as error:
        is_safe_text = isinstance(error, SafeTextError)
        return TaskResult(failure=TaskFailure(error.problems, is_safe_text, is_systemic(error), redacted_text(error)))
    except (OSError, MemoryError) as error:
        problem = Problem(f"On an executor: {error!r}.", code=ErrorCode.UNAVAILABLE)
        return TaskResult(failure=TaskFailure((problem,), is_safe_text=False, systemic=True))


def _run(task: Task, arguments: tuple[Any, ...]) -> TaskResult:
    from pyspark import TaskContext

    store = task.store
    if not store.shared_settings and not store.database.exists():
        message = f"An executor cannot reach {store.folder}."
        raise ForgeError(message, hint="Give the project a shared store, or every machine that folder.")
    options = {"memory_limit": MEMORY_LIMIT, **task.engine_options, "threads": TaskContext.get().cpus()}
    with Engine(store.warehouse, options) as engine:
        engine.staging_prefix = store.branch_prefix
        try:
            value = task.function(engine, *arguments)
            written = [path for path in engine.staged_paths if (store.warehouse.folder / path).exists()]
            checksums = store.warehouse.publish(written)
            # Spark ends its workers without letting them clean up.
            for path in written:
                store.warehouse.evict_local_copy(path)
            return TaskResult(value, checksums=checksums)
        except BaseException:
            store.discard_files(engine.staged_paths)
            raise
