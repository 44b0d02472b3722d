"""Which columns can stand together in one Iceberg table. `datatypes` decides on each type by itself."""

from collections.abc import Iterator, Mapping

from forge_dagster.core import datatypes
from forge_dagster.core.errors import UnsupportedSchemaError
from forge_dagster.core.quoting import ident

#: Arrow reads Parquet schemas up to 100 levels deep, and a list or map takes two of them.
MAX_NESTING = 48
#: DuckDB's Parquet writer takes a field of this name for an instruction, and then leaves out the field ids.
_RESERVED = "__duckdb_field_id"


def require_storable(columns: Mapping[str, str]) -> None:
    """Raise unless an Iceberg table can have these columns, given as names with DuckDB types.

    Iceberg names a nested field by joining its path with dots, and no two fields may have the same name. So a column
    "a.b" cannot stand beside a struct `a` with a field `b`, nor "a.element" beside a list `a`.
    """
    seen: dict[str, tuple[str, ...]] = {}
    for column, type_ in columns.items():
        for path in _paths((column,), type_):
            if len(path) - 1 > MAX_NESTING:
                message = (
                    f'Column "{column}" is nested more than {MAX_NESTING} levels deep, too deep for Iceberg readers.'
                )
                raise UnsupportedSchemaError(message, hint="Flatten it, or store it as JSON text.")
            if path[-1] == _RESERVED:
                raise UnsupportedSchemaError(f"The name of {_describe(path)} is reserved.", hint="Rename it.")
            name = ".".join(path)
            if name in seen:
                message = (
                    f'Iceberg cannot store both {_describe(seen[name])} and {_describe(path)}: it calls each "{name}".'
                )
                raise UnsupportedSchemaError(message, hint="Rename one of them, or store the nested column as text.")
            seen[name] = path


def _paths(path: tuple[str, ...], type_: str) -> Iterator[tuple[str, ...]]:
    """The path of a field, followed by the paths of all fields inside it."""
    yield path
    for name, part in datatypes.nested(type_)[1]:
        yield from _paths((*path, name), part)


def _describe(path: tuple[str, ...]) -> str:
    kind = "column" if len(path) == 1 else "nested field"
    return f"the {kind} {'.'.join(map(ident, path))}"
