"""Runs `forge build` and prints its report. This does not import Typer, so that `main` can call it directly."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from forge_dagster.cli import output
from forge_dagster.core.project_files import CONFIG_FILE

if TYPE_CHECKING:
    from forge_dagster.build.reports import BuildReport
    from forge_dagster.project import Project


def nearest_project() -> Path:
    """Return the nearest folder from here upwards that has a forge.yaml, or else the current one."""
    here = Path.cwd()
    roots = (folder for folder in (here, *here.parents) if (folder / CONFIG_FILE).is_file())
    return next(roots, here).resolve()


def run_build(
    project: "Project",
    *names: str,
    exclude: Sequence[str] = (),
    full: bool = False,
    fetch: bool = False,
    unmask: bool = False,
    as_json: bool,
) -> bool:
    """Build, print the report, and return whether all went well."""
    with output.show_progress() as progress:
        report = project.build(*names, exclude=exclude, full=full, fetch=fetch, unmask=unmask, progress=progress)
    print_report(report, as_json=as_json)
    return report.ok


def print_report(report: "BuildReport", *, as_json: bool) -> None:
    output.print_warnings(report.warnings)
    if as_json:
        output.print_json(report)
    else:
        from forge_dagster.cli.printing.build import print_build

        print_build(report)
