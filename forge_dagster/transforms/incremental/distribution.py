"""How a query's inputs can be dealt out to tasks, so that the tasks' results together are the query's.

Each part of the query is either whole in every task, or dealt out too. Of a part that is dealt out, some columns may
be known to place its rows: all rows that agree in one of them are in the task that its hash names.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import product

from forge_dagster.core.errors import NotIncrementalError
from forge_dagster.core.quoting import ident
from forge_dagster.sql import nodes
from forge_dagster.sql.engine import Engine, SqlError, empty_table_sql
from forge_dagster.sql.tree import Tree, parse, render, walk
from forge_dagster.transforms.incremental import joins
from forge_dagster.transforms.incremental.analysis import build_relation, sql_errors_as_obstacles
from forge_dagster.transforms.incremental.relation import InputRelation, Relation, RelationContext
from forge_dagster.transforms.incremental.select import SelectRelation
from forge_dagster.transforms.incremental.set_operations import SetOperation
from forge_dagster.transforms.incremental.template import TemplateRelation, slots_in

#: In place of an expression: the table is dealt out as its rows lie, which moves none.
ANYHOW = ""
#: What it costs to send a row to the task of its hash, in rows read.
SHUFFLE_COST = 4
_MOST_WAYS = 300


def hash_key(sql: str, type_: str) -> tuple[str, str]:
    """An expression and its type, such that equal values of one type have one hash."""
    return (f"({sql})::BIGINT", "BIGINT") if type_ == "INTEGER" else (sql, type_)


@dataclass(frozen=True)
class _Way:
    """`tables` says of each input what it is dealt out by, or None. `placing` is None for a part that is whole.

    It holds the type of each column that places rows, or of an expression over an input.
    """

    tables: Mapping[str, str | None] = field(default_factory=dict)
    placing: Mapping[Hashable, str] | None = None

    def with_(self, other: "_Way") -> "_Way | None":
        agree = all(self.tables.get(table, by) == by for table, by in other.tables.items())
        return replace(self, tables={**self.tables, **other.tables}) if agree else None


class DistributionPlanner:
    """`columns` and `rows` are those of each input. It needs no data."""

    def __init__(
        self, engine: Engine, query: str, columns: Mapping[str, Mapping[str, str]], rows: Mapping[str, int], tasks: int
    ) -> None:
        self._engine, self._rows, self._tasks = engine, rows, tasks
        #: What keeps the query in one task, and the node that has it.
        self.obstacle: tuple[str, Tree] = ("its form", {})
        #: Each way as what the inputs that are dealt out go by, the cheapest first.
        self.distributions: list[dict[str, str]] = []
        self._known: dict[Relation, list[_Way]] = {}
        context = RelationContext(engine)
        inputs = {
            name: InputRelation(context, empty_table_sql(own), empty_table_sql(own), None)
            for name, own in columns.items()
        }
        self._names = {relation: name for name, relation in inputs.items()}
        self._expressions: dict[Relation, dict[str, str]] = {}
        try:
            root = build_relation(context, query, inputs)
            self._named = nodes.column_names([parse(engine, query)]) | self._joined_by(root)
            with sql_errors_as_obstacles():
                self._find_expressions(root)
                found = [way.tables for way in self._of(root) if way.placing is not None]
        except NotIncrementalError as obstacle:
            self.obstacle, found = (str(obstacle), {}), []
        self.distributions = [{table: by for table, by in tables.items() if by is not None} for tables in found]

    def cost(self, way: Mapping[str, str | None]) -> float:
        """How many rows' work one task has."""
        shares = {None: 1, ANYHOW: 1 / self._tasks}
        return sum(rows * shares.get(way.get(table), SHUFFLE_COST / self._tasks) for table, rows in self._rows.items())

    def _joined_by(self, relation: Relation) -> set[str]:
        own = joins.names_in_conditions(relation.tree["from_table"]) if isinstance(relation, SelectRelation) else set()
        return own.union(*map(self._joined_by, relation.children))

    def _find_expressions(self, relation: Relation) -> None:
        for block in [relation] if isinstance(relation, SelectRelation) and not relation.grouping.is_row_wise else []:
            for slot, sql in filter(None, (self._over_one_input(block, key) for key in block.grouping.keys)):
                source = block.slots[slot].relation
                try:
                    [(_, type_)] = self._engine.describe(f"SELECT {sql} FROM {source.view('new')}")
                except SqlError:
                    continue
                self._expressions.setdefault(source, {})[sql] = type_
        for part in relation.children:
            self._find_expressions(part)

    def _over_one_input(self, block: SelectRelation, key: Tree) -> tuple[int, str] | None:
        """The slot and SQL of a key that is computed from one table. It may fail for a row that WHERE leaves out."""
        found = {block.scope.column_of(node) for node in walk(key) if node.get("class") == "COLUMN_REF"}
        slots = {column[0] if column else None for column in found}
        # Without its table's alias, a name may come to mean a lambda's parameter or a function's schema.
        is_fragile = any(
            node.get("class") == "LAMBDA" or node.get("schema", "") not in ("", "main") for node in walk(key)
        )
        if block.scope.column_of(key) or is_fragile or len(slots) != 1 or (slot := slots.pop()) is None:
            return None
        if slots_in(key) or not isinstance(block.slots[slot].relation, InputRelation):
            return None

        def own(node: Tree) -> Tree | None:
            return nodes.column(column[1]) if (column := block.scope.column_of(node)) else None

        item = nodes.named(nodes.rewritten(key, own), "")
        return slot, f"TRY({render(self._engine, nodes.select([item], {'type': 'EMPTY'})).removeprefix('SELECT ')})"

    def _of(self, relation: Relation) -> list[_Way]:
        if relation not in self._known:
            self._known[relation] = self._best(self._ways_of(relation))
        return self._known[relation]

    def _best(self, ways: Iterable[_Way | None]) -> list[_Way]:
        """The one in which all is whole is always kept, since a part above may need it."""
        ranked = sorted(filter(None, ways), key=lambda way: self.cost(way.tables))
        return ranked[:_MOST_WAYS] + [way for way in ranked[_MOST_WAYS:] if way.placing is None]

    def _ways_of(self, relation: Relation) -> Iterable[_Way | None]:
        if isinstance(relation, InputRelation):
            return self._of_input(relation)
        if isinstance(relation, SetOperation):
            return self._of_set(relation)
        if isinstance(relation, SelectRelation):
            return self._of_block(relation)
        assert isinstance(relation, TemplateRelation)
        whole = self._whole(relation.children)
        self._blame(next(relation.obstacles()), relation.tree, map(self._of, relation.children), [whole])
        return [whole]

    def _blame(self, what: str, tree: Tree, given: Iterable[list[_Way]], left: Iterable[_Way | None]) -> None:
        was_dealt = any(way.placing is not None for ways in given for way in ways)
        if was_dealt and not any(way and way.placing is not None for way in left):
            self.obstacle = what, tree

    def _whole(self, relations: Iterable[Relation]) -> _Way:
        return _Way(
            {t: None for each in relations for way in self._of(each) if way.placing is None for t in way.tables}
        )

    def _of_input(self, relation: InputRelation) -> Iterator[_Way]:
        table = self._names[relation]
        yield from (_Way({table: None}), _Way({table: ANYHOW}, {}))
        for number, (name, type_) in enumerate(relation.columns.items()):
            # A star may stand for the first few.
            if name.lower() in self._named or number < 3:
                by, type_ = hash_key(ident(name), type_)
                yield _Way({table: by}, {name: type_})
        for sql, type_ in self._expressions.get(relation, {}).items():
            by, type_ = hash_key(sql, type_)
            yield _Way({table: by}, {("expression", sql): type_})

    def _combined(self, left: list[_Way], right: list[_Way], rule: Callable[[_Way, _Way], _Way | None]) -> list[_Way]:
        return self._best(rule(both, other) for one, other in product(left, right) if (both := one.with_(other)))

    def _of_set(self, relation: SetOperation) -> list[_Way]:
        def aligned(part: Relation, way: _Way) -> _Way:
            own = relation.counterparts(part).items()
            kept = {name: it for name, it in own if it in (way.placing or ()) and part.columns[it or ""] == types[name]}
            return way if way.placing is None else replace(way, placing={n: way.placing[it] for n, it in kept.items()})

        def together(one: _Way, other: _Way) -> _Way | None:
            if one.placing is None or other.placing is None:
                return one if one.placing is other.placing else None
            return replace(
                one, placing={name: type_ for name, type_ in one.placing.items() if other.placing.get(name) == type_}
            )

        types = relation.columns
        parts = [[aligned(part, way) for way in self._of(part)] for part in relation.children]
        ways = reduce(lambda left, right: self._combined(left, right, together), parts)
        ways = [way for way in ways if way.placing != {} or relation.only_appends]
        self._blame("a set operation or DISTINCT over parts that are not dealt out alike", {}, parts, ways)
        return ways

    def _of_block(self, block: SelectRelation) -> list[_Way]:
        source = block.tree["from_table"]
        subqueries = [index for index in range(len(block.slots)) if index not in joins.leaf_slots(source)]
        whole = self._whole(block.slots[index].relation for index in subqueries)
        ways = [both for way in self._of_source(block, source) if (both := way.with_(whole))]
        first = next((node for node in walk(block.tree) if node.get("class") == "SUBQUERY" and slots_in(node)), source)
        message = "a subquery that reads all of a table" if subqueries else "a join that no equal columns divide"
        self._blame(message, first, map(self._of, block.children), ways)
        grouping = block.grouping
        keys = set() if grouping.is_row_wise else {self._placed_as(block, key) for key in grouping.keys}
        if not grouping.is_row_wise:
            given, ways = ways, [way for way in ways if way.placing is None or not keys.isdisjoint(way.placing)]
            message = grouping.obstacle or "groups that no column of an input keeps together"
            self._blame(message, next(iter([*grouping.windows, *grouping.aggregates]), block.tree), [given], ways)
        outputs = {name: self._placed_as(block, origin) for name, origin in block.origins.items()}
        # A grouping set that lacks a column has NULL for it.
        shown = {name: it for name, it in outputs.items() if len(block.tree["group_sets"]) < 2 or it in keys}
        return [
            way
            if way.placing is None
            else replace(way, placing={name: way.placing[it] for name, it in shown.items() if it in way.placing})
            for way in ways
        ]

    def _placed_as(self, block: SelectRelation, expression: Tree) -> Hashable:
        """What stands for an expression in the `placing` of a FROM clause."""
        if column := block.scope.column_of(expression):
            return column
        found = self._over_one_input(block, expression)
        return found and (found[0], ("expression", found[1]))

    def _of_source(self, block: SelectRelation, source: Tree) -> list[_Way]:
        if source["type"] == "SLOT":
            return [
                replace(way, placing=way.placing and {(source["slot"], it): t for it, t in way.placing.items()})
                for way in self._of(block.slots[source["slot"]].relation)
            ]
        if source["type"] != "JOIN":
            return [_Way()]
        pairs = list(joins.equalities(source, "left", block.scope.column_of))
        linear = joins.linear_sides(source)

        def joined(left: _Way, right: _Way) -> _Way | None:
            sides = {side: way.placing for side, way in (("left", left), ("right", right)) if way.placing is not None}
            if len(sides) == 2:
                meet = any(one in sides["left"] and sides["left"][one] == sides["right"].get(two) for one, two in pairs)
                kept = {it: type_ for side in linear for it, type_ in sides[side].items()}
                return replace(left, placing=kept) if meet else None
            if not sides:
                return left
            [(side, placing)] = sides.items()
            placing = dict(placing)
            for one, two in pairs if source["join_type"] == "INNER" else ():
                own, other = (one, two) if side == "left" else (two, one)
                if placing.get(own) == hash_key("", block.slots[other[0]].relation.columns[other[1]])[1]:
                    placing[other] = placing[own]
            return replace(left, placing=placing) if side in linear else None

        return self._combined(self._of_source(block, source["left"]), self._of_source(block, source["right"]), joined)
