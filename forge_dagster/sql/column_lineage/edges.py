"""The edges of column lineage. Each says that one column depends on another, and in which way."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from forge_dagster.sql.column_lineage.fields import WHOLE, FieldPath, Route

#: How a column is used. With "value", its values flow into the result. With any other way, such as "filter" for a
#: column in WHERE, it only decides which values do.
Way = Literal["value", "filter", "join", "group", "order", "identity"]
#: The name of the pseudo-column that stands for which rows a table has.
ROWS = ""
#: The name of the pseudo-column that stands for all columns of a table that are not known yet.
UNKNOWN_COLUMNS = "*"
#: Joins the name of a column and those of its fields. Unlike a dot, it occurs in no name.
_FIELD_SEPARATOR = "\0"


class Column(NamedTuple):
    """A column of a table. Its name may be ROWS or UNKNOWN_COLUMNS.

    Edges join whole columns. A marking or a search may also be about one field, which `with_field` names.
    """

    table: str
    name: str

    def __str__(self) -> str:
        return f"{self.table}.{self.name.replace(_FIELD_SEPARATOR, '.')}" if self.name else self.table

    def with_field(self, path: FieldPath) -> "Column":
        return Column(self.table, _FIELD_SEPARATOR.join([self.name, *path])) if path else self

    @property
    def whole(self) -> "Column":
        """The column that this is, or is a field of."""
        return Column(self.table, self.name.partition(_FIELD_SEPARATOR)[0])

    @property
    def field(self) -> FieldPath:
        return tuple(self.name.split(_FIELD_SEPARATOR)[1:])


class Edge(NamedTuple):
    """A dependency on the column `source`."""

    source: Column
    way: Way = "value"
    #: False if the dependency is only possible.
    sure: bool = True
    route: Route = WHOLE

    def source_of(self, path: FieldPath) -> Column | None:
        """Return the column or field from which the one at this path is fed, or None if this edge does not feed it."""
        if self.route == WHOLE:
            return self.source
        field = self.route.source_of(path)
        return None if field is None else self.source.with_field(field)


#: The edges into each column of one table, by the column's name. Every column also depends on the table's ROWS.
Flow = Mapping[str, frozenset[Edge]]


def combine_ways(first: Way, second: Way) -> Way:
    """Return the way of a path of two edges, given in the direction of the data.

    Values flow through only if they do on both edges. Otherwise the first way that is not "value" counts.
    """
    return second if first == "value" else first
