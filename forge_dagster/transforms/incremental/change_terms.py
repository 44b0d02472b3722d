"""Computes the change of a SELECT's FROM and WHERE clauses, as a signed sum of the same clauses over few rows.

**Idea.** Let the slots change one at a time, from the first to the last. While one changes, those before it are
already new and those after it are still old. The effects of these steps add up to the whole change.

Where the clauses are linear in the slot (see `joins`), its added and its removed rows take its place:

    before:  FROM orders JOIN customers USING (customer)
    after:   + <added orders> JOIN <old customers>   - <removed orders> JOIN <old customers>
             + <new orders> JOIN <added customers>   - <new orders> JOIN <removed customers>

Elsewhere, as on the optional side of an outer join or in a subquery, the rows that may be *affected* are found first,
and the clauses are run on these before and after:

    before:  FROM orders LEFT JOIN customers USING (customer)           when customers change
    keys:    SELECT customer FROM <new orders> JOIN <added or removed customers> USING (customer)
    after:   + <new orders with these keys> LEFT JOIN <new customers>
             - <new orders with these keys> LEFT JOIN <old customers>

If the query compares the slot's columns with those of a linear slot (see `links`), the changed rows hold these keys
themselves, and need no join. In every term, the other large slots are cut down to what its few rows can match.

**Invariant.** The sum of the terms is exactly the change. The affected rows may include too many, because a row that
is not really affected gives the same result in both terms and cancels out. They must never miss one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import filterfalse
from typing import NamedTuple

from forge_dagster.core.caching import cached_property
from forge_dagster.core.errors import NotIncrementalError
from forge_dagster.pipeline.slices import Keys, Version
from forge_dagster.sql import changes, nodes
from forge_dagster.sql.binding import name_parts
from forge_dagster.sql.tree import Tree, conjuncts, walk, walk_outside_subqueries
from forge_dagster.transforms.incremental import joins
from forge_dagster.transforms.incremental.links import Link, find_links, linked_drivers
from forge_dagster.transforms.incremental.partners import restrict_partners
from forge_dagster.transforms.incremental.relation import KeySet, Relation, table_named_by
from forge_dagster.transforms.incremental.scope import SlotScope
from forge_dagster.transforms.incremental.template import (
    SlotRows,
    TemplateRelation,
    as_version,
    is_whole_slot,
    slots_in,
)

_NEW_MINUS_OLD: tuple[tuple[int, Version], ...] = ((1, "new"), (-1, "old"))


class Term(NamedTuple):
    """The rows that FROM and WHERE give with these rows in their slots count as added (1) or removed (-1)."""

    sign: int
    slot_rows: SlotRows


class _Search(NamedTuple):
    """`FROM source WHERE where`, with these rows in its slots. It finds affected rows."""

    source: Tree
    where: Tree | None
    slot_rows: SlotRows


@dataclass(frozen=True)
class ChangeTerms:
    """The terms of one SELECT's change. Iterating over it runs queries."""

    select: TemplateRelation
    scope: SlotScope
    #: The expressions that are evaluated for each row of the FROM clause. Only subqueries in these may change.
    row_expressions: Sequence[Tree]

    @property
    def _source(self) -> Tree:
        source: Tree = self.select.tree["from_table"]
        return source

    def _relation(self, index: int) -> Relation:
        return self.select.slots[index].relation

    @cached_property
    def links(self) -> list[Link]:
        return find_links(self.scope, self._source, self.select.tree["where_clause"], self.row_expressions)

    def obstacles(self) -> Iterator[str]:
        """Yield the SELECT's own constructs that keep it from finding the terms, whatever the data."""
        for index, slot in enumerate(self.select.slots):
            if not slot.relation.has_changed or self._constant_subquery(index):
                continue
            if not self._drivers(index) and (obstacle := self._search_obstacle(index)):
                yield obstacle

    def _search_obstacle(self, index: int) -> str | None:
        """Name the construct that keeps the rows which a slot affects from being searched for, if there is one."""
        if index in joins.leaf_slots(self._source):
            return "an ASOF JOIN without a key" if joins.is_asof_partner(self._source, index) else None
        if _subquery_reading(index, self.row_expressions) is None:
            return "a LATERAL subquery without a key, or a subquery in a join condition or over groups"
        return None if joins.linear_slots(self._source) else "a subquery beside a FULL JOIN"

    def __iter__(self) -> Iterator[Term]:
        for index, slot in enumerate(self.select.slots):
            if not slot.relation.has_changed:
                continue
            if constant := self._constant_subquery(index):
                self._require_same_value(constant, index)
            elif slot.relation.signed_rows:
                yield from filterfalse(self._has_no_rows, self._terms_of_slot(index))

    def _has_no_rows(self, term: Term) -> bool:
        """Return whether a term joins two changed slots whose rows do not meet, as new items and old orders do not."""
        linear_slots, context = joins.linear_slots(self._source), self.select.context
        for link in self.links:
            ends = [
                Keys(table, column)
                for index, column in link
                if self._relation(index).has_changed and (table := table_named_by(term.slot_rows[index]))
            ]
            is_required = len(ends) == 2 and link.target[0] in linear_slots
            if is_required and not context.slices.have_common_value(context.engine, *ends):
                return True
        return False

    def _terms_of_slot(self, index: int) -> list[Term]:
        """Return the terms of the step in which this slot changes."""
        base = {other: "new" if other < index else "old" for other in range(len(self.select.slots))}
        relation = self._relation(index)
        if index in joins.linear_slots(self._source):
            partners = restrict_partners(self.select, self.links, {**base, index: relation.change})
            return [Term(sign, {**partners, index: rows}) for sign, rows in relation.signed_rows]
        if terms := self._terms_by_key(index, base):
            return terms
        if index in joins.leaf_slots(self._source):
            terms = self._terms_of_source(self._source, index, base)
        else:
            subquery = _subquery_reading(index, self.row_expressions)
            assert subquery is not None
            # The other conditions are the same before and after, and may be all that joins the tables.
            where = self.select.tree["where_clause"]
            others = [self.scope.inline_aliases(part) for part in conjuncts(where) if index not in slots_in(part)]
            conditions = self._affected_conditions(subquery, index, base)
            searches = [_Search(self._source, nodes.conjunction([*others, each]), base) for each in conditions]
            terms = self._new_minus_old(self._source, index, base, searches, name_parts([subquery]))
        return [Term(sign, restrict_partners(self.select, self.links, slot_rows)) for sign, slot_rows in terms]

    def _drivers(self, index: int) -> dict[int, dict[str, str]]:
        return linked_drivers(self.links, joins.linear_slots(self._source), index)

    def _terms_by_key(self, index: int, base: SlotRows) -> list[Term]:
        """Return a term with the slot's new rows and one with its old rows, over the keys that its changed rows have.

        Return none if no linear slot has such a key, or if searching for the affected rows should find fewer.
        """
        drivers = self._drivers(index)
        if not drivers:
            return []
        driver = max(drivers, key=lambda slot: len(drivers[slot]))
        keys, version = KeySet(self._relation(index).change_table, drivers[driver]), as_version(base[driver]) or "old"
        if table := self._relation(driver).table_with_keys(version, keys):
            affected = {**base, driver: f"FROM {table}"}
        elif self._search_obstacle(index):
            affected = {**base, driver: self._relation(driver).rows_with_keys(version, keys)}
        else:
            return []
        return [
            Term(sign, restrict_partners(self.select, self.links, {**affected, index: version}))
            for sign, version in _NEW_MINUS_OLD
        ]

    def _terms_of_source(self, source: Tree, index: int, base: SlotRows) -> list[Term]:
        """Return the terms for a part of a FROM clause that joins the slot. `base` has the other slots' versions."""
        if source["type"] == "SLOT":
            return [Term(sign, {**base, index: rows}) for sign, rows in self._relation(index).signed_rows]
        side = "left" if index in joins.leaf_slots(source["left"]) else "right"
        terms = self._terms_of_source(source[side], index, base)
        if side in joins.linear_sides(source):
            return terms
        # The affected rows of the other side are those that match a changed row.
        searches = [_Search({**source, "join_type": "INNER"}, None, term.slot_rows) for term in terms]
        other_side = source[joins.OTHER_SIDE[side]]
        terms = self._new_minus_old(other_side, index, base, searches, joins.names_in_conditions(source))
        if source["join_type"] == "FULL":
            return self._restrict_full_join(source, side, terms)
        return terms

    def _new_minus_old(
        self, source: Tree, index: int, base: SlotRows, searches: Sequence[_Search], condition_names: set[str]
    ) -> list[Term]:
        """Return a term with the slot's new rows and one with its old rows, over the affected rows of `source`.

        It restricts `source` through its first linear slot. If there is none, the terms cover all rows.
        """
        if not searches:
            return []
        if linear_slots := joins.linear_slots(source):
            driver = linear_slots[0]
            keys = self._affected_keys(driver, condition_names, searches)
            affected = self._relation(driver).rows_with_keys(as_version(base[driver]) or "old", keys)
            base = {**base, driver: f"FROM {self.select.context.table_of(affected)}"}
        return [Term(sign, {**base, index: version}) for sign, version in _NEW_MINUS_OLD]

    def _affected_keys(self, index: int, condition_names: set[str], searches: Sequence[_Search]) -> KeySet:
        """Return keys that cover the rows of a slot which the searches find.

        Any of the slot's columns would do as keys. Those that the conditions name let the fewest other rows in.
        """
        slot = self.select.slots[index]
        names = [name for name in slot.columns if name in condition_names] or list(slot.columns)
        items = [nodes.column(slot.alias, name) for name in names]
        queries = []
        for source, where, slot_rows in searches:
            restricted = restrict_partners(self.select, find_links(self.scope, source), slot_rows)
            queries.append(self.select.sql(nodes.select(items, source, where), restricted))
        return KeySet.from_queries(self.select.engine, [slot.columns[name] for name in names], queries)

    def _restrict_full_join(self, join: Tree, side: str, terms: list[Term]) -> list[Term]:
        """Restrict the changed side of a FULL JOIN to the rows that changed or that match an affected row.

        This only saves work: the side's other rows would be in both terms, and cancel out.
        """
        if join[side]["type"] != "SLOT" or not terms:
            return terms
        index = join[side]["slot"]
        relation = self._relation(index)
        searches = [_Search({**join, "join_type": "INNER"}, None, term.slot_rows) for term in terms]
        searches.append(_Search(join[side], None, {index: relation.changed_rows}))
        keys = self._affected_keys(index, joins.names_in_conditions(join), searches)
        return [
            Term(term.sign, {**term.slot_rows, index: relation.rows_with_keys(version, keys)})
            for term, (_, version) in zip(terms, _NEW_MINUS_OLD, strict=True)
        ]

    def _affected_conditions(self, subquery: Tree, index: int, base: SlotRows) -> list[Tree]:
        """Return conditions, of which at least one holds for each row whose subquery may change its value.

        subquery:    (SELECT max(amount) FROM payments p WHERE p.invoice = i.id)
        conditions:  EXISTS (SELECT 1 FROM <added payments> p WHERE p.invoice = i.id)
                     EXISTS (SELECT 1 FROM <removed payments> p WHERE p.invoice = i.id)
        """
        if is_whole_slot(subquery, index):
            return [self._in_changed_rows(subquery, index)]
        query = subquery["subquery"]["node"]
        if query["type"] != "SELECT_NODE" or joins.find_obstacle(query["from_table"]) or self._filters_by_alias(query):
            raise NotIncrementalError("a correlated subquery that is not a plain SELECT")
        source, where = query["from_table"], query["where_clause"]
        if joins.is_asof_partner(source, index):
            raise NotIncrementalError("an ASOF JOIN in a correlated subquery")
        if index in joins.leaf_slots(source):
            terms = self._terms_of_source(source, index, base)
            return [self.select.fill(nodes.exists(source, where), term.slot_rows) for term in terms]
        # The slot is in a subquery of the subquery.
        nested = _subquery_reading(index, conjuncts(where))
        if nested is None or self._constant_subquery(index):
            raise NotIncrementalError("a subquery in the columns of a correlated subquery")
        unchanged_filters = [part for part in conjuncts(where) if index not in slots_in(part)]
        return [
            nodes.exists(source, nodes.conjunction([*unchanged_filters, condition]))
            for condition in self._affected_conditions(nested, index, base)
        ]

    def _in_changed_rows(self, subquery: Tree, index: int) -> Tree:
        """Turn `x IN (<slot>)` into `x IN (<the slot's added and removed rows>)`."""
        changed = self.select.fill(subquery["subquery"]["node"], {index: self._relation(index).changed_rows})
        condition = {**subquery, "alias": "", "subquery": {"node": changed}}
        if any(subquery is part for part in conjuncts(self.select.tree["where_clause"])):
            return condition
        # Anywhere but directly in WHERE, it also matters whether IN gives false or NULL.
        return nodes.null_or_true(condition)

    def _filters_by_alias(self, query: Tree) -> bool:
        """Return whether the WHERE of a subquery may use an alias of its select list, and so cannot run without it."""
        columns = {name for index in joins.leaf_slots(query["from_table"]) for name in self.select.slots[index].columns}
        aliases = {item["alias"].lower() for item in query["select_list"]} - columns
        return bool(aliases & name_parts([query["where_clause"]]))

    def _constant_subquery(self, index: int) -> Tree | None:
        """Return the uncorrelated scalar or EXISTS subquery that this slot is, which has one value for all rows."""
        for node in walk(self.select.tree):
            if node.get("class") == "SUBQUERY" and is_whole_slot(node, index) and node["subquery_type"] != "ANY":
                return node
        return None

    def _require_same_value(self, subquery: Tree, index: int) -> None:
        engine, value = self.select.engine, nodes.select([nodes.with_alias(subquery, "value")])
        old, new = self.select.sql(value, {index: "old"}), self.select.sql(value, {index: "new"})
        if engine.exists(changes.difference_sql(old, new, engine.columns(new))):
            raise NotIncrementalError("a subquery whose new value concerns every row")


def _subquery_reading(index: int, expressions: Sequence[Tree]) -> Tree | None:
    """Return the outermost subquery in some expressions that holds a slot, if any."""
    for node in walk_outside_subqueries(expressions):
        if node.get("class") == "SUBQUERY" and index in slots_in(node["subquery"]):
            return node
    return None
