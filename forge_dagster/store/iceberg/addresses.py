"""Gives each Iceberg table an address that never changes, at which readers open it without a catalog.

An address is a folder in the layout of Iceberg's file-system tables, which every reader knows:

    tables/datasets/orders/metadata/v7.metadata.json     a copy of the catalog's metadata
    tables/datasets/orders/metadata/version-hint.text    the text 7

DuckDB and pyiceberg read the version that the hint names. Spark starts there, and goes on to any higher one. So each
file appears atomically, and each new version gets a higher number than all that are there.

It is not the table's location, because a REST catalog chooses that, may change it, and has its own files there.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass

from forge_dagster.store.catalog_tables import ADDRESS_FOLDER, address_path
from forge_dagster.store.iceberg.files import IcebergFiles
from forge_dagster.store.iceberg.metadata import TableMetadata

#: A reader may have read the hint just before it changed, or may keep a table open. So some old versions stay.
KEPT_VERSIONS = 10

_HINT = "version-hint.text"
_VERSION_FILE = re.compile(r"/v(\d+)\.metadata\.json$")


@dataclass(frozen=True)
class Addresses:
    """The addresses of production, or of one data branch. Only the holder of its lock may change them."""

    files: IcebergFiles
    #: The location of the warehouse, or of the branch's folder in it.
    root: str

    def publish(self, table: str, metadata: TableMetadata) -> None:
        """Make a table's address show this metadata."""
        folder = self._metadata_folder(table)
        existing = self.files.list_files(folder)
        version = max(map(_version_of, existing), default=0) + 1
        self.files.replace(f"{folder}/v{version}.metadata.json", metadata.to_json().encode())
        self.files.replace(f"{folder}/{_HINT}", str(version).encode())
        for file in existing:
            if 0 < _version_of(file) <= version - KEPT_VERSIONS:
                self.files.delete(file)

    def read(self, table: str) -> TableMetadata | None:
        """Return the metadata that a table's address shows, or None if it is missing or damaged."""
        folder = self._metadata_folder(table)
        try:
            version = int(self.files.read(f"{folder}/{_HINT}"))
            return TableMetadata.model_validate_json(self.files.read(f"{folder}/v{version}.metadata.json"))
        except (OSError, ValueError):
            return None

    def remove(self, table: str) -> None:
        self._delete(self.files.list_files(self._metadata_folder(table)))

    def remove_all_but(self, tables: Collection[str]) -> list[int]:
        """Remove the addresses of all other tables and what killed builds have left, and return the files' sizes."""
        kept_paths = {f"{address_path(table)}/metadata" for table in tables}

        def is_needed(file: str) -> bool:
            *folders, name = file.split("/")
            return "/".join(folders[-4:]) in kept_paths and (name == _HINT or _version_of(file) > 0)

        sizes = self.files.list_files(f"{self.root}/{ADDRESS_FOLDER}")
        unused = [file for file in sizes if not is_needed(file)]
        self._delete(unused)
        return [sizes[file] for file in unused]

    def _delete(self, files: Collection[str]) -> None:
        # Without a hint, Spark takes the highest version that it finds. So that one goes last.
        for file in sorted(files, key=_version_of):
            self.files.delete(file)

    def _metadata_folder(self, table: str) -> str:
        return f"{self.root}/{address_path(table)}/metadata"


def _version_of(file: str) -> int:
    """Return the number of a metadata file, or 0 for any other file."""
    match = _VERSION_FILE.search(file)
    return int(match[1]) if match else 0
