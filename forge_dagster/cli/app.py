"""The command line itself, and what its commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from forge_dagster.core.project_files import CONFIG_FILE
from forge_dagster.version import __version__

if TYPE_CHECKING:
    from forge_dagster.project import Project


def examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  forge {line}" for line in lines)


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    help="Turns files into checked Iceberg datasets and business objects.\n\n"
    "Exit status: 0 success, 1 a build or test failed or something was refused, 2 the project or the call is invalid.",
    epilog=examples("init acme", "-C acme build", '-C acme query "FROM objects.Customer"'),
)

Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Names = Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="Datasets. All by default.")]
Reason = Annotated[str, typer.Option(metavar="TEXT", help="Why, for the record.")]
KnownAt = Annotated[str | None, typer.Option(metavar="T", help="Read what was known at this time, or after this run.")]
ValidAt = Annotated[str | None, typer.Option(metavar="T", help="Read the objects and links that hold at this time.")]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"forge {__version__}")
        raise typer.Exit


@dataclass(frozen=True)
class Options:
    """Those that every command takes, anywhere on the line."""

    folder: Path | None
    branch: str | None


@app.callback()
def options(
    context: typer.Context,
    folder: Annotated[Path | None, typer.Option("-C", metavar="DIR", help="The project's folder.")] = None,
    branch: Annotated[
        str | None, typer.Option(metavar="B", help="The data branch: main for production. By default Git's.")
    ] = None,
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    context.obj = Options(folder, branch)


def project_root(context: typer.Context) -> Path:
    """The folder named with -C, or else the nearest one upwards that has a forge.yaml."""
    here = Path.cwd()
    nearest = (folder for folder in (here, *here.parents) if (folder / CONFIG_FILE).is_file())
    root: Path = context.obj.folder or next(nearest, here)
    return root.resolve()


def open_project(context: typer.Context) -> "Project":
    from forge_dagster.project import Project

    return Project.open(project_root(context), branch=context.obj.branch)
