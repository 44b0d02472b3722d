"""The results of `forge fetch`, `build` and `status`. A step and its helper appear as one dataset here."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from forge_dagster.core.check_codes import CheckCode
from forge_dagster.core.errors import Problem
from forge_dagster.core.reasons import Reason, ReasonCode, describe
from forge_dagster.core.table_names import Namespace, TableName
from forge_dagster.pipeline.manifest import Manifest
from forge_dagster.pipeline.staleness import NodeStatus
from forge_dagster.store.ledger.ledger import Head
from forge_dagster.store.records import CheckResult, Entry, EntryStatus


@dataclass(frozen=True)
class CheckReport:
    """The result of one expectation. `sample` holds some of the failing rows as text, with marked values masked."""

    name: str
    severity: str
    passed: bool
    failing_rows: int
    detail: str
    sample: list[dict[str, str | None]]
    #: What `detail` says, for programs. `CheckCode` tells which `fields` go with each code.
    code: CheckCode
    fields: dict[str, str | int]


@dataclass(frozen=True)
class DatasetReport:
    """What a build did with one dataset."""

    name: str
    status: EntryStatus
    #: `full` or `incremental` if the dataset was computed, and otherwise None.
    mode: str | None
    #: The `reasons` as a sentence.
    reason: str
    #: The number of published rows.
    rows: int | None
    seconds: float
    checks: tuple[CheckReport, ...]
    warnings: tuple[str, ...]
    #: The `problems` as text.
    error: str | None
    reasons: tuple[Reason, ...] = ()
    problems: tuple[Problem, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {
            "reasons": [reason.to_dict() for reason in self.reasons],
            "problems": [problem.to_dict() for problem in self.problems],
        }


@dataclass(frozen=True)
class SourceFetch:
    """What a fetch did with one source."""

    name: str
    #: `fetched`, `unchanged` if nothing was new, or `failed`.
    status: str
    #: For a new delivery: `full` if it replaces all earlier ones, and otherwise `incremental`.
    mode: str | None = None
    #: The number of rows in the new delivery.
    rows: int = 0
    #: That includes the rows which an earlier fetch has stored.
    rows_read: int = 0
    #: The new delivery's path, as in forge.deliveries.
    path: str | None = None
    #: Why all rows were read, although the source has a cursor.
    reason: str = ""
    seconds: float = 0
    #: The `problems` as text.
    error: str | None = None
    problems: tuple[Problem, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"problems": [problem.to_dict() for problem in self.problems]}


@dataclass(frozen=True)
class FetchReport:
    """The result of fetching some sources."""

    sources: tuple[SourceFetch, ...]

    @property
    def ok(self) -> bool:
        return all(source.status != "failed" for source in self.sources)


@dataclass(frozen=True)
class BuildReport:
    """The result of one run."""

    run: str
    commit: str | None
    #: Whether the code differed from that commit.
    dirty: bool
    branch: str
    #: The release whose code was built, if any.
    release: int | None
    datasets: tuple[DatasetReport, ...]
    #: The datasets that have left the project.
    removed: tuple[str, ...]
    warnings: tuple[str, ...]
    #: The sources that were fetched before it.
    fetched: tuple[SourceFetch, ...] = ()

    @property
    def ok(self) -> bool:
        return FetchReport(self.fetched).ok and all(each.status in ("built", "current") for each in self.datasets)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {
            "datasets": tuple(dataset.to_dict() for dataset in self.datasets),
            "fetched": tuple(source.to_dict() for source in self.fetched),
        }


@dataclass(frozen=True)
class DatasetStatus:
    """What the next build would do with one dataset."""

    name: str
    #: `current`, `stale`, `unchecked` (its expectations have to be checked again), `failed` or `blocked`.
    status: str
    #: The `reasons` as a sentence.
    reason: str
    rows: int | None
    reasons: tuple[Reason, ...] = ()


def dataset_reports(entries: Iterable[Entry], manifest: Manifest, head: Head) -> tuple[DatasetReport, ...]:
    """Return one report for each dataset among the entries of a build."""
    reports: dict[str, DatasetReport] = {}
    for entry in entries:
        node, report = manifest.nodes[entry.dataset], _report(entry, head)
        if first := reports.get(node.name):
            # A second entry comes from checking again, or from a failure of the catalog.
            status = "failed" if entry.error else first.status
            report = replace(first, status=status, checks=report.checks, error=entry.error, problems=entry.problems)
        elif node.helper and (helper := reports.pop(node.helper, None)):
            report = replace(report, seconds=round(helper.seconds + report.seconds, 3))
            if not node.private_helper:
                report = _with_reasons_of_helper(report, helper)
        reports[node.name] = report
    return tuple(report for name, report in reports.items() if not manifest.nodes[name].is_private)


def _report(entry: Entry, head: Head) -> DatasetReport:
    return DatasetReport(
        name=entry.dataset,
        status=entry.status,
        mode=entry.mode,
        reason=entry.reason,
        rows=_row_count(head, entry.dataset),
        seconds=round((entry.finished_at - entry.started_at).total_seconds(), 3),
        checks=tuple(map(_check_report, entry.checks)),
        warnings=entry.warnings,
        error=entry.error,
        reasons=entry.reasons,
        problems=entry.problems,
    )


def _check_report(result: CheckResult) -> CheckReport:
    return CheckReport(
        result.name,
        result.severity,
        result.passed,
        result.failing_rows,
        result.detail,
        result.sample,
        result.code,
        dict(result.fields),
    )


def _with_reasons_of_helper(report: DatasetReport, helper: DatasetReport) -> DatasetReport:
    """Say "new file orders/2.csv" instead of "raw.orders changed"."""
    reasons: list[Reason] = []
    for reason in report.reasons:
        reasons += helper.reasons if reason == Reason(ReasonCode.INPUTS_CHANGED, (helper.name,)) else [reason]
    if len(reasons) > 1:
        reasons = [reason for reason in dict.fromkeys(reasons) if reason.code is not ReasonCode.UP_TO_DATE]
    warnings = helper.warnings + report.warnings
    return replace(report, reason=describe(reasons), reasons=tuple(reasons), warnings=warnings)


def dataset_statuses(
    statuses: Mapping[str, NodeStatus], head: Head, full_build_causes: Mapping[str, str], unfinished: Mapping[str, str]
) -> tuple[DatasetStatus, ...]:
    """Return the status of each dataset. `unfinished` says, by source, which files are still being written."""
    datasets = []
    for name, own in statuses.items():
        if own.node.helper_for:
            continue
        status, reasons = own.status, list(own.reasons)
        if own.node.helper and (helper := statuses[own.node.helper]).status != "current":
            status = helper.status
            if helper.status != "stale" or _follows_from_a_helper(reasons, statuses):
                reasons = []
            reasons = list(dict.fromkeys([*reasons, *helper.reasons]))
        if own.node.private_helper and status == "stale":
            reasons = [replace(reason, names=tuple(map(_public_name, reason.names))) for reason in reasons]
        if name in full_build_causes:
            reasons.append(Reason(ReasonCode.BUILT_IN_FULL, detail=full_build_causes[name]))
        if name in unfinished:
            reasons.append(Reason(ReasonCode.FILES_UNFINISHED, detail=unfinished[name]))
        datasets.append(DatasetStatus(name, status, describe(reasons), _row_count(head, name), tuple(reasons)))
    return tuple(datasets)


def _follows_from_a_helper(reasons: Sequence[Reason], statuses: Mapping[str, NodeStatus]) -> bool:
    """Return whether these reasons start by naming a helper step, which tells users less than the helper's own."""
    if not reasons or reasons[0].code not in (ReasonCode.INPUTS_CHANGED, ReasonCode.INPUTS_MAY_CHANGE):
        return False
    first = statuses.get(reasons[0].names[0])
    return first is not None and first.node.helper_for is not None


def _public_name(name: str) -> str:
    table = TableName.parse(name)
    return table.in_namespace(Namespace.OBJECTS) if table.namespace is Namespace.RECORDS else name


def _row_count(head: Head, table: str) -> int | None:
    return head.states[table].known_rows if table in head.states else None
