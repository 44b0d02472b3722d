"""The project as a server holds it. Each request gets a workspace that sees one state of it, from start to end."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from typing import TypeVar

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.build.declarations import read_config
from forge_dagster.build.workspace import Workspace
from forge_dagster.core.caching import cached_property
from forge_dagster.core.errors import CommitConflictError, Diagnostics, InvalidError
from forge_dagster.ontology.live import LiveType
from forge_dagster.services.serving.engines import EnginePool, SharedTable
from forge_dagster.services.serving.overlays import OverlayCache
from forge_dagster.services.serving.resident import ResidentTables
from forge_dagster.sql.engine import Engine
from forge_dagster.store.ledger.pinned import LedgerCache, PinnedLedger, Position
from forge_dagster.store.records import Token

logger = logging.getLogger(__name__)

T = TypeVar("T")

#: How long the project's files and Git's branch are taken to be the same, unless a build has run.
_FILE_CHECK_SECONDS = 1
#: How often a decision is checked anew because another process has recorded one first.
_MAX_TRIES = 10


class BrokenProjectError(InvalidError):
    """The project's files do not compile, so nothing can be said about roles or actions."""


class _Database:
    """The server's DuckDB database, with what it keeps in there."""

    def __init__(self, workspace: Workspace) -> None:
        config = read_config(workspace.code().folder, Diagnostics())
        self.pool = EnginePool(Engine(workspace.store.warehouse, config.engine.options if config else {}))
        self.resident = ResidentTables(self.pool)
        self.overlays = OverlayCache(self.pool)

    def close(self) -> None:
        self.pool.stop()
        self.resident.wait()
        self.pool.close()


class _Branch:
    """What is kept about the data branch that is served."""

    def __init__(self, workspace: Workspace) -> None:
        workspace.require_branch()
        workspace.store.database.keep_connections()
        self.workspace = workspace
        self.database_identity = workspace.store.database.identity()
        self.ledger = LedgerCache(workspace.store.database, workspace.store.branch)
        self.position: Position | None = None
        self.tokens: dict[str, Token] = {}
        self._compiling = threading.Lock()
        #: The compiled project or its error, with what it was compiled from.
        self._compiled: tuple[object, CompiledProject | BrokenProjectError] | None = None
        self._checked: object = None
        #: One thread, so that the messages about an object leave in the order of their decisions.
        self.background = ThreadPoolExecutor(1, "forge-webhooks")

    def compiled(self, workspace: Workspace, check: object) -> CompiledProject:
        """Return the compiled project. For each new `check`, find out whether its code or columns have changed."""
        with self._compiling:
            if self._compiled is None or check != self._checked:
                states = workspace.store.ledger.head().states
                basis = workspace.code().folder, {table: state.fields for table, state in states.items()}
                if not self._is_compiled_from(basis, workspace):
                    self._compiled = basis, self._compile(workspace)
                self._checked = check
            assert self._compiled is not None
            result = self._compiled[1]
        if isinstance(result, BrokenProjectError):
            raise BrokenProjectError.of(*result.problems)
        return result

    def _is_compiled_from(self, basis: object, workspace: Workspace) -> bool:
        known_basis, result = self._compiled or (None, None)
        if known_basis != basis or not isinstance(result, CompiledProject):
            return False
        code = workspace.code()
        return bool(code.release) or result.manifest.is_current(code.folder)

    def _compile(self, workspace: Workspace) -> CompiledProject | BrokenProjectError:
        try:
            return replace(self.workspace, code_override=workspace.code()).compile()
        except InvalidError as error:
            return BrokenProjectError.of(*error.problems)


class ServedRequest:
    """One request's hold on the server. It is the `serving` of that request's workspace."""

    def __init__(self, branch: _Branch, database: _Database, ledger: PinnedLedger, check: object) -> None:
        self._branch = branch
        self._database = database
        self._check = check
        self._tokens = branch.tokens
        self._held_tables: list[SharedTable] = []
        self.workspace = replace(branch.workspace, store=branch.workspace.store.with_ledger(ledger), serving=self)
        #: When its SQL is interrupted, as a time of `time.monotonic`.
        self.deadline: float | None = None

    def find_token(self, sha256: str) -> Token | None:
        return self._tokens.get(sha256)

    def compiled(self) -> CompiledProject:
        return self._compiled

    @cached_property
    def _compiled(self) -> CompiledProject:
        return self._branch.compiled(self.workspace, self._check)

    @contextmanager
    def engine(self) -> Iterator[Engine]:
        with self._database.pool.borrow(self.deadline) as engine:
            engine.resident = self._database.resident.copies
            yield engine

    def table_for(self, live: LiveType, instant: datetime) -> str:
        self._held_tables.append(self._database.overlays.table_for(live, instant))
        return self._held_tables[-1].name

    def after_answer(self, task: Callable[[Workspace], object]) -> None:
        self._branch.background.submit(_run_logged, task, self._branch.workspace)


def _run_logged(task: Callable[[Workspace], object], workspace: Workspace) -> None:
    try:
        task(workspace)
    except Exception:
        logger.exception("A task failed after its request had been answered.")


class Server:
    """Serves the data branch that `open_workspace` gives, which may follow Git's branch."""

    def __init__(self, open_workspace: Callable[[], Workspace]) -> None:
        self._open_workspace = open_workspace
        self._lock = threading.Lock()
        #: Decisions take turns, so that the callers of one server do not overtake each other.
        self._deciding = threading.Lock()
        self._branch = _Branch(open_workspace())
        self._database = _Database(self._branch.workspace)
        self._files_checked_at = time.monotonic()

    def begin(self, *, check_files: bool = False) -> ServedRequest:
        """Start a request, which sees all that is recorded by now. With `check_files`, that goes for the code too."""
        with self._lock:
            if check_files or time.monotonic() > self._files_checked_at + _FILE_CHECK_SECONDS:
                self._follow_branch()
            branch, before = self._branch, self._branch.position
            ledger = branch.ledger.pin()
            position = branch.position = ledger.position
            if before is None or before.tokens != position.tokens:
                branch.tokens = {token.sha256: token for token in branch.workspace.store.tokens.all()}
            if self._database.pool.is_broken or (before and before.erasures != position.erasures):
                self._database, before = _Database(branch.workspace), None
            if before is None or (before.entry, before.begun_at) != (position.entry, position.begun_at):
                self._database.resident.follow(ledger)
            return ServedRequest(
                branch, self._database, ledger, (self._files_checked_at, position.entry, position.release)
            )

    def _follow_branch(self) -> None:
        workspace, served = self._open_workspace(), self._branch.workspace
        is_replaced = served.store.database.identity() != self._branch.database_identity
        if is_replaced or workspace.store.settings != served.store.settings:
            self._branch, self._database = _Branch(workspace), _Database(workspace)
        elif (workspace.store.branch, workspace.mainline) != (served.store.branch, served.mainline):
            self._branch = _Branch(workspace)
        self._files_checked_at = time.monotonic()

    def decide(self, decide: Callable[[ServedRequest], T], *, check_files: bool = False) -> T:
        """Call a function that records a decision. If another process decides first, call it again on the new state."""
        with self._deciding:
            for _ in range(_MAX_TRIES):
                request = self.begin(check_files=check_files)
                with suppress(CommitConflictError):
                    return decide(request)
        raise CommitConflictError("Others are deciding at the same moment.", hint="Try again.")

    def wait_until_loaded(self) -> None:
        """Return once the objects are in memory."""
        self.begin()
        self._database.resident.wait()

    def close(self) -> None:
        """Let go of the database. Messages that have not been tried stay in the outbox."""
        self._branch.background.shutdown(cancel_futures=True)
        self._database.close()
