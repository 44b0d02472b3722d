"""The build in which a migration takes effect: it is tried on all that exists before anything is written."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from forge_dagster.engine.changes import TOLERANCE
from forge_dagster.engine.session import SqlError
from forge_dagster.errors import DiscreetError, ForgeError, Place, counted
from forge_dagster.lineage.markings import masked
from forge_dagster.ontology.claims import Claims
from forge_dagster.ontology.decided import Decided
from forge_dagster.ontology.migration import MISFITS, Carrier, older
from forge_dagster.ontology.model import Model, Slot
from forge_dagster.ontology.published import Published, present_decisions
from forge_dagster.ontology.resolution import OBJECT, Resolution, holding, instant_sql, winner
from forge_dagster.quoting import ident, idents, literal, same
from forge_dagster.steps.work import Work
from forge_dagster.tables import INTERNAL

_KEY = f"{INTERNAL}key"
_UNCHANGED = "Nothing has changed."


def _differ(slot: Slot, one: str, other: str) -> str:
    """A float that went another way may differ in its last digits."""
    close = f" AND (abs({one} - {other}) <= {TOLERANCE} * abs({other})) IS NOT TRUE" if slot.type == "DOUBLE" else ""
    return f"({one} IS DISTINCT FROM {other}{close})"


@dataclass(frozen=True)
class Migrating:
    """`published` is the type as it stands, in a version before `model`'s. `place` is that of the last migration."""

    work: Work
    model: Model
    published: Published
    place: Place

    @cached_property
    def _carrier(self) -> Carrier:
        return Carrier(self.work.engine, self.model, self.published.model.number)

    @property
    def _noun(self) -> str:
        return "link" if self.model.is_link else "object"

    @cached_property
    def records(self) -> str:
        """A query for the stored rows in the new form. Raises unless they, the objects and the edits all fit it."""
        engine, stored = self.work.engine, self.published.records
        rows = engine.table(self._carrier.records(engine.scan(stored), list(stored.columns)))
        self._refuse(f"SELECT record AS name, unnest(faults, recursive := true) FROM {rows}", "record")
        self._try_objects()
        decisions = present_decisions(engine, self.work.store.ledger, self.model)
        Decided(engine, Claims(self.model, {}), decisions).refuse_misfits(self.place)
        return f"SELECT {idents(self.model.record_columns)} FROM {rows}"

    @property
    def keys(self) -> str | None:
        """A query for each `old` key with its `new` one, if they differ."""
        if not self._carrier.rekeys:
            return None
        old, new = (model.key_slots[0].value for model in (self.published.model, self.model))
        both = f"FROM ({self.work.engine.scan(self.published.records)}) o JOIN ({self.records}) n USING (record)"
        return f"SELECT o.{old} AS old, min(n.{new}) AS new {both} GROUP BY 1"

    def _try_objects(self) -> None:
        engine, model, noun = self.work.engine, self.model, self._noun
        key = f"concat_ws('|', {idents(self.published.model.keys)}) AS {_KEY}"
        published = f"SELECT *, {key} FROM ({engine.scan(self.published.state)})"
        objects = engine.table(self._carrier.objects(published, [_KEY]))
        self._refuse(f"SELECT {_KEY} AS name, unnest({MISFITS}, recursive := true) FROM {objects}", noun)
        resolution = Resolution(model, None)
        stated = ", ".join(f"{ident(name)} AS {winner(name)}" for name in model.keys)
        derived = resolution.derived(f"SELECT *, {stated} FROM {objects}")
        if model.constraints:
            breaches = f"SELECT {_KEY} AS name, unnest({resolution.breaches}, recursive := true) FROM ({derived})"
            self._refuse(f"SELECT * REPLACE (split_part(reason, ', so the', 1) AS reason) FROM ({breaches})", noun)
        if self._carrier.rekeys:
            filled = " AND ".join(f"{ident(name)} IS NOT NULL" for name in model.keys)
            reason = f"if({filled}, 'another one gets the same key', 'the key is empty') AS reason"
            twins = f"count(*) OVER (PARTITION BY {idents(model.keys)}) > 1 OR NOT ({filled})"
            picks = f"{_KEY} AS name, {literal(model.keys[0])} AS property, {ident(model.keys[0])}::TEXT AS value"
            self._refuse(f"SELECT {picks}, {reason} FROM {objects} QUALIFY {twins}", noun)
        for version in (each for each in model.earlier if each.readable):
            try:
                engine.rows(f"SELECT max(hash(*COLUMNS(*))) FROM ({older(model, derived, version.number)})")
            except SqlError as error:
                what = f"{model.name}@{version.number} cannot be read after the migration: {error}"
                raise ForgeError(what, self.place, f"{_UNCHANGED} Mend backward.") from None

    def _refuse(self, faults: str, noun: str, way_out: str = "Mend forward, or the type.") -> None:
        """`faults` has a `name`, `property`, `value` and `reason`."""
        engine = self.work.engine
        if count := engine.count(f"SELECT DISTINCT name FROM ({faults})"):
            [(name, property_, value, reason)] = engine.rows(
                f"SELECT name, property, value, reason FROM ({faults}) ORDER BY ALL LIMIT 1"
            )
            secrets = self.work.secrets.in_type(self.model)
            shown, name = masked(value, secrets.hides(property_)), masked(name, secrets.key or secrets.record)
            example = f"such as {name} ({' '.join(filter(None, [property_, shown]))}): {reason}"
            what = f"The migration of {self.model.name} fails for {counted(count, noun)}, {example}."
            raise DiscreetError(what, self.place, f"{_UNCHANGED} {way_out}")

    @cached_property
    def _made(self) -> list[Slot]:
        """The properties that a formula makes."""
        names = {name for version in self.model.earlier[self.published.model.number - 1 :] for name in version.forward}
        return [slot for slot in self.model.stored if slot.name in names]

    def compare(self, records: str) -> list[str]:
        """Hold the records that the mappings give now against the migration. Returns warnings."""
        self._refuse_losses(records)
        return list(self._differences(records))

    def _refuse_losses(self, records: str) -> None:
        """Records migrate one by one, which must give the same as migrating their object.

        Where it does not, the mappings may make up for it. What they give then is new data, and no loss.
        """
        engine, old = self.work.engine, self.published
        slots = [slot for slot in self._made if not slot.target and slot.name not in self.model.keys]
        if not slots:
            return
        instant, names = instant_sql(old.instant), f"SELECT DISTINCT record, object::TEXT AS object FROM ({old.claims})"
        before = Resolution(old.model, None).resolved(holding(old.claims, instant))
        expected = self._carrier.objects(f"SELECT *, {OBJECT}::TEXT AS {_KEY} FROM ({before})", [_KEY])
        resolution = Resolution(self.model.model_copy(update={"merges": False, "derivation": ()}), None)
        carried, now = (
            engine.table(resolution.resolved(holding(f"FROM ({rows}) JOIN ({names}) USING (record)", instant)))
            for rows in (self.records, records)
        )
        joined = f"FROM ({expected}) e JOIN {carried} c ON c.{OBJECT} = {_KEY} JOIN {now} n ON n.{OBJECT} = {_KEY}"
        for slot in slots:
            wanted, migrated, given = (f"{side}.{ident(slot.name)}" for side in "ecn")
            if slot.fed_by:
                reason = "its records, which migrate one by one, give another value than the object does"
                way_out = "Give the value in one mapping, or derive it."
            else:
                reason = "no mapping gives this, so it would be lost"
                way_out = f"Map it, or let a mapping name {self.model.name}@{old.model.number}."
            picks = f"{_KEY} AS name, {literal(slot.name)} AS property, {slot.text(wanted)} AS value"
            lost = f"{_differ(slot, migrated, wanted)} AND NOT {_differ(slot, given, migrated)}"
            self._refuse(f"SELECT {picks}, {literal(reason)} AS reason {joined} WHERE {lost}", self._noun, way_out)

    def _differences(self, records: str) -> Iterator[str]:
        """Raises for a mapping that gives every value as before though the migration changes it: it is forgotten."""
        engine, old, row = self.work.engine, self.published, ["record", "valid_from"]
        single = "QUALIFY count(*) OVER (PARTITION BY record, valid_from) = 1"
        now, carried, before = (
            f"(FROM ({each}) {single})" for each in (records, self.records, engine.scan(old.records))
        )
        joined = f"FROM {now} n JOIN {carried} c ON {same(row, 'n', 'c')} JOIN {before} b ON {same(row, 'n', 'b')}"
        for slot in self._made:
            origins = [old.model.slot(name) for name in self._carrier.made_from.get(slot.name, ())]
            given, migrated = f"n.{slot.value}", f"c.{slot.value}"
            was = f"TRY_CAST(b.{origins[0].value} AS {slot.type})" if len(origins) == 1 else f"NULL::{slot.type}"
            changes = f"{was} IS NOT NULL AND {_differ(slot, was, migrated)}"
            conditions = _differ(slot, given, migrated), changes, f"{changes} AND {was} = {given}"
            counts = ", ".join(f"count_if({condition})" for condition in conditions)
            filled = f"{given} IS NOT NULL AND {migrated} IS NOT NULL"
            found = engine.rows(f"SELECT n.mapping, {counts} {joined} WHERE {filled} GROUP BY 1 ORDER BY 1")
            for mapping, differing, changed, kept in found if origins else ():
                if changed and changed == kept:
                    hint = f"Convert it in the mapping, or let the mapping name {self.model.name}@{old.model.number}."
                    what = f"The mapping {mapping} still gives {slot.name} in its old form."
                    raise DiscreetError(what, self.place, f"{_UNCHANGED} {hint}")
                if differing:
                    rows = counted(differing, "row")
                    yield f"The mapping {mapping} gives another {slot.name} than the migration does, in {rows}."
