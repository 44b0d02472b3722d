"""Writes the CI workflow that reviews and releases on a Git host, for `forge init --ci`."""

import os
from pathlib import Path

from forge_dagster.build import git
from forge_dagster.cli.scaffold.mainline import nearest_folder, yaml_text
from forge_dagster.core.errors import InvalidError

_FILES = {"github": ".github/workflows/forge.yml", "gitlab": ".gitlab-ci.yml"}


def workflow_file(folder: Path, host: str) -> Path:
    """Return the workflow's path relative to the project, or raise if that file exists.

    Hosts look for it from the top of the repository, wherever the project lies in that.
    """
    folder = folder.resolve()
    top = git.try_git(nearest_folder(folder), "rev-parse", "--show-toplevel") or folder
    file = Path(os.path.relpath(top, folder), _FILES[host])
    if Path(top, _FILES[host]).exists():
        raise InvalidError(f"There is a {file} already.", hint="Move it away, and merge the two by hand.")
    return file


def write_workflow(folder: Path, host: str, file: Path, mainline: str) -> None:
    """Write the host's template, with the project's mainline in place of `main`."""
    text = (Path(__file__).with_name("workflows") / f"{host}.yml").read_text(encoding="utf-8")
    text = text.replace("origin/main", f"origin/{mainline}").replace('== "main"', f'== "{mainline}"')
    text = text.replace("branches: [main]", f"branches: [{yaml_text(mainline)}]")
    (folder / file).parent.mkdir(parents=True, exist_ok=True)
    (folder / file).write_text(text, encoding="utf-8", newline="\n")
