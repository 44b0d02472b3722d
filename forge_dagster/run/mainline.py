"""Which Git branch is the mainline, and so which data branch a command works on.

The setting `mainline` in forge.yaml names it. Once there is a release, the setting is read from the released code, so
that a branch cannot make itself the mainline. Without the setting it is `main` or `master`. That choice is made once
for each clone and marked in Git's configuration, where no fetch or checkout changes it.
"""

import os
from contextlib import suppress
from pathlib import Path

from forge_dagster.errors import ForgeError, InvalidError
from forge_dagster.loader.site import read_mainline
from forge_dagster.run import git
from forge_dagster.run.code import released
from forge_dagster.store.records import PRODUCTION
from forge_dagster.store.store import Store

_USUAL_NAMES = (git.MAIN, "master")
#: Marks are keys under `branch.NAME`, so Git moves them when a branch is renamed, and deletes them with the branch.
_DEFAULT_MARK, _DECLARED_MARK = "forgeDefaultMainline", "forgeMainlineOf"
#: The data branch of a Git branch `main` that is not the mainline. The plain name always stands for production.
_OTHER_MAIN = f"heads/{git.MAIN}"


def choose_branches(store: Store, named: str | None) -> tuple[str, str]:
    """The mainline and the data branch. That is the one named here or in FORGE_BRANCH, or else follows Git's."""
    if named is not None and (not named.strip() or ":" in named):
        raise InvalidError(f'"{named}" is no name for a branch.', hint="Production's is main.")
    named = named or os.environ.get("FORGE_BRANCH")
    # Naming the data branch is the way out when Git cannot read the repository, so that is no error then.
    checked_out = git.ask(store.root, "branch", "--show-current") if named else git.current_branch(store.root)
    if named == git.MAIN or not (named or checked_out):
        # This is production whatever the mainline is, so a damaged setting or release must not lock anybody out.
        with suppress(ForgeError):
            return find_mainline(store, checked_out), PRODUCTION
        return git.MAIN, PRODUCTION
    mainline = find_mainline(store, checked_out)
    if named:
        return mainline, PRODUCTION if named == mainline else named
    assert checked_out is not None
    return mainline, data_branch_of(checked_out, mainline)


def find_mainline(store: Store, checked_out: str | None) -> str:
    """The name of the Git branch that builds production. `checked_out` is Git's current branch."""
    # A rollback does not change Git, so it does not change the mainline either.
    releases = [each for each in store.ledger.releases() if not each.restores]
    if releases:
        declared = read_mainline(released(store, releases[-1]).folder)
    else:
        declared = _declared_before_release(store.root, checked_out)
    return declared or default_mainline(store.root, checked_out)


def _declared_before_release(root: Path, checked_out: str | None) -> str | None:
    """The working tree's setting. An older branch, whose forge.yaml does not have it yet, goes by the marked one."""
    declared, project = read_mainline(root), str(root)
    marked = _marked(root, _DECLARED_MARK, project)
    if declared and declared == checked_out:
        _move_mark(root, _DECLARED_MARK, project, marked, declared)
    elif checked_out in marked:
        _move_mark(root, _DECLARED_MARK, project, marked, None)
    elif marked and not declared:
        return marked[0]
    return declared


def default_mainline(root: Path, checked_out: str | None) -> str:
    """`main` or `master`. The first call that finds one of them marks it, and later calls keep to that."""
    marked = _marked(root, _DEFAULT_MARK, "true")
    if kept := [name for name in _USUAL_NAMES if name in marked]:
        return kept[0]
    refs = {f"refs/{home}/{name}": name for home in ("heads", "remotes/origin") for name in _USUAL_NAMES}
    existing = (git.ask(root, "for-each-ref", "--format=%(refname)", *refs) or "").splitlines()
    names = [name for ref, name in refs.items() if ref in existing]
    chosen = checked_out if checked_out in _USUAL_NAMES else next(iter(names), git.MAIN)
    if chosen in names:
        _move_mark(root, _DEFAULT_MARK, "true", marked, chosen)
    return chosen


def _marked(root: Path, mark: str, value: str) -> list[str]:
    """The branches that have this mark with this value."""
    suffix = f".{mark.lower()}"
    found = git.ask(root, "config", "--local", "--null", "--get-regexp", rf"^branch\..*\{suffix}$") or ""
    settings = (setting.partition("\n") for setting in found.split("\0"))
    return [key.removeprefix("branch.").removesuffix(suffix) for key, _, given in settings if given == value]


def _move_mark(root: Path, mark: str, value: str, marked: list[str], branch: str | None) -> None:
    """Leave the mark on this branch alone. A repository that cannot be written stays as it is."""
    for other in set(marked) - {branch}:
        git.ask(root, "config", "--local", "--fixed-value", "--unset-all", f"branch.{other}.{mark}", value)
    if branch and branch not in marked:
        git.ask(root, "config", "--local", "--add", f"branch.{branch}.{mark}", value)


def data_branch_of(git_branch: str, mainline: str) -> str:
    """The data branch that a Git branch builds."""
    if git_branch == mainline:
        return PRODUCTION
    return _OTHER_MAIN if git_branch == git.MAIN else git_branch


def git_branch_of(data_branch: str) -> str:
    """The Git branch that a data branch other than production follows."""
    return git.MAIN if data_branch == _OTHER_MAIN else data_branch
