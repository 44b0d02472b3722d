"""The values that engine and store share: columns, files and the state of a table."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self
from uuid import uuid4

from forge_dagster.errors import InvalidError, Place, suggest

#: Columns that FORGE adds while it works start with this, and users' columns may not.
INTERNAL = "_forge_"
#: In a change: how many copies of the row were added, or if negative, removed.
WEIGHT = f"{INTERNAL}weight"
#: In a state's notes: the microseconds between which its rows hold, and the last decision that they honour.
VALID, DECIDED = "valid", "decided"
#: In the notes of a raw table that has withdrawals: its source's path, on which those of a rollback depend.
LANDING = "landing"
#: The tables in which FORGE tells of its own work.
REPORTS = tuple(
    f"forge.{name}"
    for name in ("runs", "deliveries", "quarantine", "rejects", "conflicts", "reviews", "merges", "decisions", "outbox")
)


def is_private(table: str) -> bool:
    """Whether FORGE keeps a table for itself. No query names it, and Iceberg does not show it."""
    return table.startswith(("records.", "forge."))


def version_table(table: str, number: int) -> str:
    return f"{table}@{number}"


def unversioned(table: str) -> str:
    """`objects.Type` for `objects.Type@1`, and any other table as it is."""
    return table.partition("@")[0] if table.startswith(("objects.", "links.")) else table


def new_id() -> str:
    return uuid4().hex[:20]


def qualified(table: str) -> tuple[str, str]:
    """A table's Iceberg namespace and name."""
    namespace, _, name = table.rpartition(".")
    return namespace or "datasets", name


def folder_of(table: str) -> str:
    """Where in the warehouse a table's files go. Tables may share a folder, since no file name repeats."""
    return "/".join(re.sub(r"[^\w-]", "_", part) for part in qualified(table))


def find_name(name: str, names: Iterable[str]) -> str | None:
    """The spelling of a name among others. Like DuckDB, FORGE ignores case."""
    return next((other for other in names if other.lower() == name.lower()), None)


@dataclass(frozen=True)
class Shape:
    """What is known of a table's columns before it is built. Types are DuckDB's.

    Unless it is `complete`, there may be more columns. If it is `guessed`, their types may be others too.
    """

    columns: Mapping[str, str] = field(default_factory=dict)
    complete: bool = True
    guessed: bool = False

    def require(self, column: str, table: str, place: Place) -> None:
        if self.complete and find_name(column, self.columns) is None:
            raise InvalidError(f'{table} has no column "{column}".', place, suggest(column, self.columns))


UNKNOWN = Shape(complete=False)


@dataclass(frozen=True)
class Field:
    """A stored column. Its nested fields take the ids after its own, depth first."""

    id: int
    name: str
    type: str


@dataclass(frozen=True)
class DataFile:
    """A Parquet file. `path` is relative to the warehouse; `deleted` of its rows are masked by delete files."""

    path: str
    rows: int
    size: int
    deleted: int = 0


@dataclass(frozen=True)
class DeleteFile:
    """Iceberg position deletes. They name data files by absolute path, under the warehouse at `base`."""

    path: str
    rows: int
    size: int
    base: str


@dataclass(frozen=True)
class ChangeFile:
    """The weighted rows that lead from content version `since` to the state that holds this."""

    since: str
    path: str
    added: int
    removed: int


@dataclass(frozen=True)
class TableState:
    """Everything needed to read a table as it was at one moment. Its files never change.

    Two states with one `version` hold the same rows. `notes` is what its step needs to remember.
    """

    fields: tuple[Field, ...]
    last_field_id: int
    files: tuple[DataFile, ...] = ()
    deletes: tuple[DeleteFile, ...] = ()
    change: ChangeFile | None = None
    notes: Mapping[str, Any] = field(default_factory=dict)
    version: str = field(default_factory=new_id)
    id: str = field(default_factory=new_id)

    @property
    def rows(self) -> int:
        return sum(file.rows - file.deleted for file in self.files)

    @property
    def columns(self) -> dict[str, str]:
        return {field.name: field.type for field in self.fields}

    @property
    def paths(self) -> set[str]:
        named = {file.path for file in self.files} | {file.path for file in self.deletes}
        return named | {self.change.path} if self.change else named

    def has_columns(self, columns: Mapping[str, str]) -> bool:
        """Whether names, types and order are exactly these."""
        return list(self.columns.items()) == list(columns.items())

    def emptied(self) -> Self:
        return replace(self, files=(), deletes=(), change=None, version=new_id(), id=new_id())

    def noting(self, notes: Mapping[str, Any]) -> Self:
        return self if notes == self.notes else replace(self, notes=notes, id=new_id())

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        parts: dict[str, Any] = {
            "fields": tuple(Field(**item) for item in stored["fields"]),
            "files": tuple(DataFile(**item) for item in stored["files"]),
            "deletes": tuple(DeleteFile(**item) for item in stored["deletes"]),
            "change": stored["change"] and ChangeFile(**stored["change"]),
        }
        return cls(**{**stored, **parts})


def find_dataset(name: str, tables: Collection[str]) -> str | None:
    """A type or link may be named without its namespace."""
    return next(filter(None, (find_name(prefix + name, tables) for prefix in ("", "objects.", "links."))), None)
