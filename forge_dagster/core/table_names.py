"""The names of tables, such as `orders`, `raw.orders` and `objects.Customer@1`.

Names are passed around and stored as text. Code that needs to know what kind of table a name stands for parses it
into a `TableName`, and never looks at the text itself.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import lru_cache


class Namespace(StrEnum):
    """The kind of a table, which is the part of its name before the dot."""

    #: Sources, lookup tables and transforms. Their names have no prefix.
    DATASETS = ""
    #: Every row that a source ever accepted.
    RAW = "raw"
    #: Every version of each row of a source that has a key.
    HISTORY = "history"
    #: The mapped rows from which objects or links are resolved. Private.
    RECORDS = "records"
    OBJECTS = "objects"
    LINKS = "links"
    #: What each record stated about each property, with both time axes.
    STATEMENTS = "statements"
    #: Which records make up which object.
    IDENTITY = "identity"
    #: FORGE's own tables. The stored ones are private, and queries see `SYSTEM_TABLES` instead.
    FORGE = "forge"

    def table(self, name: str) -> str:
        """Return the full name of a table in this namespace."""
        return f"{self.value}.{name}" if self.value else name


_PREFIXES = {namespace.value: namespace for namespace in Namespace if namespace.value}

#: The tables in which FORGE reports on its own work.
SYSTEM_TABLES = tuple(
    Namespace.FORGE.table(name)
    for name in (
        "runs",
        "deliveries",
        "quarantine",
        "rejects",
        "conflicts",
        "reviews",
        "merges",
        "decisions",
        "outbox",
        "erasures",
    )
)


@dataclass(frozen=True)
class TableName:
    """A table's name in its parts. Only object types and links can have a `version`."""

    namespace: Namespace
    name: str
    version: int | None = None

    @staticmethod
    @lru_cache(maxsize=4096)
    def parse(table: str) -> "TableName":
        """Split a name. Any text can be parsed, and `str` gives the same text back."""
        prefix, dot, rest = table.partition(".")
        if not dot or prefix not in _PREFIXES:
            return TableName(Namespace.DATASETS, table)
        parsed = TableName(_PREFIXES[prefix], rest)
        if parsed.is_ontology and (match := re.fullmatch(r"([^@]*)@(0|[1-9][0-9]{0,8})", rest)):
            return TableName(parsed.namespace, match[1], int(match[2]))
        return parsed

    def __str__(self) -> str:
        table = self.namespace.table(self.name)
        return table if self.version is None else version_table(table, self.version)

    @property
    def is_dataset(self) -> bool:
        return self.namespace is Namespace.DATASETS

    @property
    def is_raw(self) -> bool:
        return self.namespace is Namespace.RAW

    @property
    def is_object_type(self) -> bool:
        return self.namespace is Namespace.OBJECTS

    @property
    def is_link(self) -> bool:
        return self.namespace is Namespace.LINKS

    @property
    def is_ontology(self) -> bool:
        """Whether this is an object type or a link."""
        return self.is_object_type or self.is_link

    @property
    def is_private(self) -> bool:
        """Whether FORGE keeps this stored table to itself. No query can name it, and Iceberg does not show it."""
        return self.namespace in (Namespace.RECORDS, Namespace.FORGE)

    def in_namespace(self, namespace: Namespace) -> str:
        """Return the related table of another kind, such as `raw.orders` for `orders`."""
        return namespace.table(self.name)


def is_private(table: str) -> bool:
    return TableName.parse(table).is_private


def version_table(table: str, number: int) -> str:
    """Return the name of one version of an object type or link, such as `objects.Customer@1`."""
    return f"{table}@{number}"


def unversioned(table: str) -> str:
    """Return `objects.Customer` for `objects.Customer@1`, and any other table's name unchanged."""
    parsed = TableName.parse(table)
    if not parsed.is_ontology:
        return table
    # Users may write anything after the @, and the error for that names the type.
    return str(replace(parsed, name=parsed.name.partition("@")[0], version=None))


def iceberg_identifier(table: str) -> tuple[str, str]:
    """Return a table's namespace and name in the Iceberg catalog."""
    namespace, _, name = table.rpartition(".")
    return namespace or "datasets", name


def folder_of(table: str) -> str:
    """Return the folder in the warehouse for a table's files. Tables may share one, since no file name repeats."""
    return "/".join(re.sub(r"[^\w-]", "_", part) for part in iceberg_identifier(table))


def find_name(name: str, names: Iterable[str]) -> str | None:
    """Return the one of `names` that equals `name`. Like DuckDB, FORGE ignores case."""
    return next((other for other in names if other.lower() == name.lower()), None)


def find_dataset(name: str, tables: Collection[str]) -> str | None:
    """Return the table that a user means by a name. An object type or link may be named without its namespace."""
    for namespace in (Namespace.DATASETS, Namespace.OBJECTS, Namespace.LINKS):
        if found := find_name(namespace.table(name), tables):
            return found
    return None
