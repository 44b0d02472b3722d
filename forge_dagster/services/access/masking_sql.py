"""The SQL that masks a table for a role.

Two rules go beyond hiding the marked values themselves:

- Nothing may show which objects have a value for a masked property. So a row about such a property is left out, or
  loses its object and record.
- The id of a conflict or a review is a digest of what it is about, and could be used to test guesses. So it is masked
  together with that.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from forge_dagster.core.datatypes import nested_parts
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.table_names import TableName
from forge_dagster.lineage.markings import Markings
from forge_dagster.ontology.masking import TypeMask
from forge_dagster.ontology.model import TypeModel
from forge_dagster.services.access.policy import hides_free_text
from forge_dagster.sql.column_lineage.fields import FieldPath, struct_fields
from forge_dagster.sql.engine import Engine

#: For each column to mask, the SQL condition under which a row's value becomes NULL.
Conditions = dict[str, str]

#: In forge.conflicts: the row lists a one-to-one conflict under its target, with the rival objects as candidates.
_LISTED_UNDER_TARGET = "starts_with(property, 'links.')"


def mask_columns_sql(
    engine: Engine, rows: str, conditions: Conditions, replacements: Mapping[str, str] | None = None
) -> str:
    """Return a query with the same columns and types, in which masked values are NULL.

    `replacements` holds the SQL for nested columns of which only parts are masked. With {"name": "true"}:

        SELECT "id" AS "id", CAST(CASE WHEN true THEN NULL ELSE "name" END AS VARCHAR) AS "name" FROM (rows)
    """
    replacements = replacements or {}
    columns = []
    for name, type_ in engine.describe(rows):
        value = replacements.get(name, ident(name))
        if name in conditions:
            value = f"CAST(CASE WHEN {conditions[name]} THEN NULL ELSE {ident(name)} END AS {type_})"
        columns.append(f"{value} AS {ident(name)}")
    return f"SELECT {', '.join(columns)} FROM ({rows})"


def mask_fields_sql(value: str, type_: str, paths: Collection[FieldPath], depth: int = 0) -> str:
    """Return SQL for a value of the same type, in which the fields at these paths are NULL.

    A value without fields is masked whole, as where an earlier state holds a struct as JSON text.
    """
    if not paths:
        return value
    if () in paths or not struct_fields(type_):
        return f"CAST(NULL AS {type_})"
    kind, parts = nested_parts(type_)
    if kind == "list":
        item = f"item{depth}"
        return f"list_transform({value}, lambda {item}: {mask_fields_sql(item, parts[0][1], paths, depth + 1)})"
    fields = []
    for name, part in parts:
        inner = [path[1:] for path in paths if path[0] == name.lower()]
        field = mask_fields_sql(f"struct_extract({value}, {literal(name)})", part, inner, depth + 1)
        fields.append(f"{ident(name)} := {field}")
    return f"if({value} IS NULL, NULL, struct_pack({', '.join(fields)}))"


def mask_statements_sql(engine: Engine, rows: str, mask: TypeMask) -> str:
    """Mask `statements.Type`, and leave out the statements about masked properties."""
    conditions = dict.fromkeys(mask.times, "true")
    conditions["reason"] = literal(bool(mask.properties))
    if mask.key:
        conditions["object"] = "true"
    if mask.record:
        conditions["record"] = "true"
    visible = f"FROM ({rows}) WHERE property NOT IN {_text_list(mask.properties)}"
    return mask_columns_sql(engine, visible, conditions)


def mask_system_table_sql(
    engine: Engine, name: str, rows: str, masked_columns: Markings, readable_types: Sequence[tuple[TypeModel, TypeMask]]
) -> str:
    """Mask the table `forge.<name>`.

    Most of these tables mix the rows of all object types. Each readable type's rows are masked by that type's own
    mask, and the rows of other types are left out.
    """
    if name in ("runs", "deliveries", "quarantine"):
        return mask_columns_sql(engine, rows, _source_conditions(name, masked_columns))
    parts = [f"FROM ({rows}) WHERE false"]
    for model, mask in readable_types:
        masking = _MASKINGS_BY_TABLE[name](model, mask)
        own_rows = f"FROM ({rows}) WHERE {masking.rows_of_type}"
        parts.append(mask_columns_sql(engine, own_rows, masking.conditions, masking.replacements))
    return " UNION ALL ".join(f"FROM ({part})" for part in parts)


def _source_conditions(name: str, masked_columns: Markings) -> Conditions:
    """Return the masks for a table about runs or sources. It has errors and refused rows, which may quote anything."""
    raw_columns = [
        (parsed.name, column) for table, column in masked_columns.by_column if (parsed := TableName.parse(table)).is_raw
    ]
    with_masked_file_names = [source for source, column in raw_columns if column == "_file"]
    conditions = dict.fromkeys(("path", "file"), f"source IN {_text_list(with_masked_file_names)}")
    if name == "quarantine":
        with_masked_columns = _text_list({source for source, _ in raw_columns})
        return conditions | dict.fromkeys(("value", "reason", "row"), f"source IN {with_masked_columns}")
    # The reason of a run names the new files.
    return conditions | {"error": literal(not masked_columns.is_empty), "reason": literal(bool(with_masked_file_names))}


class _Masking(NamedTuple):
    """How one type's rows in a system table are found and masked."""

    rows_of_type: str
    conditions: Conditions
    replacements: Mapping[str, str] | None = None


def _mask_rejects(model: TypeModel, mask: TypeMask) -> _Masking:
    is_masked_property = f"coalesce(property IN {_text_list(mask.properties)}, false)"
    is_masked_value = f"coalesce(property IN {_text_list(mask.properties | mask.times)}, false)"
    is_masked_row = f"property IS NULL AND {literal(mask.hides(None))}"
    quoted_in_reason = _text_list(name for name in mask.properties if mask.hides_reject_reason(model, name))
    conditions = {
        "object": f"{literal(mask.key)} OR {is_masked_property}",
        "record": f"{literal(mask.record)} OR {is_masked_property}",
        "value": f"{is_masked_value} OR {is_masked_row}",
        "reason": f"property IN {quoted_in_reason}",
        "valid_from": literal("valid_from" in mask.times),
    }
    return _Masking(f"type = {literal(model.name)}", conditions)


def _mask_conflicts(model: TypeModel, mask: TypeMask) -> _Masking:
    links = {prop.name: prop.one_to_one for prop in model.slots if prop.one_to_one}
    rows_of_type = f"if({_LISTED_UNDER_TARGET}, property IN {_text_list(links.values())}, type = {literal(model.name)})"

    masked_links = [link for name, link in links.items() if name in mask.properties]
    key, record = literal(mask.key), literal(mask.record)
    is_masked = f"(property IN {_text_list([*mask.properties, *masked_links])} OR {key} AND {_LISTED_UNDER_TARGET})"
    conditions = dict.fromkeys(("id", "object"), f"{is_masked} OR {key}") | dict.fromkeys(mask.times, "true")
    candidate = (
        f"struct_update(c, value := if({is_masked}, NULL, c.value), "
        f"record := if({is_masked} OR {record}, NULL, c.record))"
    )
    return _Masking(rows_of_type, conditions, {"candidates": f"[{candidate} FOR c IN candidates]"})


def _mask_pairs(model: TypeModel, mask: TypeMask) -> _Masking:
    conditions = dict.fromkeys(("id", "object", "left_object", "right_object"), literal(mask.key))
    conditions |= dict.fromkeys(("left_record", "right_record"), literal(mask.record))
    fields = ", ".join(
        f"{ident(name)} := if(e.property IN {_text_list(mask.properties)}, NULL, e.{ident(name)})"
        for name in ("left_value", "right_value", "level", "weight")
    )
    evidence = f"[struct_update(e, {fields}) FOR e IN evidence]"
    return _Masking(f"type = {literal(model.name)}", conditions, {"evidence": evidence})


def _mask_decisions(model: TypeModel, mask: TypeMask) -> _Masking:
    conditions = dict.fromkeys(("about", "reason", "undo_reason"), literal(hides_free_text(mask)))
    return _Masking(f"dataset = {literal(model.table)}", conditions)


def _mask_erasures(model: TypeModel, mask: TypeMask) -> _Masking:
    return _Masking(f"subject = {literal(model.table)}", {"reason": literal(hides_free_text(mask))})


_MASKINGS_BY_TABLE = {
    "erasures": _mask_erasures,
    "rejects": _mask_rejects,
    "conflicts": _mask_conflicts,
    "reviews": _mask_pairs,
    "merges": _mask_pairs,
    "decisions": _mask_decisions,
    "outbox": _mask_decisions,
}


def _text_list(names: Iterable[str]) -> str:
    return f"{literal(sorted(names))}::TEXT[]"
