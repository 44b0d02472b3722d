"""The one build path: decides for each node, in order, whether to build it, check it again or leave it."""

import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import filterfalse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forge_dagster.errors import DiscreetError, ForgeError, OutageError, Problem, is_systemic, listed
from forge_dagster.loader.interrupts import is_interrupt
from forge_dagster.plan import staleness
from forge_dagster.plan.arrivals import LandingFile
from forge_dagster.plan.outline import Node, Outline
from forge_dagster.run import openlineage
from forge_dagster.run.crashes import Crashes
from forge_dagster.run.git import MAIN, revision
from forge_dagster.run.reports import BuildReport, dataset_reports
from forge_dagster.run.workspace import Workspace
from forge_dagster.store.records import Entry, Run, Status, now
from forge_dagster.tables import is_private, unversioned

if TYPE_CHECKING:
    import duckdb

    from forge_dagster.compiler.plan import Plan
    from forge_dagster.run.publish import Publisher


@dataclass(frozen=True)
class Request:
    """What to do. `build` names datasets, None meaning all, and `check` those to check without building them.

    With `unmask`, the report has the whole text of errors that may quote marked values.
    """

    build: Collection[str] | None = None
    upstream: bool = True
    full: bool = False
    check: Collection[str] | None = ()
    unmask: bool = False


@dataclass(frozen=True)
class Host:
    """What the command line or Dagster brings to a build. `settings` are the ones its connection already has."""

    progress: Callable[[str], None] = lambda _: None
    dagster_run: str | None = None
    connection: "duckdb.DuckDBPyConnection | None" = None
    settings: Mapping[str, Any] = field(default_factory=dict)


class Build:
    """Enter it to wait for the store's lock and to validate the project, then iterate over `entries`."""

    def __init__(self, workspace: Workspace, request: Request, host: Host, plan: "Plan | None" = None) -> None:
        """A caller that holds the lock may bring the `plan`."""
        self._workspace = workspace
        self.store = workspace.store
        self._request = request
        self._host = host
        self._exit = ExitStack()
        #: The host's connection serves one engine, which closes it.
        self._connection = host.connection
        #: Why the Iceberg catalog is behind the ledger, by table.
        self._catalog_errors: Mapping[str, ForgeError] = {}
        #: The whole text of each error that was redacted, by the redacted one. It is never stored.
        self._unmasked: dict[str, str] = {}
        self.plan = plan
        self.removed: list[str] = []
        #: Those that concern no one dataset. They are complete once the build is left.
        self.warnings: list[str] = []

    def __enter__(self) -> "Build":
        self._workspace.require_branch()
        with ExitStack() as stack:
            stack.enter_context(self.store.locked(lambda: self._host.progress("waiting for another build")))
            self.code = self._workspace.code()
            self.store.ledger.begin()
            self.head = self._workspace.head()
            outline = None if self.plan else self._workspace.cached_outline()
            if outline is None or self._has_work(outline):
                outline = self._compiled().outline
                self._select(outline)
            self.outline = outline
            self.warnings += [f"{text}." for name, text in self._landing.waiting.items() if name in self._to_build]
            code = self.code
            commit, dirty = (code.commit, code.dirty) if code.commit else revision(code.folder, outline.files)
            self.run = Run.start(commit, dirty, self._host.dagster_run)
            self.store.ledger.start(self.run, self.head)
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def _compiled(self) -> "Plan":
        if self.plan is None:
            self._host.progress("checking the project")
            self.plan = self._workspace.compile()
            if self._has_outdated_version(self.plan):
                self.store.clear()
                self.store.ledger.begin()
                self.warnings.append(
                    "A version that this branch had built has changed, so it began anew from production."
                )
                self.head, self.plan = self._workspace.head(), self._workspace.compile()
            self._workspace.write_lock(self.plan, self._host.progress)
        return self.plan

    def _has_outdated_version(self, plan: "Plan") -> bool:
        """No migration leads from a form that has been rewritten since. Production's never are."""
        from forge_dagster.compiler.plan import departs_from

        return not self._workspace.is_production and departs_from(plan, self.head)

    def _select(self, outline: Outline) -> None:
        request = self._request
        named = outline.nodes if request.build is None else outline.named(request.build)
        self._to_build = outline.with_upstream(named) if request.upstream else outline.with_records(named)
        checked = [name for name, node in outline.nodes.items() if node.checks]
        self._to_check = set(checked if request.check is None else outline.named(request.check)) - self._to_build
        self._landing = self._workspace.landing()
        self._pending = self._landing.pending_for(outline, self.store.ledger.deliveries)

    def _has_work(self, outline: Outline) -> bool:
        self._select(outline)
        standings = staleness.survey(outline, self.head, self._pending)
        stale = any(standings[name].status != "current" for name in self._to_build)
        return stale or self._request.full or bool(self._to_check)

    @cached_property
    def _publisher(self) -> "Publisher":
        from forge_dagster.engine.session import Engine
        from forge_dagster.run.publish import Publisher

        self.plan = self.plan or self._workspace.compile()
        options = {**self.plan.engine_options, **self._host.settings}
        engine = Engine(self.store.warehouse, options, spill=self.store.scratch, connection=self._connection)
        self._connection = None
        self._exit.enter_context(engine).staging = self.store.staging
        return Publisher(self._workspace, self.plan, engine, self.run, self.head, self._host.progress, self._unmasked)

    @cached_property
    def _emitter(self) -> openlineage.Emitter | None:
        if (
            self.plan is None
            or not self._workspace.is_production
            or not openlineage.is_configured(self._workspace.root)
        ):
            return None
        emitter = openlineage.Emitter(self._workspace.root, self.plan, self.run)
        self._exit.callback(lambda: self.warnings.extend(filter(None, [emitter.close()])))
        return emitter

    @cached_property
    def _crashes(self) -> Crashes:
        return Crashes(self.store.own_cache)

    def entries(self) -> Iterator[Entry]:
        """What became of each selected node.

        A node comes a second time if its checks refer to a later node, or if its Iceberg table could not be updated.
        """
        if self._workspace.is_production:
            self.warnings += self.store.catalog_warnings()
        self._retire()
        self._update_catalog()
        nodes = [node for name, node in self.outline.nodes.items() if name in self._to_build | self._to_check]
        if crashed := [name for name in self._crashes.steps if name in self._to_build]:
            self._host.progress(f"an earlier build died in {listed(crashed)}, which therefore goes last")
        results: dict[str, Entry] = {}
        for node in self._crashes.safest_first(nodes, self.outline):
            action = self._advance if node.name in self._to_build else self._audit
            entry = results[node.name] = self._isolated(node, partial(action, node))
            self._update_catalog()
            if entry.reason == "up to date" and node.name in map(self._dataset_of, self._catalog_errors):
                entry = replace(entry, reason="its Iceberg table is behind")
            if self._emitter:
                self._emitter.finish(entry, self.head)
            yield entry
        for node in nodes:
            settled = node.name in self.head.states and self.head.latest[node.name].in_force
            if settled and node.checks and (reasons := staleness.reasons_to_check(node, self.head)):
                results[node.name] = self._isolated(node, partial(self._publisher.recheck, node, "; ".join(reasons)))
                yield results[node.name]
        yield from self._report_catalog_errors(results)

    def report(self) -> BuildReport:
        """Do all of it."""
        with self:
            entries = list(self.entries())
        if self._request.unmask:
            entries = [replace(each, error=self._unmasked.get(each.error or "", each.error)) for each in entries]
        run, datasets = self.run, dataset_reports(entries, self.head)
        branch = self.store.branch or MAIN
        removed, warnings = tuple(self.removed), tuple(self.warnings)
        return BuildReport(run.id, run.commit, run.dirty, branch, self.code.release, datasets, removed, warnings)

    def _isolated(self, node: Node, action: Callable[[], Entry]) -> Entry:
        """Record whatever goes wrong in one step as a failure of that step, so that the build can go on."""
        try:
            entry = action()
        except BaseException as error:
            # Without an engine, the ledger or the warehouse, no other step could be published either.
            if is_interrupt(error) or isinstance(error, OutageError | OSError) or not self._has_engine:
                raise
            pending, message = self._pending.get(node.name, []), self._describe(node, error)
            entry = self._stop(node, pending, "failed", "it could not be built", message, is_systemic(error))
        if entry.status == "failed" and self._has_engine:
            self._replace_broken_engine()
        return entry

    @property
    def _has_engine(self) -> bool:
        return "_publisher" in vars(self)

    def _describe(self, node: Node, error: BaseException) -> str:
        """The message for an error that the step itself did not handle."""
        plan = self._publisher.plan
        place = plan.steps[node.name].place
        frame = traceback.extract_tb(error.__traceback__)[-1]
        origin = f"{Path(frame.filename).name}:{frame.lineno}"
        what = f"{node.dataset} failed unexpectedly with {type(error).__name__} in {origin}"
        hint = "Build again. If it fails the same way, report it as a bug in FORGE."
        text = str(error).strip().partition("\n")[0].rstrip(".")
        if isinstance(error, ForgeError):
            whole = str(error if error.problems[0].place else error.at(place))
        else:
            whole = str(Problem(f"{what}: {text}." if text else f"{what}.", place, hint))
        # In a project with markings, the error's own text may quote a marked value.
        if isinstance(error, DiscreetError) or not plan.secrets.by_column or not text:
            return whole
        hint = f"The rest may quote marked values. To see it, run forge build {node.dataset} --unmask."
        redacted = str(Problem(f"{what}.", place, hint))
        self._unmasked[redacted] = whole
        return redacted

    def _replace_broken_engine(self) -> None:
        """After a fatal error DuckDB refuses every statement. The next step then gets a new engine."""
        try:
            self._publisher.engine.execute("SELECT 1")
        except ForgeError:
            del self._publisher

    def _update_catalog(self) -> None:
        """A branch's is made when it is asked for."""
        if self._workspace.is_production:
            self._catalog_errors = self.store.update_catalog(self.head)

    def _dataset_of(self, table: str) -> str:
        return next((node.dataset for node in self.outline.nodes.values() if table in node.tables), table)

    def _report_catalog_errors(self, results: Mapping[str, Entry]) -> Iterator[Entry]:
        """Fail each selected dataset whose Iceberg table is behind, and warn of the other such tables.

        The ledger does not record these failures: the rows are published, and need not be built again.
        """
        messages: dict[str, list[str]] = {}
        for table, error in self._catalog_errors.items():
            if (dataset := self._dataset_of(table)) in results:
                messages.setdefault(dataset, []).append(str(error))
            else:
                self.warnings.append(str(error))
        for dataset, texts in messages.items():
            entry = results[dataset]
            yield replace(entry, status="failed", error="\n".join(filter(None, [entry.error, *texts])))

    def _advance(self, node: Node) -> Entry:
        head, pending = self.head, self._pending.get(node.name, [])
        if refusal := staleness.refusal(node, head):
            reason = "its files could not be taken in" if node.kind == "source" else "its rows could not be mapped"
            return self._stop(node, pending, "failed", reason, refusal)
        reasons = staleness.reasons_to_build(node, head, pending)
        # Reading the kept bytes again gives nothing new, unless their table is lost.
        full = self._request.full and (node.kind != "raw" or bool(self._publisher.damaged(node)))
        if reasons or full:
            if missing := self._missing(node):
                return self._stop(node, pending, "blocked", f"{listed(missing)} has no valid state yet")
            if self._emitter:
                self._emitter.start(node.dataset, head)
            with self._crashes.watching(node.name):
                return self._publisher.build(node, "; ".join(reasons) or "a full build was asked for", pending, full)
        if reasons := staleness.reasons_to_check(node, head):
            return self._publisher.recheck(node, "; ".join(reasons))
        return self._as_before(head.in_force[node.name])

    def _audit(self, node: Node) -> Entry:
        """Check the published rows. A rejection that still stands stays the verdict, or it would look resolved."""
        last = self.head.latest.get(node.name)
        if last and not last.in_force and last.checks and last.attempt == staleness.attempt(node, self.head, []):
            return self._as_before(last)
        if node.name not in self.head.states:
            return Entry(self.run.id, node.name, "blocked", False, "never built", now(), now())
        return self._publisher.recheck(node, "a check was asked for", afresh=True)

    def _as_before(self, entry: Entry) -> Entry:
        failed, moment = entry.status == "failed", now()
        reason = "nothing changed" if failed else "up to date"
        again = replace(entry, run=self.run.id, reason=reason, started_at=moment, finished_at=moment)
        return replace(again, status="failed" if failed else "current", mode=None, warnings=())

    def _missing(self, node: Node) -> list[str]:
        """Inputs without a state, and such tables as an aborting expectation would have to refer to."""
        earlier = {table for name in node.after for table in self.outline.nodes[name].tables}
        referred = [check.refers for check in node.checks if check.aborts and check.refers in earlier]
        missing = [table for table in (*node.inputs, *referred) if table and table not in self.head.states]
        helpers = (self.outline.nodes[name] for name in node.after if self.outline.nodes[name].kind == "records")
        # Its own records may lack the tables of identity after an abort, which its checks are to tell.
        lacking = (each for each in helpers if each.name in missing or each.name != node.helper)
        records = [each for each in lacking if not set(missing).isdisjoint(each.tables)]
        causes = (table for each in records for table in self._missing(each) or [each.dataset])
        return list(dict.fromkeys([*filterfalse(is_private, missing), *causes]))

    def _stop(
        self,
        node: Node,
        pending: list[LandingFile],
        status: Status,
        reason: str,
        error: str | None = None,
        may_pass: bool = False,
    ) -> Entry:
        """Record that a node was not built. With `may_pass`, the sensor tries it again after a while."""
        attempt = staleness.PASSING * may_pass + staleness.attempt(node, self.head, pending)
        entry = Entry(self.run.id, node.name, status, False, reason, now(), now(), error=error, attempt=attempt)
        return self.store.commit(self.head, entry, {})

    def _retire(self) -> None:
        """A table that left the project would otherwise look current for ever. The raw zone stays."""
        declared = {table for node in self.outline.nodes.values() for table in node.tables}
        for table in [name for name in self.head.states if name not in declared and not name.startswith("raw.")]:
            entry = Entry(self.run.id, table, "removed", False, "no longer in the project", now(), now())
            self.store.commit(self.head, entry, {table: None})
            if not table.startswith("history.") and not is_private(table) and unversioned(table) == table:
                self.removed.append(table)
