"""Splits the lines of a delimited file with Python's parser, which knows the line on which each row starts."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from forge_dagster.core.errors import ForgeError, Location
from forge_dagster.ingest.readers import limits
from forge_dagster.ingest.readers.dialect import csv_reader
from forge_dagster.ingest.readers.errors import UnreadableFileError

csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE_LENGTH))


@dataclass(frozen=True)
class DelimitedFile:
    """A text file in UTF-8, and how its cells are written."""

    path: Path
    label: str
    delimiter: str
    quote: str | None
    #: Whether a space follows every delimiter of the header. It then belongs to the delimiter in all rows.
    space_after_delimiter: bool

    def lines(self) -> Iterator[str]:
        return read_lines(self.path, self.label)

    def records(self, first_line: int) -> Iterator[tuple[int, list[str]]]:
        """Yield the cells of each row from this line on, with the line on which the row starts."""
        line = first_line
        lines: Iterator[str] = islice(self.lines(), line - 1, None)
        if self.delimiter != " " and self.quote == '"':
            lines = _without_padding(lines, self.delimiter)
        reader = csv_reader(lines, self.delimiter, self.quote, skip_spaces=self.space_after_delimiter, strict=True)
        try:
            for cells in reader:
                yield line, cells
                line = first_line + reader.line_num
        except csv.Error as error:
            raise _explain_csv_error(error, Location(self.label, line)) from None


def read_lines(path: Path, label: str) -> Iterator[str]:
    """Yield each line with its line end, and raise at one that is too long to hold in memory."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        for number, line in enumerate(iter(lambda: file.readline(limits.MAX_LINE_LENGTH + 1), ""), 1):
            if len(line) > limits.MAX_LINE_LENGTH:
                raise limits.too_long_error("line", Location(label, number))
            yield line


def last_line_of(line: int, cells: list[str]) -> int:
    """Return the line on which a row ends."""
    return line + len(re.findall(r"\r\n?|\n", ",".join(cells)))


def _explain_csv_error(error: csv.Error, location: Location) -> ForgeError:
    # The csv module has one class for all of its errors, so only their texts tell them apart.
    if "field limit" in str(error):
        return limits.too_long_error("cell", location)
    is_unclosed = "end of data" in str(error)
    message = "A quote opens here and never closes." if is_unclosed else "Text follows a closing quote."
    hint = "Put the whole cell in quotes and double those inside it, or set read: {quote: none} if none is quoted."
    return UnreadableFileError(message, location, hint)


def _without_padding(lines: Iterator[str], delimiter: str) -> Iterator[str]:
    """Drop the spaces around quoted cells, as in `1, "a, b"`, on lines that hold a whole row."""
    escaped = re.escape(delimiter)
    # The first group is a quoted cell without its padding, and the second any other cell.
    cell = re.compile(rf' *("(?:[^"]|"")*") *(?={escaped}|[\r\n]|$)|([^{escaped}]+)')
    is_inside_quotes = False
    for line in lines:
        if line.count('"') % 2:
            is_inside_quotes = not is_inside_quotes
        elif not is_inside_quotes and (' "' in line or '" ' in line):
            line = cell.sub(lambda match: match[1] or match[2], line)
        yield line
