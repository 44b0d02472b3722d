"""A project's folder together with its store."""

from pathlib import Path
from typing import TYPE_CHECKING

from forge_dagster.plan.landing import Landing, LandingFile
from forge_dagster.plan.outline import Outline
from forge_dagster.plan.staleness import Standing, survey
from forge_dagster.store.ledger import Head
from forge_dagster.store.store import Store

if TYPE_CHECKING:
    from forge_dagster.compiler.plan import Plan


class Workspace:
    """Every call looks at the files as they are then."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.store = Store(root)
        self._cached_outline = self.store.cache / "outline.json"

    def compile(self, thorough: bool = False) -> "Plan":
        from forge_dagster.compiler.plan import compile_project

        plan = compile_project(self.root, self.store, thorough)
        plan.outline.save(self._cached_outline)
        return plan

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
