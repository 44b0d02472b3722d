"""The commands that show an object and decide about it: `show`, `act`, `outbox`, `undo` and `conflict`."""

from typing import Annotated

import typer

from forge_dagster.cli import output
from forge_dagster.cli.app import (
    JsonFlag,
    KeyArgument,
    KnownAtOption,
    ReasonOption,
    RoleOption,
    TypeArgument,
    ValidAtOption,
    app,
    examples,
    exit_with,
    open_project,
    parse_assignments,
)
from forge_dagster.cli.printing.decisions import print_action, print_decision, print_outbox, warn_of_unsent_message

conflict_app = typer.Typer(no_args_is_help=True, help="Decide between competing values of a reference.")
app.add_typer(conflict_app, name="conflict")


@app.command(epilog=examples("show Customer C0007", "show Customer C0007 --valid-at 2025-03-15 --json"))
def show(
    context: typer.Context,
    type_name: TypeArgument,
    key: KeyArgument,
    known_at: KnownAtOption = None,
    valid_at: ValidAtOption = None,
    role: RoleOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Print an object with its links, losing values and timeline."""
    from forge_dagster.cli.printing.objects import print_object

    report = open_project(context).show(type_name, key, valid_at, known_at, role=role)
    if as_json:
        output.print_json(report)
    else:
        print_object(report)


@app.command(epilog=examples('act correct_city C0007 --set city=Bonn --reason "Called her"'))
def act(
    context: typer.Context,
    action: str,
    key: Annotated[
        str | None,
        typer.Argument(metavar="KEY", help="The object's key, or FROM|TO for a link. A new one may have none."),
    ] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="A parameter. May be repeated.")
    ] = None,
    reason: ReasonOption = "",
    valid_from: Annotated[str | None, typer.Option(metavar="T", help="When the edit begins. Now by default.")] = None,
    role: RoleOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Run an action on one object."""
    parameters = parse_assignments("--set", assignments or ())
    report = open_project(context).act(action, key, parameters, reason=reason, valid_from=valid_from, role=role)
    if report.notification == "pending":
        warn_of_unsent_message(report.error)
    if as_json:
        output.print_json(report)
    else:
        print_action(report)


@app.command(epilog=examples("outbox", "outbox --send"))
def outbox(
    context: typer.Context,
    send: Annotated[bool, typer.Option("--send", help="Try to send each now. Exits with 1 if any is left.")] = False,
    role: RoleOption = None,
    as_json: JsonFlag = False,
) -> None:
    """List the webhook messages that have not been sent."""
    project = open_project(context)
    messages = project.outbox(send=send, role=role)
    if as_json:
        output.print_json({"messages": messages})
    else:
        print_outbox(messages)
    if send:
        exit_with(ok=not project.outbox(role=role))


@app.command(epilog=examples('query "FROM forge.decisions"', 'undo 3 --reason "Wrong machine"'))
def undo(
    context: typer.Context,
    decision: Annotated[int, typer.Argument(help="Its id in forge.decisions.")],
    reason: ReasonOption = "",
    role: RoleOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Take a decision back, from the next build on."""
    project = open_project(context)
    if warning := project.undo(decision, reason=reason, role=role):
        output.print_warning(warning)
    for message in project.outbox(role=role):
        if message["decision"] == decision and message["event"] == "undone":
            warn_of_unsent_message(message["error"])
    if as_json:
        output.print_json({"undone": decision})
    else:
        print(f"Undid decision {decision}. The next build applies that.")


@conflict_app.command(
    epilog=examples('query "FROM forge.conflicts"', 'conflict resolve c0a1b2c3d4e5 --choose E2 --reason "Moved in May"')
)
def resolve(
    context: typer.Context,
    conflict: Annotated[str, typer.Argument(metavar="ID", help="Its id in forge.conflicts.")],
    choose: Annotated[str, typer.Option(metavar="VALUE", help="The candidate that is right.")],
    reason: ReasonOption,
    role: RoleOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Decide an open conflict, from the next build on."""
    decision = open_project(context).resolve_conflict(conflict, choose=choose, reason=reason, role=role)
    print_decision(decision, as_json=as_json)
