"""The commands for those who look at objects and decide about them."""

from dataclasses import asdict
from typing import Annotated

import typer

from forge_dagster.cli import output
from forge_dagster.cli.app import Json, KnownAt, Reason, ValidAt, app, examples, open_project
from forge_dagster.core.errors import InvalidError

conflict_app = typer.Typer(no_args_is_help=True, help="Decide between references where one is allowed.")
match_app = typer.Typer(no_args_is_help=True, help="Find and decide which records are one object.")

Type = Annotated[str, typer.Argument(metavar="TYPE")]
Record = Annotated[str, typer.Argument(metavar="RECORD", help="As in crm:17.")]


def _recorded(decision: int, as_json: bool) -> None:
    if as_json:
        return output.print_json({"decision": decision})
    return print(f"Recorded decision {decision}. The next build applies it, and forge undo {decision} takes it back.")


@app.command(epilog=examples("show Customer C0007", "show Customer C0007 --valid-at 2025-03-15 --json"))
def show(
    context: typer.Context,
    type_: Type,
    key: str,
    known_at: KnownAt = None,
    valid_at: ValidAt = None,
    as_json: Json = False,
) -> None:
    """Print an object with its links, losing values and timeline."""
    from forge_dagster.cli.objects import print_object

    report = open_project(context).show(type_, key, valid_at, known_at)
    return output.print_json(asdict(report)) if as_json else print_object(report)


app.add_typer(conflict_app, name="conflict")


@conflict_app.command(
    epilog=examples('query "FROM forge.conflicts"', 'conflict resolve c0a1b2c3d4e5 --choose E2 --reason "Moved in May"')
)
def resolve(
    context: typer.Context,
    conflict: Annotated[str, typer.Argument(metavar="ID", help="From forge.conflicts.")],
    choose: Annotated[str, typer.Option(metavar="VALUE", help="The candidate to put in force.")],
    reason: Reason,
    as_json: Json = False,
) -> None:
    """Decide an open conflict, from the next build on."""
    _recorded(open_project(context).resolve_conflict(conflict, choose=choose, reason=reason), as_json)


def _unsent(error: str | None) -> str:
    return f"The webhook is not told yet. {error or ''} forge outbox --send tries again."


@app.command(epilog=examples('act correct_city C0007 --set city=Bonn --reason "Called her"'))
def act(
    context: typer.Context,
    action: str,
    key: str,
    given: Annotated[list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="A parameter.")] = None,
    reason: Reason = "",
    valid_from: Annotated[str | None, typer.Option(metavar="T", help="When the edit begins. Now by default.")] = None,
    as_json: Json = False,
) -> None:
    """Run an action on one object."""
    parameters: dict[str, object] = {}
    for name, sign, value in (each.partition("=") for each in given or ()):
        if not sign or name in parameters:
            raise InvalidError(
                f"--set {name} {'comes twice' if sign else 'has no value'}.",
                hint="Write each once, as in --set NAME=VALUE.",
            )
        parameters[name] = value
    report = open_project(context).act(action, key, parameters, reason=reason, valid_from=valid_from)
    output.print_warnings([_unsent(report.error)] if report.notification == "pending" else [])
    if as_json:
        return output.print_json(asdict(report))
    lines = [f"{report.type} {report.key}: {name} = {'NULL' if v is None else v}" for name, v in report.set.items()]
    told = {"sent": ["The webhook was told."], "skipped": ["No webhook is told from a branch."]}
    print(output.printable("\n".join([*lines, *told.get(report.notification or "", [])])))
    return _recorded(report.decision, as_json)


@app.command(epilog=examples("outbox", "outbox --send"))
def outbox(
    context: typer.Context,
    send: Annotated[bool, typer.Option("--send", help="Try each now. Exits with 1 if any is left.")] = False,
    as_json: Json = False,
) -> None:
    """List the messages to webhooks that are not sent."""
    project = open_project(context)
    messages = project.outbox(send=send)
    if as_json:
        output.print_json({"messages": messages})
    elif messages:
        names = ["id", "action", "event", "decision", "status", "attempts", "error"]
        output.print_table(names, ([str(each[name] or "") for name in names] for each in messages))
    else:
        print("No message is waiting.")
    raise typer.Exit(1 if send and project.outbox() else 0)


@app.command(epilog=examples('query "FROM forge.decisions"', 'undo 3 --reason "Wrong machine"'))
def undo(
    context: typer.Context,
    decision: Annotated[int, typer.Argument(help="From forge.decisions.")],
    reason: Reason = "",
    as_json: Json = False,
) -> None:
    """Take a decision back, from the next build on."""
    project = open_project(context)
    project.undo(decision, reason=reason)
    output.print_warnings(
        _unsent(each["error"])
        for each in project.outbox()
        if each["decision"] == decision and each["event"] == "undone"
    )
    if as_json:
        return output.print_json({"undone": decision})
    return print(f"Undid decision {decision}. The next build applies that.")


app.add_typer(match_app, name="match")


@match_app.command(epilog=examples("match train Customer"))
def train(context: typer.Context, type_: Type, as_json: Json = False) -> None:
    """Train the match model anew, and write its weights beside the type."""
    from forge_dagster.cli.matching import print_training

    with output.progress() as say:
        training = open_project(context).train_match(type_, progress=say)
    return output.print_json(asdict(training)) if as_json else print_training(training)


@match_app.command(epilog=examples("match explain Customer crm:C0012 newsletter:2"))
def explain(context: typer.Context, type_: Type, left: Record, right: Record, as_json: Json = False) -> None:
    """Show what speaks for and against two records being one object."""
    from forge_dagster.cli.matching import print_explanation

    pair = open_project(context).explain_match(type_, left, right)
    return output.print_json(asdict(pair)) if as_json else print_explanation(pair)


@match_app.command(
    epilog=examples('query "FROM forge.reviews"', 'match confirm Customer crm:1 shop:7 --reason "Called her"')
)
def confirm(
    context: typer.Context, type_: Type, left: Record, right: Record, reason: Reason = "", as_json: Json = False
) -> None:
    """Make two records one object, from the next build on."""
    _recorded(open_project(context).confirm_match(type_, left, right, reason=reason), as_json)


@match_app.command(epilog=examples('match reject Customer crm:1 shop:7 --reason "Father and son"'))
def reject(
    context: typer.Context, type_: Type, left: Record, right: Record, reason: Reason = "", as_json: Json = False
) -> None:
    """Keep two records apart, from the next build on. This splits an object that has both."""
    _recorded(open_project(context).reject_match(type_, left, right, reason=reason), as_json)
