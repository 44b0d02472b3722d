"""Computes the change of UNION, INTERSECT, EXCEPT and DISTINCT.

The change of UNION ALL is the sum of its children's changes. With any other operator, a row affects only the rows
that equal it. So the changed rows are the keys, and the operator is run on the rows with these keys:

    before:  a EXCEPT b
    keys:    the rows that were added to or removed from a or b
    after:   + (<new a with these keys> EXCEPT <new b with these keys>)
             - (<old a with these keys> EXCEPT <old b with these keys>)
"""

from collections.abc import Iterable, Sequence

from forge_dagster.core.caching import cached_property
from forge_dagster.core.errors import NotIncrementalError
from forge_dagster.core.quoting import ident
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import WEIGHT
from forge_dagster.pipeline.slices import Version
from forge_dagster.sql import changes
from forge_dagster.sql.lookalikes import has_lookalike_rows
from forge_dagster.transforms.incremental.relation import (
    KeySet,
    Relation,
    RelationContext,
)


class SetOperation(Relation):
    """Children joined by an `operator` such as "UNION ALL BY NAME". SELECT DISTINCT is a UNION of one child."""

    def __init__(self, context: RelationContext, operator: str, children: Sequence[Relation]) -> None:
        super().__init__(context, children)
        self._operator = operator

    @property
    def is_union_all(self) -> bool:
        return self._operator.startswith("UNION ALL")

    def child_columns(self, child: Relation) -> dict[str, str | None]:
        """Map each column of the result to the child's column that feeds it. With BY NAME, there may be none."""
        if self._operator.endswith("BY NAME"):
            return {name: find_name(name, child.columns) for name in self.columns}
        return dict(zip(self.columns, child.columns, strict=True))

    def _aligned_sql(self, child: Relation, rows: str, *extra_columns: str) -> str:
        """Convert some rows of a child to the result's columns and types."""
        items = [
            f"CAST({ident(column) if column else 'NULL'} AS {self.columns[name]}) AS {ident(name)}"
            for name, column in self.child_columns(child).items()
        ]
        return f"SELECT {', '.join([*items, *extra_columns])} FROM ({rows})"

    def over(self, tables: Sequence[str]) -> str:
        return _combine([f"FROM {table}" for table in tables], self._operator)

    def _change_sql(self) -> str:
        if keys := self.changed_keys():
            old, new = self.rows_with_keys("old", keys), self.rows_with_keys("new", keys)
            return changes.difference_sql(old, new, self.columns)
        terms = [self._aligned_sql(child, child.change, WEIGHT) for child in self.children if child.has_changed]
        return changes.net_sql(terms, self.columns)

    def changed_keys(self) -> KeySet | None:
        return None if self.is_union_all else self._changed_rows_as_keys

    @cached_property
    def _changed_rows_as_keys(self) -> KeySet:
        queries = [self._aligned_sql(child, child.change) for child in self.children if child.has_changed]
        return KeySet.from_queries(self.engine, list(self.columns), queries)

    def rows_with_keys(self, version: Version, keys: KeySet) -> str:
        queries = [self._child_rows_with_keys(child, version, keys) for child in self.children]
        self._refuse_lookalikes(queries)
        return _combine(queries, self._operator.removesuffix(" BY NAME"))

    def _child_rows_with_keys(self, child: Relation, version: Version, keys: KeySet) -> str:
        """Push down the keys whose columns the child has in the same type, and apply the rest after the cast."""
        child_columns, pushed = self.child_columns(child), {}
        for name, stored in keys.columns.items():
            if (column := child_columns[name]) and child.columns[column] == self.columns[name]:
                pushed[column] = stored
        rows = child.rows_with_keys(version, KeySet(keys.table, pushed)) if pushed else child.rows(version)
        aligned = self._aligned_sql(child, rows)
        return aligned if len(pushed) == len(keys.columns) else keys.filter(aligned)

    def _check_own_ties(self, version: Version) -> None:
        self._refuse_lookalikes(self._aligned_sql(child, f"FROM {child.view(version)}") for child in self.children)

    def _refuse_lookalikes(self, queries: Iterable[str]) -> None:
        """Raise NotIncrementalError for rows that are equal but not identical, as the operator may keep either."""
        if self.context.checks_ties and not self.is_union_all:
            rows = " UNION ALL ".join(f"FROM ({query})" for query in queries)
            if has_lookalike_rows(self.engine, rows, self.columns):
                construct = self._operator if len(self.children) > 1 else "DISTINCT"
                raise NotIncrementalError(f"equal but different values in {construct}")


def _combine(queries: Sequence[str], operator: str) -> str:
    if len(queries) == 1:
        return f"SELECT DISTINCT * FROM ({queries[0]})"
    return f" {operator} ".join(f"({query})" for query in queries)
