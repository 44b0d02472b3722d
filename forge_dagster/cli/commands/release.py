"""The commands that review a change, take it into production and back, and manage data branches."""

import sys
from contextlib import ExitStack
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from forge_dagster.cli import output
from forge_dagster.cli.app import JsonFlag, ReasonOption, app, examples, exit_with, open_project
from forge_dagster.core.errors import InvalidError

if TYPE_CHECKING:
    from forge_dagster.release.report import DiffReport

branch_app = typer.Typer(no_args_is_help=True, help="List and delete data branches.")
app.add_typer(branch_app, name="branch")

BranchArgument = Annotated[str, typer.Argument(metavar="BRANCH", help="A Git branch.")]


class Format(StrEnum):
    text = "text"
    json = "json"
    markdown = "markdown"
    html = "html"


_FORMAT_BY_SUFFIX = {".json": Format.json, ".md": Format.markdown, ".html": Format.html, ".htm": Format.html}


@app.command(epilog=examples("diff", "diff new-tax --format markdown", "diff -o report.html -o report.md"))
def diff(
    context: typer.Context,
    branch: Annotated[
        str | None, typer.Argument(metavar="[BRANCH]", help="A Git branch or commit. By default the working tree.")
    ] = None,
    requested_format: Annotated[
        Format | None, typer.Option("--format", help="By default text, or what the output file's suffix says.")
    ] = None,
    targets: Annotated[
        list[Path] | None, typer.Option("--output", "-o", metavar="FILE", help="Write to this file. May be repeated.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what a change would do to production's data.

    It tests the change, and builds it separately.
    Exits with 1 if a test fails, or the change makes a build fail.
    """
    if as_json and requested_format is None:
        requested_format = Format.json
    files = {target: _file_format(target, requested_format) for target in targets or ()}
    with output.show_progress() as progress:
        report = open_project(context).diff(branch, progress=progress)
    for target, file_format in files.items():
        target.write_bytes(_render_diff(report, file_format))

    # With output files, --format applies to them, and the screen gets text.
    if as_json:
        _print_diff(report, Format.json)
    elif requested_format and not files:
        _print_diff(report, requested_format)
    else:
        _print_diff(report, Format.text)
    exit_with(ok=report.ok)


def _file_format(target: Path, requested: Format | None) -> Format:
    """Return the format of an output file. Raise now if it cannot be written, and not after a long build."""
    file_format = requested or _FORMAT_BY_SUFFIX.get(target.suffix.lower(), Format.text)
    if file_format is Format.text:
        raise InvalidError(f"{target} needs another format than text.", hint="Name it .md, .html or .json.")
    if not target.parent.is_dir():
        raise InvalidError(f"There is no folder {target.parent}.")
    return file_format


def _render_diff(report: "DiffReport", file_format: Format) -> bytes:
    """Return a diff as JSON, HTML or Markdown, in UTF-8 whatever the locale."""
    from forge_dagster.cli.printing.diff import diff_blocks
    from forge_dagster.cli.printing.document import as_html, as_markdown

    if file_format is Format.json:
        text = report.to_json()
    elif file_format is Format.html:
        text = as_html(diff_blocks(report))
    else:
        text = as_markdown(diff_blocks(report))
    return text.encode(errors="replace")


def _print_diff(report: "DiffReport", output_format: Format) -> None:
    from forge_dagster.cli.printing.diff import diff_blocks
    from forge_dagster.cli.printing.document import print_text

    if output_format is Format.text:
        print_text(diff_blocks(report))
    else:
        sys.stdout.buffer.write(_render_diff(report, output_format))


@app.command(epilog=examples("approve new-tax"))
def approve(
    context: typer.Context,
    branch: BranchArgument,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="On a terminal, sign without asking.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Review a branch, and sign your approval.

    It shows the diff, and signs the commit and that report with your SSH key.
    """
    with ExitStack() as spinner:
        progress = spinner.enter_context(output.show_progress())

        def confirm(report: "DiffReport") -> bool:
            spinner.close()
            if as_json:
                return True
            _print_diff(report, Format.text)
            print()
            is_interactive = sys.stdin.isatty() and sys.stdout.isatty()
            if report.ok and is_interactive and not yes:
                return typer.confirm(f"Approve commit {report.commit[:8]}?")
            return True

        approval = open_project(context).approve(branch, confirm=confirm, progress=progress)
    if as_json:
        output.print_json(approval.to_dict())
    elif approval.ok:
        output.print_labeled("Approved", output.GOOD, f" commit {approval.commit[:8]} as {approval.approver}.")
        print(f"To share the approval: git push origin {approval.tag}")
    if not approval.ok:
        cause = "" if approval.report.ok else " A test or a build fails."
        output.print_labeled("Not approved.", output.BAD, cause, to_stderr=True)
    exit_with(ok=approval.ok)


@app.command(epilog=examples("merge new-tax"))
def merge(context: typer.Context, branch: BranchArgument, as_json: JsonFlag = False) -> None:
    """Merge an approved branch into the mainline."""
    merged = open_project(context).merge(branch)
    if as_json:
        output.print_json(merged)
    else:
        text = f" {branch} into {merged.into} as {merged.commit[:8]}, approved by {merged.approver}."
        output.print_labeled("Merged", output.GOOD, f"{text} forge release puts it into production.")


@app.command(epilog=examples("release", "release origin/main --reason 'Tax from January'"))
def release(
    context: typer.Context,
    commit: Annotated[
        str | None, typer.Argument(metavar="[COMMIT]", help="A commit of the mainline. By default HEAD.")
    ] = None,
    reason: ReasonOption = "",
    as_json: JsonFlag = False,
) -> None:
    """Put a commit into production.

    It is tested and built separately first. If anything fails, production stays as it was.
    """
    from forge_dagster.cli.printing.release import print_refusal, print_release

    with output.show_progress() as progress:
        report = open_project(context).release(commit, reason=reason, progress=progress)
    output.print_warnings(report.warnings)
    if as_json:
        output.print_json(report)
    else:
        print_release(report)
    if not report.ok:
        print_refusal(report)
    exit_with(ok=report.ok)


@app.command(epilog=examples("rollback --reason 'Tax counted twice'"))
def rollback(context: typer.Context, reason: ReasonOption = "", as_json: JsonFlag = False) -> None:
    """Take back the current release, with its code and its data."""
    from forge_dagster.cli.printing.release import print_rollback

    with output.show_progress() as progress:
        report = open_project(context).rollback(reason=reason, progress=progress)
    output.print_warnings(report.warnings)
    if as_json:
        output.print_json(report)
    else:
        print_rollback(report)


@app.command(epilog=examples("releases"))
def releases(context: typer.Context, as_json: JsonFlag = False) -> None:
    """List the releases and rollbacks, with who, when and why."""
    from forge_dagster.cli.printing.release import print_releases

    rows = open_project(context).releases()
    if as_json:
        output.print_json({"releases": rows})
    else:
        print_releases(rows)


@branch_app.command("list", epilog=examples("branch list"))
def list_branches(context: typer.Context, as_json: JsonFlag = False) -> None:
    """List the data branches, with the datasets in which each differs from production."""
    from forge_dagster.cli.printing.release import print_branches

    branches = open_project(context).branches()
    if as_json:
        output.print_json({"branches": branches})
    else:
        print_branches(branches)


@branch_app.command("delete", epilog=examples("branch delete new-tax"))
def delete_branch(context: typer.Context, name: str, as_json: JsonFlag = False) -> None:
    """Delete a data branch's own tables, deliveries and decisions.

    The Git branch stays.
    """
    with output.show_progress() as progress:
        open_project(context).delete_branch(name, progress=progress)
    if as_json:
        output.print_json({"deleted": name})
    else:
        output.print_line(f"Deleted the data branch {name}.")
