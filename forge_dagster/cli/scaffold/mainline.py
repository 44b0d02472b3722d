"""Chooses the mainline that `forge init` writes into forge.yaml and the workflows."""

import re
from pathlib import Path

from forge_dagster.build import git
from forge_dagster.build.mainline import proposed_default, remote_default_branch
from forge_dagster.config.early_settings import read_mainline
from forge_dagster.config.settings import BRANCH_NAME
from forge_dagster.core.project_files import CONFIG_FILE

#: The words that some version of YAML does not read as text.
_YAML_WORDS = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")


def nearest_folder(path: Path) -> Path:
    """Return the folder or its nearest parent that exists, since Git can only be asked in one that does."""
    return next(folder for folder in (path, *path.resolve().parents) if folder.is_dir())


def repository_mainline(folder: Path) -> str | None:
    """Return the likely mainline of the Git repository that a new project goes into, or None if there is none yet.

    It is the host's default branch, else `main` or `master`, else the branch that is checked out.
    """
    folder = nearest_folder(folder)
    checked_out = git.try_git(folder, "branch", "--show-current")
    candidates = (remote_default_branch(folder), proposed_default(folder, checked_out))
    name = next((candidate for candidate in candidates if git.branch_tip(folder, candidate)), None)
    # The `master` of a new repository is often renamed after the first commit. An undeclared mainline follows that.
    if not name and checked_out != "master":
        name = checked_out
    return name if name and re.fullmatch(BRANCH_NAME, name) else None


def project_mainline(root: Path) -> str:
    """Return an existing project's mainline, or the one that it should declare if it has no `main` or `master`."""
    if declared := read_mainline(root):
        return declared
    default = _default_mainline(root)
    if git.branch_tip(root, default):
        return default
    return repository_mainline(root) or default


def _default_mainline(root: Path) -> str:
    return proposed_default(root, git.try_git(root, "branch", "--show-current"))


def yaml_text(branch: str) -> str:
    """Return a branch's name as a YAML scalar. It is quoted where it would read as a number or a truth value."""
    return branch if branch[0].isalpha() and branch.lower() not in _YAML_WORDS else f'"{branch}"'


def declare_mainline(root: Path, branch: str | None) -> None:
    """Add the setting below the first line of the example's forge.yaml. Without a branch it is only a comment."""
    line = f"mainline: {yaml_text(branch)}" if branch else f"# mainline: {_default_mainline(root)}"
    first_line, _, rest = (root / CONFIG_FILE).read_text(encoding="utf-8").partition("\n")
    text = f"{first_line}\n\n# The Git branch that builds production, and that releases come from.\n{line}\n{rest}"
    (root / CONFIG_FILE).write_text(text, encoding="utf-8", newline="\n")
