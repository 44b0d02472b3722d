"""Runs Git, to learn which branch and commit a run builds and who the user is."""

import getpass
import os
import subprocess
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from forge_dagster.core.errors import ErrorCode, ForgeError, InvalidError
from forge_dagster.core.project_files import LOCK_FILE

#: The name of production as a data branch, whatever the mainline is called.
MAIN = "main"
#: The data branch of a detached HEAD. Git allows no branch of that name.
DETACHED = "HEAD"


def run(
    root: Path, *arguments: str, text: str = "", env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Run Git and return its result, whether or not it succeeds.

    Bytes pass unchanged, line ends included, because signatures cover them. `git replace` is ignored, so that it
    cannot swap the content of a reviewed commit.
    """
    environment = {**os.environ, "LC_ALL": "C", "GIT_NO_REPLACE_OBJECTS": "1", **(env or {})}
    try:
        done = subprocess.run(["git", *arguments], cwd=root, input=to_bytes(text), capture_output=True, env=environment)
    except OSError:
        return subprocess.CompletedProcess(arguments, 127, "", "Git is not installed")
    out, errors = (each.decode(errors="surrogateescape") for each in (done.stdout, done.stderr))
    return subprocess.CompletedProcess(arguments, done.returncode, out, errors)


def to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def git(root: Path, *arguments: str, text: str = "", env: Mapping[str, str] | None = None) -> str:
    """Run Git and return its output without the last line end. Raise if it fails."""
    done = run(root, *arguments, text=text, env=env)
    if done.returncode:
        raise ForgeError(f"Git failed: {' '.join(done.stderr.split()).rstrip('.')}.", code=ErrorCode.GIT_FAILED)
    return done.stdout.removesuffix("\n")


def try_git(root: Path, *arguments: str) -> str | None:
    """Run Git and return its output, or None if it fails or is not installed."""
    done = run(root, *arguments)
    return None if done.returncode else done.stdout.removesuffix("\n")


def current_revision(root: Path, files: Iterable[str]) -> tuple[str | None, bool]:
    """Return the current commit, if there is one, and whether the project's code differs from it.

    Landing files are not code. Neither is the lock file, which follows from the code.
    """
    paths = {"transforms", "ontology", *(file for file in files if not file.startswith(("transforms/", "ontology/")))}
    command = ["--no-optional-locks", "--literal-pathspecs", "status", "--porcelain=v2", "--branch", "-unormal"]
    lines = (try_git(root, *command, "--", *paths) or "").splitlines()
    commit = next((line.split()[-1] for line in lines if line.startswith("# branch.oid")), "(initial)")
    if commit == "(initial)":
        return None, False
    return commit, any(not line.startswith("#") and not line.endswith(LOCK_FILE) for line in lines)


def user_email(root: Path) -> str | None:
    """Return the e-mail address with which Git would credit a commit here."""
    return try_git(root, "config", "user.email") or None


def user_name(root: Path) -> str:
    """Return Git's user or, failing that, the name of the system's."""
    if name := user_email(root):
        return name
    with suppress(OSError, KeyError):
        return getpass.getuser()
    return "unknown"


def commit_of(root: Path, name: str) -> str | None:
    """Return the commit that a name stands for. A branch, here or else at `origin`, wins over a tag of that name."""
    names = [name] if name == DETACHED else [f"refs/heads/{name}", f"refs/remotes/origin/{name}", name]
    if name.startswith("origin/"):
        names.insert(0, f"refs/remotes/{name}")
    found = (
        try_git(root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{each}^{{commit}}") for each in names
    )
    return next(filter(None, found), None)


def contains(root: Path, commit: str, ancestor: str) -> bool:
    """Return whether `ancestor` is in the history of `commit`."""
    return try_git(root, "merge-base", "--is-ancestor", ancestor, commit) is not None


def branch_tip(root: Path, branch: str) -> str | None:
    """Return the commit of a branch, here or else at `origin`. A tag of that name does not count."""
    refs = (f"refs/{home}/{branch}" for home in ("heads", "remotes/origin"))
    return next(filter(None, (try_git(root, "show-ref", "--verify", "--hash", ref) for ref in refs)), None)


def current_branch(root: Path) -> str | None:
    """Return the branch that is checked out, or None without Git.

    A repository that Git refuses to read may be on any branch, so that is an error.
    """
    done = run(root, "symbolic-ref", "--quiet", "HEAD")
    if done.returncode in (0, 1):
        return done.stdout.strip().removeprefix("refs/heads/") or DETACHED
    # Git has no exit status of its own for this case. `run` keeps its messages in English.
    if done.returncode == 127 or "not a git repository" in done.stderr:
        return None
    cause = done.stderr.partition("\n")[0].removeprefix("fatal: ")
    hint = "Mend that, or name the data branch, as with --branch main."
    raise InvalidError(f"Git cannot tell the branch: {cause}.", hint=hint, code=ErrorCode.GIT_FAILED)
