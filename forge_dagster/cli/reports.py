"""Reports for people."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from textwrap import indent
from typing import TYPE_CHECKING

from forge_dagster.build.git import MAIN
from forge_dagster.build.reports import BuildReport, DatasetReport, DatasetStatus
from forge_dagster.cli.output import print_labeled, print_table, print_warnings, printable
from forge_dagster.core.wording import pluralize

if TYPE_CHECKING:
    from forge_dagster.services.results import VerifyReport
    from forge_dagster.transforms.unit_tests.results import TestResult

_STYLES = {
    "built": "green",
    "equal": "green",
    "differs": "bold red",
    "skipped": "yellow",
    "current": "dim",
    "failed": "bold red",
    "blocked": "yellow",
    "stale": "cyan",
    "unchecked": "cyan",
}
_MOST_COLUMNS = 8


def _rows(count: int | None) -> str:
    return "" if count is None else f"{count:,}"


def _tally(statuses: Iterable[str]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(statuses).items()) or "No datasets"


def print_datasets(report: BuildReport) -> None:
    """Those with nothing to say are only counted."""
    shown = [d for d in report.datasets if d.reason != "up to date" or not all(check.passed for check in d.checks)]
    if shown:
        header = ["dataset", "status", "mode", "rows", "checks", "time", "reason"]
        print_table(header, map(_summary, shown), right=("rows", "checks", "time"), styles=_STYLES)
        print()
    for dataset in shown:
        _print_problems(dataset)
    for name in report.removed:
        print(printable(f"{name} is no longer in the project. --known-at still reads it."))


def print_build(report: BuildReport) -> None:
    print_datasets(report)
    where = "" if report.branch == MAIN else f" on the data branch {report.branch}"
    if report.release and report.commit:
        where += f" with the code of release {report.release}, commit {report.commit[:8]}"
    elif report.commit:
        where += f" at commit {report.commit[:8]}{' with uncommitted changes' if report.dirty else ''}"
    print_labeled(
        _tally(d.status for d in report.datasets), "green" if report.ok else "bold red", f" in {report.run}{where}"
    )


def _summary(dataset: DatasetReport) -> list[str]:
    passed = f"{sum(check.passed for check in dataset.checks)}/{len(dataset.checks)}" if dataset.checks else ""
    seconds = f"{dataset.seconds:.1f}s" if dataset.mode else ""
    return [dataset.name, dataset.status, dataset.mode or "", _rows(dataset.rows), passed, seconds, dataset.reason]


def _print_problems(dataset: DatasetReport) -> None:
    print_warnings(f"{dataset.name}: {warning}" for warning in dataset.warnings)
    for check in dataset.checks:
        if not check.passed:
            label, style = ("abort: ", "bold red") if check.severity == "abort" else ("warning: ", "yellow")
            print_labeled(label, style, f"{dataset.name}, {check.name}: {check.detail}")
            _print_sample(check.sample)
    if dataset.error:
        print_labeled("error: ", "bold red", f"{dataset.name}: {dataset.error}", errors=True)


def print_status(statuses: Sequence[DatasetStatus]) -> None:
    if statuses:
        rows = ([each.name, each.status, _rows(each.rows), each.reason] for each in statuses)
        print_table(["dataset", "status", "rows", "reason"], rows, right=("rows",), styles=_STYLES)
        print()
    print(_tally(each.status for each in statuses))


def print_verification(report: "VerifyReport") -> None:
    if report.datasets:
        rows = (
            [d.name, d.status, _rows(d.missing or None), _rows(d.unexpected or None), d.reason] for d in report.datasets
        )
        print_table(["dataset", "status", "missing", "unexpected", "reason"], rows, ("missing", "unexpected"), _STYLES)
        print()
    for dataset in report.datasets:
        if dataset.sample:
            print_labeled(
                "differs: ", "bold red", f"{dataset.name}. Missing rows are those that only a full build gives."
            )
            _print_sample(dataset.sample)
    for file in report.files:
        print_labeled(
            f"{file.fault}: ",
            "bold red",
            f"{file.path}, of {file.holds}{'' if file.current else ' in an earlier state'}",
        )
    if report.files:
        print("Copy these from a backup to the warehouse. Without one, forge build --full makes the tables anew.")
    bad = f", {pluralize(len(report.files), 'bad file')}" if report.files else ""
    print_labeled(_tally(d.status for d in report.datasets) + bad, "green" if report.ok else "bold red", "")


def _print_sample(sample: Sequence[Mapping[str, str | None]]) -> None:
    if sample:
        names = list(sample[0])[:_MOST_COLUMNS]
        print_table(names, ([row[name] for name in names] for row in sample), indent=2)
    print()


def print_tests(tests: Sequence["TestResult"]) -> None:
    for test in tests:
        if test.passed:
            print_labeled("pass ", "green", f"{test.dataset}: {test.name}")
        else:
            print_labeled(
                "FAIL ", "bold red", f"{test.dataset}: {test.name} ({test.place})\n{indent(test.message, '     ')}"
            )
    passed = sum(test.passed for test in tests)
    print_labeled(f"{passed} passed, {len(tests) - passed} failed", "green" if passed == len(tests) else "bold red", "")
