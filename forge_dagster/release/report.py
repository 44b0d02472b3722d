"""The report of `forge diff`: what a change does to production's data.

It holds no time and no run id, so the same change on the same data gives the same report, with the same digest.
"""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from forge_dagster.transforms.unit_tests.results import TestResult

#: A row by column name. Values are text, and marked ones are masked.
SampleRow = dict[str, str | None]


@dataclass(frozen=True)
class ValueChange:
    """The old and the new value of a column, in the row with this key."""

    key: SampleRow
    before: str | None
    after: str | None


@dataclass(frozen=True)
class ColumnDiff:
    """How one column differs in the rows that both sides have."""

    name: str
    #: The rows in which it differs. For a column that only one side has, those in which it is not NULL.
    changed: int
    samples: list[ValueChange]


@dataclass(frozen=True)
class SettingChange:
    """A parameter, access setting or column type that differs. It is None on a side that does not have it."""

    name: str
    before: str | None
    after: str | None


@dataclass(frozen=True)
class ObjectEffects:
    """What a change does to an object type besides its rows."""

    #: The records that differ at any valid time, even if no object differs now.
    records_changed: int = 0
    #: The objects that hold the records of several former ones.
    merged: int = 0
    #: The former objects whose records are now in several.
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
    """How one dataset differs."""

    name: str
    status: Literal["changed", "new", "removed"]
    rows_before: int
    rows_after: int
    added: int = 0
    removed: int = 0
    changed: int = 0
    #: The columns by which rows were matched. Without any, a changed row counts as one removed and one added.
    key: list[str] = field(default_factory=list)
    schema_changed: bool = False
    #: The columns whose type differs, or that only one side has.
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
    """The result of an expectation on one side."""

    severity: str
    passed: bool
    failing_rows: int


@dataclass(frozen=True)
class ExpectationDiff:
    """An expectation that the change has checked again or removed."""

    dataset: str
    name: str
    before: CheckSummary | None
    after: CheckSummary | None
    #: Whether it expects something else now.
    redefined: bool
    #: How it fails after the change. Empty if it passes.
    detail: str
    sample: list[SampleRow]


@dataclass(frozen=True)
class DatasetFailure:
    """A dataset that could not be built."""

    dataset: str
    error: str
    #: Whether it fails in the same way without the change.
    known: bool


@dataclass(frozen=True)
class DiffReport:
    """Everything that a reviewer needs to know about a change."""

    branch: str
    commit: str
    #: Whether the change includes edits that are not committed.
    dirty: bool
    #: Production's commit.
    against: str | None
    #: The id of production's release, if it has one.
    release: int | None
    #: Whether the tests pass and the change makes nothing fail.
    ok: bool
    #: The changed files.
    files: list[str]
    parameters: list[SettingChange]
    #: Changes to markings, roles and the rules of review.
    access: list[SettingChange]
    tests: list[TestResult]
    #: The changed transforms that have no unit test.
    untested: list[str]
    failures: list[DatasetFailure]
    datasets: list[DatasetDiff]
    expectations: list[ExpectationDiff]
    #: The datasets whose new code gives the same rows.
    unchanged: list[str]
    #: The datasets that depend on one that differs or fails.
    dependents: list[str]
    #: The named queries that have changed, or depend on such a dataset.
    queries: list[str]
    #: The actions that have changed, or depend on such a dataset.
    actions: list[str]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_json(self) -> str:
        """Return the text that `forge diff --json` prints. An approval names its digest."""
        return json.dumps(self.to_dict(), indent=2) + "\n"
