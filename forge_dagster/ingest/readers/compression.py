"""Reads a file's bytes a block at a time, and unpacks it if it is gzipped."""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path

from forge_dagster.core.errors import Location
from forge_dagster.ingest.readers.errors import UnreadableFileError
from forge_dagster.ingest.readers.limits import validate_unpacked_size

BLOCK_SIZE = 4 << 20
_GZIP_SIGNATURE = b"\x1f\x8b"
_GZIP_ERRORS = (gzip.BadGzipFile, EOFError, zlib.error)


def first_bytes(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def read_blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(BLOCK_SIZE):
            yield block


def decompress(path: Path, label: str, folder: Path) -> Path:
    """Return an unpacked copy in `folder` if the file is gzipped, and otherwise the file itself."""
    if not _is_gzipped(path):
        return path
    target = folder / "unpacked"
    try:
        with path.open("rb") as packed, gzip.open(packed) as content, target.open("wb") as copy:
            while block := content.read(BLOCK_SIZE):
                copy.write(block)
                validate_unpacked_size(copy.tell(), packed.tell(), label)
    except _GZIP_ERRORS as error:
        raise UnreadableFileError(f"The gzip file is damaged: {error}.", Location(label), "Deliver it again.") from None
    return target


def header_sample(path: Path, folder: Path) -> Path:
    """Return a copy of the first lines of a large text file, which is enough to find its header. It may be gzipped.

    Where that is not safe, return the file itself. Reading all of it then finds whatever is wrong.
    """
    if path.stat().st_size <= BLOCK_SIZE:
        return path
    try:
        with gzip.open(path) if _is_gzipped(path) else path.open("rb") as file:
            start = file.read(BLOCK_SIZE)
    except _GZIP_ERRORS:
        return path
    last_line_end = start.rfind(b"\n")
    # Zero bytes mean UTF-16, where a cut after that byte would split a character.
    if b"\0" in start or last_line_end < BLOCK_SIZE // 2:
        return path
    sample = folder / "first-lines"
    sample.write_bytes(start[: last_line_end + 1])
    return sample


def _is_gzipped(path: Path) -> bool:
    return first_bytes(path, len(_GZIP_SIGNATURE)) == _GZIP_SIGNATURE
