"""The results of approving, merging, releasing and rolling back, and of listing releases and data branches."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from forge_dagster.build.reports import BuildReport
from forge_dagster.release.report import DiffReport
from forge_dagster.transforms.unit_tests.results import TestResult


@dataclass(frozen=True)
class Approval:
    """The result of `forge approve`."""

    commit: str
    approver: str
    report: DiffReport
    #: The name of the signed tag. None if the approver declined, or the change fails.
    tag: str | None = None
    report_sha256: str | None = None
    #: The path or URL at which the store keeps the signed report.
    kept: str | None = None

    @property
    def ok(self) -> bool:
        return self.tag is not None

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}


@dataclass(frozen=True)
class Merge:
    """The result of `forge merge`."""

    #: The merge commit.
    commit: str
    #: The name of the mainline.
    into: str
    approver: str


@dataclass(frozen=True)
class ReleaseReport:
    """The result of `forge release`."""

    #: "current" if the commit was in force already, and "refused" if a test or the build failed.
    status: Literal["released", "current", "refused"]
    commit: str
    #: The id of the release that is in force afterwards, if there is one.
    release: int | None
    tests: tuple[TestResult, ...] = ()
    #: None if nothing was built, as after a failed test.
    build: BuildReport | None = None
    warnings: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return self.status != "refused"

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"build": self.build and self.build.to_dict()}


@dataclass(frozen=True)
class RollbackReport:
    """The result of `forge rollback`."""

    #: The id of the release that is in force again.
    release: int
    commit: str
    #: The id of the release that was rolled back.
    withdrawn: int
    run: str
    #: The datasets whose rows went back.
    datasets: tuple[str, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class ReleaseRow:
    """One line of `forge releases`."""

    id: int
    #: "release" or "rollback".
    kind: str
    commit: str
    by: str
    at: str
    reason: str
    #: For a rollback, the id of the release that it put in force again.
    restores: int | None
    #: Pass it to `--known-at` to read the data as it was right afterwards.
    run: str
    in_force: bool


@dataclass(frozen=True)
class BranchRow:
    """One line of `forge branches`: a data branch."""

    name: str
    begun_at: str
    #: The datasets whose rows differ from production's at the time when the branch began.
    datasets: list[str]
    #: The size of the files that it does not share with production.
    bytes: int
    #: Whether production has built anything since it began.
    behind: bool
    #: Whether Git still has a branch of this name.
    in_git: bool
