"""Finds the ways to split a query's inputs among tasks, so that each task can run the unchanged query on its part.

**Idea.** Each input is either broadcast whole to every task, split arbitrarily, or split by the hash of a column or
an expression. Going up the query's relations, the planner keeps the combinations that each relation allows, and
tracks by which columns its rows are *partitioned*: all rows that agree in such a column are in the task that its hash
names. A GROUP BY needs its rows partitioned by one of its keys. A join of two split sides needs them partitioned by
columns that it compares.

    SELECT c.id, sum(o.amount) FROM orders o JOIN customers c ON o.customer = c.id GROUP BY c.id

    {"orders": '"customer"', "customers": '"id"'}   both are split by the join key
    {"orders": '"customer"'}                        customers is broadcast
    {"customers": '"id"'}                           orders is broadcast

**Invariant.** For every distribution that it returns, the UNION ALL of the tasks' results is the query's result.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import NamedTuple

from forge_dagster.core.errors import NotIncrementalError
from forge_dagster.core.quoting import ident
from forge_dagster.sql import nodes
from forge_dagster.sql.binding import name_parts
from forge_dagster.sql.engine import Engine, SqlError
from forge_dagster.sql.tree import Tree, parse, render, rewrite, walk
from forge_dagster.transforms.incremental import joins
from forge_dagster.transforms.incremental.analysis import build_relation, sql_errors_as_obstacles
from forge_dagster.transforms.incremental.joins import SlotColumn
from forge_dagster.transforms.incremental.limit import Limit
from forge_dagster.transforms.incremental.relation import InputRelation, Relation, RelationContext
from forge_dagster.transforms.incremental.select import SelectRelation
from forge_dagster.transforms.incremental.set_operations import SetOperation
from forge_dagster.transforms.incremental.template import TemplateRelation, slots_in

#: Stands in place of an expression to hash: the table is split as its rows are stored, which needs no shuffle.
ARBITRARY_SPLIT = ""
#: What it costs to send one row to the task of its hash, in rows read.
SHUFFLE_COST = 4
#: How many candidates are kept for each relation.
_MAX_CANDIDATES = 300
#: An input's first few columns are always tried as keys, since a star may use them without naming them.
_ALWAYS_TRIED_COLUMNS = 3


def hash_key(sql: str, type_: str) -> tuple[str, str]:
    """Return the SQL to hash for a value, and its type. An INTEGER is widened, to hash like an equal BIGINT."""
    if type_ == "INTEGER":
        return f"({sql})::BIGINT", "BIGINT"
    return sql, type_


class Obstacle(NamedTuple):
    """The construct that keeps a query in one task, and its node for the line number."""

    construct: str
    node: Tree


class _Expression(NamedTuple):
    """Stands for a computed key of an input, where otherwise a column's name would."""

    sql: str


@dataclass(frozen=True)
class _Candidate:
    """One way to distribute the inputs below a relation, and what it does to that relation's rows."""

    #: For each input: the SQL to hash, ARBITRARY_SPLIT, or None to broadcast it.
    inputs: Mapping[str, str | None] = field(default_factory=dict)
    #: Whether the tasks each have a part of the relation's rows. If not, each has all of them.
    is_split: bool = False
    #: What the split rows are partitioned by, each with the type that is hashed. An entry is a column's name or an
    #: `_Expression`. Within a FROM clause it is a pair of a slot's index and one of these.
    partitioned_by: Mapping[Hashable, str] = field(default_factory=dict)

    def with_inputs_of(self, other: "_Candidate") -> "_Candidate | None":
        """Add the inputs of another candidate. Return None if the two distribute an input differently."""
        if any(self.inputs.get(table, key) != key for table, key in other.inputs.items()):
            return None
        return replace(self, inputs={**self.inputs, **other.inputs})

    def with_outputs(self, outputs: Mapping[str, Hashable]) -> "_Candidate":
        """Restate the partitioning in terms of output columns. `outputs` says what each of them is made from."""
        known = self.partitioned_by
        return replace(self, partitioned_by={name: known[key] for name, key in outputs.items() if key in known})


def _any_split(candidates: Iterable[_Candidate]) -> bool:
    return any(candidate.is_split for candidate in candidates)


class DistributionPlanner:
    """Finds the distributions of one query from its inputs' `columns` and numbers of `rows`. It reads no data."""

    def __init__(
        self, engine: Engine, query: str, columns: Mapping[str, Mapping[str, str]], rows: Mapping[str, int], tasks: int
    ) -> None:
        self._engine, self._rows, self._tasks = engine, rows, tasks
        #: The valid distributions, the cheapest first. Each maps the inputs that it splits to the SQL to hash, or to
        #: ARBITRARY_SPLIT. The other inputs are broadcast.
        self.distributions: list[dict[str, str]] = []
        #: Why there are no distributions, if there are none.
        self.obstacle = Obstacle("its form", {})
        self._candidates_by_relation: dict[Relation, list[_Candidate]] = {}
        #: For each input, the SQL and type of the expressions over it that the query groups by.
        self._computed_keys: dict[Relation, dict[str, str]] = {}
        context = RelationContext(engine)
        inputs = {name: InputRelation(context, name, types, has_changed=False) for name, types in columns.items()}
        try:
            root = build_relation(context, query, inputs)
            self._names_in_query = name_parts([parse(engine, query)]) | _names_in_join_conditions(root)
            with sql_errors_as_obstacles():
                self._collect_computed_keys(root)
                candidates = self._candidates(root)
        except NotIncrementalError as error:
            self.obstacle = Obstacle(str(error), {})
            return
        self.distributions = [
            {table: key for table, key in candidate.inputs.items() if key is not None}
            for candidate in candidates
            if candidate.is_split
        ]

    def cost(self, distribution: Mapping[str, str | None]) -> float:
        """Estimate the work of one task, in rows read."""
        cost_per_row = {None: 1, ARBITRARY_SPLIT: 1 / self._tasks}
        shuffled = SHUFFLE_COST / self._tasks
        return sum(rows * cost_per_row.get(distribution.get(table), shuffled) for table, rows in self._rows.items())

    def _collect_computed_keys(self, relation: Relation) -> None:
        """Note keys such as `year(day)` in a relation and below it, since an input can be split by those too."""
        if isinstance(relation, SelectRelation) and not relation.grouping.is_row_wise:
            for index, sql in filter(None, (self._computed_key(relation, key) for key in relation.grouping.keys)):
                source = relation.slots[index].relation
                try:
                    [(_, type_)] = self._engine.describe(f"SELECT {sql} FROM {source.view('empty')}")
                except SqlError:
                    continue
                self._computed_keys.setdefault(source, {})[sql] = type_
        for child in relation.children:
            self._collect_computed_keys(child)

    def _computed_key(self, select: SelectRelation, key: Tree) -> tuple[int, str] | None:
        """Return the slot and the SQL of an expression that is computed from one input alone, or else None.

        `year(o.day)` becomes `TRY(year(day))`, since it will also be evaluated for rows that WHERE leaves out.
        """
        column_of = select.scope.column_of
        columns = {column_of(node) for node in walk(key) if node.get("class") == "COLUMN_REF"}
        indexes = {column[0] if column else None for column in columns}
        # Without its table's alias, a name may come to mean a lambda's parameter or a function's schema.
        needs_aliases = any(
            node.get("class") == "LAMBDA" or node.get("schema", "") not in ("", "main") for node in walk(key)
        )
        if column_of(key) or needs_aliases or len(indexes) != 1 or (index := indexes.pop()) is None:
            return None
        if slots_in(key) or not isinstance(select.slots[index].relation, InputRelation):
            return None

        def unqualify(node: Tree) -> Tree | None:
            column = column_of(node)
            return nodes.column(column[1]) if column else None

        query = render(self._engine, nodes.select([nodes.with_alias(rewrite(key, unqualify), "")]))
        return index, f"TRY({query.removeprefix('SELECT ')})"

    def _candidates(self, relation: Relation) -> list[_Candidate]:
        """Return the candidates that a relation allows, the cheapest first."""
        if relation not in self._candidates_by_relation:
            self._candidates_by_relation[relation] = self._cheapest(self._find_candidates(relation))
        return self._candidates_by_relation[relation]

    def _cheapest(self, candidates: Iterable[_Candidate]) -> list[_Candidate]:
        """Keep the cheapest candidates, and the one that broadcasts everything, which a parent may need."""
        ranked = sorted(candidates, key=lambda candidate: self.cost(candidate.inputs))
        return ranked[:_MAX_CANDIDATES] + [each for each in ranked[_MAX_CANDIDATES:] if not each.is_split]

    def _find_candidates(self, relation: Relation) -> Iterable[_Candidate]:
        if isinstance(relation, InputRelation):
            return self._input_candidates(relation)
        if isinstance(relation, SetOperation):
            return self._set_operation_candidates(relation)
        if isinstance(relation, SelectRelation):
            return self._select_candidates(relation)
        assert isinstance(relation, TemplateRelation | Limit)
        candidates = [self._broadcast(relation.children)]
        obstacle = Obstacle(next(relation.own_obstacles(), "UNPIVOT"), relation.tree)
        self._note_obstacle(obstacle, map(self._candidates, relation.children), candidates)
        return candidates

    def _note_obstacle(self, obstacle: Obstacle, before: Iterable[list[_Candidate]], after: list[_Candidate]) -> None:
        """Blame a construct if its rows could be split before it, and cannot be after it."""
        if any(map(_any_split, before)) and not _any_split(after):
            self.obstacle = obstacle

    def _broadcast(self, relations: Iterable[Relation]) -> _Candidate:
        """Return the candidate in which every task has all rows of these relations."""
        unsplit = (each for relation in relations for each in self._candidates(relation) if not each.is_split)
        return _Candidate({table: None for candidate in unsplit for table in candidate.inputs})

    def _combine(
        self,
        lefts: list[_Candidate],
        rights: list[_Candidate],
        rule: Callable[[_Candidate, _Candidate], _Candidate | None],
    ) -> list[_Candidate]:
        """Apply a rule to each compatible pair. The rule's first argument has the inputs of both."""
        pairs = ((left.with_inputs_of(right), right) for left, right in product(lefts, rights))
        return self._cheapest(filter(None, (rule(left, right) for left, right in pairs if left)))

    def _input_candidates(self, relation: InputRelation) -> Iterator[_Candidate]:
        table = relation.name
        yield _Candidate({table: None})
        yield _Candidate({table: ARBITRARY_SPLIT}, is_split=True)
        for position, (name, type_) in enumerate(relation.columns.items()):
            if name.lower() in self._names_in_query or position < _ALWAYS_TRIED_COLUMNS:
                key, key_type = hash_key(ident(name), type_)
                yield _Candidate({table: key}, is_split=True, partitioned_by={name: key_type})
        for sql, type_ in self._computed_keys.get(relation, {}).items():
            key, key_type = hash_key(sql, type_)
            yield _Candidate({table: key}, is_split=True, partitioned_by={_Expression(sql): key_type})

    def _set_operation_candidates(self, operation: SetOperation) -> list[_Candidate]:
        """All children are split or none is. Except in UNION ALL, equal rows must also be in the same task."""
        by_child = []
        for child in operation.children:
            # A cast would change the hash.
            uncast = {
                name: column
                for name, column in operation.child_columns(child).items()
                if column and child.columns[column] == operation.columns[name]
            }
            by_child.append([candidate.with_outputs(uncast) for candidate in self._candidates(child)])
        candidates = by_child[0]
        for others in by_child[1:]:
            candidates = self._combine(candidates, others, _union_candidate)
        if not operation.is_union_all:
            candidates = [each for each in candidates if not each.is_split or each.partitioned_by]
        obstacle = Obstacle("a set operation or DISTINCT whose inputs cannot be partitioned alike", {})
        self._note_obstacle(obstacle, by_child, candidates)
        return candidates

    def _select_candidates(self, select: SelectRelation) -> list[_Candidate]:
        """A SELECT that combines rows needs them partitioned by one of its keys."""
        candidates, grouping = self._from_where_candidates(select), select.grouping
        keys: set[Hashable] = set()
        if not grouping.is_row_wise:
            keys = {self._partition_key(select, key) for key in grouping.keys}
            before = candidates
            candidates = [each for each in before if not each.is_split or not keys.isdisjoint(each.partitioned_by)]
            construct = grouping.obstacle or "groups by whose keys no input can be partitioned"
            node = next(iter([*grouping.windows, *grouping.aggregates]), select.tree)
            self._note_obstacle(Obstacle(construct, node), [before], candidates)
        outputs = {name: self._partition_key(select, each) for name, each in select.output_expressions.items()}
        if grouping.has_grouping_sets:
            # A grouping set that lacks a column has NULL for it in every task.
            outputs = {name: key for name, key in outputs.items() if key in keys}
        return [candidate.with_outputs(outputs) for candidate in candidates]

    def _partition_key(self, select: SelectRelation, expression: Tree) -> Hashable:
        """Return what stands for an expression in the `partitioned_by` of a FROM clause, or None."""
        if column := select.scope.column_of(expression):
            return column
        if computed := self._computed_key(select, expression):
            index, sql = computed
            return index, _Expression(sql)
        return None

    def _from_where_candidates(self, select: SelectRelation) -> list[_Candidate]:
        """Return the candidates of a SELECT's FROM clause in which its subqueries see all rows of their tables."""
        joined_slots = joins.leaf_slots(select.source)
        in_subqueries = [slot.relation for index, slot in enumerate(select.slots) if index not in joined_slots]
        broadcast = self._broadcast(in_subqueries)
        combined = (each.with_inputs_of(broadcast) for each in self._source_candidates(select, select.source))
        candidates = list(filter(None, combined))
        subqueries = (node for node in walk(select.tree) if node.get("class") == "SUBQUERY" and slots_in(node))
        construct = (
            "a subquery that reads all of a table"
            if in_subqueries
            else "a join whose sides cannot be partitioned by its key"
        )
        obstacle = Obstacle(construct, next(subqueries, select.source))
        self._note_obstacle(obstacle, map(self._candidates, select.children), candidates)
        return candidates

    def _source_candidates(self, select: SelectRelation, source: Tree) -> list[_Candidate]:
        """Return the candidates of a part of a FROM clause."""
        if source["type"] == "SLOT":
            index = source["slot"]
            return [
                replace(each, partitioned_by={(index, key): type_ for key, type_ in each.partitioned_by.items()})
                for each in self._candidates(select.slots[index].relation)
            ]
        if source["type"] != "JOIN":
            return [_Candidate()]
        equalities = list(joins.equal_columns(source, "left", select.scope.column_of))
        lefts = self._source_candidates(select, source["left"])
        rights = self._source_candidates(select, source["right"])
        return self._combine(lefts, rights, partial(_join_candidate, select, source, equalities))


def _union_candidate(left: _Candidate, right: _Candidate) -> _Candidate | None:
    """Two children of a set operation together are partitioned by the columns that partition both."""
    if left.is_split != right.is_split:
        return None
    shared = {name: type_ for name, type_ in left.partitioned_by.items() if right.partitioned_by.get(name) == type_}
    return replace(left, partitioned_by=shared)


def _join_candidate(
    select: SelectRelation,
    join: Tree,
    equalities: Sequence[tuple[SlotColumn, SlotColumn]],
    left: _Candidate,
    right: _Candidate,
) -> _Candidate | None:
    """Return the candidate for a join of two sides, or None if the tasks would miss matches or repeat rows."""
    if not left.is_split and not right.is_split:
        return left
    keys = {"left": left.partitioned_by, "right": right.partitioned_by}
    linear_sides = joins.linear_sides(join)
    if left.is_split and right.is_split:
        # Matching rows must be in the same task. A side that may be padded with NULL loses its partitioning.
        if not any(one in keys["left"] and keys["left"][one] == keys["right"].get(other) for one, other in equalities):
            return None
        return replace(left, partitioned_by={key: type_ for side in linear_sides for key, type_ in keys[side].items()})
    split_side = "left" if left.is_split else "right"
    if split_side not in linear_sides:
        return None
    partitioned_by = dict(keys[split_side])
    if join["join_type"] == "INNER":
        # A column of the broadcast side that equals a partition key is one too.
        for pair in equalities:
            column, (index, name) = pair if split_side == "left" else pair[::-1]
            _, partner_type = hash_key(name, select.slots[index].relation.columns[name])
            if partitioned_by.get(column) == partner_type:
                partitioned_by[index, name] = partner_type
    return replace(left, is_split=True, partitioned_by=partitioned_by)


def _names_in_join_conditions(relation: Relation) -> set[str]:
    names = joins.names_in_conditions(relation.source) if isinstance(relation, SelectRelation) else set()
    return names.union(*map(_names_in_join_conditions, relation.children))
