"""A project's working folder, together with one data branch of its store and the code that builds that."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from forge_dagster.errors import InvalidError, Place, listed, suggest
from forge_dagster.loader.site import read_site
from forge_dagster.plan.arrivals import LandingFile
from forge_dagster.plan.files import LOCK
from forge_dagster.plan.landing import Landing
from forge_dagster.plan.outline import Outline, digests
from forge_dagster.plan.staleness import Standing, survey
from forge_dagster.run import git
from forge_dagster.run.code import Code, released
from forge_dagster.run.mainline import choose_branches
from forge_dagster.store.ledger import Head
from forge_dagster.store.records import CORRECTIONS, PRODUCTION
from forge_dagster.store.store import CANDIDATE, Store
from forge_dagster.tables import new_id

if TYPE_CHECKING:
    from forge_dagster.compiler.plan import Plan


@dataclass(frozen=True)
class Workspace:
    """Every call looks at the files, and at the release in force, as they are then.

    `given` is code to use in place of the branch's. `closed` is as for the `Landing`. What the code
    `reviewed_against` keeps secret stays so, whatever this code declares. With a `memory`, a plan is
    compiled again only once the code or the data has changed.
    """

    root: Path
    store: Store
    given: Code | None = None
    closed: Mapping[str, str] = field(default_factory=dict)
    reviewed_against: "Plan | None" = None
    user: str | None = None
    memory: "dict[object, Plan] | None" = None
    #: The Git branch that builds production.
    mainline: str = git.MAIN

    @classmethod
    def open(cls, root: Path, branch: str | None = None) -> Self:
        """On the data branch of that name, or else on the one that follows Git's."""
        production = Store(root, site=read_site(root))
        production.require_moved()
        mainline, name = choose_branches(production, branch)
        return cls(root, production if name == PRODUCTION else production.on(name), mainline=mainline)

    def on(self, branch: str) -> Self:
        return replace(self, store=self.store.on(branch))

    @property
    def editing(self) -> Self:
        """With the working tree's code, for the commands that look at code rather than run it."""
        return replace(self, given=Code(self.root))

    @property
    def is_production(self) -> bool:
        return self.store.branch == PRODUCTION

    @property
    def person(self) -> str:
        """Who is on record for a decision or a release."""
        return self.user or git.person(self.root)

    def require_branch(self) -> None:
        """A misspelt name must not pass for a branch on which nothing differs."""
        name = self.store.branch
        if name not in (PRODUCTION, CANDIDATE) and not self.store.ledger.fork() and not git.commit_of(self.root, name):
            known = [git.MAIN, *(each.name for each in self.store.ledger.branches())]
            if choose_branches(self.store, None)[1] != name:
                raise InvalidError(f'There is no branch "{name}".', hint=suggest(name, known))

    def code(self) -> Code:
        if self.given:
            return self.given
        release = self.store.ledger.release_in_force() if self.is_production else None
        return released(self.store, release) if release else Code(self.root)

    def compile(self, thorough: bool = False, retraining: str = "") -> "Plan":
        """No outline is cached while the lock file is behind, so that the next build still writes that."""
        from forge_dagster.compiler.plan import compile_project

        code = self.code()
        other, behind = self.reviewed_against, not code.commit and self._lacks_release()
        plan = compile_project(code.folder, self.store, self.landing(), thorough, retraining, other, behind)
        if not retraining and (code.commit or not plan.lock.changed):
            self._cache(plan.outline, code)
        return plan

    def plan(self) -> "Plan":
        """For those who read or decide, and build nothing."""
        if self.memory is None:
            return self.compile()
        outline = self.cached_outline()
        key = self.store.branch, self.code().folder, self.store.ledger.last_entry()
        if not (outline and (plan := self.memory.get(key)) and plan.outline.files == outline.files):
            plan = self.compile()
            self.memory.clear()
            self.memory[key] = plan
        return plan

    def _lacks_release(self) -> bool:
        release = None if self.is_production else self.store.ledger.release_in_force()
        return release is not None and not git.contains(self.root, git.DETACHED, release.commit)

    def write_lock(self, plan: "Plan", progress: Callable[[str], None]) -> None:
        """A commit's code is never written to."""
        if (changed := plan.lock.changed) and not (code := self.code()).commit:
            draft = self.root / f"{LOCK}.{new_id()}"
            try:
                draft.write_text(plan.lock.text, encoding="utf-8", newline="\n")
                draft.replace(self.root / LOCK)
            except OSError as error:
                hint = "Run forge check where it can be written, and commit the file."
                raise InvalidError(
                    f"The file is out of date and cannot be written: {error.strerror}.", Place(LOCK), hint
                ) from None
            progress(f"wrote {LOCK} for {listed(changed, 9)}")
            self._cache(replace(plan.outline, files={**plan.outline.files, **digests(self.root, [LOCK])}), code)

    def _cache_of(self, code: Code) -> Path | None:
        """Code that is checked out for one command has none."""
        if code.release:
            return self.store.own_cache / f"outline-{code.release}.json"
        return None if code.commit else self.store.own_cache / "outline.json"

    def _cache(self, outline: Outline, code: Code) -> None:
        if path := self._cache_of(code):
            outline.save(path)

    def cached_outline(self) -> Outline | None:
        code = self.code()
        return Outline.load(path, code.folder) if (path := self._cache_of(code)) else None

    def outline(self) -> Outline:
        return self.cached_outline() or self.compile().outline

    def landing(self) -> Landing:
        return Landing(self.store, self.closed)

    def pending(self, outline: Outline) -> dict[str, list[LandingFile]]:
        return self.landing().pending_for(outline, self.store.ledger.deliveries)

    def head(self) -> Head:
        """The ledger's head for deciding what to build: it tells which tables of an earlier release are outdated."""
        head = self.store.ledger.head()
        in_force = (entry for entry in head.in_force.values() if entry.dataset in head.states)
        if earlier := [entry for entry in in_force if entry.corrections < CORRECTIONS]:
            from forge_dagster.run.corrections import examine

            examine(self.store, head, earlier)
        return head

    def standings(self, outline: Outline, head: Head) -> dict[str, Standing]:
        return survey(outline, head, self.pending(outline))
