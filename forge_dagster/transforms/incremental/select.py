"""One SELECT. If it treats each row alone, its change is that of its FROM and WHERE; else it recomputes keys."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from forge_dagster.core.errors import NotIncrementalError
from forge_dagster.core.quoting import idents
from forge_dagster.core.tables import INTERNAL_PREFIX, WEIGHT
from forge_dagster.sql import changes, nodes
from forge_dagster.sql.engine import empty_table_sql
from forge_dagster.sql.lookalikes import discriminators, has_lookalike_rows, has_lookalikes
from forge_dagster.sql.tree import Tree
from forge_dagster.transforms.incremental import joins
from forge_dagster.transforms.incremental.change_terms import ChangeTerms, Term
from forge_dagster.transforms.incremental.grouping import Choice, Grouping, Tie
from forge_dagster.transforms.incremental.relation import KeySet, RelationContext, Side, key_column
from forge_dagster.transforms.incremental.scope import Scope
from forge_dagster.transforms.incremental.template import Filling, TableSlot, TemplateRelation

_KEYS = f"{INTERNAL_PREFIX}keys"


class SelectRelation(TemplateRelation):
    def __init__(self, context: RelationContext, tree: Tree, slots: Sequence[TableSlot]) -> None:
        super().__init__(context, tree, slots)
        self.scope = Scope(tree, slots, self._describe)
        self.grouping = Grouping(self.scope)
        self._tie_free: set[Side] = set()

    def _describe(self, source: Tree) -> list[str]:
        query = self.sql(nodes.select([nodes.star()], source), self.at("new"), check=False)
        return [] if source["type"] == "EMPTY" else [name for name, _ in self.engine.describe(query)]

    @cached_property
    def clauses(self) -> ChangeTerms:
        return ChangeTerms(self, self.scope, self.grouping.row_wise)

    @cached_property
    def terms(self) -> list[Term]:
        return list(self.clauses)

    @cached_property
    def origins(self) -> dict[str, Tree]:
        return self.scope.origins(list(self.columns))

    def obstacles(self) -> Iterator[str]:
        yield from filter(None, [self.grouping.obstacle])
        yield from self.clauses.obstacles()

    def _change(self) -> str:
        if self.grouping.is_row_wise:
            terms = [
                changes.weighted_sql(self.with_column_names(self.sql(self.tree, filling)), sign)
                for sign, filling in self.terms
            ]
            return (
                changes.net_sql(terms, self.columns) if terms else empty_table_sql({**self.columns, WEIGHT: "BIGINT"})
            )
        keys = list(zip(self.grouping.keys, map(key_column, range(len(self.grouping.keys))), strict=True))
        old, new = self._within("old", self._changed_keys, keys), self._within("new", self._changed_keys, keys)
        return changes.difference_sql(old, new, self.columns)

    @cached_property
    def _changed_keys(self) -> str:
        rows = self._core(self.grouping.keys)
        queries = [self.sql(rows, filling) for _, filling in self.terms]
        nothing = f"FROM ({self.sql(rows, self.at('new'), check=False)}) WHERE false"
        return KeySet.from_queries(
            self.engine, [str(index) for index, _ in enumerate(self.grouping.keys)], queries or [nothing]
        ).table

    def _core(self, items: Sequence[Tree], source: Tree | None = None) -> Tree:
        """These expressions for each row that passes FROM and WHERE."""
        where = self.tree["where_clause"]
        picks = [nodes.named(item, key_column(index)) for index, item in enumerate(items)]
        return nodes.select(picks, source or self.tree["from_table"], where and self.scope.resolved(where))

    def output_of(self, expression: Tree) -> str | None:
        wanted = self.scope.identity(expression)
        return next((name for name, origin in self.origins.items() if self.scope.identity(origin) == wanted), None)

    def changed_keys(self) -> KeySet | None:
        if not self.grouping.is_row_wise:
            names = [self.output_of(key) for key in self.grouping.keys]
            if None in names:
                return None
            return KeySet(self._changed_keys, {name: key_column(index) for index, name in enumerate(names) if name})
        moved = [index for index, slot in enumerate(self.slots) if slot.relation.has_changed]
        if len(moved) > 1 or moved[0] not in joins.linear_slots(self.tree["from_table"]):
            return None
        outputs = {self.scope.column_of(origin): name for name, origin in self.origins.items()}
        keys = self.slots[moved[0]].relation.changed_keys()
        if keys is None or any((moved[0], name) not in outputs for name in keys.columns):
            return None
        return KeySet(keys.table, {outputs[moved[0], name]: own for name, own in keys.columns.items()})

    def rows_with_keys(self, side: Side, keys: KeySet) -> str:
        known = [(self.origins[name], own) for name, own in keys.columns.items() if name in self.origins]
        if self.grouping.is_row_wise:
            early = [(origin, own) for origin, own in known if self.scope.column_of(origin)]
        else:
            allowed = set(map(self.scope.identity, self.grouping.keys))
            early = [(origin, own) for origin, own in known if self.scope.identity(origin) in allowed]
        rows = self._within(side, keys.table, early)
        return rows if len(early) == len(keys.columns) else keys.filter(rows)

    def _within(self, side: Side, table: str, keys: Sequence[tuple[Tree, str]]) -> str:
        """The result for the rows of the FROM clause whose values of these expressions are in a table."""
        if not keys:
            return self.rows(side)
        filling, source = self.at(side), self.tree["from_table"]
        found = [(self.scope.column_of(expression), own) for expression, own in keys]
        pushed = 0
        for index in joins.linear_slots(source):
            if columns := {column[1]: own for column, own in found if column and column[0] == index}:
                filling[index] = self.slots[index].relation.rows_with_keys(side, KeySet(table, columns))
                pushed = max(pushed, len(columns))
        if pushed < len(keys):
            match = [nodes.not_distinct(expression, nodes.column(_KEYS, own)) for expression, own in keys]
            source = nodes.semi_join(source, nodes.table(table, _KEYS), nodes.conjunction(match))
        filling = self.clauses.spread(filling)
        self._refuse_ties(source, filling)
        return self.with_column_names(self.sql({**self.tree, "from_table": source}, filling))

    def check_ties(self, side: Side) -> None:
        side = side if self.has_changed else "new"
        if self.context.checks_ties and side not in self._tie_free:
            super().check_ties(side)
            self._refuse_ties(self.tree["from_table"], self.at(side))
            self._tie_free.add(side)

    def _refuse_ties(self, source: Tree, filling: Filling) -> None:
        if not self.context.checks_ties:
            return
        for tie in self.grouping.ties:
            ranks = idents(map(key_column, range(len(tie.rank))))
            rows = f"FROM ({self.sql(self._rivals(tie, source), filling)})"
            rivals = f"SELECT DISTINCT {', '.join(['*', *discriminators(self.engine.columns(rows))])} {rows}"
            if self.engine.exists(f"SELECT 1 FROM ({rivals}) GROUP BY ({ranks}) HAVING count(*) > 1"):
                raise NotIncrementalError(f"ties in the order of {tie.construct}")
        for choice, columns in self._loose_choices:
            if has_lookalike_rows(self.engine, self._chosen_from(choice, source, filling), columns):
                raise NotIncrementalError(f"equal but different values in {choice.construct}")

    @cached_property
    def _loose_choices(self) -> list[tuple[Choice, dict[str, str]]]:
        """Those among values whose type has lookalikes, each with the columns of its rows."""
        found = []
        for choice in self.grouping.choices:
            columns = self.engine.columns(self._chosen_from(choice, self.tree["from_table"], self.at("new"), False))
            if any(map(has_lookalikes, columns.values())):
                found.append((choice, columns))
        return found

    def _chosen_from(self, choice: Choice, source: Tree, filling: Filling, check: bool = True) -> str:
        if not choice.is_over_groups:
            rows = {**self._core([], source), "select_list": [nodes.named(value, "") for value in choice.values]}
            return f"FROM ({self.sql(rows, filling, check)})"
        rows = self._beside_groups(self._core(choice.values, source), source)
        return f"SELECT {idents(map(key_column, range(len(choice.values))))} FROM ({self.sql(rows, filling, check)})"

    def _rivals(self, tie: Tie, source: Tree) -> Tree:
        """The rank of each row that takes part in a tie-break, followed by what tells it from the others."""
        if tie.values is not None:
            return self._core([*tie.rank, *tie.values], source)
        ranked = self._core(tie.rank, source)
        if not self.grouping.groups:
            return {**ranked, "select_list": [*ranked["select_list"], nodes.star()]}
        return self._beside_groups(ranked, source)

    def _beside_groups(self, core: Tree, source: Tree) -> Tree:
        """The query's own groups, with the columns of `core` after their own."""
        items = [*self.tree["select_list"], *core["select_list"]]
        return {**self.tree, "from_table": source, "select_list": items, "qualify": None, "modifiers": []}
