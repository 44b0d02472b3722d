"""Which columns carry which markings."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

from forge_dagster.core.table_names import version_table
from forge_dagster.ingest.recipes import SourceRecipe
from forge_dagster.lineage.graph import ColumnGraph
from forge_dagster.lineage.recipes import Recipe
from forge_dagster.ontology.model import TypeModel
from forge_dagster.ontology.versions.record_migration import source_properties
from forge_dagster.pipeline.masking import MaskedColumns
from forge_dagster.sql.column_lineage.edges import ROWS, UNKNOWN_COLUMNS, Column

ColumnMarks = Iterable[tuple[Column, str]]


def declared_marks(table: str, recipe: Recipe) -> Iterator[tuple[Column, str]]:
    if not isinstance(recipe, TypeModel):
        yield from ((Column(table, name), each) for name, marks in recipe.markings.items() for each in marks)
        return
    yield from ((Column(table, prop.name), each) for prop in recipe.slots for each in prop.markings)
    # A marking goes with its field through every migration, in both directions.
    for version in recipe.earlier:
        old, later = version_table(table, version.number), recipe.versions[version.number :]
        origins = source_properties(recipe.versions[version.number - 1 :])
        for name, sources in origins.items():
            yield from ((Column(old, source), each) for source in sources for each in recipe.get_property(name).markings)
        for prop in (prop for prop in version.slots if prop.name not in later[0].columns):
            heirs = [Column(table, name) for name, sources in origins.items() if prop.name in sources]
            yield from ((column, each) for column in (Column(old, prop.name), *heirs) for each in prop.markings)


def declared_unmarks(table: str, recipe: Recipe) -> Iterator[tuple[Column, str]]:
    unmark = {prop.name: prop.unmark for prop in recipe.slots} if isinstance(recipe, TypeModel) else recipe.unmark
    tables = [table, f"raw.{table}"] if isinstance(recipe, SourceRecipe) else [table]
    return ((Column(own, name), each) for own in tables for name, marks in unmark.items() for each in marks)


def reference_key_pairs(recipes: Iterable[Recipe]) -> Iterator[tuple[Column, Column]]:
    """Each reference with the key that it holds."""
    for model in (each for each in recipes if isinstance(each, TypeModel)):
        for prop in model.slots:
            if prop.target:
                yield Column(model.table, prop.name), Column(f"objects.{prop.target.name}", prop.target.key)


@dataclass(frozen=True)
class Markings(MaskedColumns):
    graph: ColumnGraph = field(default_factory=ColumnGraph)
    by_column: Mapping[Column, frozenset[str]] = field(default_factory=dict)

    @classmethod
    def propagate(
        cls,
        graph: ColumnGraph,
        marks: ColumnMarks,
        unmarks: ColumnMarks,
        references: Iterable[tuple[Column, Column]],
        inherited: ColumnMarks = (),
    ) -> Self:
        """A marking goes up to the columns whose values flow in, and from all of these down to what is computed from
        them. It does not go through a column that only decides which rows a table has, nor one that is unmarked.

        Those that are `inherited` only go down.
        """
        declared, stops, found = _by_marking(graph, marks), _by_marking(graph, unmarks), defaultdict(set)
        holders = defaultdict(list)
        for reference, key in references:
            holders[key].append(reference)

        def up(column: Column) -> list[Column]:
            return [edge.source for edge in graph.incoming.get(column, ()) if edge.way == "value"]

        def down(column: Column) -> list[Column]:
            return [edge.source for edge in graph.outgoing.get(column, ())] + holders.get(column, [])

        below = _by_marking(graph, inherited)
        for marking in {*declared, *below}:
            columns = declared[marking]
            start = [*columns, *(reference for column in columns for reference in holders.get(column, ()))]
            for column in _reach(_reach(start, up, stops[marking]) | below[marking], down, stops[marking]):
                found[column].add(marking)
        return cls(graph, {column: frozenset(names) for column, names in found.items()})

    def without(self, allowed: Collection[str]) -> "Markings":
        left = {column: names.difference(allowed) for column, names in self.by_column.items()}
        return Markings(self.graph, {column: names for column, names in left.items() if names})

    def of_column(self, table: str, name: str) -> frozenset[str]:
        """A column that has left the project is in no graph any more, and may still be marked."""
        return self.by_column.get(self.graph.find(table, name) or Column(table, name), frozenset())

    def in_table(self, table: str) -> dict[str, frozenset[str]]:
        """OTHERS stands for the columns that are not known yet."""
        known = (*self.graph.columns(table), *(column for column in self.by_column if column.table == table))
        names = (*(column.name for column in known), UNKNOWN_COLUMNS)
        return {name: found for name in names if (found := self.of_column(table, name))}

    @property
    def is_empty(self) -> bool:
        return not self.by_column


def _by_marking(graph: ColumnGraph, marks: ColumnMarks) -> defaultdict[str, set[Column]]:
    found = defaultdict(set)
    for column, marking in marks:
        found[marking].add(graph.find(*column) or column)
    return found


def _reach(start: Iterable[Column], step: Callable[[Column], list[Column]], stops: set[Column]) -> set[Column]:
    found: set[Column] = set()
    waiting = list(start)
    while waiting:
        if (column := waiting.pop()) not in found and column not in stops and column.name != ROWS:
            found.add(column)
            waiting += step(column)
    return found
