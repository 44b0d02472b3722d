"""A stage of a query, and how all of its rows are computed."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from forge_dagster.core.quoting import idents, table_ident
from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.functions import is_aggregate
from forge_dagster.sql.tree import Tree, find_modifier, function_name, is_window, parse, walk
from forge_dagster.transforms.incremental.analysis import build_relation
from forge_dagster.transforms.incremental.relation import InputRelation, RelationContext

STAGE_PREFIX = f"{INTERNAL_PREFIX}stage"
_ORDERLESS_AGGREGATES = ("sum", "count", "count_star", "avg", "min", "max")


def is_stage(table: str) -> bool:
    return table.startswith(STAGE_PREFIX)


class Stage(NamedTuple):
    """One step of a query that is split. The last one has no name, and gives the query's result."""

    name: str
    query: str
    #: The inputs and the earlier stages that its query names.
    reads: Sequence[str]

    @property
    def reads_a_stage(self) -> bool:
        return any(map(is_stage, self.reads))

    def rows_sql(self, engine: Engine, names: Iterable[str]) -> str:
        """Return a query for all its rows, over the tables that are bound in the engine.

        Its columns get the `names`, unless it is a PIVOT that takes them from the data.

        Raises:
            NotIncrementalError: Stored rows tie where their order matters. They are in another order than the rows of
                the unsplit query, so `forge verify` might find another result.
        """
        tree = parse(engine, self.query)
        if tree is None:
            return f"FROM {engine.materialize(self.query)}"
        rows = self._rows_without_ties(engine) if any(map(_may_depend_on_order, walk(tree))) else self.query
        return f"FROM ({rows}) t({idents(names)})"

    def _rows_without_ties(self, engine: Engine) -> str:
        context = RelationContext(engine)
        root = build_relation(context, self.query, _bound_inputs(context, self.reads))
        for relation in root.descendants():
            if not relation.has_changed:
                relation.accept_ties()
        return root.rows("new")


def _may_depend_on_order(node: Tree) -> bool:
    if is_aggregate(node):
        return function_name(node) not in _ORDERLESS_AGGREGATES
    has_distinct_on = (find_modifier(node, "DISTINCT") or {}).get("distinct_on_targets")
    return bool(is_window(node) or find_modifier(node, "LIMIT") or has_distinct_on or node.get("ref_type") == "ASOF")


class _BoundInput(InputRelation):
    """A table that is bound in the engine. Only stages count as changed."""

    def _rows_sql(self, version: str) -> str:
        return super()._rows_sql("empty") if version == "empty" else f"FROM {table_ident(self.name)}"


def _bound_inputs(context: RelationContext, names: Collection[str]) -> dict[str, InputRelation]:
    columns = {name: context.engine.columns(f"FROM {table_ident(name)}") for name in names}
    return {name: _BoundInput(context, name, columns[name], has_changed=is_stage(name)) for name in names}
