"""How much a caller may ask. The limits on filters are in `services/objects/filters.py`."""

import threading
import time
from dataclasses import dataclass

MAX_BODY_BYTES = 1 << 20
#: Of objects and arrays within each other. The deepest valid filter stays below it.
MAX_BODY_DEPTH = 64
DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 1000
#: Of the properties, metrics or parameters in one list.
MAX_NAMES = 1000
#: Of a named query's result as JSON. An Arrow stream has no such limit.
MAX_QUERY_ROWS = 10_000


@dataclass(frozen=True)
class Limits:
    """The limits that `forge serve` has options for."""

    #: For the SQL of one request.
    seconds: float
    #: For each caller.
    requests_per_second: int


class RateLimiter:
    """Lets each caller make so many requests a second, and save up those of one second."""

    def __init__(self, per_second: int) -> None:
        self._per_second = per_second
        self._lock = threading.Lock()
        #: How many requests each caller had left, and when.
        self._allowances: dict[str, tuple[float, float]] = {}

    def admits(self, caller: str) -> bool:
        with self._lock:
            now = time.monotonic()
            left, then = self._allowances.get(caller, (self._per_second, now))
            left = min(self._per_second, left + (now - then) * self._per_second)
            is_admitted = left >= 1
            self._allowances[caller] = (left - 1 if is_admitted else left, now)
            return is_admitted
