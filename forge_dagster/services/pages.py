"""One page of a long list."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import Generic, Self, TypeVar

from forge_dagster.core.errors import ErrorCode, InvalidError

T = TypeVar("T")

MAX_PAGE_SIZE = 10_000


@dataclass(frozen=True)
class Paging:
    """Which page of a list is wanted. Pages count from 1."""

    number: int = 1
    size: int = 50

    def __post_init__(self) -> None:
        if not 1 <= self.size <= MAX_PAGE_SIZE:
            raise InvalidError(f"A page has from 1 to {MAX_PAGE_SIZE:,} items.", code=ErrorCode.LIMIT_EXCEEDED)

    def within(self, total: int) -> Self:
        """Return the nearest page that a list of this length has."""
        return type(self)(min(max(self.number, 1), _page_count(total, self.size)), self.size)

    @property
    def offset(self) -> int:
        return (self.number - 1) * self.size

    @property
    def sql(self) -> str:
        return f"LIMIT {self.size} OFFSET {self.offset}"


@dataclass(frozen=True)
class Page(Generic[T]):
    """Some items of a list."""

    items: list[T]
    #: The number of items on all pages.
    total: int
    paging: Paging

    @classmethod
    def of(cls, items: Sequence[T], paging: Paging) -> Self:
        """Cut a page out of all items."""
        paging = paging.within(len(items))
        return cls(list(items[paging.offset : paging.offset + paging.size]), len(items), paging)

    @property
    def last(self) -> int:
        """The number of the last page."""
        return _page_count(self.total, self.paging.size)


def _page_count(total: int, size: int) -> int:
    return max(ceil(total / size), 1)
