"""The command that writes a client for the API."""

from pathlib import Path
from typing import Annotated

import typer

from forge_dagster.cli import output
from forge_dagster.cli.app import JsonFlag, app, examples, open_project
from forge_dagster.core.wording import format_list

client_app = typer.Typer(no_args_is_help=True, help="Write a typed client for the API.")
app.add_typer(client_app, name="client")


@client_app.command("python", epilog=examples("client python --output acme_client --role support"))
def write_python_client(
    context: typer.Context,
    folder: Annotated[
        Path, typer.Option("--output", metavar="DIR", help="The package's folder: a new one, or an earlier client.")
    ],
    role: Annotated[str | None, typer.Option(metavar="R", help="Include only what this role may use.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a typed Python package for the objects, links, actions and queries that are built.

    It needs only the standard library, and keeps working after a migration.
    """
    from forge_dagster.api.client.package import write_package

    surface = write_package(open_project(context)._workspace, role, folder.resolve())
    types = [f"{version.type}@{version.number}" for version in surface.versions]
    actions = [each.action.spec.action for each in surface.actions]
    queries = [each.query.spec.query for each in surface.queries]
    if as_json:
        output.print_json({"folder": str(folder), "types": types, "actions": actions, "queries": queries})
    else:
        output.print_line(f"Wrote {folder}.")
        for label, names in (("Types", types), ("Actions", actions), ("Queries", queries)):
            output.print_line(f"{label}: {format_list(names, 10) if names else 'none'}")
