"""`forge release`: tests and builds a commit on the side, and then makes it production.

The build runs on a special data branch, the release candidate, under production's lock. One ledger transaction then
hands the candidate's entries to production and records the release. So readers see all of a release or none of it, and
a release that fails or is killed leaves production as it was.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

from forge_dagster.build import git, openlineage
from forge_dagster.build.code_version import archive_code, check_out
from forge_dagster.build.compiler import CompiledProject
from forge_dagster.build.erasures import finish_erasures
from forge_dagster.build.identity_tables import add_identity_tables
from forge_dagster.build.mainline import choose_branches, git_branch_of
from forge_dagster.build.runner import Build, BuildHost, BuildRequest
from forge_dagster.build.workspace import Workspace
from forge_dagster.config.early_settings import read_mainline
from forge_dagster.core.errors import ForgeError
from forge_dagster.core.project_files import CONFIG_FILE, LOCK_FILE
from forge_dagster.core.wording import format_list
from forge_dagster.release import commits
from forge_dagster.release.results import ReleaseReport
from forge_dagster.release.review_policy import ReviewPolicy, ReviewRefusedError
from forge_dagster.release.signatures import SignedObject
from forge_dagster.store.records import PRODUCTION, Release, now
from forge_dagster.store.store import RELEASE_CANDIDATE, Store
from forge_dagster.transforms.unit_tests.runner import run_tests


def release(workspace: Workspace, name: str | None, reason: str, progress: Callable[[str], None]) -> ReleaseReport:
    """Release the commit with this name, or else HEAD. Production's builds wait meanwhile."""
    root = workspace.root
    candidate = workspace.on_branch(RELEASE_CANDIDATE)
    commit = _require_mainline_commit(workspace, name)
    store = candidate.store
    warnings = []
    if not name and (edits := commits.uncommitted_files(root)):
        warnings.append(f"Not committed, and so not released: {format_list(edits)}.")

    finish_erasures(workspace, progress)
    with store.locked(lambda: progress("waiting for another build")), check_out(root, commit) as code:
        # A release that was killed may have left its candidate behind.
        store.clear_branch()
        earlier = store.ledger.releases()
        in_force = earlier[-1].effective_id if earlier else None
        if earlier:
            if earlier[-1].commit == commit:
                return ReleaseReport("current", commit, in_force, warnings=tuple(warnings))
            _require_reviewed_history(workspace, earlier, commit)

        candidate = replace(candidate, code_override=code)
        after_entry = store.ledger.last_entry_id()
        progress("checking the project")
        compiled = candidate.compile()
        warnings += _check_committed_settings(root, compiled, commit)
        progress("testing")
        tests = run_tests(compiled, compiled.steps)
        if not tests.ok:
            return ReleaseReport("refused", commit, in_force, tests.tests, warnings=tuple(warnings))

        try:
            build = replace(Build(candidate, BuildRequest(), BuildHost(progress), compiled).report(), branch=git.MAIN)
            if not build.ok:
                return ReleaseReport("refused", commit, in_force, tests.tests, build, tuple(warnings))
            record = Release(
                commit=commit,
                reason=_reason_text(root, commit, reason),
                archive=archive_code(store, code),
                made_by=workspace.user_name,
                made_at=now(),
                run=build.run,
                after_entry=after_entry,
                id=len(earlier) + 1,
            )
            store.ledger.commit_release(record)
        finally:
            store.clear_branch()
        warnings += _notify_catalog_and_lineage(workspace.on_branch(PRODUCTION), compiled, after_entry)

    warnings += _mainline_warnings(workspace, store)
    return ReleaseReport("released", commit, record.id, tests.tests, build, tuple(warnings))


def _require_mainline_commit(workspace: Workspace, name: str | None) -> str:
    """Return the commit to release, which must be on the mainline. `--branch main` declares that the checkout is."""
    root, mainline = workspace.root, workspace.mainline
    commit = commits.require_commit(root, name or git.DETACHED)
    if not name and workspace.is_production:
        return commit
    if not name and workspace.store.branch != git.DETACHED:
        message = f"This is the branch {git_branch_of(workspace.store.branch)}, and the mainline is {mainline}."
        raise ReviewRefusedError(message, hint=_not_on_mainline_hint(workspace))
    if not any(
        git.contains(root, ref, commit) for ref in (f"refs/heads/{mainline}", f"refs/remotes/origin/{mainline}")
    ):
        raise ReviewRefusedError(f"Commit {commit[:8]} is not on {mainline}.", hint=_not_on_mainline_hint(workspace))
    return commit


def _not_on_mainline_hint(workspace: Workspace) -> str:
    """Return what to do about a commit that is not on the mainline. The setting `mainline` may be what is wrong."""
    mainline, declared = workspace.mainline, read_mainline(workspace.root)
    if declared and declared != mainline:
        return (
            f"The setting mainline: {declared} counts once it is released. Release it from {mainline}. "
            f"If {mainline} is no longer in use, check out {declared} and run forge release --branch main."
        )
    hint = f"Merge it, and release from {mainline}."
    if not declared:
        hint += f" If another branch is the mainline, set mainline: NAME in {CONFIG_FILE}."
    return hint


def _require_reviewed_history(workspace: Workspace, earlier: list[Release], commit: str) -> None:
    """Raise unless every change on the mainline since a released commit was reviewed as production's policy demands."""
    root, mainline, released = workspace.root, workspace.mainline, earlier[-1].commit
    policy = ReviewPolicy.from_production(workspace)
    if policy.review is None:
        return
    if not git.contains(root, commit, released):
        message = f"Commit {commit[:8]} does not follow from the released commit {released[:8]}."
        raise ReviewRefusedError(message, hint=f"Fetch all of {mainline}. To go back, run forge rollback.")
    if policy.review.protected_branch:
        _require_on_protected_branch(root, policy.review.protected_branch, commit)
        return
    for parent, child in pairwise(_first_parent_history(root, commit, {release.commit for release in earlier})):
        try:
            # Commits that leave the project alone need no review, since the repository may hold other things.
            if commits.changed_files(root, parent, child):
                policy.validate_merge(child)
        except ForgeError as error:
            raise ReviewRefusedError(
                f"Commit {child[:8]} is not reviewed. {error.problems[0].message}",
                hint=f"Move it to a branch, reset {mainline} to {parent[:8]}, and have the branch approved.",
                fields={"commit": child},
            ) from None


def _first_parent_history(root: Path, commit: str, released: set[str]) -> list[str]:
    """Return the commits along first parents from the nearest released one up to `commit`, oldest first."""
    history = [commit]
    while history[-1] not in released:
        parents = SignedObject.commit(root, history[-1]).headers("parent")
        if not parents:
            raise ReviewRefusedError(f"The mainline of commit {commit[:8]} does not lead back to a release.")
        history.append(parents[0])
    return history[::-1]


def _require_on_protected_branch(root: Path, branch: str, commit: str) -> None:
    history = git.try_git(root, "rev-list", "--first-parent", f"refs/remotes/{branch}", "--")
    if history is None:
        hint = "Run git fetch --prune, or correct its name."
        raise ReviewRefusedError(f"Git does not know the protected branch {branch}.", hint=hint)
    if commit not in history.split():
        hint = "Merge it on the host, and run git fetch --prune."
        raise ReviewRefusedError(f"Commit {commit[:8]} is not on the protected branch {branch}.", hint=hint)


def _check_committed_settings(root: Path, compiled: CompiledProject, commit: str) -> list[str]:
    """Raise if the commit breaks its own `protected_branch`, and return a warning if its lock file is outdated."""
    review = compiled.config.review
    if review and review.protected_branch:
        # Under a setting that this very commit does not meet, no later release could correct it.
        _require_on_protected_branch(root, review.protected_branch, commit)
    if changed := compiled.lock.changed_types:
        return [f"The commit's {LOCK_FILE} lacks {format_list(changed)}. Run forge check, and commit it."]
    return []


def _reason_text(root: Path, commit: str, reason: str) -> str:
    """Return the given reason, or else the commit's subject, with bytes that are not UTF-8 replaced."""
    text = reason.strip() or SignedObject.commit(root, commit).message.partition("\n")[0]
    return git.to_bytes(text).decode(errors="replace")


def _notify_catalog_and_lineage(production: Workspace, compiled: CompiledProject, after_entry: int) -> list[str]:
    """Tell Iceberg and OpenLineage about a release's builds, now that it is in force. Returns warnings."""
    root, store = production.root, production.store
    head = store.ledger.head()
    warnings = store.update_catalog_or_warn(partial(add_identity_tables, production))
    history = store.ledger.history(after_entry)
    builds = [(run, entry) for run, entry in history if entry.mode and entry.dataset in compiled.steps]
    if builds and openlineage.is_configured(root):
        run, _ = builds[0]
        emitter = openlineage.Emitter(root, compiled, run)
        for _, entry in builds:
            emitter.start(compiled.manifest.nodes[entry.dataset].dataset, head)
            emitter.finish(entry, head)
        if warning := emitter.close():
            warnings.append(warning)
    return warnings


def _mainline_warnings(workspace: Workspace, store: Store) -> list[str]:
    """Return a warning if the release has made another branch the mainline."""
    mainline, _ = choose_branches(store, git.MAIN)
    if mainline == workspace.mainline:
        return []
    return [
        f"By this commit's {CONFIG_FILE}, the mainline is now {mainline}. "
        f"A checkout of {workspace.mainline} no longer builds production."
    ]
