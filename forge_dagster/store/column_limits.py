"""Checks that a set of columns fits into one Iceberg table. `datatypes` checks each type by itself."""

from collections.abc import Iterator, Mapping

from forge_dagster.core import datatypes
from forge_dagster.core.errors import UnsupportedSchemaError
from forge_dagster.core.quoting import ident

#: Arrow reads Parquet schemas up to 100 levels deep, and a list or map takes two of them.
MAX_NESTING = 48
#: DuckDB's Parquet writer takes a field of this name for an instruction, and then leaves out the field ids.
_RESERVED_NAME = "__duckdb_field_id"


def require_storable(columns: Mapping[str, str]) -> None:
    """Raise unless an Iceberg table can have these columns, given as names with DuckDB types.

    Iceberg names a nested field by joining its path with dots, and no two fields may have the same name. So a column
    "a.b" cannot stand beside a struct `a` with a field `b`, nor "a.element" beside a list `a`.
    """
    seen: dict[str, tuple[str, ...]] = {}
    for column, type_ in columns.items():
        for path in _field_paths((column,), type_):
            if len(path) - 1 > MAX_NESTING:
                raise UnsupportedSchemaError(
                    f'Column "{column}" is nested more than {MAX_NESTING} levels deep, too deep for Iceberg readers.',
                    hint="Flatten it, or store it as JSON text.",
                    fields={"column": column},
                )
            if path[-1] == _RESERVED_NAME:
                raise UnsupportedSchemaError(
                    f"The name of {_describe(path)} is reserved.", hint="Rename it.", fields={"column": column}
                )
            name = ".".join(path)
            if name in seen:
                raise UnsupportedSchemaError(
                    f'Iceberg cannot store both {_describe(seen[name])} and {_describe(path)}: it calls each "{name}".',
                    hint="Rename one of them, or store the nested column as text.",
                    fields={"column": column},
                )
            seen[name] = path


def _field_paths(path: tuple[str, ...], type_: str) -> Iterator[tuple[str, ...]]:
    """Yield the path of a field, followed by the paths of all fields inside it."""
    yield path
    _, children = datatypes.nested_parts(type_)
    for name, child_type in children:
        yield from _field_paths((*path, name), child_type)


def _describe(path: tuple[str, ...]) -> str:
    kind = "column" if len(path) == 1 else "nested field"
    return f"the {kind} {'.'.join(map(ident, path))}"
