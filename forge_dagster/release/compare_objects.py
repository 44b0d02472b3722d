"""What a change does to a type besides its rows: identity, conflicts, rejects and history."""

from dataclasses import dataclass

from forge_dagster.core.quoting import idents, same
from forge_dagster.ontology.masking import TypeMask
from forge_dagster.ontology.model import is_arrival_column
from forge_dagster.ontology.published import PublishedType
from forge_dagster.pipeline.masking import mask_if
from forge_dagster.release.compare_rows import SAMPLE_SIZE, RowComparison
from forge_dagster.release.report import ObjectEffects, SampleRow
from forge_dagster.sql.engine import empty_table_sql

#: The most names that one cell of a sample lists.
_LISTED = 8


@dataclass(frozen=True)
class TypeComparison:
    """`secrets` are the type's on each side."""

    old: PublishedType
    new: PublishedType
    secrets: tuple[TypeMask, ...]

    def effects(self) -> ObjectEffects | None:
        if self.old.state.notes["parts"] == self.new.state.notes["parts"]:
            return None
        engine = self.new.engine
        merged, split = self._regrouped()
        conflict = ["object", "property", "id"]
        opened = self._beyond(self.new, self.old, "conflicts", conflict)
        rejects = [self._beyond(self.new, self.old, what, ["record", "reason"]) for what in ("refused", "withheld")]
        effects = ObjectEffects(
            records_changed=self._records_changed(),
            merged=engine.count(merged),
            split=engine.count(split),
            new_conflicts=engine.count(opened),
            settled_conflicts=engine.count(self._beyond(self.old, self.new, "conflicts", conflict)),
            new_rejects=sum(map(engine.count, rejects)),
            new_reviews=engine.count(self._beyond(self.new, self.old, "reviews", ["left_record", "right_record"])),
            merged_sample=self._groups(merged),
            split_sample=self._groups(split),
            conflict_sample=self._conflicts(opened) if engine.exists(opened) else [],
        )
        return None if effects == ObjectEffects() else effects

    def _records_changed(self) -> int:
        old, new = self.old.records, self.new.records
        if old.version == new.version:
            return 0
        sides = RowComparison(self.new.engine, old, new).unmatched(
            [name for name in new.columns if not is_arrival_column(name)]
        )
        return self.new.engine.count(" UNION ".join(f"SELECT record FROM ({rows})" for rows in sides))

    def _regrouped(self) -> tuple[str, str]:
        """Records tell which objects correspond, since a change may also rename them."""
        engine = self.new.engine
        if self.new.model.is_link:
            return (empty_table_sql({"before": "TEXT", "after": "TEXT"}),) * 2
        both = f"FROM ({self.old.identity_sql()}) o JOIN ({self.new.identity_sql()}) n USING (record)"
        pairs = engine.materialize(f"SELECT DISTINCT o.object::TEXT AS before, n.object::TEXT AS after {both}")
        before, after = (f"array_to_string(min({side}, {_LISTED}), ', ') AS {side}" for side in ("before", "after"))
        return (
            f"SELECT {before}, after FROM {pairs} GROUP BY after HAVING count(*) > 1",
            f"SELECT before, {after} FROM {pairs} GROUP BY before HAVING count(*) > 1",
        )

    def _groups(self, rows: str) -> list[SampleRow]:
        hidden = any(each.key for each in self.secrets)
        sample = self.new.engine.sample(f"FROM ({rows}) ORDER BY ALL", SAMPLE_SIZE)
        return [{side: mask_if(keys, hidden) for side, keys in row.items()} for row in sample]

    @staticmethod
    def _beyond(one: PublishedType, other: PublishedType, what: str, names: list[str]) -> str:
        """The rows of a side table that only `one` has."""
        own, others = (each.scan_pinned(each.model.side_table(what)) for each in (one, other))
        if own is None:
            return empty_table_sql({"id": "TEXT"})
        return f"FROM ({own}) a ANTI JOIN ({others}) b ON {same(names, 'a', 'b')}" if others else own

    def _conflicts(self, rows: str) -> list[SampleRow]:
        """One to one is also listed under the target, with the type's own keys as candidates."""
        values = f"array_to_string(list_sort(list_distinct([c.value FOR c IN candidates]))[:{_LISTED}], ', ')"
        picks = f"{idents(['object', 'property'])}, {values} AS candidates"
        backwards = {prop.one_to_one: prop.name for prop in self.new.model.references}
        found = []
        for row in self.new.engine.sample(f"SELECT {picks} FROM ({rows}) ORDER BY ALL", SAMPLE_SIZE):
            name = backwards.get(row["property"], row["property"]) if row["property"] else None
            hidden = [any(each.key for each in self.secrets), any(each.hides(name) for each in self.secrets)]
            subject, choices = hidden if name == row["property"] else reversed(hidden)
            found.append(
                row | {"object": mask_if(row["object"], subject), "candidates": mask_if(row["candidates"], choices)}
            )
        return found
