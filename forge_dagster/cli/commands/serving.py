"""The commands that serve the console and the API, and those that let applications use that."""

from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from forge_dagster.cli import output
from forge_dagster.cli.app import JsonFlag, RoleOption, app, examples, open_project

if TYPE_CHECKING:
    from forge_dagster.store.records import Token

token_app = typer.Typer(no_args_is_help=True, help="Give applications access to the API, and take it away.")
app.add_typer(token_app, name="token")

PortOption = Annotated[
    int | None, typer.Option(min=0, max=65535, metavar="N", help="By default 3001, or any if that is taken.")
]
HostOption = Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")]
UserHeaderOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Behind a login proxy: the header that names the user.")
]
RoleHeaderOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Behind a login proxy: the header that names the role.")
]
TokenArgument = Annotated[str, typer.Argument(metavar="NAME", help="The application. Its decisions bear this name.")]


@app.command(epilog=examples("console", "console --role support --port 8080"))
def console(
    context: typer.Context,
    port: PortOption = None,
    host: HostOption = "127.0.0.1",
    role: RoleOption = None,
    user_header: UserHeaderOption = None,
    role_header: RoleHeaderOption = None,
) -> None:
    """Serve the web pages for reviews, conflicts, objects and lineage.

    Open the address that it prints. That contains a new access token each time, unless FORGE_CONSOLE_TOKEN sets one.
    """
    from forge_dagster import web
    from forge_dagster.console.auth import Authenticator

    web.serve(open_project(context), Authenticator.of(role, user_header, role_header), host, port, api=None)


@app.command(epilog=examples("serve", "serve --host 0.0.0.0 --port 8080"))
def serve(
    context: typer.Context,
    port: PortOption = None,
    host: HostOption = "127.0.0.1",
    role: Annotated[
        str | None, typer.Option(metavar="NAME", help="The role of the console's visitors. A token has its own.")
    ] = None,
    user_header: UserHeaderOption = None,
    role_header: RoleHeaderOption = None,
    time_limit: Annotated[float, typer.Option(min=0.001, metavar="SECONDS", help="For one request to the API.")] = 30,
    rate_limit: Annotated[int, typer.Option(min=1, metavar="N", help="Requests a second, for each token.")] = 1000,
) -> None:
    """Serve the console, and the HTTP API under /api/v1.

    An application needs a token from forge token create.
    """
    from forge_dagster import web
    from forge_dagster.api.limits import Limits
    from forge_dagster.console.auth import Authenticator

    authenticator = Authenticator.of(role, user_header, role_header)
    web.serve(open_project(context), authenticator, host, port, Limits(time_limit, rate_limit))


@token_app.command("create", epilog=examples("token create crm-app --role support --expires 90d"))
def create_token(
    context: typer.Context,
    name: TokenArgument,
    role: Annotated[str, typer.Option(metavar="NAME", help="The role in which it reads and decides.")],
    expires: Annotated[str | None, typer.Option(metavar="WHEN", help="A time, or a duration such as 90d.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Make a token. It is shown only this once."""
    from forge_dagster.services import tokens

    token, secret = tokens.create_token(open_project(context)._workspace, name, role, expires)
    if as_json:
        output.print_json(_described(token) | {"token": secret})
    else:
        print(secret)
        output.print_note(f"This is the token of {token.name}, in the role {token.role}. It is not shown again.")


@token_app.command("list", epilog=examples("token list"))
def list_tokens(context: typer.Context, as_json: JsonFlag = False) -> None:
    """List the tokens, with those that have expired or are revoked."""
    tokens = open_project(context)._workspace.store.tokens.all()
    if as_json:
        output.print_json({"tokens": list(map(_described, tokens))})
    elif not tokens:
        print("There are no tokens. Make one with forge token create NAME --role ROLE.")
    else:
        rows = [
            (each.name, each.role, each.status, _day(each.created_at), each.created_by, _day(each.expires_at))
            for each in tokens
        ]
        output.print_table(["name", "role", "status", "created", "by", "expires"], rows)


@token_app.command("revoke", epilog=examples("token revoke crm-app"))
def revoke_token(context: typer.Context, name: TokenArgument, as_json: JsonFlag = False) -> None:
    """Revoke a token. A running server refuses it at once."""
    from forge_dagster.services import tokens

    token = tokens.revoke_token(open_project(context)._workspace, name)
    if as_json:
        output.print_json(_described(token))
    else:
        print(f"Revoked the token of {token.name}.")


def _described(token: "Token") -> dict[str, str | None]:
    times = {"created_at": token.created_at, "expires_at": token.expires_at, "revoked_at": token.revoked_at}
    described = {"name": token.name, "role": token.role, "status": token.status, "created_by": token.created_by}
    return {**described, **{name: time.isoformat() if time else None for name, time in times.items()}}


def _day(time: datetime | None) -> str:
    return f"{time:%Y-%m-%d %H:%M}" if time else "never"
