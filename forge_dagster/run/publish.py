"""Stage, check, publish: the way of every step's result into the store."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from forge_dagster.compiler.plan import Plan
from forge_dagster.compute.local import Local
from forge_dagster.engine import changes
from forge_dagster.engine.session import Engine
from forge_dagster.errors import ForgeError, is_systemic, listed
from forge_dagster.expectations.evaluate import evaluate
from forge_dagster.lineage.recipes import DatasetRecipe
from forge_dagster.plan import staleness
from forge_dagster.plan.arrivals import LandingFile
from forge_dagster.plan.outline import Node
from forge_dagster.run.discretion import Discretion, reported_error
from forge_dagster.run.impact import reach
from forge_dagster.run.reports import in_full
from forge_dagster.run.workspace import Workspace
from forge_dagster.steps.work import Staged, Work
from forge_dagster.store.integrity import bad_files
from forge_dagster.store.ledger import Head
from forge_dagster.store.records import CheckResult, Entry, Pin, Run, now
from forge_dagster.tables import ChangeFile, TableState


@dataclass(frozen=True)
class Publisher:
    workspace: Workspace
    plan: Plan
    engine: Engine
    run: Run
    head: Head
    progress: Callable[[str], None]
    #: Gathers the whole text of each error that was redacted, by the redacted one.
    unmasked_errors: dict[str, str]

    def build(self, node: Node, reason: str, pending: Sequence[LandingFile], full: bool) -> Entry:
        """A failure is an entry like any other, and leaves the node's tables as they were."""
        head, store, step = self.head, self.workspace.store, self.plan.steps[node.name]
        if node.kind != "raw":
            self.progress(f"{'mapping' if node.kind == 'records' else 'building'} {node.dataset}")
        inputs = {t: Pin(head.states[t].id, head.states[t].version) for t in node.inputs if t in head.states}
        entry = Entry(self.run.id, node.name, "failed", False, reason, now(), now(), code=node.code, inputs=inputs)
        published, may_pass = Staged({}, left=pending), False
        try:
            damaged = self.damaged(node) if full else {}
            staged = self._compute(node).stage(step, self._work(node, pending, full, damaged))
            lost = [f"Files of {listed(damaged)} were missing or damaged, so it is made anew."] if damaged else []
            staged = replace(staged, warnings=[*lost, *staged.warnings])
            if isinstance(recipe := step.recipe, DatasetRecipe) and (state := staged.tables.get(node.name)):
                staged = replace(staged, tables={**staged.tables, node.name: recipe.noted_in(state)})
            entry = self._judged(node, entry, staged)
            published = staged if entry.in_force else replace(staged, tables={})
        except ForgeError as error:
            may_pass = is_systemic(error)
            entry = replace(entry, error=self._reported(node, error))
        except OSError as error:
            may_pass = True
            entry = replace(entry, error=f"{error.strerror or error}: {error.filename or store.folder}")
        finally:
            kept = {path for state in published.tables.values() for path in state.paths}
            store.discard(set(self.engine.written) - kept)
            self.engine.written.clear()
        attempt = staleness.attempt(node, head, published.left)
        entry = replace(entry, finished_at=now(), attempt=staleness.PASSING * may_pass + attempt)
        return store.commit(head, entry, published.tables, published.deliveries)

    def recheck(self, node: Node, reason: str, afresh: bool = False) -> Entry:
        """Check the published rows again. They stay whatever the verdict, since dependents have read them."""
        self.progress(f"checking {node.dataset}")
        head, started = self.head, now()
        published = head.in_force[node.name]
        checks = self._verdicts(node, head.states, () if afresh else published.checks)
        broken = [check.name for check in checks if check.aborts]
        entry = replace(
            published,
            run=self.run.id,
            status="failed" if broken else "current",
            reason=f"checked again: {reason}",
            started_at=started,
            finished_at=now(),
            mode=None,
            checks=checks,
            warnings=(),
            error=f"The published data no longer meets {listed(broken)}." if broken else None,
            attempt="",
        )
        return self.workspace.store.commit(head, entry, {})

    def damaged(self, node: Node) -> dict[str, TableState]:
        """Those of its tables that have a bad file, each as if it had no rows."""
        store = self.workspace.store
        bad = self._compute(node).run(lambda _: {file.path for file in bad_files(store, node.tables)})
        return {
            table: state.emptied()
            for table in node.tables
            if (state := self.head.states.get(table)) and bad & state.paths
        }

    def _compute(self, node: Node) -> Local:
        if not self.plan.is_on_spark(node.name):
            return Local(self.engine)
        from forge_dagster.compute.spark import Spark

        return Spark(self.engine, self.workspace.store, self.plan.config.spark)

    def _work(self, node: Node, pending: Sequence[LandingFile], full: bool, damaged: Mapping[str, TableState]) -> Work:
        states, store = {**self.head.states, **damaged}, self.workspace.store
        since = None
        starts_anew = full or staleness.code_changes(node, self.head) or staleness.outdated(node, self.head)
        if not starts_anew and all(table in states for table in node.tables):
            pins = self.head.in_force[node.name].inputs
            if pins.keys() == set(node.inputs):
                since = {
                    t: states[t] if states[t].id == p.state else store.ledger.state(p.state) for t, p in pins.items()
                }
        landing, started = self.workspace.landing(), self.run.started_at
        work = Work(self.engine, store, states, since, landing, pending, self.progress, arrival=started)
        return replace(work, secrets=self.plan.secrets, reach=partial(reach, self.plan.lineage))

    def _reported(self, node: Node, error: ForgeError) -> str:
        """A raw step has redacted its errors itself, file by file."""
        if node.kind == "raw":
            return str(error)
        reported = reported_error(error, self.plan, node, f"forge build {node.dataset} --unmask")
        if reported != str(error):
            self.unmasked_errors[reported] = str(error)
        return reported

    def _judged(self, node: Node, entry: Entry, staged: Staged) -> Entry:
        entry = replace(entry, warnings=tuple(staged.warnings), error=staged.error)
        state, previous = staged.tables.get(node.name), self.head.states.get(node.name)
        if state is None:
            return entry
        checks = self._checks(node, {**self.head.states, **staged.tables}, previous)
        unchanged = staleness.UNCHANGED if previous and previous.version == state.version else ""
        records = self.head.in_force[node.helper] if node.kind == "object" and node.helper else None
        remapped = records is not None and records.run == self.run.id and records.mode == "full"
        cause = in_full(staged.cause) if staged.cause and not remapped else ""
        reason = "; ".join(filter(None, [entry.reason, cause, unchanged]))
        mode = "incremental" if staged.incremental and not remapped else "full"
        warnings = (*(records.warnings if records and records.run == self.run.id else ()), *entry.warnings)
        entry = replace(entry, reason=reason, mode=mode, checks=checks, warnings=warnings)
        if broken := [check.name for check in checks if check.aborts]:
            outcome = "The previous version stays." if previous else "Nothing is published."
            return replace(entry, error=f"Staged data rejected by {listed(broken)}. {outcome}")
        return replace(entry, status="failed" if staged.error else "built", in_force=True, rows=state.rows)

    def _checks(
        self, node: Node, states: Mapping[str, TableState], previous: TableState | None
    ) -> tuple[CheckResult, ...]:
        """Earlier verdicts help where the rows are the same, or differ by a known change."""
        state = states[node.name]
        if staleness.outdated(node, self.head):
            return self._verdicts(node, states, ())
        if previous and previous.version == state.version:
            return self._verdicts(node, states, self.head.in_force[node.name].checks)
        if previous and state.change and state.change.since == previous.version:
            return self._verdicts(node, states, self.head.in_force[node.name].checks, state.change)
        return self._verdicts(node, states, ())

    def _verdicts(
        self,
        node: Node,
        states: Mapping[str, TableState],
        earlier: Sequence[CheckResult],
        change: ChangeFile | None = None,
    ) -> tuple[CheckResult, ...]:
        secrets, step, compute = self.plan.secrets, self.plan.steps[node.name], self._compute(node)
        if not step.expectations:
            return ()
        earlier = earlier or compute.screen(step.name, step.expectations, states)

        def judge(engine: Engine) -> tuple[CheckResult, ...]:
            added = changes.added(engine.scan_change(change)) if change else None
            discretion = Discretion(secrets, step)
            checks = evaluate(engine, step.name, step.expectations, states, earlier, added, discretion.error)
            return discretion.verdicts(checks)

        return compute.run(judge)
