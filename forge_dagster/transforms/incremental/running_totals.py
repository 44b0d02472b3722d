"""Updates exact sums and counts from the stored result, without reading the changed groups' other rows.

**Idea.** The query is run on the added and on the removed rows alone, and its totals are added to the stored ones:

    before:  SELECT region, sum(amount) AS total, count(*) AS n FROM orders GROUP BY region
    after:   SELECT region, sum(total * weight), sum(n * weight)
             FROM (<the query on the added orders, weight 1>
                   UNION ALL <the query on the removed orders, weight -1>
                   UNION ALL <the stored rows of these regions, weight 1>)
             GROUP BY region HAVING sum(n * weight) > 0

**Invariant.** The result is identical to a full build's. So sums of floats do not qualify, and a group whose totals
are ambiguous is computed again from its rows: after a removal, a sum of 0 might really be NULL, and without a
`count(*)` a group whose totals are all 0 might be gone.
"""

from dataclasses import dataclass
from typing import Self

from forge_dagster.core import datatypes
from forge_dagster.core.errors import NotIncrementalError
from forge_dagster.core.quoting import equal_on, ident, idents
from forge_dagster.core.tables import INTERNAL_PREFIX, WEIGHT
from forge_dagster.sql import changes
from forge_dagster.sql.lookalikes import has_lookalikes
from forge_dagster.sql.tree import Tree, function_name
from forge_dagster.transforms.incremental.relation import KeySet, Relation
from forge_dagster.transforms.incremental.select import SelectRelation

_IS_AMBIGUOUS = f"{INTERNAL_PREFIX}ambiguous"


@dataclass(frozen=True)
class RunningTotals:
    """A GROUP BY in which every column is a key, an exact sum or a count. The fields name those columns."""

    select: SelectRelation
    keys: list[str]
    sums: list[str]
    counts: list[str]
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
        totals = {name: call for name, call in expressions.items() if name not in keys}
        if not totals or not all(_is_exact_total(call, relation.columns[name]) for name, call in totals.items()):
            return None

        def columns_calling(function: str) -> list[str]:
            return [name for name, call in totals.items() if function_name(call) == function]

        row_counts = columns_calling("count_star")
        group_size = next((name for name in row_counts if not totals[name]["filter"]), None)
        return cls(relation, keys, columns_calling("sum"), columns_calling("count") + row_counts, group_size)

    def update(self, stored_rows: str) -> tuple[KeySet | None, str]:
        """Return the keys of the changed groups, and a query for their new rows. Without GROUP BY the keys are None."""
        engine = self.select.engine
        groups = self._add_up(stored_rows)
        still_exists = f"{ident(self.group_size)} > 0" if self.group_size and self.keys else "true"
        rows = f"SELECT {idents(self.select.columns)} FROM {groups} WHERE {still_exists} AND NOT {_IS_AMBIGUOUS}"
        ambiguous = f"FROM {groups} WHERE {still_exists} AND {_IS_AMBIGUOUS}"
        if engine.exists(ambiguous):
            if not self.keys:
                raise NotIncrementalError("a sum over all rows that may have become NULL")
            ambiguous_keys = KeySet.from_queries(engine, self.keys, [f"SELECT {idents(self.keys)} {ambiguous}"])
            rows += f" UNION ALL FROM ({self.select.rows_with_keys('new', ambiguous_keys)})"
        if not self.keys:
            return None, rows
        return KeySet.from_queries(engine, self.keys, [f"SELECT {idents(self.keys)} FROM {groups}"]), rows

    def _add_up(self, stored_rows: str) -> str:
        """Return a table of the changed groups with their new totals, and with whether these are ambiguous."""
        engine = self.select.engine
        no_terms = f"FROM ({changes.weighted_sql(stored_rows, 1)}) WHERE false"
        terms = engine.materialize(" UNION ALL ".join(self.select.weighted_terms()) or no_terms)
        stored_totals = f"SELECT s.*, 1 FROM ({stored_rows}) s"
        if self.keys:
            stored_totals += f" SEMI JOIN {terms} p ON {equal_on(self.keys, 's', 'p')}"
        totals = [
            f"CAST({_total_sql(name)} AS {self.select.columns[name]}) AS {ident(name)}"
            for name in self.sums + self.counts
        ]
        items = ", ".join([*map(ident, self.keys), *totals, f"{self._is_ambiguous_sql()} AS {_IS_AMBIGUOUS}"])
        return engine.materialize(
            f"SELECT {items} FROM (FROM {terms} UNION ALL {stored_totals}) GROUP BY ({idents(self.keys)})"
        )

    def _is_ambiguous_sql(self) -> str:
        """Return the condition that a sum may have become NULL, or that the group may be gone."""

        def is_zero(name: str) -> str:
            return f"coalesce({_total_sql(name)}, 0) = 0"

        cases = [f"bool_or({WEIGHT} < 0 AND {ident(name)} IS NOT NULL) AND {is_zero(name)}" for name in self.sums]
        if self.keys and not self.group_size:
            cases.append(" AND ".join([f"bool_or({WEIGHT} < 0)", *map(is_zero, self.sums + self.counts)]))
        return f"({' OR '.join(cases) or 'false'})"


def _key_columns(select: SelectRelation) -> list[str] | None:
    """Return the columns that a SELECT groups by, or None unless all that it groups by is a key and a column."""
    names = [expression and select.column_for(expression) for expression in select.grouping.group_by]
    if not all(names) or len(select.grouping.keys) < len(names):
        return None
    return [name for name in select.columns if name in names]


def _is_exact_total(expression: Tree, type_: str) -> bool:
    is_total = expression["class"] == "FUNCTION" and function_name(expression) in ("sum", "count", "count_star")
    return is_total and not expression["distinct"] and datatypes.storable_type(type_) not in datatypes.FLOATS


def _total_sql(column: str) -> str:
    return f"sum({ident(column)} * {WEIGHT}::TINYINT)"
