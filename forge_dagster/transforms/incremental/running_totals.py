"""Updates exact sums, counts, minima and maxima from the stored result, without reading the groups' other rows.

**Idea.** The query is run on the added and on the removed rows alone, and its totals are added to the stored ones:

    before:  SELECT region, sum(amount) AS total, count(*) AS n FROM orders GROUP BY region
    after:   SELECT region, sum(total * weight), sum(n * weight)
             FROM (<the query on the added orders, weight 1>
                   UNION ALL <the query on the removed orders, weight -1>
                   UNION ALL <the stored rows of these regions, weight 1>)
             GROUP BY region HAVING sum(n * weight) > 0

**Invariant.** The result is identical to a full build's. So sums of floats do not qualify, and a group whose totals
are ambiguous is computed again from its rows. That happens only after a removal:

- A sum of 0 might really be NULL, unless the query also counts the values that it adds up.
- Without a `count(*)`, a group whose totals are all 0 might be gone.
- If the least value was removed, the next one is not known. The same goes for the greatest.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from forge_dagster.core import datatypes
from forge_dagster.core.quoting import equal_on, ident, idents
from forge_dagster.core.tables import INTERNAL_PREFIX, WEIGHT
from forge_dagster.sql import changes
from forge_dagster.sql.binding import is_dot_call
from forge_dagster.sql.lookalikes import has_lookalikes
from forge_dagster.sql.tree import Tree, arguments, function_name
from forge_dagster.transforms.incremental.relation import KeySet, Relation
from forge_dagster.transforms.incremental.select import SelectRelation

_IS_AMBIGUOUS = f"{INTERNAL_PREFIX}ambiguous"


@dataclass(frozen=True)
class _Total:
    """One aggregate column. Its SQL combines the weighted rows of a group."""

    column: str
    function: str
    #: For a sum: the column that counts its values, if there is one.
    value_count: str | None = None

    @property
    def is_extreme(self) -> bool:
        return self.function in ("min", "max")

    @property
    def sql(self) -> str:
        if self.is_extreme:
            return f"{self.function}({ident(self.column)}) FILTER ({WEIGHT} > 0)"
        if self.value_count:
            return f"CASE WHEN {_weighted_sum(self.value_count)} > 0 THEN {_weighted_sum(self.column)} END"
        return _weighted_sum(self.column)

    @property
    def is_nothing_sql(self) -> str:
        """The condition that it has the value of an empty group."""
        return f"{self.sql} IS NULL" if self.is_extreme else f"coalesce({self.sql}, 0) = 0"

    @property
    def is_ambiguous_sql(self) -> str:
        if self.is_extreme:
            removed = f"{self.function}({ident(self.column)}) FILTER ({WEIGHT} < 0)"
            return f"({removed} {'<=' if self.function == 'min' else '>='} {self.sql}) IS TRUE"
        if self.function == "sum" and not self.value_count:
            return f"bool_or({WEIGHT} < 0 AND {ident(self.column)} IS NOT NULL) AND {self.is_nothing_sql}"
        return "false"


@dataclass(frozen=True)
class RunningTotals:
    """A GROUP BY in which every column is a key or such a total."""

    select: SelectRelation
    keys: list[str]
    totals: list[_Total]
    #: The column that is a `count(*)` without FILTER, if any. It tells when a group is gone.
    group_size: str | None

    @classmethod
    def from_relation(cls, relation: Relation) -> Self | None:
        """Return None unless the relation is such a GROUP BY."""
        if not isinstance(relation, SelectRelation) or not relation.grouping.is_plain_group_by:
            return None
        expressions, keys = relation.output_expressions, _key_columns(relation)
        if keys is None or list(expressions) != list(relation.columns):
            return None
        # The stored key may be that of a row which has gone, such as -0.0 in a group that now has only 0.0.
        if any(has_lookalikes(relation.columns[name]) for name in keys):
            return None
        calls = {name: call for name, call in expressions.items() if name not in keys}
        if not calls or not all(_is_exact_total(call, relation.columns[name]) for name, call in calls.items()):
            return None

        def values_of(call: Tree) -> tuple[str, ...]:
            return tuple(relation.scope.canonical_form(each) for each in (*arguments(call), call["filter"]) if each)

        counts = {values_of(call): name for name, call in calls.items() if function_name(call) == "count"}
        totals = [
            _Total(name, function_name(call), counts.get(values_of(call)) if function_name(call) == "sum" else None)
            for name, call in calls.items()
        ]
        sizes = (name for name, call in calls.items() if function_name(call) == "count_star" and not call["filter"])
        return cls(relation, keys, totals, next(sizes, None))

    def obstacles(self) -> Iterator[str]:
        """Yield the constructs that rule the update out. It needs no keys, so they can only be in FROM and WHERE."""
        yield from self.select.change_terms.obstacles()
        yield from self.select.obstacles_below()

    def update(self, stored_rows: str) -> tuple[KeySet | None, str]:
        """Return the keys of the changed groups, and a query for their new rows. Without GROUP BY the keys are None."""
        engine = self.select.engine
        groups = self._add_up(stored_rows)
        still_exists = f"{ident(self.group_size)} > 0" if self.group_size and self.keys else "true"
        rows = f"SELECT {idents(self.select.columns)} FROM {groups} WHERE {still_exists} AND NOT {_IS_AMBIGUOUS}"
        ambiguous = f"FROM {groups} WHERE {still_exists} AND {_IS_AMBIGUOUS}"
        if engine.exists(ambiguous):
            self.select.context.checks_ties = False
            if not self.keys:
                return None, self.select.rows("new")
            ambiguous_keys = KeySet.from_queries(engine, self.keys, [f"SELECT {idents(self.keys)} {ambiguous}"])
            rows += f" UNION ALL FROM ({self.select.rows_with_keys('new', ambiguous_keys)})"
        return (KeySet(groups, {name: name for name in self.keys}) if self.keys else None), rows

    def _add_up(self, stored_rows: str) -> str:
        """Return a table of the changed groups with their new totals, and with whether these are ambiguous."""
        engine, types = self.select.engine, self.select.columns
        no_terms = f"FROM ({changes.weighted_sql(stored_rows, 1)}) WHERE false"
        terms = engine.materialize(" UNION ALL ".join(self.select.weighted_terms()) or no_terms)
        # A stored column may have another type than the query's, such as text for an enum, which sorts differently.
        casts = ", ".join(f"CAST({ident(name)} AS {type_}) AS {ident(name)}" for name, type_ in types.items())
        stored_totals = f"SELECT s.*, 1 FROM (SELECT {casts} FROM ({stored_rows})) s"
        if self.keys:
            stored_totals += f" SEMI JOIN {terms} p ON {equal_on(self.keys, 's', 'p')}"
        totals = [f"CAST({total.sql} AS {types[total.column]})" for total in self.totals]
        items = ", ".join([*map(ident, self.keys), *totals, self._is_ambiguous_sql()])
        names = idents([*self.keys, *(total.column for total in self.totals), _IS_AMBIGUOUS])
        groups = f"SELECT {items} FROM (FROM {terms} UNION ALL {stored_totals}) GROUP BY ({idents(self.keys)})"
        return engine.materialize(f"FROM ({groups}) t({names})")

    def _is_ambiguous_sql(self) -> str:
        cases = [total.is_ambiguous_sql for total in self.totals]
        if self.keys and not self.group_size:
            cases.append(" AND ".join([f"bool_or({WEIGHT} < 0)", *(total.is_nothing_sql for total in self.totals)]))
        return f"({' OR '.join(cases)})"


def _key_columns(select: SelectRelation) -> list[str] | None:
    """Return the columns that a SELECT groups by, or None unless all that it groups by is a key and a column."""
    names = [expression and select.column_for(expression) for expression in select.grouping.group_by]
    if not all(names) or len(select.grouping.keys) < len(names):
        return None
    return [name for name in select.columns if name in names]


def _is_exact_total(expression: Tree, type_: str) -> bool:
    if expression["class"] != "FUNCTION" or expression["distinct"] or expression["export_state"]:
        return False
    # In `amount.sum()`, the argument is not among the arguments.
    if is_dot_call(expression):
        return False
    name = function_name(expression)
    if name in ("min", "max"):
        # With a second argument they return a list. Nested values are compared differently by <= than by min.
        return len(arguments(expression)) == 1 and not datatypes.nested_parts(type_)[0]
    return name in ("sum", "count", "count_star") and datatypes.storable_type(type_) not in datatypes.FLOATS


def _weighted_sum(column: str) -> str:
    return f"sum({ident(column)} * {WEIGHT}::TINYINT)"
