"""The commands that build data and report on it: `fetch`, `build`, `status`, `expect` and `verify`."""

from typing import Annotated

import typer

from forge_dagster.cli import output
from forge_dagster.cli.app import DatasetsArgument, ExcludeOption, JsonFlag, app, examples, exit_with, open_project
from forge_dagster.cli.building import print_report, run_build

UnmaskFlag = Annotated[bool, typer.Option("--unmask", help="Show errors in full, even if they quote marked values.")]


@app.command(epilog=examples("fetch", "fetch erp_orders --full"))
def fetch(
    context: typer.Context,
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="Sources. All by default.")] = None,
    full: Annotated[bool, typer.Option("--full", help="Read everything, and delete the rows that are gone.")] = False,
    unmask: UnmaskFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Store what is new in the sources' databases and functions.

    The next build takes it in. Exits with 1 if a source cannot be fetched.
    """
    from forge_dagster.cli.printing.build import print_fetch

    with output.show_progress() as progress:
        report = open_project(context).fetch(*names or (), full=full, unmask=unmask, progress=progress)
    if as_json:
        output.print_json(report)
    else:
        print_fetch(report)
    exit_with(ok=report.ok)


@app.command(
    epilog=examples(
        "build",
        "build orders objects.Customer",
        "build orders+ --exclude tag:slow",
        "build --fetch",
        "build --branch main",
    )
)
def build(
    context: typer.Context,
    names: DatasetsArgument = None,
    exclude: ExcludeOption = None,
    full: Annotated[bool, typer.Option("--full", help="Recompute from the raw zone, stale or not.")] = False,
    fetch: Annotated[bool, typer.Option("--fetch", help="First fetch from databases and functions.")] = False,
    unmask: UnmaskFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Build what is stale.

    With names, builds those datasets and what they depend on.
    """
    project = open_project(context)
    exit_with(
        ok=run_build(
            project, *names or (), exclude=exclude or (), full=full, fetch=fetch, unmask=unmask, as_json=as_json
        )
    )


@app.command(epilog=examples("status", "status --json"))
def status(
    context: typer.Context, names: DatasetsArgument = None, exclude: ExcludeOption = None, as_json: JsonFlag = False
) -> None:
    """Show what is stale and why."""
    from forge_dagster.cli.printing.build import print_status

    statuses = open_project(context).status(*names or (), exclude=exclude or ())
    if as_json:
        output.print_json({"datasets": statuses})
    else:
        print_status(statuses)


@app.command(epilog=examples("expect", "expect orders --json"))
def expect(
    context: typer.Context, names: DatasetsArgument = None, exclude: ExcludeOption = None, as_json: JsonFlag = False
) -> None:
    """Check the expectations on the published data, without building.

    Exits with 1 if an aborting expectation fails on the published data, or has rejected the latest data.
    """
    with output.show_progress() as progress:
        report = open_project(context).expect(*names or (), exclude=exclude or (), progress=progress)
    print_report(report, as_json=as_json)
    exit_with(ok=report.ok)


@app.command(epilog=examples("verify", "verify orders --json"))
def verify(
    context: typer.Context, names: DatasetsArgument = None, exclude: ExcludeOption = None, as_json: JsonFlag = False
) -> None:
    """Compare the published data with a full recomputation.

    Also checks the stored files, and changes nothing.
    Exits with 1 if a file is missing or damaged, or any row differs.
    """
    from forge_dagster.cli.printing.build import print_verification

    with output.show_progress() as progress:
        report = open_project(context).verify(*names or (), exclude=exclude or (), progress=progress)
    if as_json:
        output.print_json(report)
    else:
        print_verification(report)
    exit_with(ok=report.ok)
