"""What an import and a comparison report."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["converted", "changed", "left_out"]


class CannotConvertError(Exception):
    """A node has no counterpart in FORGE. The text gives the reason and a next step."""


@dataclass(frozen=True)
class NodeReport:
    """What became of one node of the dbt project."""

    #: dbt's unique_id.
    id: str
    name: str
    #: dbt's resource_type.
    kind: str
    #: `changed` means that it is imported, but may not behave as it did.
    status: Status
    #: The `notes` as one text.
    reason: str
    notes: tuple[str, ...]
    #: The dataset that it has become, or has become a part of.
    dataset: str | None


@dataclass(frozen=True)
class ImportReport:
    nodes: tuple[NodeReport, ...]
    #: The files that were written or added to.
    files: tuple[str, ...]
    #: Whether any source has to be fetched before the first build.
    needs_fetch: bool
    #: The environment variables from which the sources take the URLs of their databases.
    url_variables: tuple[str, ...]


@dataclass(frozen=True)
class TableComparison:
    dataset: str
    #: dbt's table, with its schema.
    table: str
    status: Literal["equal", "differs", "failed", "skipped"]
    reason: str = ""
    rows: int | None = None
    only_in_dbt: int = 0
    only_in_forge: int = 0


@dataclass(frozen=True)
class ComparisonReport:
    tables: tuple[TableComparison, ...]

    @property
    def ok(self) -> bool:
        return all(table.status in ("equal", "skipped") for table in self.tables)
