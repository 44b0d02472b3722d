"""Prints the reports of fetches, builds, statuses, verifications and unit tests."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from textwrap import indent
from typing import TYPE_CHECKING

from forge_dagster.build.git import MAIN
from forge_dagster.build.reports import BuildReport, DatasetReport, DatasetStatus, FetchReport, SourceFetch
from forge_dagster.cli.output import BAD, GOOD, WARN, print_labeled, print_line, print_table, print_warnings
from forge_dagster.core.reasons import Reason, ReasonCode
from forge_dagster.core.wording import format_list, pluralize

if TYPE_CHECKING:
    from forge_dagster.services.results import VerifyReport
    from forge_dagster.transforms.unit_tests.results import TestResult

_STATUS_STYLES = {
    "built": GOOD,
    "fetched": GOOD,
    "equal": GOOD,
    "skipped": WARN,
    "blocked": WARN,
    "differs": BAD,
    "failed": BAD,
    "current": "dim",
    "unchanged": "dim",
    "stale": "cyan",
    "unchecked": "cyan",
}
_MAX_SAMPLE_COLUMNS = 8


def print_fetch(report: FetchReport) -> None:
    if not report.sources:
        print("No source has a database or a function, so there is nothing to fetch.")
        return
    _print_fetched_sources(report.sources)
    next_step = ". forge build takes the rows in." if any(source.path for source in report.sources) else ""
    print_labeled(_count_statuses(source.status for source in report.sources), GOOD if report.ok else BAD, next_step)


def _print_fetched_sources(sources: Sequence[SourceFetch]) -> None:
    header = ["source", "status", "mode", "read", "stored", "time"]
    print_table(header, map(_fetch_row, sources), right=["read", "stored", "time"], styles=_STATUS_STYLES)
    print()
    for source in sources:
        if source.reason:
            print_line(f"{source.name} was read in full, since {source.reason}.")
        if source.error:
            print_labeled("error: ", BAD, f"{source.name}: {source.error}", to_stderr=True)


def _fetch_row(source: SourceFetch) -> list[str]:
    counts = ["", ""] if source.error else [_format_count(source.rows_read), _format_count(source.rows)]
    return [source.name, source.status, source.mode or "", *counts, f"{source.seconds:.1f}s"]


def print_build(report: BuildReport) -> None:
    """Print a build's datasets, and a last line that says which code ran on which data branch."""
    if report.fetched:
        _print_fetched_sources(report.fetched)
    print_datasets(report)
    text = f" in {report.run}"
    if report.branch != MAIN:
        text += f" on the data branch {report.branch}"
    if report.release and report.commit:
        text += f" with the code of release {report.release}, commit {report.commit[:8]}"
    elif report.commit:
        text += f" at commit {report.commit[:8]}"
        if report.dirty:
            text += " with uncommitted changes"
    if failed := [source.name for source in report.fetched if source.error]:
        text += f", but {format_list(failed)} could not be fetched"
    print_labeled(_count_statuses(dataset.status for dataset in report.datasets), GOOD if report.ok else BAD, text)


def print_datasets(report: BuildReport) -> None:
    """Print a table of the datasets and then their problems. Those that were up to date and pass are left out."""
    shown = [dataset for dataset in report.datasets if _is_notable(dataset)]
    if shown:
        header = ["dataset", "status", "mode", "rows", "checks", "time", "reason"]
        print_table(header, map(_dataset_row, shown), right=["rows", "checks", "time"], styles=_STATUS_STYLES)
        print()
    for dataset in shown:
        _print_problems(dataset)
    for name in report.removed:
        print_line(f"{name} is no longer in the project. --known-at still reads it.")


def _is_notable(dataset: DatasetReport) -> bool:
    was_up_to_date = dataset.reasons == (Reason(ReasonCode.UP_TO_DATE),)
    return not was_up_to_date or not all(check.passed for check in dataset.checks)


def _dataset_row(dataset: DatasetReport) -> list[str]:
    checks = f"{sum(check.passed for check in dataset.checks)}/{len(dataset.checks)}" if dataset.checks else ""
    time = f"{dataset.seconds:.1f}s" if dataset.mode else ""
    return [dataset.name, dataset.status, dataset.mode or "", _format_count(dataset.rows), checks, time, dataset.reason]


def _print_problems(dataset: DatasetReport) -> None:
    print_warnings(f"{dataset.name}: {warning}" for warning in dataset.warnings)
    for check in dataset.checks:
        if not check.passed:
            label, style = ("abort: ", BAD) if check.severity == "abort" else ("warning: ", WARN)
            print_labeled(label, style, f"{dataset.name}, {check.name}: {check.detail}")
            _print_sample(check.sample)
    if dataset.error:
        print_labeled("error: ", BAD, f"{dataset.name}: {dataset.error}", to_stderr=True)


def print_status(datasets: Sequence[DatasetStatus]) -> None:
    if datasets:
        rows = ([dataset.name, dataset.status, _format_count(dataset.rows), dataset.reason] for dataset in datasets)
        print_table(["dataset", "status", "rows", "reason"], rows, right=["rows"], styles=_STATUS_STYLES)
        print()
    print(_count_statuses(dataset.status for dataset in datasets))


def print_verification(report: "VerifyReport") -> None:
    rows = []
    for dataset in report.datasets:
        missing, unexpected = _format_count(dataset.missing or None), _format_count(dataset.unexpected or None)
        rows.append([dataset.name, dataset.status, missing, unexpected, dataset.reason])
    if rows:
        header = ["dataset", "status", "missing", "unexpected", "reason"]
        print_table(header, rows, right=["missing", "unexpected"], styles=_STATUS_STYLES)
        print()
    for dataset in report.datasets:
        if dataset.sample:
            print_labeled("differs: ", BAD, f"{dataset.name}. Missing rows are those that only a full build gives.")
            _print_sample(dataset.sample)

    summary = _count_statuses(dataset.status for dataset in report.datasets)
    for file in report.files:
        when = "" if file.current else " in an earlier state"
        print_labeled(f"{file.fault}: ", BAD, f"{file.path}, of {file.holds}{when}")
    if report.files:
        print("Copy these from a backup to the warehouse. Without one, forge build --full rebuilds the tables.")
        summary += f", {pluralize(len(report.files), 'bad file')}"
    print_labeled(summary, GOOD if report.ok else BAD)


def print_tests(tests: Sequence["TestResult"]) -> None:
    for test in tests:
        title = f"{test.dataset}: {test.name}"
        if test.passed:
            print_labeled("pass ", GOOD, title)
        else:
            print_labeled("FAIL ", BAD, f"{title} ({test.place})\n{indent(test.message, '     ')}")
    failed = sum(not test.passed for test in tests)
    print_labeled(f"{len(tests) - failed} passed, {failed} failed", BAD if failed else GOOD)


def _print_sample(sample: Sequence[Mapping[str, str | None]]) -> None:
    if sample:
        names = list(sample[0])[:_MAX_SAMPLE_COLUMNS]
        print_table(names, ([row[name] for name in names] for row in sample), indent=2)
    print()


def _format_count(count: int | None) -> str:
    return "" if count is None else f"{count:,}"


def _count_statuses(statuses: Iterable[str]) -> str:
    """Return a text such as "3 built, 1 failed"."""
    return ", ".join(f"{count} {status}" for status, count in Counter(statuses).items()) or "No datasets"
