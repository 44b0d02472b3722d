"""The records of the objects and links that actions have created.

A created object is a record like any other, whose mapping is the action: `action:add_customer:7`. So matching can merge
it with the record that a source sends later, and that source's values compete with its own by the `resolve` rules.
"""

from collections.abc import Iterable, Mapping, Sequence

from forge_dagster.core.quoting import ident, literal
from forge_dagster.ontology.model import TypeModel
from forge_dagster.ontology.type_decisions import ACTION, edit_mapping_and_record, edit_valid_from, is_creation
from forge_dagster.ontology.values.sets import null_if_empty_sql
from forge_dagster.sql.engine import values_sql
from forge_dagster.store.records import Decision, active_decisions


def is_created_sql(mapping: str = "mapping") -> str:
    """Return the condition that a row of records is from an action."""
    return f"starts_with({mapping}, {literal(ACTION + ':')})"


def creations_in_force(decisions: Sequence[Decision]) -> list[Decision]:
    """Return the creations that are not undone. A rollback may have left one without a key, and so without effect."""
    return [each for each in active_decisions(decisions) if is_creation(each) and each.about["object"]]


def created_records_sql(model: TypeModel, creations: Sequence[Decision]) -> str:
    """Return the query for the records of some creations, with all columns of the type's records."""
    rows = []
    for decision in creations:
        mapping, record = edit_mapping_and_record(decision)
        row = {"mapping": mapping, "record": record}
        row |= {"valid_from": edit_valid_from(decision).isoformat(), "arrived": decision.decided_at.isoformat()}
        row |= {f"v_{name}": value for name, value in decision.about["set"].items()}
        if not model.is_link:
            row[f"v_{model.keys[0]}"] = decision.about["object"]
        rows.append(row)
    return records_from_texts_sql(model, rows)


def records_from_texts_sql(model: TypeModel, rows: Iterable[Mapping[str, str | None]]) -> str:
    """Return the query for rows of records, each given as texts by column. A column that is not given is NULL."""
    columns = model.record_columns
    texts = values_sql(dict.fromkeys(columns, "TEXT"), ([row.get(name) for name in columns] for row in rows))
    values = {ident(name): f"{ident(name)}::{type_}" for name, type_ in columns.items()}
    for prop in model.stored_properties:
        if prop.many:
            values[prop.value_column] = null_if_empty_sql(prop.decode_sql(prop.value_column))
    typed = ", ".join(f"{value} AS {column}" for column, value in values.items())
    return f"SELECT {typed} FROM ({texts})"
