"""Chooses the stages of a query during its full build, and computes them.

It goes through the query's relations from the inputs up. Where one reads a large table and could not be updated
cheaply, it tries to store what lies below it. A stage is kept only if it is much smaller than the table, since
otherwise reading it would cost as much as reading the table.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

from forge_dagster.core import datatypes
from forge_dagster.core.errors import ForgeError
from forge_dagster.core.quoting import idents
from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.sql.engine import Engine, SqlError, empty_table_sql
from forge_dagster.sql.functions import is_aggregate
from forge_dagster.sql.tree import Tree, is_window, walk
from forge_dagster.transforms.incremental.inputs import LARGE_INPUT_ROWS
from forge_dagster.transforms.incremental.limit import Limit
from forge_dagster.transforms.incremental.relation import InputRelation, Relation
from forge_dagster.transforms.incremental.running_totals import RunningTotals
from forge_dagster.transforms.incremental.select import SelectRelation
from forge_dagster.transforms.incremental.stages.splits import Split, split_at_groups, split_at_rows
from forge_dagster.transforms.incremental.stages.stage import STAGE_PREFIX, Stage, is_stage
from forge_dagster.transforms.incremental.template import slots_in

#: The most rows that a stage may have, as a share of the largest table below it, if no update is possible without it.
MAX_SHARE_IF_NEEDED = 0.25
#: The same for a stage that only spares computing the changed groups again.
MAX_SHARE_IF_OPTIONAL = 0.15


def may_have_stages(query: Tree) -> bool:
    """Tell quickly whether a query has anything that a stage could be stored for."""
    return any(
        is_aggregate(node)
        or is_window(node)
        or node.get("group_sets")
        or node.get("type") in ("LIMIT_MODIFIER", "PIVOT", "RECURSIVE_CTE_NODE")
        or node.get("subquery_type") == "SCALAR"
        for node in walk(query)
    )


@dataclass(eq=False)
class _Part:
    """A table, or a CTE of the SQL that is being put together."""

    name: str
    #: The rows of the largest table that it reads.
    rows: int
    #: The CTE's query, over the names of the parts that it `reads`. Empty for a table.
    query: str = ""
    columns: Sequence[str] = ()
    reads: Sequence["_Part"] = ()
    #: A part with the same rows that is cheaper in this build, because it reads a result that is not kept.
    shortcut: "_Part | None" = None

    def with_all_below(self, takes_shortcuts: bool = False) -> list["_Part"]:
        """Return the parts that it needs and itself, each after those that it reads."""
        found: dict[_Part, None] = {}

        def add(part: _Part) -> None:
            if part not in found:
                for child in part.definition(takes_shortcuts).reads:
                    add(child)
                found[part] = None

        add(self)
        return list(found)

    def definition(self, takes_shortcuts: bool) -> "_Part":
        return self.shortcut if takes_shortcuts and self.shortcut else self

    def as_stage(self, name: str = "", takes_shortcuts: bool = False) -> Stage:
        *below, _ = self.with_all_below(takes_shortcuts)
        ctes = [
            f"{part.name}({idents(part.columns)}) AS ({part.definition(takes_shortcuts).query})"
            for part in below
            if part.query
        ]
        query = self.definition(takes_shortcuts).query
        if ctes:
            # A recursive CTE brings its own WITH.
            query = f"WITH {', '.join(ctes)} {f'FROM ({query})' if query.startswith('WITH') else query}"
        return Stage(name, query, tuple(part.name for part in below if not part.query))


@dataclass
class StagePlanner:
    """Plans one query. Its inputs must be bound in the engine."""

    engine: Engine
    input_rows: Mapping[str, int]
    #: Whether to keep every stage that there could be, whatever its size.
    keeps_all: bool

    #: The stages that are kept, without the last one. Each is bound in the engine under its name.
    stages: list[Stage] = field(default_factory=list, init=False)
    _parts: dict[Relation, _Part] = field(default_factory=dict, init=False)
    _numbers: "count[int]" = field(default_factory=count, init=False)

    def plan(self, root: Relation) -> tuple[Stage, Stage] | None:
        """Compute the stages. Return the last one as it is to be stored, and as it is to be run now.

        Return None if nothing was computed, so that the query is best run as it is.
        """
        last = self._part_of(root, is_root=True)
        if not self.stages and not any(part.shortcut for part in last.with_all_below()):
            return None
        return last.as_stage(), last.as_stage(takes_shortcuts=True)

    def plan_pivot(self, groups: Relation, clauses: str) -> Stage | None:
        """Compute the stages of a PIVOT that is split (see `dynamic_pivot`), and return the last one."""
        part = self._part_of(groups)
        stored = self._keep_if_small(part, groups.columns) if self._is_large(part) else part
        return self._cte(f"PIVOT {stored.name} AS {clauses}", (), [stored]).as_stage() if stored else None

    def _part_of(self, relation: Relation, is_root: bool = False) -> _Part:
        if relation not in self._parts:
            if isinstance(relation, InputRelation):
                self._parts[relation] = _Part(relation.name, self.input_rows[relation.name])
            elif isinstance(relation, SelectRelation):
                self._parts[relation] = self._select_part(relation, is_root)
            else:
                self._parts[relation] = self._other_part(relation)
        return self._parts[relation]

    def _cte(self, query: str, columns: Iterable[str], reads: Sequence[_Part]) -> _Part:
        rows = max((part.rows for part in reads), default=0)
        return _Part(f"{INTERNAL_PREFIX}part{next(self._numbers)}", rows, query, list(columns), reads)

    def _unsplit(self, relation: Relation) -> _Part:
        children = [self._part_of(child) for child in relation.children]
        return self._cte(relation.over([child.name for child in children]), relation.columns, children)

    def _is_large(self, part: _Part) -> bool:
        if self.keeps_all:
            return any(not each.query and not is_stage(each.name) for each in part.with_all_below())
        return part.rows >= LARGE_INPUT_ROWS

    def _other_part(self, relation: Relation) -> _Part:
        """If a relation has no change of its own, store its children, so that it is cheap to run again."""
        takes_any_rows = isinstance(relation, Limit) and not relation.is_sorted
        if any(relation.own_obstacles()) and not takes_any_rows:
            for child in relation.children:
                part = self._part_of(child)
                if part.query and (stage := self._keep_if_small(part, child.columns)):
                    self._parts[child] = stage
        return self._unsplit(relation)

    def _select_part(self, select: SelectRelation, is_root: bool) -> _Part:
        whole = self._unsplit(select)
        if not self._is_large(whole):
            return whole
        volatile = self._volatile_subqueries(select)
        per_row = {index for expression in select.grouping.row_expressions for index in slots_in(expression)}
        if volatile & per_row and (part := self._store_rows(select, volatile)):
            return part
        is_needed = bool(volatile or select.grouping.obstacle)
        is_own_stage = is_root and not volatile and RunningTotals.from_relation(select)
        if is_own_stage:
            return whole
        if select.grouping.is_grouped and (part := self._store_groups(select, whole, is_needed, is_root)):
            return part
        if is_needed and not volatile & per_row:
            return self._store_rows(select, volatile) or whole
        return whole

    def _volatile_subqueries(self, select: SelectRelation) -> set[int]:
        """Return the slots of the subqueries that have one value for all rows, which most changes will alter."""
        constant = (node for node in walk(select.tree) if node.get("subquery_type") == "SCALAR")
        indexes = {node["subquery"]["node"].get("whole_slot") for node in constant} - {None}
        return {
            index
            for index in indexes
            if self.keeps_all
            or any(is_stage(part.name) for part in self._part_of(select.children[index]).with_all_below())
        }

    def _store_rows(self, select: SelectRelation, volatile: set[int]) -> _Part | None:
        split = split_at_rows(select, volatile)
        if not split or not (columns := self._columns_below(select, split)):
            return None
        stage = self._keep_if_small(self._filled(select, split.below, columns), columns)
        return stage and self._filled(select, split.above, select.columns, stage)

    def _store_groups(self, select: SelectRelation, whole: _Part, is_needed: bool, is_root: bool) -> _Part | None:
        try:
            split = split_at_groups(select, is_root)
        except SqlError:
            return None
        if not split or not (split.has_running_totals or is_needed):
            return None
        if not (columns := self._columns_below(select, split)):
            return None
        below = self._filled(select, split.below, columns)
        if not self._is_large(below):
            return None
        # Counting the groups costs as much as computing them. So they are computed, and used even if they are not kept.
        table = self.engine.materialize(self._rows_sql(below))
        share = MAX_SHARE_IF_NEEDED if is_needed else MAX_SHARE_IF_OPTIONAL
        pays = self.keeps_all or self.engine.count(f"FROM {table}") <= below.rows * share
        if pays and (stage := self._keep(below, columns, table)):
            return self._filled(select, split.above, select.columns, stage)
        whole.shortcut = self._filled(select, split.above, select.columns, self._bind(table, columns))
        return None

    def _columns_below(self, select: SelectRelation, split: Split) -> dict[str, str] | None:
        """Return the columns of the stage. None unless DuckDB takes both halves and finds the SELECT's types."""
        engine, empty = self.engine, [child.view("empty") for child in select.children]
        try:
            columns = engine.columns(select.tree_over(split.below, empty))
            stage = engine.create_view(empty_table_sql(columns))
            types = [type_ for _, type_ in engine.describe(select.tree_over(split.above, [*empty, stage]))]
        except SqlError:
            return None
        return columns if types == list(select.columns.values()) else None

    def _filled(self, select: SelectRelation, tree: Tree, columns: Iterable[str], *stage: _Part) -> _Part:
        parts = [*map(self._part_of, select.children), *stage]
        query = select.tree_over(tree, [part.name for part in parts])
        return self._cte(query, columns, [parts[index] for index in slots_in(tree)])

    def _rows_sql(self, part: _Part) -> str:
        stage = part.as_stage(takes_shortcuts=True)
        return stage.rows_sql(self.engine, part.columns) if stage.reads_a_stage else stage.query

    def _keep_if_small(self, part: _Part, columns: Mapping[str, str]) -> _Part | None:
        """Make a stage of a part that reads a large table and has few rows. Stop computing it if it has more."""
        if not self._is_large(part):
            return None
        engine, query = self.engine, self._rows_sql(part)
        if self.keeps_all:
            return self._keep(part, columns, engine.materialize(query))
        most = int(part.rows * MAX_SHARE_IF_NEEDED)
        rows = f"FROM ({query}) LIMIT {most + 1}"
        # Without a join, counting is much cheaper than keeping the rows.
        if len(part.as_stage().reads) == 1 and engine.count(rows) > most:
            return None
        table = engine.materialize(rows)
        return self._keep(part, columns, table) if engine.count(f"FROM {table}") <= most else None

    def _keep(self, part: _Part, columns: Mapping[str, str], table: str) -> _Part | None:
        """Make a stage of a part whose rows are in a table. Return the part that reads it, if it can be stored."""
        try:
            for type_ in columns.values():
                datatypes.storable_type(type_)
        except ForgeError:
            return None
        reader = self._bind(table, columns)
        self.stages.append(part.as_stage(reader.reads[0].name))
        return reader

    def _bind(self, table: str, columns: Mapping[str, str]) -> _Part:
        """Bind a table as a stage. Return the part that reads it, with the types that it had before it was stored."""
        stage = _Part(f"{STAGE_PREFIX}{next(self._numbers)}", self.engine.count(f"FROM {table}"))
        stored = [f"c{index}" for index in range(len(columns))]
        self.engine.bind(stage.name, f"FROM {table} t({idents(stored)})")
        items = [
            column if datatypes.is_stored_type(type_) else f"CAST({column} AS {type_})"
            for column, type_ in zip(stored, columns.values(), strict=True)
        ]
        return self._cte(f"SELECT {', '.join(items)} FROM {stage.name}", columns, [stage])
