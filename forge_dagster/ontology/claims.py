"""Stored rows of records, with the objects that they are about and point to."""

from collections.abc import Mapping
from dataclasses import dataclass

from forge_dagster.ontology.model import Model, Slot, joined_key
from forge_dagster.quoting import ident, literal


@dataclass(frozen=True)
class Claims:
    """`targets` holds a query for the records of each type that a reference names by record."""

    model: Model
    targets: Mapping[str, str]

    def followed(self, records: str) -> str:
        """A reference to a record holds the key of that record's object, or NULL if there is no such record."""
        for slot in self.model.stored:
            if slot.by_record and slot.target:
                key = ident(f"v_{slot.target.key}")
                keys = f"SELECT DISTINCT record, {key} AS key FROM ({self.targets[slot.target.name]})"
                records = (
                    f"SELECT r.* REPLACE (coalesce(r.{slot.value}, t.key) AS {slot.value}) "
                    f"FROM ({records}) r LEFT JOIN ({keys}) t ON t.record = r.{slot.target_record}"
                )
        return records

    def of(self, records: str) -> str:
        """The rows with their `object`: its key, or for a link both ends as one text."""
        keys = [slot.value for slot in self.model.key_slots]
        if not self.model.is_link:
            return f"SELECT *, {keys[0]} AS object FROM ({self.followed(records)})"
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
