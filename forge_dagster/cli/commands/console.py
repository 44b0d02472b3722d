"""The command `console`."""

from typing import Annotated

import typer

from forge_dagster.cli.app import RoleOption, app, examples, open_project


@app.command(epilog=examples("console", "console --role support --port 8080"))
def console(
    context: typer.Context,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, metavar="N", help="By default 3001, or any if that is taken."),
    ] = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    role: RoleOption = None,
    user_header: Annotated[
        str | None, typer.Option(metavar="NAME", help="Behind a login proxy: the header that names the user.")
    ] = None,
    role_header: Annotated[
        str | None, typer.Option(metavar="NAME", help="Behind a login proxy: the header that names the role.")
    ] = None,
) -> None:
    """Serve the web pages for reviews, conflicts, objects and lineage.

    Open the address that it prints. That contains a new access token each time, unless FORGE_CONSOLE_TOKEN sets one.
    """
    from forge_dagster.console.auth import Authenticator
    from forge_dagster.console.server import serve

    serve(open_project(context), Authenticator.of(role, user_header, role_header), host, port)
