"""Stored rows of records, with the objects that they are about and point to."""

from collections.abc import Mapping
from dataclasses import dataclass

from forge_dagster.core.quoting import ident, literal
from forge_dagster.ontology.model import PropertyDef, TypeModel, composite_key_sql, records_table, side_table


@dataclass(frozen=True)
class KeyResolver:
    """`lookups` holds a query for each of the model's."""

    model: TypeModel
    lookups: Mapping[str, str]

    def with_target_keys_sql(self, records: str) -> str:
        """A reference to a record holds that record's own key, or NULL if there is no such record."""
        for prop in self.model.stored_properties:
            if prop.by_record and prop.target:
                key = ident(f"v_{prop.target.key}")
                keys = f"SELECT DISTINCT record, {key} AS key FROM ({self.lookups[records_table(prop.target.name)]})"
                records = (
                    f"SELECT r.* REPLACE (coalesce(r.{prop.value_column}, t.key) AS {prop.value_column}) "
                    f"FROM ({records}) r LEFT JOIN ({keys}) t ON t.record = r.{prop.target_record_column}"
                )
        return records

    def follow_aliases_sql(self, records: str) -> str:
        """Each reference holds the key of an object, and the rows of a type have their own `object`."""
        records = self.with_target_keys_sql(records)
        for prop in self.model.stored_properties:
            if prop.target and prop.target.merges:
                aliases = self.lookups[side_table("aliases", prop.target.name)]
                records = (
                    f"SELECT r.* REPLACE (coalesce(a.object, r.{prop.value_column}) AS {prop.value_column}) "
                    f"FROM ({records}) r LEFT JOIN ({aliases}) a ON a.key = r.{prop.value_column}"
                )
        key = self.model.key_properties[0].value_column
        if self.model.merges:
            aliases = self.lookups[self.model.side_table("aliases")]
            both = f"FROM ({records}) r LEFT JOIN ({aliases}) a ON a.key = {key}"
            return f"SELECT r.*, coalesce(a.object, {key}) AS object {both}"
        return records if self.model.is_link else f"SELECT *, {key} AS object FROM ({records})"

    def claims_sql(self, records: str) -> str:
        """The rows with their `object`: its key, or for a link both ends as one text."""
        if not self.model.is_link:
            return self.follow_aliases_sql(records)
        keys = [prop.value_column for prop in self.model.key_properties]
        complete = " AND ".join(f"{key} IS NOT NULL" for key in keys)
        return (
            f"SELECT *, {composite_key_sql(keys)} AS object FROM ({self.follow_aliases_sql(records)}) WHERE {complete}"
        )


def arrival_sql(prop: PropertyDef, of: str = "") -> str:
    return f"coalesce({of}{prop.arrival_column}, {of}arrived)"


def precedence_terms(prop: PropertyDef, of: str = "") -> list[str]:
    """The least wins. After these terms come the record and then the value."""
    newest = f"-epoch_us(coalesce({of}valid_from, {arrival_sql(prop, of)}))"
    if prop.resolve == "leading":
        places = " ".join(f"WHEN {literal(name)} THEN {place}" for place, name in enumerate(prop.leading))
        return [f"CASE {of}mapping {places} ELSE {len(prop.leading)} END", newest]
    return [f"coalesce(-{of}quality, 'infinity')", newest] if prop.resolve == "quality" else [newest]
