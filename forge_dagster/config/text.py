"""Reads a project's text file, however an editor saved it."""

import codecs
from pathlib import Path

from forge_dagster.core.errors import InvalidError, Location

MAX_FILE_BYTES = 4 << 20
MAX_SQL_LINES = 25_000


def read_text(root: Path, file: str) -> str:
    """The file's text with `\\n` line ends: UTF-8, UTF-16 with a byte order mark, else Windows-1252."""
    try:
        with (root / file).open("rb") as opened:
            content = opened.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidError(f"The file cannot be read: {error.strerror}.", Location(file)) from None
    if len(content) > MAX_FILE_BYTES:
        message = f"The file is larger than the limit of {MAX_FILE_BYTES >> 20} MB."
        raise InvalidError(message, Location(file), "Move its data to a lookup table, or split it.")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ("utf-16",) if wide else ("utf-8-sig", "cp1252"):
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise InvalidError("This is not a text file.", Location(file), "Save it as UTF-8.")


def read_sql(root: Path, file: str) -> str:
    text = read_text(root, file)
    if (lines := text.rstrip().count("\n") + 1) > MAX_SQL_LINES:
        message = f"The file has {lines:,} lines, and the limit for SQL is {MAX_SQL_LINES:,}."
        raise InvalidError(
            message, Location(file), "Move its data to a lookup table, or split it into several transforms."
        )
    return text
