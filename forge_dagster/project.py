"""The one facade. The command line, Dagster and users' programs all come through here."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import date, datetime
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from forge_dagster.build.reports import BuildReport, DatasetStatus, dataset_statuses
from forge_dagster.build.runner import Build, BuildHost, BuildRequest
from forge_dagster.build.workspace import Workspace
from forge_dagster.config.early_settings import read_storage_settings
from forge_dagster.core.errors import InvalidError, Location, Problem
from forge_dagster.core.project_files import CONFIG_FILE, LOCK_FILE
from forge_dagster.core.wording import format_list
from forge_dagster.pipeline.staleness import compute_statuses
from forge_dagster.store.records import PRODUCTION
from forge_dagster.store.store import Store

if TYPE_CHECKING:
    import pyarrow as pa
    from pyiceberg.catalog import Catalog

    from forge_dagster.build.compiler import CompiledProject
    from forge_dagster.lineage.results import ColumnLineage, Impact
    from forge_dagster.release.report import DiffReport
    from forge_dagster.release.results import Approval, BranchRow, Merge, ReleaseReport, ReleaseRow, RollbackReport
    from forge_dagster.services.results import (
        ActionReport,
        MaintenanceReport,
        MatchExplanation,
        ObjectReport,
        TraceReport,
        TrainingReport,
        VerifyReport,
    )
    from forge_dagster.sql.engine import Engine
    from forge_dagster.store.backup import BackupReport
    from forge_dagster.store.move import MoveReport
    from forge_dagster.transforms.unit_tests.results import TestReport


class Project:
    """A FORGE project. Every method reads the project's files as they are when it is called.

    A method raises `ForgeError` if the project or the call is invalid. A dataset or test that fails is no
    exception, but part of the result.
    """

    def __init__(self, root: Path, branch: str | None = None, user: str | None = None) -> None:
        self.root = root
        self._branch, self._user = branch, user
        self._memory: dict[object, CompiledProject] | None = None

    @classmethod
    def open(cls, root: str | PathLike[str] = ".", *, branch: str | None = None, user: str | None = None) -> Self:
        """The project whose forge.yaml is in this folder.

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
        return replace(Workspace.open(self.root, self._branch), user=self._user, compile_cache=self._memory)

    def check(self, *, locked: bool = False, progress: Callable[[str], None] | None = None) -> tuple[Problem, ...]:
        """Compile everything without building, bring ontology/versions.lock up to date, and return the warnings.

        Args:
            locked: Raise instead of writing that file.
        """
        workspace = self._workspace.with_working_tree
        compiled = workspace.compile(thorough=True)
        if locked and (changed := compiled.lock.changed_types):
            message = f"The file is out of date for {format_list(changed, 9)}."
            raise InvalidError(message, Location(LOCK_FILE), "Run forge check, and commit it.")
        workspace.write_lock(compiled, progress or _silent)
        return compiled.warnings

    def test(self, *names: str) -> "TestReport":
        """Run the unit tests of the named transforms, or of all."""
        from forge_dagster.transforms.unit_tests.runner import run_tests

        compiled = self._workspace.with_working_tree.compile()
        return run_tests(compiled, compiled.manifest.resolve_names(names) or compiled.steps)

    def status(self) -> tuple[DatasetStatus, ...]:
        """What is stale and why."""
        workspace = self._workspace
        workspace.require_branch()
        head = workspace.head()
        manifest, landing = workspace.manifest(), workspace.landing()
        statuses = compute_statuses(
            manifest, head, landing.pending_by_node(manifest, workspace.store.ledger.deliveries)
        )
        causes: dict[str, str] = {}
        if any(node_status.status == "stale" and name in head.states for name, node_status in statuses.items()):
            from forge_dagster.build.prediction import predict_full_builds

            causes = predict_full_builds(workspace, head, statuses)
        return dataset_statuses(statuses, head, causes, landing.waiting)

    def build(
        self, *names: str, full: bool = False, unmask: bool = False, progress: Callable[[str], None] | None = None
    ) -> BuildReport:
        """Build what is stale: everything, or the named datasets and what they depend on.

        Args:
            full: Recompute them from the raw zone, stale or not.
            unmask: Report errors whole, even where they may quote marked values. The store gets only their kind.
            progress: Called with a few words whenever the build turns to something else.
        """
        return self._run(BuildRequest(names or None, full=full, unmask=unmask), progress)

    def expect(self, *names: str, progress: Callable[[str], None] | None = None) -> BuildReport:
        """Check the expectations of the named datasets, or of all, on the published data. Builds nothing."""
        return self._run(BuildRequest(build=(), check=names or None), progress)

    def verify(self, *names: str, progress: Callable[[str], None] | None = None) -> "VerifyReport":
        """Recompute the named datasets, or all, in full, and compare with what is published. Changes nothing."""
        from forge_dagster.services.verify import verify

        return verify(self._workspace, names, progress or _silent)

    def query(
        self,
        sql: str,
        valid_at: str | date | datetime | None = None,
        known_at: str | date | datetime | None = None,
        *,
        role: str | None = None,
    ) -> "pa.Table":
        """Run a SELECT, or the query of that name, over the published tables.

        Args:
            valid_at: The time at which objects and links must hold. By default `known_at`, else now.
            known_at: A time or a run's id. Every table is read as it was then.
            role: Read as this role, with the values masked that it may not see.
        """
        with self._reading(sql, valid_at, known_at, role) as (engine, query):
            return engine.arrow(query)

    def show(
        self,
        type: str,
        key: object,
        valid_at: str | date | datetime | None = None,
        known_at: str | date | datetime | None = None,
        *,
        role: str | None = None,
    ) -> "ObjectReport":
        """One object with its links, its losing values and its timeline. Times and role are as for `query`."""
        from forge_dagster.services.show import show

        return show(self._workspace, type, str(key), valid_at, known_at, role)

    def lineage(self, column: str) -> "ColumnLineage":
        """The source columns that `DATASET.COLUMN` or `Type.property` is made from. It needs no build."""
        from forge_dagster.lineage.impact import column_lineage, find_columns

        lineage = self._workspace.with_working_tree.compile().lineage
        return column_lineage(lineage, find_columns(lineage, column))

    def impact(self, column: str) -> "Impact":
        """Everything that a column reaches. It needs no build."""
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
    ) -> "TraceReport":
        """The way of one value from its raw rows, of which it lists up to `limit` for each source."""
        from forge_dagster.services.trace import trace

        return trace(self._workspace, type, str(key), property, (valid_at, known_at), max(limit, 0), role)

    def act(
        self,
        action: str,
        key: object,
        parameters: Mapping[str, object] | None = None,
        *,
        reason: str = "",
        valid_from: str | date | datetime | None = None,
        role: str | None = None,
    ) -> "ActionReport":
        """Run an action on one object. Its edits show from the next build on, and its webhook is told at once.

        Args:
            role: It must list the action, and is told no value that it may not see.
        """
        from forge_dagster.services.actions import act

        return act(self._workspace, action, str(key), parameters or {}, reason, valid_from, role)

    def outbox(self, *, send: bool = False, role: str | None = None) -> list[dict[str, Any]]:
        """The messages to webhooks that are not sent. With `send`, try each now, and return how that went."""
        from forge_dagster.services import outbox

        if send:
            return [each.to_row() for each in outbox.send(self._workspace, force=True)]
        return [each.to_row() for each in outbox.read_outbox(self._workspace.store.ledger) if each.status != "sent"]

    def resolve_conflict(self, conflict: str, *, choose: object, reason: str, role: str | None = None) -> int:
        """Decide an open conflict for one of its candidates, from the next build on. Returns the decision's id."""
        from forge_dagster.services.decisions import resolve_conflict

        return resolve_conflict(self._workspace, conflict, str(choose), reason).id

    def confirm_match(self, type: str, left: str, right: str, *, reason: str = "", role: str | None = None) -> int:
        """Make two records one object, from the next build on. Returns the decision's id."""
        from forge_dagster.services.decisions import decide_pair

        return decide_pair(self._workspace, "confirm", type, left, right, reason).id

    def reject_match(self, type: str, left: str, right: str, *, reason: str = "", role: str | None = None) -> int:
        """Keep two records apart, from the next build on. Returns the decision's id."""
        from forge_dagster.services.decisions import decide_pair

        return decide_pair(self._workspace, "reject", type, left, right, reason).id

    def explain_match(self, type: str, left: str, right: str, *, role: str | None = None) -> "MatchExplanation":
        """What speaks for and against any two records being one object."""
        from forge_dagster.services.matching import explain

        return explain(self._workspace, type, left, right)

    def train_match(
        self, type: str, *, progress: Callable[[str], None] | None = None, role: str | None = None
    ) -> "TrainingReport":
        """Train a type's match model anew, and write its weights to a file beside the type."""
        from forge_dagster.services.matching import train

        return train(self._workspace, type, progress or _silent)

    def withdraw(self, source: str, delivery: str | int, *, reason: str = "", role: str | None = None) -> int:
        """Take a delivery's rows out of its source, from the next build on. Returns the decision's id.

        Args:
            delivery: Its number, or a path, which means the latest under it.
        """
        from forge_dagster.services.decisions import withdraw

        return withdraw(self._workspace, source, str(delivery), reason).id

    def undo(self, decision: int, *, reason: str = "", role: str | None = None) -> None:
        """Take a decision back, from the next build on. It stays on record."""
        from forge_dagster.services.decisions import undo

        undo(self._workspace, decision, reason)

    def diff(self, branch: str | None = None, *, progress: Callable[[str], None] | None = None) -> "DiffReport":
        """Test a Git branch, by default the working tree, build it apart and compare its data with production's."""
        from forge_dagster.release.diff import diff

        return diff(self._workspace, branch, progress or _silent)

    def approve(
        self,
        branch: str,
        *,
        confirm: Callable[["DiffReport"], bool] | None = None,
        progress: Callable[[str], None] | None = None,
    ) -> "Approval":
        """Sign a branch's commit and its report with the user's SSH key, unless the report has a failure.

        Args:
            confirm: Called with the report before anything is signed. False leaves it unsigned.
        """
        from forge_dagster.release.approval import approve

        return approve(self._workspace, branch, confirm or (lambda _: True), progress or _silent)

    def merge(self, branch: str) -> "Merge":
        """Merge an approved branch into the mainline."""
        from forge_dagster.release.approval import merge

        return merge(self._workspace, branch)

    def release(
        self, commit: str | None = None, *, reason: str = "", progress: Callable[[str], None] | None = None
    ) -> "ReleaseReport":
        """Test and build a commit of the mainline, by default HEAD. If all goes well, it becomes production."""
        from forge_dagster.release.release import release

        return release(self._workspace, commit, reason, progress or _silent)

    def rollback(self, *, reason: str = "", progress: Callable[[str], None] | None = None) -> "RollbackReport":
        """Put production's code and data back to where they were before the release in force."""
        from forge_dagster.release.rollback import roll_back

        return roll_back(self._workspace, reason, progress or _silent)

    def releases(self) -> tuple["ReleaseRow", ...]:
        """The releases and rollbacks, newest first."""
        from forge_dagster.release.listing import list_releases

        return list_releases(self._workspace)

    def branches(self) -> tuple["BranchRow", ...]:
        """The data branches."""
        from forge_dagster.release.listing import list_branches

        return list_branches(self._workspace)

    def delete_branch(self, name: str, *, progress: Callable[[str], None] | None = None) -> None:
        """Delete a data branch's own tables, deliveries and decisions. Git's branch stays."""
        from forge_dagster.release.listing import delete_branch

        delete_branch(self._workspace, name, progress or _silent)

    def maintain(self, *, progress: Callable[[str], None] | None = None) -> "MaintenanceReport":
        """Merge small files, and remove those that no recorded state needs. It waits for a running build."""
        from forge_dagster.services.maintain import maintain

        return maintain(self._workspace, progress or _silent)

    def backup(self, folder: str | PathLike[str]) -> "BackupReport":
        """Copy production's store to a folder, or bring that copy up to date. Builds may run meanwhile."""
        from forge_dagster.store.backup import back_up

        return back_up(self._workspace.on_branch(PRODUCTION).store, Path(folder).resolve())

    def move_store(self, *, progress: Callable[[str], None] | None = None) -> "MoveReport":
        """Copy the whole history in .forge/ to the shared store that forge.yaml names, and retire the folder."""
        from forge_dagster.store.move import move_store

        return move_store(
            Store(self.root), Store(self.root, settings=read_storage_settings(self.root)), progress or _silent
        )

    def catalog(self) -> "Catalog":
        """The Iceberg catalog, with namespaces `datasets`, `raw`, `objects` and `links`. Only FORGE writes to it.

        Its `load_table` raises a ForgeError for a table that could not be brought up to date.
        """
        workspace = self._workspace
        workspace.require_branch()
        return workspace.store.catalog_for_readers()

    def _run(self, request: BuildRequest, progress: Callable[[str], None] | None) -> BuildReport:
        return Build(self._workspace, request, BuildHost(progress or _silent)).report()

    def _reading(
        self, sql: str, valid_at: str | date | datetime | None, known_at: str | date | datetime | None, role: str | None
    ) -> AbstractContextManager[tuple["Engine", str]]:
        from forge_dagster.services.query import prepare_query

        return prepare_query(self._workspace, sql, valid_at, known_at, role)


def _silent(_: str) -> None:
    pass
