"""What builds and `forge status` report. A step and its helper are one dataset here."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from forge_dagster.plan.staleness import Standing
from forge_dagster.store.ledger import Head
from forge_dagster.store.records import Entry, Status


@dataclass(frozen=True)
class CheckReport:
    name: str
    severity: str
    passed: bool
    failing_rows: int
    detail: str
    sample: list[dict[str, str | None]]


@dataclass(frozen=True)
class DatasetReport:
    """`rows` counts the published rows. `mode` is `full` or `incremental` if the dataset was computed."""

    name: str
    status: Status
    mode: str | None
    reason: str
    rows: int | None
    seconds: float
    checks: tuple[CheckReport, ...]
    warnings: tuple[str, ...]
    error: str | None


@dataclass(frozen=True)
class BuildReport:
    """`release` is the one whose code was built, if any. `removed` names the datasets that left the project."""

    run: str
    commit: str | None
    dirty: bool
    branch: str
    release: int | None
    datasets: tuple[DatasetReport, ...]
    removed: tuple[str, ...]
    warnings: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return all(dataset.status in ("built", "current") for dataset in self.datasets)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class DatasetStatus:
    """`status` is `current`, `stale`, `unchecked` (its expectations are due), `failed` or `blocked`."""

    name: str
    status: str
    reason: str
    rows: int | None


def in_full(cause: str) -> str:
    return f"in full because of {cause}"


def _rows(head: Head, table: str) -> int | None:
    return head.states[table].rows if table in head.states else None


def dataset_reports(entries: Iterable[Entry], head: Head) -> tuple[DatasetReport, ...]:
    reports: dict[str, DatasetReport] = {}
    mapping: dict[str, float] = {}
    for entry in entries:
        checks = tuple(
            CheckReport(c.name, c.severity, c.passed, c.failing_rows, c.detail, c.sample) for c in entry.checks
        )
        seconds = round((entry.finished_at - entry.started_at).total_seconds(), 3)
        report = DatasetReport(
            entry.dataset,
            entry.status,
            entry.mode,
            entry.reason,
            _rows(head, entry.dataset),
            seconds,
            checks,
            entry.warnings,
            entry.error,
        )
        if entry.dataset.startswith("records."):
            mapping[entry.dataset.partition(".")[2]] = seconds
            continue
        if first := reports.get(entry.dataset):
            report = replace(first, checks=checks, error=entry.error, status="failed" if entry.error else first.status)
        elif raw := reports.pop(f"raw.{entry.dataset}", None):
            parts = report.reason.replace(f"{raw.name} changed", raw.reason).split("; ")
            reason = "; ".join(part for part in dict.fromkeys(parts) if part != "up to date" or parts == [part])
            report = replace(
                report, reason=reason, seconds=round(raw.seconds + seconds, 3), warnings=raw.warnings + report.warnings
            )
        elif entry.dataset.startswith(("objects.", "links.")):
            report = replace(report, seconds=round(mapping.pop(entry.dataset.partition(".")[2], 0) + seconds, 3))
        reports[entry.dataset] = report
    return tuple(reports.values())


def dataset_statuses(
    standings: Mapping[str, Standing], head: Head, causes: Mapping[str, str], waiting: Mapping[str, str]
) -> tuple[DatasetStatus, ...]:
    """`causes` says why datasets will be built in full, and `waiting` which files of a source are not finished."""
    statuses = []
    for name, standing in standings.items():
        status, reason = standing.status, standing.reason
        if standing.node.helper and (helper := standings[standing.node.helper]).status != "current":
            own = [] if helper.status != "stale" or reason.startswith(("raw.", "records.")) else [reason]
            status, reason = helper.status, "; ".join(dict.fromkeys([*own, *helper.reason.split("; ")]))
        reason = (
            reason.replace("records.", "objects.") if standing.node.kind == "object" and status == "stale" else reason
        )
        if name in causes:
            reason += f"; {in_full(causes[name])}"
        if name in waiting:
            reason = "; ".join(filter(None, [reason, waiting[name]]))
        if standing.node.serves is None:
            statuses.append(DatasetStatus(name, status, reason, _rows(head, name)))
    return tuple(statuses)
