"""DuckDB's types, and which of them an Iceberg table can hold without loss."""

import re
from collections.abc import Callable, Sequence
from functools import cache

import duckdb

from forge_dagster.core.errors import ForgeError
from forge_dagster.core.quoting import ident
from forge_dagster.core.wording import suggest

TEXT = "VARCHAR"
INSTANT = "TIMESTAMP WITH TIME ZONE"
INTEGERS = ("INTEGER", "BIGINT")
FLOATS = ("FLOAT", "DOUBLE")
TIMES = ("DATE", "TIMESTAMP", INSTANT)
#: The type of a bare NULL.
UNTYPED = '"NULL"'
#: The settings that keep DuckDB from downloading extensions.
OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}

_STORED = {TEXT, "BOOLEAN", "BLOB", "UUID", "TIME", *INTEGERS, *FLOATS, *TIMES}
#: Types that Iceberg lacks, with the one in which their values are stored.
_WIDENED = {
    **dict.fromkeys(("TINYINT", "SMALLINT", "UTINYINT", "USMALLINT"), "INTEGER"),
    **dict.fromkeys(("HUGEINT", "UHUGEINT"), "DECIMAL(38,0)"),
    **dict.fromkeys(("TIMESTAMP_S", "TIMESTAMP_MS", "TIMESTAMP_NS"), "TIMESTAMP"),
    **dict.fromkeys(("JSON", UNTYPED), TEXT),
    "TIMESTAMPTZ_NS": INSTANT,
    "UINTEGER": "BIGINT",
    "UBIGINT": "DECIMAL(20,0)",
}
#: Hints for the types that cannot be stored.
_INSTEAD = {
    "INTERVAL": "Store a number instead, such as epoch(...) for seconds or date_diff('day', ...).",
    "TIME WITH TIME ZONE": "Cast it to TIME or to text.",
}
_ALIASES = {"TEXT": TEXT, "INT": "INTEGER", "TIMESTAMPTZ": INSTANT}
_COMMON = ("text", "bigint", "integer", "double", "decimal(18,2)", "boolean", "date", "timestamp", "timestamptz")


@cache
def _parser() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config={**OFFLINE, "threads": 1})


def _parse(type_: str) -> duckdb.sqltypes.DuckDBPyType:
    with _parser().cursor() as cursor:
        return cursor.sqltype(type_)


def decimal_digits(type_: str) -> tuple[int, int] | None:
    """Return the precision and scale of a decimal type, or None for any other."""
    match = re.fullmatch(r"DECIMAL\((\d+), ?(\d+)\)", type_, re.ASCII)
    return (int(match[1]), int(match[2])) if match else None


def is_number(type_: str) -> bool:
    return type_ in INTEGERS or type_ in FLOATS or decimal_digits(type_) is not None


@cache
def nested_parts(type_: str) -> tuple[str, tuple[tuple[str, str], ...]]:
    """Return "list", "map" or "struct" with the names and types of its parts. Any other type has the kind ""."""
    if type_ in _STORED or type_ in _WIDENED or decimal_digits(type_):
        return "", ()
    parsed = _parse(type_)
    if parsed.id in ("list", "array"):
        return "list", (("element", str(parsed.children[0][1])),)
    if parsed.id in ("map", "struct"):
        return parsed.id, tuple((name, str(child)) for name, child in parsed.children)
    return "", ()


def nested_type(kind: str, parts: Sequence[tuple[str, str]]) -> str:
    """Return the type of which `nested_parts` gives this kind and these parts."""
    types = [part for _, part in parts]
    if kind == "list":
        return f"{types[0]}[]"
    if kind == "map":
        return f"MAP({types[0]}, {types[1]})"
    return str(_parse(f"STRUCT({', '.join(f'{ident(name)} {part}' for name, part in parts)})"))


def field_count(type_: str) -> int:
    """Return how many Iceberg field ids a column of this type takes."""
    return 1 + sum(field_count(part) for _, part in nested_parts(type_)[1])


def is_stored_type(type_: str) -> bool:
    """Return whether a type is one of the plain ones that Iceberg has."""
    return type_ in _STORED or decimal_digits(type_) is not None


@cache
def storable_type(type_: str) -> str:
    """Return the type in which values of this type are stored, or raise if Iceberg has none that fits."""
    if is_stored_type(type_):
        return type_
    if type_ in _WIDENED:
        return _WIDENED[type_]
    kind, parts = nested_parts(type_)
    if kind and all(name for name, _ in parts):
        return nested_type(kind, [(name, storable_type(part)) for name, part in parts])
    if type_.startswith("ENUM"):
        return TEXT
    raise ForgeError(f"Iceberg cannot store the type {type_}.", hint=_INSTEAD.get(type_, "Cast it to another type."))


def to_storable_sql(value: str, type_: str) -> str:
    """Return SQL that casts a value to its storable type. It fails where it would lose nanoseconds."""
    target = storable_type(type_)
    if target == type_:
        return value
    cast = f"CAST({value} AS {target})"
    if re.search(r"TIMESTAMP(TZ)?_NS", type_):
        refusal = f"error('Iceberg stores microseconds, so cast this to TIMESTAMP or text: ' || {value}::TEXT)"
        return f"CASE WHEN CAST({cast} AS {type_}) IS DISTINCT FROM {value} THEN {refusal} ELSE {cast} END"
    return cast


@cache
def parse_declared_type(text: str) -> str:
    """Return the stored type for a type as a user writes it, such as VARCHAR for `text`."""
    # The usual types spare opening a database.
    name = text.upper()
    if name in _STORED or name in _ALIASES:
        return _ALIASES.get(name, name)
    if (digits := decimal_digits(name)) and 0 < digits[0] <= 38 and digits[1] <= digits[0]:
        return "DECIMAL({},{})".format(*digits)
    try:
        return storable_type(str(_parse(text)))
    except duckdb.Error:
        raise ForgeError(f'"{text}" is not a type.', hint=suggest(text, _COMMON)) from None


def with_added_fields(declared: str, found: str) -> str:
    """Return a declared type with the further fields that its structs have in another type."""
    if nested_parts(declared)[0] == nested_parts(found)[0] != "":
        return _merge_parts(declared, found, with_added_fields) or declared
    return declared


def _merge_parts(one: str, other: str, merge: Callable[[str, str], str | None]) -> str | None:
    """Return a nested type with the parts of two such types. `merge` gives the type of a part that both have."""
    kind, parts = nested_parts(one)
    others = {name.lower(): (name, part) for name, part in nested_parts(other)[1]}
    merged = []
    for name, part in parts:
        _, other_part = others.pop(name.lower(), (name, part))
        if (type_ := merge(part, other_part)) is None:
            return None
        merged.append((name, type_))
    return nested_type(kind, [*merged, *others.values()])


def common_type(one: str, other: str) -> str | None:
    """Return the narrowest type that holds the values of both, or None. Only large integers can fail to fit it.

    That of two structs has the fields of both.
    """
    pair = {one, other}
    if len(pair) == 1:
        return one
    if nested_parts(one)[0] == nested_parts(other)[0] != "":
        return _merge_parts(one, other, common_type)
    if pair == {"DATE", "TIMESTAMP"}:
        return "TIMESTAMP"
    if pair <= set(INTEGERS):
        return "BIGINT"
    if pair <= {*INTEGERS, *FLOATS}:
        return "DOUBLE"
    whole = {"INTEGER": (10, 0), "BIGINT": (19, 0)}
    left, right = (whole.get(type_) or decimal_digits(type_) for type_ in (one, other))
    if left and right:
        scale = max(left[1], right[1])
        precision = max(left[0] - left[1], right[0] - right[1]) + scale
        return f"DECIMAL({precision},{scale})" if precision <= 38 else None
    return None
