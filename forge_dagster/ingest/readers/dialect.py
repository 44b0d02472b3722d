"""Finds the delimiter of a delimited file.

The first lines are split with each delimiter in turn, and `table.header` looks for a header in each split. The split
that looks most like a table wins. Where two are equally good, the file is refused with the setting that decides.

The rest of the file is then held to the result, so a wrong one is an error and does not lose rows silently.
"""

import csv
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from forge_dagster.core.caching import cached_property
from forge_dagster.core.errors import Location
from forge_dagster.ingest.readers.cells import OpenOptions
from forge_dagster.ingest.readers.errors import UnreadableFileError
from forge_dagster.ingest.readers.table.header import Header, find_header
from forge_dagster.ingest.readers.table.rows import Kind, Row, kind_of, non_blank_rows

if TYPE_CHECKING:
    from _csv import Reader

_DELIMITERS = ("\t", ",", ";", "|")
_ONE_NUMBER = re.compile(r"[-+(]?(?:\d[\d.\s]*,\d+|\d{1,3}(?:,\d{3})+(?:\.\d+)?)\)?")
#: The first line with which some programs tell Excel the delimiter.
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)


@dataclass(frozen=True)
class Split:
    """How the first lines of a file look under one delimiter."""

    delimiter: str
    rows: list[Row]
    header: Header

    @property
    def preamble(self) -> list[Row]:
        return [row for row in self.rows if row.line < self.header.row.line and not row.is_comment]

    @cached_property
    def body(self) -> list[Row]:
        return self.rows[self.rows.index(self.header.row) + 1 :]

    @cached_property
    def fits(self) -> list[bool]:
        """For each row of the body, whether it is as wide as the header, apart from empty cells at their ends."""
        width = self.header.row.width
        named = max(self.header.row.filled) + 1
        return [row.width >= max(named, min(width, 2)) and not any(row.cells[width:]) for row in self.body]

    @property
    def fitting_share(self) -> float:
        return sum(self.fits) / len(self.fits) if self.fits else 1.0

    @property
    def is_clear_table(self) -> bool:
        """Whether more lines could not show that these are only a long preamble."""
        row = self.header.row
        is_table = row.filled_count > 1 and not (row.looks_like_prose or row.is_comment or self.header.doubt)
        return is_table and self.fitting_share > 0.9 and len(self.body) > len(self.rows) / 2


class _Score(NamedTuple):
    """Ranks splits. An earlier field outweighs all later ones, and more is better."""

    hints_in_header: int
    #: A few sentences with commas do not outweigh a long table.
    is_among_longest: bool
    #: Under the wrong delimiter, the right one is left in the text of the cells.
    leaves_no_delimiter_in_header: bool
    most_rows_fit: bool
    #: A quote that is left in a cell means that the line was split in the wrong places.
    header_has_no_quotes: bool
    first_row_fits: bool
    leaves_no_delimiter_in_body: bool
    header_is_no_prose: bool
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


def choose_split(lines: Sequence[str], options: OpenOptions) -> Split | None:
    """Return the best split of a file's first lines, or None if they are all blank."""
    settings = options.settings
    given_delimiter = settings.delimiter
    first_line = settings.first_line
    if lines and (sep_line := _SEP_LINE.fullmatch(lines[0])):
        given_delimiter = given_delimiter or sep_line[1]
        first_line = max(first_line, 2)

    def split_at(delimiters: Sequence[str]) -> list[Split]:
        splits = []
        for delimiter in delimiters:
            if rows := split_rows(lines[first_line - 1 :], first_line, delimiter, settings.quote_character):
                header = find_header(rows, options.header_hints, settings, options.earlier_header_line)
                splits.append(Split(delimiter, rows, header))
        return splits

    if given_delimiter:
        return next(iter(split_at([given_delimiter])), None)
    text = "".join(lines)
    splits = split_at([delimiter for delimiter in _DELIMITERS if delimiter in text])
    if tables := [split for split in splits if _has_several_columns(split, options.header_hints)]:
        return _best_table(tables, options)
    # The delimiters that do not occur would all split alike.
    splits += split_at([delimiter for delimiter in _DELIMITERS if delimiter not in text][:1])
    return _as_single_column(sorted(splits, key=lambda split: _DELIMITERS.index(split.delimiter))) if splits else None


def split_rows(lines: Sequence[str], first_line: int, delimiter: str, quote: str | None) -> list[Row]:
    """Split some lines, of which the first has the number `first_line`. A stray quote is no error here."""

    def records() -> Iterator[tuple[int, list[str], bool]]:
        reader = csv_reader(lines, delimiter, quote, skip_spaces=delimiter != " ")
        index = 0
        for cells in reader:
            yield first_line + index, cells, f"{delimiter} " in lines[index]
            index = reader.line_num

    return list(non_blank_rows(records()))


def _best_table(tables: Sequence[Split], options: OpenOptions) -> Split:
    if len(tables) == 1:
        return tables[0]
    longest = max(sum(split.fits) for split in tables)

    def score(split: Split) -> _Score:
        others = [other.delimiter for other in tables if other is not split]
        has_clean_header = not _has_in_text([split.header.row], others)
        return _Score(
            hints_in_header=split.header.row.count_hints(options.header_hints),
            is_among_longest=2 * (sum(split.fits) + 1) >= longest,
            leaves_no_delimiter_in_header=has_clean_header,
            most_rows_fit=split.fitting_share > 0.9 or (len(split.fits) > 1 and all(split.fits[:-1])),
            header_has_no_quotes=not any('"' in cell for cell in split.header.row.cells),
            first_row_fits=all(split.fits[:1]),
            leaves_no_delimiter_in_body=has_clean_header and not _has_in_text(split.body[:5], others),
            header_is_no_prose=not split.header.row.looks_like_prose,
            minus_header_line=-split.header.row.line,
            is_tab=split.delimiter == "\t",
        )

    best, *others = sorted(tables, key=score, reverse=True)
    if score(others[0]) == score(best):
        raise UnreadableFileError(
            f'Both "{best.delimiter}" and "{others[0].delimiter}" split this file into columns.',
            Location(options.label, best.header.row.line),
            f'Say which is meant, as in read: {{delimiter: "{best.delimiter}"}}.',
            fields={"setting": "delimiter"},
        )
    return best


def _has_in_text(rows: Iterable[Row], delimiters: Sequence[str]) -> bool:
    cells = (cell for row in rows for cell in row.cells)
    return any(any(delimiter in cell for delimiter in delimiters) and kind_of(cell) is Kind.TEXT for cell in cells)


def _has_several_columns(split: Split, hints: Collection[str]) -> bool:
    """Return whether the delimiter really separates columns, and does not just occur in some value."""
    header = split.header.row
    if header.width < 2:
        # A word above rows of several words may be a title or the header of one column, which has to be settled.
        rivals = (Split(split.delimiter, split.rows, Header(row)) for row in split.header.rivals)
        return any(_has_several_columns(rival, hints) for rival in rivals)
    if not split.preamble or header.count_hints(hints) or (split.rows[0].width > 1 and split.rows[0].has_values):
        return True
    first_rows = (row for row in (header, *split.body[:5]) if row.width > 1)
    if all(_ONE_NUMBER.fullmatch(split.delimiter.join(row.cells)) for row in first_rows):
        return False
    if header.after_gap or all(title.width == header.width for title in split.preamble):
        return True
    if split.header.doubt == "missing":
        has_table_above = split.preamble[-1].width == header.width
        is_more_than_one_value = (header.width > 2 or Kind.DATE in header.kinds) and not header.looks_like_prose
        return (has_table_above or is_more_than_one_value) and bool(split.body) and split.fitting_share > 0.5
    return any(split.fits[:1]) and (split.fitting_share > 0.5 or any(row.has_values for row in split.body[:1]))


def _as_single_column(splits: Sequence[Split]) -> Split:
    """Read a file of one column. Any delimiter that it does not hold outside quotes will do."""
    unsplit = (split for split in splits if all(row.width == 1 for row in split.rows))
    split = next(unsplit, splits[0])
    if split.header.row.width == 1:
        return split
    return Split(split.delimiter, split.rows, Header(split.rows[0]))
