"""Which columns carry which markings."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

from forge_dagster.lineage.edges import OTHERS, ROWS, Column
from forge_dagster.lineage.graph import Graph
from forge_dagster.lineage.recipes import Recipe, SourceRecipe
from forge_dagster.ontology.migration import made_from
from forge_dagster.ontology.model import Model
from forge_dagster.tables import version_table

MASK = "***"
Marks = Iterable[tuple[Column, str]]


def masked(value: str | None, hidden: bool) -> str | None:
    """A missing value is masked too, or the mask would tell who has one."""
    return MASK if hidden else value


def declared_marks(table: str, recipe: Recipe) -> Iterator[tuple[Column, str]]:
    if not isinstance(recipe, Model):
        yield from ((Column(table, name), each) for name, marks in recipe.markings.items() for each in marks)
        return
    yield from ((Column(table, slot.name), each) for slot in recipe.slots for each in slot.markings)
    # A marking goes with its field through every migration, in both directions.
    for version in recipe.earlier:
        old, later = version_table(table, version.number), recipe.versions[version.number :]
        origins = made_from(recipe.versions[version.number - 1 :])
        for name, sources in origins.items():
            yield from ((Column(old, source), each) for source in sources for each in recipe.slot(name).markings)
        for slot in (slot for slot in version.slots if slot.name not in later[0].columns):
            heirs = [Column(table, name) for name, sources in origins.items() if slot.name in sources]
            yield from ((column, each) for column in (Column(old, slot.name), *heirs) for each in slot.markings)


def declared_unmarks(table: str, recipe: Recipe) -> Iterator[tuple[Column, str]]:
    unmark = {slot.name: slot.unmark for slot in recipe.slots} if isinstance(recipe, Model) else recipe.unmark
    tables = [table, f"raw.{table}"] if isinstance(recipe, SourceRecipe) else [table]
    return ((Column(own, name), each) for own in tables for name, marks in unmark.items() for each in marks)


def keys_referred_to(recipes: Iterable[Recipe]) -> Iterator[tuple[Column, Column]]:
    """Each reference with the key that it holds."""
    for model in (each for each in recipes if isinstance(each, Model)):
        for slot in model.slots:
            if slot.target:
                yield Column(model.table, slot.name), Column(f"objects.{slot.target.name}", slot.target.key)


@dataclass(frozen=True)
class Markings:
    graph: Graph = field(default_factory=Graph)
    by_column: Mapping[Column, frozenset[str]] = field(default_factory=dict)

    @classmethod
    def spread(
        cls,
        graph: Graph,
        marks: Marks,
        unmarks: Marks,
        references: Iterable[tuple[Column, Column]],
        inherited: Marks = (),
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
            return [edge.source for edge in graph.into.get(column, ()) if edge.way == "value"]

        def down(column: Column) -> list[Column]:
            return [edge.source for edge in graph.out_of.get(column, ())] + holders.get(column, [])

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

    def of(self, table: str, name: str) -> frozenset[str]:
        """A column that has left the project is in no graph any more, and may still be marked."""
        return self.by_column.get(self.graph.find(table, name) or Column(table, name), frozenset())

    def in_table(self, table: str) -> dict[str, frozenset[str]]:
        """OTHERS stands for the columns that are not known yet."""
        known = (*self.graph.columns(table), *(column for column in self.by_column if column.table == table))
        names = (*(column.name for column in known), OTHERS)
        return {name: found for name in names if (found := self.of(table, name))}

    def in_type(self, model: Model) -> "TypeSecrets":
        statements = f"statements.{model.name}"
        tables = [model.table, *(version_table(model.table, version.number) for version in model.versions)]
        times = {name for name in ("valid_from", "valid_to") if self.of(statements, name)}
        properties = {name for table in tables for name in self.in_table(table)}
        if self.by_column:
            # Nothing tells any more what these were made from.
            retired = (version for version in model.earlier if not version.readable)
            properties |= {name for version in retired for name in version.columns if name not in model.columns}
        key = any(self.of(model.table, name) for name in model.keys)
        rows = any(self.in_table(origin.dataset) for origin in model.mappings.values())
        return TypeSecrets(frozenset(properties), frozenset(times), key, bool(self.of(statements, "record")), rows)


@dataclass(frozen=True)
class TypeSecrets:
    """What is marked in the tables and reports that list a type's values by property, in any of its versions.

    `key` and `record` say that the names of objects and of records are. `rows` says that the mappings' datasets have
    a marked column.
    """

    properties: frozenset[str]
    times: frozenset[str]
    key: bool
    record: bool
    rows: bool

    def hides(self, name: str | None) -> bool:
        """A value of no one property shows several, or a whole row."""
        return name in self.properties | self.times if name else bool(self.properties) or self.rows

    def tells(self, model: Model, name: str) -> bool:
        """Whether the reason for refusing a value may quote a marked one."""
        return name in self.properties and (name in model.keys or model.columns.get(name) == "BLOB")


NO_SECRETS = TypeSecrets(frozenset(), frozenset(), key=False, record=False, rows=False)


def _by_marking(graph: Graph, marks: Marks) -> defaultdict[str, set[Column]]:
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
