"""Tells in which encoding a text is written. Data files and project files both ask here."""

import codecs
from typing import NamedTuple

#: What Western editors and spreadsheets write. UTF-16 and UTF-32 are only recognised by their byte order marks.
_CANDIDATES = ["utf_8", "utf_16", "utf_32", "cp1252"]


class DetectedEncoding(NamedTuple):
    #: Python's name for the codec, such as "utf-8".
    name: str
    has_byte_order_mark: bool = False


def detect_encoding(content: bytes) -> DetectedEncoding:
    """Return the encoding of a text. If none fits it is UTF-8, so that decoding fails at the byte that is at fault."""
    if content.isascii():
        # This keeps the import off a build with nothing to do.
        return DetectedEncoding("utf-8")
    from charset_normalizer import from_bytes

    # One empty chunk switches off the library's scores for natural language, which misjudge short texts and tables of
    # codes. What remains is whether the bytes are valid, with UTF-8 before Windows-1252.
    match = from_bytes(content, cp_isolation=_CANDIDATES, steps=1, chunk_size=0, preemptive_behaviour=False).best()
    if match is None:
        return DetectedEncoding("utf-8")
    return DetectedEncoding(codecs.lookup(match.encoding).name, match.bom)
