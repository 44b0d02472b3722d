"""The edges of column lineage. Each says that one column depends on another, and in which way."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

#: How a column is used. With "value", its values flow into the result. With any other way, such as "filter" for a
#: column in WHERE, it only decides which values do.
Way = Literal["value", "filter", "join", "group", "order", "identity"]
#: The name of the pseudo-column that stands for which rows a table has.
ROWS = ""
#: The name of the pseudo-column that stands for all columns of a table that are not known yet.
UNKNOWN_COLUMNS = "*"


class Column(NamedTuple):
    """A column of a table. Its name may be ROWS or UNKNOWN_COLUMNS."""

    table: str
    name: str

    def __str__(self) -> str:
        return f"{self.table}.{self.name}" if self.name else self.table


class Edge(NamedTuple):
    """A dependency on the column `source`."""

    source: Column
    way: Way = "value"
    #: False if the dependency is only possible.
    sure: bool = True


#: The edges into each column of one table, by the column's name. Every column also depends on the table's ROWS.
Flow = Mapping[str, frozenset[Edge]]


def combine_ways(first: Way, second: Way) -> Way:
    """Return the way of a path of two edges, given in the direction of the data.

    Values flow through only if they do on both edges. Otherwise the first way that is not "value" counts.
    """
    return second if first == "value" else first
