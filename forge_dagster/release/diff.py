"""`forge diff`: builds a change on its data branch, and compares the result with production.

Both sides must start from the same data, so that only the code makes the difference. So the branch takes no delivery
that production has not taken, and whatever production itself has yet to build is built first, with production's code.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from forge_dagster.build import git
from forge_dagster.build.code_version import CodeVersion, check_out, unpack_release
from forge_dagster.build.compiler import CompiledProject
from forge_dagster.build.erasures import finish_erasures
from forge_dagster.build.mainline import data_branch_of
from forge_dagster.build.runner import Build, BuildHost, BuildRequest
from forge_dagster.build.workspace import Workspace
from forge_dagster.core.errors import InvalidError
from forge_dagster.core.wording import pluralize
from forge_dagster.release import commits
from forge_dagster.release.compare_projects import BuiltProject, ProjectComparison
from forge_dagster.release.report import DiffReport
from forge_dagster.sql.engine import Engine
from forge_dagster.store.ledger.ledger import Head
from forge_dagster.store.records import PRODUCTION, DataBranch
from forge_dagster.transforms.unit_tests.runner import run_tests


def diff(workspace: Workspace, name: str | None, progress: Callable[[str], None]) -> DiffReport:
    """Report what a change would do to production's data.

    Args:
        name: The branch or commit that holds the change. With None, it is the working tree.
    """
    root = workspace.root
    commit = commits.require_commit(root, name or git.DETACHED)
    edits = [] if name else commits.uncommitted_files(root)
    change = commits.commit_with_files(root, commit, edits) if edits else commit
    branch = _branch_name(workspace, name)
    on_branch = workspace.on_branch(_data_branch_for(workspace, branch))
    store = on_branch.store
    finish_erasures(workspace, progress)
    with ExitStack() as stack:
        stack.enter_context(store.locked(lambda: progress("waiting for a build of this branch")))
        old_code = production_code(on_branch, stack)
        notes, files = [], []
        # A clone may lack production's commit. The data can be compared all the same.
        if old_code and old_code.commit and git.commit_of(root, old_code.commit):
            if branch != workspace.mainline and not git.contains(root, change, old_code.commit):
                change = commits.trial_merge(root, old_code.commit, change)
                notes.append("Production has commits that the branch lacks. This is the effect of merging the two.")
            files = commits.changed_files(root, old_code.commit, change)
        new_code = replace(stack.enter_context(check_out(root, change)), commit=commit, dirty=bool(edits))

        trial = _TrialBuild(on_branch, old_code, new_code, progress)
        old, new = trial.compile()
        progress("testing")
        tests = run_tests(new, new.steps)
        before, after = trial.build(old, new)

        engine = stack.enter_context(Engine(store.warehouse, new.engine_options, spill=store.scratch_folder))
        engine.staging_prefix = engine.temporary_folder()
        comparison = ProjectComparison(engine, store.ledger, before, after, progress)
        # A failure is excused only if production has it too, in data that it has really built.
        is_excused = (failure.known and trial.production_has_data for failure in comparison.failures)
        return DiffReport(
            branch=branch,
            commit=commit,
            dirty=bool(edits),
            against=old_code.commit if old_code else None,
            release=old_code.release if old_code else None,
            ok=tests.ok and all(is_excused),
            files=files,
            parameters=comparison.parameters,
            access=comparison.access,
            tests=list(tests.tests),
            untested=comparison.untested,
            failures=comparison.failures,
            datasets=comparison.datasets,
            expectations=comparison.expectations,
            unchanged=comparison.unchanged,
            dependents=comparison.dependents,
            queries=comparison.queries,
            actions=comparison.actions,
            notes=[*notes, *trial.notes, *comparison.notes],
        )


def production_code(workspace: Workspace, stack: ExitStack) -> CodeVersion | None:
    """Return the code that production runs: the current release's, or before the first release the mainline's.

    Returns None if the mainline does not have the project. A checkout lasts until `stack` closes.
    """
    if release := workspace.store.ledger.current_release():
        return unpack_release(workspace.store, release)
    if commit := git.branch_tip(workspace.root, workspace.mainline):
        try:
            return stack.enter_context(check_out(workspace.root, commit))
        except InvalidError:
            return None
    return None


def _branch_name(workspace: Workspace, name: str | None) -> str:
    """Return what the report calls the change. `origin/feature` counts as the branch `feature`."""
    name = name or git.current_branch(workspace.root) or git.DETACHED
    local_name = name.removeprefix("origin/")
    return local_name if git.branch_tip(workspace.root, local_name) else name


def _data_branch_for(workspace: Workspace, branch: str) -> str:
    """Return the data branch to build on. The mainline and bare commits share one, so production is never touched."""
    if branch in (workspace.mainline, git.DETACHED) or not git.branch_tip(workspace.root, branch):
        return git.DETACHED
    return data_branch_of(branch, workspace.mainline)


class _TrialBuild:
    """Builds both sides of a diff on one data branch, whose lock the caller holds.

    What the branch has built earlier is reused if starting afresh would give the same result.
    """

    def __init__(
        self, workspace: Workspace, old_code: CodeVersion | None, new_code: CodeVersion, progress: Callable[[str], None]
    ) -> None:
        self._workspace = workspace
        self._old_code = old_code
        self._new_code = new_code
        self._progress = progress
        #: Sentences for the report.
        self.notes: list[str] = []
        self._fork, self._fork_head = self._create_branch()
        self._restart_if_data_differs()

    @property
    def production_has_data(self) -> bool:
        return bool(self._fork_head.states)

    def compile(self) -> tuple[CompiledProject | None, CompiledProject]:
        """Compile production's code and the changed code. The first is None if production has no valid project."""
        self._progress("checking the project")
        old = self._compile_old_code()
        if not self.production_has_data:
            self.notes.append("Production has no data in this folder, so both sides are built from the landing files.")
        if old is None:
            self.notes.append(
                f"The mainline, {self._workspace.mainline}, has no valid project, "
                "so production's data is compared as it stands."
            )
        ignored_paths = _production_paths(old, self._fork_head) if old else {}
        self._workspace = replace(self._workspace, ignored_paths=ignored_paths)
        return old, replace(self._workspace, code_override=self._new_code, reviewed_against=old).compile()

    def build(self, old: CompiledProject | None, new: CompiledProject) -> tuple[BuiltProject, BuiltProject]:
        """Build the two sides. What production has yet to build comes first, so that it is not laid to the change."""
        is_behind = old is not None and self._is_production_behind(old)
        if is_behind or self._was_built_with_other_code(new):
            self._restart()
        before = self._fork_head
        if old and is_behind:
            before = self._run_build(self._old_code, old, "catching up: ")
        self._workspace = replace(self._workspace, ignored_paths=_production_paths(old or new, before))
        after = self._run_build(self._new_code, new, "")

        pending = replace(self._workspace, ignored_paths={}).pending_files(new.manifest)
        left_out = sum(len(files) for name, files in pending.items() if name in before.states)
        if left_out:
            self.notes.append(f"Left out: {pluralize(left_out, 'new file')} that production has not taken.")
        return BuiltProject(old or new, before), BuiltProject(new, after)

    def _create_branch(self) -> tuple[DataBranch, Head]:
        """Create the data branch unless it exists. Returns its fork point, and production's data at that point."""
        ledger = self._workspace.store.ledger
        ledger.create_branch()
        fork = ledger.fork_point()
        assert fork is not None
        return fork, ledger.head(fork.entry)

    def _restart(self) -> None:
        self._workspace.store.clear_branch()
        self._fork, self._fork_head = self._create_branch()

    def _restart_if_data_differs(self) -> None:
        """Start afresh if the branch has deliveries or decisions of its own, or production has moved on."""
        ledger, fork = self._workspace.store.ledger, self._fork
        production = self._workspace.on_branch(PRODUCTION).store.ledger
        own_deliveries = len(ledger.deliveries()) - len(ledger.deliveries(until=fork.entry))
        own_decisions = len(ledger.decisions()) - fork.decision
        if own_decisions:
            lost = pluralize(own_decisions, "decision")
            self.notes.append(f"The data branch began anew, without the {lost} made on it.")
        production_has_moved = (production.last_entry_id(), len(production.decisions())) != (fork.entry, fork.decision)
        if own_deliveries or own_decisions or production_has_moved:
            self._restart()

    def _compile_old_code(self) -> CompiledProject | None:
        if self._old_code is None:
            return None
        try:
            return replace(self._workspace, code_override=self._old_code).compile()
        except InvalidError as error:
            if self._old_code.release:
                raise InvalidError(f"The released code no longer compiles here. {error}") from None
            return None

    def _is_production_behind(self, old: CompiledProject) -> bool:
        statuses = self._workspace.statuses(old.manifest, self._fork_head)
        return any(node.status in ("stale", "unchecked") for node in statuses.values())

    def _was_built_with_other_code(self, new: CompiledProject) -> bool:
        """Return whether the branch has entries from another version of the change.

        Building on top of those would leave their traces in the arrival times and last accepted values of records.
        """
        nodes = new.manifest.nodes
        tables = {table for node in nodes.values() for table in node.tables}
        for _, entry in self._workspace.store.ledger.history(self._fork.entry):
            if entry.status == "removed":
                if entry.dataset in tables:
                    return True
            elif entry.dataset not in nodes or (entry.in_force and entry.code != nodes[entry.dataset].code):
                return True
        return False

    def _run_build(self, code: CodeVersion | None, compiled: CompiledProject, progress_prefix: str) -> Head:
        host = BuildHost(lambda text: self._progress(progress_prefix + text))
        build = Build(replace(self._workspace, code_override=code), BuildRequest(), host, compiled)
        build.report()
        return build.head


def _production_paths(compiled: CompiledProject, head: Head) -> dict[str, str]:
    """Return the landing path of each source that production has. New files there are left for production to take."""
    return {
        node.dataset: node.landing_path
        for name, node in compiled.manifest.nodes.items()
        if node.landing_path and name in head.states
    }
