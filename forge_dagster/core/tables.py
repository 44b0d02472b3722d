"""The state of a table: its columns and its Parquet files at one moment.

States are stored in the ledger as JSON, so the field names of `TableState` and its parts are part of the store's
format.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self
from uuid import uuid4

from forge_dagster.core.errors import ErrorCode, InvalidError, Location
from forge_dagster.core.table_names import find_name
from forge_dagster.core.wording import suggest

#: The columns that FORGE adds while it works start with this. Users' columns may not.
INTERNAL_PREFIX = "_forge_"
#: The column of a change that says how many copies of the row were added or, if it is negative, removed.
WEIGHT = f"{INTERNAL_PREFIX}weight"

# Keys in a state's `notes` that the staleness check reads.
#: The range of valid time, in microseconds, in which the state's rows are the right ones.
VALID_RANGE_NOTE = "valid"
#: The id of the last decision that was applied to the rows.
LAST_DECISION_NOTE = "decided"
#: For a raw table with withdrawals: its source's path, since the withdrawals that a rollback makes depend on it.
LANDING_PATH_NOTE = "landing"
#: The descriptions of its columns and its tags, if it has any, for the Iceberg table.
DOCUMENTATION_NOTE = "documentation"
#: The name of `identity.Type` among the auxiliary tables of `objects.Type`.
IDENTITY_AUXILIARY = "identity"
#: When an erasure changed the rows in another way than by removing some. A read at an earlier time is refused.
ERASED_NOTE = "erased"
#: How the path of a delivery starts that was fetched from a database or a function.
FETCHED_SCHEME = "fetched://"


def new_id() -> str:
    return uuid4().hex[:20]


@dataclass(frozen=True)
class InferredSchema:
    """What is known about a table's columns before it is built. The types are DuckDB's."""

    columns: Mapping[str, str] = field(default_factory=dict)
    #: False if the table may have more columns.
    complete: bool = True
    #: True if the types rest on assumptions about unknown inputs.
    guessed: bool = False

    def require_column(self, column: str, table: str, location: Location) -> None:
        """Raise if the table is certain to lack this column."""
        if self.complete and find_name(column, self.columns) is None:
            raise InvalidError(
                f'{table} has no column "{column}".',
                location,
                suggest(column, self.columns),
                code=ErrorCode.UNKNOWN_COLUMN,
                fields={"table": table, "column": column},
            )


UNKNOWN_SCHEMA = InferredSchema(complete=False)


@dataclass(frozen=True)
class Field:
    """A stored column with its Iceberg field id. Its nested fields take the ids after its own, depth first."""

    id: int
    name: str
    type: str


class ColumnStats(NamedTuple):
    """How many values of a column are NULL in one file, and between which bounds the others lie.

    A bound is the text that DuckDB makes of a value, or None if it is unknown. `core/column_stats.py` reads them.
    """

    field_id: int
    nulls: int
    lower: str | None
    upper: str | None


@dataclass(frozen=True)
class DataFile:
    """A Parquet file. `path` is relative to the warehouse, and `deleted` counts its rows that delete files remove."""

    path: str
    rows: int
    size: int
    deleted: int = 0
    #: Of some of its columns, or of none if an earlier release wrote it. The bounds are data, and may be marked.
    stats: tuple[ColumnStats, ...] = field(default=(), compare=False, repr=False)

    def stats_of(self, column: Field) -> ColumnStats | None:
        return next((stats for stats in self.stats if stats.field_id == column.id), None)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{**stored, "stats": tuple(ColumnStats(*item) for item in stored.get("stats", ()))})


@dataclass(frozen=True)
class DeleteFile:
    """A file of Iceberg position deletes. It names data files by absolute path, under the warehouse at `base`."""

    path: str
    rows: int
    size: int
    base: str


@dataclass(frozen=True)
class ChangeFile:
    """A file with the rows that were added and removed since the content version `since`, each with its `WEIGHT`."""

    since: str
    path: str
    added: int
    removed: int


@dataclass(frozen=True)
class ViewQuery:
    """The query of one view, with its parameters filled in."""

    name: str
    sql: str
    #: A digest of its code, which ignores comments and layout.
    fingerprint: str
    #: For errors: its file, and if it calls macros, the file and line that each line of `sql` was written at.
    file: str
    origins: list[list[Any]]
    #: If it reads a table such as `raw.orders`: the same query with that as one quoted name.
    local_sql: str = ""


@dataclass(frozen=True)
class View:
    """What the state of a view has in place of files. `transforms/views.py` explains it."""

    #: The views beneath it, each after those that it reads, and then its own query.
    queries: tuple[ViewQuery, ...]
    #: The stored tables that these read. Their own states in the ledger keep their files from being removed.
    tables: Mapping[str, "TableState"]

    @property
    def fingerprints(self) -> list[tuple[str, str]]:
        return sorted((query.name, query.fingerprint) for query in self.queries)

    @property
    def names(self) -> list[str]:
        """The names of all its views and tables."""
        return [*(query.name for query in self.queries), *self.tables]

    def to_dict(self) -> dict[str, Any]:
        tables = {name: state.to_dict() for name, state in self.tables.items()}
        return {"queries": [vars(query) for query in self.queries], "tables": tables}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        tables = {name: TableState.from_dict(state) for name, state in stored["tables"].items()}
        return cls(tuple(ViewQuery(**query) for query in stored["queries"]), tables)


@dataclass(frozen=True)
class TableState:
    """Everything needed to read a table as it was at one moment. Its files never change."""

    fields: tuple[Field, ...]
    last_field_id: int
    files: tuple[DataFile, ...] = ()
    deletes: tuple[DeleteFile, ...] = ()
    #: How this state differs from an earlier one, if it was built incrementally.
    change: ChangeFile | None = None
    #: What the step that made this state needs to remember, as JSON.
    notes: Mapping[str, Any] = field(default_factory=dict)
    #: The content version. Two states with the same one hold the same rows.
    version: str = field(default_factory=new_id)
    id: str = field(default_factory=new_id)
    #: Tables that no query or other step reads, by name: a transform's stored stages, or a type's identity table.
    auxiliary: Mapping[str, "TableState"] = field(default_factory=dict)
    #: Set if its rows are not stored, but computed whenever they are read.
    view: View | None = None
    #: Whether the setting `keep` has removed its rows. Reading it is an error then.
    expired: bool = False

    @property
    def known_rows(self) -> int | None:
        """The number of its rows, or None for a view."""
        return None if self.view else self.rows

    @property
    def rows(self) -> int:
        """The number of its stored rows."""
        return sum(file.rows - file.deleted for file in self.files)

    @property
    def columns(self) -> dict[str, str]:
        return {field.name: field.type for field in self.fields}

    @property
    def paths(self) -> set[str]:
        """All files that the state needs."""
        paths = {file.path for file in self.files} | {file.path for file in self.deletes}
        if self.change:
            paths.add(self.change.path)
        for state in self.auxiliary.values():
            paths |= state.paths
        return paths

    def has_columns(self, columns: Mapping[str, str]) -> bool:
        """Return whether the names, types and order of the columns are exactly these."""
        return list(self.columns.items()) == list(columns.items())

    def without_rows(self) -> Self:
        """Return an empty state with the same columns, field ids and notes."""
        return replace(self, files=(), deletes=(), change=None, auxiliary={}, version=new_id(), id=new_id())

    def as_expired(self) -> Self:
        """Return the same state without its files."""
        return replace(self, files=(), deletes=(), change=None, auxiliary={}, view=None, expired=True)

    def only_rows(self) -> Self:
        """Return the same state with nothing but what is needed to read its rows."""
        files = tuple(replace(file, stats=()) for file in self.files)
        return replace(self, files=files, change=None, notes={}, auxiliary={})

    def only_columns(self, names: Collection[str]) -> Self:
        """Return the state with only these columns, for reading. DuckDB plans a scan of fewer columns faster."""
        return replace(self, fields=tuple(item for item in self.fields if item.name in names))

    def with_notes(self, notes: Mapping[str, Any]) -> Self:
        """Return a state with the same rows and these notes."""
        return self if notes == self.notes else replace(self, notes=notes, id=new_id())

    def with_auxiliary(self, auxiliary: Mapping[str, "TableState"]) -> Self:
        """Return a state with the same rows and these auxiliary tables."""
        return self if auxiliary == self.auxiliary else replace(self, auxiliary=auxiliary, id=new_id())

    def to_dict(self) -> dict[str, Any]:
        """Return the state's JSON. `asdict` would give the same, but it copies each value and is much slower."""
        stored = vars(self) | {
            "fields": [vars(item) for item in self.fields],
            "files": [vars(item) for item in self.files],
            "deletes": [vars(item) for item in self.deletes],
            "change": self.change and vars(self.change),
            "auxiliary": {name: state.to_dict() for name, state in self.auxiliary.items()},
        }
        del stored["view"]
        if not self.expired:
            del stored["expired"]
        return stored | {"view": self.view.to_dict()} if self.view else stored

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        parts: dict[str, Any] = {
            "fields": tuple(Field(**item) for item in stored["fields"]),
            "files": tuple(map(DataFile.from_dict, stored["files"])),
            "deletes": tuple(DeleteFile(**item) for item in stored["deletes"]),
            "change": stored["change"] and ChangeFile(**stored["change"]),
            "auxiliary": {name: cls.from_dict(item) for name, item in stored.get("auxiliary", {}).items()},
            "view": View.from_dict(stored["view"]) if "view" in stored else None,
        }
        return cls(**{**stored, **parts})


#: Table states by the name of their table.
States = Mapping[str, TableState]
