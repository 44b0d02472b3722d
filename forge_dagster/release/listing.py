"""`forge releases` and `forge branches`: lists releases and data branches, and deletes a data branch."""

from collections.abc import Callable

from forge_dagster.build import git
from forge_dagster.build.mainline import git_branch_of
from forge_dagster.build.workspace import Workspace
from forge_dagster.core.errors import ErrorCode, InvalidError
from forge_dagster.core.table_names import is_private
from forge_dagster.core.wording import suggest
from forge_dagster.release.results import BranchRow, ReleaseRow
from forge_dagster.store.records import PRODUCTION, DataBranch
from forge_dagster.store.store import RELEASE_CANDIDATE


def list_releases(workspace: Workspace) -> tuple[ReleaseRow, ...]:
    """Return the releases and rollbacks, newest first."""
    releases = workspace.store.ledger.releases()
    return tuple(
        ReleaseRow(
            id=release.id,
            kind="rollback" if release.restores else "release",
            commit=release.commit,
            by=release.made_by,
            at=release.made_at.isoformat(),
            reason=release.reason,
            restores=release.restores,
            run=release.run,
            in_force=release is releases[-1],
        )
        for release in reversed(releases)
    )


def list_branches(workspace: Workspace) -> tuple[BranchRow, ...]:
    """Return the data branches, by name."""
    last_production_entry = workspace.on_branch(PRODUCTION).store.ledger.last_entry_id()
    return tuple(_describe_branch(workspace, branch, last_production_entry) for branch in _user_branches(workspace))


def delete_branch(workspace: Workspace, name: str, progress: Callable[[str], None]) -> None:
    """Delete a data branch with its own tables and decisions. The Git branch of that name stays."""
    names = [branch.name for branch in _user_branches(workspace)]
    if name not in names:
        if name in (git.MAIN, workspace.mainline):
            raise InvalidError(f"{name} is production, which cannot be deleted.")
        message = f'There is no data branch "{name}".'
        raise InvalidError(message, hint=suggest(name, names), code=ErrorCode.UNKNOWN_NAME, fields={"name": name})
    store = workspace.on_branch(name).store
    with store.locked(lambda: progress("waiting for a build of this branch")):
        store.delete_fetches()
        store.clear_branch()


def _user_branches(workspace: Workspace) -> list[DataBranch]:
    return [branch for branch in workspace.store.ledger.branches() if branch.name != RELEASE_CANDIDATE]


def _describe_branch(workspace: Workspace, branch: DataBranch, last_production_entry: int) -> BranchRow:
    store = workspace.on_branch(branch.name).store
    versions_at_fork = {table: state.version for table, state in store.ledger.head(branch.entry).states.items()}
    changed = [
        table for table, state in store.ledger.head().states.items() if state.version != versions_at_fork.get(table)
    ]
    return BranchRow(
        name=branch.name,
        begun_at=branch.begun_at.isoformat(),
        datasets=sorted(table for table in changed if not is_private(table)),
        bytes=sum(size for _, size in store.warehouse.list_files(store.branch_prefix.as_posix())),
        behind=branch.entry < last_production_entry,
        in_git=git.branch_tip(workspace.root, git_branch_of(branch.name)) is not None,
    )
