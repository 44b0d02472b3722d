"""Describes the body of a table, and compares a row with it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from string import ascii_letters

from forge_dagster.core.caching import cached_property
from forge_dagster.ingest.readers.table.rows import VALUE_KINDS, Kind, Row

_MAX_ROWS = 12
_YEARS = frozenset(range(1800, 2101))
#: One number alone has to be a recent year to count as a heading.
_RECENT_YEARS = frozenset(range(1990, 2051))


@dataclass(frozen=True)
class Body:
    """Some typical rows of a table."""

    rows: Sequence[Row]

    @classmethod
    def of(cls, sample: Sequence[Row]) -> "Body":
        """Pick the last well-filled rows of the most common width. The more cells a row fills, the more it counts."""
        by_width = defaultdict(list)
        # Among equals the later width wins, since a preamble comes first.
        for row in reversed(sample):
            if row.filled_count > 1:
                by_width[row.width].append(row)
        if not by_width:
            return cls([])
        rows = max(by_width.values(), key=lambda rows: sum(row.filled_count**2 for row in rows))
        counts = sorted(row.filled_count for row in rows)
        weights = list(accumulate(count**2 for count in counts))
        median = next(count for count, weight in zip(counts, weights, strict=True) if 2 * weight >= weights[-1])
        return cls([row for row in rows if 2 * row.filled_count > median][:_MAX_ROWS][::-1])

    def below(self, upper: Row) -> "Body":
        if not self.rows or upper.line < self.rows[0].line:
            return self
        return Body([row for row in self.rows if row.line > upper.line])

    @property
    def width(self) -> int:
        return self.rows[0].width if self.rows else 1

    @cached_property
    def used(self) -> frozenset[int]:
        """The columns that most rows fill."""
        counts = Counter(position for row in self.rows for position in row.filled)
        return frozenset(position for position, count in counts.items() if 2 * count > len(self.rows))

    @cached_property
    def _kinds(self) -> list[Counter[Kind]]:
        columns = zip(*(row.kinds for row in self.rows), strict=True)
        return [Counter(kind for kind in kinds if kind not in (Kind.EMPTY, Kind.PLACEHOLDER)) for kinds in columns]

    @cached_property
    def value_columns(self) -> frozenset[int]:
        """The columns that hold more values than text."""
        return frozenset(position for position, kinds in enumerate(self._kinds) if 2 * kinds[Kind.TEXT] < kinds.total())

    def column(self, position: int) -> list[str]:
        return [row.cells[position] for row in self.rows if position < row.width]

    def unnamed_by(self, row: Row) -> frozenset[int]:
        """Return the used columns that a row leaves empty. A header may leave the first ones so, above row labels."""
        start = min(row.filled)
        if start > len(self.used) / 2 and len(self.used - row.filled) > 1:
            return self.used - row.filled
        return frozenset(position for position in self.used - row.filled if position > start)

    def matches(self, row: Row) -> list[int]:
        """Return the columns in which a row has a value of a kind that the body has there."""
        pairs = enumerate(zip(row.kinds, self._kinds, strict=False))
        return [position for position, (kind, kinds) in pairs if kind in VALUE_KINDS and kinds[kind]]

    def contrasts(self, row: Row) -> list[int]:
        """Return the columns of values in which a row has text, or a value of a kind that the body lacks there."""
        return [
            position
            for position, kind in enumerate(row.kinds)
            if position in self.value_columns
            and (kind is Kind.TEXT or (kind in VALUE_KINDS and not self._kinds[position][kind]))
        ]

    def continues(self, row: Row) -> bool:
        """Return whether a row above these reads like one of them, and so cannot be their header."""
        if not self.rows:
            return (Kind.NUMBER in row.kinds or Kind.DATE in row.kinds) and not _scale_of(row)
        matches = self.matches(row)
        if self.contrasts(row):
            # One odd value does not make a header of a row with a date in the right place.
            return any(row.kinds[position] is Kind.DATE for position in matches)
        if matches:
            return not self.is_headed_by_scale(row) and any(self._is_written_alike(row, each) for each in matches)
        others = [other for other in self.rows if other.cells != row.cells]
        return any(
            sum(other.cells[position : position + 1] == [cell] for other in others) >= max(2, len(others) / 4)
            for position, cell in enumerate(row.cells)
            if cell
        )

    def is_headed_by_scale(self, row: Row) -> bool:
        """Return whether the numbers of a row are headings, such as years or ages, unlike those of the body."""
        scale = _scale_of(row)
        return bool(scale) and 2 * sum(_scale_of(other) == scale for other in self.rows) < max(len(self.rows), 1)

    def is_headed_by_years(self, row: Row) -> bool:
        return self.is_headed_by_scale(row) and _scale_of(row) != "steps"

    def _is_written_alike(self, row: Row, position: int) -> bool:
        """Return whether a value looks like those below it, unlike `ISO3166` above `AB123`, or `25%` above `1.5`."""
        cell, kind = row.cells[position], row.kinds[position]
        below = [other for other in self.column(position) if other]
        if kind is Kind.CODE and cell.isalnum() and not cell.isalpha():
            return any(_letters_before_digits(cell) == _letters_before_digits(other) for other in below)
        if kind is Kind.NUMBER and cell.endswith("%"):
            return any(other.endswith("%") for other in below)
        # Whole numbers in order above fractions are headings, such as sizes.
        numbers = _numbers(row)
        if cell.isdecimal() and _goes_up(numbers) and (len(numbers) > 2 or row.kinds[0] is not Kind.NUMBER):
            return any(other.isdecimal() for other in below)
        return True


def _letters_before_digits(code: str) -> int:
    return len(code) - len(code.lstrip(ascii_letters))


def _numbers(row: Row) -> list[float]:
    """Return the numbers of a row, or none if it has other values or a number that is not plain."""
    if any(kind in (Kind.DATE, Kind.CODE) for kind in row.kinds):
        return []
    try:
        return [float(cell) for cell, kind in zip(row.cells, row.kinds, strict=True) if kind is Kind.NUMBER]
    except ValueError:
        return []


def _goes_up(numbers: Sequence[float]) -> bool:
    return len(numbers) > 1 and all(before < after for before, after in pairwise(numbers))


def _scale_of(row: Row) -> str | None:
    """Return a name for the pattern by which the numbers of a row look like headings, or None if they do not."""
    numbers = _numbers(row)
    steps = {round(after - before, 9) for before, after in pairwise(numbers)}
    if len(numbers) < 2:
        return "years" if numbers and numbers[0] in _RECENT_YEARS else None
    if all(number in _YEARS for number in numbers):
        return "successive years" if steps in ({1}, {-1}) else "years"
    is_regular = len(numbers) > 3 or (len(numbers) == 3 and len(steps) == 1)
    has_corner = row.kinds[0] is not Kind.NUMBER
    counts_from_zero = numbers[0] == 0 and steps == {1}
    return "steps" if counts_from_zero or (_goes_up(numbers) and has_corner and is_regular) else None
