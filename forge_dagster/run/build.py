"""The one build path: decides for each node, in order, whether to build it, check it again or leave it."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import filterfalse
from typing import TYPE_CHECKING, Any

from forge_dagster.errors import listed
from forge_dagster.plan import staleness
from forge_dagster.plan.arrivals import LandingFile
from forge_dagster.plan.files import read_cache, write_cache
from forge_dagster.plan.outline import Node, Outline
from forge_dagster.run import openlineage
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
    """What to do. `build` names datasets, None meaning all, and `check` those to check without building them."""

    build: Collection[str] | None = None
    upstream: bool = True
    full: bool = False
    check: Collection[str] | None = ()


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
        self._under_way = self.store.own_cache / "under-way.json"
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
            self.head = self.store.ledger.head()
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
                self.head, self.plan = self.store.ledger.head(), self._workspace.compile()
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
        engine = Engine(self.store.warehouse, options, spill=self.store.scratch, connection=self._host.connection)
        self._exit.enter_context(engine).staging = self.store.staging
        return Publisher(self._workspace, self.plan, engine, self.run, self.head, self._host.progress)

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

    def entries(self) -> Iterator[Entry]:
        """What became of each selected node. One whose checks refer to a later node may come a second time."""
        self._retire()
        self._update_catalog()
        nodes = [node for name, node in self.outline.nodes.items() if name in self._to_build | self._to_check]
        for node in self._survivors_first(nodes):
            entry = self._advance(node) if node.name in self._to_build else self._audit(node)
            self._update_catalog()
            if self._emitter:
                self._emitter.finish(entry, self.head)
            yield entry
        for node in nodes:
            settled = node.name in self.head.states and self.head.latest[node.name].in_force
            if settled and node.checks and (reasons := staleness.reasons_to_check(node, self.head)):
                yield self._publisher.recheck(node, "; ".join(reasons))

    def report(self) -> BuildReport:
        """Do all of it."""
        with self:
            entries = list(self.entries())
        run, datasets = self.run, dataset_reports(entries, self.head)
        branch = self.store.branch or MAIN
        removed, warnings = tuple(self.removed), tuple(self.warnings)
        return BuildReport(run.id, run.commit, run.dirty, branch, self.code.release, datasets, removed, warnings)

    @contextmanager
    def _watched(self, node: Node) -> Iterator[None]:
        """Users' Python can take the whole process down. The note that this leaves then tells the next build."""
        if node.kind == "python":
            write_cache(self._under_way, node.name)
        try:
            yield
        finally:
            if node.kind == "python":
                self._under_way.unlink(missing_ok=True)

    def _survivors_first(self, nodes: list[Node]) -> list[Node]:
        """A transform that kills every build would else keep all that comes after it from being built."""
        if (fatal := read_cache(self._under_way)) not in self._to_build:
            return nodes
        self._host.progress(f"the last build died in {fatal}, which therefore goes last")
        self._under_way.unlink(missing_ok=True)
        late = {fatal}
        for node in self.outline.nodes.values():
            late |= {node.name} if late.intersection(node.after) else set()
        return sorted(nodes, key=lambda node: node.name in late)

    def _update_catalog(self) -> None:
        """A branch's is made when it is asked for."""
        if self._workspace.is_production:
            self.store.update_catalog(self.head)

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
            with self._watched(node):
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
        self, node: Node, pending: list[LandingFile], status: Status, reason: str, error: str | None = None
    ) -> Entry:
        attempt = staleness.attempt(node, self.head, pending)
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
