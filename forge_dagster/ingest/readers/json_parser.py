"""The values of a JSON file with their lines, read a piece at a time.

Python parses them because it can keep a number's digits as written; DuckDB would round them to a double.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from decimal import Decimal
from io import StringIO
from pathlib import Path
from typing import Any, TextIO

from forge_dagster.core.errors import ForgeError, Location
from forge_dagster.ingest.readers import limits

_SPACE = re.compile(r"\s*")
_SPLIT_IT = "Export one object for each row."


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f'the key "{key}" occurs twice')
    return row


_DECODER = json.JSONDecoder(parse_float=Decimal, parse_constant=Decimal, object_pairs_hook=_without_duplicates)


def json_values(path: Path, label: str, refuse: Callable[[ForgeError, str], None]) -> Iterator[tuple[int, Any]]:
    """Line by line where the first line is a whole object, and then `refuse` gets each bad line. Otherwise the file
    is one text.
    """
    with path.open(encoding="utf-8-sig") as file:
        lines = iter(lambda: file.readline(limits.MAX_LINE_LENGTH + 1), "")
        first = next(filter(None, map(str.strip, lines)), "")
        file.seek(0)
        if not (first.startswith("{") and first.endswith("}")):
            yield from _Text(file, label, 1).values()
            return
        for line, text in enumerate(iter(lambda: file.readline(limits.MAX_LINE_LENGTH + 1), ""), 1):
            if len(text) > limits.MAX_LINE_LENGTH:
                raise limits.too_long_error("line", Location(label, line), _SPLIT_IT)
            try:
                found = [(line, _DECODER.decode(text))]
            except (ValueError, ArithmeticError, RecursionError):
                try:
                    found = list(_Text(StringIO(text.rstrip()), label, line).values())
                except ForgeError as error:
                    refuse(error, text.rstrip())
                    continue
            yield from found


class _Text:
    """The elements of an array, or the values that follow each other. It always holds a longest row ahead."""

    def __init__(self, file: TextIO, label: str, line: int) -> None:
        self._file, self._label = file, label
        self._text, self._position, self._has_more = "", 0, True
        #: Where the text up to `_counted` ends, and how much of its first line is no longer held.
        self._line, self._counted, self._dropped = line, 0, 0

    def _location(self, position: int) -> Location:
        self._line += self._text.count("\n", self._counted, position)
        self._counted = position
        return Location(self._label, self._line)

    def _peek(self) -> str:
        """The next character that is no space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._text, self._position)
            self._position = position = space.end() if space else self._position
            if not self._has_more or len(self._text) - position > limits.MAX_LINE_LENGTH:
                return self._text[position : position + 1]
            self._location(position)
            self._dropped, more = self._column(position) - 1, self._file.read(limits.MAX_LINE_LENGTH + 1)
            self._text, self._position, self._counted, self._has_more = self._text[position:] + more, 0, 0, bool(more)

    def _column(self, position: int) -> int:
        start = self._text.rfind("\n", 0, position)
        return position - start + (self._dropped if start < 0 else 0)

    def _invalid(self, what: str, position: int) -> ForgeError:
        if self._has_more and (what.startswith("Unterminated") or position > len(self._text) - 8):
            return limits.too_long_error("row", self._location(self._position), _SPLIT_IT)
        told = f"This is not valid JSON: {what} (character {self._column(position)})."
        return ForgeError(told, self._location(position), "Mend the file.")

    def _value(self) -> tuple[int, Any]:
        start, location = self._position, self._location(self._position)
        try:
            value, self._position = _DECODER.raw_decode(self._text, start)
        except json.JSONDecodeError as error:
            raise self._invalid(error.msg, error.pos) from None
        except RecursionError:
            raise limits.too_deep_error(location) from None
        except (ValueError, ArithmeticError) as error:
            cause = str(error).partition(";")[0] if isinstance(error, ValueError) else "a number is out of range"
            raise ForgeError(f"This JSON cannot be read: {cause}.", location, "Mend the file.") from None
        if self._position - start > limits.MAX_LINE_LENGTH:
            raise limits.too_long_error("row", location, _SPLIT_IT)
        return self._line, value

    def values(self) -> Iterator[tuple[int, Any]]:
        if self._peek() != "[":
            while self._peek():
                yield self._value()
            return
        self._position += 1
        while self._peek() != "]":
            yield self._value()
            if (following := self._peek()) not in (",", "]"):
                raise self._invalid("Expecting , or ]", self._position)
            self._position += following == ","
        self._position += 1
        if self._peek():
            raise self._invalid("Text follows the array", self._position)
