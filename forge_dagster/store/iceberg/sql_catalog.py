"""The Iceberg catalog in a SQL database, in the two tables that pyiceberg and Iceberg's JDBC catalog read.

A row names the current metadata file of each table. A commit writes the next file, and then swaps the name.
"""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING
from uuid import uuid4

import sqlalchemy as sa

from forge_dagster.store.iceberg.catalog import Catalog
from forge_dagster.store.iceberg.files import IcebergFiles
from forge_dagster.store.iceberg.metadata import Commit, Identifier, Table, TableMetadata

if TYPE_CHECKING:
    import pyiceberg.catalog

_SCHEMA = sa.MetaData()
_TABLES = sa.Table(
    "iceberg_tables",
    _SCHEMA,
    sa.Column("catalog_name", sa.String(255), primary_key=True),
    sa.Column("table_namespace", sa.String(255), primary_key=True),
    sa.Column("table_name", sa.String(255), primary_key=True),
    sa.Column("metadata_location", sa.String(1000)),
    sa.Column("previous_metadata_location", sa.String(1000)),
    # NULL stands for a table, as opposed to a view.
    sa.Column("iceberg_type", sa.String(5)),
)
_NAMESPACES = sa.Table(
    "iceberg_namespace_properties",
    _SCHEMA,
    sa.Column("catalog_name", sa.String(255), primary_key=True),
    sa.Column("namespace", sa.String(255), primary_key=True),
    sa.Column("property_key", sa.String(255), primary_key=True),
    sa.Column("property_value", sa.String(1000), nullable=False),
)

_IS_TABLE = sa.and_(
    _TABLES.c.catalog_name == sa.bindparam("catalog"),
    _TABLES.c.table_namespace == sa.bindparam("namespace"),
    _TABLES.c.table_name == sa.bindparam("name"),
)
_FIND = sa.select(_TABLES.c.metadata_location).where(_IS_TABLE)
_ADD = _TABLES.insert().values(
    catalog_name=sa.bindparam("catalog"),
    table_namespace=sa.bindparam("namespace"),
    table_name=sa.bindparam("name"),
    metadata_location=sa.bindparam("new"),
)
_SWAP = (
    _TABLES.update()
    .where(_IS_TABLE, _TABLES.c.metadata_location == sa.bindparam("old"))
    .values(metadata_location=sa.bindparam("new"), previous_metadata_location=sa.bindparam("old"))
)


class SqlCatalog(Catalog):
    """One catalog in a database, which may hold several under different names."""

    def __init__(self, name: str, engine: sa.Engine, folder: str, files: IcebergFiles) -> None:
        """Open the catalog, and create its database tables if needed. `folder` holds the locations of its tables."""
        self._name, self._engine, self._folder, self._files = name, engine, folder, files
        _SCHEMA.create_all(engine)

    def load(self, identifier: Identifier) -> Table | None:
        with self._engine.connect() as connection:
            location = connection.scalar(_FIND, self._key(identifier))
        if not location:
            return None
        metadata = TableMetadata.model_validate_json(self._files.read(location))
        if metadata.format_version != 2:
            raise ValueError(f"{location} has version {metadata.format_version} of Iceberg's format")
        return Table(identifier, metadata, location)

    def create(self, identifier: Identifier, location: str | None, properties: dict[str, str]) -> Table:
        assert location is not None
        return Table(identifier, TableMetadata(location=location, properties=properties), None)

    def commit(self, table: Table, commit: Commit) -> TableMetadata:
        old = table.metadata_location
        new = f"{table.location}/metadata/{_next_version(old):05}-{uuid4()}.metadata.json"
        metadata = table.metadata.after(commit, old)
        self._files.write({**commit.files, new: metadata.to_json().encode()})
        row = {**self._key(table.identifier), "new": new}
        with self._engine.begin() as connection:
            if old is None:
                connection.execute(_ADD, row)
            elif not connection.execute(_SWAP, {**row, "old": old}).rowcount:
                raise RuntimeError("Another process has changed the table meanwhile")
        return metadata

    def drop(self, identifier: Identifier) -> None:
        with self._engine.begin() as connection:
            connection.execute(_TABLES.delete().where(_IS_TABLE), self._key(identifier))

    def drop_all(self) -> None:
        """Remove every table and namespace of this catalog."""
        with self._engine.begin() as connection:
            for table in (_TABLES, _NAMESPACES):
                connection.execute(table.delete().where(table.c.catalog_name == self._name))

    def identifiers(self) -> list[Identifier]:
        """Return all tables."""
        query = sa.select(_TABLES.c.table_namespace, _TABLES.c.table_name).where(_TABLES.c.catalog_name == self._name)
        with self._engine.connect() as connection:
            return [(namespace, name) for namespace, name in connection.execute(query)]

    def is_reachable(self) -> bool:
        try:
            self.identifiers()
        except Exception:
            return False
        return True

    def open_in_pyiceberg(self) -> "pyiceberg.catalog.Catalog":
        from forge_dagster.store.iceberg.fileio import file_io_properties
        from forge_dagster.store.iceberg.sql_client import SqlClient

        return SqlClient(self._name, self._engine, warehouse=self._folder, **file_io_properties(self._files.s3))

    def _key(self, identifier: Identifier) -> Mapping[str, str]:
        namespace, name = identifier
        return {"catalog": self._name, "namespace": namespace, "name": name}


def _next_version(metadata_location: str | None) -> int:
    """Return the number that starts the name of the next metadata file, as in 00003-....metadata.json."""
    numbered = re.match(r"(\d+)-", (metadata_location or "").rpartition("/")[2])
    return int(numbered[1]) + 1 if numbered else 0
