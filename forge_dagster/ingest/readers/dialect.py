"""Finds the delimiter and the header of a delimited file.

It looks at the first lines. The rest of the file is then held to the result, so a wrong one is an error.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.core.errors import ForgeError, Location

if TYPE_CHECKING:
    from _csv import Reader

DELIMITERS = ("\t", ",", ";", "|")
MOST_TITLE_LINES, SAMPLE_LINES = 50, 200
_VALUE = re.compile(r"\s*[-+(]?\d[\d\s.,:/-]*\)?\s*")


@dataclass(frozen=True)
class Dialect:
    """`spaced` says that a space follows every delimiter of the header, and so belongs to the delimiter."""

    delimiter: str
    header_line: int
    space_after_delimiter: bool
    quote: str | None


@dataclass(frozen=True)
class _Record:
    line: int
    cells: list[str]
    after_gap: bool
    #: Whether a space follows the delimiter, as a comma has in a sentence.
    prose: bool

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def has_values(self) -> bool:
        return any(_VALUE.fullmatch(cell) for cell in self.cells)

    def named(self, declared: Collection[str]) -> int:
        return len({cell.strip().lower() for cell in self.cells} & set(declared))


@dataclass(frozen=True)
class _Table:
    """How the lines look under one delimiter. `fit` is the share of rows that are as wide as the header."""

    delimiter: str
    titles: list[_Record]
    header: _Record
    body: list[_Record]

    @property
    def fit(self) -> float:
        width = len(self.header.cells)
        fitting = [len(row.cells) >= width and not "".join(row.cells[width:]).strip() for row in self.body]
        return sum(fitting) / len(fitting) if fitting else 1.0


def csv_reader(lines: Iterable[str], delimiter: str, quote: str | None, spaced: bool, strict: bool = False) -> "Reader":
    quoting: Any = csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE
    return csv.reader(
        lines, delimiter=delimiter, quotechar=quote, quoting=quoting, skipinitialspace=spaced, strict=strict
    )


def detect_dialect(
    lines: Sequence[str], label: str, declared: Collection[str], settings: ReadSettings
) -> Dialect | None:
    """None if the lines hold nothing. `declared` holds the names of the declared columns, in lower case."""
    delimiter, header_line = settings.delimiter, settings.header_line
    start, quote = header_line or 1, None if settings.quote == "none" else settings.quote
    if lines and (announced := re.fullmatch(r'"?sep=(.)"?[,;\t]*\s*', lines[0], re.IGNORECASE)):
        delimiter, start = delimiter or announced[1], max(start, 2)
    found = (_table(lines, start, each, quote, declared, bool(header_line)) for each in delimiter or DELIMITERS)
    tables = [table for table in found if table]
    if not tables:
        return None
    best = tables[0] if delimiter else _choose(tables, declared, label)
    header = lines[best.header.line - 1]
    spaced = 0 < header.count(best.delimiter) == header.count(f"{best.delimiter} ")
    return Dialect(best.delimiter, best.header.line, spaced, quote)


def _table(
    lines: Sequence[str], start: int, delimiter: str, quote: str | None, declared: Collection[str], fixed: bool
) -> _Table | None:
    reader = csv_reader(lines[start - 1 :], delimiter, quote, spaced=delimiter != " ")
    records, line, gap = [], start, False
    for cells in reader:
        if blank := not "".join(cells).strip():
            gap = blank
        else:
            records.append(_Record(line, cells, gap, f"{delimiter} " in lines[line - 1]))
            gap = False
        line = start + reader.line_num
    if not records:
        return None
    index = 0 if fixed else _header_index(records, declared)
    return _Table(delimiter, records[:index], records[index], records[index + 1 :])


def _header_index(records: list[_Record], declared: Collection[str]) -> int:
    top = records[:MOST_TITLE_LINES]
    named = max(range(len(top)), key=lambda index: (top[index].named(declared), -index))
    if top[named].named(declared) > 1 or (top[named].named(declared) and not top[named].has_values):
        return named
    width = Counter(len(record.cells) for record in reversed(records)).most_common(1)[0][0]
    used = max(record.filled for record in records if len(record.cells) == width)
    # A title has one cell, though a spreadsheet pads it. A header may leave its first cell empty.
    wide = (i for i, r in enumerate(top) if r.filled > 1 or (len(r.cells) == 2 and not r.cells[0] and i == 0))
    first = next(wide, 0)
    if first and top[first].has_values and not top[first].after_gap and len(top[first].cells) <= len(top[0].cells):
        return 0
    for index, record in enumerate(top[first + 1 :], first + 1):
        if len(record.cells) == width and record.filled >= used:
            return index if _is_title(top[first], record, records[index + 1 : index + 3], used) else first
    return first


def _is_title(line: _Record, below: _Record, rows: list[_Record], used: int) -> bool:
    """Whether a line of several cells is a title above the header `below`, and not itself the header."""
    if below.has_values:
        return False
    if len(line.cells) != len(below.cells):
        return below.after_gap or any(row.has_values for row in rows)
    return below.after_gap and (line.filled < used - 1 or line.prose > below.prose)


def _choose(tables: list[_Table], declared: Collection[str], label: str) -> _Table:
    fitting = [table for table in tables if _is_table(table, declared)]
    if not fitting:
        # One column: any delimiter that the file does not hold outside quotes will do.
        single = (t for t in tables if all(len(row.cells) == 1 for row in (t.header, *t.body)))
        table = next(single, tables[0])
        if table.header.named(declared):
            return table
        records = [*table.titles, table.header, *table.body]
        first, rest = records[0], records[1:]
        if rest and rest[0].after_gap and not rest[0].has_values and " " in ",".join(first.cells).strip():
            raise _unclear_header(first, rest[0], label)
        return _Table(table.delimiter, [], first, [])

    def merit(table: _Table) -> tuple[int, bool, bool, int, bool]:
        unquoted = not any('"' in cell for cell in table.header.cells)
        return table.header.named(declared), table.fit > 0.9, unquoted, -table.header.line, table.delimiter == "\t"

    best, *others = sorted(fitting, key=merit, reverse=True)
    location = Location(label, best.header.line)
    if others and merit(others[0]) == merit(best):
        message = f'Both "{best.delimiter}" and "{others[0].delimiter}" split this file into columns.'
        raise ForgeError(message, location, f'Say which is meant, as in read: {{delimiter: "{best.delimiter}"}}.')
    if best.titles and not best.header.named(declared) and _may_be_one_column(best):
        raise _unclear_header(best.titles[0], best.header, label)
    return best


def _may_be_one_column(table: _Table) -> bool:
    """Whether what was taken for a title may be the header of a column whose values hold the delimiter."""
    if any(title.filled > 1 for title in table.titles):
        return False
    is_word = all(" " not in title.cells[0].strip() for title in table.titles)
    if not table.body or table.header.after_gap:
        return is_word and not table.body
    return (is_word or table.header.prose) and not any(row.has_values for row in table.body)


def _unclear_header(upper: _Record, lower: _Record, label: str) -> ForgeError:
    message = f'This line is either the header below a title, or a row below the header "{upper.cells[0]}".'
    hint = f"Say which with read: {{header_line: {lower.line}}} or {{header_line: {upper.line}}}."
    return ForgeError(message, Location(label, lower.line), hint)


def _is_table(table: _Table, declared: Collection[str]) -> bool:
    if len(table.header.cells) < 2:
        return False
    if not table.titles or table.header.named(declared):
        return True
    if all(_VALUE.fullmatch(cell) for cell in table.header.cells):
        return False
    padded = all(len(title.cells) == len(table.header.cells) for title in table.titles)
    apart = table.header.after_gap or padded
    return apart or (bool(table.body) and table.fit > 0.5 and not table.header.has_values)
