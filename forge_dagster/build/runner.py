"""Runs one build: goes through the selected nodes in order, and builds each, checks it again, or leaves it alone.

The command line, Dagster, `forge diff` and `forge release` all build through `Build`. A build with nothing to do must
stay fast, so the compiler and DuckDB are imported only once there is work.

Nodes are committed in order, but the `Scheduler` may stage some ahead of their turn.
"""

import logging
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forge_dagster.build import openlineage
from forge_dagster.build.crash_log import CrashLog
from forge_dagster.build.erasures import finish_erasures
from forge_dagster.build.git import MAIN, current_revision
from forge_dagster.build.identity_tables import add_identity_tables
from forge_dagster.build.reports import BuildReport, dataset_reports
from forge_dagster.build.work import Work
from forge_dagster.build.workspace import Workspace
from forge_dagster.core.caching import cached_property
from forge_dagster.core.errors import ErrorCode, ForgeError, OutageError, Problem, SafeTextError, is_systemic
from forge_dagster.core.interrupts import is_interrupt
from forge_dagster.core.reasons import Reason, ReasonCode
from forge_dagster.core.table_names import Namespace, TableName, is_private
from forge_dagster.core.wording import format_list
from forge_dagster.pipeline import staleness
from forge_dagster.pipeline.manifest import Manifest, Node
from forge_dagster.pipeline.selection import select
from forge_dagster.store.catalog_tables import catalog_tables
from forge_dagster.store.records import Entry, EntryStatus, Run, now

if TYPE_CHECKING:
    import duckdb

    from forge_dagster.build.compiler import CompiledProject
    from forge_dagster.build.publisher import Publisher
    from forge_dagster.build.scheduler import Scheduler

logger = logging.getLogger(__name__)

_UP_TO_DATE = (Reason(ReasonCode.UP_TO_DATE),)


@dataclass(frozen=True)
class BuildRequest:
    """What a build is asked to do."""

    #: Selectors of the datasets to build. None means all.
    build: Collection[str] | None = None
    #: Whether to build what they depend on as well.
    upstream: bool = True
    #: Whether to recompute them, stale or not.
    full: bool = False
    #: The datasets to check without building them. None means all.
    check: Collection[str] | None = ()
    #: Whether the report has the whole text of errors that may quote marked values.
    unmask: bool = False
    #: Selectors of the datasets to leave alone, even if others depend on them.
    exclude: Collection[str] = ()


@dataclass(frozen=True)
class BuildHost:
    """What the command line or Dagster provides to a build."""

    progress: Callable[[str], None] = lambda _: None
    dagster_run: str | None = None
    #: A connection to build on, and the settings that it already has.
    connection: "duckdb.DuckDBPyConnection | None" = None
    settings: Mapping[str, Any] = field(default_factory=dict)


class Build:
    """One run. Entering it takes the store's lock and validates the project; iterating over `entries` does the work."""

    def __init__(
        self, workspace: Workspace, request: BuildRequest, host: BuildHost, compiled: "CompiledProject | None" = None
    ) -> None:
        """A caller that already holds the lock may pass the project that it has compiled."""
        self.store = workspace.store
        self.compiled = compiled
        #: The datasets that have left the project.
        self.removed: list[str] = []
        #: The warnings that concern no single dataset. They are complete once the `with` block has ended.
        self.warnings: list[str] = []
        self._workspace = workspace
        self._request = request
        self._host = host
        self._exit = ExitStack()
        #: The host's connection serves one engine only, since that closes it.
        self._connection = host.connection
        #: Why the Iceberg catalog is behind the ledger, by table.
        self._catalog_errors: Mapping[str, ForgeError] = {}
        #: For each redacted problem, the problems that it stands for. These are never stored.
        self._unmasked: dict[Problem, tuple[Problem, ...]] = {}
        #: The selected nodes that have not had their turn to the end, in order.
        self._unfinished: dict[str, Node] = {}
        #: It is made for the first node that has to be built.
        self._scheduler: Scheduler | None = None

    def report(self) -> BuildReport:
        """Run the whole build and return its report."""
        with self:
            entries = list(self.entries())
        if self._request.unmask:
            entries = [self._unmask(entry) for entry in entries]
        return BuildReport(
            run=self.run.id,
            commit=self.run.commit,
            dirty=self.run.dirty,
            branch=self.store.branch or MAIN,
            release=self.code.release,
            datasets=dataset_reports(entries, self.manifest, self.head),
            removed=tuple(self.removed),
            warnings=tuple(self.warnings),
        )

    def __enter__(self) -> "Build":
        self._workspace.require_branch()
        if not self.store.is_locked_here():
            finish_erasures(self._workspace, self._host.progress)
        with ExitStack() as stack:
            stack.enter_context(self.store.locked(lambda: self._host.progress("waiting for another build")))
            self.code = self._workspace.code()
            self.store.ledger.create_branch()
            self.head = self._workspace.head()
            if self.store.has_catalog():
                self.warnings += add_identity_tables(self._workspace, self.head)
            self._load_manifest()
            self.warnings += [f"{text}." for name, text in self._landing.waiting.items() if name in self._to_build]
            commit, dirty = self.code.commit, self.code.dirty
            if not commit:
                commit, dirty = current_revision(self.code.folder, self.manifest.files)
            self.run = Run.start(commit, dirty, self._host.dagster_run)
            self.store.ledger.record_run(self.run, self.head)
            logger.info("Started %s on the data branch %s", self.run.id, self.store.branch or MAIN)
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._exit:
            if self._scheduler:
                self._scheduler.close()

    def entries(self) -> Iterator[Entry]:
        """Process the selected nodes, and yield what became of each.

        A node comes a second time if its checks refer to a later node, or if its Iceberg table could not be updated.
        """
        if self._workspace.is_production:
            self.warnings += self.store.catalog_warnings()
        self._remove_undeclared_tables()
        self._update_catalog()
        selected = self._to_build | self._to_check
        nodes = [node for name, node in self.manifest.nodes.items() if name in selected]
        if crashed := [name for name in self._crashes.steps if name in self._to_build]:
            verb = "goes" if len(crashed) == 1 else "go"
            self._host.progress(f"an earlier build died in {format_list(crashed)}, which therefore {verb} last")

        results: dict[str, Entry] = {}
        self._unfinished = {node.name: node for node in self._crashes.safest_first(nodes, self.manifest)}
        for node in list(self._unfinished.values()):
            action = self._bring_up_to_date if node.name in self._to_build else self._check_published
            entry = results[node.name] = self._isolate_failure(node, partial(action, node))
            del self._unfinished[node.name]
            self._update_catalog()
            if entry.reasons == _UP_TO_DATE and node.name in map(self._dataset_of, self._catalog_errors):
                entry = replace(entry, reasons=(Reason(ReasonCode.CATALOG_BEHIND),))
            if self._emitter:
                self._emitter.finish(entry, self.head)
            yield entry

        # A check may refer to a table that was built after its own.
        for node in nodes:
            is_published = node.name in self.head.states and self.head.latest[node.name].in_force
            if is_published and node.checks and (reasons := staleness.reasons_to_check(node, self.head)):
                recheck = partial(self._publisher_alone().recheck, node, reasons)
                results[node.name] = self._isolate_failure(node, recheck)
                yield results[node.name]
        yield from self._report_catalog_errors(results)

    # Preparing

    def _load_manifest(self) -> None:
        """Use the cached manifest if it shows that there is nothing to do, and otherwise compile the project."""
        cached = None if self.compiled else self._workspace.cached_manifest()
        if cached:
            self._select(cached)
        if not cached or self._has_work():
            self._select(self._compile().manifest)

    def _select(self, manifest: Manifest) -> None:
        request, self.manifest = self._request, manifest
        allowed = set(select(manifest, None, request.exclude))
        named = select(manifest, request.build, request.exclude)
        self._to_build = allowed & (manifest.with_upstream(named) if request.upstream else manifest.with_records(named))
        with_checks = [name for name, node in manifest.nodes.items() if node.checks]
        to_check = with_checks if request.check is None else select(manifest, request.check)
        self._to_check = allowed.intersection(to_check) - self._to_build
        self._landing = self._workspace.landing()
        self._pending = self._landing.pending_by_node(manifest, self.store.ledger.deliveries)

    def _has_work(self) -> bool:
        if self._request.full or self._to_check:
            return True
        statuses = staleness.compute_statuses(self.manifest, self.head, self._pending)
        return any(statuses[name].status != "current" for name in self._to_build)

    def _compile(self) -> "CompiledProject":
        from forge_dagster.build.compiler import contradicts_published_versions

        if self.compiled is None:
            self._host.progress("checking the project")
            self.compiled = self._workspace.compile()
            # A branch may rewrite a version that only it has built. No migration leads on from the old definition.
            if not self._workspace.is_production and contradicts_published_versions(self.compiled, self.head):
                self.store.clear_branch()
                self.store.ledger.create_branch()
                self.warnings.append(
                    "A version that this branch had built has changed, so it began anew from production."
                )
                self.head = self._workspace.head()
                self.compiled = self._workspace.compile()
            self._workspace.write_lock(self.compiled, self._host.progress)
        return self.compiled

    @cached_property
    def _publisher(self) -> "Publisher":
        from forge_dagster.build.publisher import Publisher
        from forge_dagster.pipeline.slices import SliceCache
        from forge_dagster.sql.engine import Engine

        self.compiled = self.compiled or self._workspace.compile()
        always_incremental = self.compiled.config.engine.always_incremental
        options = {**self.compiled.engine_options, **self._host.settings}
        engine = Engine(self.store.warehouse, options, spill=self.store.scratch_folder, connection=self._connection)
        self._connection = None
        self._exit.enter_context(engine)
        engine.staging_prefix = self.store.branch_prefix
        return Publisher(
            self._workspace,
            self.compiled,
            engine,
            self.run,
            self.head,
            self._host.progress,
            self._unmasked,
            always_incremental,
            SliceCache(partial(_any_step_reads, self.compiled)),
        )

    def _publisher_alone(self) -> "Publisher":
        """Return the publisher for use on this thread, once no other step is running."""
        if self._scheduler and self._scheduler.pause():
            self._replace_broken_engine()
        return self._publisher

    @property
    def _has_engine(self) -> bool:
        return "_publisher" in vars(self)

    @cached_property
    def _emitter(self) -> openlineage.Emitter | None:
        root = self._workspace.root
        if self.compiled is None or not self._workspace.is_production or not openlineage.is_configured(root):
            return None
        emitter = openlineage.Emitter(root, self.compiled, self.run)
        self._exit.callback(lambda: self.warnings.extend(filter(None, [emitter.close()])))
        return emitter

    @cached_property
    def _crashes(self) -> CrashLog:
        return CrashLog(self.store.branch_cache_folder)

    def _remove_undeclared_tables(self) -> None:
        """Unpublish the tables that have left the project, or they would look current for ever. The raw zone stays."""
        declared = {table for node in self.manifest.nodes.values() for table in node.tables}
        for name in [name for name in self.head.states if name not in declared]:
            table = TableName.parse(name)
            if table.is_raw:
                continue
            self.store.commit(self.head, self._entry(name, "removed", Reason(ReasonCode.REMOVED)), {name: None})
            if not table.is_private and table.namespace is not Namespace.HISTORY and table.version is None:
                self.removed.append(name)

    # One node

    def _bring_up_to_date(self, node: Node) -> Entry:
        head = self.head
        if helper := staleness.failed_helper(node, head):
            code = ReasonCode.MAPPING_FAILED if node.private_helper else ReasonCode.FILES_REFUSED
            if helper.problems[0].code is ErrorCode.NOT_FETCHED:
                code = ReasonCode.NEVER_BUILT
            entry = self._entry(node.name, "failed", Reason(code))
            return self._record_failure(node, replace(entry, error=helper.error, problems=helper.problems))

        if work := self._work_for(node):
            if missing := self._missing_inputs(node):
                reason = Reason(ReasonCode.INPUTS_MISSING, tuple(missing))
                return self._record_failure(node, self._entry(node.name, "blocked", reason))
            return self._build(work)
        if reasons := staleness.reasons_to_check(node, head):
            return self._publisher_alone().recheck(node, reasons)
        return self._repeat(head.in_force[node.name])

    def _work_for(self, node: Node) -> Work | None:
        """Return why and how a node has to be built, if it has to. All that it depends on must have had its turn."""
        pending = self._pending.get(node.name, [])
        reasons = staleness.reasons_to_build(node, self.head, pending)
        # Reading the archived deliveries again gives nothing new, unless the raw table is damaged.
        full = self._request.full and (not node.takes_deliveries or bool(self._publisher_alone().damaged_tables(node)))
        if not reasons and not full:
            return None
        return Work(node, reasons or [Reason(ReasonCode.FULL_BUILD_REQUESTED)], pending, full)

    def _upcoming_work(self) -> Iterator[Work]:
        """Yield the work of the later nodes that could be built now, with the same result as in their turn."""
        _, *later = self._unfinished.values()
        for node in later:
            if node.name not in self._to_build or any(name in self._unfinished for name in node.after):
                continue
            # In a full build, it takes the engine to find out whether a raw table has work.
            if (self._request.full and node.takes_deliveries) or staleness.failed_helper(node, self.head):
                continue
            if (work := self._work_for(node)) and not self._missing_inputs(node):
                yield work

    def _build(self, work: Work) -> Entry:
        """Build a node, beside others if that is possible and pays, and commit the outcome."""
        from forge_dagster.build.scheduler import Scheduler

        if self._scheduler is None:
            self._scheduler = Scheduler(lambda: self._publisher, self._upcoming_work, self._announce, self._crashes)
        self._announce(work.node)
        if attempt := self._scheduler.take(work):
            return self._publisher.commit(attempt)
        publisher = self._publisher_alone()
        with self._crashes.watching(work.node.name):
            return publisher.commit(publisher.attempt(work))

    def _announce(self, node: Node) -> None:
        if self._emitter:
            self._emitter.start(node.dataset, self.head)

    def _check_published(self, node: Node) -> Entry:
        """Check the published rows. If newer rows were rejected, report that instead, or it would look resolved."""
        last = self.head.latest.get(node.name)
        if last and not last.in_force and last.checks and last.attempt == staleness.attempt_digest(node, self.head, []):
            return self._repeat(last)
        if node.name not in self.head.states:
            return self._entry(node.name, "blocked", Reason(ReasonCode.NEVER_BUILT))
        return self._publisher_alone().recheck(node, [Reason(ReasonCode.CHECK_REQUESTED)], reuse_results=False)

    def _repeat(self, entry: Entry) -> Entry:
        """Report an earlier entry as this run's outcome, without recording anything."""
        moment = now()
        entry = replace(entry, run=self.run.id, started_at=moment, finished_at=moment, mode=None, warnings=())
        if entry.status == "failed":
            return replace(entry, reasons=(Reason(ReasonCode.STILL_FAILING),))
        return replace(entry, status="current", reasons=_UP_TO_DATE)

    def _missing_inputs(self, node: Node) -> list[str]:
        """Return the datasets that have no state yet, although the node or one of its aborting checks needs them.

        A private table is never named. In its place comes whatever keeps it from being built.
        """
        before = [self.manifest.nodes[name] for name in node.after]
        earlier_tables = {table for other in before for table in other.tables}
        referenced = [c.referenced_table for c in node.checks if c.aborts and c.referenced_table in earlier_tables]
        missing = [table for table in (*node.inputs, *referenced) if table and table not in self.head.states]
        causes = [table for table in missing if not is_private(table)]
        for other in before:
            # A helper that aborted may lack its identity tables. The node is built anyway, so that its checks say why.
            is_aborted_helper = other.name == node.helper and other.name not in missing
            if other.is_private and not is_aborted_helper and not set(missing).isdisjoint(other.tables):
                causes += self._missing_inputs(other) or [other.dataset]
        return list(dict.fromkeys(causes))

    def _entry(self, name: str, status: EntryStatus, reason: Reason) -> Entry:
        """Return an entry that publishes nothing."""
        return Entry(self.run.id, name, status, False, (reason,), now(), now())

    def _record_failure(self, node: Node, entry: Entry, is_transient: bool = False) -> Entry:
        attempt = staleness.attempt_digest(node, self.head, self._pending.get(node.name, []), is_transient)
        return self.store.commit(self.head, replace(entry, attempt=attempt), {})

    # Failures

    def _isolate_failure(self, node: Node, action: Callable[[], Entry]) -> Entry:
        """Record whatever goes wrong in one step as a failure of that step, so that the build can go on."""
        try:
            entry = action()
        except BaseException as error:
            # Without an engine, the ledger or the warehouse, no other step could be published either.
            if is_interrupt(error) or isinstance(error, OutageError | OSError) or not self._has_engine:
                raise
            entry = self._entry(node.name, "failed", Reason(ReasonCode.UNEXPECTED_FAILURE))
            entry = entry.with_problems(self._describe_unexpected(node, error))
            entry = self._record_failure(node, entry, is_systemic(error))
        if entry.status == "failed" and self._has_engine:
            self._replace_broken_engine()
        return entry

    def _describe_unexpected(self, node: Node, error: BaseException) -> Sequence[Problem]:
        """Return the problems for an error that the step did not handle. Redact them if anything is marked."""
        compiled = self._publisher.compiled
        location = compiled.steps[node.name].location
        frame = traceback.extract_tb(error.__traceback__)[-1]
        origin = f"{Path(frame.filename).name}:{frame.lineno}"
        summary = f"{node.dataset} failed unexpectedly with {type(error).__name__} in {origin}"
        text = str(error).strip().partition("\n")[0].rstrip(".")
        if isinstance(error, ForgeError):
            problems = error.problems if error.problems[0].location else error.at(location).problems
        else:
            hint = "Build again. If it fails the same way, report it as a bug in FORGE."
            problems = (Problem(f"{summary}: {text}." if text else f"{summary}.", location, hint, ErrorCode.INTERNAL),)
        if isinstance(error, SafeTextError) or compiled.masked_columns.is_empty or not text:
            logger.debug("%s", summary, exc_info=error)
            return problems
        hint = f"The rest may quote marked values. To see it, run forge build {node.dataset} --unmask."
        redacted = Problem(f"{summary}.", location, hint, problems[0].code)
        self._unmasked[redacted] = problems
        return [redacted]

    def _unmask(self, entry: Entry) -> Entry:
        if not any(problem in self._unmasked for problem in entry.problems):
            return entry
        return entry.with_problems([whole for each in entry.problems for whole in self._unmasked.get(each, [each])])

    def _replace_broken_engine(self) -> None:
        """Give the next step a new engine, if a failure has left this one unusable."""
        if self._scheduler:
            self._scheduler.pause()
        if not self._publisher.engine.is_usable():
            del self._publisher

    # The Iceberg catalog

    def _update_catalog(self) -> None:
        if self.store.has_catalog():
            self._catalog_errors = self.store.update_catalog(self.head)

    def _dataset_of(self, table: str) -> str:
        if shown := catalog_tables(self.head.states).get(table):
            table = shown.owner
        return next((node.dataset for node in self.manifest.nodes.values() if table in node.tables), table)

    def _report_catalog_errors(self, results: Mapping[str, Entry]) -> Iterator[Entry]:
        """Fail each selected dataset whose Iceberg table is behind, and warn about the other such tables.

        The ledger does not record these failures: the rows are published, and need not be built again.
        """
        problems: dict[str, list[Problem]] = {}
        for table, error in self._catalog_errors.items():
            if (dataset := self._dataset_of(table)) in results:
                problems.setdefault(dataset, []).extend(error.problems)
            else:
                self.warnings.append(str(error))
        for dataset, added in problems.items():
            entry = results[dataset]
            yield replace(entry.with_problems([*entry.problems, *added]), status="failed")


def _any_step_reads(compiled: "CompiledProject", table: str, column: str) -> bool:
    return any(table in step.inputs and step.may_read(column) for step in compiled.steps.values())
