"""The model of a query that lineage works on: a graph of relations, in which each column knows the columns it uses.

    SELECT o.amount * 2 AS x FROM orders o WHERE o.paid

    Select.x     uses  FromItem(o).amount  as a value    which uses  InputTable(orders).amount
    Select.rows  uses  FromItem(o).paid    as a filter   which uses  InputTable(orders).paid

Every relation has the extra column `rows`, which stands for which rows it has. A table's columns may not all be known,
as before a Python transform's first build. Then `unknown_columns` answers for any name that is asked for.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from forge_dagster.sql.column_lineage.edges import ROWS, UNKNOWN_COLUMNS, Column, Edge, Way, combine_ways
from forge_dagster.sql.column_lineage.fields import COPY, WHOLE, FieldPath, Route
from forge_dagster.sql.tree import Tree


@dataclass(frozen=True)
class Use:
    """An edge to a column that another column depends on."""

    output: "OutputColumn"
    way: Way = "value"
    #: False if the dependency is only possible, because a name could not be resolved for certain.
    sure: bool = True
    #: The calls of aggregates and windows that the column is an argument of, the outermost first.
    within: tuple[Tree, ...] = ()
    route: Route = WHOLE


#: Gives the uses for a column that a relation may have, by its name. UNKNOWN_COLUMNS asks for all such columns.
UnknownColumns = Callable[[str], list[Use]]


@dataclass(eq=False)
class OutputColumn:
    """A column of a relation, and the columns that it depends on."""

    owner: "Relation"
    #: None where only DuckDB could tell the name.
    name: str | None
    uses: list[Use] = field(default_factory=list)
    #: The input columns whose values flow into it. `equalities` fills this in when it first needs them.
    origins: set["OutputColumn"] | None = None


class Relation:
    """Anything in a query that has rows and columns."""

    def __init__(self, query: Tree | None = None, ctes: Sequence[Tree] = ()) -> None:
        #: The query for its rows, if it has one of its own.
        self.query = query
        #: The WITH clauses that the query can see, the outermost first.
        self.ctes = ctes
        self.outputs: list[OutputColumn] = []
        self.rows = OutputColumn(self, ROWS)
        #: Set if it may have more columns than `outputs`.
        self.unknown_columns: UnknownColumns | None = None

    def add_output(self, name: str | None, uses: Iterable[Use] = ()) -> OutputColumn:
        self.outputs.append(OutputColumn(self, name, list(uses)))
        return self.outputs[-1]

    def outputs_named(self, name: str) -> list[OutputColumn]:
        return [output for output in self.outputs if output.name and output.name.lower() == name.lower()]

    def column(self, name: str) -> list[Use]:
        """Return the uses that a column name stands for. A name that no output has may be any unknown column's."""
        if found := self.outputs_named(name):
            return [copy_of(output) for output in found]
        nameless = uses_of(output for output in self.outputs if output.name is None)
        return as_uncertain(nameless) + ask_unknown(self.unknown_columns, name)

    def all_columns(self) -> list[Use]:
        """Return uses of all its columns, known or not."""
        return uses_of(self.outputs) + ask_unknown(self.unknown_columns)

    def name_outputs(self, names: Sequence[str] | None) -> bool:
        """Give the outputs the names that DuckDB reported, if there is one for each. Return whether it did."""
        if not names or len(names) != len(self.outputs):
            return False
        for output, name in zip(self.outputs, names, strict=True):
            output.name = name
        return True


class InputTable(Relation):
    """A table that the query reads. `complete` says that it has no other columns than these."""

    def __init__(self, name: str, columns: Mapping[str, str], complete: bool) -> None:
        super().__init__()
        self.name = name
        self.types = columns
        for column in columns:
            self.add_output(column)
        if not complete:
            self.unknown_columns = lambda column: [Use(OutputColumn(self, column))]


class FromItem(Relation):
    """One member of a FROM clause: the relation `inner`, under an alias and with perhaps other column names."""

    def __init__(self, inner: Relation, node: Tree, alias: str, column_aliases: Sequence[str]) -> None:
        super().__init__()
        self.inner, self.node, self.alias = inner, node, alias
        self.rows.uses.append(Use(inner.rows))
        # Aliases go by position. If some columns are not known, an alias may be that of any column.
        any_column = as_uncertain(inner.all_columns()) if inner.unknown_columns and column_aliases else []
        for position, output in enumerate(inner.outputs):
            name = column_aliases[position] if position < len(column_aliases) else output.name
            self.add_output(name and self._unique_name(name), [copy_of(output), *any_column])
        for name in column_aliases[len(inner.outputs) :]:
            self.add_output(name, any_column)
        self.unknown_columns = inner.unknown_columns

    def _unique_name(self, name: str) -> str:
        """DuckDB calls a subquery's second column `a` by the name `a_1`."""
        candidates = (f"{name}_{number}" if number else name for number in range(len(self.outputs) + 1))
        return next(candidate for candidate in candidates if not self.outputs_named(candidate))


class Select(Relation):
    """One SELECT."""

    def __init__(self, query: Tree, ctes: Sequence[Tree]) -> None:
        super().__init__(query, ctes)
        self.from_items: list[FromItem] = []
        #: Whether it returns one row for each group, or one row for all rows.
        self.is_grouped = False
        #: Stands for the rows of its FROM clause as such. It is what `count(*)` and `row_number()` use.
        self.source_rows = OutputColumn(self, ROWS)


class SetOperation(Relation):
    """A UNION, INTERSECT or EXCEPT."""

    def __init__(self, query: Tree, ctes: Sequence[Tree]) -> None:
        super().__init__(query, ctes)
        #: For each operand that gives rows: the position there of each output, or None if the operand lacks it.
        #: The list is empty if the positions are not known.
        self.positions: dict[Relation, list[int | None]] = {}


class Pivot(Relation):
    """A PIVOT or UNPIVOT of the relation `source`."""

    def __init__(self, query: Tree, ctes: Sequence[Tree], source: Select) -> None:
        super().__init__(query, ctes)
        self.source = source
        #: The columns of `source` that it passes on. They are its first outputs.
        self.kept: list[OutputColumn] = []
        #: For each output that a PIVOT adds, the conditions on the source rows that go into it.
        self.cell_conditions: dict[OutputColumn, list[Tree]] = {}


def uses_of(outputs: Iterable[OutputColumn]) -> list[Use]:
    return [Use(output) for output in outputs]


def copy_of(output: OutputColumn) -> Use:
    """Return the use of a column that is passed on unchanged."""
    return Use(output, route=COPY)


def computed_from(uses: Iterable[Use]) -> list[Use]:
    """Return the uses of a value that is computed from another, so that their fields no longer correspond."""
    return [use if use.route == use.route.computed else replace(use, route=use.route.computed) for use in uses]


def along(route: Route, uses: Iterable[Use]) -> list[Use]:
    """Return the uses of a value that takes this route from another value, which has these uses."""
    return [replace(use, route=longer) for use in uses if (longer := route.after(use.route))]


def field_of(uses: Iterable[Use], names: Iterable[str]) -> list[Use]:
    """Return the uses of one field of a value. In JSON, a name with `*` or a quote may lead to other fields."""
    path: FieldPath = tuple(name.lower() for name in names)
    if any("*" in name or '"' in name for name in path):
        return computed_from(uses)
    return along(Route(path, is_copy=True), uses) if path else list(uses)


def as_uncertain(uses: Iterable[Use]) -> list[Use]:
    return [replace(use, sure=False, route=use.route.computed) for use in uses]


def used_for(way: Way, uses: Iterable[Use]) -> list[Use]:
    """Turn uses of values into uses in another way, such as "filter" for those of a WHERE clause."""
    return [replace(use, way=combine_ways(use.way, way), route=use.route.computed) for use in uses]


def ask_unknown(unknown: UnknownColumns | None, name: str = UNKNOWN_COLUMNS) -> list[Use]:
    """Return the uses for one unknown column, or by default for all. There are none if all columns are known."""
    return unknown(name) if unknown else []


def any_unknown(sources: Iterable[UnknownColumns | None]) -> UnknownColumns | None:
    """Combine several sources of unknown columns, any of which may have a column. None if there are none."""
    present = [source for source in sources if source]
    if not present:
        return None
    return lambda name: [use for source in present for use in source(name)]


def edges_of(uses: Iterable[Use]) -> Iterator[Edge]:
    """Follow uses down to the columns of the query's inputs, and yield an edge for each way to reach one."""
    waiting, seen = [(use.output, use.way, use.sure, use.route) for use in uses], set()
    while waiting:
        output, way, sure, route = reached = waiting.pop()
        if reached in seen:
            continue
        seen.add(reached)
        if isinstance(owner := output.owner, InputTable):
            name = output.name or ROWS
            yield Edge(Column(owner.name, name), way, sure, route.within(owner.types.get(name, "")))
        for use in output.uses:
            if longer := route.after(use.route):
                waiting.append((use.output, combine_ways(use.way, way), sure and use.sure, longer))
