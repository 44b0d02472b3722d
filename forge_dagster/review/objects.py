"""What a change does to a type besides its rows: identity, conflicts, rejects and history."""

from dataclasses import dataclass

from forge_dagster.engine.session import empty
from forge_dagster.lineage.markings import TypeSecrets, masked
from forge_dagster.ontology.model import is_arrival
from forge_dagster.ontology.published import Published
from forge_dagster.quoting import idents, same
from forge_dagster.review.report import ObjectEffects, Row
from forge_dagster.review.rows import SAMPLES, Comparison

#: The most names that one cell of a sample lists.
_LISTED = 8


@dataclass(frozen=True)
class TypeComparison:
    """`secrets` are the type's on each side."""

    old: Published
    new: Published
    secrets: tuple[TypeSecrets, ...]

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
        sides = Comparison(self.new.engine, old, new).unmatched([name for name in new.columns if not is_arrival(name)])
        return self.new.engine.count(" UNION ".join(f"SELECT record FROM ({rows})" for rows in sides))

    def _regrouped(self) -> tuple[str, str]:
        """Records tell which objects correspond, since a change may also rename them."""
        engine = self.new.engine
        if self.new.model.is_link:
            return (empty({"before": "TEXT", "after": "TEXT"}),) * 2
        both = f"FROM ({self.old.identity()}) o JOIN ({self.new.identity()}) n USING (record)"
        pairs = engine.table(f"SELECT DISTINCT o.object::TEXT AS before, n.object::TEXT AS after {both}")
        before, after = (f"array_to_string(min({side}, {_LISTED}), ', ') AS {side}" for side in ("before", "after"))
        return (
            f"SELECT {before}, after FROM {pairs} GROUP BY after HAVING count(*) > 1",
            f"SELECT before, {after} FROM {pairs} GROUP BY before HAVING count(*) > 1",
        )

    def _groups(self, rows: str) -> list[Row]:
        hidden = any(each.key for each in self.secrets)
        sample = self.new.engine.sample(f"FROM ({rows}) ORDER BY ALL", SAMPLES)
        return [{side: masked(keys, hidden) for side, keys in row.items()} for row in sample]

    @staticmethod
    def _beyond(one: Published, other: Published, what: str, names: list[str]) -> str:
        """The rows of a side table that only `one` has."""
        own, others = (each.part(each.model.side_table(what)) for each in (one, other))
        if own is None:
            return empty({"id": "TEXT"})
        return f"FROM ({own}) a ANTI JOIN ({others}) b ON {same(names, 'a', 'b')}" if others else own

    def _conflicts(self, rows: str) -> list[Row]:
        """One to one is also listed under the target, with the type's own keys as candidates."""
        values = f"array_to_string(list_sort(list_distinct([c.value FOR c IN candidates]))[:{_LISTED}], ', ')"
        picks = f"{idents(['object', 'property'])}, {values} AS candidates"
        backwards = {slot.one_to_one: slot.name for slot in self.new.model.references}
        found = []
        for row in self.new.engine.sample(f"SELECT {picks} FROM ({rows}) ORDER BY ALL", SAMPLES):
            name = backwards.get(row["property"], row["property"]) if row["property"] else None
            hidden = [any(each.key for each in self.secrets), any(each.hides(name) for each in self.secrets)]
            subject, choices = hidden if name == row["property"] else reversed(hidden)
            found.append(
                row | {"object": masked(row["object"], subject), "candidates": masked(row["candidates"], choices)}
            )
        return found
