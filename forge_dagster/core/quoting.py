"""The one place where names and values become SQL text."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from pathlib import PurePath

#: Each `||` nests an expression deeper, and DuckDB allows 1,000 levels. Shorter texts keep that form all the same,
#: since it is part of stored fingerprints.
_MOST_JOINED_LINES = 100


@dataclass(frozen=True)
class Sql:
    """Stands where a value would, and is written as it is."""

    text: str


def ident(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def idents(names: Iterable[str], of: str = "") -> str:
    return ", ".join(f"{of}.{ident(name)}" if of else ident(name) for name in names)


def table_ident(table: str) -> str:
    """`orders` or `raw.orders`. Dataset names hold no dot."""
    return ".".join(map(ident, table.split(".", 1)))


def same(names: Iterable[str], left: str, right: str) -> str:
    """The condition that two rows agree in these columns, where NULL equals NULL."""
    return " AND ".join(f"{left}.{ident(name)} IS NOT DISTINCT FROM {right}.{ident(name)}" for name in names) or "true"


def literal(value: object) -> str:
    """A typed literal that fits on one line and stands alone in any expression."""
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
            text = "'" + str(value).replace("'", "''") + "'"
            if text.count("\n") + text.count("\0") > _MOST_JOINED_LINES:
                return "concat(" + text.replace("\n", "', chr(10), '").replace("\0", "', chr(0), '") + ")"
            joined = text.replace("\n", "' || chr(10) || '").replace("\0", "' || chr(0) || '")
            return text if joined == text else f"({joined})"
        case Mapping():
            return "{" + ", ".join(f"{ident(str(key))}: {literal(item)}" for key, item in value.items()) + "}"
        case list() | tuple():
            return "[" + ", ".join(map(literal, value)) + "]"
    raise TypeError(f"{type(value).__name__} has no SQL literal")
