"""A project's folder together with its store."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from forge_dagster.errors import InvalidError, Place, listed
from forge_dagster.plan.files import LOCK
from forge_dagster.plan.landing import Landing, LandingFile
from forge_dagster.plan.outline import Outline, digests
from forge_dagster.plan.staleness import Standing, survey
from forge_dagster.store.ledger import Head
from forge_dagster.store.store import Store
from forge_dagster.tables import new_id

if TYPE_CHECKING:
    from forge_dagster.compiler.plan import Plan


class Workspace:
    """Every call looks at the files as they are then."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.store = Store(root)
        self._cached_outline = self.store.cache / "outline.json"

    def compile(self, thorough: bool = False) -> "Plan":
        """No outline is cached while the lock file is behind, so that the next build still writes that."""
        from forge_dagster.compiler.plan import compile_project

        plan = compile_project(self.root, self.store, thorough)
        if not plan.lock.changed:
            plan.outline.save(self._cached_outline)
        return plan

    def write_lock(self, plan: "Plan", progress: Callable[[str], None]) -> None:
        if changed := plan.lock.changed:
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
            replace(plan.outline, files={**plan.outline.files, **digests(self.root, [LOCK])}).save(self._cached_outline)

    def cached_outline(self) -> Outline | None:
        return Outline.load(self._cached_outline, self.root)

    def outline(self) -> Outline:
        return self.cached_outline() or self.compile().outline

    def landing(self) -> Landing:
        return Landing(self.root, self.store.cache / "landing.json")

    def pending(self, outline: Outline) -> dict[str, list[LandingFile]]:
        return self.landing().pending_for(outline, self.store.ledger.deliveries)

    def standings(self, outline: Outline, head: Head) -> dict[str, Standing]:
        return survey(outline, head, self.pending(outline))
