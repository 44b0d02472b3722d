"""`forge import dbt`."""

from pathlib import Path
from typing import Annotated

import typer

from forge_dagster.cli import output
from forge_dagster.cli.app import JsonFlag, app, examples, exit_with, open_project, project_root

import_app = typer.Typer(no_args_is_help=True, help="Bring a project over from another tool.")
app.add_typer(import_app, name="import")


@import_app.command(
    "dbt", epilog=examples("-C shop import dbt ./jaffle_shop", "import dbt ../jaffle_shop --compare DBT_URL")
)
def import_dbt(
    context: typer.Context,
    dbt_project: Annotated[Path, typer.Argument(metavar="DBT_PROJECT", help="Its folder, after dbt compile.")],
    compare: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="Import nothing, but compare the built datasets with dbt's tables in this database. "
            "It may be the name of an environment variable.",
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a dbt project's models, seeds, sources and tests into this project.

    It overwrites nothing, and reports what it has changed or left out. With --compare, exits with 1 if a table differs.
    """
    from forge_dagster.cli.printing.dbt import print_comparison, print_import

    if compare is None:
        from forge_dagster.dbt_import.importer import import_project

        with output.show_progress() as progress:
            report = import_project(project_root(context), dbt_project, progress)
        (output.print_json if as_json else print_import)(report)
        return

    from forge_dagster.build.workspace import Workspace
    from forge_dagster.dbt_import.comparison import compare_with_dbt

    workspace = Workspace.open(open_project(context).root, context.obj.branch)
    with output.show_progress() as progress:
        comparison = compare_with_dbt(workspace, dbt_project, compare, progress)
    (output.print_json if as_json else print_comparison)(comparison)
    exit_with(ok=comparison.ok)
