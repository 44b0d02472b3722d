"""What the ledger records."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, NamedTuple, Self
from uuid import uuid4

from forge_dagster.core.errors import Problem
from forge_dagster.core.reasons import Reason, describe

EntryStatus = Literal["built", "current", "failed", "blocked", "removed", "restored", "compacted"]
#: In place of a data branch's name.
PRODUCTION = ""
#: How many kinds of wrong result this release knows to correct. `build/corrections.py` lists them.
CORRECTION_COUNT = 4


def now() -> datetime:
    return datetime.now(UTC)


def epoch_microseconds(instant: datetime) -> int:
    return (instant - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1)


@dataclass(frozen=True)
class Run:
    """`dagster_run` is the id of the Dagster run that reported this one's results itself."""

    id: str
    started_at: datetime
    commit: str | None
    dirty: bool
    dagster_run: str | None = None

    @classmethod
    def start(cls, commit: str | None, dirty: bool, dagster_run: str | None = None) -> Self:
        started = now()
        return cls(f"run-{started:%Y%m%d-%H%M%S}-{secrets.token_hex(3)}", started, commit, dirty, dagster_run)


class PinnedInput(NamedTuple):
    """The state of an input that a step read, and its content version."""

    state: str
    version: str


@dataclass(frozen=True)
class CheckResult:
    """One expectation's verdict. It stands while its `basis` is unchanged, and until `expires_at`."""

    name: str
    severity: str
    passed: bool
    failing_rows: int = 0
    detail: str = ""
    sample: list[dict[str, str | None]] = field(default_factory=list)
    basis: Mapping[str, str | None] = field(default_factory=dict)
    expires_at: str | None = None

    @property
    def aborts(self) -> bool:
        return not self.passed and self.severity == "abort"

    def summary(self) -> dict[str, Any]:
        return {"name": self.name, "severity": self.severity, "passed": self.passed, "failing_rows": self.failing_rows}


@dataclass(frozen=True)
class Entry:
    """What one run did with one dataset.

    `code`, `inputs` and `checks` describe the published tables if `in_force`, and otherwise an attempt that was
    rejected. `attempt` covers everything that went in, so that a sensor can tell whether trying again may help.
    A rollback `restores` an earlier entry, which tells how the tables were made.

    The tables have been checked against the first `corrections` of FORGE's corrections, or were built with them.
    If one of those applies, `outdated` says why the tables must be built again.
    """

    run: str
    dataset: str
    status: EntryStatus
    in_force: bool
    reasons: tuple[Reason, ...]
    started_at: datetime
    finished_at: datetime
    mode: str | None = None
    rows: int | None = None
    code: Mapping[str, str] = field(default_factory=dict)
    inputs: Mapping[str, PinnedInput] = field(default_factory=dict)
    checks: tuple[CheckResult, ...] = ()
    warnings: tuple[str, ...] = ()
    error: str | None = None
    attempt: str = ""
    restores: int | None = None
    id: int = 0
    corrections: int = CORRECTION_COUNT
    outdated: str | None = None
    #: The parts of `error`, with their codes.
    problems: tuple[Problem, ...] = ()

    @property
    def reason(self) -> str:
        return describe(self.reasons)

    def with_problems(self, problems: Sequence[Problem]) -> Self:
        """Return the entry with these problems, and their text as its error."""
        return replace(self, problems=tuple(problems), error="\n".join(map(str, problems)) or None)


@dataclass(frozen=True)
class StoredFile:
    """A file that a state of `table` first named. `path` is relative to the warehouse."""

    table: str
    path: str
    size: int
    crc32: int


@dataclass(frozen=True)
class Delivery:
    """New content under a landing path. Accepted ones are numbered per source from 1; refused ones have an `error`.

    `reading` holds what FORGE worked out about the file, so that it is read the same way again.
    """

    source: str
    path: str
    sha256: str
    size: int
    arrived_at: datetime
    number: int | None = None
    rows: int | None = None
    columns: list[str] = field(default_factory=list)
    reading: Mapping[str, Any] = field(default_factory=dict)
    error: str | None = None


@dataclass(frozen=True)
class Decision:
    """What a person decided about a dataset, or that the decision with the id `undoes` no longer counts."""

    dataset: str
    kind: str
    about: Mapping[str, Any]
    decided_by: str
    decided_at: datetime
    reason: str
    undoes: int | None = None
    id: int = 0


def active_decisions(decisions: Sequence[Decision]) -> list[Decision]:
    undone = {decision.undoes for decision in decisions}
    return [decision for decision in decisions if decision.undoes is None and decision.id not in undone]


def next_decision_id(decisions: Sequence[Decision]) -> int:
    return decisions[-1].id + 1 if decisions else 1


@dataclass(frozen=True)
class OutboxMessage:
    """What a decision has to tell a webhook. Its `id` is the idempotency key. `webhook` holds no secret."""

    webhook: Mapping[str, str]
    body: Mapping[str, Any]
    id: str = field(default_factory=lambda: str(uuid4()))
    decision: int = 0


@dataclass(frozen=True)
class SendAttempt:
    """One try to send a message. Without an `error`, the receiver took it."""

    message: str
    at: datetime
    error: str | None


@dataclass(frozen=True)
class DataBranch:
    """A data branch. It shares production's history up to this `entry` and this `decision`."""

    name: str
    entry: int
    decision: int
    begun_at: datetime


@dataclass(frozen=True)
class Release:
    """A move of production's pointer, after the entry `after_entry`. The last one names the code in force.

    `archive` is the digest under which the commit's files are kept. A rollback `restores` an earlier release.
    """

    commit: str
    archive: str
    made_by: str
    made_at: datetime
    reason: str
    run: str
    after_entry: int
    restores: int | None = None
    id: int = 0
