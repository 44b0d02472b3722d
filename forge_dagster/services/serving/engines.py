"""One DuckDB database for all requests to a server. Each borrows a connection with a catalog of its own."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from forge_dagster.core.errors import ErrorCode, InvalidError
from forge_dagster.sql.engine import Engine, SqlError

#: How often overdue statements are interrupted. An interruption is lost if it falls between two statements.
_WATCH_SECONDS = 0.05


class SharedTable:
    """A table that all connections can read. It is dropped once nothing refers to this object any more."""

    def __init__(self, name: str) -> None:
        self.name = name


class EnginePool:
    """Lends out the workers of one engine, and interrupts those that take too long."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._closing = ExitStack()
        self._closing.enter_context(engine)
        self._lock = threading.Lock()
        self._idle: list[Engine] = []
        #: When the time of each worker that is lent with a limit is up.
        self._deadlines: dict[Engine, float] = {}
        self._unused_tables: deque[str] = deque()
        self._is_closed = threading.Event()
        #: Whether a fatal error has made DuckDB refuse every statement.
        self.is_broken = False
        threading.Thread(target=self._watch, name="forge-time-limits", daemon=True).start()

    @contextmanager
    def borrow(self, deadline: float | None = None) -> Iterator[Engine]:
        """Yield an engine for this thread. `deadline` is a time of `time.monotonic`."""
        with self._lock:
            worker = self._idle.pop() if self._idle else self._closing.enter_context(self._engine.worker())
        try:
            with worker.scratch(), self._limited(worker, deadline):
                while name := self._next_unused_table():
                    worker.execute(f"DROP TABLE IF EXISTS {name}")
                yield worker
        except SqlError:
            self.is_broken |= not worker.is_usable()
            raise
        finally:
            worker.resident = {}
            with self._lock:
                self._idle.append(worker)

    @contextmanager
    def _limited(self, worker: Engine, deadline: float | None) -> Iterator[None]:
        if deadline is None:
            yield
            return
        self._deadlines[worker] = deadline
        try:
            yield
        except KeyboardInterrupt:
            # This is how the engine reports an interruption. Ctrl-C itself reaches only the main thread.
            message = "This takes longer than a request may."
            raise InvalidError(message, hint="Ask for less.", code=ErrorCode.LIMIT_EXCEEDED) from None
        finally:
            with self._lock:
                del self._deadlines[worker]

    def _watch(self) -> None:
        while not self._is_closed.wait(_WATCH_SECONDS):
            with self._lock:
                for worker, deadline in list(self._deadlines.items()):
                    if time.monotonic() > deadline:
                        worker.connection.interrupt()

    def share(self, worker: Engine, query: str) -> SharedTable:
        """Run a query into a table for all connections."""
        table = SharedTable(worker.materialize_shared(query))
        weakref.finalize(table, self._unused_tables.append, table.name)
        return table

    def _next_unused_table(self) -> str | None:
        try:
            return self._unused_tables.popleft()
        except IndexError:
            return None

    def stop(self) -> None:
        """Interrupt all statements, and refuse new ones."""
        self._engine.stop_workers()

    def close(self) -> None:
        self._is_closed.set()
        self._closing.close()
