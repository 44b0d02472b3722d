"""Compares an object type before and after a change, in all but its rows: identity, conflicts, rejects and records."""

from dataclasses import dataclass

from forge_dagster.core.quoting import equal_on, idents
from forge_dagster.ontology.masking import TypeMask
from forge_dagster.ontology.model import is_arrival_column
from forge_dagster.ontology.published import PublishedType
from forge_dagster.pipeline.masking import mask_if
from forge_dagster.release.compare_rows import SAMPLE_SIZE, RowComparison
from forge_dagster.release.report import ObjectEffects, SampleRow
from forge_dagster.sql.engine import Engine, empty_table_sql

#: The most keys or values that one cell of a sample lists.
_MAX_LISTED = 8
#: The columns that identify a row in each of a type's side tables.
_ROW_KEYS = {
    "conflicts": ["object", "property", "id"],
    "refused": ["record", "reason"],
    "withheld": ["record", "reason"],
    "reviews": ["left_record", "right_record"],
}


@dataclass(frozen=True)
class TypeComparison:
    """Compares two published states of an object type or link."""

    old: PublishedType
    new: PublishedType
    #: The type's mask on each side. What either one hides is masked in the samples.
    masks: tuple[TypeMask, ...]

    def effects(self) -> ObjectEffects | None:
        """Return what differs between the two states besides their rows, or None if nothing does."""
        old, new, engine = self.old, self.new, self._engine
        if old.state.notes["parts"] == new.state.notes["parts"]:
            return None
        merged, split = self._merged_and_split_sql()
        new_conflicts = _only_in_sql(new, old, "conflicts")
        effects = ObjectEffects(
            records_changed=self._count_changed_records(),
            merged=engine.count(merged),
            split=engine.count(split),
            new_conflicts=engine.count(new_conflicts),
            settled_conflicts=engine.count(_only_in_sql(old, new, "conflicts")),
            new_rejects=sum(engine.count(_only_in_sql(new, old, table)) for table in ("refused", "withheld")),
            new_reviews=engine.count(_only_in_sql(new, old, "reviews")),
            merged_sample=self._sample_keys(merged),
            split_sample=self._sample_keys(split),
            conflict_sample=self._sample_conflicts(new_conflicts) if engine.exists(new_conflicts) else [],
        )
        return None if effects == ObjectEffects() else effects

    @property
    def _engine(self) -> Engine:
        return self.new.engine

    @property
    def _is_key_masked(self) -> bool:
        return any(mask.key for mask in self.masks)

    def _count_changed_records(self) -> int:
        """Count the records that state something else now. When a value arrived does not count."""
        old, new = self.old.records, self.new.records
        if old.version == new.version:
            return 0
        columns = [name for name in new.columns if not is_arrival_column(name)]
        added, removed = RowComparison(self._engine, old, new).added_and_removed(columns)
        return self._engine.count(f"SELECT record FROM ({added}) UNION SELECT record FROM ({removed})")

    def _merged_and_split_sql(self) -> tuple[str, str]:
        """Return queries for the objects that have merged and for those that have split, with their keys.

        Objects of the two sides correspond if they share a record, since a change may also give them other keys:

            before   after
            a, b     a        merged
            c        c, d     split
        """
        if self.new.model.is_link:
            nothing = empty_table_sql({"before": "TEXT", "after": "TEXT"})
            return nothing, nothing
        joined = f"FROM ({self.old.identity_sql()}) o JOIN ({self.new.identity_sql()}) n USING (record)"
        pairs = self._engine.materialize(f"SELECT DISTINCT o.object::TEXT AS before, n.object::TEXT AS after {joined}")

        def listed(side: str) -> str:
            return f"array_to_string(min({side}, {_MAX_LISTED}), ', ') AS {side}"

        return (
            f"SELECT {listed('before')}, after FROM {pairs} GROUP BY after HAVING count(*) > 1",
            f"SELECT before, {listed('after')} FROM {pairs} GROUP BY before HAVING count(*) > 1",
        )

    def _sample_keys(self, rows: str) -> list[SampleRow]:
        sample = self._engine.sample(f"FROM ({rows}) ORDER BY ALL", SAMPLE_SIZE)
        return [{side: mask_if(keys, self._is_key_masked) for side, keys in row.items()} for row in sample]

    def _sample_conflicts(self, conflicts: str) -> list[SampleRow]:
        values = f"array_to_string(list_sort(list_distinct([c.value FOR c IN candidates]))[:{_MAX_LISTED}], ', ')"
        query = f"SELECT {idents(['object', 'property'])}, {values} AS candidates FROM ({conflicts}) ORDER BY ALL"
        return [self._mask_conflict(row) for row in self._engine.sample(query, SAMPLE_SIZE)]

    def _mask_conflict(self, row: SampleRow) -> SampleRow:
        """Mask a conflict's object like the type's key, and its candidates like the property."""
        reference_by_reverse_name = {prop.one_to_one: prop.name for prop in self.new.model.references}
        name = reference_by_reverse_name.get(row["property"], row["property"]) if row["property"] else None
        hides_object = self._is_key_masked
        hides_candidates = any(mask.hides(name) for mask in self.masks)
        if name != row["property"]:
            # A one-to-one reference is also listed from its target's side, with this type's keys as the candidates.
            hides_object, hides_candidates = hides_candidates, hides_object
        return row | {
            "object": mask_if(row["object"], hides_object),
            "candidates": mask_if(row["candidates"], hides_candidates),
        }


def _only_in_sql(one: PublishedType, other: PublishedType, side_table: str) -> str:
    """Return a query for the rows of a side table that `one` has and `other` lacks."""
    rows = one.scan_pinned(one.model.side_table(side_table))
    other_rows = other.scan_pinned(other.model.side_table(side_table))
    if rows is None:
        return empty_table_sql({"id": "TEXT"})
    if other_rows is None:
        return rows
    return f"FROM ({rows}) a ANTI JOIN ({other_rows}) b ON {equal_on(_ROW_KEYS[side_table], 'a', 'b')}"
