"""The rows of the ledger as Python values.

Their fields are stored under these names, so renaming or adding one needs a step in `ledger/migrations.py`.
"""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, NamedTuple, Self
from uuid import uuid4

from forge_dagster.core.check_codes import CheckCode, code_of_first_release
from forge_dagster.core.errors import Fields, Problem
from forge_dagster.core.reasons import Reason, describe

EntryStatus = Literal["built", "current", "failed", "blocked", "removed", "restored", "compacted"]
#: Stands for production wherever the name of a data branch is expected.
PRODUCTION = ""
#: How many kinds of wrong result this release knows to correct. `build/corrections.py` lists them.
CORRECTION_COUNT = 5
#: In a delivery's `reading`: the SHA-256 of what is kept in its place, since it had erased rows.
REMAINDER = "remainder"
#: The kind of a decision of which an erasure has left only who made it, and when.
ERASED = "erased"


def now() -> datetime:
    return datetime.now(UTC)


def epoch_microseconds(instant: datetime) -> int:
    """Return the microseconds since 1970, exactly. `timestamp()` would round them to a float."""
    return (instant - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1)


@dataclass(frozen=True)
class Run:
    """One invocation of a command that adds entries, such as a build."""

    id: str
    started_at: datetime
    #: The Git commit of the code, if the project has one.
    commit: str | None
    #: Whether the code had changes that were not committed.
    dirty: bool
    #: The Dagster run that has reported this run's results itself.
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
    """The result of checking one expectation. The names of its fields are stored."""

    name: str
    #: `abort` or `warn`.
    severity: str
    passed: bool
    failing_rows: int = 0
    #: Why it failed, as a sentence for people.
    detail: str = ""
    #: Some of the failing rows as text, with marked values masked.
    sample: list[dict[str, str | None]] = field(default_factory=list)
    #: What the result depends on besides the rows. It is valid while that stays the same, and until `expires_at`.
    basis: Mapping[str, str | None] = field(default_factory=dict)
    expires_at: str | None = None
    #: Why it failed, for programs. `CheckCode` says which `fields` go with each code.
    code: CheckCode = field(kw_only=True)
    fields: Fields = field(default_factory=dict)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Load a result from the ledger. Those of the first release have no code, and stay without `fields`."""
        code = stored.get("code") or code_of_first_release(stored["passed"], stored["failing_rows"], stored["detail"])
        return cls(**{**stored, "code": CheckCode(code)})

    @property
    def aborts(self) -> bool:
        return not self.passed and self.severity == "abort"

    def summary(self) -> dict[str, Any]:
        return {"name": self.name, "severity": self.severity, "passed": self.passed, "failing_rows": self.failing_rows}


@dataclass(frozen=True)
class Entry:
    """What one run did with one dataset. Committing an entry is what publishes its tables."""

    run: str
    dataset: str
    status: EntryStatus
    #: Whether `code`, `inputs` and `checks` describe the published tables. If not, they describe a rejected attempt.
    in_force: bool
    reasons: tuple[Reason, ...]
    started_at: datetime
    finished_at: datetime
    #: How the rows were computed, such as "full" or "incremental". None if this entry computed none.
    mode: str | None = None
    rows: int | None = None
    #: A digest of each part of the step's code.
    code: Mapping[str, str] = field(default_factory=dict)
    inputs: Mapping[str, PinnedInput] = field(default_factory=dict)
    checks: tuple[CheckResult, ...] = ()
    warnings: tuple[str, ...] = ()
    error: str | None = None
    #: A digest of everything that went in, so that a sensor can tell whether trying again may help.
    attempt: str = ""
    #: In a rollback, the id of the earlier entry that made these tables.
    restores: int | None = None
    #: Its position in the ledger, from 1. It is set by the commit.
    id: int = 0
    #: How many of FORGE's corrections the tables were built with, or have been checked against.
    corrections: int = CORRECTION_COUNT
    #: If one of those corrections applies, why the tables must be built again.
    outdated: str | None = None
    #: The parts of `error`, with their codes.
    problems: tuple[Problem, ...] = ()

    @property
    def reason(self) -> str:
        """The reasons as one sentence."""
        return describe(self.reasons)

    def with_problems(self, problems: Sequence[Problem]) -> Self:
        """Return the entry with these problems, and their text as its error."""
        return replace(self, problems=tuple(problems), error="\n".join(map(str, problems)) or None)


@dataclass(frozen=True)
class StoredFile:
    """A published file of a table, with the size and checksum that `forge verify` compares."""

    #: The first table whose state named it.
    table: str
    #: Relative to the warehouse.
    path: str
    size: int
    crc32: int


@dataclass(frozen=True)
class Delivery:
    """One version of a landing file that a source has accepted or refused."""

    source: str
    path: str
    #: The name of its bytes in the raw zone.
    sha256: str
    size: int
    arrived_at: datetime
    #: Counts a source's accepted deliveries from 1. None if it was refused.
    number: int | None = None
    rows: int | None = None
    columns: list[str] = field(default_factory=list)
    #: What FORGE detected about the file, such as its encoding, so that it is read the same way again.
    reading: Mapping[str, Any] = field(default_factory=dict)
    #: Why it was refused.
    error: str | None = None

    @property
    def is_remainder(self) -> bool:
        return REMAINDER in self.reading

    @property
    def kept_sha256(self) -> str | None:
        """The name of what the raw zone keeps of it. After an erasure, it keeps nothing of a refused one."""
        kept: str | None = self.reading.get(REMAINDER, self.sha256)
        return kept


@dataclass(frozen=True)
class Fetch:
    """One fetch of a source from its database or function, that brought new rows or a new state."""

    branch: str
    source: str
    #: Counts the source's fetches from 1.
    number: int
    #: The source's path at the time, which names the table, query or function.
    folder: str
    fetched_at: datetime
    #: Whether it read all rows, so that any other is gone.
    is_full: bool
    #: The name of its Parquet file. None if no row was new.
    sha256: str | None
    rows: int
    #: What the next fetch goes on from, such as the cursor.
    state: Mapping[str, Any]


@dataclass(frozen=True)
class Decision:
    """What a person decided about a dataset, such as settling a conflict or withdrawing a delivery."""

    dataset: str
    kind: str
    #: The details, which depend on the kind.
    about: Mapping[str, Any]
    decided_by: str
    decided_at: datetime
    reason: str
    #: If set, this decision only cancels the one with that id.
    undoes: int | None = None
    id: int = 0
    #: A step before `dataset` that has to apply it too: for a created object, that of its type's records.
    feeds: str | None = None


def active_decisions(decisions: Sequence[Decision]) -> list[Decision]:
    """Return the decisions that count: those that are not undone, and are not themselves an undo."""
    undone = {decision.undoes for decision in decisions}
    return [decision for decision in decisions if decision.undoes is None and decision.id not in undone]


def next_decision_id(decisions: Sequence[Decision]) -> int:
    return decisions[-1].id + 1 if decisions else 1


@dataclass(frozen=True)
class OutboxMessage:
    """A message that a decision sends to a webhook."""

    #: The webhook's declaration. It holds no secret.
    webhook: Mapping[str, str]
    body: Mapping[str, Any]
    #: Also the idempotency key that the receiver gets.
    id: str = field(default_factory=lambda: str(uuid4()))
    decision: int = 0


@dataclass(frozen=True)
class SendAttempt:
    """One attempt to send an outbox message."""

    #: The message's id.
    message: str
    at: datetime
    #: None if the receiver took it.
    error: str | None


@dataclass(frozen=True)
class Token:
    """What an application shows to the HTTP API. The secret itself is stored nowhere."""

    id: int
    #: Its decisions are credited to this.
    name: str
    role: str
    #: The digest of the secret.
    sha256: str
    created_by: str
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None = None

    @property
    def status(self) -> Literal["active", "expired", "revoked"]:
        if self.revoked_at:
            return "revoked"
        return "expired" if self.expires_at and self.expires_at <= now() else "active"


#: An erasure is `begun` once it is on record, `committed` once the ledger names nothing of it any more, and `finished`
#: once the files are gone too.
ErasureStage = Literal["begun", "committed", "finished"]


@dataclass(frozen=True)
class Erasure:
    """The record of an erasure. It holds no erased value."""

    id: int
    #: The object type's table, or the source.
    subject: str
    erased_by: str
    erased_at: datetime
    reason: str
    objects: int
    #: The raw rows that were removed or blanked.
    rows: int
    stage: ErasureStage = "begun"
    #: For the change feed: by table, the keys of the objects that it removed or changed. None if they are not kept.
    keys: Mapping[str, list[str] | None] = field(default_factory=dict)
    #: Who last let any of it arrive again, and when.
    lifted_by: str | None = None
    lifted_at: datetime | None = None


@dataclass(frozen=True)
class Suppression:
    """The keyed hash of a value that must not come back."""

    #: What the value is: some columns of a source, or the name of a type's record or the key of its object.
    scope: Mapping[str, Any]
    digest: str
    #: The number of the object that it is known to belong to, among those of its erasure.
    subject: int | None


@dataclass(frozen=True)
class DataBranch:
    """A data branch and the point at which it left production."""

    name: str
    #: The id of the last entry that it shares with production.
    entry: int
    #: The id of the last decision that it shares with production.
    decision: int
    begun_at: datetime


@dataclass(frozen=True)
class Release:
    """A release or a rollback. The last one names the code that production runs."""

    commit: str
    #: The SHA-256 under which the raw zone keeps the commit's files.
    archive: str
    made_by: str
    made_at: datetime
    reason: str
    run: str
    #: The id of production's last entry before it.
    after_entry: int
    #: In a rollback, the id of the earlier release that is in force again.
    restores: int | None = None
    id: int = 0

    @property
    def effective_id(self) -> int:
        """The id of the release whose code this puts in force: its own, or in a rollback the one that it restores."""
        return self.restores or self.id
