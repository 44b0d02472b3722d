"""Reads a name such as `address.zip`, which may be a column's or that of a field inside a column."""

import re
from collections.abc import Iterator

from forge_dagster.core.errors import ErrorCode, InvalidError, Location
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import InferredSchema
from forge_dagster.core.wording import suggest
from forge_dagster.sql.column_lineage.edges import Column
from forge_dagster.sql.column_lineage.fields import FieldPath, known_part, struct_fields


def _splits(written: str) -> Iterator[tuple[str, FieldPath]]:
    """Yield each way to read a name as a column and a path, since a column's name may contain dots."""
    for dot in re.finditer(r"\.", written):
        yield written[: dot.start()], tuple(written[dot.end() :].lower().split("."))


def columns_meant(column: Column, schema: InferredSchema) -> list[Column]:
    """Return the column or field that a written name stands for. In doubt, return all columns that it could be in."""
    if find_name(column.name, schema.columns):
        return [column]
    for name, path in _splits(column.name):
        if known := find_name(name, schema.columns):
            return [Column(column.table, known).with_field(known_part(schema.columns[known], path)[0])]
    return [column, *(Column(column.table, name) for name, _ in _splits(column.name))]


def require_column_or_field(column: Column, schema: InferredSchema, location: Location | None) -> None:
    """Raise if a table is certain to have no column and no field of this name."""
    if not schema.complete or find_name(column.name, schema.columns):
        return
    for name, path in _splits(column.name):
        if known := find_name(name, schema.columns):
            found, type_ = known_part(schema.columns[known], path)
            if found == path:
                return
            owner, missing = ".".join([column.table, known, *found]), path[len(found)]
            fields = struct_fields(type_)
            raise InvalidError(
                f'{owner} has no field "{missing}".',
                location,
                suggest(missing, fields) if fields else "Declare it as a struct, or name all of it.",
                code=ErrorCode.UNKNOWN_COLUMN,
                fields={"table": column.table, "column": column.name},
            )
    if location:
        schema.require_column(column.name, column.table, location)
