"""The commands that look after the store."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from forge_dagster.cli import output
from forge_dagster.cli.app import Json, app, examples, open_project
from forge_dagster.core.wording import format_list, pluralize


@app.command(epilog=examples("maintain"))
def maintain(context: typer.Context, as_json: Json = False) -> None:
    """Merge small files, and remove those that no recorded state needs.

    It waits for a running build. All history stays readable.
    """
    with output.progress() as say:
        report = open_project(context).maintain(progress=say)
    if report.skipped:
        output.print_warnings([f"{format_list(report.skipped)} has a missing or damaged file. Run forge verify."])
    if as_json:
        return output.print_json(asdict(report))
    removed = f"{pluralize(report.removed_files, 'file')} with {report.removed_bytes / 1e6:,.1f} MB"
    return print(f"Compacted {pluralize(len(report.compacted), 'table')}, and removed {removed}.")


@app.command(epilog=examples("backup /mnt/backups/acme"))
def backup(
    context: typer.Context, folder: Annotated[Path, typer.Argument(metavar="DIR")], as_json: Json = False
) -> None:
    """Copy production's store to a folder, or bring that copy up to date.

    Builds may run meanwhile. To restore, put a copy of the folder in the project as .forge.
    """
    with output.progress() as say:
        say("copying")
        report = open_project(context).backup(folder)
    if as_json:
        return output.print_json(asdict(report))
    new = f"{report.copied:,} of them new, with {report.bytes / 1e6:,.1f} MB"
    return print(output.printable(f"{report.folder} holds the ledger and {pluralize(report.files, 'file')}, {new}."))


store_app = typer.Typer(no_args_is_help=True, help="Move to a shared store.")
app.add_typer(store_app, name="store")


@store_app.command(epilog=examples("store move"))
def move(context: typer.Context, as_json: Json = False) -> None:
    """Copy the whole history in .forge/ to the store that forge.yaml names.

    It waits for running builds. If it is cut short, run it again.
    """
    with output.progress() as say:
        report = open_project(context).move_store(progress=say)
    output.print_warnings(report.warnings)
    if as_json:
        return output.print_json(asdict(report))
    print(
        output.printable(
            f"Moved the ledger to {report.ledger}, and {pluralize(report.files, 'file')} to {report.warehouse}."
        )
    )
    return print("Once forge verify passes, .forge/ can be deleted.")
