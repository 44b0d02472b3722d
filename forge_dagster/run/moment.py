"""The two times at which tables are read."""

from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time
from typing import Self

from forge_dagster.errors import InvalidError
from forge_dagster.store.ledger import Head, Ledger
from forge_dagster.store.records import now

Time = str | date | datetime


@dataclass(frozen=True)
class Moment:
    """`head` is what was known at `known`, and objects are read as they hold at `valid`."""

    head: Head
    known: datetime
    valid: datetime

    @classmethod
    def of(cls, ledger: Ledger, valid_at: Time | None, known_at: Time | None) -> Self:
        if known_at is None:
            head, known = ledger.head(), now()
        elif isinstance(known_at, str) and (end := ledger.end_of(known_at)):
            head, known = ledger.head(end[0]), end[1]
        else:
            known = _instant(known_at, "neither a time nor a known run", " forge.runs lists the runs.")
            head = ledger.head(ledger.last_entry(known))
        return cls(head, known, known).holding_at(valid_at)

    def holding_at(self, valid_at: Time | None) -> Self:
        return replace(self, valid=self.known if valid_at is None else _instant(valid_at, "not a time", ""))


def _instant(given: Time, otherwise: str, more: str) -> datetime:
    """A time without an offset is UTC, and a bare date is its start."""
    try:
        value = datetime.fromisoformat(given) if isinstance(given, str) else given
        if not isinstance(value, datetime):
            value = datetime.combine(value, time())
        return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)
    except (ValueError, TypeError, OverflowError):
        hint = f"Write a time as in 2024-03-31 or 2024-03-31T14:00:00+02:00.{more}"
        raise InvalidError(f'"{given}" is {otherwise}.', hint=hint) from None
