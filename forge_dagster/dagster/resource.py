"""The resource through which a user's own assets read FORGE's tables."""

from datetime import date, datetime
from typing import TYPE_CHECKING

import dagster as dg

from forge_dagster.project import Project

if TYPE_CHECKING:
    import pyarrow as pa


class ForgeResource(dg.ConfigurableResource):  # type: ignore[type-arg]
    """A FORGE project. FORGE's definitions provide one under the key `forge`."""

    project_dir: str
    branch: str | None = None

    @property
    def project(self) -> Project:
        return Project.open(self.project_dir, branch=self.branch)

    def query(
        self,
        sql: str,
        valid_at: str | date | datetime | None = None,
        known_at: str | date | datetime | None = None,
        *,
        role: str | None = None,
    ) -> "pa.Table":
        """Run a SELECT or a named query over the published tables. See `Project.query`."""
        return self.project.query(sql, valid_at, known_at, role=role)
