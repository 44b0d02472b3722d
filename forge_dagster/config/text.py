"""Reads a project's text files, however an editor has saved them."""

from pathlib import Path

from forge_dagster.core.encoding import detect_encoding
from forge_dagster.core.errors import ErrorCode, InvalidError, Location

MAX_FILE_BYTES = 4 << 20
MAX_SQL_LINES = 25_000


def read_text(root: Path, file: str) -> str:
    """Return a file's text with `\\n` line ends and without a byte order mark."""
    content = _read_bytes(root, file)
    try:
        text = content.decode(detect_encoding(content).name)
    except UnicodeDecodeError:
        raise _not_text_error(file) from None
    if "\0" in text:
        raise _not_text_error(file)
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_sql(root: Path, file: str) -> str:
    """Return the text of an SQL file, which has a limit on its lines as well."""
    text = read_text(root, file)
    lines = text.rstrip().count("\n") + 1
    if lines > MAX_SQL_LINES:
        raise InvalidError(
            f"The file has {lines:,} lines, and the limit for SQL is {MAX_SQL_LINES:,}.",
            Location(file),
            "Move its data to a lookup table, or split it into several transforms.",
            code=ErrorCode.LIMIT_EXCEEDED,
            fields={"limit": MAX_SQL_LINES},
        )
    return text


def _read_bytes(root: Path, file: str) -> bytes:
    try:
        with (root / file).open("rb") as opened:
            content = opened.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        message = f"The file cannot be read: {error.strerror}."
        raise InvalidError(message, Location(file), code=ErrorCode.UNREADABLE_FILE) from None
    if len(content) > MAX_FILE_BYTES:
        raise InvalidError(
            f"The file is larger than the limit of {MAX_FILE_BYTES >> 20} MB.",
            Location(file),
            "Move its data to a lookup table, or split it.",
            code=ErrorCode.LIMIT_EXCEEDED,
            fields={"limit": MAX_FILE_BYTES},
        )
    return content


def _not_text_error(file: str) -> InvalidError:
    return InvalidError("This is not a text file.", Location(file), "Save it as UTF-8.", code=ErrorCode.UNREADABLE_FILE)
