"""Which Git branch is the mainline, and so which data branch a command works on.

The setting `mainline` in forge.yaml names it. Once there is a release, the setting is read from the released code, so
that a branch cannot make itself the mainline. Without the setting it is `main` or `master`. That choice is made once
for each clone, from what the ledger and Git show, and is refused if they leave it open. It is then marked in Git's
configuration, where no fetch or checkout changes it.
"""

import os
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from forge_dagster.build import git
from forge_dagster.build.code_version import unpack_release
from forge_dagster.config.early_settings import read_mainline
from forge_dagster.core.errors import ForgeError, InvalidError, Location
from forge_dagster.core.project_files import CONFIG_FILE
from forge_dagster.store.records import PRODUCTION, Release
from forge_dagster.store.store import Store

_MASTER = "master"
_USUAL_NAMES = (git.MAIN, _MASTER)
_LOCAL, _ORIGIN = "refs/heads", "refs/remotes/origin"
#: Marks are keys under `branch.NAME`, so Git moves them when a branch is renamed, and deletes them with the branch.
_DEFAULT_MARK, _DECLARED_MARK = "forgeDefaultMainline", "forgeMainlineOf"
#: The data branch of a Git branch `main` that is not the mainline. The plain name always stands for production.
_OTHER_MAIN = f"heads/{git.MAIN}"


def choose_branches(store: Store, named: str | None) -> tuple[str, str]:
    """Return the mainline and the data branch. That is the one `named` here or in FORGE_BRANCH, or follows Git's."""
    if named is not None and (not named.strip() or ":" in named):
        raise InvalidError(f'"{named}" is no name for a branch.', hint="Production's is main.")
    store = store.on_branch(PRODUCTION) if store.branch != PRODUCTION else store
    named = named or os.environ.get("FORGE_BRANCH")
    # Naming the data branch is the way out when Git cannot read the repository, so that is no error then.
    checked_out = git.try_git(store.root, "branch", "--show-current") if named else git.current_branch(store.root)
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
    """Return the name of the Git branch that builds production. `checked_out` is Git's current branch."""
    # A rollback does not change Git, so it does not change the mainline either.
    releases = [each for each in store.ledger.releases() if not each.restores]
    if releases:
        return _declared_in_release(store, releases) or _default_mainline(store, checked_out)
    return _declared_before_release(store.root, checked_out) or _default_mainline(store, checked_out)


def _declared_in_release(store: Store, releases: list[Release]) -> str | None:
    """Return the setting of the latest release whose forge.yaml can be found, in its archive or else in Git.

    A lost archive must not stop the rollback that leads away from it.
    """
    *earlier, latest = releases
    try:
        folder = unpack_release(store, latest).folder
    except ForgeError as error:
        text = git.try_git(store.root, "cat-file", "blob", f"{latest.commit}:./{CONFIG_FILE}")
        if text is not None:
            with TemporaryDirectory(prefix="forge-") as scratch:
                Path(scratch, CONFIG_FILE).write_bytes(git.to_bytes(text))
                return read_mainline(Path(scratch))
        if error.systemic or not earlier:
            raise
        return _declared_in_release(store, earlier)
    return read_mainline(folder)


def _declared_before_release(root: Path, checked_out: str | None) -> str | None:
    """Return the working tree's setting. An older branch, whose forge.yaml lacks it, goes by the marked branch."""
    declared, project = read_mainline(root), str(root)
    marked = _marked(root, _DECLARED_MARK, project)
    if declared and declared == checked_out:
        _move_mark(root, _DECLARED_MARK, project, marked, declared)
    elif checked_out in marked:
        _move_mark(root, _DECLARED_MARK, project, marked, None)
    elif marked and not declared:
        return marked[0]
    return declared


def _default_mainline(store: Store, checked_out: str | None) -> str:
    """Return `main` or `master`. The first call that can tell which marks it, and later calls keep to that."""
    root = store.root
    if kept := _marked_default(root):
        return kept
    if not _usual_branches(root, _LOCAL, _ORIGIN):
        return _MASTER if checked_out == _MASTER else git.MAIN
    candidates = _candidates(store)
    if len(candidates) == 1:
        [chosen] = candidates
    elif (declared := read_mainline(root)) in _USUAL_NAMES:
        # After a release the working tree's setting counts for nothing else, but the refusal below asks for it.
        chosen = str(declared)
    else:
        message = (
            f"FORGE cannot tell whether {git.MAIN} or {_MASTER} is the mainline, the branch that builds production."
        )
        hint = f'Add the line "mainline: {git.MAIN}" or "mainline: {_MASTER}" to {CONFIG_FILE}, and commit it.'
        raise InvalidError(message, Location(CONFIG_FILE), hint)
    _move_mark(root, _DEFAULT_MARK, "true", _marked(root, _DEFAULT_MARK, "true"), chosen)
    return chosen


def _candidates(store: Store) -> set[str]:
    """Return the names that the evidence points to. If that is none or both, the choice is open.

    Which branch is checked out is no evidence, since any branch may be.
    """
    root = store.root
    # A branch that has built a data branch is a side branch, which speaks for the other one.
    opposites = {_MASTER: git.MAIN, _OTHER_MAIN: _MASTER}
    by_data_branch = {opposites[each.name] for each in store.ledger.branches() if each.name in opposites}
    existing = _usual_branches(root, _LOCAL, _ORIGIN)
    if len(existing) == 1:
        # A shared store may know of a mainline that this clone has not fetched.
        return by_data_branch | existing if store.shared_settings else existing
    if len(by_commit := _having_productions_commit(store)) == 1:
        # This outweighs origin/HEAD, which stays as it was when the host changes its default branch.
        return by_data_branch | by_commit
    by_host, local = {remote_default_branch(root)} & existing, _usual_branches(root, _LOCAL)
    if by_data_branch:
        return by_data_branch | by_host
    if not store.ledger.last_entry_id():
        return by_host or local
    if git.MAIN in local:
        # In the first release of FORGE, a checkout of `main` always built production.
        return by_host | {git.MAIN}
    # An embedded store was built in this clone, so from a local branch. A shared one may have been built anywhere.
    return by_host if store.shared_settings else by_host | local


def _having_productions_commit(store: Store) -> set[str]:
    """Return which of `main` and `master` contain the commit that production was last built from."""
    last = store.ledger.last_entry_id()
    commits = [run.commit for run, _ in store.ledger.history(last - 1, last) if run.commit]
    refs = {f"{home}/{name}": name for home in (_LOCAL, _ORIGIN) for name in _USUAL_NAMES}
    return {name for commit in commits for ref, name in refs.items() if git.contains(store.root, ref, commit)}


def _usual_branches(root: Path, *homes: str) -> set[str]:
    """Return which of `main` and `master` exist below these prefixes of Git's refs."""
    refs = {f"{home}/{name}": name for home in homes for name in _USUAL_NAMES}
    existing = (git.try_git(root, "for-each-ref", "--format=%(refname)", *refs) or "").splitlines()
    return {name for ref, name in refs.items() if ref in existing}


def remote_default_branch(root: Path) -> str:
    """Return the branch that origin/HEAD names, or "" if there is none."""
    return (git.try_git(root, "symbolic-ref", "--quiet", f"{_ORIGIN}/HEAD") or "").removeprefix(f"{_ORIGIN}/")


def proposed_default(root: Path, checked_out: str | None) -> str:
    """Return `main` or `master`, for `forge init` to propose as the setting. This marks nothing."""
    existing = _usual_branches(root, _LOCAL, _ORIGIN)
    likeliest_first = (_marked_default(root), remote_default_branch(root), checked_out, *sorted(existing))
    return next((name for name in likeliest_first if name and name in _USUAL_NAMES), git.MAIN)


def _marked_default(root: Path) -> str | None:
    marked = _marked(root, _DEFAULT_MARK, "true")
    return next((name for name in _USUAL_NAMES if name in marked), None)


def _marked(root: Path, mark: str, value: str) -> list[str]:
    """Return the branches that have this mark with this value."""
    suffix = f".{mark.lower()}"
    found = git.try_git(root, "config", "--local", "--null", "--get-regexp", rf"^branch\..*\{suffix}$") or ""
    settings = (setting.partition("\n") for setting in found.split("\0"))
    return [key.removeprefix("branch.").removesuffix(suffix) for key, _, given in settings if given == value]


def _move_mark(root: Path, mark: str, value: str, marked: list[str], branch: str | None) -> None:
    """Leave the mark on this branch alone. A repository that cannot be written stays as it is."""
    for other in set(marked) - {branch}:
        git.try_git(root, "config", "--local", "--fixed-value", "--unset-all", f"branch.{other}.{mark}", value)
    if branch and branch not in marked:
        git.try_git(root, "config", "--local", "--add", f"branch.{branch}.{mark}", value)


def data_branch_of(git_branch: str, mainline: str) -> str:
    """Return the data branch that a Git branch builds."""
    if git_branch == mainline:
        return PRODUCTION
    return _OTHER_MAIN if git_branch == git.MAIN else git_branch


def git_branch_of(data_branch: str) -> str:
    """Return the Git branch that a data branch other than production follows."""
    return git.MAIN if data_branch == _OTHER_MAIN else data_branch
