"""`forge release`: tests and builds a commit on the side, and then moves production's pointer to it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from forge_dagster.build import git, openlineage
from forge_dagster.build.code_version import archive_code, check_out
from forge_dagster.build.compiler import CompiledProject
from forge_dagster.build.mainline import choose_branches, git_branch_of
from forge_dagster.build.runner import Build, BuildHost, BuildRequest
from forge_dagster.build.workspace import Workspace
from forge_dagster.config.early_settings import read_mainline
from forge_dagster.core.errors import ForgeError
from forge_dagster.core.project_files import CONFIG_FILE, LOCK_FILE
from forge_dagster.core.wording import format_list
from forge_dagster.release import commits
from forge_dagster.release.results import ReleaseReport
from forge_dagster.release.review_policy import ReviewPolicy
from forge_dagster.release.signatures import SignedObject
from forge_dagster.store.records import PRODUCTION, Release, now
from forge_dagster.store.store import RELEASE_CANDIDATE, Store
from forge_dagster.transforms.unit_tests.runner import run_tests


def release(workspace: Workspace, name: str | None, reason: str, progress: Callable[[str], None]) -> ReleaseReport:
    """Of the commit with this `name`, or else of HEAD. Production's builds wait meanwhile."""
    root, side = workspace.root, workspace.on_branch(RELEASE_CANDIDATE)
    commit, store = _chosen(workspace, name), side.store
    edits = [] if name else commits.uncommitted_files(root)
    warnings = [f"Not committed, and so not released: {format_list(edits)}."] if edits else []
    with store.locked(lambda: progress("waiting for another build")), check_out(root, commit) as code:
        store.clear_branch()
        earlier = store.ledger.releases()
        report = ReleaseReport("refused", commit, earlier[-1].restores or earlier[-1].id if earlier else None)
        if earlier and earlier[-1].commit == commit:
            return replace(report, status="current", warnings=tuple(warnings))
        if earlier:
            _validate_history(ReviewPolicy.from_production(workspace), earlier, commit, workspace.mainline)
        side, start = replace(side, code_override=code), store.ledger.last_entry_id()
        progress("checking the project")
        compiled = side.compile()
        if compiled.config.review and compiled.config.review.protected_branch:
            # Under a setting that this very commit does not meet, no release could follow to mend it.
            _validate_protected(root, compiled.config.review.protected_branch, commit)
        if changed := compiled.lock.changed_types:
            warnings.append(f"The commit's {LOCK_FILE} lacks {format_list(changed)}. Run forge check, and commit it.")
        progress("testing")
        tests = run_tests(compiled, compiled.steps)
        report = replace(report, tests=tests.tests, warnings=tuple(warnings))
        if not tests.ok:
            return report
        try:
            built = replace(Build(side, BuildRequest(), BuildHost(progress), compiled).report(), branch=git.MAIN)
            if not built.ok:
                return replace(report, build=built)
            why = reason.strip() or SignedObject.commit(root, commit).message.partition("\n")[0]
            why, kept = git.to_bytes(why).decode(errors="replace"), archive_code(store, code)
            made = Release(commit, kept, workspace.user_name, now(), why, built.run, start, id=len(earlier) + 1)
            store.ledger.commit_release(made)
        finally:
            store.clear_branch()
        warnings += _announce(root, workspace.on_branch(PRODUCTION).store, compiled, start)
    mainline, _ = choose_branches(store, git.MAIN)
    if mainline != workspace.mainline:
        warnings.append(
            f"By this commit's {CONFIG_FILE}, the mainline is now {mainline}. "
            f"A checkout of {workspace.mainline} no longer builds production."
        )
    return replace(report, status="released", release=made.id, build=built, warnings=tuple(warnings))


def _chosen(workspace: Workspace, name: str | None) -> str:
    """Only the mainline is released. `--branch main` declares that the checkout is that."""
    root, mainline = workspace.root, workspace.mainline
    commit = commits.require_commit(root, name or git.DETACHED)
    if not name and workspace.is_production:
        return commit
    if not name and workspace.store.branch != git.DETACHED:
        message = f"This is the branch {git_branch_of(workspace.store.branch)}, and the mainline is {mainline}."
        raise ForgeError(message, hint=_way_to_release(workspace))
    if not any(git.contains(root, f"refs/{home}/{mainline}", commit) for home in ("heads", "remotes/origin")):
        raise ForgeError(f"Commit {commit[:8]} is not on {mainline}.", hint=_way_to_release(workspace))
    return commit


def _way_to_release(workspace: Workspace) -> str:
    """The hint for a commit that is not on the mainline, where the setting may be what is wrong."""
    mainline, declared = workspace.mainline, read_mainline(workspace.root)
    if declared and declared != mainline:
        return (
            f"The setting mainline: {declared} counts once it is released. Release it from {mainline}. "
            f"If {mainline} is no longer in use, check out {declared} and run forge release --branch main."
        )
    merging = f"Merge it, and release from {mainline}."
    return merging if declared else f"{merging} If another branch is the mainline, set mainline: NAME in {CONFIG_FILE}."


def _validate_history(rights: ReviewPolicy, earlier: list[Release], commit: str, mainline: str) -> None:
    """Each commit along the mainline, back to one that has been released, must have been reviewed."""
    root, in_force = rights.root, earlier[-1].commit
    if rights.review is None:
        return
    if not git.contains(root, commit, in_force):
        message = f"Commit {commit[:8]} does not follow from the released commit {in_force[:8]}."
        raise ForgeError(message, hint=f"Fetch all of {mainline}. To go back, run forge rollback.")
    if protected := rights.review.protected_branch:
        _validate_protected(root, protected, commit)
        return
    trusted, line = {each.commit for each in earlier}, [commit]
    while line[-1] not in trusted:
        if not (parents := SignedObject.commit(root, line[-1]).headers("parent")):
            raise ForgeError(f"The mainline of commit {commit[:8]} does not lead back to a release.")
        line.append(parents[0])
    for parent, each in zip(line[:0:-1], line[-2::-1], strict=True):
        try:
            if commits.changed_files(root, parent, each):
                rights.validate_merge(each)
        except ForgeError as error:
            hint = f"Move it to a branch, reset {mainline} to {parent[:8]}, and have the branch approved."
            raise ForgeError(f"Commit {each[:8]} is not reviewed. {error.problems[0].message}", hint=hint) from None


def _validate_protected(root: Path, branch: str, commit: str) -> None:
    line = git.ask(root, "rev-list", "--first-parent", f"refs/remotes/{branch}", "--")
    if line is None:
        raise ForgeError(
            f"Git does not know the protected branch {branch}.", hint="Run git fetch --prune, or mend its name."
        )
    if commit not in line.split():
        message = f"Commit {commit[:8]} is not on the protected branch {branch}."
        raise ForgeError(message, hint="Merge it on the host, and run git fetch --prune.")


def _announce(root: Path, store: Store, compiled: CompiledProject, start: int) -> list[str]:
    """Iceberg and OpenLineage learn of a release's builds only once it is in force. Returns warnings."""
    head = store.ledger.head()
    warnings = store.update_catalog_or_warn()
    built = [
        (run, entry) for run, entry in store.ledger.history(start) if entry.mode and entry.dataset in compiled.steps
    ]
    if built and openlineage.is_configured(root):
        emitter = openlineage.Emitter(root, compiled, built[0][0])
        for _, entry in built:
            emitter.start(compiled.manifest.nodes[entry.dataset].dataset, head)
            emitter.finish(entry, head)
        warnings += filter(None, [emitter.close()])
    return warnings
