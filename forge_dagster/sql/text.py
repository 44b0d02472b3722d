"""Edits the text of a user's SQL in place, so that every line keeps its number in error messages.

Offsets count bytes, as DuckDB's do.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import duckdb

from forge_dagster.core.errors import Location
from forge_dagster.core.quoting import literal


def tokens(text: str) -> list[tuple[int, str]]:
    """Return the offset and text of each token, without comments and with keywords in lower case."""
    content, starts = text.encode(), duckdb.tokenize(text)
    ends = [start for start, _ in starts[1:]] + [len(content)]
    found = []
    for (start, kind), end in zip(starts, ends, strict=False):
        token = content[start:end].decode().strip()
        if kind.name != "comment":
            found.append((start, token.lower() if kind.name == "keyword" else token))
    return found


def splice(text: str, edits: Mapping[int, tuple[int, str]]) -> str:
    """Apply edits to a text. `edits` maps an offset to how many bytes to remove there, and what to insert."""
    content, pieces, end = text.encode(), [], 0
    for start, (length, replacement) in sorted(edits.items()):
        pieces += [content[end:start], replacement.encode()]
        end = start + length
    return b"".join([*pieces, content[end:]]).decode()


def find_parameters(text: str) -> Iterator[tuple[int, str]]:
    """Yield the offset and name of each `$name` that is outside strings and comments."""
    if "$" not in text:
        return
    content = text.encode()
    for start, token in tokens(text):
        if token.startswith("$"):
            # The tokenizer may split the name from its $, so read on in the text. No name is as long as this.
            following = content[start : start + 1000].decode(errors="ignore")
            if name := re.match(r"\$(\w+)(?![\w$])", following):
                yield start, name[1]


def replace_parameters(text: str, sql_for: Callable[[str], str]) -> str:
    """Replace each `$name` by the SQL that `sql_for` returns for the name."""
    return splice(text, {start: (1 + len(name.encode()), sql_for(name)) for start, name in find_parameters(text)})


def fill_parameters(text: str, parameters: Mapping[str, Any]) -> str:
    """Replace each parameter by its value: `WHERE country = $home` becomes `WHERE country = 'DE'`."""
    return replace_parameters(text, lambda name: literal(parameters[name]))


def location_at(start: Location, text: str, offset: int) -> Location:
    """Return the file and line of an offset into a text that begins at `start`."""
    return location_of_line(start, line_at(text, offset))


def line_at(text: str, offset: int) -> int:
    """Return the line, counted from 1, on which an offset lies."""
    return text.encode()[:offset].count(b"\n") + 1


def location_of_line(start: Location, line: int) -> Location:
    """Return the file and line of a line, counted from 1, of a text that begins at `start`."""
    return Location(start.file, (start.line or 1) + line - 1)
