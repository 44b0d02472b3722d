"""The two times at which tables are read."""

from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time
from typing import Self

from forge_dagster.core.errors import InvalidError
from forge_dagster.store.ledger.ledger import Head, Ledger
from forge_dagster.store.records import now

TimeLike = str | date | datetime


@dataclass(frozen=True)
class PointInTime:
    """`head` is what was known at `known`, and objects are read as they hold at `valid`."""

    head: Head
    known: datetime
    valid: datetime

    @classmethod
    def of(cls, ledger: Ledger, valid_at: TimeLike | None, known_at: TimeLike | None) -> Self:
        if known_at is None:
            head, known = ledger.head(), now()
        elif isinstance(known_at, str) and (end := ledger.end_of_run(known_at)):
            head, known = ledger.head(end[0]), end[1]
        else:
            known = _instant(known_at, "neither a time nor a known run", " forge.runs lists the runs.")
            head = ledger.head(ledger.last_entry_id(known))
        return cls(head, known, known).with_valid_time(valid_at)

    def with_valid_time(self, valid_at: TimeLike | None) -> Self:
        return replace(self, valid=self.known if valid_at is None else _instant(valid_at, "not a time", ""))


def _instant(given: TimeLike, otherwise: str, more: str) -> datetime:
    """A time without an offset is UTC, and a bare date is its start."""
    try:
        value = datetime.fromisoformat(given) if isinstance(given, str) else given
        if not isinstance(value, datetime):
            value = datetime.combine(value, time())
        return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)
    except (ValueError, TypeError, OverflowError):
        hint = f"Write a time as in 2024-03-31 or 2024-03-31T14:00:00+02:00.{more}"
        raise InvalidError(f'"{given}" is {otherwise}.', hint=hint) from None
