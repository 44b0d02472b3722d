"""The change of a SELECT's FROM and WHERE, as a signed sum of the same clauses over few rows.

Slots change one at a time, those before it being new and those after it old. Where the clauses are linear in a
slot, its added and removed rows take its place. Elsewhere, as on the optional side of an outer join or in a
subquery, the rows that might notice are found first, and computed before and after.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from forge_dagster.core.errors import NotIncrementalError
from forge_dagster.core.quoting import ident
from forge_dagster.sql import changes, nodes
from forge_dagster.sql.tree import Tree, walk
from forge_dagster.transforms.incremental import joins
from forge_dagster.transforms.incremental.relation import InputRelation, KeySet, Side
from forge_dagster.transforms.incremental.scope import Scope
from forge_dagster.transforms.incremental.template import Filling, TemplateRelation, slots_in

Term = tuple[int, dict[int, str]]
_SIDES: tuple[tuple[int, Side], ...] = ((1, "new"), (-1, "old"))


def _is_few(rows: str) -> bool:
    return rows not in ("old", "new")


@dataclass(frozen=True)
class ChangeTerms:
    """`row_wise` holds the expressions that are evaluated for each row of the FROM clause."""

    block: TemplateRelation
    scope: Scope
    row_wise: Sequence[Tree]

    @property
    def _source(self) -> Tree:
        source: Tree = self.block.tree["from_table"]
        return source

    def obstacles(self) -> Iterator[str]:
        for index, slot in enumerate(self.block.slots):
            if slot.relation.has_changed and not self._is_constant(index):
                if index not in joins.leaf_slots(self._source):
                    if self._subquery_with(index, self.row_wise) is None:
                        yield "a LATERAL subquery, or a subquery in a join condition or over groups"
                    elif not joins.linear_slots(self._source):
                        yield "a subquery beside a FULL JOIN"
                yield from slot.relation.obstacles()

    def __iter__(self) -> Iterator[Term]:
        """Each sign and filling of all slots."""
        for index, slot in enumerate(self.block.slots):
            if not slot.relation.has_changed:
                continue
            base = {other: "new" if other < index else "old" for other in range(len(self.block.slots))}
            if self._is_constant(index):
                self._require_unchanged(index)
                continue
            if not self.block.engine.exists(slot.relation.change):
                continue
            if index in joins.leaf_slots(self._source):
                terms = self._of_source(self._source, index, base)
            else:
                subquery = self._subquery_with(index, self.row_wise)
                assert subquery is not None
                noticing = [(self._source, condition, base) for condition in self._noticing(subquery, index, base)]
                terms = self._before_and_after(self._source, index, base, noticing, nodes.column_names([subquery]))
            yield from ((sign, self.spread(filling)) for sign, filling in terms)

    def _of_source(self, source: Tree, index: int, base: Filling) -> list[Term]:
        if source["type"] == "SLOT":
            change = self.block.slots[index].relation.change
            parts = ((1, changes.added_rows_sql(change)), (-1, changes.removed_rows_sql(change)))
            return [(sign, {**base, index: rows}) for sign, rows in parts if self.block.engine.exists(rows)]
        side = "left" if index in joins.leaf_slots(source["left"]) else "right"
        terms = self._of_source(source[side], index, base)
        if side in joins.linear_sides(source):
            return terms
        matching = [({**source, "join_type": "INNER"}, None, filling) for _, filling in terms]
        other = source[joins.OTHER[side]]
        terms = self._before_and_after(other, index, base, matching, joins.names_in_conditions(source))
        return self._without_bystanders(source, side, terms) if source["join_type"] == "FULL" else terms

    def _before_and_after(
        self,
        source: Tree,
        index: int,
        base: Filling,
        noticing: Sequence[tuple[Tree, Tree | None, Filling]],
        names: set[str],
    ) -> list[Term]:
        """Both sides of a slot, with `source` cut down to cover the rows that these clauses find."""
        driver = next(iter(joins.linear_slots(source)), None)
        if driver is None or not noticing:
            return [(sign, {**base, index: side}) for sign, side in _SIDES if noticing]
        keys = self._keys_of(driver, names, noticing)
        rows = self.block.slots[driver].relation.rows_with_keys("new" if base[driver] == "new" else "old", keys)
        few = f"FROM {self.block.engine.materialize(rows)}"
        return [(sign, {**base, driver: few, index: side}) for sign, side in _SIDES]

    def _keys_of(self, index: int, names: set[str], clauses: Sequence[tuple[Tree, Tree | None, Filling]]) -> KeySet:
        """Any columns would cover the rows. Those that the conditions name cover the fewest others."""
        slot = self.block.slots[index]
        seen = [name for name in slot.columns if name in names] or list(slot.columns)
        picks = [nodes.column(slot.alias, name) for name in seen]
        queries = [
            self.block.sql(nodes.select(picks, source, where), self.spread(filling, source))
            for source, where, filling in clauses
        ]
        return KeySet.from_queries(self.block.engine, [slot.columns[name] for name in seen], queries)

    def _without_bystanders(self, join: Tree, side: str, terms: list[Term]) -> list[Term]:
        """A FULL JOIN keeps the changed side's other rows too, before and after alike. They need not be computed."""
        if join[side]["type"] != "SLOT" or not terms:
            return terms
        index, inner = join[side]["slot"], {**join, "join_type": "INNER"}
        relation = self.block.slots[index].relation
        needed = [(inner, None, filling) for _, filling in terms] + [(join[side], None, {index: relation.changed_rows})]
        keys = self._keys_of(index, joins.names_in_conditions(join), needed)
        return [
            (sign, {**filling, index: relation.narrowed(when, keys)})
            for (sign, filling), (_, when) in zip(terms, _SIDES, strict=True)
        ]

    def _noticing(self, subquery: Tree, index: int, base: Filling) -> list[Tree]:
        """Conditions of which one holds for each row whose value of the subquery may change with the slot."""
        inner = subquery["subquery"]["node"]
        if inner.get("whole") == index:
            changed = self.block.fill(inner, {index: self.block.slots[index].relation.changed_rows})
            among = {**subquery, "alias": "", "subquery": {"node": changed}}
            is_filter = any(subquery is part for part in nodes.conjuncts(self.block.tree["where_clause"]))
            # Elsewhere it matters whether IN gives false or NULL.
            return [among if is_filter else nodes.unknown_or_true(among)]
        if inner["type"] != "SELECT_NODE" or joins.obstacle(inner["from_table"]) or self._filters_by_alias(inner):
            raise NotIncrementalError("a correlated subquery that is not a plain SELECT")
        source, filters = inner["from_table"], nodes.conjuncts(inner["where_clause"])
        if index in joins.leaf_slots(source):
            fillings = [filling for _, filling in self._of_source(source, index, base)]
            return [
                self.block.fill(nodes.exists(nodes.select([nodes.one()], source, inner["where_clause"])), f)
                for f in fillings
            ]
        if (nested := self._subquery_with(index, filters)) is None or self._is_constant(index):
            raise NotIncrementalError("a subquery in the columns of a correlated subquery")
        others = [part for part in filters if index not in slots_in(part)]
        conditions = (nodes.conjunction([*others, each]) for each in self._noticing(nested, index, base))
        return [nodes.exists(nodes.select([nodes.one()], source, condition)) for condition in conditions]

    def _filters_by_alias(self, inner: Tree) -> bool:
        columns = {name for index in joins.leaf_slots(inner["from_table"]) for name in self.block.slots[index].columns}
        aliases = {item["alias"].lower() for item in inner["select_list"]} - columns
        return bool(aliases & nodes.column_names([inner["where_clause"]]))

    @staticmethod
    def _subquery_with(index: int, expressions: Sequence[Tree]) -> Tree | None:
        subqueries = (node for node in nodes.own_nodes(expressions) if node.get("class") == "SUBQUERY")
        return next((node for node in subqueries if index in slots_in(node["subquery"])), None)

    def _is_constant(self, index: int) -> bool:
        """Whether the slot is a whole scalar or EXISTS subquery, which has one value for all rows."""
        return self._constant(index) is not None

    def _constant(self, index: int) -> Tree | None:
        subqueries = (node for node in walk(self.block.tree) if node.get("class") == "SUBQUERY")
        return next(
            (s for s in subqueries if s["subquery"]["node"].get("whole") == index and s["subquery_type"] != "ANY"), None
        )

    def _require_unchanged(self, index: int) -> None:
        value = nodes.select([nodes.named(self._constant(index) or {}, "value")], {"type": "EMPTY"})
        old, new = (self.block.sql(value, {index: side}) for side in ("old", "new"))
        if self.block.engine.exists(changes.difference_sql(old, new, self.block.engine.columns(new))):
            raise NotIncrementalError("a subquery whose new value concerns every row")

    def spread(self, filling: Filling, source: Tree | None = None) -> dict[int, str]:
        """Cut a subquery in FROM down to the keys that the few rows on the other side of its join can match."""
        spread = dict(filling)
        for join in reversed(list(joins.joins(source or self._source))):
            for side in joins.OTHER:
                index = join[side].get("slot")
                if index is None or _is_few(spread[index]) or join["join_type"] in ("FULL", side.upper()):
                    continue
                relation = self.block.slots[index].relation
                if isinstance(relation, InputRelation) or (side == "left" and join["join_type"] == "ANTI"):
                    continue
                for (_, own), (partner, column) in joins.equalities(join, side, self.scope.column_of):
                    types = relation.columns[own], self.block.slots[partner].relation.columns[column]
                    if _is_few(spread[partner]) and types[0] == types[1]:
                        keys = KeySet.from_queries(
                            self.block.engine, [own], [f"SELECT {ident(column)} FROM ({spread[partner]})"]
                        )
                        spread[index] = relation.narrowed("new" if spread[index] == "new" else "old", keys)
                        break
        return spread
