"""What happens on an executor: a job runs on an engine of its own, and its files are published."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import duckdb

from forge_dagster.engine.session import Engine
from forge_dagster.errors import DiscreetError, ForgeError, Problem, is_systemic, redacted_text
from forge_dagster.storage.warehouse import Stamp
from forge_dagster.store.store import Store
from forge_dagster.version import __version__

#: Without one, each task's DuckDB would count on most of its machine.
MEMORY_LIMIT = "2GB"


def versions() -> str:
    """They decide results, and the hashes by which rows find their task."""
    return f"FORGE {__version__} with DuckDB {duckdb.__version__}"


@dataclass(frozen=True)
class Failure:
    """An error as a value, for which Spark does not run the task again."""

    problems: tuple[Problem, ...]
    discreet: bool
    systemic: bool
    redacted: str = ""

    @property
    def error(self) -> ForgeError:
        error = (DiscreetError if self.discreet else ForgeError)("")
        error.problems, error.systemic, error.redacted = self.problems, self.systemic, self.redacted
        return error


@dataclass(frozen=True)
class Outcome:
    value: Any = None
    failure: Failure | None = None
    stamps: Mapping[str, Stamp] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    """`function` takes an engine, and whatever the task is given. It is packed as one, so that all share the store."""

    store: Store
    options: Mapping[str, Any]
    function: Callable[..., Any]


def perform(packed: bytes, driver: str, *given: Any) -> Outcome:
    try:
        if versions() != driver:
            raise ForgeError(f"An executor has {versions()}, but the driver {driver}.", hint="Install the same on all.")
        return _performed(pickle.loads(packed), given)
    except ForgeError as error:
        is_discreet = isinstance(error, DiscreetError)
        return Outcome(failure=Failure(error.problems, is_discreet, is_systemic(error), redacted_text(error)))
    except (OSError, MemoryError) as error:
        return Outcome(failure=Failure((Problem(f"On an executor: {error!r}."),), discreet=False, systemic=True))


def _performed(job: Job, given: tuple[Any, ...]) -> Outcome:
    from pyspark import TaskContext

    store = job.store
    if not store.shared and not store.database.exists():
        what = f"An executor cannot reach {store.folder}."
        raise ForgeError(what, hint="Give the project a shared store, or every machine that folder.")
    options = {"memory_limit": MEMORY_LIMIT, **job.options, "threads": TaskContext.get().cpus()}
    with Engine(store.warehouse, options) as engine:
        engine.staging = store.staging
        try:
            value = job.function(engine, *given)
            written = [path for path in engine.written if (store.warehouse.folder / path).exists()]
            stamps = store.warehouse.publish(written)
            # Spark ends its workers without letting them clean up.
            for path in written:
                store.warehouse.unburden(path)
            return Outcome(value, stamps=stamps)
        except BaseException:
            store.discard(engine.written)
            raise
