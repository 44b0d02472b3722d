"""What approving, merging, releasing and rolling back return."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from forge_dagster.build.reports import BuildReport
from forge_dagster.release.report import DiffReport
from forge_dagster.transforms.unit_tests.results import TestResult


@dataclass(frozen=True)
class Approval:
    """`tag` is None if nothing was signed. The store keeps a signed report at the path `kept`."""

    commit: str
    approver: str
    report: DiffReport
    tag: str | None = None
    report_sha256: str | None = None
    kept: str | None = None

    @property
    def ok(self) -> bool:
        return self.tag is not None

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}


@dataclass(frozen=True)
class Merge:
    commit: str
    into: str
    approver: str


@dataclass(frozen=True)
class ReleaseReport:
    """`release` is the one in force afterwards, if there is any. Failing `tests` leave no `build`."""

    status: Literal["released", "current", "refused"]
    commit: str
    release: int | None
    tests: tuple[TestResult, ...] = ()
    build: BuildReport | None = None
    warnings: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return self.status != "refused"

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class RollbackReport:
    """`release` is in force again, in place of `withdrawn`. `datasets` names those whose rows went back."""

    release: int
    commit: str
    withdrawn: int
    run: str
    datasets: tuple[str, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class ReleaseRow:
    """A release, or a rollback that `restores` one. `--known-at` takes its `run`."""

    id: int
    kind: str
    commit: str
    by: str
    at: str
    reason: str
    restores: int | None
    run: str
    in_force: bool


@dataclass(frozen=True)
class BranchRow:
    """`datasets` and `bytes` are what it does not share. It is `behind` once production has built anything since."""

    name: str
    begun_at: str
    datasets: list[str]
    bytes: int
    behind: bool
    in_git: bool
