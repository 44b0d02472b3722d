"""A project's working folder, together with one data branch of its store and the code that builds that."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from forge_dagster.build import git
from forge_dagster.build.code_version import CodeVersion, unpack_release
from forge_dagster.build.mainline import choose_branches
from forge_dagster.config.early_settings import read_storage_settings
from forge_dagster.core.errors import InvalidError, Location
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
    from forge_dagster.build.compiler import CompiledProject


@dataclass(frozen=True)
class Workspace:
    """Every call looks at the files, and at the release in force, as they are then.

    `given` is code to use in place of the branch's. `closed` is as for the `LandingZone`. What the code
    `reviewed_against` keeps secret stays so, whatever this code declares. With a `memory`, a plan is
    compiled again only once the code or the data has changed.
    """

    root: Path
    store: Store
    code_override: CodeVersion | None = None
    ignored_paths: Mapping[str, str] = field(default_factory=dict)
    reviewed_against: "CompiledProject | None" = None
    user: str | None = None
    compile_cache: "dict[object, CompiledProject] | None" = None
    #: The Git branch that builds production.
    mainline: str = git.MAIN

    @classmethod
    def open(cls, root: Path, branch: str | None = None) -> Self:
        """On the data branch of that name, or else on the one that follows Git's."""
        production = Store(root, settings=read_storage_settings(root))
        production.require_history_moved()
        mainline, name = choose_branches(production, branch)
        return cls(root, production if name == PRODUCTION else production.on_branch(name), mainline=mainline)

    def on_branch(self, branch: str) -> Self:
        return replace(self, store=self.store.on_branch(branch))

    @property
    def with_working_tree(self) -> Self:
        """With the working tree's code, for the commands that look at code rather than run it."""
        return replace(self, code_override=CodeVersion(self.root))

    @property
    def is_production(self) -> bool:
        return self.store.branch == PRODUCTION

    @property
    def user_name(self) -> str:
        """Who is on record for a decision or a release."""
        return self.user or git.person(self.root)

    def require_branch(self) -> None:
        """A misspelt name must not pass for a branch on which nothing differs."""
        name = self.store.branch
        if (
            name not in (PRODUCTION, RELEASE_CANDIDATE)
            and not self.store.ledger.fork_point()
            and not git.commit_of(self.root, name)
        ):
            known = [git.MAIN, *(each.name for each in self.store.ledger.branches())]
            if choose_branches(self.store, None)[1] != name:
                raise InvalidError(f'There is no branch "{name}".', hint=suggest(name, known))

    def code(self) -> CodeVersion:
        if self.code_override:
            return self.code_override
        release = self.store.ledger.current_release() if self.is_production else None
        return unpack_release(self.store, release) if release else CodeVersion(self.root)

    def compile(self, thorough: bool = False, retraining: str = "") -> "CompiledProject":
        """No outline is cached while the lock file is behind, so that the next build still writes that."""
        from forge_dagster.build.compiler import compile_project

        code = self.code()
        other, behind = self.reviewed_against, not code.commit and self._lacks_release()
        compiled = compile_project(
            code.folder,
            self.store,
            self.landing(),
            thorough=thorough,
            retraining=retraining,
            also_mask=other,
            lacks_release=behind,
        )
        if not retraining and (code.commit or not compiled.lock.changed_types):
            self._cache(compiled.manifest, code)
        return compiled

    def compiled(self) -> "CompiledProject":
        """For those who read or decide, and build nothing."""
        if self.compile_cache is None:
            return self.compile()
        manifest = self.cached_manifest()
        key = self.store.branch, self.code().folder, self.store.ledger.last_entry_id()
        if not (manifest and (compiled := self.compile_cache.get(key)) and compiled.manifest.files == manifest.files):
            compiled = self.compile()
            self.compile_cache.clear()
            self.compile_cache[key] = compiled
        return compiled

    def _lacks_release(self) -> bool:
        release = None if self.is_production else self.store.ledger.current_release()
        return release is not None and not git.contains(self.root, git.DETACHED, release.commit)

    def write_lock(self, compiled: "CompiledProject", progress: Callable[[str], None]) -> None:
        """A commit's code is never written to."""
        if (changed := compiled.lock.changed_types) and not (code := self.code()).commit:
            draft = self.root / f"{LOCK_FILE}.{new_id()}"
            try:
                draft.write_text(compiled.lock.text, encoding="utf-8", newline="\n")
                draft.replace(self.root / LOCK_FILE)
            except OSError as error:
                hint = "Run forge check where it can be written, and commit the file."
                raise InvalidError(
                    f"The file is out of date and cannot be written: {error.strerror}.", Location(LOCK_FILE), hint
                ) from None
            progress(f"wrote {LOCK_FILE} for {format_list(changed, 9)}")
            self._cache(
                replace(compiled.manifest, files={**compiled.manifest.files, **file_digests(self.root, [LOCK_FILE])}),
                code,
            )

    def _cache_of(self, code: CodeVersion) -> Path | None:
        """Code that is checked out for one command has none."""
        if code.release:
            return self.store.branch_cache_folder / f"outline-{code.release}.json"
        return None if code.commit else self.store.branch_cache_folder / "outline.json"

    def _cache(self, manifest: Manifest, code: CodeVersion) -> None:
        if path := self._cache_of(code):
            manifest.save(path)

    def cached_manifest(self) -> Manifest | None:
        code = self.code()
        return Manifest.load(path, code.folder) if (path := self._cache_of(code)) else None

    def manifest(self) -> Manifest:
        return self.cached_manifest() or self.compile().manifest

    def landing(self) -> LandingZone:
        return LandingZone(self.store, self.ignored_paths)

    def pending_files(self, manifest: Manifest) -> dict[str, list[LandingFile]]:
        return self.landing().pending_by_node(manifest, self.store.ledger.deliveries)

    def head(self) -> Head:
        """The ledger's head for deciding what to build: it tells which tables of an earlier release are outdated."""
        head = self.store.ledger.head()
        in_force = (entry for entry in head.in_force.values() if entry.dataset in head.states)
        if earlier := [entry for entry in in_force if entry.corrections < CORRECTION_COUNT]:
            from forge_dagster.build.corrections import examine

            examine(self.store, head, earlier)
        return head

    def statuses(self, manifest: Manifest, head: Head) -> dict[str, NodeStatus]:
        return compute_statuses(manifest, head, self.pending_files(manifest))
