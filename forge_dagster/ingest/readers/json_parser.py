"""Parses a JSON file one row at a time, and tells the line of each.

Python parses it because it can keep a number's digits as they are written. DuckDB would round them to a double.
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
from forge_dagster.ingest.readers.errors import UnreadableFileError

_SPACE = re.compile(r"\s*")
_ROW_TOO_LONG_HINT = "Export one object for each row, or say where the rows lie with read: {rows: ...}."


def _to_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return an object's members. By default the last value of a repeated key would win silently."""
    row = dict(pairs)
    if len(row) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f'the key "{key}" occurs twice')
    return row


_DECODER = json.JSONDecoder(parse_float=Decimal, parse_constant=Decimal, object_pairs_hook=_to_dict)


def parse_json(text: str) -> Any:
    """Return the value of a JSON text, with each fraction as a Decimal."""
    return _DECODER.decode(text)


def json_values(path: Path, label: str, on_bad_line: Callable[[ForgeError, str], None]) -> Iterator[tuple[int, Any]]:
    """Yield each row of a file with the line on which it starts.

    If the first line is a whole object, the file is JSON Lines. A bad line is then passed to `on_bad_line` with its
    error, and parsing goes on. Any other file is one JSON text, in which an error is final.
    """
    with path.open(encoding="utf-8-sig") as file:
        first_line = next(filter(None, map(str.strip, _bounded_lines(file))), "")
        file.seek(0)
        if first_line.startswith("{") and first_line.endswith("}"):
            yield from _json_lines(file, label, on_bad_line)
        else:
            yield from StreamParser(file, label).values()


def _bounded_lines(file: TextIO) -> Iterator[str]:
    return iter(lambda: file.readline(limits.MAX_LINE_LENGTH + 1), "")


def _json_lines(file: TextIO, label: str, on_bad_line: Callable[[ForgeError, str], None]) -> Iterator[tuple[int, Any]]:
    for line, text in enumerate(_bounded_lines(file), 1):
        if len(text) > limits.MAX_LINE_LENGTH:
            raise limits.too_long_error("line", Location(label, line), _ROW_TOO_LONG_HINT)
        try:
            values = [(line, parse_json(text))]
        except (ValueError, ArithmeticError, RecursionError):
            # The line may be blank or hold several values. If it is really bad, the slower parser explains why.
            try:
                values = list(StreamParser(StringIO(text.rstrip()), label, first_line=line).values())
            except ForgeError as error:
                on_bad_line(error, text.rstrip())
                continue
        yield from values


class StreamParser:
    """Parses the elements of one array, or values that follow each other, from a text of any size.

    It holds a window of the text. Before each value, the window reaches further ahead than the longest row that is
    allowed, or to the end of the file. So a value that runs out of the window is too long, and need not be completed.
    """

    def __init__(self, file: TextIO, label: str, first_line: int = 1) -> None:
        self._file = file
        self._label = label
        self._window = ""
        self._position = 0
        self._depth = 0
        self._file_has_more = True
        #: Line breaks are counted up to this position in the window, which lies on `_line`.
        self._counted_to = 0
        self._line = first_line
        #: How many characters of the window's first line lie before the window.
        self._dropped_characters = 0

    def values(self) -> Iterator[tuple[int, Any]]:
        if self.peek() != "[":
            while self.peek():
                yield self.parse_value()
            return
        for _ in self.indexes():
            yield self.parse_value()
        if self.peek():
            raise self._syntax_error("Text follows the array", self._position)

    def indexes(self) -> Iterator[int]:
        """Enter the array that comes next, and stop before each element for the caller to parse it."""
        return self._enter("]")

    def keys(self) -> Iterator[str]:
        """Enter the object that comes next, and stop before each value for the caller to parse it."""
        seen = set()
        for _ in self._enter("}"):
            if self.peek() != '"':
                raise self._syntax_error("Expecting a key in double quotes", self._position)
            _, key = self.parse_value()
            if key in seen:
                raise _unreadable_value_error(f'the key "{key}" occurs twice', self.location)
            seen.add(key)
            if self.peek() != ":":
                raise self._syntax_error("Expecting :", self._position)
            self._position += 1
            self.peek()
            yield key

    def skip_value(self) -> None:
        """Pass over the next value. An array may be longer than a row."""
        if self.peek() != "[":
            self.parse_value()
            return
        for _ in self.indexes():
            self.parse_value()

    @property
    def location(self) -> Location:
        return self._locate(self._position)

    def _enter(self, closing: str) -> Iterator[int]:
        self._position += 1
        self._depth += 1
        if self._depth > limits.MAX_DEPTH:
            raise limits.too_deep_error(self.location)
        index = 0
        while self.peek() != closing:
            yield index
            index += 1
            following = self.peek()
            if following == ",":
                self._position += 1
            elif following != closing:
                raise self._syntax_error(f"Expecting , or {closing}", self._position)
        self._position += 1
        self._depth -= 1

    def peek(self) -> str:
        """Skip white space, and return the next character, or "" at the end of the file."""
        while True:
            if space := _SPACE.match(self._window, self._position):
                self._position = space.end()
            if not self._file_has_more or len(self._window) - self._position > limits.MAX_LINE_LENGTH:
                return self._window[self._position : self._position + 1]
            self._move_window()

    def _move_window(self) -> None:
        """Drop what has been parsed, and read on."""
        self._locate(self._position)
        self._dropped_characters = self._column(self._position) - 1
        more = self._file.read(limits.MAX_LINE_LENGTH + 1)
        self._file_has_more = bool(more)
        self._window = self._window[self._position :] + more
        self._position = 0
        self._counted_to = 0

    def parse_value(self) -> tuple[int, Any]:
        start = self._position
        location = self._locate(start)
        try:
            value, self._position = _DECODER.raw_decode(self._window, start)
        except json.JSONDecodeError as error:
            raise self._syntax_error(error.msg, error.pos) from None
        except RecursionError:
            raise limits.too_deep_error(location) from None
        except ValueError as error:
            # After a semicolon, Python's own errors go on with advice for programmers.
            raise _unreadable_value_error(str(error).partition(";")[0], location) from None
        except ArithmeticError:
            raise _unreadable_value_error("a number is out of range", location) from None
        if self._position - start > limits.MAX_LINE_LENGTH:
            raise limits.too_long_error("row", location, _ROW_TOO_LONG_HINT)
        return self._line, value

    def _syntax_error(self, cause: str, position: int) -> ForgeError:
        # The json module reports an unterminated string at its start, and anything else near the place of the cut.
        is_cut_by_window = cause.startswith("Unterminated") or position > len(self._window) - 8
        if self._file_has_more and is_cut_by_window:
            return limits.too_long_error("row", self._locate(self._position), _ROW_TOO_LONG_HINT)
        message = f"This is not valid JSON: {cause} (character {self._column(position)})."
        return UnreadableFileError(message, self._locate(position), "Mend the file.")

    def _locate(self, position: int) -> Location:
        """Return the line of a position in the window. Positions must be asked for in ascending order."""
        self._line += self._window.count("\n", self._counted_to, position)
        self._counted_to = position
        return Location(self._label, self._line)

    def _column(self, position: int) -> int:
        line_break = self._window.rfind("\n", 0, position)
        if line_break < 0:
            return self._dropped_characters + position + 1
        return position - line_break


def _unreadable_value_error(cause: str, location: Location) -> ForgeError:
    return UnreadableFileError(f"This JSON cannot be read: {cause}.", location, "Mend the file.")
