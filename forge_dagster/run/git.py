"""Which commit a run builds."""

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
