"""A query as a graph of relations, in which each output column knows the columns that it uses."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from forge_dagster.sql.column_lineage.edges import ROWS, UNKNOWN_COLUMNS, Column, Edge, Way, combine_ways
from forge_dagster.sql.tree import Tree


@dataclass(frozen=True)
class Use:
    """`within` holds the aggregates and windows that the use is an argument of."""

    output: "OutputColumn"
    way: Way = "value"
    sure: bool = True
    within: tuple[Tree, ...] = ()


@dataclass(eq=False)
class OutputColumn:
    """`name` is None where only DuckDB could tell it."""

    owner: "Relation"
    name: str | None
    uses: list[Use] = field(default_factory=list)
    #: The inputs' columns that it takes its values from, once an equality has asked for them.
    origins: set["OutputColumn"] | None = None


class Relation:
    """`query` gives its rows, where there is one.

    `rest` is set if it may have further columns. It gives the uses of one by its name, or of any by OTHERS.
    """

    def __init__(self, query: Tree | None = None, ctes: Sequence[Tree] = ()) -> None:
        self.query = query
        #: The lists of CTEs that the query can see, from the outermost.
        self.ctes = ctes
        self.outputs: list[OutputColumn] = []
        self.rows = OutputColumn(self, ROWS)
        self.rest: Callable[[str], list[Use]] | None = None

    def add(self, name: str | None, uses: Iterable[Use] = ()) -> OutputColumn:
        self.outputs.append(OutputColumn(self, name, list(uses)))
        return self.outputs[-1]

    def named(self, name: str) -> list[OutputColumn]:
        return [output for output in self.outputs if output.name and output.name.lower() == name.lower()]

    def column(self, name: str) -> list[Use]:
        """The uses that a name stands for. It may be that of any column whose name is not known."""
        if found := self.named(name):
            return uses_of(found)
        nameless = uses_of(output for output in self.outputs if output.name is None)
        return as_uncertain(nameless) + (self.rest(name) if self.rest else [])

    def everything(self) -> list[Use]:
        return uses_of(self.outputs) + (self.rest(UNKNOWN_COLUMNS) if self.rest else [])


class InputTable(Relation):
    """An input of the query."""

    def __init__(self, name: str, columns: Iterable[str], complete: bool) -> None:
        super().__init__()
        self.name = name
        for column in columns:
            self.add(column)
        if not complete:
            self.rest = lambda column: [Use(OutputColumn(self, column))]


class FromItem(Relation):
    """One member of a FROM clause. `node` is its place in the tree."""

    def __init__(self, inner: Relation, node: Tree, alias: str, renamed: Sequence[str]) -> None:
        super().__init__()
        self.inner, self.node, self.alias = inner, node, alias
        self.rows.uses.append(Use(inner.rows))
        # Beside columns that are not known, no position is certain.
        blurred = as_uncertain(inner.everything()) if inner.rest and renamed else []
        for place, output in enumerate(inner.outputs):
            name = renamed[place] if place < len(renamed) else output.name
            self.add(name and self._unused(name), [Use(output), *blurred])
        for name in renamed[len(inner.outputs) :]:
            self.add(name, blurred)
        self.rest = inner.rest

    def _unused(self, name: str) -> str:
        candidates = (f"{name}_{number}" if number else name for number in range(len(self.outputs) + 1))
        return next(candidate for candidate in candidates if not self.named(candidate))


class Select(Relation):
    """One SELECT. `aggregates` says that it makes one row of each group. `counted` stands for its rows as such."""

    def __init__(self, query: Tree, ctes: Sequence[Tree]) -> None:
        super().__init__(query, ctes)
        self.leaves: list[FromItem] = []
        self.aggregates = False
        self.counted = OutputColumn(self, ROWS)


class SetOperation(Relation):
    """A set operation. For each part that gives rows, `places` has the position there of each of its own outputs."""

    def __init__(self, query: Tree, ctes: Sequence[Tree]) -> None:
        super().__init__(query, ctes)
        self.places: dict[Relation, list[int | None]] = {}


class Pivot(Relation):
    """A PIVOT or UNPIVOT. Its first outputs are the `kept` ones of `source`.

    `cells` has, for each output that a PIVOT adds, the conditions that its rows meet.
    """

    def __init__(self, query: Tree, ctes: Sequence[Tree], source: Select) -> None:
        super().__init__(query, ctes)
        self.source = source
        self.kept: list[OutputColumn] = []
        self.cells: dict[OutputColumn, list[Tree]] = {}


def uses_of(outputs: Iterable[OutputColumn]) -> list[Use]:
    return [Use(output) for output in outputs]


def as_uncertain(uses: Iterable[Use]) -> list[Use]:
    return [replace(use, sure=False) for use in uses]


def used_for(way: Way, uses: Iterable[Use]) -> list[Use]:
    return [replace(use, way=combine_ways(use.way, way)) for use in uses]


def edges_of(uses: Iterable[Use]) -> Iterator[Edge]:
    """Follow uses down to the query's inputs."""
    waiting, seen = [(use.output, use.way, use.sure) for use in uses], set()
    while waiting:
        output, way, sure = reached = waiting.pop()
        if reached not in seen:
            seen.add(reached)
            if isinstance(output.owner, InputTable):
                yield Edge(Column(output.owner.name, output.name or ROWS), way, sure)
            waiting += [(use.output, combine_ways(use.way, way), sure and use.sure) for use in output.uses]
