"""The commands that look after the store: `maintain`, `backup` and `store move`."""

from pathlib import Path
from typing import Annotated

import typer

from forge_dagster.cli import output
from forge_dagster.cli.app import JsonFlag, app, examples, open_project
from forge_dagster.core.wording import format_list, pluralize

store_app = typer.Typer(no_args_is_help=True, help="Move to a shared store.")
app.add_typer(store_app, name="store")


@app.command(epilog=examples("maintain"))
def maintain(context: typer.Context, as_json: JsonFlag = False) -> None:
    """Merge small files, remove unused ones, and show each table's size.

    It waits for a running build. All history stays readable, unless forge.yaml sets keep.
    """
    with output.show_progress() as progress:
        report = open_project(context).maintain(progress=progress)
    if report.skipped:
        output.print_warning(f"{format_list(report.skipped)} has a missing or damaged file. Run forge verify.")
    output.print_warnings(report.warnings)
    if as_json:
        output.print_json(report)
        return
    removed = f"{pluralize(report.removed_files, 'file')} with {output.format_size(report.removed_bytes)}"
    print(f"Compacted {pluralize(len(report.compacted), 'table')}, and removed {removed}.")
    if report.expired_states:
        print(f"{pluralize(report.expired_states, 'earlier state')} expired.")
    if report.sizes:
        print()
        rows = (
            [each.name, f"{each.states:,}", *map(output.format_size, (each.current_bytes, each.earlier_bytes))]
            for each in report.sizes
        )
        output.print_table(["table", "states", "current", "earlier"], rows, right=["states", "current", "earlier"])


@app.command(epilog=examples("backup /mnt/backups/acme"))
def backup(
    context: typer.Context, folder: Annotated[Path, typer.Argument(metavar="DIR")], as_json: JsonFlag = False
) -> None:
    """Copy production's store to a folder, or update that copy.

    Builds may run meanwhile. To restore, put a copy of the folder in the project as .forge.
    """
    with output.show_progress() as progress:
        progress("copying")
        report = open_project(context).backup(folder)
    if as_json:
        output.print_json(report)
    else:
        new = f"{report.copied:,} of them new, with {output.format_size(report.bytes)}"
        output.print_line(f"{report.folder} holds the ledger and {pluralize(report.files, 'file')}, {new}.")


@store_app.command(epilog=examples("store move"))
def move(context: typer.Context, as_json: JsonFlag = False) -> None:
    """Copy the whole history in .forge/ to the store that forge.yaml names.

    It waits for running builds. If it is interrupted, run it again.
    """
    with output.show_progress() as progress:
        report = open_project(context).move_store(progress=progress)
    output.print_warnings(report.warnings)
    if as_json:
        output.print_json(report)
    else:
        files = pluralize(report.files, "file")
        output.print_line(f"Moved the ledger to {report.ledger}, and {files} to {report.warehouse}.")
        print("Once forge verify passes, .forge/ can be deleted.")
