"""`Project`, the one way into FORGE. The command line, the console, Dagster and users' programs all come through here.

A build with nothing to do must start fast. So this module imports only what such a build needs, and every other method
imports its own code when it is called.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import date, datetime
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from forge_dagster.build.erasures import finish_erasures
from forge_dagster.build.reports import BuildReport, DatasetStatus, FetchReport, dataset_statuses
from forge_dagster.build.runner import Build, BuildHost, BuildRequest
from forge_dagster.build.workspace import Workspace
from forge_dagster.config.early_settings import read_storage_settings
from forge_dagster.core.errors import ErrorCode, InvalidError, Location, Problem
from forge_dagster.core.project_files import CONFIG_FILE, LOCK_FILE
from forge_dagster.core.wording import format_list
from forge_dagster.pipeline.selection import select
from forge_dagster.pipeline.staleness import compute_statuses
from forge_dagster.store.records import PRODUCTION
from forge_dagster.store.store import Store


class _LazyModule:
    """Stands in for a module that only annotations use, and imports it when `typing.get_type_hints` looks into it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(import_module(self._name), attribute)


if TYPE_CHECKING:
    import pyarrow as pa
    from pyiceberg import catalog as iceberg

    from forge_dagster import results
    from forge_dagster.sql import engine
else:
    pa = _LazyModule("pyarrow")
    iceberg = _LazyModule("pyiceberg.catalog")
    results = _LazyModule("forge_dagster.results")
    engine = _LazyModule("forge_dagster.sql.engine")

#: Is called with a few words whenever a long task turns to something else.
Progress = Callable[[str], None]
#: One dataset or selector, or several.
Names = str | Sequence[str]


class Project:
    """A FORGE project. Every method reads the project's files as they are when it is called.

    A method raises `ForgeError` if the project or the call is invalid. A dataset or test that fails is no
    exception, but part of the result.

    Every method that reads rows or records a decision takes a `role`, and then shows and allows only what that role
    may. Without one, nothing is restricted. The methods that build, release and maintain are for those who run the
    project, and take none.
    """

    def __init__(self, root: Path, branch: str | None = None, user: str | None = None) -> None:
        self.root = root
        self._branch = branch
        self._user = user
        self._request_workspace: Workspace | None = None

    @classmethod
    def open(cls, root: str | PathLike[str] = ".", *, branch: str | None = None, user: str | None = None) -> Self:
        """Open the project whose forge.yaml is in this folder.

        Args:
            branch: The data branch to build and read. `main` is production. By default it follows Git's branch.
            user: Who is on record for decisions and releases. By default Git's user, or else the system's.
        """
        folder = Path(root).resolve()
        if not (folder / CONFIG_FILE).is_file() and not Store(folder).ledger.current_release():
            raise InvalidError(f"There is no {CONFIG_FILE} in {folder}.", hint="Start a project with forge init DIR.")
        return cls(folder, branch, user)

    @property
    def _workspace(self) -> Workspace:
        return replace(self._request_workspace or Workspace.open(self.root, self._branch), user=self._user)

    def _for_request(self, workspace: Workspace, user: str | None) -> "Project":
        """Return this project for one request to a server, which has given it a workspace."""
        project = Project(self.root, self._branch, user)
        project._request_workspace = workspace
        return project

    # Checking and building

    def check(self, *, locked: bool = False, progress: Progress | None = None) -> tuple[Problem, ...]:
        """Compile everything without building, bring ontology/versions.lock up to date, and return the warnings.

        Args:
            locked: Raise instead of writing that file.
        """
        workspace = self._workspace.with_working_tree
        compiled = workspace.compile(thorough=True)
        if locked and (changed := compiled.lock.changed_types):
            message = f"The file is out of date for {format_list(changed, 9)}."
            raise InvalidError(
                message, Location(LOCK_FILE), "Run forge check, and commit it.", code=ErrorCode.LOCK_OUTDATED
            )
        workspace.write_lock(compiled, progress or _silent)
        return compiled.warnings

    def test(self, *names: str, exclude: Names = ()) -> "results.TestReport":
        """Run the unit tests of the named transforms, or of all."""
        from forge_dagster.transforms.unit_tests.runner import run_tests

        compiled = self._workspace.with_working_tree.compile()
        return run_tests(compiled, select(compiled.manifest, names or None, _as_tuple(exclude)))

    def status(self, *names: str, exclude: Names = ()) -> tuple[DatasetStatus, ...]:
        """Return for the named datasets, or for each, whether it is stale, and why."""
        workspace = self._workspace
        workspace.require_branch()
        head = workspace.head()
        manifest = workspace.manifest()
        landing = workspace.landing()
        pending_files = landing.pending_by_node(manifest, workspace.store.ledger.deliveries)
        selected = set(select(manifest, names or None, _as_tuple(exclude)))
        statuses = compute_statuses(manifest, head, pending_files)
        causes: dict[str, str] = {}
        if any(node_status.status == "stale" and name in head.states for name, node_status in statuses.items()):
            from forge_dagster.build.prediction import predict_full_builds

            causes = predict_full_builds(workspace, head, statuses)
        return tuple(
            each for each in dataset_statuses(statuses, head, causes, landing.waiting) if each.name in selected
        )

    def fetch(
        self, *names: str, full: bool = False, unmask: bool = False, progress: Progress | None = None
    ) -> FetchReport:
        """Store what is new in the named sources' databases and functions, or in all. The next build takes it in.

        Args:
            full: Read everything, so that the rows which are gone are deleted.
            unmask: Report errors whole, even where they may quote marked values.
        """
        from forge_dagster.build.fetching import fetch

        return fetch(self._workspace, names, progress or _silent, full=full, unmask=unmask)

    def build(
        self,
        *names: str,
        exclude: Names = (),
        full: bool = False,
        fetch: bool = False,
        unmask: bool = False,
        progress: Progress | None = None,
    ) -> BuildReport:
        """Build what is stale: everything, or the named datasets and what they depend on.

        Args:
            names: Datasets, or selectors such as `orders+`, `+orders` and `tag:finance`. So it is for `test`, `status`,
                `expect` and `verify`.
            exclude: The same, for datasets to leave alone.
            full: Recompute them from the raw zone, stale or not.
            fetch: First fetch the sources that they depend on. If that fails, the build goes on with what there is.
            unmask: Report errors whole, even where they may quote marked values. The store gets only their kind.
            progress: Called with a few words whenever the build turns to something else.
        """
        fetched = FetchReport(())
        if fetch:
            from forge_dagster.build.fetching import fetched_upstream

            if sources := fetched_upstream(self._workspace, names, _as_tuple(exclude)):
                fetched = self.fetch(*sources, unmask=unmask, progress=progress)
        report = self._build(
            BuildRequest(names or None, full=full, unmask=unmask, exclude=_as_tuple(exclude)), progress
        )
        return replace(report, fetched=fetched.sources)

    def expect(self, *names: str, exclude: Names = (), progress: Progress | None = None) -> BuildReport:
        """Check the expectations of the named datasets, or of all, on the published data. Builds nothing."""
        return self._build(BuildRequest(build=(), check=names or None, exclude=_as_tuple(exclude)), progress)

    def verify(self, *names: str, exclude: Names = (), progress: Progress | None = None) -> "results.VerifyReport":
        """Recompute the named datasets, or all, in full, and compare with what is published. Changes nothing."""
        from forge_dagster.services.verify import verify

        return verify(self._workspace, names, _as_tuple(exclude), progress or _silent)

    # Reading

    def query(
        self,
        sql: str,
        valid_at: str | date | datetime | None = None,
        known_at: str | date | datetime | None = None,
        *,
        params: Mapping[str, object] | None = None,
        role: str | None = None,
    ) -> "pa.Table":
        """Run a SELECT, or the query of that name, over the published tables.

        Args:
            valid_at: The time at which objects and links must hold. By default `known_at`, else now.
            known_at: A time or a run's id. Every table is read as it was then.
            params: The value of each `$name` in the query. A value is never read as SQL.
            role: Read as this role, with the values masked that it may not see.
        """
        with self._prepare_query(sql, valid_at, known_at, role, params or {}) as (query_engine, query):
            return query_engine.arrow(query)

    def show(
        self,
        type: str,
        key: object,
        valid_at: str | date | datetime | None = None,
        known_at: str | date | datetime | None = None,
        *,
        typed: bool = False,
        role: str | None = None,
    ) -> "results.ObjectReport":
        """Return one object with its links, its losing values and its timeline. The times are as for `query`.

        Args:
            typed: Give each `value` in `properties`, `losers`, `timeline` and `superseded` in its property's type, such
                as `int`, `Decimal` or `date`, and not as text. Geometries stay text.
            role: Read as this role. A value that it may not see is `***`.
        """
        from forge_dagster.services.show import show

        return show(self._workspace, type, str(key), valid_at=valid_at, known_at=known_at, typed=typed, role=role)

    def lineage(self, column: str) -> "results.ColumnLineage":
        """Return the source columns that `DATASET.COLUMN` or `Type.property` is made from. It needs no build."""
        from forge_dagster.lineage.impact import column_lineage, find_columns

        lineage = self._workspace.with_working_tree.compile().lineage
        return column_lineage(lineage, find_columns(lineage, column))

    def impact(self, column: str) -> "results.Impact":
        """Return everything that a column reaches. It needs no build."""
        from forge_dagster.lineage.impact import column_impact, find_columns

        lineage = self._workspace.with_working_tree.compile().lineage
        return column_impact(lineage, find_columns(lineage, column))

    def trace(
        self,
        type: str,
        key: object,
        property: str,
        valid_at: str | date | datetime | None = None,
        known_at: str | date | datetime | None = None,
        *,
        limit: int = 20,
        role: str | None = None,
    ) -> "results.TraceReport":
        """Follow one value back to its raw rows, and list up to `limit` of them for each source."""
        from forge_dagster.services.trace import trace

        return trace(
            self._workspace,
            type,
            str(key),
            property,
            valid_at=valid_at,
            known_at=known_at,
            limit=max(limit, 0),
            role=role,
        )

    # Deciding

    def act(
        self,
        action: str,
        key: object = None,
        parameters: Mapping[str, object] | None = None,
        *,
        reason: str = "",
        valid_from: str | date | datetime | None = None,
        role: str | None = None,
    ) -> "results.ActionReport":
        """Run an action on one object. The tables show it from the next build on, and its webhook is called at once.

        Args:
            key: The object's key, or the two keys of a link as a pair. An action that creates may do without.
            valid_from: The valid time at which the edits begin. By default now.
            role: It must list the action. Values that it may not see are masked in the report.
        """
        from forge_dagster.services.actions import act

        return act(self._workspace, action, key, parameters or {}, reason=reason, valid_from=valid_from, role=role)

    def outbox(self, *, send: bool = False, role: str | None = None) -> list[dict[str, Any]]:
        """Return the messages to webhooks that are not sent.

        Args:
            send: Try each of them now, and return how that went.
            role: It sees the messages about the types that it may read, and sends those of the actions that it may run.
        """
        from forge_dagster.services.actions import send_messages, unsent_messages

        return send_messages(self._workspace, role) if send else unsent_messages(self._workspace, role)

    def resolve_conflict(self, conflict: str, *, choose: object, reason: str, role: str | None = None) -> int:
        """Decide an open conflict for one of its candidates, from the next build on. Returns the decision's id.

        Args:
            role: It must decide `conflicts`. A conflict that it cannot see is treated like one that does not exist.
        """
        from forge_dagster.services.decisions import resolve_conflict

        return resolve_conflict(self._workspace, conflict, str(choose), reason, role).id

    def confirm_match(self, type: str, left: str, right: str, *, reason: str = "", role: str | None = None) -> int:
        """Join the objects of two records, from the next build on. Returns the decision's id.

        Args:
            role: It must decide `matches`, and be allowed to see the type's keys and the names of its records.
        """
        from forge_dagster.services.decisions import decide_pair

        return decide_pair(self._workspace, "confirm", type, left, right, reason, role).id

    def reject_match(self, type: str, left: str, right: str, *, reason: str = "", role: str | None = None) -> int:
        """Keep two records apart, from the next build on. Returns the decision's id.

        Args:
            role: It must decide `matches`, and be allowed to see the type's keys and the names of its records.
        """
        from forge_dagster.services.decisions import decide_pair

        return decide_pair(self._workspace, "reject", type, left, right, reason, role).id

    def explain_match(self, type: str, left: str, right: str, *, role: str | None = None) -> "results.MatchExplanation":
        """Return what speaks for and against any two records being one object."""
        from forge_dagster.services.matching import explain_match

        return explain_match(self._workspace, type, left, right, role)

    def train_match(
        self, type: str, *, progress: Progress | None = None, role: str | None = None
    ) -> "results.TrainingReport":
        """Train a type's match model anew, and write its weights to a file beside the type. No role may."""
        from forge_dagster.services.training import train_match

        return train_match(self._workspace, type, progress or _silent, role)

    def evaluate_match(
        self, type: str, *, against: str | None = None, role: str | None = None
    ) -> "results.MatchEvaluation":
        """Return the precision, recall and F1 that a type's matching reaches at each threshold.

        Args:
            against: A dataset with the true answers. By default they are the pairs that people have decided.
            role: It must be allowed to see the names of the type's records, and all compared properties.
        """
        from forge_dagster.services.evaluation import evaluate_match

        return evaluate_match(self._workspace, type, against, role)

    def withdraw(self, source: str, delivery: str | int, *, reason: str = "", role: str | None = None) -> int:
        """Take a delivery's rows out of its source, from the next build on. Returns the decision's id.

        Args:
            delivery: Its number, or a path, which means the latest under it.
            role: No role may withdraw a delivery, so any is refused.
        """
        from forge_dagster.services.decisions import withdraw

        return withdraw(self._workspace, source, str(delivery), reason, role).id

    def undo(self, decision: int, *, reason: str = "", role: str | None = None) -> str | None:
        """Take a decision back, from the next build on. It stays on record.

        Returns a warning if the decision is about two records that other decisions or their data keep as they are.

        Args:
            role: It may undo only what it could have decided itself.
        """
        from forge_dagster.services.decisions import undo

        return undo(self._workspace, decision, reason, role)

    # Reviewing and releasing

    def diff(self, branch: str | None = None, *, progress: Progress | None = None) -> "results.DiffReport":
        """Test a Git branch, by default the working tree, build it apart and compare its data with production's."""
        from forge_dagster.release.diff import diff

        return diff(self._workspace, branch, progress or _silent)

    def approve(
        self,
        branch: str,
        *,
        confirm: Callable[["results.DiffReport"], bool] | None = None,
        progress: Progress | None = None,
    ) -> "results.Approval":
        """Sign a branch's commit and its report with the user's SSH key, unless the report has a failure.

        Args:
            confirm: Called with the report before anything is signed. False leaves it unsigned.
        """
        from forge_dagster.release.approval import approve

        return approve(self._workspace, branch, confirm or (lambda _: True), progress or _silent)

    def merge(self, branch: str) -> "results.Merge":
        """Merge an approved branch into the mainline."""
        from forge_dagster.release.approval import merge

        return merge(self._workspace, branch)

    def release(
        self, commit: str | None = None, *, reason: str = "", progress: Progress | None = None
    ) -> "results.ReleaseReport":
        """Test and build a commit of the mainline, by default HEAD. If all goes well, it becomes production."""
        from forge_dagster.release.release import release

        return release(self._workspace, commit, reason, progress or _silent)

    def rollback(self, *, reason: str = "", progress: Progress | None = None) -> "results.RollbackReport":
        """Put production's code and data back to where they were before the release in force."""
        from forge_dagster.release.rollback import roll_back

        return roll_back(self._workspace, reason, progress or _silent)

    def releases(self) -> tuple["results.ReleaseRow", ...]:
        """Return the releases and rollbacks, newest first."""
        from forge_dagster.release.listing import list_releases

        return list_releases(self._workspace)

    def branches(self) -> tuple["results.BranchRow", ...]:
        """Return the data branches."""
        from forge_dagster.release.listing import list_branches

        return list_branches(self._workspace)

    def delete_branch(self, name: str, *, progress: Progress | None = None) -> None:
        """Delete a data branch's own tables, deliveries and decisions. Git's branch stays."""
        from forge_dagster.release.listing import delete_branch

        delete_branch(self._workspace, name, progress or _silent)

    # Looking after the store

    def erase(
        self,
        type: str | None = None,
        keys: object = (),
        *,
        source: str | None = None,
        where: str | None = None,
        reason: str = "",
        dry_run: bool = False,
        role: str | None = None,
        progress: Progress | None = None,
    ) -> "results.ErasureReport":
        """Remove objects from the whole store and its history, and keep them out. This cannot be undone.

        Args:
            keys: One key, or a list of them.
            source: In place of a type and keys: a source, with the SQL condition `where` on its rows.
            dry_run: Only report what would change.
            role: It must list `erasures` under `decides`.
        """
        from forge_dagster.services.erasure.erase import ErasureRequest, erase

        texts = list(map(str, keys if isinstance(keys, list | tuple | set) else [keys]))
        request = ErasureRequest(type, texts, source, where, reason, dry_run)
        return erase(self._workspace, request, role, progress or _silent)

    def readmit(
        self, type: str | None = None, key: object = None, *, erasure: int | None = None, role: str | None = None
    ) -> list[int]:
        """Let new deliveries bring one erased object again, or all of an `erasure`. Return the erasures' ids."""
        from forge_dagster.services.erasure.erase import lift

        return lift(self._workspace, erasure, type, None if key is None else str(key), role)

    def maintain(self, *, progress: Progress | None = None) -> "results.MaintenanceReport":
        """Merge small files, and remove those that no recorded state needs. It waits for a running build."""
        from forge_dagster.services.maintain import maintain

        return maintain(self._workspace, progress or _silent)

    def backup(self, folder: str | PathLike[str]) -> "results.BackupReport":
        """Copy production's store to a folder, or bring that copy up to date. Builds may run meanwhile."""
        from forge_dagster.store.backup import back_up

        finish_erasures(self._workspace, _silent)
        return back_up(self._workspace.on_branch(PRODUCTION).store, Path(folder).resolve())

    def move_store(self, *, progress: Progress | None = None) -> "results.MoveReport":
        """Copy the whole history in .forge/ to the shared store that forge.yaml names, and retire the folder."""
        from forge_dagster.store.move import move_store

        shared_store = Store(self.root, settings=read_storage_settings(self.root))
        return move_store(Store(self.root), shared_store, progress or _silent)

    def catalog(self) -> "iceberg.Catalog":
        """Return the Iceberg catalog, with namespaces `datasets`, `raw`, `objects`, `identity` and `links`.

        Only FORGE may write to it, and nothing in it is masked. Its `load_table` raises a ForgeError for a table
        that could not be brought up to date.
        """
        from forge_dagster.services.catalog import update_unless_building

        return self._workspace.store.catalog_for_readers(update_unless_building(self._workspace))

    def tables(self, *names: str) -> "results.TablesReport":
        """Return the addresses at which other engines read the named tables, or all. Nothing there is masked."""
        from forge_dagster.services.catalog import list_tables

        return list_tables(self._workspace, names)

    def _build(self, request: BuildRequest, progress: Progress | None) -> BuildReport:
        return Build(self._workspace, request, BuildHost(progress or _silent)).report()

    def _prepare_query(
        self,
        sql: str,
        valid_at: str | date | datetime | None,
        known_at: str | date | datetime | None,
        role: str | None,
        params: Mapping[str, object],
    ) -> AbstractContextManager[tuple["engine.Engine", str]]:
        """Like `query`, for a caller that streams the rows from the engine and does not hold them in memory."""
        from forge_dagster.services.query import prepare_query

        return prepare_query(self._workspace, sql, valid_at, known_at, role, params)


def _as_tuple(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _silent(_: str) -> None:
    pass
