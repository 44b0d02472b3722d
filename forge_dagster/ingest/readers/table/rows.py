"""The rows in which a table is looked for, and the kinds of their cells."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum, auto
from functools import lru_cache

from forge_dagster.core.caching import cached_property
from forge_dagster.ingest.readers.names import loose_name


class Kind(IntEnum):
    """What a cell holds. Kinds are counted often, which is faster with numbers."""

    EMPTY = auto()
    #: Such as n/a, which may stand in a column of any kind.
    PLACEHOLDER = auto()
    NUMBER = auto()
    #: A date, a time or a period, such as 2024 Q1.
    DATE = auto()
    #: An identifier such as C0007, an address, or true or false.
    CODE = auto()
    TEXT = auto()


#: The kinds that are rare in a header.
VALUE_KINDS = frozenset([Kind.NUMBER, Kind.DATE, Kind.CODE])
#: What files write for a missing value, in lower case.
PLACEHOLDERS = frozenset(
    ["n/a", "#n/a", "na", "n.a.", "k.a.", "nan", "null", "\\n", "none", "nil", "unknown", "-", "--", "\u2013", "\u2014"]
) | {".", "..", "...", "\u2026", ":", "?"}

_MONTH = r"(?:jan|feb|m[aä]r|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]{0,6}\.?"
_CURRENCY = r"(?:[a-z]{0,2}[$€£¥₹]|eur|usd|gbp|chf)"
_DAY_OR_PERIOD = (
    r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}(?<!\.\d\d\d)|\d{4}[-/]\d\d|\d{4}[- ]?[qmhw]\d\d?|\d\d?:\d\d(?::\d\d)?"
    rf"|(?:\d{{1,4}}[-. ]+)?{_MONTH}[-, ]+\d[\d, ]*|\d{{1,4}}[-. ]+{_MONTH}"
)
_IDENTIFIER = r"[a-z]{0,4}[-#/]?\d[a-z\d:/-]*\d\d[a-z\d:/-]*|[\da-f-]{32,}"
_PATTERNS = {
    Kind.DATE: rf"(?:{_DAY_OR_PERIOD})(?:[t ,][ ,]*\d[\d:.,+ -]*)? ?(?:[ap]m|z|utc)?",
    Kind.NUMBER: rf"[-+(\u2212]?{_CURRENCY}? ?-?[.,]?\d[\d.,'\s]*(?:e[-+]?\d+)?(?:%|{_CURRENCY})?[-)]?",
    Kind.CODE: rf"{_IDENTIFIER}|[^\s@]+@[^\s@]+\.\w+|https?://\S+|true|false",
}
_KIND = re.compile("|".join(f"(?P<{kind.name}>{pattern})" for kind, pattern in _PATTERNS.items()))
#: No longer cell is a value, which also bounds the time that the patterns take.
_MAX_VALUE_LENGTH = 100
_COMMENT = re.compile(r"#(?:[#\s]|$)")


def kind_of(cell: str) -> Kind:
    """Return the kind of a cell without outer spaces."""
    if not cell:
        return Kind.EMPTY
    if len(cell) > _MAX_VALUE_LENGTH:
        return Kind.TEXT
    return _kind_of_short(cell.lower())


@lru_cache(maxsize=4096)
def _kind_of_short(text: str) -> Kind:
    if text in PLACEHOLDERS:
        return Kind.PLACEHOLDER
    match = _KIND.fullmatch(text)
    return Kind[match.lastgroup] if match and match.lastgroup else Kind.TEXT


@dataclass(eq=False)
class Row:
    """A row that is not blank. Its cells have no outer spaces."""

    line: int
    cells: list[str]
    #: Whether a blank row comes directly before it.
    after_gap: bool = False
    #: Whether a space follows a delimiter, as after a comma in a sentence.
    looks_like_prose: bool = False
    width: int = field(init=False)
    filled_count: int = field(init=False)

    def __post_init__(self) -> None:
        self.width = len(self.cells)
        self.filled_count = self.width - self.cells.count("")

    @cached_property
    def filled(self) -> frozenset[int]:
        """The positions of the cells that are not empty."""
        return frozenset(position for position, cell in enumerate(self.cells) if cell)

    @property
    def first_text(self) -> str:
        return next(filter(None, self.cells))

    @cached_property
    def kinds(self) -> list[Kind]:
        return list(map(kind_of, self.cells))

    @property
    def has_values(self) -> bool:
        return any(kind_of(cell) in VALUE_KINDS for cell in self.cells)

    @property
    def is_comment(self) -> bool:
        """Whether it starts with `# `. A cell of just `#` is rather the heading of a column of row numbers."""
        return bool(_COMMENT.match(self.cells[0])) and (self.cells[0] != "#" or self.filled_count == 1)

    def count_hints(self, hints: Collection[str]) -> int:
        """Return how many of the expected column names it holds. They are given as `loose_name` spells them."""
        return len(set(map(loose_name, self.cells)).intersection(hints)) if hints else 0


def non_blank_rows(records: Iterable[tuple[int, list[str], bool]]) -> Iterator[Row]:
    """Yield a row for each line, its cells and whether it looks like prose, unless the cells are all blank."""
    after_gap = False
    for line, written, looks_like_prose in records:
        cells = list(map(str.strip, written))
        is_blank = not any(cells)
        if not is_blank:
            yield Row(line, cells, after_gap, looks_like_prose)
        after_gap = is_blank
