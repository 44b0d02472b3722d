"""Getting files onto the disk for good, and telling later whether they are still the same."""

import os
import shutil
import weakref
import zlib
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import BinaryIO


def fsync_paths(paths: Iterable[Path]) -> None:
    for path in paths:
        if os.name == "posix" or path.is_file():
            descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def parent_folders(files: Iterable[Path], top: Path) -> set[Path]:
    """Those that must be flushed for new files to be found, since any folder on the way may be new too."""
    return {folder for file in files for folder in file.parents if folder.is_relative_to(top)}


def file_crc32(file: BinaryIO) -> int:
    """CRC-32, which finds damage at a fraction of a digest's cost."""
    value = 0
    while block := file.read(1 << 20):
        value = zlib.crc32(block, value)
    return value


class LazyTempFolder:
    """A temporary folder that is made when it is first needed, and goes with this object."""

    @cached_property
    def path(self) -> Path:
        folder = Path(mkdtemp(prefix="forge-")).resolve()
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return folder

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return LazyTempFolder, ()
