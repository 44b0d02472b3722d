"""Finds the lines below a table that are no rows of it: notes, rules and totals."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from forge_dagster.core.errors import Location
from forge_dagster.core.wording import pluralize
from forge_dagster.ingest.readers.errors import UnreadableFileError
from forge_dagster.ingest.readers.table.body import Body
from forge_dagster.ingest.readers.table.rows import Kind, Row

#: How many rows at the end of a file are searched.
MAX_FOOTER_ROWS = 1000

_RULE = re.compile(r"([-_=*~])\1{2,}")
#: How a note starts: with a sign, the number of a footnote, or a label such as `Source:`.
_NOTE_MARK = re.compile(r"[#*©†¹²³]|\(c\)|[(\[]?\w{1,2}[)\]]\s|\(\d+ |[^\W\d][\w ]{2,25}:(?:\s|$)", re.IGNORECASE)
_TOTAL_WORDS = r"(?:sub)?total[se]?|totaal|sum|\w*summe|gesamt|insgesamt|zusammen|balance|\w*saldo|solde|kontostand"
_TOTAL = re.compile(rf"(?:\w+ )?(?:{_TOTAL_WORDS})(?: \w+)?\W*", re.IGNORECASE)
#: What a program writes into an export when it breaks off.
_FAILURE = re.compile(r"error|exception|fehler|abort|truncated|timed? ?out|ORA-\d", re.IGNORECASE)
_WORD = re.compile(r"[^\W\d_]{2,}")
#: Published totals are often the sum of figures that are rounded.
_TOTAL_TOLERANCE = 0.001


@dataclass(frozen=True)
class Footer:
    """The end of a table."""

    #: The first line that is left out, and the number of lines from there to the last that is not blank.
    first_line: int | None = None
    line_count: int = 0
    remarks: Sequence[str] = ()

    @property
    def detected(self) -> dict[str, int]:
        """The setting that leaves out the same lines."""
        return {"skip_footer": self.line_count} if self.line_count else {}


def may_be_footer(sample: Sequence[Row], last: Row, width: int) -> bool:
    """Return whether a file's last row differs enough from the body to look for a footer."""
    has_label = any(_TOTAL.fullmatch(cell) or _NOTE_MARK.match(cell) for cell in last.cells)
    if last.kinds == sample[0].kinds and last.has_values and not has_label:
        return False
    body = _first_rows(sample, width)
    return bool(body.rows) and not _Judge(body, width, tuple).is_row(last)


def _first_rows(sample: Sequence[Row], width: int) -> Body:
    """Describe the body by its first rows, which are the least likely to belong to the footer."""
    rows = [row for row in sample[: max(len(sample) // 2, 1)] if row.width >= width > 1]
    body = Body.of(rows)
    return body if body.rows else Body(rows[:1])


def find_footer(
    sample: Sequence[Row], tail: Sequence[Row], last_line: int, width: int, all_rows: Callable[[], Iterable[Row]]
) -> Footer:
    """Return the footer of a table whose header has `width` cells.

    Args:
        sample: The first rows below the header.
        tail: The last rows below the header.
        last_line: The line on which the last of them ends.
        all_rows: Reads all rows below the header. That is only needed to check a total.
    """
    body = _first_rows(sample, width)
    if not body.rows:
        return Footer()
    judge = _Judge(body, width, all_rows)
    odd_rows = list(takewhile(lambda row: row.line > body.rows[0].line and not judge.is_row(row), reversed(tail)))[::-1]
    if any(_FAILURE.search(row.first_text) and not _is_footnote(row) for row in odd_rows[-1:]):
        return Footer(remarks=judge.doubts(odd_rows, last_line))

    start = next((index for index, row in enumerate(odd_rows) if judge.is_clearly_no_row(row)), len(odd_rows))
    if judge.are_scattered_notes(odd_rows):
        start = 0
    elif 0 < start < len(odd_rows) and odd_rows[start - 1].after_gap and odd_rows[start - 1].filled_count == 1:
        # This is the heading of the notes.
        start -= 1
    remarks = judge.doubts(odd_rows[:start], last_line)
    if start == len(odd_rows):
        return Footer(remarks=remarks)
    first_line = odd_rows[start].line
    count = last_line - first_line + 1
    remark = (
        f"Below the table, {pluralize(count, 'line')} of notes or totals {'is' if count == 1 else 'are'} left out, "
        f"from line {first_line} on. Set read: {{skip_footer: {count}}} to confirm that, or 0 to keep every line."
    )
    return Footer(first_line, count, [remark, *remarks])


def skipped_footer(
    sample: Sequence[Row], tail: Sequence[Row], last_line: int, line_count: int, start: Location
) -> Footer:
    """Return the footer that `skip_footer` asks for. Remark on it if that takes away what reads like a row.

    `start` is the place of the body's first line.
    """
    first_line = last_line - line_count + 1
    if first_line < (start.line or 1):
        raise UnreadableFileError(
            f"The file has fewer lines below its header than the {line_count} of skip_footer.",
            start,
            "Deliver it again, or change read: {skip_footer: ...}.",
            fields={"setting": "skip_footer"},
        )
    body = Body.of([row for row in sample if row.line < first_line])
    judge = _Judge(body, body.width, tuple)
    lost = [row for row in tail if row.line >= first_line and body.value_columns and judge.is_row(row)]
    remarks = [f"skip_footer leaves out line {row.line}, which reads like a row of the table." for row in lost[:1]]
    return Footer(first_line, line_count, remarks)


def _is_sentence(row: Row) -> bool:
    """Return whether the cells of a row may be the parts of a sentence with commas."""
    return row.looks_like_prose and len(_WORD.findall(" ".join(row.cells))) > 3


def _is_footnote(row: Row) -> bool:
    return bool(_NOTE_MARK.match(row.first_text)) and not _FAILURE.match(row.first_text)


@dataclass(frozen=True)
class _Judge:
    """Compares the last rows of a file with the body of its table."""

    body: Body
    width: int
    all_rows: Callable[[], Iterable[Row]]

    def is_row(self, row: Row) -> bool:
        """Return whether a row reads like the body, or like the start of one of its rows."""
        if self._may_be_total(row) or _RULE.fullmatch(row.first_text):
            return False
        if self.body.contrasts(row):
            return self._is_well_filled(row) and len(self.body.matches(row)) > len(self.body.contrasts(row))
        if self.body.matches(row):
            return not (self._has_note_mark(row) and not self._is_well_filled(row))
        if row.filled_count == 1 == len(self.body.used) and row.width >= self.width:
            return not (row.after_gap or self._has_note_mark(row))
        return self._is_well_filled(row) and not (self._has_note_mark(row) and (row.after_gap or _is_sentence(row)))

    def is_clearly_no_row(self, row: Row) -> bool:
        if _RULE.fullmatch(row.first_text):
            return True
        if self._may_be_total(row):
            return self._is_total(row)
        if self._has_note_mark(row):
            return row.after_gap or not self._is_well_filled(row) or not self.body.matches(row)
        if self._is_well_filled(row) and not _is_sentence(row) and not (row.after_gap and self.width == 2):
            return False
        ends_in_words = any(len(_WORD.findall(cell)) > 1 for cell in self.body.column(self.width - 1))
        if ends_in_words and row.width < self.width and not row.after_gap:
            # This may be the rest of the last cell, after a line break that lacks its quotes.
            return False
        # A cut row still starts as its column does, so it takes words where there are values, or a whole sentence.
        start = min(row.filled)
        words = len(_WORD.findall(row.first_text))
        # Directly below the table, a line with all of its delimiters is more likely a row with few values.
        margin = 2 if row.width >= self.width and not row.after_gap else 0
        if start in self.body.contrasts(row):
            return words > 1 + margin or (row.after_gap and row.filled_count == 1 and words > 0)
        most_words = max((len(_WORD.findall(cell)) for cell in self.body.column(start)), default=0)
        if row.after_gap:
            return words > max(most_words, 1) or words > 3
        return words > max(2 * most_words + 2, 5) + margin and (row.filled_count == 1 or _is_sentence(row))

    def are_scattered_notes(self, rows: Sequence[Row]) -> bool:
        """Return whether several lines hold nothing but a few words here and there, some where values belong."""
        are_sparse = all(
            row.width >= self.width and not self._is_well_filled(row) and not row.has_values for row in rows
        )
        # Rows with few values would fill the same columns as each other.
        are_scattered = 2 * len({row.filled for row in rows}) > len(rows) > 2
        return are_sparse and are_scattered and any(map(self.body.contrasts, rows))

    def doubts(self, rows: Sequence[Row], last_line: int) -> list[str]:
        """Return a remark if one of these rows, which all stay, may be a total or a note."""
        for row in rows:
            is_lone_text = row.filled_count == 1 < len(self.body.used) and Kind.TEXT in row.kinds
            if row.width >= self.width and (is_lone_text or self._total_label(row) is not None):
                return [
                    f"Line {row.line} is read as a row, although it may be a note or a total. "
                    f"Set read: {{skip_footer: {last_line - row.line + 1}}} to leave it out, or 0 to confirm it."
                ]
        return []

    def _is_well_filled(self, row: Row) -> bool:
        fills_most = 2 * len(row.filled & self.body.used) > len(self.body.used)
        return fills_most and row.width >= self.width and row.filled_count > 1

    def _has_note_mark(self, row: Row) -> bool:
        """Return whether a row starts like a note, which the cells of that column do not."""
        column = self.body.column(min(row.filled))
        return bool(_NOTE_MARK.match(row.first_text)) and not any(map(_NOTE_MARK.match, column))

    def _total_label(self, row: Row) -> int | None:
        """Return the position of a row's first text if that is a word such as Total, and the row has a number."""
        if Kind.TEXT not in row.kinds or Kind.NUMBER not in row.kinds:
            return None
        position = row.kinds.index(Kind.TEXT)
        is_label = _TOTAL.fullmatch(row.cells[position]) and not any(map(_TOTAL.fullmatch, self.body.column(position)))
        return position if is_label else None

    def _may_be_total(self, row: Row) -> bool:
        """Return whether a row is labelled as a total, or has only numbers and nothing where the others start."""
        starts_later = min(row.filled) > min(self.body.used, default=0)
        return (starts_later and set(row.kinds) == {Kind.EMPTY, Kind.NUMBER}) or self._total_label(row) is not None

    def _is_total(self, row: Row) -> bool:
        """Return whether a row that may be a total cannot be an ordinary row with such a name."""
        label = self._total_label(row)
        if label is not None and (row.after_gap or label in self.body.value_columns):
            return True
        if label == min(row.filled):
            is_mostly_empty = row.width >= self.width and len(self.body.used - row.filled) > 1
            is_label_and_number = row.width == 2 < self.width and 1 not in self.body.value_columns
            if is_mostly_empty or is_label_and_number:
                return True
        return self._is_sum(row, [position for position, kind in enumerate(row.kinds) if kind is Kind.NUMBER])

    def _is_sum(self, total: Row, columns: Sequence[int]) -> bool:
        """Return whether a row holds the sum of the rows above in one of these columns, under either decimal mark."""
        sums = {(column, mark): 0.0 for column in columns for mark in ".,"}
        count = 0
        for row in takewhile(lambda row: row.line < total.line, self.all_rows()):
            count += 1
            for column, mark in sums:
                sums[column, mark] += _to_number(row.cells[column], mark) if column < row.width else 0
        # Among few rows, or without a label, one column may add up by chance.
        return count > (1 if self._total_label(total) is not None else 4) and any(
            sum_ and math.isclose(sum_, _to_number(total.cells[column], mark), rel_tol=_TOTAL_TOLERANCE)
            for (column, mark), sum_ in sums.items()
        )


def _to_number(cell: str, mark: str) -> float:
    """Return roughly what a cell is worth, and 0 if it is no number."""
    try:
        number = float(re.sub(rf"[^\d{mark}]", "", cell).replace(mark, "."))
    except ValueError:
        return 0
    return -number if re.search("[-(\u2212]", cell) else number
