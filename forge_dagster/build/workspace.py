"""The workspace, which is the starting point of every command."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, Self

from forge_dagster.build import git
from forge_dagster.build.code_version import CodeVersion, unpack_release
from forge_dagster.build.mainline import choose_branches
from forge_dagster.config.early_settings import read_storage_settings
from forge_dagster.core.errors import ErrorCode, InvalidError, Location
from forge_dagster.core.project_files import LOCK_FILE
from forge_dagster.core.tables import new_id
from forge_dagster.core.wording import format_list, suggest
from forge_dagster.ingest.landing.zone import LandingZone
from forge_dagster.pipeline.landing_file import LandingFile
from forge_dagster.pipeline.manifest import Manifest, file_digests
from forge_dagster.pipeline.staleness import NodeStatus, compute_statuses
from forge_dagster.store.ledger.ledger import Head
from forge_dagster.store.records import CORRECTION_COUNT, PRODUCTION
from forge_dagster.store.store import RELEASE_CANDIDATE, Store

if TYPE_CHECKING:
    from forge_dagster.build.access_rules import AccessRules
    from forge_dagster.build.compiler import CompiledProject
    from forge_dagster.ontology.live import LiveType
    from forge_dagster.sql.engine import Engine


class Serving(Protocol):
    """What a server lends to the workspace of one request. `services/serving/` has the server."""

    def after_answer(self, task: "Callable[[Workspace], object]") -> None:
        """Have a task run in the background, with a workspace that is not tied to the request."""

    def compiled(self) -> "CompiledProject": ...

    def engine(self) -> "AbstractContextManager[Engine]": ...

    def table_for(self, live: "LiveType", instant: datetime) -> str:
        """See `Overlays`."""


@dataclass(frozen=True)
class Workspace:
    """The project's folder, one data branch of its store, and the code that builds that branch.

    It holds no state of its own: every call looks at the files and the current release as they are then.
    """

    root: Path
    store: Store
    #: Code to use instead of the branch's own.
    code_override: CodeVersion | None = None
    #: For each source, a path whose landing files are not taken.
    ignored_paths: Mapping[str, str] = field(default_factory=dict)
    #: During a review: production's code. What that masks stays masked, whatever this code declares.
    reviewed_against: "CompiledProject | None" = None
    user: str | None = None
    #: If given, `compiled` keeps its result here until the code or the data changes.
    compile_cache: "dict[object, CompiledProject] | None" = None
    #: The Git branch that builds production.
    mainline: str = git.MAIN
    #: Set for a request to a server. Such a workspace stays at one state of the project.
    serving: Serving | None = None

    @classmethod
    def open(cls, root: Path, branch: str | None = None) -> Self:
        """Open the data branch of that name or, without a name, the one that follows Git's current branch."""
        production = Store(root, settings=read_storage_settings(root))
        production.require_history_moved()
        mainline, name = choose_branches(production, branch)
        return cls(root, production if name == PRODUCTION else production.on_branch(name), mainline=mainline)

    def on_branch(self, branch: str) -> Self:
        return replace(self, store=self.store.on_branch(branch))

    @property
    def with_working_tree(self) -> Self:
        """The same workspace with the code of the working tree, for commands that inspect code and do not run it."""
        return replace(self, code_override=CodeVersion(self.root))

    @property
    def is_production(self) -> bool:
        return self.store.branch == PRODUCTION

    @property
    def user_name(self) -> str:
        """The name that is recorded with a decision or a release."""
        return self.user or git.user_name(self.root)

    @property
    def memo_file(self) -> Path:
        """Where `sql/memo.py` keeps what it has worked out about the project's queries."""
        return self.store.branch_cache_folder / "queries.json"

    def require_branch(self) -> None:
        """Raise if the data branch does not exist. A misspelt name must not pass for a branch without changes."""
        name, ledger = self.store.branch, self.store.ledger
        if name in (PRODUCTION, RELEASE_CANDIDATE) or ledger.fork_point() or git.commit_of(self.root, name):
            return
        # A Git branch that is checked out may not have a commit yet.
        _, followed_branch = choose_branches(self.store, None)
        if name != followed_branch:
            hint = suggest(name, [git.MAIN, *(branch.name for branch in ledger.branches())])
            message = f'There is no branch "{name}".'
            raise InvalidError(message, hint=hint, code=ErrorCode.UNKNOWN_NAME, fields={"branch": name})

    def code(self) -> CodeVersion:
        """Return the code that builds this branch: the current release for production, or else the working tree."""
        if self.code_override:
            return self.code_override
        release = self.store.ledger.current_release() if self.is_production else None
        return unpack_release(self.store, release) if release else CodeVersion(self.root)

    def compile(self, thorough: bool = False, retraining: str = "") -> "CompiledProject":
        """Compile the branch's code, and cache its manifest. The arguments are those of `compile_project`."""
        from forge_dagster.build.compiler import compile_project
        from forge_dagster.sql import memo

        code = self.code()
        with memo.saved_in(self.memo_file):
            compiled = compile_project(
                code.folder,
                self.store,
                self.landing(),
                thorough=thorough,
                retraining=retraining,
                also_mask=self.reviewed_against,
                lacks_release=not code.commit and self._lacks_release(),
            )
        # While the lock file is out of date, no manifest is cached, so that the next build still writes that file.
        if not retraining and (code.commit or not compiled.lock.changed_types):
            self._save_manifest(compiled.manifest, code)
        # Without markings, the lineage that the rules need has not been computed. It waits until a role asks.
        if not retraining and compiled.consumers.roles and compiled.lineage.marks:
            self._save_access_rules(compiled, code)
        return compiled

    def access_rules(self, head: Head) -> "AccessRules":
        """Return the roles and markings of the branch's code, from the cache if that fits the present `head`."""
        from forge_dagster.build.access_rules import AccessRules

        if self.compile_cache or self.serving:
            return self.compiled().access_rules
        code = self.code()
        path = self._cache_path(code, "access")
        if path and (cached := AccessRules.load(path, code.folder, head.states)):
            return cached
        compiled = self.compiled()
        if not compiled.lineage.marks:
            self._save_access_rules(compiled, code)
        return compiled.access_rules

    def _save_access_rules(self, compiled: "CompiledProject", code: CodeVersion) -> None:
        if path := self._cache_path(code, "access"):
            compiled.access_rules.save(path)

    def compiled(self) -> "CompiledProject":
        """Return the compiled project for reading or deciding, from `compile_cache` if that is still valid."""
        if self.serving:
            return self.serving.compiled()
        if self.compile_cache is None:
            return self.compile()
        manifest = self.cached_manifest()
        key = self.store.branch, self.code().folder, self.store.ledger.last_entry_id()
        compiled = self.compile_cache.get(key)
        if not (manifest and compiled and compiled.manifest.has_same_origin(manifest)):
            compiled = self.compile()
            self.compile_cache.clear()
            self.compile_cache[key] = compiled
        return compiled

    def _lacks_release(self) -> bool:
        """Return whether this is a data branch whose Git branch does not contain production's release."""
        release = None if self.is_production else self.store.ledger.current_release()
        return release is not None and not git.contains(self.root, git.DETACHED, release.commit)

    def write_lock(self, compiled: "CompiledProject", progress: Callable[[str], None]) -> None:
        """Bring ontology/versions.lock up to date, unless the code is that of a commit."""
        changed = compiled.lock.changed_types
        if not changed or (code := self.code()).commit:
            return
        draft = self.root / f"{LOCK_FILE}.{new_id()}"
        try:
            draft.write_text(compiled.lock.text, encoding="utf-8", newline="\n")
            draft.replace(self.root / LOCK_FILE)
        except OSError as error:
            raise InvalidError(
                f"The file is out of date and cannot be written: {error.strerror}.",
                Location(LOCK_FILE),
                "Run forge check where it can be written, and commit the file.",
                code=ErrorCode.LOCK_OUTDATED,
            ) from None
        progress(f"wrote {LOCK_FILE} for {format_list(changed, 9)}")
        files = {**compiled.manifest.files, **file_digests(self.root, [LOCK_FILE])}
        self._save_manifest(replace(compiled.manifest, files=files), code)

    def _cache_path(self, code: CodeVersion, name: str = "manifest") -> Path | None:
        """Return where something compiled from this code is cached. Code checked out for one command has no cache."""
        if code.release:
            return self.store.branch_cache_folder / f"{name}-{code.release}.json"
        return None if code.commit else self.store.branch_cache_folder / f"{name}.json"

    def _save_manifest(self, manifest: Manifest, code: CodeVersion) -> None:
        if path := self._cache_path(code):
            manifest.save(path)

    def cached_manifest(self) -> Manifest | None:
        """Return the manifest without compiling, or None if no valid one is cached."""
        code = self.code()
        return Manifest.load(path, code.folder) if (path := self._cache_path(code)) else None

    def manifest(self) -> Manifest:
        return self.cached_manifest() or self.compile().manifest

    def landing(self) -> LandingZone:
        return LandingZone(self.store, self.ignored_paths)

    def pending_files(self, manifest: Manifest) -> dict[str, list[LandingFile]]:
        """Return the new landing files of each node that takes deliveries."""
        return self.landing().pending_by_node(manifest, self.store.ledger.deliveries)

    def head(self) -> Head:
        """Return the ledger's head, in which the tables that an earlier release built wrongly are marked outdated."""
        head = self.store.ledger.head()
        in_force = (entry for entry in head.in_force.values() if entry.dataset in head.states)
        if earlier := [entry for entry in in_force if entry.corrections < CORRECTION_COUNT]:
            from forge_dagster.build.corrections import apply_corrections

            apply_corrections(self.store, head, earlier)
        return head

    def statuses(self, manifest: Manifest, head: Head) -> dict[str, NodeStatus]:
        return compute_statuses(manifest, head, self.pending_files(manifest))
