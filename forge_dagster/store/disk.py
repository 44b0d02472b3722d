"""Getting files onto the disk for good, and telling later whether they are still the same."""

import os
import zlib
from collections.abc import Iterable
from pathlib import Path


def flush(paths: Iterable[Path]) -> None:
    for path in paths:
        if os.name == "posix" or path.is_file():
            descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def folders_of(files: Iterable[Path], top: Path) -> set[Path]:
    """Those that must be flushed for new files to be found, since any folder on the way may be new too."""
    return {folder for file in files for folder in file.parents if folder.is_relative_to(top)}


def checksum(path: Path) -> int:
    """CRC-32, which finds damage at a fraction of a digest's cost."""
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            value = zlib.crc32(block, value)
    return value
