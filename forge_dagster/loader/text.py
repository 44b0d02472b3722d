"""Reads a project's text file, however an editor saved it."""

import codecs
from pathlib import Path

from forge_dagster.errors import InvalidError, Place

MOST_BYTES = 4 << 20
MOST_SQL_LINES = 25_000


def read_text(root: Path, file: str) -> str:
    """The file's text with `\\n` line ends: UTF-8, UTF-16 with a byte order mark, else Windows-1252."""
    try:
        with (root / file).open("rb") as opened:
            content = opened.read(MOST_BYTES + 1)
    except OSError as error:
        raise InvalidError(f"The file cannot be read: {error.strerror}.", Place(file)) from None
    if len(content) > MOST_BYTES:
        what = f"The file is larger than the limit of {MOST_BYTES >> 20} MB."
        raise InvalidError(what, Place(file), "Move its data to a lookup table, or split it.")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ("utf-16",) if wide else ("utf-8-sig", "cp1252"):
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise InvalidError("This is not a text file.", Place(file), "Save it as UTF-8.")


def read_sql(root: Path, file: str) -> str:
    text = read_text(root, file)
    if (lines := text.rstrip().count("\n") + 1) > MOST_SQL_LINES:
        what = f"The file has {lines:,} lines, and the limit for SQL is {MOST_SQL_LINES:,}."
        raise InvalidError(what, Place(file), "Move its data to a lookup table, or split it into several transforms.")
    return text
