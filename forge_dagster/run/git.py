"""Which commit a run builds, and who is at work."""

import subprocess
from collections.abc import Iterable
from pathlib import Path

from forge_dagster.plan.files import LOCK


def revision(root: Path, files: Iterable[str]) -> tuple[str | None, bool]:
    """The commit, if there is one, and whether the project's code differs from it.

    Landing files are not code, and the lock file follows from it.
    """
    paths = {"transforms", "ontology", *(file for file in files if not file.startswith(("transforms/", "ontology/")))}
    command = ["--no-optional-locks", "--literal-pathspecs", "status", "--porcelain=v2", "--branch", "-unormal"]
    lines = (_git(root, *command, "--", *paths) or "").splitlines()
    commit = next((line.split()[-1] for line in lines if line.startswith("# branch.oid")), "(initial)")
    if commit == "(initial)":
        return None, False
    return commit, any(not line.startswith("#") and not line.endswith(LOCK) for line in lines)


def user(root: Path) -> str | None:
    """The address by which Git would credit a commit here."""
    return (_git(root, "config", "user.email") or "").strip() or None


def is_mainline(root: Path) -> bool:
    """Whether the project is outside Git or on `main`, or on `master` where there is no `main`."""
    if _git(root, "rev-parse", "--git-dir") is None:
        return True
    branch = (_git(root, "symbolic-ref", "--quiet", "HEAD") or "").strip()
    has_main = _git(root, "rev-parse", "--verify", "--quiet", "refs/heads/main") is not None
    return branch == "refs/heads/main" or (branch == "refs/heads/master" and not has_main)


def _git(root: Path, *arguments: str) -> str | None:
    """What it prints, or None if it fails or there is no Git."""
    try:
        done = subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True, errors="replace")
    except OSError:
        return None
    return None if done.returncode else done.stdout
