"""The warehouse: the files of a store, named by paths that are relative to it.

A file is first written below `Warehouse.folder`, and then published. Once published, it never changes.
"""

import glob
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from forge_dagster.store.warehouse.disk import file_crc32, fsync_paths, parent_folders

if TYPE_CHECKING:
    import duckdb


class FileChecksum(NamedTuple):
    size: int
    crc32: int


class Warehouse:
    """A warehouse in a folder. `S3Warehouse` overrides what differs for a bucket."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        #: By path, for the files that this process or one of its workers has published.
        self.checksums: dict[str, FileChecksum] = {}

    @property
    def folder(self) -> Path:
        """The local folder in which new files are written."""
        return self._folder

    @property
    def url(self) -> str:
        """The name by which a shared ledger and a REST catalog know the warehouse."""
        return f"file://{self.folder.as_posix()}"

    @property
    def location(self) -> str:
        """The prefix of the file locations in Iceberg's metadata.

        Readers disagree on a file:// address with a character that means something in a URI: some cut it off at # or
        ?, some decode %, and others take it literally, so no escaping suits all. They agree on a plain path.
        """
        path = self.folder.as_posix()
        return path if re.search(r"[#?%\t\r\n]", path) else self.url

    def display_path(self, path: str) -> str:
        """Return a file's full path or URL, for messages."""
        return str(self.folder / path)

    def register_with_duckdb(self, connection: "duckdb.DuckDBPyConnection") -> list[str]:
        """Prepare a connection to read the warehouse. Returns the URLs that it must be allowed besides `folder`."""
        return []

    def duckdb_path(self, path: str) -> str:
        """Return what to pass to DuckDB's readers for a file. They would take * ? and [ as wildcards."""
        return glob.escape(str(self.folder / path))

    def publish(self, paths: Iterable[str]) -> dict[str, FileChecksum]:
        """Make files below `folder` durable and visible to all users of the warehouse, and return their checksums."""
        paths = list(paths)
        new_paths = [path for path in paths if path not in self.checksums]
        self._make_durable(new_paths)
        for path in new_paths:
            file = self.folder / path
            with file.open("rb") as content:
                self.checksums[path] = FileChecksum(file.stat().st_size, file_crc32(content))
        return {path: self.checksums[path] for path in paths}

    def publish_as(self, temporary: Path, path: str) -> None:
        """Rename a temporary file below `folder` to `path`, and publish it. Readers never see it half written."""
        target = self.folder / path
        target.parent.mkdir(parents=True, exist_ok=True)
        fsync_paths([temporary])
        temporary.replace(target)
        self._make_durable([path])

    def _make_durable(self, paths: list[str]) -> None:
        files = [self.folder / path for path in paths]
        fsync_paths([*files, *parent_folders(files, self.folder.parent)])

    def size(self, path: str) -> int | None:
        """Return a published file's size, or None if there is no such file."""
        file = self.folder / path
        return file.stat().st_size if file.is_file() else None

    def open(self, path: str) -> BinaryIO:
        """Open a published file for reading."""
        return (self.folder / path).open("rb")

    def fetch(self, path: str) -> Path:
        """Return a file's local path, after downloading it if needed. For a missing file, the path does not exist."""
        return self.folder / path

    def evict_local_copy(self, path: str) -> None:
        """Delete the local copy of a published file, if the warehouse keeps the original elsewhere."""
        return

    def list_files(self, below: str = "") -> Iterator[tuple[str, int]]:
        """Yield the path and size of each file below a folder of the warehouse."""
        for file in (self.folder / below).rglob("*"):
            path = file.relative_to(self.folder).as_posix()
            size = self.size(path)
            if size is not None:
                yield path, size

    def remove(self, paths: Iterable[str]) -> None:
        for path in paths:
            (self.folder / path).unlink(missing_ok=True)

    def remove_folder(self, below: str) -> None:
        shutil.rmtree(self.folder / below, ignore_errors=True)
