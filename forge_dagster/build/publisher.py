"""Builds one step: stages its tables, checks its expectations on them, and commits them if the checks allow it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.build.executors.local import LocalExecutor
from forge_dagster.build.redaction import Redactor, redact_step_error
from forge_dagster.build.work import Work
from forge_dagster.build.workspace import Workspace
from forge_dagster.core.errors import ErrorCode, ForgeError, Problem, is_systemic
from forge_dagster.core.reasons import Reason, ReasonCode, describe
from forge_dagster.core.tables import DOCUMENTATION_NOTE, ChangeFile, States, TableState
from forge_dagster.core.wording import format_list
from forge_dagster.expectations.evaluate import evaluate
from forge_dagster.lineage.impact import summarize_impact
from forge_dagster.pipeline import staleness
from forge_dagster.pipeline.context import BuildContext, StagedResult
from forge_dagster.pipeline.landing_file import LandingFile
from forge_dagster.pipeline.manifest import Node
from forge_dagster.pipeline.recipe import DatasetRecipe
from forge_dagster.pipeline.slices import SliceCache
from forge_dagster.sql import changes
from forge_dagster.sql.engine import Engine
from forge_dagster.store.integrity import find_bad_files
from forge_dagster.store.ledger.ledger import Head
from forge_dagster.store.records import CheckResult, Entry, PinnedInput, Run, now

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Attempt:
    """A step that has been staged and checked, or has failed to. Nothing of it is committed yet."""

    node: Node
    entry: Entry
    #: It has no tables if they may not be published.
    to_publish: StagedResult
    #: The files that were written for them.
    new_paths: set[str]
    #: Whether the machine is at fault for a failure.
    is_transient: bool

    @property
    def has_error(self) -> bool:
        """Whether anything went wrong, other than that the checks rejected the rows."""
        return any(problem.code is not ErrorCode.CHECK_FAILED for problem in self.entry.problems)


@dataclass(frozen=True)
class Publisher:
    """Builds and checks the steps of one run. Each commit moves `head` on."""

    workspace: Workspace
    compiled: CompiledProject
    engine: Engine
    run: Run
    head: Head
    progress: Callable[[str], None]
    #: Collects, for each problem that was redacted, the problems that it stands for.
    unmasked: dict[Problem, tuple[Problem, ...]]
    always_incremental: bool
    slices: SliceCache

    def attempt(self, work: Work) -> Attempt:
        """Stage and check a node. A failure is an outcome like any other, and leaves its tables alone."""
        node, reasons, pending, full = work
        head, store, step = self.head, self.workspace.store, self.compiled.steps[node.name]
        logger.info("Building %s: %s", node.name, describe(reasons))
        if step.activity:
            self.progress(f"{step.activity} {node.dataset}")
        inputs = {
            table: PinnedInput(state.id, state.version) for table in node.inputs if (state := head.states.get(table))
        }
        entry = Entry(
            self.run.id, node.name, "failed", False, tuple(reasons), now(), now(), code=node.code, inputs=inputs
        )
        to_publish, is_transient = StagedResult({}, files_left=pending), False
        try:
            staged = self._stage(node, pending, full)
            entry = self._check(node, entry, staged)
            to_publish = staged if entry.in_force else replace(staged, tables={})
        except ForgeError as error:
            is_transient = is_systemic(error)
            entry = entry.with_problems(self._redact(node, error))
        except OSError as error:
            is_transient = True
            message = f"{error.strerror or error}: {error.filename or store.folder}"
            entry = entry.with_problems([Problem(message, code=ErrorCode.UNAVAILABLE)])
        finally:
            needed = {path for state in to_publish.tables.values() for path in state.paths}
            written = set(self.engine.staged_paths)
            store.discard_files(written - needed)
            self.engine.staged_paths.clear()
        return Attempt(node, replace(entry, finished_at=now()), to_publish, written & needed, is_transient)

    def commit(self, attempt: Attempt) -> Entry:
        """Record an attempt, and publish its tables.

        Its rows are known from now on. If it has waited for its turn, it is recorded as if it had begun so much later.
        """
        entry, staged, moment = attempt.entry, attempt.to_publish, now()
        entry = replace(
            entry,
            started_at=moment - (entry.finished_at - entry.started_at),
            finished_at=moment,
            attempt=staleness.attempt_digest(attempt.node, self.head, staged.files_left, attempt.is_transient),
        )
        return self.workspace.store.commit(self.head, entry, staged.tables, staged.deliveries)

    def discard(self, attempt: Attempt) -> None:
        """Delete the files of an attempt that is not going to be committed."""
        self.workspace.store.discard_files(attempt.new_paths)

    def can_run_beside_others(self, work: Work) -> bool:
        """Return whether a node may be attempted on a worker's thread. Spark divides its work by itself."""
        step = self.compiled.steps[work.node.name]
        if self.compiled.is_on_spark(step.name) or not step.can_run_beside_others(work.pending):
            return False
        return all(expectation.is_safe_for_threads for expectation in step.expectations)

    def recheck(self, node: Node, reasons: Sequence[Reason], reuse_results: bool = True) -> Entry:
        """Check the published rows again. They stay whatever the result, since other steps have read them."""
        logger.info("Checking %s: %s", node.name, describe(reasons))
        self.progress(f"checking {node.dataset}")
        started_at, published = now(), self.head.in_force[node.name]
        checks = self._evaluate(node, self.head.states, published.checks if reuse_results else ())
        problems = []
        if broken := [check.name for check in checks if check.aborts]:
            problems.append(_check_failure(f"The published data no longer meets {format_list(broken)}.", node))
        entry = replace(
            published.with_problems(problems),
            run=self.run.id,
            status="failed" if broken else "current",
            reasons=(Reason(ReasonCode.CHECKED_AGAIN), *reasons),
            started_at=started_at,
            finished_at=now(),
            mode=None,
            checks=checks,
            warnings=(),
            attempt="",
        )
        documented = {node.name: _with_documentation(self.head.states[node.name], node)}
        return self.workspace.store.commit(self.head, entry, documented)

    def damaged_tables(self, node: Node) -> dict[str, TableState]:
        """Return an empty state for each of the node's tables that has a missing or damaged file."""
        store = self.workspace.store
        bad_paths = self._executor(node).run(lambda _: {file.path for file in find_bad_files(store, node.tables)})
        return {
            table: state.without_rows()
            for table in node.tables
            if (state := self.head.states.get(table)) and bad_paths & state.paths
        }

    def _executor(self, node: Node) -> LocalExecutor:
        if not self.compiled.is_on_spark(node.name):
            return LocalExecutor(self.engine)
        from forge_dagster.build.executors.spark import SparkExecutor

        return SparkExecutor(self.engine, self.workspace.store, self.compiled.config.spark)

    def _stage(self, node: Node, pending: Sequence[LandingFile], full: bool) -> StagedResult:
        step = self.compiled.steps[node.name]
        damaged = self.damaged_tables(node) if full else {}
        states = {**self.head.states, **damaged}
        if not step.reads_views and (views := [name for name in node.inputs if name in states and states[name].view]):
            raise ForgeError(f"{format_list(views)} has not been stored yet.", step.location, "Build that first.")
        context = BuildContext(
            engine=self.engine,
            store=self.workspace.store,
            states=states,
            previous_inputs=None if full else self._previous_inputs(node),
            pending=pending,
            progress=self.progress,
            started_at=self.run.started_at,
            masked_columns=self.compiled.masked_columns,
            column_impact=partial(summarize_impact, self.compiled.lineage),
            slices=self.slices,
            always_incremental=self.always_incremental,
        )
        staged = self._executor(node).stage(step, context if step.spec.view else context.without_view(node.name))
        if damaged:
            warning = f"Files of {format_list(damaged)} were missing or damaged, so it is made anew."
            staged = replace(staged, warnings=[warning, *staged.warnings])
        if isinstance(recipe := step.recipe, DatasetRecipe) and (state := staged.tables.get(node.name)):
            staged = replace(staged, tables={**staged.tables, node.name: recipe.attach_to(state)})
        if state := staged.tables.get(node.name):
            staged = replace(staged, tables={**staged.tables, node.name: _with_documentation(state, node)})
        return staged

    def _previous_inputs(self, node: Node) -> States | None:
        """Return the input states of the node's last build, or None if that build cannot be built upon."""
        head = self.head
        if staleness.code_changes(node, head) or staleness.pending_correction(node, head):
            return None
        pins = head.in_force[node.name].inputs
        if pins.keys() != set(node.inputs) or any(table not in head.states for table in node.tables):
            return None
        ledger = self.workspace.store.ledger
        return {
            table: head.states[table] if head.states[table].id == pin.state else ledger.state(pin.state)
            for table, pin in pins.items()
        }

    def _redact(self, node: Node, error: ForgeError) -> tuple[Problem, ...]:
        if self.compiled.steps[node.name].redacts_own_errors:
            return error.problems
        safe = redact_step_error(error, self.compiled, node, f"forge build {node.dataset} --unmask")
        if safe is not error:
            self.unmasked[safe.problems[0]] = error.problems
        return safe.problems

    def _check(self, node: Node, entry: Entry, staged: StagedResult) -> Entry:
        """Check the staged tables and complete the entry. It is `in_force` if they may be published."""
        entry = replace(entry.with_problems(staged.problems), warnings=tuple(staged.warnings))
        state, previous = staged.tables.get(node.name), self.head.states.get(node.name)
        if state is None:
            return entry
        checks = self._evaluate_staged(node, {**self.head.states, **staged.tables}, previous)

        # A private helper that ran in this build is reported through this entry.
        helper = self.head.in_force[node.private_helper] if node.private_helper else None
        if helper and helper.run != self.run.id:
            helper = None
        helper_was_full = helper is not None and helper.mode == "full"
        reasons = list(entry.reasons)
        if staged.full_build_cause and not helper_was_full:
            reasons.append(Reason(ReasonCode.BUILT_IN_FULL, detail=staged.full_build_cause))
        if previous and previous.version == state.version:
            reasons.append(Reason(ReasonCode.RESULT_UNCHANGED))
        entry = replace(
            entry,
            reasons=tuple(reasons),
            mode="incremental" if staged.incremental and not helper_was_full else "full",
            checks=checks,
            warnings=(*(helper.warnings if helper else ()), *entry.warnings),
        )

        if broken := [check.name for check in checks if check.aborts]:
            outcome = "The previous version stays." if previous else "Nothing is published."
            return entry.with_problems(
                [_check_failure(f"Staged data rejected by {format_list(broken)}. {outcome}", node)]
            )
        return replace(entry, status="failed" if staged.problems else "built", in_force=True, rows=state.known_rows)

    def _evaluate_staged(self, node: Node, states: States, previous: TableState | None) -> tuple[CheckResult, ...]:
        """Run the checks. Earlier results save work if the rows are the same, or differ by a known change."""
        state = states[node.name]
        if previous and not staleness.pending_correction(node, self.head):
            if previous.version == state.version:
                return self._evaluate(node, states, self.head.in_force[node.name].checks)
            if state.change and state.change.since == previous.version:
                return self._evaluate(node, states, self.head.in_force[node.name].checks, state.change)
        return self._evaluate(node, states, ())

    def _evaluate(
        self, node: Node, states: States, earlier: Sequence[CheckResult], change: ChangeFile | None = None
    ) -> tuple[CheckResult, ...]:
        step = self.compiled.steps[node.name]
        if not step.expectations:
            return ()
        executor, redactor = self._executor(node), Redactor(self.compiled.masked_columns, step, states)
        earlier = earlier or executor.precheck(step.name, step.expectations, states)

        # This function may be sent to another process, so it must not refer to `self`.
        def run_checks(engine: Engine) -> tuple[CheckResult, ...]:
            added = changes.added_rows_sql(engine.scan_change(change)) if change else None
            results = evaluate(engine, step.name, step.expectations, states, earlier, added, redactor.describe_error)
            return redactor.redact_results(results)

        return executor.run(run_checks)


def _with_documentation(state: TableState, node: Node) -> TableState:
    notes = {key: value for key, value in state.notes.items() if key != DOCUMENTATION_NOTE}
    return state.with_notes({**notes, DOCUMENTATION_NOTE: node.documentation} if node.documentation else notes)


def _check_failure(message: str, node: Node) -> Problem:
    return Problem(message, code=ErrorCode.CHECK_FAILED, fields={"dataset": node.name})
