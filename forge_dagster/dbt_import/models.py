"""Turns a model into a SQL transform, with its contract."""

from collections.abc import Iterator

from forge_dagster.dbt_import.context import Conversion
from forge_dagster.dbt_import.dialects import translate_type
from forge_dagster.dbt_import.draft import Dataset, Part
from forge_dagster.dbt_import.manifest import Constraint, Node
from forge_dagster.dbt_import.report import CannotConvertError
from forge_dagster.dbt_import.stored_types import notes_on_stored_types

_VIEWS = ("view", "ephemeral")
_TABLES = ("table", "incremental", "materialized_view", "dynamic_table", "streaming_table")


def convert_model(conversion: Conversion, node: Node) -> None:
    if node.language != "sql":
        raise CannotConvertError(
            "It is a Python model, which uses dbt's session. Write it as a function with @transform, "
            "and list its refs under reads."
        )
    query = conversion.queries.query(node)
    dataset = conversion.new_dataset(node)
    dataset.files[".sql"] = query.sql.encode()
    conversion.note(node, query.notes)
    conversion.note(node, notes_on_stored_types(conversion.manifest, node, query.sql))
    if node.materialized in _VIEWS:
        if problem := conversion.rejected.get(part := Part(node.unique_id, "view")):
            conversion.note(node, [f"It is stored as a table. {problem}"])
        else:
            dataset.add("view", True, part)
    elif node.materialized not in _TABLES:
        note = (
            f"It becomes a table of its query. Whatever else the materialization {node.materialized} did is left out."
        )
        conversion.note(node, [note])
    file = conversion.manifest.file_of(node)
    if file and file.read_text("utf-8-sig", errors="replace").split() != node.raw_code.lstrip("\ufeff").split():
        conversion.note(node, ["Its file has changed since dbt compiled it. Run dbt compile, and import again."])
    if (node.config.get("contract") or {}).get("enforced"):
        _add_contract(conversion, dataset, node)
    conversion.queries.require_known_functions(query)


def _add_contract(conversion: Conversion, dataset: Dataset, node: Node) -> None:
    part = Part(node.unique_id, "contract")
    try:
        if part in conversion.rejected:
            raise CannotConvertError(conversion.rejected[part])
        dialect = conversion.queries.dialect
        dataset.add("columns", {name: translate_type(c.data_type, dialect) for name, c in node.columns.items()}, part)
    except CannotConvertError as error:
        conversion.note(node, [f"The types of its contract are left out. {error}"])

    for index, constraint in enumerate(_constraints(node)):
        part = Part(node.unique_id, f"constraint {index}")
        if part in conversion.rejected or constraint.type not in ("not_null", "unique", "primary_key", "check"):
            cause = conversion.rejected.get(part, "Write it under expect, as with references.")
            conversion.note(node, [f"Its {constraint.type} constraint is left out. {cause}"])
        elif constraint.type == "check":
            condition, notes = conversion.queries.expression(constraint.expression)
            dataset.add("expect", {"holds": condition}, part)
            conversion.note(node, notes)
        elif constraint.type == "primary_key":
            dataset.add("key", constraint.columns, part)
            dataset.add("expect", {"not_null": constraint.columns}, part)
        else:
            dataset.add("expect", {constraint.type: constraint.columns}, part)


def _constraints(node: Node) -> Iterator[Constraint]:
    for name, column in node.columns.items():
        yield from (constraint.model_copy(update={"columns": [name]}) for constraint in column.constraints)
    yield from node.constraints
