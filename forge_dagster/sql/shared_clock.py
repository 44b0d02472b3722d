"""A clock for steps that share the machine's cores.

The cost model compares how long an update takes with how long a full build took. Steps that run side by side slow each
other down, so both are measured on a clock that runs at half speed while there are two of them.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class SharedClock:
    """Counts seconds, each divided by the number of steps that were running in it."""

    def __init__(self, real_time: Callable[[], float] = time.monotonic) -> None:
        self._real_time = real_time
        self._lock = threading.RLock()
        self._steps = 0
        self._seconds = self._last_reading = real_time()

    def now(self) -> float:
        """Return the time in seconds. Only differences between two readings have a meaning."""
        with self._lock:
            reading = self._real_time()
            self._seconds += (reading - self._last_reading) / max(self._steps, 1)
            self._last_reading = reading
            return self._seconds

    @contextmanager
    def running_step(self) -> Iterator[None]:
        """Count one more step for as long as the block runs."""
        self._add_steps(1)
        try:
            yield
        finally:
            self._add_steps(-1)

    def _add_steps(self, number: int) -> None:
        with self._lock:
            self.now()
            self._steps += number
