"""What the mirror needs from an Iceberg catalog. `sql_catalog.py` and `rest_catalog.py` implement it."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from forge_dagster.store.iceberg.metadata import Commit, Identifier, Table, TableMetadata

if TYPE_CHECKING:
    import pyiceberg.catalog


class Catalog(ABC):
    """An open catalog. Methods raise whatever their database or server does."""

    @abstractmethod
    def load(self, identifier: Identifier) -> Table | None:
        """Return a table, or None if there is none. Raises ValueError if its metadata makes no sense."""

    @abstractmethod
    def create(self, identifier: Identifier, location: str | None, properties: dict[str, str]) -> Table:
        """Return a new table without columns. They follow in a commit, since a catalog would renumber their fields."""

    @abstractmethod
    def commit(self, table: Table, commit: Commit) -> TableMetadata:
        """Write a commit's files, and return the table's new metadata. Raise if it has changed since it was loaded."""

    @abstractmethod
    def drop(self, identifier: Identifier) -> None:
        """Remove a table if it exists, and leave its files."""

    @abstractmethod
    def is_reachable(self) -> bool:
        """Return whether the catalog answers at all."""

    @abstractmethod
    def open_in_pyiceberg(self) -> "pyiceberg.catalog.Catalog":
        """Return a new client of pyiceberg for the same catalog."""
