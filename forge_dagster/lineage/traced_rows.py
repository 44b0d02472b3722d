"""What a trace follows: some rows of a table, known by their values, and the columns that matter in them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from forge_dagster.core.quoting import ident


@dataclass(frozen=True)
class TracedRows:
    """`condition` is SQL over the table's columns. `doubt` says why it may take in more rows than are needed."""

    table: str
    columns: frozenset[str]
    condition: str
    inexact_reason: str = ""


def row_hash_sql(values: Iterable[str], types: Iterable[str]) -> str:
    casts = (f"TRY_CAST({value} AS {type_})" for value, type_ in zip(values, types, strict=True))
    return f"hash({', '.join(casts) or 'NULL'})"


@dataclass(frozen=True)
class RowHashes:
    """The rows, with columns of these types, whose hashes are in a table."""

    hashes: str
    types: Sequence[str]

    def __call__(self, values: Sequence[str]) -> str:
        return f"{row_hash_sql(values, self.types)} IN (FROM {self.hashes})"

    def matches_columns(self, columns: Iterable[str]) -> str:
        return self([ident(name) for name in columns])
