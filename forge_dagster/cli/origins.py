"""The commands that tell where something comes from, and what it reaches."""

from dataclasses import asdict
from enum import StrEnum
from typing import Annotated

import typer

from forge_dagster.cli import output
from forge_dagster.cli.app import Json, KnownAt, ValidAt, app, examples, open_project

_COLUMN = "DATASET.COLUMN or Type.property, or a dataset for all of its columns."


class Format(StrEnum):
    text = "text"
    json = "json"
    mermaid = "mermaid"


Form = Annotated[Format, typer.Option("--format", help="mermaid prints a flowchart.")]


@app.command(
    epilog=examples(
        "lineage daily_revenue.revenue", "lineage Customer.name --format mermaid", "lineage --format mermaid"
    )
)
def lineage(
    context: typer.Context,
    column: Annotated[str | None, typer.Argument(metavar="[COLUMN]", help=_COLUMN)] = None,
    form: Form = Format.text,
    as_json: Json = False,
) -> None:
    """Show which source columns a column is made from.

    Without a column, prints the graph of all datasets.
    """
    from forge_dagster.cli import lineage as printing

    form, project = Format.json if as_json else form, open_project(context)
    if column is None:
        from forge_dagster.lineage.impact import dataset_edges

        edges = dataset_edges(project._workspace.with_working_tree.compile().lineage)
        if form == Format.json:
            return output.print_json({"edges": edges})
        return printing.print_mermaid(edges) if form == Format.mermaid else printing.print_graph(edges)
    report = project.lineage(column)
    if form == Format.json:
        return output.print_json(asdict(report))
    return printing.print_mermaid(report.edges) if form == Format.mermaid else printing.print_lineage(column, report)


@app.command(epilog=examples("impact crm_customers.email", "impact shop_orders.status --format mermaid"))
def impact(
    context: typer.Context,
    column: Annotated[str, typer.Argument(metavar="COLUMN", help=_COLUMN)],
    form: Form = Format.text,
    as_json: Json = False,
) -> None:
    """Show what a change to a column would touch."""
    from forge_dagster.cli import lineage as printing

    report = open_project(context).impact(column)
    if as_json or form == Format.json:
        return output.print_json(asdict(report))
    return printing.print_mermaid(report.edges) if form == Format.mermaid else printing.print_impact(column, report)


@app.command(epilog=examples("trace Customer C0007 city", "trace Product 00100 sold --valid-at 2025-04-01"))
def trace(
    context: typer.Context,
    type_: Annotated[str, typer.Argument(metavar="TYPE")],
    key: str,
    name: Annotated[str, typer.Argument(metavar="PROPERTY")],
    known_at: KnownAt = None,
    valid_at: ValidAt = None,
    limit: Annotated[int, typer.Option(min=0, metavar="N", help="The rows to list for each source.")] = 20,
    as_json: Json = False,
) -> None:
    """Follow one value back to its files and lines."""
    from forge_dagster.cli.lineage import print_trace

    report = open_project(context).trace(type_, key, name, valid_at, known_at, limit=limit)
    return output.print_json(asdict(report)) if as_json else print_trace(report)
