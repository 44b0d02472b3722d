"""Computes the change of one SELECT.

**Idea.** `change_terms` finds the change of the FROM and WHERE clauses. There are two cases from there.

A SELECT that treats each row on its own is run on the added rows and on the removed rows:

    before:  SELECT id, price * 2 FROM orders
    after:   + (SELECT id, price * 2 FROM <added orders>)  - (SELECT id, price * 2 FROM <removed orders>)

A SELECT that combines rows is run twice, restricted to the keys (see `grouping`) that the changed rows have:

    before:  SELECT region, max(price) FROM orders GROUP BY region
    keys:    SELECT region FROM <added orders>  UNION  SELECT region FROM <removed orders>
    after:   + (SELECT region, max(price) FROM <new orders with these keys> GROUP BY region)
             - (SELECT region, max(price) FROM <old orders with these keys> GROUP BY region)

**Invariant.** Old rows that are computed again are identical to those of the last build. The `_refuse_ties` method
checks this on the data wherever DuckDB is free to choose among rows.
"""

from collections.abc import Iterator, Sequence

from forge_dagster.core.caching import cached_property
from forge_dagster.core.errors import NotIncrementalError
from forge_dagster.core.quoting import idents
from forge_dagster.core.tables import INTERNAL_PREFIX, WEIGHT
from forge_dagster.pipeline.slices import Version
from forge_dagster.sql import changes, nodes
from forge_dagster.sql.engine import empty_table_sql
from forge_dagster.sql.lookalikes import has_lookalike_rows, has_lookalikes
from forge_dagster.sql.tree import Tree
from forge_dagster.transforms.incremental import joins
from forge_dagster.transforms.incremental.change_terms import ChangeTerms, Term
from forge_dagster.transforms.incremental.grouping import Grouping, Pick, TieBreak
from forge_dagster.transforms.incremental.partners import restrict_partners
from forge_dagster.transforms.incremental.relation import (
    KeySet,
    RelationContext,
    key_column,
    key_columns,
)
from forge_dagster.transforms.incremental.scope import SlotScope
from forge_dagster.transforms.incremental.template import SlotRows, TableSlot, TemplateRelation
from forge_dagster.transforms.incremental.ties import refuse_nested_ties, ties_sql, with_key_columns

_KEYS_ALIAS = f"{INTERNAL_PREFIX}keys"


class SelectRelation(TemplateRelation):
    """One SELECT that can compute its change. Its DISTINCT, if any, is a `SetOperation` around it."""

    def __init__(self, context: RelationContext, tree: Tree, slots: Sequence[TableSlot]) -> None:
        super().__init__(context, tree, slots)
        #: The FROM clause.
        self.source: Tree = tree["from_table"]
        self.scope = SlotScope(tree, slots, self._describe_source)
        self.grouping = Grouping(self.scope)

    def _describe_source(self) -> list[str]:
        if self.source["type"] == "EMPTY":
            return []
        query = self.sql(nodes.select_all(self.source), self.all_slots("empty"))
        return [name for name, _ in self.engine.describe(query)]

    @cached_property
    def change_terms(self) -> ChangeTerms:
        return ChangeTerms(self, self.scope, self.grouping.row_expressions)

    @cached_property
    def _terms(self) -> list[Term]:
        terms = list(self.change_terms)
        for term in terms:
            self._refuse_nested_ties(term.slot_rows)
        return terms

    @cached_property
    def output_expressions(self) -> dict[str, Tree]:
        """The expression behind each column, leaving out those in doubt."""
        return self.scope.output_expressions(list(self.columns))

    def column_for(self, expression: Tree) -> str | None:
        """Return the first of its columns that is exactly this expression, if any."""
        wanted = self.scope.canonical_form(expression)
        for name, candidate in self.output_expressions.items():
            if self.scope.canonical_form(candidate) == wanted:
                return name
        return None

    def own_obstacles(self) -> Iterator[str]:
        if obstacle := self.grouping.obstacle:
            yield obstacle
        yield from self.change_terms.obstacles()

    def weighted_terms(self) -> list[str]:
        """Return the whole SELECT over each term of its change, with the term's sign as the weight."""
        return [
            changes.weighted_sql(self.with_column_names(self.sql(self.tree, term.slot_rows)), term.sign)
            for term in self._terms
        ]

    def _change_sql(self) -> str:
        if self.grouping.is_row_wise:
            if terms := self.weighted_terms():
                return changes.net_sql(terms, self.columns)
            return empty_table_sql({**self.columns, WEIGHT: "BIGINT"})
        keys = [(key, key_column(index)) for index, key in enumerate(self.grouping.keys)]
        old = self._restricted_sql("old", self._changed_keys_table, keys)
        new = self._restricted_sql("new", self._changed_keys_table, keys)
        return changes.difference_sql(old, new, self.columns)

    @cached_property
    def _changed_keys_table(self) -> str:
        """A table of the values that the changed rows of the FROM clause have for `grouping.keys`."""
        keys = self._per_row_query(self.grouping.keys, self.source)
        queries = [self.sql(keys, term.slot_rows) for term in self._terms]
        if not queries:
            queries = [f"FROM ({self.sql(keys, self.all_slots('empty'))}) WHERE false"]
        return KeySet.from_queries(self.engine, key_columns(len(self.grouping.keys)), queries).table

    def _per_row_query(self, expressions: Sequence[Tree], source: Tree) -> Tree:
        """Return `SELECT expressions FROM source WHERE ...`, with this SELECT's WHERE and key columns as names."""
        where = self.tree["where_clause"]
        return nodes.select(with_key_columns([], expressions), source, where and self.scope.inline_aliases(where))

    def _per_group_query(self, expressions: Sequence[Tree], source: Tree) -> Tree:
        """Return this SELECT before QUALIFY and DISTINCT ON, with some expressions as key columns after its own."""
        items = with_key_columns(self.tree["select_list"], expressions)
        return {**self.tree, "from_table": source, "select_list": items, "qualify": None, "modifiers": []}

    def changed_keys(self) -> KeySet | None:
        if self.grouping.is_row_wise:
            return self._changed_keys_of_child()
        names = [self.column_for(key) for key in self.grouping.keys]
        if None in names:
            return None
        return KeySet(self._changed_keys_table, {name: key_column(index) for index, name in enumerate(names) if name})

    def _changed_keys_of_child(self) -> KeySet | None:
        """If only one linear slot changed and the SELECT passes its key columns on, those keys cover the change."""
        index, *others = (index for index, slot in enumerate(self.slots) if slot.relation.has_changed)
        if others or index not in joins.linear_slots(self.source):
            return None
        passed_on = {self.scope.column_of(expression): name for name, expression in self.output_expressions.items()}
        keys = self.slots[index].relation.changed_keys()
        if keys is None or any((index, name) not in passed_on for name in keys.columns):
            return None
        return KeySet(keys.table, {passed_on[index, name]: stored for name, stored in keys.columns.items()})

    def rows_with_keys(self, version: Version, keys: KeySet) -> str:
        expressions = self.output_expressions
        early_keys = [
            (expressions[name], stored)
            for name, stored in keys.columns.items()
            if name in expressions and self._can_filter_early(expressions[name])
        ]
        rows = self._restricted_sql(version, keys.table, early_keys)
        return rows if len(early_keys) == len(keys.columns) else keys.filter(rows)

    def _can_filter_early(self, expression: Tree) -> bool:
        """Return whether a filter on an output's expression can be moved from the result to the FROM clause."""
        if self.grouping.is_row_wise:
            return self.scope.column_of(expression) is not None
        return self.scope.canonical_form(expression) in map(self.scope.canonical_form, self.grouping.keys)

    def _restricted_sql(self, version: Version, table: str, keys: Sequence[tuple[Tree, str]]) -> str:
        """Return the SELECT over those rows of its FROM clause whose keys are in a table.

        `keys` pairs each key's expression with its column in the table. Keys that are columns of a linear slot are
        pushed down into that slot. Unless one slot takes them all, the FROM clause also gets a semi join:

            SELECT ... FROM orders SEMI JOIN forge.t5 k ON year(day) IS NOT DISTINCT FROM k.key0 GROUP BY year(day)
        """
        if not keys:
            return self.rows(version)
        slot_rows, source = self.all_slots(version), self.source
        key_slots = [(self.scope.column_of(expression), stored) for expression, stored in keys]
        pushed = {}
        for index in joins.linear_slots(source):
            if columns := {column[1]: stored for column, stored in key_slots if column and column[0] == index}:
                pushed[index] = KeySet(table, columns)
                slot_rows[index] = self.slots[index].relation.rows_with_keys(version, pushed[index])
        if all(len(each.columns) < len(keys) for each in pushed.values()):
            source = self._with_semi_join(source, table, keys)
        slot_rows = restrict_partners(self, self.change_terms.links, slot_rows, pushed)
        self._refuse_ties(source, slot_rows)
        return self.with_column_names(self.sql({**self.tree, "from_table": source}, slot_rows))

    def _with_semi_join(self, source: Tree, table: str, keys: Sequence[tuple[Tree, str]]) -> Tree:
        # The table's own columns get names that cannot be mistaken for those in the keys' expressions.
        renamed = KeySet(table, {key_column(index): stored for index, (_, stored) in enumerate(keys)})
        matches = [
            nodes.not_distinct(expression, nodes.column(_KEYS_ALIAS, name))
            for (expression, _), name in zip(keys, renamed.columns, strict=True)
        ]
        key_rows = nodes.table(self.engine.create_view(renamed.rows), _KEYS_ALIAS)
        return nodes.semi_join(source, key_rows, nodes.conjunction(matches))

    def _check_own_ties(self, version: Version) -> None:
        self._refuse_ties(self.source, self.all_slots(version))

    def _refuse_ties(self, source: Tree, slot_rows: SlotRows) -> None:
        """Raise NotIncrementalError if running the SELECT on these rows twice could give two results."""
        if not self.context.checks_ties:
            return
        self._refuse_nested_ties(slot_rows)
        for tie_break in self.grouping.tie_breaks:
            if self._has_ties(tie_break, source, slot_rows):
                raise NotIncrementalError(f"ties in the order of {tie_break.construct}")
        for pick, columns in self._picks_among_lookalikes:
            if has_lookalike_rows(self.engine, self._picked_values_sql(pick, source, slot_rows), columns):
                raise NotIncrementalError(f"equal but different values in {pick.construct}")

    def _refuse_nested_ties(self, slot_rows: SlotRows) -> None:
        if self.context.checks_ties:
            refuse_nested_ties(self, self.scope, slot_rows)

    def _has_ties(self, tie_break: TieBreak, source: Tree, slot_rows: SlotRows) -> bool:
        """Return whether two rows have the same rank, and differ in what the construct takes from them."""
        rows = f"FROM ({self.sql(self._ranked_rows(tie_break, source), slot_rows)})"
        return self.engine.exists(ties_sql(rows, key_columns(len(tie_break.rank)), self.engine.columns(rows)))

    def _ranked_rows(self, tie_break: TieBreak, source: Tree) -> Tree:
        """Return a query for the rank of each row, as key columns, and for what the construct takes from the row."""
        if tie_break.values is not None:
            return self._per_row_query([*tie_break.rank, *tie_break.values], source)
        if self.grouping.is_grouped:
            return self._per_group_query(tie_break.rank, source)
        ranks = self._per_row_query(tie_break.rank, source)
        return {**ranks, "select_list": [*ranks["select_list"], nodes.star()]}

    @cached_property
    def _picks_among_lookalikes(self) -> list[tuple[Pick, dict[str, str]]]:
        """The picks among values whose type has lookalikes, each with the columns of `_picked_values_sql`."""
        found = []
        for pick in self.grouping.picks:
            values = self._picked_values_sql(pick, self.source, self.all_slots("empty"))
            columns = self.engine.columns(values)
            if any(map(has_lookalikes, columns.values())):
                found.append((pick, columns))
        return found

    def _picked_values_sql(self, pick: Pick, source: Tree, slot_rows: SlotRows) -> str:
        """Return a query for the values that a construct picks among."""
        if pick.is_over_groups:
            groups = self.sql(self._per_group_query(pick.values, source), slot_rows)
            return f"SELECT {idents(key_columns(len(pick.values)))} FROM ({groups})"
        # These get no aliases, since one of them may be a star.
        items = [nodes.with_alias(value, "") for value in pick.values]
        rows = {**self._per_row_query([], source), "select_list": items}
        return f"FROM ({self.sql(rows, slot_rows)})"
