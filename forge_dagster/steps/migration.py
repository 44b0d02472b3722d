"""The build in which a migration takes effect: it is tried on all that exists before anything is written."""

from dataclasses import dataclass
from functools import cached_property

from forge_dagster.engine.session import SqlError, empty
from forge_dagster.errors import DiscreetError, ForgeError, Place, counted
from forge_dagster.lineage.markings import masked
from forge_dagster.ontology.claims import Claims
from forge_dagster.ontology.decided import Decided
from forge_dagster.ontology.migration import MISFITS, Carrier, older
from forge_dagster.ontology.model import Model
from forge_dagster.ontology.published import Published
from forge_dagster.ontology.resolution import Resolution, winner
from forge_dagster.quoting import ident, idents, literal, same
from forge_dagster.steps.work import Work
from forge_dagster.tables import INTERNAL

_KEY = f"{INTERNAL}key"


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

    @cached_property
    def records(self) -> str:
        """A query for the stored rows in the new form. Raises unless they and the objects all fit it."""
        engine, stored = self.work.engine, self.published.records
        rows = engine.table(self._carrier.records(engine.scan(stored), list(stored.columns)))
        self._refuse(f"SELECT record AS name, unnest(faults, recursive := true) FROM {rows}", "record")
        self._try_objects()
        self._try_edits()
        return f"SELECT {idents(self.model.record_columns)} FROM {rows}"

    def _try_objects(self) -> None:
        engine, model, noun = self.work.engine, self.model, "link" if self.model.is_link else "object"
        key = f"concat_ws('|', {idents(self.published.model.keys)}) AS {_KEY}"
        objects = engine.table(
            self._carrier.objects(f"SELECT *, {key} FROM ({engine.scan(self.published.state)})", [_KEY])
        )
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
                raise ForgeError(what, self.place, "Nothing has changed. Mend backward.") from None

    def _try_edits(self) -> None:
        """Which object an edit will be about does not matter here, so the new model serves without its lookups."""
        model, engine = self.model, self.work.engine
        plain = [slot.model_copy(update={"target": None, "by_record": False}) for slot in model.slots]
        following = Claims(model.model_copy(update={"merges": False, "slots": tuple(plain)}), {})
        decisions = self.work.store.ledger.decisions(model.table)
        Decided(engine, following, empty(model.record_columns), decisions).refuse_misfits(self.place)

    def _refuse(self, faults: str, noun: str) -> None:
        """`faults` has a `name`, `property`, `value` and `reason`."""
        engine = self.work.engine
        if count := engine.count(f"SELECT DISTINCT name FROM ({faults})"):
            [(name, property_, value, reason)] = engine.rows(
                f"SELECT name, property, value, reason FROM ({faults}) ORDER BY ALL LIMIT 1"
            )
            secrets = self.work.secrets.in_type(self.model)
            shown, name = masked(value, secrets.hides(property_)), masked(name, secrets.key or secrets.record)
            about = f"{property_} {shown}" if property_ and value is not None else shown if value else property_
            example = f"such as {name} ({about}): {reason}"
            what = f"The migration of {self.model.name} fails for {counted(count, noun)}, {example}."
            raise DiscreetError(what, self.place, "Nothing has changed. Mend forward, or the type.")

    def compare(self, records: str) -> list[str]:
        """Warnings where the mappings now give other values than the migration made of the same rows.

        Raises for a mapping that gives every value as before though the migration changes it: it has been forgotten.
        """
        engine, old, warnings = self.work.engine, self.published.model, []
        row = ["record", "valid_from"]
        single = "QUALIFY count(*) OVER (PARTITION BY record, valid_from) = 1"
        now, carried, before = (
            f"(FROM ({rows}) {single})" for rows in (records, self.records, engine.scan(self.published.records))
        )
        joined = f"FROM {now} n JOIN {carried} c ON {same(row, 'n', 'c')} JOIN {before} b ON {same(row, 'n', 'b')}"
        formulas = {name for version in self.model.earlier[old.number - 1 :] for name in version.forward}
        for slot in (
            each for each in self.model.stored if each.name in formulas and self._carrier.made_from.get(each.name)
        ):
            new, migrated = f"n.{slot.value}", f"c.{slot.value}"
            close = f" AND abs({new} - {migrated}) > 1e-9 * abs({migrated})" if slot.type == "DOUBLE" else ""
            was = (
                f"b.{slot.value}"
                if old.columns.get(slot.name) == slot.type and not old.slot(slot.name).derived
                else "NULL"
            )
            conditions = f"{new} <> {migrated}{close}", f"{was} <> {migrated}", f"{was} <> {migrated} AND {was} = {new}"
            counts = ", ".join(f"count_if({condition})" for condition in conditions)
            for mapping, differing, changed, kept in engine.rows(
                f"SELECT n.mapping, {counts} {joined} GROUP BY 1 ORDER BY 1"
            ):
                hint = f"Convert it in the mapping, or let the mapping name {self.model.name}@{old.number}."
                if changed and changed == kept:
                    what = f"The mapping {mapping} still gives {slot.name} in its old form."
                    raise ForgeError(what, self.place, f"Nothing has changed. {hint}")
                if differing:
                    rows = counted(differing, "row")
                    warnings.append(
                        f"The mapping {mapping} gives another {slot.name} than the migration does, in {rows}."
                    )
        return warnings
