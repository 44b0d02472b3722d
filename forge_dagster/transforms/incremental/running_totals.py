"""Carries exact sums and counts forward from the stored result, so that a changed group is not read again."""

from dataclasses import dataclass
from typing import Self

from forge_dagster.core import datatypes
from forge_dagster.core.errors import NotIncrementalError
from forge_dagster.core.quoting import ident, idents, same
from forge_dagster.core.tables import WEIGHT
from forge_dagster.sql import changes
from forge_dagster.sql.lookalikes import has_lookalikes
from forge_dagster.sql.tree import function_name
from forge_dagster.transforms.incremental.relation import KeySet, Relation
from forge_dagster.transforms.incremental.select import SelectRelation


@dataclass(frozen=True)
class RunningTotals:
    """A GROUP BY whose every column is a key, a sum or a count. `size` is the column that is count(*), if any."""

    block: SelectRelation
    keys: list[str]
    sums: list[str]
    counts: list[str]
    size: str | None

    @classmethod
    def of(cls, relation: Relation) -> Self | None:
        if not isinstance(relation, SelectRelation) or not relation.grouping.is_plain_group_by:
            return None
        grouping, origins = relation.grouping, relation.origins
        keys = [key and relation.output_of(key) for key in grouping.group_by]
        if not all(keys) or len(grouping.keys) < len(keys) or list(origins) != list(relation.columns):
            return None
        # The stored key may be that of a row which has gone, such as -0.0 in a group that now has only 0.0.
        if any(has_lookalikes(type_) for name, type_ in relation.columns.items() if name in keys):
            return None
        found: dict[str, list[str]] = {"sum": [], "count": [], "count_star": []}
        for name, call in origins.items():
            if name not in keys:
                exact = datatypes.storable(relation.columns[name]) not in datatypes.FLOATS
                if call["class"] != "FUNCTION" or function_name(call) not in found or call["distinct"] or not exact:
                    return None
                found[function_name(call)].append(name)
        size = next((name for name in found["count_star"] if not origins[name]["filter"]), None)
        names = [name for name in relation.columns if name in keys]
        return (
            cls(relation, names, found["sum"], found["count"] + found["count_star"], size)
            if any(found.values())
            else None
        )

    def update(self, stored: str) -> tuple[KeySet | None, str]:
        """The groups that changed, None being the only one, and their new rows."""
        block, engine = self.block, self.block.engine
        terms = [
            changes.weighted_sql(block.with_column_names(block.sql(block.tree, filling)), sign)
            for sign, filling in block.terms
        ]
        parts = engine.materialize(" UNION ALL ".join(terms) or f"FROM ({changes.weighted_sql(stored, 1)}) WHERE false")
        before = f"SELECT s.*, 1 FROM ({stored}) s" + (
            f" SEMI JOIN {parts} p ON {same(self.keys, 's', 'p')}" if self.keys else ""
        )
        totals = [
            f"CAST(sum({ident(name)} * {WEIGHT}::TINYINT) AS {block.columns[name]}) AS {ident(name)}"
            for name in self.sums + self.counts
        ]
        picks = ", ".join([*map(ident, self.keys), *totals, f"{self._doubtful} AS _forge_doubtful"])
        groups = engine.materialize(
            f"SELECT {picks} FROM (FROM {parts} UNION ALL {before}) GROUP BY ({idents(self.keys)})"
        )
        remains = f"{ident(self.size)} > 0" if self.size and self.keys else "true"
        rows = f"SELECT {idents(block.columns)} FROM {groups} WHERE {remains} AND NOT _forge_doubtful"
        doubtful = f"FROM {groups} WHERE {remains} AND _forge_doubtful"
        if engine.exists(doubtful):
            if not self.keys:
                raise NotIncrementalError("a sum over all rows that may have become NULL")
            again = KeySet.from_queries(engine, self.keys, [f"SELECT {idents(self.keys)} {doubtful}"])
            rows += f" UNION ALL FROM ({block.rows_with_keys('new', again)})"
        return (
            KeySet.from_queries(engine, self.keys, [f"SELECT {idents(self.keys)} FROM {groups}"]) if self.keys else None
        ), rows

    @property
    def _doubtful(self) -> str:
        """A sum that comes to 0 after a removal may be NULL, and a group in which all does may be gone."""

        def nought(name: str) -> str:
            return f"coalesce(sum({ident(name)} * {WEIGHT}::TINYINT), 0) = 0"

        doubts = [f"bool_or({WEIGHT} < 0 AND {ident(name)} IS NOT NULL) AND {nought(name)}" for name in self.sums]
        if self.keys and not self.size:
            doubts.append(" AND ".join([f"bool_or({WEIGHT} < 0)", *map(nought, self.sums + self.counts)]))
        return f"({' OR '.join(doubts) or 'false'})"
