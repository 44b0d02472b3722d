"""Works out which columns carry which markings, by spreading the declared ones along the column graph."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Self

from forge_dagster.core.caching import cached_property
from forge_dagster.core.table_names import Namespace, version_table
from forge_dagster.core.tables import InferredSchema
from forge_dagster.ingest.recipes import SourceRecipe
from forge_dagster.lineage.field_names import columns_meant
from forge_dagster.lineage.graph import ColumnGraph
from forge_dagster.lineage.recipes import Recipe
from forge_dagster.ontology.model import TypeModel, TypeVersion
from forge_dagster.ontology.versions.record_migration import source_properties
from forge_dagster.pipeline.masking import MaskedColumns
from forge_dagster.sql.column_lineage.edges import ROWS, UNKNOWN_COLUMNS, Column, Edge
from forge_dagster.sql.column_lineage.fields import FieldPath

#: Pairs of a column, or a field of one, and the name of a marking.
ColumnMarks = Iterable[tuple[Column, str]]


def declared_marks(table: str, recipe: Recipe, schema: InferredSchema) -> Iterator[tuple[Column, str]]:
    """Yield each column or field that a recipe marks, with the marking. `schema` is that of its table."""
    if not isinstance(recipe, TypeModel):
        for written, marking in _column_marks(table, recipe.markings):
            yield from product(columns_meant(written, schema), [marking])
        return
    yield from _column_marks(table, {prop.name: prop.markings for prop in recipe.slots})
    for version in recipe.earlier:
        yield from _marks_across_migrations(table, recipe, version)


def _marks_across_migrations(table: str, model: TypeModel, version: TypeVersion) -> Iterator[tuple[Column, str]]:
    """Yield the marks that follow a property through the migrations since an earlier version, in both directions."""
    old_table = version_table(table, version.number)
    origins = source_properties(model.versions[version.number - 1 :])

    # Backwards: a property's marking covers the old properties that it was made from.
    for name, sources in origins.items():
        for source in sources:
            yield from product([Column(old_table, source)], model.get_property(name).markings)

    # Forwards: a property that the next version drops keeps its marking, and passes it to what was made from it.
    next_version = model.versions[version.number]
    for prop in version.slots:
        if prop.name not in next_version.columns:
            successors = [Column(table, name) for name, sources in origins.items() if prop.name in sources]
            yield from product([Column(old_table, prop.name), *successors], prop.markings)


def declared_unmarks(table: str, recipe: Recipe) -> Iterator[tuple[Column, str]]:
    """Yield each column that a recipe exempts from a marking, with the marking."""
    if isinstance(recipe, TypeModel):
        yield from _column_marks(table, {prop.name: prop.unmark for prop in recipe.slots})
        return
    yield from _column_marks(table, recipe.unmark)
    if isinstance(recipe, SourceRecipe):
        yield from _column_marks(Namespace.RAW.table(table), recipe.unmark)


def _column_marks(table: str, by_column: Mapping[str, Iterable[str]]) -> ColumnMarks:
    return [(Column(table, name), marking) for name, markings in by_column.items() for marking in markings]


def reference_key_pairs(recipes: Iterable[Recipe]) -> Iterator[tuple[Column, Column]]:
    """Yield each reference property, with the key property of the type that it points to."""
    for recipe in recipes:
        if not isinstance(recipe, TypeModel):
            continue
        for prop in recipe.slots:
            if prop.target:
                key = Column(Namespace.OBJECTS.table(prop.target.name), prop.target.key)
                yield Column(recipe.table, prop.name), key


@dataclass(frozen=True)
class Markings(MaskedColumns):
    """The markings of every column of a project, declared or inherited.

    A column counts as marked if any of its fields is. Only `masked_fields` tells which, for a caller that can mask
    those alone.
    """

    graph: ColumnGraph = field(default_factory=ColumnGraph)
    #: The columns and fields that are marked as a whole.
    by_part: Mapping[Column, frozenset[str]] = field(default_factory=dict)

    @cached_property
    def by_column(self) -> Mapping[Column, frozenset[str]]:
        """The markings of each column that has any, in itself or in a field."""
        return {column: frozenset().union(*parts.values()) for column, parts in self._parts_by_column.items()}

    @cached_property
    def _parts_by_column(self) -> Mapping[Column, Mapping[FieldPath, frozenset[str]]]:
        parts: defaultdict[Column, dict[FieldPath, frozenset[str]]] = defaultdict(dict)
        for part, markings in self.by_part.items():
            parts[part.whole][part.field] = markings
        return dict(parts)

    @property
    def marks(self) -> list[tuple[Column, str]]:
        """Each marked column or field with each of its markings."""
        return [(part, marking) for part, markings in self.by_part.items() for marking in markings]

    @classmethod
    def propagate(
        cls,
        graph: ColumnGraph,
        marks: ColumnMarks,
        unmarks: ColumnMarks,
        references: Iterable[tuple[Column, Column]],
        inherited: ColumnMarks = (),
    ) -> Self:
        """Spread the declared markings to every column that could reveal a marked value.

        A marking first goes upstream, to the columns whose values flow into the marked one. From all of these it goes
        downstream, to whatever is computed from them. It stops at a column that is unmarked, and it does not pass
        through `ROWS`, so filtering by a marked column does not mark the whole table. A reference holds its target's
        key, so it carries that key's markings.

        The `inherited` marks only go downstream.
        """
        references_to = defaultdict(list)
        for reference, key in references:
            references_to[key].append(reference)

        def value_inputs(part: Column) -> list[Column]:
            return _sources(part, (edge for edge in graph.incoming.get(part.whole, ()) if edge.way == "value"))

        def dependents(part: Column) -> list[Column]:
            return _sources(part, graph.outgoing.get(part.whole, ())) + references_to.get(part.whole, [])

        declared_columns = _columns_by_marking(graph, marks)
        unmarked_columns = _columns_by_marking(graph, unmarks)
        inherited_columns = _columns_by_marking(graph, inherited)
        by_column = defaultdict(set)
        for marking in {*declared_columns, *inherited_columns}:
            declared, stops = declared_columns[marking], unmarked_columns[marking]
            referring = [reference for column in declared for reference in references_to.get(column, ())]
            upstream = _reachable([*declared, *referring], value_inputs, stops)
            for column in _reachable(upstream | inherited_columns[marking], dependents, stops):
                by_column[column].add(marking)
        return cls(graph, {column: frozenset(names) for column, names in by_column.items()})

    def without(self, allowed: Collection[str]) -> "Markings":
        """Return what stays masked for a role that may see these markings."""
        remaining = {column: names.difference(allowed) for column, names in self.by_part.items()}
        return Markings(self.graph, {column: names for column, names in remaining.items() if names})

    def of_column(self, table: str, name: str) -> frozenset[str]:
        """Return a column's markings. One that has left the project is not in the graph, but may still be marked."""
        return self.by_column.get(self.graph.find(table, name) or Column(table, name), frozenset())

    def of_part(self, part: Column) -> frozenset[str]:
        """Return the markings of a column or field: its own, and those of the fields around it and inside it."""
        parts = self._parts_by_column.get(self.graph.find(*part.whole) or part.whole, {})
        path = part.field
        return frozenset().union(*(names for other, names in parts.items() if other[: len(path)] == path[: len(other)]))

    def masked_fields(self, table: str, name: str) -> Collection[FieldPath]:
        """Return the marked fields of a column. The empty path stands for all of it."""
        return self._parts_by_column.get(self.graph.find(table, name) or Column(table, name), {}).keys()

    def in_table(self, table: str) -> dict[str, frozenset[str]]:
        """Return a table's marked columns. `UNKNOWN_COLUMNS` stands for those that are not known yet."""
        columns = [*self.graph.columns(table), *self._marked_by_table.get(table, ())]
        names = [*(column.name for column in columns), UNKNOWN_COLUMNS]
        return {name: markings for name in names if (markings := self.of_column(table, name))}

    @cached_property
    def _marked_by_table(self) -> Mapping[str, list[Column]]:
        by_table = defaultdict(list)
        for column in self.by_column:
            by_table[column.table].append(column)
        return by_table

    @property
    def is_empty(self) -> bool:
        return not self.by_column


def _columns_by_marking(graph: ColumnGraph, marks: ColumnMarks) -> defaultdict[str, set[Column]]:
    columns = defaultdict(set)
    for column, marking in marks:
        known = graph.find(*column.whole) or column.whole
        # The placeholder for unknown columns has no fields.
        columns[marking].add(known if known.name == UNKNOWN_COLUMNS else known.with_field(column.field))
    return columns


def _sources(part: Column, edges: Iterable[Edge]) -> list[Column]:
    path = part.field
    return [source for edge in edges if (source := edge.source_of(path))]


def _reachable(
    start: Iterable[Column], neighbours: Callable[[Column], list[Column]], stops: set[Column]
) -> set[Column]:
    """Return the columns that can be reached from `start` without entering one of `stops` or a table's `ROWS`."""
    reached: set[Column] = set()
    pending = list(start)
    while pending:
        column = pending.pop()
        if column not in reached and column.whole not in stops and column.name != ROWS:
            reached.add(column)
            pending += neighbours(column)
    return reached
