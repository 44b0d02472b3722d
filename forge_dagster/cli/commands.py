"""The commands that build and read."""

import os
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from forge_dagster.cli import output
from forge_dagster.cli.app import Json, KnownAt, Names, Reason, ValidAt, app, examples, open_project, project_root
from forge_dagster.core.errors import InvalidError
from forge_dagster.core.project_files import CONFIG_FILE
from forge_dagster.core.wording import pluralize

if TYPE_CHECKING:
    from forge_dagster.build.reports import BuildReport


source_app = typer.Typer(no_args_is_help=True, help="Declare sources, and withdraw deliveries from them.")


class Format(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"
    parquet = "parquet"
    xlsx = "xlsx"


class GitHost(StrEnum):
    github = "github"
    gitlab = "gitlab"


@app.command(epilog=examples("init acme", "init . --ci github"))
def init(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    host: Annotated[
        GitHost | None, typer.Option("--ci", help="Write this host's workflow too, or in a project only that.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Start a project from the example."""
    from forge_dagster.cli.scaffold.example import write_example
    from forge_dagster.cli.scaffold.mainline import project_mainline, yaml_text
    from forge_dagster.cli.scaffold.workflow import workflow_file, write_workflow
    from forge_dagster.config.early_settings import read_mainline

    root = (context.obj.folder or Path()) / folder
    workflow = workflow_file(root, host) if host else None
    is_new = not (host and (root / CONFIG_FILE).is_file())
    files = write_example(root) if is_new else []
    mainline = project_mainline(root)
    if host and workflow:
        write_workflow(root, host, workflow, mainline)
        files.append(workflow.as_posix())
    if as_json:
        return output.print_json({"files": files})
    if workflow:
        print(f"Wrote {workflow}. Its first lines say what it needs.")
        if read_mainline(root) != mainline:
            print(f"It releases from {mainline}. Say so in {CONFIG_FILE}:  mainline: {yaml_text(mainline)}")
        print(f"To trust the host's review, add to {CONFIG_FILE}:  review: {{protected_branch: origin/{mainline}}}")
    if not is_new:
        return None
    steps = {
        "forge build": "build it",
        'forge query "FROM objects.Customer"': "read it",
        "dagster dev": "open it in Dagster",
        "git config core.hooksPath .githooks": "check and test before each commit",
    }
    print(f"Wrote the example project to {folder}. In that folder:\n")
    print("\n".join(f"  {command:38}# {purpose}" for command, purpose in steps.items()))
    return None


app.add_typer(source_app, name="source")


@source_app.command("add", epilog=examples("source add orders 'data/orders/*.csv'"))
def add_source(
    context: typer.Context, name: str, pattern: Annotated[str, typer.Argument(metavar="GLOB")], as_json: Json = False
) -> None:
    """Read the files, and declare them with their types in forge.yaml."""
    from forge_dagster.cli.scaffold.source import add_source

    with output.progress() as say:
        say(f"reading {pattern}")
        source = add_source(project_root(context), name, pattern)
    output.print_warnings(source.doubts)
    if as_json:
        return output.print_json({"name": name, **asdict(source)})
    output.print_table(["column", "type"], [list(column) for column in source.columns.items()])
    print(
        f"Declared {name} in {CONFIG_FILE} from {pluralize(len(source.files), 'file')}. Add its key there, if it has one."
    )
    return None


@source_app.command("withdraw", epilog=examples("source withdraw orders data/orders/test.csv --reason 'A test file'"))
def withdraw(
    context: typer.Context,
    name: str,
    delivery: Annotated[str, typer.Argument(help="Its number, or a path for the latest under that.")],
    reason: Reason = "",
    as_json: Json = False,
) -> None:
    """Take a delivery's rows out of its source. The raw zone keeps them."""
    decision = open_project(context).withdraw(name, delivery, reason=reason)
    if as_json:
        return output.print_json({"decision": decision})
    return print(f"Recorded as decision {decision}. It takes effect with the next build, and forge undo takes it back.")


@app.command(epilog=examples("check", "check --locked --json"))
def check(
    context: typer.Context,
    locked: Annotated[bool, typer.Option("--locked", help="Fail instead of writing ontology/versions.lock.")] = False,
    as_json: Json = False,
) -> None:
    """Find mistakes in the project without building."""
    warnings = open_project(context).check(locked=locked, progress=output.print_note)
    if as_json:
        return output.print_json({"errors": [], "warnings": [warning.to_dict() for warning in warnings]})
    output.print_warnings(map(str, warnings))
    print("The project is valid" + (f", with {pluralize(len(warnings), 'warning')}." if warnings else "."))
    return None


@app.command("test", epilog=examples("test", "test orders"))
def run_tests(context: typer.Context, names: Names = None, as_json: Json = False) -> None:
    """Run the transforms' unit tests."""
    with output.progress() as say:
        say("testing")
        report = open_project(context).test(*names or ())
    if as_json:
        output.print_json(asdict(report))
    else:
        from forge_dagster.cli.reports import print_tests

        output.print_warnings(f"{name} has no test." for name in report.untested)
        print_tests(report.tests)
    raise typer.Exit(0 if report.ok else 1)


def _finish(report: "BuildReport", as_json: bool) -> None:
    output.print_warnings(report.warnings)
    if as_json:
        output.print_json(report.to_dict())
    else:
        from forge_dagster.cli.reports import print_build

        print_build(report)
    raise typer.Exit(0 if report.ok else 1)


@app.command(epilog=examples("build", "build orders objects.Customer", "build --full", "build --branch main"))
def build(
    context: typer.Context,
    names: Names = None,
    full: Annotated[bool, typer.Option("--full", help="Recompute from the raw zone, stale or not.")] = False,
    unmask: Annotated[bool, typer.Option("--unmask", help="Show errors whole, with any marked values.")] = False,
    as_json: Json = False,
) -> None:
    """Build what is stale.

    With names, builds those datasets and what they depend on.
    """
    with output.progress() as say:
        report = open_project(context).build(*names or (), full=full, unmask=unmask, progress=say)
    _finish(report, as_json)


@app.command(epilog=examples("expect", "expect orders --json"))
def expect(context: typer.Context, names: Names = None, as_json: Json = False) -> None:
    """Check the expectations alone, without building.

    Exits with 1 if an aborting expectation fails on the published data, or has rejected the latest data.
    """
    with output.progress() as say:
        report = open_project(context).expect(*names or (), progress=say)
    _finish(report, as_json)


@app.command(epilog=examples("verify", "verify orders --json"))
def verify(context: typer.Context, names: Names = None, as_json: Json = False) -> None:
    """Check the stored files, recompute in full, and compare with what is published.

    Changes nothing. Exits with 1 if a file is missing or damaged, or any row differs.
    """
    with output.progress() as say:
        report = open_project(context).verify(*names or (), progress=say)
    if as_json:
        output.print_json(asdict(report))
    else:
        from forge_dagster.cli.reports import print_verification

        print_verification(report)
    raise typer.Exit(0 if report.ok else 1)


@app.command(epilog=examples("status", "status --json"))
def status(context: typer.Context, as_json: Json = False) -> None:
    """Show what is stale and why."""
    statuses = open_project(context).status()
    if as_json:
        return output.print_json({"datasets": [asdict(dataset) for dataset in statuses]})
    from forge_dagster.cli.reports import print_status

    return print_status(statuses)


@app.command(
    epilog=examples(
        'query "FROM orders LIMIT 5"',
        'query "FROM orders" --known-at 2025-03-01',
        'query "FROM objects.Customer" --valid-at 2025-03-15',
        'query "FROM objects.Customer" --role analyst',
        'query "FROM orders" --branch new-tax',
        'query "FROM objects.Customer" --format csv --output customers.csv',
    )
)
def query(
    context: typer.Context,
    sql: Annotated[str, typer.Argument(metavar="SQL", help="One SELECT in DuckDB's dialect, or a named query.")],
    known_at: KnownAt = None,
    valid_at: ValidAt = None,
    role: Annotated[str | None, typer.Option(metavar="R", help="Read as this role, with marked values masked.")] = None,
    form: Annotated[
        Format | None, typer.Option("--format", help="By default a table, or as the output's name says.")
    ] = None,
    target: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write to this file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format json.")] = False,
) -> None:
    """Read the published tables."""
    from forge_dagster.cli.export import export, print_rows

    sql = os.fsencode(sql).decode(errors="replace")
    by_name = Format.__members__.get(target.suffix.lstrip(".").lower(), Format.csv) if target else Format.table
    form = form or (Format.json if as_json else by_name)
    if (form, bool(target)) in ((Format.parquet, False), (Format.xlsx, False), (Format.table, True)):
        raise InvalidError(
            f"--format {form} {'cannot go to' if target else 'needs'} --output FILE.", hint="Try --format csv."
        )
    with open_project(context)._prepare_query(sql, valid_at, known_at, role) as (engine, rows):
        if form == Format.table:
            print_rows(engine, rows)
        else:
            export(engine, rows, form, target)


@app.command(epilog=examples("schemas .schemas"))
def schemas(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write JSON Schemas of the YAML files, for editors."""
    from forge_dagster.cli.scaffold.schemas import write_schemas

    print("\n".join(map(str, write_schemas(folder))))
