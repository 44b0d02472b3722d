"""Prints releases, rollbacks and data branches."""

from collections.abc import Sequence

from forge_dagster.cli.output import BAD, GOOD, format_size, print_labeled, print_line, print_table
from forge_dagster.cli.printing.build import print_datasets, print_tests
from forge_dagster.core.wording import format_list
from forge_dagster.release.results import BranchRow, ReleaseReport, ReleaseRow, RollbackReport


def print_release(report: ReleaseReport) -> None:
    """Print what a release built, or its tests if it did not get that far."""
    commit = report.commit[:8]
    if report.status == "current":
        print(f"Commit {commit} is in force already, as release {report.release}.")
        return
    if report.build:
        print_datasets(report.build)
    else:
        print_tests(report.tests)
    if report.ok:
        print_labeled(f"Release {report.release}", GOOD, f" is in force, at commit {commit}.")


def print_refusal(report: ReleaseReport) -> None:
    outcome = f"Release {report.release} stays in force." if report.release else "Production stays as it was."
    print_labeled("Not released:", BAD, f" commit {report.commit[:8]}. {outcome}", to_stderr=True)


def print_rollback(report: RollbackReport) -> None:
    print_labeled(f"Release {report.release}", GOOD, f" is in force again, at commit {report.commit[:8]}.")
    if report.datasets:
        print_line(f"Back to before release {report.withdrawn}: {format_list(report.datasets, 12)}.")
    print("The next build catches up on later deliveries and decisions.")


def print_releases(releases: Sequence[ReleaseRow]) -> None:
    if not releases:
        print("Nothing has been released, so production builds the working tree.")
        return
    rows = []
    for release in releases:
        what = f"back to {release.restores}" if release.restores else "release"
        if release.in_force:
            what += ", in force"
        rows.append([str(release.id), what, release.commit[:8], _to_minute(release.at), release.by, release.reason])
    print_table(["id", "what", "commit", "when (UTC)", "who", "why"], rows, right=["id"])


def print_branches(branches: Sequence[BranchRow]) -> None:
    if not branches:
        print("There is no data branch.")
        return
    rows = []
    for branch in branches:
        notes = []
        if branch.behind:
            notes.append("behind production")
        if not branch.in_git:
            notes.append("no Git branch")
        size, datasets = format_size(branch.bytes), format_list(branch.datasets)
        rows.append([branch.name, _to_minute(branch.begun_at), size, datasets, ", ".join(notes)])
    print_table(["branch", "begun (UTC)", "size", "datasets", "note"], rows, right=["size"])


def _to_minute(iso_time: str) -> str:
    return iso_time[:16].replace("T", " ")
