"""The commands and their options."""

import os
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from forge_dagster.cli import output
from forge_dagster.errors import InvalidError, counted
from forge_dagster.plan.files import CONFIG
from forge_dagster.version import __version__

if TYPE_CHECKING:
    from forge_dagster.project import Project
    from forge_dagster.run.reports import BuildReport


def _examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  forge {line}" for line in lines)


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    help="Turns files into checked Iceberg datasets and business objects.\n\n"
    "Exit status: 0 success, 1 a build or test failed or a decision was refused, 2 the project or the call is invalid.",
    epilog=_examples("init acme", "-C acme build", '-C acme query "FROM objects.Customer"'),
)
source_app = typer.Typer(no_args_is_help=True, help="Declare sources.")
conflict_app = typer.Typer(no_args_is_help=True, help="Decide between references where one is allowed.")

Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Names = Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="Datasets. All by default.")]
KnownAt = Annotated[str | None, typer.Option(metavar="T", help="Read what was known at this time, or after this run.")]
ValidAt = Annotated[str | None, typer.Option(metavar="T", help="Read the objects and links that hold at this time.")]


class Format(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"
    parquet = "parquet"


def _show_version(asked: bool) -> None:
    if asked:
        print(f"forge {__version__}")
        raise typer.Exit


@app.callback()
def options(
    context: typer.Context,
    folder: Annotated[Path | None, typer.Option("-C", metavar="DIR", help="The project's folder.")] = None,
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    context.obj = folder


def _root(context: typer.Context) -> Path:
    """The folder named with -C, or else the nearest one upwards that has a forge.yaml."""
    here = Path.cwd()
    root: Path = context.obj or next((folder for folder in (here, *here.parents) if (folder / CONFIG).is_file()), here)
    return root.resolve()


def _project(context: typer.Context) -> "Project":
    from forge_dagster.project import Project

    return Project.open(_root(context))


@app.command(epilog=_examples("init acme", "init ."))
def init(context: typer.Context, folder: Annotated[Path, typer.Argument(metavar="DIR")], as_json: Json = False) -> None:
    """Start a project from the example."""
    from forge_dagster.scaffold.example import write_example

    files = write_example((context.obj or Path()) / folder)
    if as_json:
        return output.print_json({"files": files})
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


@source_app.command("add", epilog=_examples("source add orders 'data/orders/*.csv'"))
def add_source(
    context: typer.Context, name: str, pattern: Annotated[str, typer.Argument(metavar="GLOB")], as_json: Json = False
) -> None:
    """Read the files, and declare them with their types in forge.yaml."""
    from forge_dagster.scaffold.source import add_source

    with output.progress() as say:
        say(f"reading {pattern}")
        source = add_source(_root(context), name, pattern)
    output.print_warnings(source.doubts)
    if as_json:
        return output.print_json({"name": name, **asdict(source)})
    output.print_table(["column", "type"], [list(column) for column in source.columns.items()])
    print(f"Declared {name} in {CONFIG} from {counted(len(source.files), 'file')}. Add its key there, if it has one.")
    return None


@app.command(epilog=_examples("check", "check --json"))
def check(context: typer.Context, as_json: Json = False) -> None:
    """Find mistakes in the project without building."""
    warnings = _project(context).check()
    if as_json:
        return output.print_json({"errors": [], "warnings": [warning.to_dict() for warning in warnings]})
    output.print_warnings(map(str, warnings))
    print("The project is valid" + (f", with {counted(len(warnings), 'warning')}." if warnings else "."))
    return None


@app.command("test", epilog=_examples("test", "test orders"))
def run_tests(context: typer.Context, names: Names = None, as_json: Json = False) -> None:
    """Run the transforms' unit tests."""
    with output.progress() as say:
        say("testing")
        report = _project(context).test(*names or ())
    if as_json:
        output.print_json(asdict(report))
    else:
        from forge_dagster.cli.reports import print_tests

        print_tests(report)
    raise typer.Exit(0 if report.ok else 1)


def _finish(report: "BuildReport", as_json: bool) -> None:
    if as_json:
        output.print_json(report.to_dict())
    else:
        from forge_dagster.cli.reports import print_build

        print_build(report)
    raise typer.Exit(0 if report.ok else 1)


@app.command(epilog=_examples("build", "build orders objects.Customer", "build --full"))
def build(
    context: typer.Context,
    names: Names = None,
    full: Annotated[bool, typer.Option("--full", help="Recompute from the raw zone, stale or not.")] = False,
    as_json: Json = False,
) -> None:
    """Build what is stale.

    With names, builds those datasets and what they depend on.
    """
    with output.progress() as say:
        report = _project(context).build(*names or (), full=full, progress=say)
    _finish(report, as_json)


@app.command(epilog=_examples("expect", "expect orders --json"))
def expect(context: typer.Context, names: Names = None, as_json: Json = False) -> None:
    """Check the expectations alone, without building.

    Exits with 1 if an aborting expectation fails on the published data, or has rejected the latest data.
    """
    with output.progress() as say:
        report = _project(context).expect(*names or (), progress=say)
    _finish(report, as_json)


@app.command(epilog=_examples("verify", "verify orders --json"))
def verify(context: typer.Context, names: Names = None, as_json: Json = False) -> None:
    """Recompute in full, and compare with what is published.

    Changes nothing. Exits with 1 if any row differs.
    """
    with output.progress() as say:
        report = _project(context).verify(*names or (), progress=say)
    if as_json:
        output.print_json(asdict(report))
    else:
        from forge_dagster.cli.reports import print_verification

        print_verification(report)
    raise typer.Exit(0 if report.ok else 1)


@app.command(epilog=_examples("status", "status --json"))
def status(context: typer.Context, as_json: Json = False) -> None:
    """Show what is stale and why."""
    statuses = _project(context).status()
    if as_json:
        return output.print_json({"datasets": [asdict(dataset) for dataset in statuses]})
    from forge_dagster.cli.reports import print_status

    return print_status(statuses)


@app.command(
    epilog=_examples(
        'query "FROM orders LIMIT 5"',
        'query "FROM orders" --known-at 2025-03-01',
        'query "FROM objects.Customer" --valid-at 2025-03-15',
        'query "FROM objects.Customer" --format csv --output customers.csv',
    )
)
def query(
    context: typer.Context,
    sql: Annotated[str, typer.Argument(metavar="SQL", help="One SELECT in DuckDB's dialect.")],
    known_at: KnownAt = None,
    valid_at: ValidAt = None,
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
    if (form, bool(target)) in ((Format.parquet, False), (Format.table, True)):
        raise InvalidError(
            f"--format {form} {'cannot go to' if target else 'needs'} --output FILE.", hint="Try --format csv."
        )
    with _project(context)._reading(sql, valid_at, known_at) as (engine, rows):
        if form == Format.table:
            print_rows(engine, rows)
        else:
            export(engine, rows, form, target)


@app.command(epilog=_examples("show Customer C0007", "show Customer C0007 --valid-at 2025-03-15 --json"))
def show(
    context: typer.Context,
    type_: Annotated[str, typer.Argument(metavar="TYPE")],
    key: str,
    known_at: KnownAt = None,
    valid_at: ValidAt = None,
    as_json: Json = False,
) -> None:
    """Print an object with its links, losing values and timeline."""
    from forge_dagster.cli.objects import print_object

    report = _project(context).show(type_, key, valid_at, known_at)
    return output.print_json(asdict(report)) if as_json else print_object(report)


app.add_typer(conflict_app, name="conflict")


@conflict_app.command(
    epilog=_examples(
        'query "FROM forge.conflicts"', 'conflict resolve c0a1b2c3d4e5 --choose E2 --reason "Moved in May"'
    )
)
def resolve(
    context: typer.Context,
    conflict: Annotated[str, typer.Argument(metavar="ID", help="From forge.conflicts.")],
    choose: Annotated[str, typer.Option(metavar="VALUE", help="The candidate to put in force.")],
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why, for the record.")],
    as_json: Json = False,
) -> None:
    """Decide an open conflict, from the next build on."""
    decision = _project(context).resolve_conflict(conflict, choose=choose, reason=reason)
    if as_json:
        return output.print_json({"decision": decision})
    return print(f"Recorded decision {decision}. The next build applies it, and forge undo {decision} takes it back.")


@app.command(epilog=_examples('query "FROM forge.decisions"', 'undo 3 --reason "Wrong machine"'))
def undo(
    context: typer.Context,
    decision: Annotated[int, typer.Argument(help="From forge.decisions.")],
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why, for the record.")] = "",
    as_json: Json = False,
) -> None:
    """Take a decision back, from the next build on."""
    _project(context).undo(decision, reason=reason)
    if as_json:
        return output.print_json({"undone": decision})
    return print(f"Undid decision {decision}. The next build applies that.")


@app.command(epilog=_examples("schemas .schemas"))
def schemas(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write JSON Schemas of the YAML files, for editors."""
    from forge_dagster.scaffold.schemas import write_schemas

    print("\n".join(map(str, write_schemas(folder))))
