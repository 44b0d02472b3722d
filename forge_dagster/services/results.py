"""What the services return. These classes are public, so this module imports nothing heavy."""

from dataclasses import dataclass, field
from typing import Any, Literal

from forge_dagster.store.integrity import BadFile

#: Values as DuckDB writes them, by name. None is NULL.
TextValues = dict[str, str | None]
Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class ObjectReport:
    """All that is known about one object. Every value is text, unless `Project.show` was asked for typed ones."""

    type: str
    key: str
    valid_at: str
    known_at: str
    #: At `valid_at` the object `holds`, is `withheld` because it breaks a rule of its type, or is `absent`.
    status: str
    #: Each `property` with its `value`, its `unit`, and the `record` that gave the value. A property with `many` has a
    #: row for each value and each record that gives it.
    properties: Rows
    #: For each link and direction: the other `type`, the `count` of linked objects, and the `first` of them.
    links: Rows
    #: The values that records state for `valid_at`, and that lost against another.
    losers: Rows
    #: One row for each candidate of each open conflict.
    conflicts: Rows
    #: The refused values of the object's records.
    rejects: Rows
    #: Which value holds when, over all valid time.
    timeline: Rows
    #: What was known earlier, and has been corrected since.
    superseded: Rows
    #: The merges and splits of the object's records.
    merges: Rows


@dataclass(frozen=True)
class TraceReport:
    """Where one value of an object comes from."""

    type: str
    key: str
    property: str
    value: str | None
    #: Whether precisely the rows behind the value were found. If not, `notes` say why.
    exact: bool
    #: The first raw rows of each source, each with its `source`, `file` and `line`. A fetched row also has its
    #: `table`, `fetched_at` and `key`.
    origins: list[dict[str, Any]]
    #: The number of the delivery of each origin, in the same order.
    deliveries: list[int]
    #: How many raw rows there are in all, by source.
    counts: dict[str, int]
    #: The actions that set a value on the way.
    edits: list[dict[str, Any]]
    #: The datasets that the value passed through, from the sources to the object.
    path: list[dict[str, Any]]
    notes: list[str]
    #: For a property with `many`: each `value` with the `records` that give it, and with its own `origins`.
    values: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class ActionReport:
    """What an action did."""

    #: The id that `undo` takes.
    decision: int
    action: str
    type: str
    key: str
    #: The new values, by property.
    set: TextValues
    #: What became of the webhook's message: `sent`, `pending`, or `skipped` on a branch. None without a webhook.
    notification: str | None
    #: Why the message is pending.
    error: str | None = None
    #: `creates` or `removes`, or None for an edit.
    effect: str | None = None


@dataclass(frozen=True)
class TrainingReport:
    """A newly trained match model. Its weights are in bits."""

    #: Where the weights were written, relative to the project.
    file: str
    records: int
    #: The weight of any pair before its values are compared.
    prior: float
    #: The weight of each level of agreement, by property.
    levels: dict[str, dict[str, float]]
    #: Why the weights are defaults and not trained, or "".
    shortfall: str
    #: How many confirmed and rejected pairs it has learnt from.
    labels: int = 0


@dataclass(frozen=True)
class MatchExplanation:
    """What speaks for and against two records being one object. From `model` on, the fields need `identity.match`.

    If a compared property is masked for the role, so are its evidence, `weight`, `probability` and `blocked`.
    """

    type: str
    records: list[str]
    #: The object that each record belongs to now.
    objects: list[str]
    #: The reasons to merge the pair that need no score: a shared key, or the crosswalk.
    shared: list[str]
    #: The decisions in force about the pair.
    decisions: list[dict[str, Any]]
    #: The version of the match model.
    model: str | None = None
    prior: float | None = None
    #: The prior plus the weights of all evidence, in bits.
    weight: float | None = None
    probability: float | None = None
    link_above: float | None = None
    never_below: float | None = None
    #: Whether the records share a block. A build scores only pairs that do.
    blocked: bool | None = None
    #: Whether both records are of one mapping that is listed in `distinct_within`.
    distinct: bool = False
    #: Each compared `property` with its `left_value`, `right_value`, `level` and `weight`.
    evidence: list[dict[str, Any]] | None = None
    #: Why the records are two objects although their probability reaches `link_above`.
    kept_apart: str | None = None


@dataclass(frozen=True)
class ThresholdQuality:
    """How well matching finds the labelled pairs if `link_above` is this threshold."""

    threshold: float
    #: The share of the merged pairs that are true matches. None if no pair is merged.
    precision: float | None
    #: The share of the true matches that are merged. None if there are none.
    recall: float | None
    f1: float | None
    #: The true matches that are merged, the other pairs that are, and the true matches that are not.
    found: int
    wrong: int
    missed: int


@dataclass(frozen=True)
class MatchEvaluation:
    """How the objects that a type's matching makes without people's decisions compare with the true answers."""

    type: str
    #: The dataset with the answers, or None for people's decisions.
    against: str | None
    #: The version of the match model.
    model: str
    link_above: float
    #: How many pairs the answers say are a match, and how many they say are none.
    matches: int
    non_matches: int
    #: From the lowest threshold to the highest. `link_above` is among them.
    thresholds: tuple[ThresholdQuality, ...]
    #: The threshold with the highest F1, and of several the nearest to `link_above`. None without true matches.
    best_threshold: float | None
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class DatasetVerification:
    """How one published table compares with a full build of it."""

    name: str
    status: Literal["equal", "differs", "failed", "skipped"]
    reason: str = ""
    #: The number of rows that only the full build has.
    missing: int = 0
    #: The number of rows that only the published table has.
    unexpected: int = 0
    sample: list[TextValues] = field(default_factory=list)


@dataclass(frozen=True)
class VerifyReport:
    """Whether the published tables equal a full build, and which stored files are missing or damaged."""

    datasets: tuple[DatasetVerification, ...]
    files: tuple[BadFile, ...]

    @property
    def ok(self) -> bool:
        return not self.files and all(dataset.status in ("equal", "skipped") for dataset in self.datasets)


@dataclass(frozen=True)
class TableAddress:
    """Where other engines find one table."""

    #: As in a query, such as `orders` or `objects.Customer`.
    name: str
    rows: int
    #: The path or S3 URL of its Iceberg table. It stays the same from build to build.
    address: str


@dataclass(frozen=True)
class TablesReport:
    """What `forge tables` lists."""

    tables: tuple[TableAddress, ...]
    #: One for each table whose address could not be brought up to date.
    warnings: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.warnings


@dataclass(frozen=True)
class TableSize:
    """How much of the store a table takes."""

    name: str
    #: How many of its states can be read.
    states: int
    current_bytes: int
    #: Those of the files that only its earlier states need.
    earlier_bytes: int


@dataclass(frozen=True)
class MaintenanceReport:
    """What `forge maintain` merged and removed."""

    #: The tables that have fewer files now.
    compacted: tuple[str, ...]
    #: The tables that were not compacted, because one of their files is damaged.
    skipped: tuple[str, ...]
    removed_files: int
    removed_bytes: int
    #: How many earlier states of datasets the setting `keep` has removed.
    expired_states: int = 0
    sizes: tuple[TableSize, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class ErasedTable:
    """What an erasure changes in one table."""

    name: str
    #: The ids of its states that are rewritten, and of those among them that cannot be read at their time any more.
    states: tuple[str, ...]
    dropped: tuple[str, ...]
    #: The files that are deleted, relative to the warehouse.
    files: tuple[str, ...]


@dataclass(frozen=True)
class ErasureReport:
    """What an erasure has changed, or would change."""

    #: Its id in forge.erasures. None after a dry run.
    erasure: int | None
    #: The object type's table, or the source.
    subject: str
    objects: int
    #: The records that go, of any type or link. Like `deliveries`, it is empty for a role.
    records: tuple[str, ...]
    #: How many raw rows are removed or lose values, by source.
    rows: dict[str, int]
    #: The kept deliveries that are rewritten or deleted.
    deliveries: tuple[str, ...]
    #: The ids of the decisions that go.
    decisions: tuple[int, ...]
    tables: tuple[ErasedTable, ...]
    #: The places outside the store that may have the data too.
    out_of_reach: tuple[str, ...]
    #: What stays in the store although it may be about the same person, and what else is lost.
    warnings: tuple[str, ...]
