"""The `match` commands, which explain and decide whether records are one object."""

from typing import Annotated

import typer

from forge_dagster.cli import output
from forge_dagster.cli.app import JsonFlag, ReasonOption, RoleOption, TypeArgument, app, examples, open_project
from forge_dagster.cli.printing.decisions import print_decision

match_app = typer.Typer(no_args_is_help=True, help="Find and decide which records are one object.")
app.add_typer(match_app, name="match")

RecordArgument = Annotated[str, typer.Argument(metavar="RECORD", help="A mapping and a key, as in crm:17.")]


@match_app.command(epilog=examples("match train Customer"))
def train(context: typer.Context, type_name: TypeArgument, role: RoleOption = None, as_json: JsonFlag = False) -> None:
    """Train the match model again, and write its weights to a file beside the type.

    Confirmed and rejected pairs serve as labels. No role may do this.
    """
    from forge_dagster.cli.printing.matching import print_training

    with output.show_progress() as progress:
        report = open_project(context).train_match(type_name, progress=progress, role=role)
    if as_json:
        output.print_json(report)
    else:
        print_training(report)


@match_app.command(epilog=examples("match evaluate Customer", "match evaluate Customer --against known_duplicates"))
def evaluate(
    context: typer.Context,
    type_name: TypeArgument,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="DATASET",
            help="The true answers: the columns record and cluster, or left_record, right_record and perhaps is_match.",
        ),
    ] = None,
    role: RoleOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show precision, recall and F1 by threshold, against people's decisions or a labelled dataset."""
    from forge_dagster.cli.printing.matching import print_evaluation

    evaluation = open_project(context).evaluate_match(type_name, against=against, role=role)
    if as_json:
        output.print_json(evaluation)
    else:
        print_evaluation(evaluation)


@match_app.command(epilog=examples("match explain Customer crm:C0012 newsletter:2"))
def explain(
    context: typer.Context,
    type_name: TypeArgument,
    left: RecordArgument,
    right: RecordArgument,
    role: RoleOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show the evidence for and against two records being one object."""
    from forge_dagster.cli.printing.matching import print_explanation

    explanation = open_project(context).explain_match(type_name, left, right, role=role)
    if as_json:
        output.print_json(explanation)
    else:
        print_explanation(explanation)


@match_app.command(
    epilog=examples('query "FROM forge.reviews"', 'match confirm Customer crm:1 shop:7 --reason "Called her"')
)
def confirm(
    context: typer.Context,
    type_name: TypeArgument,
    left: RecordArgument,
    right: RecordArgument,
    reason: ReasonOption = "",
    role: RoleOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Join the objects of two records, from the next build on."""
    decision = open_project(context).confirm_match(type_name, left, right, reason=reason, role=role)
    print_decision(decision, as_json=as_json)


@match_app.command(epilog=examples('match reject Customer crm:1 shop:7 --reason "Father and son"'))
def reject(
    context: typer.Context,
    type_name: TypeArgument,
    left: RecordArgument,
    right: RecordArgument,
    reason: ReasonOption = "",
    role: RoleOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Keep two records apart, from the next build on.

    This splits an object that has both.
    """
    decision = open_project(context).reject_match(type_name, left, right, reason=reason, role=role)
    print_decision(decision, as_json=as_json)
