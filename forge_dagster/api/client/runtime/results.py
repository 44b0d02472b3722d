"""The answers that have the same form in every project."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, Literal, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Page(Generic[T]):
    items: list[T]
    #: Pass it to the same search to get the next page. It is None on the last.
    next_page: str | None


@dataclass(frozen=True)
class Statement:
    """What one record or action has said about one property."""

    property: str
    value: Any
    mapping: str
    record: str | None
    valid_from: datetime | None
    valid_to: datetime | None
    known_from: datetime
    known_to: datetime | None
    #: Whether it gives the object its value.
    in_force: bool
    #: These three are set for an action.
    decision: int | None
    decided_by: str | None
    reason: str | None


@dataclass(frozen=True)
class Trace:
    """Where a value comes from."""

    value: Any
    #: Whether precisely the rows behind the value were found. If not, `notes` say why.
    exact: bool
    #: The first raw rows of each source, each with its `source`, `file` and `line`.
    origins: list[dict[str, Any]]
    #: How many raw rows there are in all, by source.
    counts: dict[str, int]
    #: The actions that set a value on the way.
    edits: list[dict[str, Any]]
    #: The datasets that the value passed through.
    path: list[dict[str, Any]]
    notes: list[str]
    #: For a property with several values: each `value`, with its own records and origins.
    values: list[dict[str, Any]]


@dataclass(frozen=True)
class Change(Generic[T]):
    key: str
    kind: Literal["added", "changed", "removed", "merged"]
    #: The object as it is now. It is None if it is removed or merged.
    object: T | None
    #: The key of the object that a merged one is now a part of.
    into: str | None


@dataclass(frozen=True)
class Changes(Generic[T]):
    """A batch of the change feed."""

    items: list[Change[T]]
    #: Store it once the items are applied, and pass it as `since` the next time.
    cursor: str


@dataclass(frozen=True)
class Evidence:
    """What the comparison of one property says about a match."""

    property: str
    given: str | None
    found: str | None
    level: str
    #: It speaks for the match if it is above 0, and against it if it is below.
    weight: float


@dataclass(frozen=True)
class Match:
    """An object that the given values may be about."""

    key: str
    probability: float
    #: Whether it is likely enough for a build to merge the two.
    is_match: bool
    #: The identifying properties that are equal.
    shared: list[str]
    evidence: list[Evidence]


@dataclass(frozen=True)
class ActionResult:
    #: The id to undo it by. It is None after a dry run.
    decision: int | None
    #: The key of the object, which is how to learn that of a new one.
    key: str
    #: The new values, by the name of their property.
    set: dict[str, Any]
    #: "pending" if a webhook is called, or "skipped" on a branch.
    notification: str | None
