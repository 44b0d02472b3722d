"""`forge init --ci`: the workflow that reviews and releases on a Git host."""

from pathlib import Path

from forge_dagster.errors import InvalidError
from forge_dagster.run import git

_FILES = {"github": ".github/workflows/forge.yml", "gitlab": ".gitlab-ci.yml"}


def workflow_file(folder: Path, host: str) -> Path:
    """Hosts look at the repository's top, wherever the project is in it. Refuses one that is taken."""
    up = git.ask(folder, "rev-parse", "--show-cdup") if folder.is_dir() else None
    file = Path(up or "", _FILES[host])
    if (folder / file).exists():
        raise InvalidError(f"There is a {file} already.", hint="Move it away, and merge the two by hand.")
    return file


def write_workflow(folder: Path, host: str, file: Path) -> None:
    text = (Path(__file__).with_name("workflows") / f"{host}.yml").read_text(encoding="utf-8")
    (folder / file).parent.mkdir(parents=True, exist_ok=True)
    (folder / file).write_text(text.replace(git.MAIN, git.mainline(folder)), encoding="utf-8", newline="\n")
