"""The commands that show where data comes from and where it goes: `lineage`, `impact` and `trace`."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from forge_dagster.cli import output
from forge_dagster.cli.app import (
    JsonFlag,
    KeyArgument,
    KnownAtOption,
    RoleOption,
    TypeArgument,
    ValidAtOption,
    app,
    examples,
    open_project,
)

if TYPE_CHECKING:
    from forge_dagster.project import Project

_COLUMN_HELP = "DATASET.COLUMN or Type.property, or a dataset for all of its columns."


class Format(StrEnum):
    text = "text"
    json = "json"
    mermaid = "mermaid"


FormatOption = Annotated[Format, typer.Option("--format", help="mermaid prints a flowchart.")]


@app.command(
    epilog=examples(
        "lineage daily_revenue.revenue", "lineage Customer.name --format mermaid", "lineage --format mermaid"
    )
)
def lineage(
    context: typer.Context,
    column: Annotated[str | None, typer.Argument(metavar="[COLUMN]", help=_COLUMN_HELP)] = None,
    output_format: FormatOption = Format.text,
    as_json: JsonFlag = False,
) -> None:
    """Show which source columns a column is made from.

    Without a column, prints the graph of all datasets.
    """
    from forge_dagster.cli.printing.lineage import print_lineage, print_mermaid

    if as_json:
        output_format = Format.json
    project = open_project(context)
    if column is None:
        _print_dataset_graph(project, output_format)
        return
    report = project.lineage(column)
    match output_format:
        case Format.json:
            output.print_json(report)
        case Format.mermaid:
            print_mermaid(report.edges)
        case Format.text:
            print_lineage(column, report)


def _print_dataset_graph(project: "Project", output_format: Format) -> None:
    from forge_dagster.cli.printing.lineage import print_graph, print_mermaid
    from forge_dagster.lineage.impact import dataset_edges

    edges = dataset_edges(project._workspace.with_working_tree.compile().lineage)
    match output_format:
        case Format.json:
            output.print_json({"edges": edges})
        case Format.mermaid:
            print_mermaid(edges)
        case Format.text:
            print_graph(edges)


@app.command(epilog=examples("impact crm_customers.email", "impact shop_orders.status --format mermaid"))
def impact(
    context: typer.Context,
    column: Annotated[str, typer.Argument(metavar="COLUMN", help=_COLUMN_HELP)],
    output_format: FormatOption = Format.text,
    as_json: JsonFlag = False,
) -> None:
    """Show what a change to a column would affect."""
    from forge_dagster.cli.printing.lineage import print_impact, print_mermaid

    report = open_project(context).impact(column)
    if as_json or output_format is Format.json:
        output.print_json(report)
    elif output_format is Format.mermaid:
        print_mermaid(report.edges)
    else:
        print_impact(column, report)


@app.command(epilog=examples("trace Customer C0007 city", "trace Product 00100 sold --valid-at 2025-04-01"))
def trace(
    context: typer.Context,
    type_name: TypeArgument,
    key: KeyArgument,
    property_name: Annotated[str, typer.Argument(metavar="PROPERTY")],
    known_at: KnownAtOption = None,
    valid_at: ValidAtOption = None,
    limit: Annotated[int, typer.Option(min=0, metavar="N", help="How many rows to list for each source.")] = 20,
    role: RoleOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Follow one value back to its files and lines."""
    from forge_dagster.cli.printing.lineage import print_trace

    report = open_project(context).trace(type_name, key, property_name, valid_at, known_at, limit=limit, role=role)
    if as_json:
        output.print_json(report)
    else:
        print_trace(report)
