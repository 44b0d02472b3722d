"""The graph of all columns of a project, and the searches in it.

A search returns each path as one `Edge`. Its `source` is the column at the far end, and its `way` and `sure` sum up
the edges in between. A search may start at a field of a column. Where it reaches only some field of the far column, the
`field` of the path's route names that.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Self

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.table_names import find_name, unversioned
from forge_dagster.core.tables import UNKNOWN_SCHEMA, InferredSchema
from forge_dagster.lineage.flows import recipe_flows
from forge_dagster.lineage.recipes import Recipe
from forge_dagster.sql.column_lineage.edges import ROWS, UNKNOWN_COLUMNS, Column, Edge, Flow, Way, combine_ways
from forge_dagster.sql.column_lineage.fields import WHOLE, Route
from forge_dagster.sql.engine import Engine

_PLACEHOLDERS = (ROWS, UNKNOWN_COLUMNS)


class ColumnGraph:
    """Columns and the edges between them. Names are matched ignoring case, and keep their first spelling."""

    def __init__(self) -> None:
        #: The edges that lead into each column.
        self.incoming: dict[Column, set[Edge]] = {}
        self._outgoing: dict[Column, list[Edge]] | None = None
        #: Each table's columns, by their names in lower case.
        self._columns: dict[str, dict[str, Column]] = defaultdict(dict)

    @classmethod
    def of(cls, all_flows: Iterable[Mapping[str, Flow]]) -> Self:
        graph = cls()
        for flows in all_flows:
            graph.add(flows)
        return graph

    def add(self, flows: Mapping[str, Flow]) -> None:
        """Add the flows of some tables."""
        self._outgoing = None
        # Columns come first, so that each is spelt as in its own table and not as some query refers to it.
        for table, flow in flows.items():
            for name in (ROWS, *flow):
                self._register(Column(table, name))
        for table, flow in flows.items():
            for name, edges in flow.items():
                incoming = self.incoming[self._register(Column(table, name))]
                incoming.update(edge._replace(source=self._register(edge.source)) for edge in edges)

    def _register(self, column: Column) -> Column:
        """Add a column if it is new, and return it in the graph's spelling."""
        known = self._columns[column.table].setdefault(column.name.lower(), column)
        self.incoming.setdefault(known, set())
        return known

    @property
    def tables(self) -> list[str]:
        return [table for table, columns in self._columns.items() if columns]

    def columns(self, table: str) -> list[Column]:
        """Return the known columns of a table, without the placeholders."""
        return [column for column in self._columns.get(table, {}).values() if column.name not in _PLACEHOLDERS]

    def find(self, table: str, name: str) -> Column | None:
        """Return a column. If the table has columns that are not known yet, any other name gives their placeholder."""
        columns = self._columns.get(table, {})
        return columns.get(name.lower()) or columns.get(UNKNOWN_COLUMNS)

    def direct_inputs(self, column: Column) -> Iterator[Edge]:
        """Yield the edges into a column, and the implicit one from the rows of its own table."""
        yield from self.incoming.get(column, ())
        if column.name != ROWS:
            yield Edge(Column(column.table, ROWS))

    @property
    def outgoing(self) -> Mapping[Column, list[Edge]]:
        """The edges that lead out of each column. They are reversed, so `source` is the column that depends on it."""
        if self._outgoing is None:
            outgoing = defaultdict(list)
            for column in self.incoming:
                for edge in self.direct_inputs(column):
                    outgoing[edge.source].append(edge._replace(source=column, route=edge.route.reversed))
            self._outgoing = outgoing
        return self._outgoing

    def upstream(self, columns: Iterable[Column]) -> set[Edge]:
        """Return the paths from everything that these columns depend on."""
        return _find_paths(columns, self.direct_inputs, _combine_backwards)

    def downstream(self, columns: Iterable[Column]) -> set[Edge]:
        """Return the paths to everything that depends on these columns."""
        return _find_paths(columns, lambda column: self.outgoing.get(column, ()), combine_ways)

    def inputs_of(self, table: str, name: str) -> set[Edge]:
        """Return the nearest columns of other datasets that lead into a column, or for `ROWS` into the whole table.

        Edges within the dataset, such as those into a derived property, are followed through.
        """

        def is_inside(column: Column) -> bool:
            return table in (column.table, unversioned(column.table))

        def edges_inside(column: Column) -> Iterable[Edge]:
            return self.incoming[column] if is_inside(column) else ()

        start = self.find(table, name)
        if start is None:
            return set()
        paths = _find_paths([start], edges_inside, _combine_backwards)
        outside = (path for path in paths if not is_inside(path.source) and path.source.name not in _PLACEHOLDERS)
        return {path._replace(route=WHOLE) for path in outside}


def _combine_backwards(path: Way, edge: Way) -> Way:
    return combine_ways(edge, path)


def _find_paths(
    start: Iterable[Column], next_edges: Callable[[Column], Iterable[Edge]], combine: Callable[[Way, Way], Way]
) -> set[Edge]:
    """Return all distinct paths from `start`, including the empty ones. `combine` gives a longer path its way."""
    paths = {Edge(column.whole, route=Route(column.field)) for column in start}
    pending = list(paths)
    while pending:
        path = pending.pop()
        longer = {
            Edge(edge.source, combine(path.way, edge.way), path.sure and edge.sure, Route(field))
            for edge in next_edges(path.source)
            if (field := edge.route.source_of(path.route.field)) is not None
        }
        pending += longer - paths
        paths |= longer
    return paths


def project_flows(
    engine: Engine, recipes: Mapping[str, Recipe], schemas: Mapping[str, InferredSchema], named: Iterable[Column] = ()
) -> list[Mapping[str, Flow]]:
    """Return the flows of all recipes, which must be in the order of building.

    Before its first build, a table's columns may not all be known. It is then assumed to have every column that a
    recipe reads or that is `named`. Such a column may come from further up and reach further down, as through
    `SELECT *`, so all flows are computed again until no new column turns up.
    """
    assumed = dict(schemas)

    def assume_columns(columns: Iterable[Column]) -> bool:
        """Add these columns to the schemas that are incomplete, and return whether any was new."""
        has_grown = False
        for table, name in columns:
            schema = assumed.get(table, UNKNOWN_SCHEMA)
            if not schema.complete and name not in _PLACEHOLDERS and not find_name(name, schema.columns):
                assumed[table] = replace(schema, columns={**schema.columns, name: TEXT})
                has_grown = True
        return has_grown

    assume_columns(column.whole for column in named)
    while True:
        all_flows = []
        has_new_inputs = False
        for table, recipe in recipes.items():
            flows = recipe_flows(engine, table, recipe, assumed)
            all_flows.append(flows)
            for name, flow in flows.items():
                assume_columns(Column(name, column) for column in flow)
                has_new_inputs |= assume_columns(edge.source for edges in flow.values() for edge in edges)
        if not has_new_inputs:
            return all_flows
