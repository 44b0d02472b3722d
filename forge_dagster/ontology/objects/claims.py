"""Turns stored rows of records into *claims*: the same rows, with the objects that they are about and point to.

Records hold keys as their sources gave them. Which object a key names changes when matching merges objects, so it is
looked up at each use and never stored. If C2 has been merged into C1, and the target's record `erp:9` has the key P9:

    stored   record = 'crm:2', v_number = 'C2', of_part = 'erp:9', v_part = NULL
    claim    record = 'crm:2', v_number = 'C2', of_part = 'erp:9', v_part = 'P9', object = 'C1'
"""

from collections.abc import Mapping
from dataclasses import dataclass

from forge_dagster.core.quoting import ident, literal
from forge_dagster.ontology.model import PropertyDef, TypeModel, composite_key_sql, records_table, side_table


@dataclass(frozen=True)
class KeyResolver:
    """Looks up the keys in rows of records. `records` is always a query for such rows."""

    model: TypeModel
    #: A query for each of the model's `lookup_tables`.
    lookups: Mapping[str, str]

    def claims_sql(self, records: str) -> str:
        """Return the rows with their `object`. For a link that is both ends as one text, and it needs both."""
        rows = self.follow_aliases_sql(records)
        if not self.model.is_link:
            return rows
        ends = [prop.value_column for prop in self.model.key_properties]
        has_both_ends = " AND ".join(f"{end} IS NOT NULL" for end in ends)
        return f"SELECT *, {composite_key_sql(ends)} AS object FROM ({rows}) WHERE {has_both_ends}"

    def follow_aliases_sql(self, records: str) -> str:
        """Return the rows with each reference as the key of an object. Those of an object type get `object` too."""
        rows = self.with_target_keys_sql(records)
        for prop in self.model.stored_properties:
            if prop.target and prop.target.merges:
                aliases = self.lookups[side_table("aliases", prop.target.name)]
                rows = (
                    f"SELECT r.* REPLACE (coalesce(a.object, r.{prop.value_column}) AS {prop.value_column}) "
                    f"FROM ({rows}) r LEFT JOIN ({aliases}) a ON a.key = r.{prop.value_column}"
                )
        if self.model.is_link:
            return rows
        key = self.model.key_properties[0].value_column
        if not self.model.merges:
            return f"SELECT *, {key} AS object FROM ({rows})"
        aliases = self.lookups[self.model.side_table("aliases")]
        return (
            f"SELECT r.*, coalesce(a.object, {key}) AS object FROM ({rows}) r LEFT JOIN ({aliases}) a ON a.key = {key}"
        )

    def keys_of_objects_sql(self, objects: str) -> str:
        """Return the query for every key that may name one of the objects that a query lists."""
        if not self.model.merges:
            return objects
        aliases = self.lookups[self.model.side_table("aliases")]
        return f"{objects} UNION ALL SELECT key FROM ({aliases}) WHERE object IN ({objects})"

    def with_target_keys_sql(self, records: str) -> str:
        """Return the rows with each reference to a record as that record's key, or NULL if there is no such record."""
        rows = records
        for prop in self.model.stored_properties:
            if prop.by_record and prop.target:
                target_records = self.lookups[records_table(prop.target.name)]
                target_key = ident(f"v_{prop.target.key}")
                keys = f"SELECT DISTINCT record, {target_key} AS key FROM ({target_records})"
                rows = (
                    f"SELECT r.* REPLACE (coalesce(r.{prop.value_column}, t.key) AS {prop.value_column}) "
                    f"FROM ({rows}) r LEFT JOIN ({keys}) t ON t.record = r.{prop.target_record_column}"
                )
        return rows


def arrival_sql(prop: PropertyDef, prefix: str = "") -> str:
    """Return SQL for when a row's value of a property arrived. `prefix` is a table's alias with its dot."""
    return f"coalesce({prefix}{prop.arrival_column}, {prefix}arrived)"


def precedence_terms(prop: PropertyDef, prefix: str = "") -> list[str]:
    """Return the sort key of a property's `resolve` rule, as SQL terms. The least claim wins.

    Callers break ties by the record's id and then by the value.
    """
    newest_first = f"-epoch_us(coalesce({prefix}valid_from, {arrival_sql(prop, prefix)}))"
    if prop.resolve == "leading":
        ranks = " ".join(f"WHEN {literal(name)} THEN {rank}" for rank, name in enumerate(prop.leading))
        return [f"CASE {prefix}mapping {ranks} ELSE {len(prop.leading)} END", newest_first]
    if prop.resolve == "quality":
        return [f"coalesce(-{prefix}quality, 'infinity')", newest_first]
    return [newest_first]
