"""Brings a text file to UTF-8 in bounded memory, since DuckDB and the readers take nothing else.

ASCII looks the same in UTF-8 and Windows-1252, so the encoding is detected on the first line with any other byte,
however late that comes. The rest of the file is then held to it: a later byte that does not fit is an error with its
line, and no reason to read everything before it differently.
"""

import codecs
import re
from itertools import islice
from pathlib import Path

from forge_dagster.core.encoding import detect_encoding
from forge_dagster.core.errors import Location
from forge_dagster.ingest.readers.compression import BLOCK_SIZE, first_bytes, read_blocks
from forge_dagster.ingest.readers.errors import UnreadableFileError

_NON_ASCII = bytes(range(0x80, 0x100))
_MAX_SAMPLE_BYTES = 64 << 10
#: A Western letter or the euro sign in UTF-8. Windows-1252 would read "ü" as "Ã¼" without complaint.
_UTF8_LETTER = re.compile(rb"\xc2[\xa0-\xbf]|\xc3[\x80-\xbf]|\xe2\x82\xac")
_HINT = "Name the file's encoding with read: {encoding: ...}, or save it as UTF-8."


def to_utf8(path: Path, label: str, known_encoding: str | None, folder: Path) -> tuple[Path, str]:
    """Return the file in UTF-8, perhaps with a byte order mark, and the encoding that it was in.

    `known_encoding` is the one that is set, or recorded with the delivery. Only a byte order mark overrules it.
    """
    sample = _first_non_ascii_line(path)
    encoding, has_byte_order_mark = detect_encoding(sample)
    if known_encoding and not has_byte_order_mark:
        encoding = known_encoding
    _require_text(path, label, encoding)
    if encoding == "utf-8" and not sample:
        # All of it is ASCII, so there is nothing left to check.
        return path, encoding
    if encoding == "cp1252" and not known_encoding:
        _refuse_mixed_text(path, label)
    return _transcode(path, label, encoding, folder), encoding


def _first_non_ascii_line(path: Path) -> bytes:
    """Return the file from just before its first non-ASCII byte to the end of that line, in whole characters."""
    offset = _first_non_ascii_offset(path)
    if offset is None:
        return b""
    # With some bytes before it, only the start of the file can look like a byte order mark.
    lead = min(offset, 4)
    with path.open("rb") as file:
        file.seek(offset - lead)
        sample = file.read(lead) + file.readline(_MAX_SAMPLE_BYTES)
        if sample.endswith(b"\n"):
            # In UTF-16 and UTF-32 this byte is only a part of a character. The next byte and zeros complete that.
            if b"\0" in sample:
                sample += file.read(len(sample) % 2)
            return sample + bytes(-len(sample) % 4)
    if len(sample) - lead == _MAX_SAMPLE_BYTES:
        return sample.rstrip(_NON_ASCII)
    return sample


def _first_non_ascii_offset(path: Path) -> int | None:
    for index, block in enumerate(read_blocks(path)):
        # The first test is many times faster than the search.
        if not block.isascii() and (match := re.search(rb"[\x80-\xff]", block)):
            return index * BLOCK_SIZE + match.start()
    return None


def _require_text(path: Path, label: str, encoding: str) -> None:
    """Raise if the file is full of zero bytes that its encoding does not explain."""
    start = first_bytes(path, 4096)
    if start.count(b"\0") > len(start) / 10 and not encoding.startswith(("utf-16", "utf-32")):
        message = "This is not text, or it is UTF-16 without a byte order mark."
        raise UnreadableFileError(message, Location(label, 1), _HINT)


def _refuse_mixed_text(path: Path, label: str) -> None:
    """Raise if a file in Windows-1252 has parts in UTF-8, as when two exports have been joined."""
    line = 1
    for block in read_blocks(path):
        if match := _UTF8_LETTER.search(block):
            line += block.count(b"\n", 0, match.start())
            message = "This line is in UTF-8, but an earlier one is in Windows-1252."
            raise UnreadableFileError(message, Location(label, line), _HINT)
        line += block.count(b"\n")


def _transcode(path: Path, label: str, encoding: str, folder: Path) -> Path:
    """Decode every byte of the file, and return a copy in UTF-8. A file in UTF-8 is only checked."""
    decoder = codecs.getincrementaldecoder(encoding)()
    needs_copy = encoding != "utf-8"
    target = folder / "utf-8"
    decoded_blocks = 0
    with target.open("w", encoding="utf-8", newline="") as copy:
        try:
            for block in read_blocks(path):
                text = decoder.decode(block)
                decoded_blocks += 1
                if needs_copy:
                    copy.write(text)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            lines_before = sum(block.count(b"\n") for block in islice(read_blocks(path), decoded_blocks))
            line = 1 + lines_before + error.object[: error.start].count(b"\n")
            message = f"The byte 0x{error.object[error.start]:02x} is not valid {encoding}."
            raise UnreadableFileError(message, Location(label, line), _HINT) from None
        except UnicodeError as error:
            raise UnreadableFileError(f"This is not valid {encoding}: {error}.", Location(label, 1), _HINT) from None
    return target if needs_copy else path
