"""The rows that a trace follows. Rows have no ids, so they are recognised by a hash of their values."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from forge_dagster.core.quoting import ident


@dataclass(frozen=True)
class TracedRows:
    """Some rows of a table, and the columns in them that went into the traced value."""

    table: str
    columns: frozenset[str]
    #: The SQL condition over the table's columns that selects the rows.
    condition: str
    #: Why the condition may select more rows than went into the value. Empty if it is exact.
    inexact_reason: str = ""


def row_hash_sql(values: Iterable[str], types: Iterable[str]) -> str:
    """Return SQL such as `hash(TRY_CAST("id" AS BIGINT))`. The casts give equal values one hash in all tables."""
    casts = (f"TRY_CAST({value} AS {type_})" for value, type_ in zip(values, types, strict=True))
    return f"hash({', '.join(casts) or 'NULL'})"


@dataclass(frozen=True)
class RowHashes:
    """A set of rows, kept as their hashes in a temporary table."""

    #: The name of that table.
    hashes: str
    #: The types of the columns that were hashed.
    types: Sequence[str]

    def __call__(self, values: Sequence[str]) -> str:
        """Return the condition that these SQL expressions form one of the rows: `hash(...) IN (FROM hashes)`."""
        return f"{row_hash_sql(values, self.types)} IN (FROM {self.hashes})"

    def matches_columns(self, columns: Iterable[str]) -> str:
        """Return the condition that these columns form one of the rows."""
        return self([ident(name) for name in columns])
