"""UNION, INTERSECT, EXCEPT and DISTINCT, in which a row meets only its equals."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from forge_dagster.core.errors import NotIncrementalError
from forge_dagster.core.quoting import ident
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import WEIGHT
from forge_dagster.sql import changes
from forge_dagster.sql.lookalikes import has_lookalike_rows
from forge_dagster.transforms.incremental.relation import KeySet, Relation, RelationContext, Side


class SetOperation(Relation):
    """`operator` joins the parts, as in UNION ALL BY NAME. DISTINCT is a UNION of one part."""

    def __init__(self, context: RelationContext, operator: str, parts: Sequence[Relation]) -> None:
        super().__init__(context, parts)
        self._operator = operator

    def _combined(self, queries: Sequence[str], operator: str) -> str:
        return (
            f" {operator} ".join(f"({query})" for query in queries)
            if queries[1:]
            else f"SELECT DISTINCT * FROM ({queries[0]})"
        )

    def _query(self, side: Side) -> str:
        return self._combined([f"FROM {part.view(side)}" for part in self.children], self._operator)

    @property
    def only_appends(self) -> bool:
        return self._operator.startswith("UNION ALL")

    def counterparts(self, part: Relation) -> dict[str, str | None]:
        if self._operator.endswith("BY NAME"):
            return {name: find_name(name, part.columns) for name in self.columns}
        return dict(zip(self.columns, part.columns, strict=True))

    def _aligned(self, part: Relation, rows: str, *more: str) -> str:
        """A part's rows in the result's columns and types."""
        picks = [
            f"CAST({ident(own) if own else 'NULL'} AS {self.columns[name]}) AS {ident(name)}"
            for name, own in self.counterparts(part).items()
        ]
        return f"SELECT {', '.join([*picks, *more])} FROM ({rows})"

    def _change(self) -> str:
        if keys := self.changed_keys():
            return self.change_within(keys)
        return changes.net_sql(
            [self._aligned(part, part.change, WEIGHT) for part in self.children if part.has_changed], self.columns
        )

    def changed_keys(self) -> KeySet | None:
        return None if self.only_appends else self._changed_rows

    @cached_property
    def _changed_rows(self) -> KeySet:
        return KeySet.from_queries(
            self.engine, list(self.columns), [self._aligned(p, p.change) for p in self.children if p.has_changed]
        )

    def rows_with_keys(self, side: Side, keys: KeySet) -> str:
        queries = []
        for part in self.children:
            own = self.counterparts(part)
            alike = {
                own[name] or "": key
                for name, key in keys.columns.items()
                if part.columns.get(own[name] or "") == self.columns[name]
            }
            rows = self._aligned(
                part, part.rows_with_keys(side, KeySet(keys.table, alike)) if alike else part.rows(side)
            )
            queries.append(rows if len(alike) == len(keys.columns) else keys.filter(rows))
        self._refuse_lookalikes(queries)
        return self._combined(queries, self._operator.removesuffix(" BY NAME"))

    def check_ties(self, side: Side) -> None:
        super().check_ties(side)
        self._refuse_lookalikes(self._aligned(part, f"FROM {part.view(side)}") for part in self.children)

    def _refuse_lookalikes(self, queries: Iterable[str]) -> None:
        """Of equal rows the operator keeps any, so computing it again could give another one than last time."""
        if self.context.checks_ties and not self.only_appends:
            rows = " UNION ALL ".join(f"FROM ({query})" for query in queries)
            if has_lookalike_rows(self.engine, rows, self.columns):
                construct = self._operator if self.children[1:] else "DISTINCT"
                raise NotIncrementalError(f"equal but different values in {construct}")
