"""Follows a database source's cursor column, to tell where the next fetch starts.

    SELECT ... FROM orders WHERE updated_at >= <position less lookback> OR updated_at IS NULL

A fetch starts at the last position and not after it, since more rows may get that same value. A row without a value
is read every time, since nothing tells when it came. `new_rows.py` drops the rows that this reads a second time.

The position is the greatest value so far that does not lie in the future. Otherwise one row with a mistyped year would
hide all changes until then.
"""

from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from forge_dagster.ingest.fetch_spec import DatabaseSettings, parse_lookback
from forge_dagster.ingest.fetching.reader import FetchError, State
from forge_dagster.store.records import now

#: A time without a zone may be that of any place, and so be this far ahead of UTC.
_GREATEST_ZONE_OFFSET = timedelta(hours=14)
_ISO_DATE_LENGTH = len("2025-05-03")


class Cursor:
    """One fetch's view of the cursor column. It goes on from the `state` of the last fetch, if there is one."""

    def __init__(self, settings: DatabaseSettings, column: str, state: State | None) -> None:
        self.column = column
        self._settings = settings
        self._started_at = now()
        self._position = state["position"] if state else None
        #: The lowest value to read, or None for all.
        self.start = self._less_lookback(self._position)
        #: Of this fetch's rows: the greatest value, and whether some are read again wherever the next fetch starts.
        self._greatest: Any = None
        self._has_unplaced_rows = False

    @property
    def state(self) -> State:
        return {"position": self._position, "greatest": self._greatest, "has_unplaced_rows": self._has_unplaced_rows}

    def overlaps(self, earlier: State) -> bool:
        """Return whether this fetch may read rows again that the fetch with this state has stored."""
        if self.start is None or earlier["has_unplaced_rows"]:
            return True
        return earlier["greatest"] is not None and bool(earlier["greatest"] >= self.start)

    def advance(self, values: pa.Array) -> None:
        """Take note of the cursor's values in a batch of rows, as the database has them."""
        self._has_unplaced_rows |= values.null_count > 0
        try:
            greatest = pc.max(values)
        except pa.ArrowNotImplementedError:
            raise self._error(f"has the type {values.type}, which has no order") from None
        self._greatest = self._greater(self._greatest, greatest)
        if (present := self._present_like(greatest)) is not None:
            greatest = pc.max(values.filter(pc.less_equal(values, pa.scalar(present, values.type))))
        self._position = self._greater(self._position, greatest)
        # A lookback that does not suit the column is refused in the first fetch, and not only in the second.
        self._less_lookback(self._position)

    def _greater(self, known: Any, found: pa.Scalar) -> Any:
        try:
            value = found.as_py()
        except (OverflowError, ValueError):
            # Python has no year beyond 9999, and no infinity.
            self._has_unplaced_rows = True
            return known
        try:
            return max((each for each in (known, value) if each is not None), default=None)
        except TypeError:
            raise self.mixed_types_error() from None

    def mixed_types_error(self) -> FetchError:
        return self._error("has values of different types", "Give them one type, or run forge fetch --full.")

    def _present_like(self, value: pa.Scalar) -> datetime | date | str | None:
        """Return the present time in the form of a value, or None if that is no time."""
        latest_local = (self._started_at + _GREATEST_ZONE_OFFSET).replace(tzinfo=None)
        if pa.types.is_timestamp(value.type):
            return self._started_at if value.type.tz else latest_local
        if pa.types.is_date(value.type):
            return latest_local.date()
        if pa.types.is_string(value.type) and _parse_iso_time(text := value.as_py()):
            return _format_like(latest_local, text)
        return None

    def _less_lookback(self, position: Any) -> Any:
        if position is None or self._settings.lookback is None:
            return position
        lookback = parse_lookback(self._settings.lookback)
        if isinstance(lookback, int):
            if isinstance(position, int | float | Decimal):
                return position - lookback
            raise self._error("is no number", "Write lookback as a duration, such as 10m.")
        with suppress(OverflowError):
            if isinstance(position, datetime):
                return position - lookback
            if isinstance(position, date):
                return (datetime.combine(position, time(), UTC) - lookback).date()
            if isinstance(position, str) and (parsed := _parse_iso_time(position)):
                return _format_like(parsed - lookback, position)
            raise self._error("holds no times", "For a number, write lookback as a number too, such as 1000.")
        # The lookback reaches back before the year 1.
        return None

    def _error(self, fault: str, hint: str = "Take a column of times or numbers.") -> FetchError:
        return FetchError(f'The cursor "{self.column}" {fault}.', self._settings.at("cursor"), hint)


def _parse_iso_time(text: str | None) -> datetime | None:
    """Return the time in a text such as 2025-05-03 10:15:00, which is how SQLite keeps them."""
    if text and text[4:5] == text[7:8] == "-":
        with suppress(ValueError):
            return datetime.fromisoformat(text)
    return None


def _format_like(moment: datetime, example: str) -> str:
    """Return a time as text that sorts rightly among those in the form of `example`. It has no zone or fraction."""
    separator = example[_ISO_DATE_LENGTH : _ISO_DATE_LENGTH + 1] or " "
    return moment.replace(tzinfo=None).isoformat(separator, "seconds")[: len(example)]
