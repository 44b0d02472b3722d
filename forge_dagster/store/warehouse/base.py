"""The files of a store, by their paths relative to it. Once published, a file never changes."""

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
    """One that is a folder. A file is written below `folder`, and then published."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        #: Of the files that this process, or one that works for it, has published.
        self.checksums: dict[str, FileChecksum] = {}

    @property
    def folder(self) -> Path:
        return self._folder

    @property
    def url(self) -> str:
        """The name by which a shared ledger and a REST catalog know the warehouse."""
        return f"file://{self.folder.as_posix()}"

    @property
    def location(self) -> str:
        """What the locations in Iceberg's metadata begin with.

        Readers disagree on a file:// address with a character that means something in a URI: some cut it off at # or
        ?, some decode %, and others take it literally, so no escaping suits all. They agree on a plain path.
        """
        path = self.folder.as_posix()
        return path if re.search(r"[#?%\t\r\n]", path) else self.url

    def display_path(self, path: str) -> str:
        """For people."""
        return str(self.folder / path)

    def register_with_duckdb(self, connection: "duckdb.DuckDBPyConnection") -> list[str]:
        """Let DuckDB read it. Returns what it must be allowed to reach besides `folder`."""
        return []

    def duckdb_path(self, path: str) -> str:
        """For DuckDB's readers, which would take * ? and [ as wildcards."""
        return glob.escape(str(self.folder / path))

    def publish(self, paths: Iterable[str]) -> dict[str, FileChecksum]:
        """Make files last, and visible to all who use the warehouse."""
        paths = list(paths)
        new = [path for path in paths if path not in self.checksums]
        self._secure(new)
        for path in new:
            with (self.folder / path).open("rb") as file:
                self.checksums[path] = FileChecksum((self.folder / path).stat().st_size, file_crc32(file))
        return {path: self.checksums[path] for path in paths}

    def publish_as(self, draft: Path, path: str) -> None:
        """Publish a file from below `folder` under a path that others may be reading."""
        target = self.folder / path
        target.parent.mkdir(parents=True, exist_ok=True)
        fsync_paths([draft])
        draft.replace(target)
        self._secure([path])

    def _secure(self, paths: list[str]) -> None:
        files = [self.folder / path for path in paths]
        fsync_paths([*files, *parent_folders(files, self.folder.parent)])

    def size(self, path: str) -> int | None:
        return (self.folder / path).stat().st_size if (self.folder / path).is_file() else None

    def open(self, path: str) -> BinaryIO:
        """The published file."""
        return (self.folder / path).open("rb")

    def fetch(self, path: str) -> Path:
        """The file on this machine. If it is missing, there is none at that path."""
        return self.folder / path

    def evict_local_copy(self, path: str) -> None:
        """Free what a published file takes up on this machine, where that is only a copy."""
        return

    def list_files(self, below: str = "") -> Iterator[tuple[str, int]]:
        """Each file's path and size."""
        for file in (self.folder / below).rglob("*"):
            if (size := self.size(path := file.relative_to(self.folder).as_posix())) is not None:
                yield path, size

    def remove(self, paths: Iterable[str]) -> None:
        for path in paths:
            (self.folder / path).unlink(missing_ok=True)

    def remove_folder(self, below: str) -> None:
        shutil.rmtree(self.folder / below, ignore_errors=True)
