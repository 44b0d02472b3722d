"""Finds the delimiter and the header of a delimited file.

The first lines are split with each delimiter in turn. Each split is a *candidate*: some titles, a header and a body.

    Sales report, March      a title
                             a gap
    id;city;amount           the header
    1;Bonn;7,25              the body

Names of declared columns point to the header if the file has any. Otherwise the shape of the lines does: titles have
fewer cells than the body, and a header holds no numbers or dates. The candidate that looks most like a table wins.
Where two readings are equally good, the file is refused with the setting that decides between them.

The rest of the file is then held to the result, so a wrong one is an error and does not lose rows silently.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.core.errors import ForgeError, Location
from forge_dagster.ingest.readers.errors import UnreadableFileError

if TYPE_CHECKING:
    from _csv import Reader

SAMPLE_LINES = 200
_DELIMITERS = ("\t", ",", ";", "|")
_MAX_TITLE_LINES = 50
_NUMBER_OR_DATE = re.compile(r"\s*[-+(]?\d[\d\s.,:/-]*\)?\s*")
#: The first line with which some programs tell Excel the delimiter.
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)


@dataclass(frozen=True)
class Dialect:
    """How a delimited file is laid out."""

    delimiter: str
    header_line: int
    #: Whether a space follows every delimiter of the header. It then belongs to the delimiter in all rows.
    space_after_delimiter: bool
    quote: str | None


@dataclass(frozen=True)
class _Row:
    """A row of the sample that is not blank."""

    line: int
    cells: list[str]
    #: Whether a blank row comes directly before it.
    after_gap: bool
    #: Whether a space follows a delimiter, as after a comma in a sentence.
    looks_like_prose: bool

    @property
    def width(self) -> int:
        return len(self.cells)

    @property
    def filled_count(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def has_values(self) -> bool:
        """Whether a cell is a number or a date, which a header seldom has."""
        return any(_NUMBER_OR_DATE.fullmatch(cell) for cell in self.cells)

    def count_hints(self, hints: Collection[str]) -> int:
        """Return how many of the expected column names it holds."""
        return len({cell.strip().lower() for cell in self.cells} & set(hints))


@dataclass(frozen=True)
class _Candidate:
    """How the sample looks under one delimiter."""

    delimiter: str
    titles: list[_Row]
    header: _Row
    body: list[_Row]

    @property
    def fitting_share(self) -> float:
        """The share of the body's rows that are as wide as the header, apart from empty cells at their ends."""
        width = self.header.width
        fits = [row.width >= width and not "".join(row.cells[width:]).strip() for row in self.body]
        return sum(fits) / len(fits) if fits else 1.0


class _Score(NamedTuple):
    """Ranks candidates. An earlier field outweighs all later ones, and more is better."""

    hints_in_header: int
    most_rows_fit: bool
    #: A quote that is left in a cell means that the line was split in the wrong places.
    header_has_no_quotes: bool
    minus_header_line: int
    #: Tabs seldom occur inside values.
    is_tab: bool


def csv_reader(
    lines: Iterable[str], delimiter: str, quote: str | None, *, skip_spaces: bool, strict: bool = False
) -> "Reader":
    quoting: Any = csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE
    return csv.reader(
        lines, delimiter=delimiter, quotechar=quote, quoting=quoting, skipinitialspace=skip_spaces, strict=strict
    )


def detect_dialect(lines: Sequence[str], label: str, hints: Collection[str], settings: ReadSettings) -> Dialect | None:
    """Return the dialect of a file with these first lines, or None if they are all blank.

    `hints` holds the names of the expected columns, in lower case. What the settings say is not detected.
    """
    given_delimiter = settings.delimiter
    first_line = settings.header_line or 1
    quote = None if settings.quote == "none" else settings.quote
    if lines and (sep_line := _SEP_LINE.fullmatch(lines[0])):
        given_delimiter = given_delimiter or sep_line[1]
        first_line = max(first_line, 2)

    candidates = []
    for delimiter in [given_delimiter] if given_delimiter else _delimiters_to_try(lines):
        if rows := _split_rows(lines, first_line, delimiter, quote):
            header = 0 if settings.header_line else _find_header(rows, hints)
            candidates.append(_Candidate(delimiter, rows[:header], rows[header], rows[header + 1 :]))
    if not candidates:
        return None
    best = candidates[0] if given_delimiter else _choose_candidate(candidates, hints, label)
    header_text = lines[best.header.line - 1]
    space_after_delimiter = 0 < header_text.count(best.delimiter) == header_text.count(f"{best.delimiter} ")
    return Dialect(best.delimiter, best.header.line, space_after_delimiter, quote)


def _delimiters_to_try(lines: Sequence[str]) -> list[str]:
    """Return the delimiters that occur in the lines, and the first that does not. The others would split alike."""
    text = "".join(lines)
    absent = [delimiter for delimiter in _DELIMITERS if delimiter not in text]
    return [delimiter for delimiter in _DELIMITERS if delimiter not in absent[1:]]


def _split_rows(lines: Sequence[str], first_line: int, delimiter: str, quote: str | None) -> list[_Row]:
    reader = csv_reader(lines[first_line - 1 :], delimiter, quote, skip_spaces=delimiter != " ")
    rows = []
    line = first_line
    after_gap = False
    for cells in reader:
        is_blank = not "".join(cells).strip()
        if not is_blank:
            rows.append(_Row(line, cells, after_gap, looks_like_prose=f"{delimiter} " in lines[line - 1]))
        after_gap = is_blank
        line = first_line + reader.line_num
    return rows


def _find_header(rows: list[_Row], hints: Collection[str]) -> int:
    """Return the index of the header. The rows before it are titles."""
    top = rows[:_MAX_TITLE_LINES]
    hint_counts = [row.count_hints(hints) for row in top]
    most_hints = max(hint_counts)
    index = hint_counts.index(most_hints)
    # One name alone could also be a value in a row of data.
    if most_hints > 1 or (most_hints == 1 and not top[index].has_values):
        return index
    return _find_header_by_shape(rows)


def _find_header_by_shape(rows: list[_Row]) -> int:
    """Return the index of the first row with several cells, unless that is a title above the first full row."""
    top = rows[:_MAX_TITLE_LINES]
    # Among equally common widths the later one counts, since titles come first.
    [(usual_width, _)] = Counter(row.width for row in reversed(rows)).most_common(1)
    used_columns = max(row.filled_count for row in rows if row.width == usual_width)

    first_wide = _first_wide_row(top)
    wide = top[first_wide]
    if first_wide and wide.has_values and not wide.after_gap and wide.width <= top[0].width:
        # This is data, directly below a header in which only one column has a name.
        return 0
    for index, row in enumerate(top[first_wide + 1 :], first_wide + 1):
        if row.width == usual_width and row.filled_count >= used_columns:
            is_title = _is_title_above(wide, row, rows[index + 1 : index + 3], used_columns)
            return index if is_title else first_wide
    return first_wide


def _first_wide_row(rows: list[_Row]) -> int:
    """Return the index of the first row that fills several cells. A title fills one, even if a spreadsheet pads it."""
    if rows[0].width == 2 and not rows[0].cells[0]:
        # A header may leave its first cell empty, as above an index column.
        return 0
    return next((index for index, row in enumerate(rows) if row.filled_count > 1), 0)


def _is_title_above(upper: _Row, lower: _Row, next_rows: list[_Row], used_columns: int) -> bool:
    """Return whether a row of several cells is a title above the header `lower`, and not itself the header."""
    if lower.has_values:
        return False
    if upper.width != lower.width:
        return lower.after_gap or any(row.has_values for row in next_rows)
    is_mostly_empty = upper.filled_count < used_columns - 1
    is_sentence = upper.looks_like_prose and not lower.looks_like_prose
    return lower.after_gap and (is_mostly_empty or is_sentence)


def _choose_candidate(candidates: list[_Candidate], hints: Collection[str], label: str) -> _Candidate:
    """Return the candidate that looks most like a table, or raise if the file can be read in two ways."""
    tables = [candidate for candidate in candidates if _has_several_columns(candidate, hints)]
    if not tables:
        return _as_single_column(candidates, hints, label)
    best, *others = sorted(tables, key=lambda candidate: _score(candidate, hints), reverse=True)
    if others and _score(others[0], hints) == _score(best, hints):
        raise UnreadableFileError(
            f'Both "{best.delimiter}" and "{others[0].delimiter}" split this file into columns.',
            Location(label, best.header.line),
            f'Say which is meant, as in read: {{delimiter: "{best.delimiter}"}}.',
            fields={"setting": "delimiter"},
        )
    if best.titles and not best.header.count_hints(hints) and _may_be_single_column(best):
        raise _unclear_header_error(best.titles[0], best.header, label)
    return best


def _score(candidate: _Candidate, hints: Collection[str]) -> _Score:
    return _Score(
        hints_in_header=candidate.header.count_hints(hints),
        most_rows_fit=candidate.fitting_share > 0.9,
        header_has_no_quotes=not any('"' in cell for cell in candidate.header.cells),
        minus_header_line=-candidate.header.line,
        is_tab=candidate.delimiter == "\t",
    )


def _has_several_columns(candidate: _Candidate, hints: Collection[str]) -> bool:
    """Return whether the delimiter really separates columns, and does not just occur in some value."""
    header = candidate.header
    if header.width < 2:
        return False
    if not candidate.titles or header.count_hints(hints):
        return True
    if all(_NUMBER_OR_DATE.fullmatch(cell) for cell in header.cells):
        return False
    titles_are_padded = all(title.width == header.width for title in candidate.titles)
    if header.after_gap or titles_are_padded:
        return True
    return bool(candidate.body) and candidate.fitting_share > 0.5 and not header.has_values


def _as_single_column(candidates: list[_Candidate], hints: Collection[str], label: str) -> _Candidate:
    """Read a file of one column. Any delimiter that it does not hold outside quotes will do."""
    unsplit = (split for split in candidates if all(row.width == 1 for row in (split.header, *split.body)))
    candidate = next(unsplit, candidates[0])
    if candidate.header.count_hints(hints):
        return candidate
    rows = [*candidate.titles, candidate.header, *candidate.body]
    first, *rest = rows
    has_several_words = " " in ",".join(first.cells).strip()
    if has_several_words and rest and rest[0].after_gap and not rest[0].has_values:
        raise _unclear_header_error(first, rest[0], label)
    return _Candidate(candidate.delimiter, [], first, [])


def _may_be_single_column(candidate: _Candidate) -> bool:
    """Return whether what was taken for a title may be the header of one column whose values hold the delimiter."""
    if any(title.filled_count > 1 for title in candidate.titles):
        return False
    titles_are_single_words = all(" " not in title.cells[0].strip() for title in candidate.titles)
    if not candidate.body:
        return titles_are_single_words
    if candidate.header.after_gap or any(row.has_values for row in candidate.body):
        return False
    return titles_are_single_words or candidate.header.looks_like_prose


def _unclear_header_error(upper: _Row, lower: _Row, label: str) -> ForgeError:
    return UnreadableFileError(
        f'This line is either the header below a title, or a row below the header "{upper.cells[0]}".',
        Location(label, lower.line),
        f"Say which with read: {{header_line: {lower.line}}} or {{header_line: {upper.line}}}.",
        fields={"setting": "header_line"},
    )
