"""The commands that erase a person, and let one come back."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from forge_dagster.cli import output
from forge_dagster.cli.app import JsonFlag, ReasonOption, RoleOption, app, examples, exit_with, open_project
from forge_dagster.core.errors import InvalidError
from forge_dagster.core.wording import format_list, pluralize

if TYPE_CHECKING:
    from forge_dagster.services.results import ErasureReport

TypeArgument = Annotated[str | None, typer.Argument(metavar="TYPE", help="An object type.")]


@app.command(
    epilog=examples(
        'erase Customer C0007 --reason "Request of 3 May" --dry-run',
        'erase --source tickets --where "email = \'a@example.org\'" --reason "Request of 3 May"',
    )
)
def erase(
    context: typer.Context,
    type_: TypeArgument = None,
    keys: Annotated[list[str] | None, typer.Argument(metavar="KEY...", help="The keys of its objects.")] = None,
    source: Annotated[str | None, typer.Option(metavar="NAME", help="In place of objects: a source.")] = None,
    where: Annotated[str | None, typer.Option(metavar="SQL", help="The condition on that source's rows.")] = None,
    reason: ReasonOption = "",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would change.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Erase without asking.")] = False,
    role: RoleOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Remove objects or rows from the whole store and its history, and keep them out.

    This cannot be undone.
    """
    from forge_dagster.services.erasure.erase import ErasureRequest

    project = open_project(context)

    def run(*, dry_run: bool) -> "ErasureReport":
        with output.show_progress() as progress:
            return project.erase(
                type_,
                keys or (),
                source=source,
                where=where,
                reason=reason,
                dry_run=dry_run,
                role=role,
                progress=progress,
            )

    asks = not dry_run and not yes
    # This refuses an incomplete request before anybody is asked to confirm it.
    ErasureRequest(type_, keys or (), source, where, reason, dry_run)
    if asks and (as_json or not sys.stdin.isatty()):
        raise InvalidError("An erasure cannot be undone, so it must be confirmed.", hint="Add --dry-run or --yes.")
    if asks:
        _print_plan(run(dry_run=True))
        if not typer.confirm("This cannot be undone. Erase it?"):
            exit_with(ok=False)
    report = run(dry_run=dry_run)
    if as_json:
        output.print_json(report)
        return
    if not asks:
        _print_plan(report)
    print(
        "Nothing has changed. --json lists each state and file."
        if dry_run
        else f"Recorded as erasure {report.erasure}."
    )


def _print_plan(report: "ErasureReport") -> None:
    if report.records:
        output.print_line(f"Records: {format_list(report.records, 10)}")
    output.print_line(f"Rows: {', '.join(f'{rows:,} of {source}' for source, rows in report.rows.items()) or 'none'}")
    if report.deliveries:
        output.print_line(f"Kept deliveries: {format_list(report.deliveries, 10)}")
    print(f"{pluralize(len(report.decisions), 'decision')}.\n")
    rows = (
        [each.name, *(f"{len(part):,}" for part in (each.states, each.dropped, each.files))] for each in report.tables
    )
    output.print_table(["table", "states", "dropped", "files"], rows, right=["states", "dropped", "files"])
    print("\nFORGE cannot reach:")
    for sentence in report.out_of_reach:
        output.print_line(f"  {sentence}")
    output.print_warnings(report.warnings)


@app.command(epilog=examples("readmit Customer C0007", "readmit --erasure 3"))
def readmit(
    context: typer.Context,
    type_: TypeArgument = None,
    key: Annotated[str | None, typer.Argument(metavar="KEY", help="The key that the object had.")] = None,
    erasure: Annotated[
        int | None, typer.Option(metavar="ID", help="In place of one object: all of an erasure.")
    ] = None,
    role: RoleOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Let new deliveries bring an erased object again. What was erased stays so."""
    erasures = open_project(context).readmit(type_, key, erasure=erasure, role=role)
    if as_json:
        output.print_json({"erasures": erasures})
    else:
        print(f"Erasure {format_list(list(map(str, erasures)))} no longer keeps it out of new deliveries.")
