"""Turns names and values into SQL text. All quoting happens here, so that users' text always stays text."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from pathlib import PurePath

#: Each `||` nests an expression deeper, and DuckDB allows 1,000 levels. Shorter texts keep that form all the same,
#: since it is part of stored fingerprints.
_MAX_JOINED_LINES = 100


@dataclass(frozen=True)
class Sql:
    """SQL to put where `literal` expects a value. It is written out unchanged."""

    text: str


def ident(name: str) -> str:
    """Return a quoted name."""
    return '"' + name.replace('"', '""') + '"'


def idents(names: Iterable[str], of: str = "") -> str:
    """Return quoted names with commas between them, each prefixed with the table alias `of` if that is given."""
    return ", ".join(f"{of}.{ident(name)}" if of else ident(name) for name in names)


def table_ident(table: str) -> str:
    """Return a quoted table name, such as `"raw"."orders"`. The names of datasets contain no dot."""
    return ".".join(map(ident, table.split(".", 1)))


def equal_on(names: Iterable[str], left: str, right: str) -> str:
    """Return the condition that the rows `left` and `right` agree in these columns, where NULL equals NULL."""
    return " AND ".join(f"{left}.{ident(name)} IS NOT DISTINCT FROM {right}.{ident(name)}" for name in names) or "true"


def literal(value: object) -> str:
    """Return a value as a typed SQL literal. It fits on one line, and needs no brackets in any expression."""
    match value:
        case None:
            return "NULL"
        case Sql():
            return value.text
        case bool():
            return "true" if value else "false"
        case int():
            return f"({value})" if value < 0 else str(value)
        case Decimal() if value.is_finite():
            text = format(value, "f")
            return f"({text}{'' if '.' in text else '.0'})"
        case float() | Decimal():
            return f"CAST('{value}' AS DOUBLE)"
        case datetime():
            return f"CAST('{value.isoformat()}' AS {'TIMESTAMPTZ' if value.tzinfo else 'TIMESTAMP'})"
        case date():
            return f"CAST('{value.isoformat()}' AS DATE)"
        case str() | PurePath():
            return _text_literal(str(value))
        case Mapping():
            return "{" + ", ".join(f"{ident(str(key))}: {literal(item)}" for key, item in value.items()) + "}"
        case list() | tuple():
            return "[" + ", ".join(map(literal, value)) + "]"
    raise TypeError(f"{type(value).__name__} has no SQL literal")


def _text_literal(value: str) -> str:
    """Quote text. Line ends become `chr(10)`, so that a parameter does not shift the line numbers of a user's query."""
    quoted = "'" + value.replace("'", "''") + "'"
    if quoted.count("\n") + quoted.count("\0") > _MAX_JOINED_LINES:
        return "concat(" + quoted.replace("\n", "', chr(10), '").replace("\0", "', chr(0), '") + ")"
    joined = quoted.replace("\n", "' || chr(10) || '").replace("\0", "' || chr(0) || '")
    return quoted if joined == quoted else f"({joined})"
