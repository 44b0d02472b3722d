"""Knows the names of types, so that expectations about a column's type can be decided without pandas."""

import re
from contextlib import suppress

from forge_dagster.core import datatypes
from forge_dagster.core.datatypes import INSTANT, TEXT
from forge_dagster.core.errors import ForgeError

_DATETIME = ("datetime64", "datetime64[us]", "datetime64[ns]", "<m8[us]", "<m8[ns]")
#: What Python, NumPy and pandas call each type, in lower case.
_OTHER_NAMES = {
    "INTEGER": ("int32", "int32dtype", "intc", "i4"),
    "BIGINT": ("int", "int_", "int64", "int64dtype", "i8"),
    "FLOAT": ("float32", "single", "f4"),
    "DOUBLE": ("float", "float64", "f8"),
    "BOOLEAN": ("bool_", "booleandtype"),
    "DATE": _DATETIME,
    "TIMESTAMP": _DATETIME,
    INSTANT: ("timestamp", "datetime64[us, utc]", "datetime64[ns, utc]", "datetimetzdtype"),
    TEXT: ("str", "str_", "string_types", "stringdtype"),
    "BLOB": ("bytes", "bytearray"),
    "DECIMAL": ("decimal", "numeric"),
    "list": ("list", "ndarray"),
    "struct": ("dict", "struct"),
    "map": ("dict", "map"),
}


def is_type_name_of(name: str, type_: str) -> bool:
    """Return whether a type's name in SQL, Python, NumPy or pandas fits a column that is stored as `type_`."""
    name = name.lower()
    family = datatypes.nested_parts(type_)[0] or type_.partition("(")[0]
    # This is what pandas calls a column for which it has no type of its own.
    if name in ("object", "object_", "o"):
        return type_ not in ("BOOLEAN", *datatypes.INTEGERS, *datatypes.FLOATS, *datatypes.TIMES)
    if name in _OTHER_NAMES.get(family, ()):
        return True
    # In SQL, int8 has eight bytes. In NumPy it has eight bits.
    if re.fullmatch(r"u?(int|float)\d+", name):
        return False
    with suppress(ForgeError):
        return datatypes.parse_declared_type(name) == type_
    return False
