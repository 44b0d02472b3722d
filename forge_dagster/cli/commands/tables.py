"""The command `tables`, which tells other engines where to read."""

from typing import Annotated

import typer

from forge_dagster.cli import output
from forge_dagster.cli.app import JsonFlag, app, examples, exit_with, open_project


@app.command(epilog=examples("tables", "tables orders identity.Customer --json"))
def tables(
    context: typer.Context,
    names: Annotated[list[str] | None, typer.Argument(metavar="[TABLE]...", help="All by default.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the addresses at which DuckDB, Polars and Spark read the tables.

    An address stays the same from build to build. Roles do not apply there, so nothing is masked.
    """
    report = open_project(context).tables(*names or ())
    output.print_warnings(report.warnings)
    if as_json:
        output.print_json(report)
    elif not report.tables:
        output.print_note("Nothing is published yet. Run forge build.")
    else:
        # A table of rich would fold a long address, which then could not be copied.
        lines = [("table", "rows", "address"), *((each.name, f"{each.rows:,}", each.address) for each in report.tables)]
        name_width, rows_width = (max(len(line[column]) for line in lines) for column in (0, 1))
        for name, rows, address in lines:
            output.print_line(f"{name:<{name_width}}  {rows:>{rows_width}}  {address}")
    exit_with(ok=report.ok)
