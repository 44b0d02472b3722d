"""Reads a project's text file, however an editor saved it."""

import codecs
from pathlib import Path

from forge_dagster.errors import InvalidError, Place


def read_text(root: Path, file: str) -> str:
    """The file's text with `\\n` line ends: UTF-8, UTF-16 with a byte order mark, else Windows-1252."""
    try:
        content = (root / file).read_bytes()
    except OSError as error:
        raise InvalidError(f"The file cannot be read: {error.strerror}.", Place(file)) from None
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ("utf-16",) if wide else ("utf-8-sig", "cp1252"):
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise InvalidError("This is not a text file.", Place(file), "Save it as UTF-8.")
