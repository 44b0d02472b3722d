"""Landing files on this machine."""

import os
import stat
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from forge_dagster.core.digest import file_digest
from forge_dagster.core.project_files import read_cache, write_cache
from forge_dagster.ingest.landing.connector import Connector
from forge_dagster.ingest.landing.patterns import matching_files
from forge_dagster.pipeline.landing_file import LandingFile
from forge_dagster.store.store import Store

_SECOND_NS = 10**9
#: The longest tick of a file system's clock, for those that record fractions of a second and those that do not.
_FINE_TICK_NS = 20_000_000
_COARSE_TICK_NS = 2 * _SECOND_NS
#: Sources that are built side by side add their digests to the same file.
_CACHE_LOCK = threading.Lock()


class FolderConnector(Connector):
    """Reads files in place. A path is absolute, or relative to the project.

    A file's signature is its size, times and inode. Its digest is cached under that, so an untouched file is not read.
    """

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._cache_file = store.cache_folder / "landing.json"
        #: The signature and the digest of each path.
        self._digests: dict[str, list[str]] = read_cache(self._cache_file) or {}
        self._unsaved_digests: dict[str, list[str]] = {}
        #: The files that were open for writing at the last look, and when that began.
        self._open_paths: set[str] = set()
        self._looked_at_ns = 0

    def handles(self, path: str) -> bool:
        return True

    def list_files(self, pattern: str) -> list[LandingFile]:
        return [file for path in matching_files(self._store.root, pattern) if (file := self.find(path))]

    def find(self, path: str) -> LandingFile | None:
        try:
            status = (self._store.root / path).stat()
        except FileNotFoundError:
            return None
        return LandingFile(
            path,
            signature=f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}",
            signature_is_reliable=time.time_ns() - status.st_ctime_ns > _tick_ns(status.st_ctime_ns),
            modified_ns=status.st_mtime_ns,
            changed_ns=status.st_ctime_ns,
        )

    def fetch(self, file: LandingFile, header_only: bool) -> Path:
        return self._store.root / file.path

    def content_digest(self, file: LandingFile) -> str | None:
        signature, sha256 = self._digests.get(file.path, ("", ""))
        if signature == file.signature:
            return sha256
        try:
            sha256 = file_digest(self._store.root / file.path)
        except OSError:
            return None
        self.remember_digest(file, sha256)
        return sha256

    def remember_digest(self, file: LandingFile, sha256: str) -> None:
        if file.signature_is_reliable:
            self._digests[file.path] = self._unsaved_digests[file.path] = [file.signature, sha256]

    def save_digests(self) -> None:
        if self._unsaved_digests:
            with _CACHE_LOCK:
                write_cache(self._cache_file, (read_cache(self._cache_file) or {}) | self._unsaved_digests)
            self._unsaved_digests = {}

    def still_being_written(self, files: Sequence[LandingFile]) -> list[LandingFile]:
        real_paths = {file: os.path.realpath(self._store.root / file.path) for file in files}
        # Looking is slow where many files are open. A file that was closed then, and has not changed since, is whole.
        if any(
            path in self._open_paths or file.changed_ns > self._looked_at_ns - _tick_ns(file.changed_ns)
            for file, path in real_paths.items()
        ):
            self._looked_at_ns = time.time_ns()
            self._open_paths = _files_open_for_writing()
        return [file for file, path in real_paths.items() if path in self._open_paths]

    def is_unchanged(self, file: LandingFile) -> bool:
        current = self.find(file.path)
        return current is not None and current.signature == file.signature


def _tick_ns(file_time_ns: int) -> int:
    """Return the tick of the file system's clock. A second write within one would leave a file's times as they are."""
    return _FINE_TICK_NS if file_time_ns % _SECOND_NS else _COARSE_TICK_NS


def _files_open_for_writing() -> set[str]:
    """Return the real paths of the files that are open for writing.

    Only Linux tells this, and only for the processes that the user may see.
    """
    paths = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError), os.scandir(process / "fd") as descriptors:
            for link in descriptors:
                with suppress(OSError):
                    # The permissions of the link show the mode in which the file was opened.
                    if link.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                        paths.add(str(Path(link).readlink()))
    return paths
