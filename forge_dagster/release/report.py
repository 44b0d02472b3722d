"""What a change does. It holds no time and no run's id, so the same change on the same data gives the same report."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from forge_dagster.transforms.unit_tests.results import TestResult

#: Values are text, and marked ones are masked.
SampleRow = dict[str, str | None]


@dataclass(frozen=True)
class ValueChange:
    key: SampleRow
    before: str | None
    after: str | None


@dataclass(frozen=True)
class ColumnDiff:
    """Of the rows that both sides have. A column that only one side has counts its values."""

    name: str
    changed: int
    samples: list[ValueChange]


@dataclass(frozen=True)
class SettingChange:
    """Something that was declared otherwise. None stands for its absence."""

    name: str
    before: str | None
    after: str | None


@dataclass(frozen=True)
class ObjectEffects:
    """`merged` counts the objects that hold records of several former ones, and `split` the reverse.

    `records_changed` covers all valid times, also those at which no object differs now.
    """

    records_changed: int = 0
    merged: int = 0
    split: int = 0
    new_conflicts: int = 0
    settled_conflicts: int = 0
    new_rejects: int = 0
    new_reviews: int = 0
    merged_sample: list[SampleRow] = field(default_factory=list)
    split_sample: list[SampleRow] = field(default_factory=list)
    conflict_sample: list[SampleRow] = field(default_factory=list)


@dataclass(frozen=True)
class DatasetDiff:
    """Without a `key`, a changed row counts as one removed and one added. `schema` holds the columns' types."""

    name: str
    status: Literal["changed", "new", "removed"]
    rows_before: int
    rows_after: int
    added: int = 0
    removed: int = 0
    changed: int = 0
    key: list[str] = field(default_factory=list)
    schema_changed: bool = False
    schema: list[SettingChange] = field(default_factory=list)
    columns: list[ColumnDiff] = field(default_factory=list)
    added_sample: list[SampleRow] = field(default_factory=list)
    removed_sample: list[SampleRow] = field(default_factory=list)
    objects: ObjectEffects | None = None

    @property
    def rows_differ(self) -> bool:
        return bool(self.added or self.removed or self.changed or self.schema_changed)

    @property
    def differs(self) -> bool:
        return self.rows_differ or self.objects is not None


@dataclass(frozen=True)
class CheckSummary:
    severity: str
    passed: bool
    failing_rows: int


@dataclass(frozen=True)
class ExpectationDiff:
    """One that the change has checked again or removed. `redefined` says that it expects something else now."""

    dataset: str
    name: str
    before: CheckSummary | None
    after: CheckSummary | None
    redefined: bool
    detail: str
    sample: list[SampleRow]


@dataclass(frozen=True)
class DatasetFailure:
    """A dataset that could not be built. If it is `known`, it also fails without the change."""

    dataset: str
    error: str
    known: bool


@dataclass(frozen=True)
class DiffReport:
    """`against` is production's commit. `access` holds changes to markings, roles and the rights of review.

    `unchanged` names the datasets whose new code gives the same rows. `dependents`, `queries` and `actions` name what
    rests on a changed dataset, or is changed itself.
    """

    branch: str
    commit: str
    dirty: bool
    against: str | None
    release: int | None
    ok: bool
    files: list[str]
    parameters: list[SettingChange]
    access: list[SettingChange]
    tests: list[TestResult]
    untested: list[str]
    failures: list[DatasetFailure]
    datasets: list[DatasetDiff]
    expectations: list[ExpectationDiff]
    unchanged: list[str]
    dependents: list[str]
    queries: list[str]
    actions: list[str]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_json(self) -> str:
        """As `forge diff --json` prints it. An approval names the digest of this text."""
        return json.dumps(self.to_dict(), indent=2) + "\n"
