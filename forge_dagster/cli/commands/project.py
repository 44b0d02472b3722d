"""The commands for writing a project: `init`, `source`, `check`, `test` and `schemas`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from forge_dagster.cli import output
from forge_dagster.cli.app import (
    DatasetsArgument,
    ExcludeOption,
    JsonFlag,
    ReasonOption,
    RoleOption,
    app,
    examples,
    exit_with,
    open_project,
    project_root,
)
from forge_dagster.core.errors import InvalidError
from forge_dagster.core.project_files import CONFIG_FILE
from forge_dagster.core.wording import pluralize

source_app = typer.Typer(no_args_is_help=True, help="Declare sources, and withdraw deliveries from them.")
app.add_typer(source_app, name="source")

_FIRST_STEPS = {
    "forge build --fetch": "build it",
    'forge query "FROM objects.Customer"': "read it",
    "dagster dev": "open it in Dagster",
    "git config core.hooksPath .githooks": "check and test before each commit",
}
_DELIBERATE_WARNINGS = (
    "Two of its checks warn on purpose, for you to explore: an order names an unknown customer, and a customer has\n"
    "two managers. forge console shows both."
)


class GitHost(StrEnum):
    github = "github"
    gitlab = "gitlab"


@app.command(epilog=examples("init acme", "init . --ci github"))
def init(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    host: Annotated[
        GitHost | None,
        typer.Option("--ci", help="Also write a CI workflow for this host. In an existing project, write only that."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Start a project from the example."""
    from forge_dagster.cli.scaffold.example import write_example
    from forge_dagster.cli.scaffold.mainline import project_mainline
    from forge_dagster.cli.scaffold.workflow import workflow_file, write_workflow

    root = (context.obj.folder or Path()) / folder
    # This comes first, so that nothing is written if the workflow's file exists.
    workflow = workflow_file(root, host) if host else None
    is_new = host is None or not (root / CONFIG_FILE).is_file()
    files = write_example(root) if is_new else []
    if host and workflow:
        mainline = project_mainline(root)
        write_workflow(root, host, workflow, mainline)
        files.append(workflow.as_posix())
        if not as_json:
            _print_workflow_advice(root, workflow, mainline)

    if as_json:
        output.print_json({"files": files})
    elif is_new:
        print(f"Wrote the example project to {folder}. In that folder:\n")
        for command, purpose in _FIRST_STEPS.items():
            print(f"  {command:38}# {purpose}")
        print(f"\n{_DELIBERATE_WARNINGS}")


def _print_workflow_advice(root: Path, workflow: Path, mainline: str) -> None:
    from forge_dagster.cli.scaffold.mainline import yaml_text
    from forge_dagster.config.early_settings import read_mainline

    print(f"Wrote {workflow}. Its first lines say what it needs.")
    if read_mainline(root) != mainline:
        print(f"It releases from {mainline}. Say so in {CONFIG_FILE}:  mainline: {yaml_text(mainline)}")
    print(f"To trust the host's review, add to {CONFIG_FILE}:  review: {{protected_branch: origin/{mainline}}}")


@source_app.command(
    "add",
    epilog=examples("source add orders 'data/orders/*.csv'", "source add orders --database ERP_URL --table orders"),
)
def declare_source(
    context: typer.Context,
    name: str,
    pattern: Annotated[str | None, typer.Argument(metavar="GLOB")] = None,
    database: Annotated[
        str | None, typer.Option(metavar="URL_ENV", help="The variable with a database's URL, or a URL without secret.")
    ] = None,
    table: Annotated[str | None, typer.Option(metavar="NAME", help="A table or view in that database.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Declare files, or a table of a database, as a source with its column types in forge.yaml."""
    from forge_dagster.cli.scaffold.source import add_source

    with output.show_progress() as progress:
        progress(f"reading {name}")
        if pattern and not database and not table:
            source = add_source(project_root(context), name, pattern)
        elif database and table and not pattern:
            from forge_dagster.cli.scaffold.database_source import add_database_source

            source = add_database_source(project_root(context), name, database, table)
        else:
            raise InvalidError("A source needs either a GLOB, or both --database and --table.")
    output.print_warnings(source.doubts)
    if as_json:
        output.print_json({"name": name, **vars(source)})
        return
    output.print_table(["column", "type"], source.columns.items())
    origin = table or pluralize(len(source.files), "file")
    key = f"Its key is {', '.join(source.key)}." if source.key else "Add its key there, if it has one."
    output.print_line(f"Declared {name} in {CONFIG_FILE} from {origin}. {key}")


@source_app.command(epilog=examples("source withdraw orders data/orders/test.csv --reason 'A test file'"))
def withdraw(
    context: typer.Context,
    name: str,
    delivery: Annotated[str, typer.Argument(help="Its number, or a file's path for the latest delivery of that file.")],
    reason: ReasonOption = "",
    role: RoleOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Take a delivery's rows out of its source.

    The raw zone keeps them. No role may do this.
    """
    decision = open_project(context).withdraw(name, delivery, reason=reason, role=role)
    if as_json:
        output.print_json({"decision": decision})
    else:
        print(f"Recorded as decision {decision}. It takes effect with the next build, and forge undo takes it back.")


@app.command(epilog=examples("check", "check --locked --json"))
def check(
    context: typer.Context,
    locked: Annotated[bool, typer.Option("--locked", help="Fail instead of writing ontology/versions.lock.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Find mistakes in the project without building."""
    warnings = open_project(context).check(locked=locked, progress=output.print_note)
    if as_json:
        output.print_json({"errors": [], "warnings": warnings})
    elif warnings:
        output.print_warnings(map(str, warnings))
        print(f"The project is valid, with {pluralize(len(warnings), 'warning')}.")
    else:
        print("The project is valid.")


@app.command("test", epilog=examples("test", "test orders"))
def run_tests(
    context: typer.Context, names: DatasetsArgument = None, exclude: ExcludeOption = None, as_json: JsonFlag = False
) -> None:
    """Run the transforms' unit tests."""
    from forge_dagster.cli.printing.build import print_tests

    with output.show_progress() as progress:
        progress("testing")
        report = open_project(context).test(*names or (), exclude=exclude or ())
    if as_json:
        output.print_json(report)
    else:
        output.print_warnings(f"{name} has no test." for name in report.untested)
        print_tests(report.tests)
    exit_with(ok=report.ok)


@app.command(epilog=examples("schemas .schemas"))
def schemas(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write JSON Schemas of the YAML files, for editors."""
    from forge_dagster.cli.scaffold.schemas import write_schemas

    for file in write_schemas(folder):
        print(file)
