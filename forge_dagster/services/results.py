"""What the services return. These classes are public, so this module imports nothing heavy."""

from dataclasses import dataclass, field
from typing import Any, Literal

from forge_dagster.store.integrity import BadFile

TextValues = dict[str, str | None]


@dataclass(frozen=True)
class ActionReport:
    """`set` holds the new values as text. `notification` is `sent`, `pending`, `skipped` on a branch, or None."""

    decision: int
    action: str
    type: str
    key: str
    set: TextValues
    notification: str | None
    error: str | None = None


Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class ObjectReport:
    """Every value is text. `status` says whether it `holds`, is `withheld` or is `absent` at `valid_at`.

    `losers` hold then but do not win. `timeline` is what is known of all valid time, and `superseded` what was
    known earlier and is no more.
    """

    type: str
    key: str
    valid_at: str
    known_at: str
    status: str
    properties: Rows
    links: Rows
    losers: Rows
    conflicts: Rows
    rejects: Rows
    timeline: Rows
    superseded: Rows
    merges: Rows


@dataclass(frozen=True)
class TraceReport:
    """`origins` has each source's first rows, `deliveries` the number of each one's, and `counts` how many there are.

    `edits` are the actions that set a value on the way. Unless it is `exact`, `notes` say why.
    """

    type: str
    key: str
    property: str
    value: str | None
    exact: bool
    origins: list[dict[str, Any]]
    deliveries: list[int]
    counts: dict[str, int]
    edits: list[dict[str, Any]]
    path: list[dict[str, Any]]
    notes: list[str]


@dataclass(frozen=True)
class TrainingReport:
    """`file` is relative to the project. `shortfall` says why its weights are defaults, if they are."""

    file: str
    records: int
    prior: float
    levels: dict[str, dict[str, float]]
    shortfall: str


@dataclass(frozen=True)
class MatchExplanation:
    """`shared` lists the fixed reasons to merge the pair. `blocked` says whether a build scores it at all."""

    type: str
    records: list[str]
    objects: list[str]
    shared: list[str]
    decisions: list[dict[str, Any]]
    model: str | None = None
    prior: float | None = None
    weight: float | None = None
    probability: float | None = None
    link_above: float | None = None
    never_below: float | None = None
    blocked: bool | None = None
    distinct: bool = False
    evidence: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class DatasetVerification:
    """`missing` counts the rows that only a full build gives, and `unexpected` those that are only published."""

    name: str
    status: Literal["equal", "differs", "failed", "skipped"]
    reason: str = ""
    missing: int = 0
    unexpected: int = 0
    sample: list[dict[str, str | None]] = field(default_factory=list)


@dataclass(frozen=True)
class VerifyReport:
    datasets: tuple[DatasetVerification, ...]
    files: tuple[BadFile, ...]

    @property
    def ok(self) -> bool:
        return not self.files and all(dataset.status in ("equal", "skipped") for dataset in self.datasets)


@dataclass(frozen=True)
class MaintenanceReport:
    """`compacted` names the tables that now have fewer files. `skipped` ones have a damaged file."""

    compacted: tuple[str, ...]
    skipped: tuple[str, ...]
    removed_files: int
    removed_bytes: int
