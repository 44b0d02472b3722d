"""The Typer application, and the options and helpers that its commands share."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from forge_dagster.cli.building import nearest_project
from forge_dagster.cli.output import log_to_stderr
from forge_dagster.core.errors import InvalidError
from forge_dagster.version import __version__

if TYPE_CHECKING:
    from forge_dagster.project import Project


def examples(*lines: str) -> str:
    """Return the end of a command's help. The backspace keeps the lines from being wrapped into a paragraph."""
    return "\b\nExamples:\n" + "\n".join(f"  forge {line}" for line in lines)


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    help="Turns files into checked Iceberg datasets and business objects.\n\n"
    "The options -C, --branch and --verbose may also come after the command.\n\n"
    "Exit status: 0 success, 1 a build or test failed or something was refused, 2 the project or the call is invalid.",
    epilog=examples("init acme", "-C acme build", '-C acme query "FROM objects.Customer"'),
)

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
DatasetsArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[NAME]...", help="Datasets, or selectors such as orders+, +orders and tag:finance. All by default."
    ),
]
ExcludeOption = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Leave out a dataset or a selector. May be repeated.")
]
TypeArgument = Annotated[str, typer.Argument(metavar="TYPE", help="An object type.")]
KeyArgument = Annotated[str, typer.Argument(metavar="KEY", help="The object's key.")]
ReasonOption = Annotated[str, typer.Option(metavar="TEXT", help="The reason, which is kept on record.")]
RoleOption = Annotated[
    str | None, typer.Option(metavar="R", help="Show and allow only what this role may. Marked values are masked.")
]
KnownAtOption = Annotated[
    str | None, typer.Option(metavar="T", help="Read what was known at this time, or after the run with this id.")
]
ValidAtOption = Annotated[
    str | None, typer.Option(metavar="T", help="Read the objects and links that are valid at this time.")
]


@dataclass(frozen=True)
class GlobalOptions:
    """The options that every command takes. Typer hands them on as `context.obj`."""

    folder: Path | None
    branch: str | None


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"forge {__version__}")
        raise typer.Exit


@app.callback()
def read_global_options(
    context: typer.Context,
    folder: Annotated[Path | None, typer.Option("-C", metavar="DIR", help="The project's folder.")] = None,
    branch: Annotated[
        str | None, typer.Option(metavar="B", help="The data branch, or main for production. Git's branch by default.")
    ] = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Log each step and its SQL to standard error. Nothing is masked there.")
    ] = False,
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    context.obj = GlobalOptions(folder, branch)
    if verbose:
        context.with_resource(log_to_stderr())


def project_root(context: typer.Context) -> Path:
    """Return the folder named with -C, or else the nearest one from here upwards that has a forge.yaml."""
    options: GlobalOptions = context.obj
    return options.folder.resolve() if options.folder else nearest_project()


def open_project(context: typer.Context) -> "Project":
    from forge_dagster.project import Project

    return Project.open(project_root(context), branch=context.obj.branch)


def parse_assignments(option: str, assignments: Iterable[str]) -> dict[str, str]:
    """Return the values of an option that is repeated as NAME=VALUE, by name."""
    hint = f"Write each once, as in {option} NAME=VALUE."
    values = {}
    for assignment in assignments:
        # In the C locale, Python keeps an argument's non-ASCII bytes as surrogates, which DuckDB does not accept.
        name, equals_sign, value = os.fsencode(assignment).decode(errors="replace").partition("=")
        if not equals_sign:
            raise InvalidError(f"{option} {name} has no value.", hint=hint, fields={"parameter": name})
        if name in values:
            raise InvalidError(f"{option} {name} comes twice.", hint=hint, fields={"parameter": name})
        values[name] = value
    return values


def exit_with(*, ok: bool) -> NoReturn:
    """End the command with status 0, or with 1 if its report has a failure."""
    raise typer.Exit(0 if ok else 1)
