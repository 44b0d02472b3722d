"""How one column depends on another."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

#: With `value`, the column's values flow in. With any other way, it only decides which values do.
Way = Literal["value", "filter", "join", "group", "order", "identity"]
#: Stand-ins for a column's name: which rows a table has, and those of its columns that are not known yet.
ROWS, UNKNOWN_COLUMNS = "", "*"


class Column(NamedTuple):
    table: str
    name: str

    def __str__(self) -> str:
        return f"{self.table}.{self.name}" if self.name else self.table


class Edge(NamedTuple):
    """Unless it is `sure`, it says "may depend on"."""

    source: Column
    way: Way = "value"
    sure: bool = True


#: The edges into each column of one table. Every column also depends on the table's ROWS.
Flow = Mapping[str, frozenset[Edge]]


def combine_ways(first: Way, second: Way) -> Way:
    """The way of two edges, in the direction of the data: the first use of a column that is not of its values."""
    return second if first == "value" else first
