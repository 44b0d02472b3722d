"""The tokens with which a caller goes on from an earlier answer: to the next page, or along the change feed.

A token holds a point in time, so the server keeps nothing for it, and it outlasts a restart. It is not signed. Whoever
changes one gets no more than `known_at` would give them, since their role applies all the same.
"""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from datetime import UTC, datetime
from typing import Annotated, Self

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from forge_dagster.api.inputs import validate_texts
from forge_dagster.core.digest import digest
from forge_dagster.core.errors import InvalidError
from forge_dagster.services.point_in_time import PointInTime
from forge_dagster.services.session import Session

_Count = Annotated[int, Field(ge=0, lt=1 << 53)]
_Instant = Annotated[AwareDatetime, Field(ge=datetime.min.replace(tzinfo=UTC), le=datetime.max.replace(tzinfo=UTC))]


class Moment(BaseModel):
    """A `PointInTime` in short."""

    entry: _Count
    decision: _Count
    known: _Instant
    valid: _Instant
    #: Tells this ledger from another that has got as far, such as that of another branch or a restored backup.
    check: str
    #: The id of the last erasure. A later one also changes what was known at this moment.
    erasure: _Count = 0

    @classmethod
    def of(cls, session: Session) -> Self:
        time = session.time
        entry, decision = time.head.entry, time.last_decision or 0
        return cls(
            entry=entry,
            decision=decision,
            known=time.known,
            valid=time.valid,
            check=_check(session, time),
            erasure=session.workspace.store.erasures.last_committed(),
        )

    def to_time(self, session: Session) -> PointInTime | None:
        """Return the point in time, or None if it is none of this ledger."""
        ledger = session.ledger
        if self.entry > ledger.last_entry_id() or self.decision > ledger.last_decision_id():
            return None
        time = PointInTime(ledger.head(self.entry), self.known, self.valid, self.decision)
        return time if _check(session, time) == self.check else None


def _check(session: Session, time: PointInTime) -> str:
    last = time.last_decision or 0
    decided_at = [
        decision.decided_at.timestamp() for decision in session.ledger.decisions(None, last, max(last - 1, 0))
    ]
    runs = sorted(entry.run for entry in time.head.latest.values() if entry.id == time.head.entry)
    return digest(runs, decided_at)[:12]


class _Token(BaseModel):
    model_config = ConfigDict(extra="forbid")

    #: A digest of what was asked. A token serves no other request.
    subject: str

    def encode(self) -> str:
        return urlsafe_b64encode(self.model_dump_json(exclude_defaults=True).encode()).decode().rstrip("=")

    @classmethod
    def decode(cls, text: str, subject: str) -> Self:
        try:
            token = cls.model_validate_json(urlsafe_b64decode(text + "=="))
        except ValueError:
            raise cls.error() from None
        validate_texts(token.model_dump())
        if token.subject != subject:
            raise cls.error()
        return token

    @classmethod
    def error(cls) -> InvalidError:
        raise NotImplementedError


class PageToken(_Token):
    moment: Moment
    offset: _Count = 0
    #: In a list by keys: the last one so far. It spares later pages from counting off all earlier ones.
    after_key: str | None = None

    @classmethod
    def error(cls) -> InvalidError:
        hint = "Repeat the request as it was, with its next_page, or start again without page."
        return InvalidError("This page is not one of this request.", hint=hint, fields={"field": "page"})


class FeedCopy(BaseModel):
    """A `Copy` in short."""

    moment: Moment
    version: Annotated[int, Field(ge=1)]
    form: str


class FeedCursor(_Token):
    #: What the consumer had before the changes that it is reading.
    start: FeedCopy | None = None
    #: Set while some of them are left: what the consumer will have after them, and the last key so far.
    goal: FeedCopy | None = None
    after_key: str | None = None

    @classmethod
    def error(cls) -> InvalidError:
        hint = "Empty the copy, and start again without since."
        return InvalidError("This cursor is not one of this type's feed.", hint=hint, fields={"field": "since"})
