"""Which commit a run builds, and who is at work."""

import subprocess
from collections.abc import Iterable
from pathlib import Path


def revision(root: Path, files: Iterable[str]) -> tuple[str | None, bool]:
    """The commit, if there is one, and whether the project's code differs from it. Landing files are not code."""
    paths = {"transforms", "ontology", *(file for file in files if not file.startswith(("transforms/", "ontology/")))}
    command = ["git", "--no-optional-locks", "--literal-pathspecs", "status", "--porcelain=v2", "--branch", "-unormal"]
    try:
        done = subprocess.run([*command, "--", *paths], cwd=root, capture_output=True, text=True, errors="replace")
    except OSError:
        return None, False
    lines = done.stdout.splitlines()
    commit = next((line.split()[-1] for line in lines if line.startswith("# branch.oid")), "(initial)")
    if commit == "(initial)":
        return None, False
    return commit, any(not line.startswith("#") for line in lines)


def user(root: Path) -> str | None:
    """The address by which Git would credit a commit here."""
    try:
        done = subprocess.run(
            ["git", "config", "user.email"], cwd=root, capture_output=True, text=True, errors="replace"
        )
    except OSError:
        return None
    return done.stdout.strip() or None
