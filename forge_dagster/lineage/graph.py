"""The columns of a whole project and the edges between them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.table_names import find_name, unversioned
from forge_dagster.core.tables import UNKNOWN_SCHEMA, InferredSchema
from forge_dagster.lineage.flows import recipe_flows
from forge_dagster.lineage.recipes import Recipe
from forge_dagster.sql.column_lineage.edges import ROWS, UNKNOWN_COLUMNS, Column, Edge, Flow, Way, combine_ways
from forge_dagster.sql.engine import Engine


class ColumnGraph:
    """Names are found ignoring case. A column of a table is listed here before any edge leads from it."""

    def __init__(self) -> None:
        self._spellings: dict[str, dict[str, Column]] = defaultdict(dict)
        self.incoming: dict[Column, set[Edge]] = {}

    def add(self, flows: Mapping[str, Flow]) -> None:
        vars(self).pop("out_of", None)
        for table, flow in flows.items():
            for name in (ROWS, *flow):
                self._spelt(Column(table, name))
        for table, flow in flows.items():
            for name, edges in flow.items():
                self.incoming[self._spelt(Column(table, name))] |= {
                    e._replace(source=self._spelt(e.source)) for e in edges
                }

    def _spelt(self, column: Column) -> Column:
        known = self._spellings[column.table].setdefault(column.name.lower(), column)
        self.incoming.setdefault(known, set())
        return known

    @property
    def tables(self) -> list[str]:
        return [table for table, columns in self._spellings.items() if columns]

    def columns(self, table: str) -> list[Column]:
        return [
            column for column in self._spellings.get(table, {}).values() if column.name not in (ROWS, UNKNOWN_COLUMNS)
        ]

    def find(self, table: str, name: str) -> Column | None:
        """The column, or else the stand-in for those that are not known yet, if there may be any."""
        columns = self._spellings.get(table, {})
        return columns.get(name.lower()) or columns.get(UNKNOWN_COLUMNS)

    def direct_inputs(self, column: Column) -> Iterator[Edge]:
        yield from self.incoming.get(column, ())
        if column.name != ROWS:
            yield Edge(Column(column.table, ROWS))

    @cached_property
    def outgoing(self) -> Mapping[Column, list[Edge]]:
        """The edges turned round."""
        turned = defaultdict(list)
        for column in self.incoming:
            for edge in self.direct_inputs(column):
                turned[edge.source].append(edge._replace(source=column))
        return turned

    def upstream(self, columns: Iterable[Column]) -> set[Edge]:
        """Every way by which something reaches one of the columns."""
        return _paths(columns, self.direct_inputs, _backwards)

    def inputs_of(self, table: str, name: str) -> set[Edge]:
        """The columns of other datasets that lead into a column, or with ROWS into the table as a whole."""

        def is_own(column: Column) -> bool:
            return table in (column.table, unversioned(column.table))

        start = filter(None, [self.find(table, name)])
        paths = _paths(start, lambda column: self.incoming[column] if is_own(column) else (), _backwards)
        return {path for path in paths if not is_own(path.source) and path.source.name not in (ROWS, UNKNOWN_COLUMNS)}

    def downstream(self, columns: Iterable[Column]) -> set[Edge]:
        return _paths(columns, lambda column: self.outgoing.get(column, ()), combine_ways)


def _backwards(path: Way, edge: Way) -> Way:
    return combine_ways(edge, path)


def _paths(
    start: Iterable[Column], step: Callable[[Column], Iterable[Edge]], way: Callable[[Way, Way], Way]
) -> set[Edge]:
    found = {Edge(column) for column in start}
    waiting = list(found)
    while waiting:
        path = waiting.pop()
        longer = {Edge(edge.source, way(path.way, edge.way), path.sure and edge.sure) for edge in step(path.source)}
        waiting += longer - found
        found |= longer
    return found


def project_flows(
    engine: Engine, recipes: Mapping[str, Recipe], schemas: Mapping[str, InferredSchema], named: Iterable[Column] = ()
) -> list[Mapping[str, Flow]]:
    """The flows of recipes that are in the order of building.

    A table whose columns are not all known is taken to have those that anything reads or that are `named`. They may
    come from further up, and reach further down, so this goes round until no more turn up.
    """
    known = dict(schemas)

    def learn(columns: Iterable[Column]) -> bool:
        grown = False
        for table, name in columns:
            schema = known.get(table, UNKNOWN_SCHEMA)
            if not schema.complete and name not in (ROWS, UNKNOWN_COLUMNS) and not find_name(name, schema.columns):
                known[table], grown = replace(schema, columns={**schema.columns, name: TEXT}), True
        return grown

    learn(named)
    while True:
        found, again = [], False
        for table, recipe in recipes.items():
            found.append(recipe_flows(engine, table, recipe, known))
            for name, flow in found[-1].items():
                learn(Column(name, column) for column in flow)
                again |= learn(edge.source for edges in flow.values() for edge in edges)
        if not again:
            return found
