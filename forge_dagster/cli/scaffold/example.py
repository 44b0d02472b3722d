"""Copies the example project, for `forge init`."""

import shutil
from pathlib import Path

from forge_dagster.cli.scaffold.mainline import declare_mainline, repository_mainline
from forge_dagster.core.errors import InvalidError
from forge_dagster.core.wording import format_list

#: The files and folders that make up the example.
_PARTS = (
    "forge.yaml",
    "definitions.py",
    "workspace.yaml",
    "dagster.yaml",
    "data",
    "ontology",
    "transforms",
    ".githooks",
)
_GITIGNORE_LINES = (".forge/", ".tmp_dagster_home*/", "__pycache__/")


def write_example(folder: Path) -> list[str]:
    """Copy the example into a folder, and return the files written. Raise rather than overwrite any."""
    example = _example_folder()
    files = _example_files(example)
    if folder.is_file():
        raise InvalidError(f"{folder} is a file.", hint="Name a folder.")
    if existing := [file.as_posix() for file in files if (folder / file).exists()]:
        raise InvalidError(f"{folder} already has {format_list(existing)}.", hint="Name another folder.")

    mainline = repository_mainline(folder)
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(example / file, folder / file)
    declare_mainline(folder, mainline)
    (folder / ".githooks/pre-commit").chmod(0o755)
    _extend_gitignore(folder / ".gitignore")
    return [file.as_posix() for file in files]


def _example_folder() -> Path:
    """Return where the example is: inside the package in a wheel, and at the repository's root in a checkout."""
    package = Path(__file__).parents[2]
    return package / "example" if (package / "example").is_dir() else package.parent


def _example_files(example: Path) -> list[Path]:
    paths = []
    for part in _PARTS:
        paths += [example / part, *sorted((example / part).rglob("*"))]
    return [path.relative_to(example) for path in paths if path.is_file() and "__pycache__" not in path.parts]


def _extend_gitignore(gitignore: Path) -> None:
    text = gitignore.read_text(errors="replace") if gitignore.exists() else ""
    with gitignore.open("a") as file:
        if text and not text.endswith("\n"):
            file.write("\n")
        file.writelines(f"{line}\n" for line in _GITIGNORE_LINES if line not in text.splitlines())
