"""Stored rows of records, with the objects that they are about and point to."""

from collections.abc import Mapping
from dataclasses import dataclass

from forge_dagster.ontology.model import Model, Slot, joined_key, records_table, side_table
from forge_dagster.quoting import ident, literal


@dataclass(frozen=True)
class Claims:
    """`lookups` holds a query for each of the model's."""

    model: Model
    lookups: Mapping[str, str]

    def by_key(self, records: str) -> str:
        """A reference to a record holds that record's own key, or NULL if there is no such record."""
        for slot in self.model.stored:
            if slot.by_record and slot.target:
                key = ident(f"v_{slot.target.key}")
                keys = f"SELECT DISTINCT record, {key} AS key FROM ({self.lookups[records_table(slot.target.name)]})"
                records = (
                    f"SELECT r.* REPLACE (coalesce(r.{slot.value}, t.key) AS {slot.value}) "
                    f"FROM ({records}) r LEFT JOIN ({keys}) t ON t.record = r.{slot.target_record}"
                )
        return records

    def followed(self, records: str) -> str:
        """Each reference holds the key of an object, and the rows of a type have their own `object`."""
        records = self.by_key(records)
        for slot in self.model.stored:
            if slot.target and slot.target.merges:
                aliases = self.lookups[side_table("aliases", slot.target.name)]
                records = (
                    f"SELECT r.* REPLACE (coalesce(a.object, r.{slot.value}) AS {slot.value}) "
                    f"FROM ({records}) r LEFT JOIN ({aliases}) a ON a.key = r.{slot.value}"
                )
        key = self.model.key_slots[0].value
        if self.model.merges:
            aliases = self.lookups[self.model.side_table("aliases")]
            both = f"FROM ({records}) r LEFT JOIN ({aliases}) a ON a.key = {key}"
            return f"SELECT r.*, coalesce(a.object, {key}) AS object {both}"
        return records if self.model.is_link else f"SELECT *, {key} AS object FROM ({records})"

    def of(self, records: str) -> str:
        """The rows with their `object`: its key, or for a link both ends as one text."""
        if not self.model.is_link:
            return self.followed(records)
        keys = [slot.value for slot in self.model.key_slots]
        complete = " AND ".join(f"{key} IS NOT NULL" for key in keys)
        return f"SELECT *, {joined_key(keys)} AS object FROM ({self.followed(records)}) WHERE {complete}"


def arrival(slot: Slot, of: str = "") -> str:
    return f"coalesce({of}{slot.own_arrival}, {of}arrived)"


def precedence(slot: Slot, of: str = "") -> list[str]:
    """The least wins. After these terms come the record and then the value."""
    newest = f"-epoch_us(coalesce({of}valid_from, {arrival(slot, of)}))"
    if slot.resolve == "leading":
        places = " ".join(f"WHEN {literal(name)} THEN {place}" for place, name in enumerate(slot.leading))
        return [f"CASE {of}mapping {places} ELSE {len(slot.leading)} END", newest]
    return [f"coalesce(-{of}quality, 'infinity')", newest] if slot.resolve == "quality" else [newest]
