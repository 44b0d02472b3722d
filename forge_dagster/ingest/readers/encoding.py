"""Unpacks a file and brings its text to UTF-8, a block at a time."""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from forge_dagster.core.errors import ForgeError, Location
from forge_dagster.ingest.readers.limits import validate_unpacked_size

BLOCK_SIZE = 1 << 22
_GZIP = b"\x1f\x8b"
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_SET_IT = "Name the file's encoding with read: {encoding: ...}, or save it as UTF-8."


def first_bytes(path: Path, size: int = 8) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def read_blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(BLOCK_SIZE):
            yield block


def decompress(path: Path, label: str, folder: Path) -> Path:
    if first_bytes(path, 2) != _GZIP:
        return path
    target = folder / "unpacked"
    try:
        with path.open("rb") as file, gzip.open(file) as packed, target.open("wb") as plain:
            while block := packed.read(BLOCK_SIZE):
                plain.write(block)
                validate_unpacked_size(plain.tell(), file.tell(), label)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ForgeError(f"The gzip file is damaged: {error}.", Location(label), "Deliver it again.") from None
    return target


def header_sample(path: Path, folder: Path) -> Path:
    """Enough of a large text file to find its header in, cut at a line's end. It may be gzipped."""
    if path.stat().st_size <= BLOCK_SIZE:
        return path
    try:
        with gzip.open(path) if first_bytes(path, 2) == _GZIP else path.open("rb") as file:
            start = file.read(BLOCK_SIZE)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return path
    if b"\0" in start or (end := start.rfind(b"\n")) < BLOCK_SIZE // 2:
        return path
    (folder / "beginning").write_bytes(start[: end + 1])
    return folder / "beginning"


def to_utf8(path: Path, label: str, setting: str | None, folder: Path) -> tuple[Path, str]:
    """The file as UTF-8, perhaps with a byte order mark, and the encoding that it was in."""
    start = first_bytes(path, 4096)
    marked = next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)
    encoding = marked or setting or "utf-8"
    if start.count(b"\0") > len(start) / 10 and not encoding.startswith(("utf-16", "utf-32")):
        raise ForgeError("This is not text, or it is UTF-16 without a byte order mark.", Location(label, 1), _SET_IT)
    try:
        return _recoded(path, label, encoding, folder), encoding
    except _UndecodableError as error:
        # Text that is partly UTF-8 would turn to nonsense as Windows-1252.
        if marked or setting or any(map(_has_utf8_letters, read_blocks(path))):
            raise error from None
    return _recoded(path, label, "cp1252", folder), "cp1252"


class _UndecodableError(ForgeError):
    pass


def _has_utf8_letters(block: bytes) -> bool:
    return any("\xa0" <= char <= "\xff" or char == "€" for char in set(block.decode(errors="ignore")))


def _recoded(path: Path, label: str, encoding: str, folder: Path) -> Path:
    decoder, target, offset = codecs.getincrementaldecoder(encoding)(), folder / "utf-8", 0
    with target.open("w", encoding="utf-8", newline="") as copy:
        try:
            for block in read_blocks(path):
                text = decoder.decode(block)
                offset += len(block)
                if encoding != "utf-8":
                    copy.write(text)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            before = sum(block.count(b"\n") for block in islice(read_blocks(path), -(-offset // BLOCK_SIZE)))
            line = 1 + before + error.object[: error.start].count(b"\n")
            message = f"The byte 0x{error.object[error.start]:02x} is not valid {encoding}."
            raise _UndecodableError(message, Location(label, line), _SET_IT) from None
        except UnicodeError as error:
            raise _UndecodableError(f"This is not valid {encoding}: {error}.", Location(label, 1), _SET_IT) from None
    return path if encoding == "utf-8" else target
