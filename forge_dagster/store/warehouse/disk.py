"""Helpers for local files: making them survive a crash, checksums, and a temporary folder."""

import os
import shutil
import weakref
import zlib
from collections.abc import Iterable
from pathlib import Path
from tempfile import mkdtemp
from typing import BinaryIO

from forge_dagster.core.caching import cached_property


def fsync_paths(paths: Iterable[Path]) -> None:
    """Wait until these files and folders are on the disk. Windows cannot do that for a folder, so it is skipped."""
    is_posix = os.name == "posix"
    for path in paths:
        if is_posix or path.is_file():
            descriptor = os.open(path, os.O_RDONLY if is_posix else os.O_RDWR)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def parent_folders(files: Iterable[Path], top: Path) -> set[Path]:
    """Return every folder on the way from `top` to these files. Any of them may be new, and then needs an fsync."""
    folders: set[Path] = set()
    for file in files:
        below_top = len(file.parts) - len(top.parts)
        if file.parts[: len(top.parts)] == top.parts:
            folders.update(file.parents[:below_top])
    return folders


def file_crc32(file: BinaryIO) -> int:
    """Return the CRC-32 of an open file. It finds damage at a fraction of the cost of SHA-256."""
    value = 0
    while block := file.read(1 << 20):
        value = zlib.crc32(block, value)
    return value


class LazyTempFolder:
    """A temporary folder that is created on first use, and deleted with this object."""

    @cached_property
    def path(self) -> Path:
        folder = Path(mkdtemp(prefix="forge-")).resolve()
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return folder

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickle without the path, so that another process gets a folder of its own."""
        return LazyTempFolder, ()
