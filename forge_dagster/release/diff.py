"""`forge diff`: builds a change on its data branch, on production's raw state, and compares the two."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from forge_dagster.build import git
from forge_dagster.build.code_version import CodeVersion, check_out, unpack_release
from forge_dagster.build.compiler import CompiledProject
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


def production_code(workspace: Workspace, stack: ExitStack) -> CodeVersion | None:
    """The released code, or before the first release the mainline's, if that has the project."""
    if release := workspace.store.ledger.current_release():
        return unpack_release(workspace.store, release)
    if commit := git.tip(workspace.root, workspace.mainline):
        try:
            return stack.enter_context(check_out(workspace.root, commit))
        except InvalidError:
            return None
    return None


def diff(workspace: Workspace, name: str | None, progress: Callable[[str], None]) -> DiffReport:
    """Of the branch or commit with this `name`, or else of the working tree."""
    root = workspace.root
    commit = commits.require_commit(root, name or git.DETACHED)
    edits = [] if name else commits.uncommitted_files(root)
    change = commits.commit_with_files(root, commit, edits) if edits else commit
    label = name or git.current_branch(root) or git.DETACHED
    label = label.removeprefix("origin/") if git.tip(root, label.removeprefix("origin/")) else label
    is_mainline = label == workspace.mainline
    has_own_data = not is_mainline and label != git.DETACHED and git.tip(root, label)
    own = data_branch_of(label, workspace.mainline) if has_own_data else git.DETACHED
    side, notes = workspace.on_branch(own), []
    with ExitStack() as stack:
        stack.enter_context(side.store.locked(lambda: progress("waiting for a build of this branch")))
        base = production_code(side, stack)
        against = base.commit if base else None
        files = []
        if against and git.commit_of(root, against):
            if not is_mainline and not git.contains(root, change, against):
                change = commits.trial_merge(root, against, change)
                notes.append("Production has commits that the branch lacks. This is the effect of merging the two.")
            files = commits.changed_files(root, against, change)
        code = replace(stack.enter_context(check_out(root, change)), commit=commit, dirty=bool(edits))
        trial = _Trial(side, progress, notes)
        base_plan, compiled = trial.compile(base, code)
        progress("testing")
        tests = run_tests(compiled, compiled.steps)
        before, after = trial.build(base, base_plan, code, compiled)
        engine = stack.enter_context(
            Engine(side.store.warehouse, compiled.engine_options, spill=side.store.scratch_folder)
        )
        engine.staging_prefix = engine.temporary_folder()
        effects = ProjectComparison(engine, side.store.ledger, before, after, progress)
        return DiffReport(
            branch=label,
            commit=commit,
            dirty=bool(edits),
            against=against,
            release=base.release if base else None,
            ok=tests.ok and all(each.known and trial.shared.states for each in effects.failures),
            files=files,
            parameters=effects.parameters,
            access=effects.access,
            tests=list(tests.tests),
            untested=effects.untested,
            failures=effects.failures,
            datasets=effects.datasets,
            expectations=list(effects.expectations()),
            unchanged=effects.unchanged,
            dependents=effects.dependents,
            queries=effects.consumers("query"),
            actions=effects.consumers("action"),
            notes=[*notes, *effects.notes],
        )


def _closed(compiled: CompiledProject, head: Head) -> dict[str, str]:
    """What a source's path names is for production to take, once that has the source."""
    return {
        node.dataset: node.landing_path
        for name, node in compiled.manifest.nodes.items()
        if node.landing_path and name in head.states
    }


@dataclass
class _Trial:
    """The builds of one diff. What the data branch holds is kept if starting anew would give the same."""

    side: Workspace
    progress: Callable[[str], None]
    notes: list[str]
    fork: DataBranch = field(init=False)
    shared: Head = field(init=False)

    def __post_init__(self) -> None:
        self._begin()
        ledger, production = self.side.store.ledger, self.side.on_branch(PRODUCTION).store.ledger
        files = len(ledger.deliveries()) - len(ledger.deliveries(until=self.fork.entry))
        if decisions := len(ledger.decisions()) - self.fork.decision:
            self.notes.append(f"The data branch began anew, without the {pluralize(decisions, 'decision')} made on it.")
        moved = (production.last_entry_id(), len(production.decisions())) != (self.fork.entry, self.fork.decision)
        if files or decisions or moved:
            self._restart()

    def _begin(self) -> None:
        ledger = self.side.store.ledger
        ledger.create_branch()
        fork = ledger.fork_point()
        assert fork is not None
        self.fork, self.shared = fork, ledger.head(fork.entry)

    def _restart(self) -> None:
        self.side.store.clear_branch()
        self._begin()

    def compile(self, base: CodeVersion | None, code: CodeVersion) -> tuple[CompiledProject | None, CompiledProject]:
        self.progress("checking the project")
        try:
            base_plan = replace(self.side, code_override=base).compile() if base else None
        except InvalidError as error:
            if base and base.release:
                raise InvalidError(f"The released code no longer compiles here. {error}") from None
            base_plan = None
        if not self.shared.states:
            self.notes.append("Production has no data in this folder, so both sides are built from the landing files.")
        if base_plan is None:
            message = f"The mainline, {self.side.mainline}, has no valid project"
            self.notes.append(f"{message}, so production's data is compared as it stands.")
        self.side = replace(self.side, ignored_paths=_closed(base_plan, self.shared) if base_plan else {})
        return base_plan, replace(self.side, code_override=code, reviewed_against=base_plan).compile()

    def build(
        self, base: CodeVersion | None, base_plan: CompiledProject | None, code: CodeVersion, compiled: CompiledProject
    ) -> tuple[BuiltProject, BuiltProject]:
        """Whatever production has yet to catch up on is built first, so that it does not pass for the change."""
        statuses = self.side.statuses(base_plan.manifest, self.shared).values() if base_plan else ()
        is_behind = any(each.status in ("stale", "unchecked") for each in statuses)
        if is_behind or self._holds_other_code(compiled):
            self._restart()
        before = self._run(base, base_plan, "catching up: ") if base_plan and is_behind else self.shared
        self.side = replace(self.side, ignored_paths=_closed(base_plan or compiled, before))
        after = self._run(code, compiled, "")
        waiting = replace(self.side, ignored_paths={}).pending_files(compiled.manifest)
        if count := sum(len(files) for name, files in waiting.items() if name in before.states):
            self.notes.append(f"Left out: {pluralize(count, 'new file')} that production has not taken.")
        return BuiltProject(base_plan or compiled, before), BuiltProject(compiled, after)

    def _holds_other_code(self, compiled: CompiledProject) -> bool:
        """Arrivals and last accepted values would carry its traces."""
        nodes = compiled.manifest.nodes
        tables = {table for node in nodes.values() for table in node.tables}
        return any(
            entry.dataset in tables
            if entry.status == "removed"
            else entry.dataset not in nodes or (entry.in_force and entry.code != nodes[entry.dataset].code)
            for _, entry in self.side.store.ledger.history(self.fork.entry)
        )

    def _run(self, code: CodeVersion | None, compiled: CompiledProject, prefix: str) -> Head:
        host = BuildHost(lambda text: self.progress(prefix + text))
        build = Build(replace(self.side, code_override=code), BuildRequest(), host, compiled)
        build.report()
        return build.head
