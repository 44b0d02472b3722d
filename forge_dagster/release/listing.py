"""The releases so far, and the data branches."""

from collections.abc import Callable

from forge_dagster.build import git
from forge_dagster.build.mainline import git_branch_of
from forge_dagster.build.workspace import Workspace
from forge_dagster.core.errors import InvalidError
from forge_dagster.core.table_names import is_private
from forge_dagster.core.wording import suggest
from forge_dagster.release.results import BranchRow, ReleaseRow
from forge_dagster.store.records import PRODUCTION
from forge_dagster.store.store import RELEASE_CANDIDATE


def list_releases(workspace: Workspace) -> tuple[ReleaseRow, ...]:
    """Newest first."""
    return tuple(
        ReleaseRow(
            each.id,
            "rollback" if each.restores else "release",
            each.commit,
            each.made_by,
            each.made_at.isoformat(),
            each.reason,
            each.restores,
            each.run,
            in_force=not place,
        )
        for place, each in enumerate(reversed(workspace.store.ledger.releases()))
    )


def list_branches(workspace: Workspace) -> tuple[BranchRow, ...]:
    last, rows = workspace.on_branch(PRODUCTION).store.ledger.last_entry_id(), []
    for each in (each for each in workspace.store.ledger.branches() if each.name != RELEASE_CANDIDATE):
        store = workspace.on_branch(each.name).store
        shared, own = store.ledger.head(each.entry).states, store.ledger.head().states
        names = [
            t
            for t, state in own.items()
            if not is_private(t) and (t not in shared or shared[t].version != state.version)
        ]
        size = sum(size for _, size in store.warehouse.list_files(store.branch_prefix.as_posix()))
        in_git = git.tip(workspace.root, git_branch_of(each.name)) is not None
        rows.append(BranchRow(each.name, each.begun_at.isoformat(), sorted(names), size, each.entry < last, in_git))
    return tuple(rows)


def delete_branch(workspace: Workspace, name: str, progress: Callable[[str], None]) -> None:
    """Git's branch of that name stays."""
    known = [each.name for each in workspace.store.ledger.branches() if each.name != RELEASE_CANDIDATE]
    if name not in known:
        if name in (git.MAIN, workspace.mainline):
            raise InvalidError(f"{name} is production, which cannot be deleted.")
        raise InvalidError(f'There is no data branch "{name}".', hint=suggest(name, known))
    store = workspace.on_branch(name).store
    with store.locked(lambda: progress("waiting for a build of this branch")):
        store.clear_branch()
