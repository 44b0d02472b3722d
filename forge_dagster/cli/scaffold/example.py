"""`forge init`: a copy of the example project."""

import shutil
from pathlib import Path

from forge_dagster.cli.scaffold.mainline import declare_mainline, repository_mainline
from forge_dagster.core.errors import InvalidError
from forge_dagster.core.wording import format_list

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
_IGNORED = (".forge/", ".tmp_dagster_home*/", "__pycache__/")


def _example() -> Path:
    """Inside the package once it is built, and at the repository's root in a checkout."""
    package = Path(__file__).parents[2]
    return package / "example" if (package / "example").is_dir() else package.parent


def write_example(folder: Path) -> list[str]:
    """Overwrites nothing, and returns the files that it wrote."""
    example = _example()
    found = (path for part in _PARTS for path in (example / part, *sorted((example / part).rglob("*"))))
    files = [path.relative_to(example) for path in found if path.is_file() and "__pycache__" not in path.parts]
    if folder.is_file():
        raise InvalidError(f"{folder} is a file.", hint="Name a folder.")
    if taken := [file.as_posix() for file in files if (folder / file).exists()]:
        raise InvalidError(f"{folder} already has {format_list(taken)}.", hint="Name another folder.")
    mainline = repository_mainline(folder)
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(example / file, folder / file)
    declare_mainline(folder, mainline)
    (folder / ".githooks/pre-commit").chmod(0o755)
    ignore = folder / ".gitignore"
    present = ignore.read_text(errors="replace") if ignore.exists() else ""
    with ignore.open("a") as out:
        out.write("\n" if present and not present.endswith("\n") else "")
        out.writelines(f"{line}\n" for line in _IGNORED if line not in present.splitlines())
    return [file.as_posix() for file in files]
