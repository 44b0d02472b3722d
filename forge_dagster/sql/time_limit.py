"""Interrupts the SQL of a block that takes too long."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from forge_dagster.sql.engine import Engine

#: How often the clock is read. An interruption is lost if it falls between two statements, so it is repeated too.
_SECONDS_BETWEEN_LOOKS = 0.01


class TimeLimitError(Exception):
    """A block was interrupted because its time was up."""


class TimeLimit:
    """The time that an engine may spend on one block."""

    def __init__(self, engine: Engine, seconds: float, extra_seconds: float = 0) -> None:
        """`extra_seconds` is the most that `uncounted` blocks can add to the time."""
        self._engine = engine
        self._now = engine.clock.now
        self._deadline = self._now() + seconds
        self._latest_deadline = self._deadline + extra_seconds
        self._has_ended = threading.Event()
        self._may_interrupt = threading.RLock()
        self._has_interrupted = False

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """Raise TimeLimitError from the statement that the block runs when the time is up."""
        watcher = threading.Thread(target=self._watch, name="forge-time-limit", daemon=True)
        watcher.start()
        try:
            yield
        except KeyboardInterrupt:
            if self._has_interrupted:
                raise TimeLimitError from None
            raise
        finally:
            self._has_ended.set()
            watcher.join()

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """Let a block run to its end, and move the deadline by the time that it takes."""
        with self._may_interrupt:
            start = self._now()
            if start > self._deadline:
                raise TimeLimitError
            try:
                yield
            finally:
                self._deadline = min(self._deadline + self._now() - start, self._latest_deadline)

    def _watch(self) -> None:
        while not self._has_ended.wait(_SECONDS_BETWEEN_LOOKS):
            with self._may_interrupt:
                if self._now() > self._deadline:
                    self._has_interrupted = True
                    self._engine.connection.interrupt()
