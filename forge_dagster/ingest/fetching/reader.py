"""The protocol of something that rows are fetched from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import pyarrow as pa

from forge_dagster.core.errors import ErrorCode, SafeTextError

#: What a reader remembers from one fetch to the next, such as the cursor. `state.py` says which values it may hold.
State = Mapping[str, Any]
AddRows = Callable[[pa.Table], None]


class FetchError(SafeTextError):
    """A fetch has failed, and stored nothing. Its text quotes no value from the data, unless `redacted` is set."""

    default_code = ErrorCode.FETCH_FAILED


@dataclass(frozen=True)
class Reading:
    """What a reader says about the rows that it has read."""

    #: To be given to the next fetch.
    state: State
    #: Whether these are all rows, so that any other is gone.
    is_full: bool
    #: Why it has read all rows, if that was not to be expected.
    cause: str = ""
    #: For a reader with a cursor. It tells by an earlier fetch's state whether rows of that may have been read again.
    overlaps: Callable[[State], bool] | None = None


class Reader(Protocol):
    def read(self, state: State | None, add: AddRows) -> Reading:
        """Hand the rows that are new since `state` to `add`, in batches. Without a state, read all rows."""
