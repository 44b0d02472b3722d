"""The two times at which tables are read: known time and valid time."""

from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time
from typing import Self

from forge_dagster.core.errors import InvalidError
from forge_dagster.store.ledger.ledger import Head, Ledger
from forge_dagster.store.records import now

#: A time as users give it. Without an offset it is in UTC, and a bare date means the start of that day.
TimeLike = str | date | datetime

_TIME_HINT = "Write a time as in 2024-03-31 or 2024-03-31T14:00:00+02:00."


@dataclass(frozen=True)
class PointInTime:
    """Which states of the tables are read, and at which time objects and links must hold."""

    #: The ledger as it stood at `known`.
    head: Head
    known: datetime
    valid: datetime
    #: In a live read, the objects also show the actions up to this decision that no build has applied.
    last_decision: int | None = None

    @classmethod
    def of(cls, ledger: Ledger, valid_at: TimeLike | None, known_at: TimeLike | None, *, live: bool = False) -> Self:
        """Resolve the times that a user gave. `known_at` may be a run's id, and defaults to now."""
        last_decision = 0
        if known_at is None:
            head = ledger.head()
            last_decision = ledger.last_decision_id() if live else 0
            known = now()
        elif isinstance(known_at, str) and (end_of_run := ledger.end_of_run(known_at)):
            last_entry, known = end_of_run
            head = ledger.head(last_entry)
        elif instant := to_utc(known_at):
            known = instant
            head = ledger.head(ledger.last_entry_id(known))
            last_decision = ledger.last_decision_id(known) if live else 0
        else:
            hint = f"{_TIME_HINT} forge.runs lists the runs."
            raise InvalidError(f'"{known_at}" is neither a time nor a known run.', hint=hint)
        return cls(head, known, known, last_decision if live else None).with_valid_time(valid_at)

    def with_valid_time(self, valid_at: TimeLike | None) -> Self:
        """Return the same known time with another valid time, which defaults to the known time."""
        valid = self.known if valid_at is None else to_utc(valid_at)
        if valid is None:
            raise InvalidError(f'"{valid_at}" is not a time.', hint=_TIME_HINT)
        return replace(self, valid=valid)


def to_utc(given: TimeLike) -> datetime | None:
    """Return a time in UTC, or None if the value is not a time."""
    try:
        value = datetime.fromisoformat(given) if isinstance(given, str) else given
        if not isinstance(value, datetime):
            value = datetime.combine(value, time())
        return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)
    except (ValueError, TypeError, OverflowError):
        return None
