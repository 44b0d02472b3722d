"""The commands that take a change into production, and back."""

import sys
from contextlib import ExitStack
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from forge_dagster.cli import output
from forge_dagster.cli.app import Json, Reason, app, examples, open_project
from forge_dagster.core.errors import InvalidError
from forge_dagster.core.wording import format_list

if TYPE_CHECKING:
    from forge_dagster.release.report import DiffReport

Branch = Annotated[str, typer.Argument(metavar="BRANCH", help="A Git branch.")]
branch_app = typer.Typer(no_args_is_help=True, help="List and delete data branches.")


class Format(StrEnum):
    text = "text"
    json = "json"
    markdown = "markdown"
    html = "html"


_BY_SUFFIX = {".json": Format.json, ".md": Format.markdown, ".html": Format.html, ".htm": Format.html}


def _written(report: "DiffReport", form: Format) -> str:
    from forge_dagster.cli import diff_report, document

    if form == Format.json:
        return report.to_json()
    return (document.as_html if form == Format.html else document.as_markdown)(diff_report.diff_blocks(report))


def _print(report: "DiffReport", form: Format) -> None:
    from forge_dagster.cli import diff_report, document

    if form == Format.text:
        document.print_text(diff_report.diff_blocks(report))
    else:
        sys.stdout.buffer.write(_written(report, form).encode(errors="replace"))


@app.command(epilog=examples("diff", "diff new-tax --format markdown", "diff -o report.html -o report.md"))
def diff(
    context: typer.Context,
    branch: Annotated[
        str | None, typer.Argument(metavar="[BRANCH]", help="A Git branch or commit. By default the working tree.")
    ] = None,
    form: Annotated[
        Format | None, typer.Option("--format", help="By default text, or as the output's name says.")
    ] = None,
    targets: Annotated[
        list[Path] | None, typer.Option("--output", "-o", metavar="FILE", help="Write to this file. May be repeated.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Test a change, build it apart, and compare its data with production's.

    Exits with 1 if a test fails, or the change makes a build fail.
    """
    form = form or (Format.json if as_json else None)
    files = {target: form or _BY_SUFFIX.get(target.suffix.lower(), Format.text) for target in targets or ()}
    for target in files:
        if files[target] == Format.text:
            raise InvalidError(f"{target} needs another format than text.", hint="Name it .md, .html or .json.")
        if not target.parent.is_dir():
            raise InvalidError(f"There is no folder {target.parent}.")
    with output.progress() as say:
        report = open_project(context).diff(branch, progress=say)
    for target, own in files.items():
        target.write_bytes(_written(report, own).encode(errors="replace"))
    _print(report, Format.json if as_json else Format.text if files else form or Format.text)
    raise typer.Exit(0 if report.ok else 1)


@app.command(epilog=examples("approve new-tax"))
def approve(
    context: typer.Context,
    branch: Branch,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="On a terminal, sign without asking.")] = False,
    as_json: Json = False,
) -> None:
    """Show a branch's diff, and sign its commit and that report with your SSH key."""
    with ExitStack() as spinner:
        say = spinner.enter_context(output.progress())

        def confirm(report: "DiffReport") -> bool:
            spinner.close()
            if as_json:
                return True
            _print(report, Format.text)
            print()
            asks = report.ok and not yes and sys.stdin.isatty() and sys.stdout.isatty()
            return not asks or typer.confirm(f"Approve commit {report.commit[:8]}?")

        approval = open_project(context).approve(branch, confirm=confirm, progress=say)
    if as_json:
        output.print_json(approval.to_dict())
    elif approval.ok:
        output.print_labeled("Approved", "green", f" commit {approval.commit[:8]} as {approval.approver}.")
        print(f"To share the approval: git push origin {approval.tag}")
    if not approval.ok:
        output.print_labeled(
            "Not approved.", "bold red", "" if approval.report.ok else " A test or a build fails.", errors=True
        )
    raise typer.Exit(0 if approval.ok else 1)


@app.command(epilog=examples("merge new-tax"))
def merge(context: typer.Context, branch: Branch, as_json: Json = False) -> None:
    """Merge an approved branch into the mainline."""
    merged = open_project(context).merge(branch)
    if as_json:
        return output.print_json(asdict(merged))
    text = f" {branch} into {merged.into} as {merged.commit[:8]}, approved by {merged.approver}."
    return output.print_labeled("Merged", "green", f"{text} forge release puts it into production.")


@app.command(epilog=examples("release", "release origin/main --reason 'Tax from January'"))
def release(
    context: typer.Context,
    commit: Annotated[
        str | None, typer.Argument(metavar="[COMMIT]", help="A commit of the mainline. By default HEAD.")
    ] = None,
    reason: Reason = "",
    as_json: Json = False,
) -> None:
    """Test and build a commit on the side, and make it production if all goes well."""
    from forge_dagster.cli.reports import print_datasets, print_tests

    with output.progress() as say:
        report = open_project(context).release(commit, reason=reason, progress=say)
    output.print_warnings(report.warnings)
    short = report.commit[:8]
    if as_json:
        output.print_json(report.to_dict())
    elif report.status == "current":
        print(f"Commit {short} is in force already, as release {report.release}.")
    else:
        if report.build:
            print_datasets(report.build)
        else:
            print_tests(report.tests)
        if report.ok:
            output.print_labeled(f"Release {report.release}", "green", f" is in force, at commit {short}.")
    if not report.ok:
        stays = f"Release {report.release} stays in force." if report.release else "Production stays as it was."
        output.print_labeled("Not released:", "bold red", f" commit {short}. {stays}", errors=True)
    raise typer.Exit(0 if report.ok else 1)


@app.command(epilog=examples("rollback --reason 'Tax counted twice'"))
def rollback(context: typer.Context, reason: Reason = "", as_json: Json = False) -> None:
    """Put production's code and data back to before the release in force."""
    with output.progress() as say:
        report = open_project(context).rollback(reason=reason, progress=say)
    output.print_warnings(report.warnings)
    if as_json:
        return output.print_json(asdict(report))
    output.print_labeled(f"Release {report.release}", "green", f" is in force again, at commit {report.commit[:8]}.")
    if report.datasets:
        print(output.printable(f"Back to before release {report.withdrawn}: {format_list(report.datasets, 12)}."))
    return print("The next build catches up on later deliveries and decisions.")


@app.command(epilog=examples("releases"))
def releases(context: typer.Context, as_json: Json = False) -> None:
    """List the releases and rollbacks, with who, when and why."""
    found = open_project(context).releases()
    if as_json:
        return output.print_json({"releases": [asdict(each) for each in found]})
    if not found:
        return print("Nothing has been released, so production builds the working tree.")
    rows = (
        [
            str(each.id),
            (f"back to {each.restores}" if each.restores else "release") + ", in force" * each.in_force,
            each.commit[:8],
            _minute(each.at),
            each.by,
            each.reason,
        ]
        for each in found
    )
    return output.print_table(["id", "what", "commit", "when (UTC)", "who", "why"], rows, right=("id",))


def _minute(time: str) -> str:
    return time[:16].replace("T", " ")


app.add_typer(branch_app, name="branch")


@branch_app.command("list", epilog=examples("branch list"))
def list_branches(context: typer.Context, as_json: Json = False) -> None:
    """List the data branches, and what each holds of its own."""
    found = open_project(context).branches()
    if as_json:
        return output.print_json({"branches": [asdict(each) for each in found]})
    if not found:
        return print("There is no data branch.")
    rows = (
        [
            each.name,
            _minute(each.begun_at),
            f"{each.bytes / 1e6:,.1f} MB",
            format_list(each.datasets),
            ", ".join(["behind production"] * each.behind + ["no Git branch"] * (not each.in_git)),
        ]
        for each in found
    )
    return output.print_table(["branch", "begun (UTC)", "size", "datasets", "note"], rows, right=("size",))


@branch_app.command("delete", epilog=examples("branch delete new-tax"))
def delete_branch(context: typer.Context, name: str, as_json: Json = False) -> None:
    """Delete a data branch's own tables, deliveries and decisions. The Git branch stays."""
    with output.progress() as say:
        open_project(context).delete_branch(name, progress=say)
    return (
        output.print_json({"deleted": name}) if as_json else print(output.printable(f"Deleted the data branch {name}."))
    )
