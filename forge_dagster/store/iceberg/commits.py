"""Loads, creates and commits one Iceberg table at a time, in any catalog or with less work in a SQL catalog."""

from collections.abc import Sequence

import sqlalchemy as sa
from pyiceberg.catalog import Catalog
from pyiceberg.catalog.sql import IcebergTables, SqlCatalog
from pyiceberg.exceptions import CommitFailedException, NoSuchTableError
from pyiceberg.io import FileIO
from pyiceberg.partitioning import UNPARTITIONED_PARTITION_SPEC
from pyiceberg.schema import Schema
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import StagedTable, Table, update
from pyiceberg.table.metadata import new_table_metadata
from pyiceberg.table.sorting import UNSORTED_SORT_ORDER

Identifier = tuple[str, str]


class Committer:
    """Changes tables through the catalog's own calls."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def load(self, identifier: Identifier) -> Table:
        return self._catalog.load_table(identifier)

    def create(self, identifier: Identifier, location: str | None, properties: dict[str, str]) -> Table:
        """Return a new table without columns. They follow in a commit, because creating would renumber their fields."""
        self._catalog.create_namespace_if_not_exists(identifier[0])
        return self._catalog.create_table(identifier, Schema(), location=location, properties=properties)

    def commit(self, table: Table, updates: Sequence[update.TableUpdate]) -> None:
        """Apply updates to a table, and raise if someone else has added a snapshot since it was loaded."""
        unchanged = update.AssertRefSnapshotId(ref="main", snapshot_id=table.metadata.current_snapshot_id)
        self._catalog.commit_table(table, (unchanged,), tuple(updates))


_TABLES = IcebergTables.metadata.tables[IcebergTables.__tablename__]
_IS_TABLE = sa.and_(
    _TABLES.c.catalog_name == sa.bindparam("catalog"),
    _TABLES.c.table_namespace == sa.bindparam("namespace"),
    _TABLES.c.table_name == sa.bindparam("name"),
)
_FIND = sa.select(_TABLES.c.metadata_location).where(_IS_TABLE)
_SWAP = (
    _TABLES.update()
    .where(_IS_TABLE, _TABLES.c.metadata_location == sa.bindparam("old"))
    .values(metadata_location=sa.bindparam("new"), previous_metadata_location=sa.bindparam("old"))
)


class SqlCommitter(Committer):
    """Writes a table's metadata file, and swaps its location in the catalog's database.

    That is what pyiceberg's SQL catalog does too. But it loads a table again for each call, and takes two commits for a
    new one. Here a new table enters the catalog together with its first snapshot.
    """

    _catalog: SqlCatalog

    def __init__(self, catalog: SqlCatalog, files: FileIO) -> None:
        super().__init__(catalog)
        self._files = files
        self._namespaces: set[str] = set()

    def load(self, identifier: Identifier) -> Table:
        with self._catalog.engine.connect() as connection:
            location = connection.scalar(_FIND, self._key(identifier))
        if not location:
            raise NoSuchTableError(f"Table does not exist: {'.'.join(identifier)}")
        metadata = FromInputFile.table_metadata(self._files.new_input(location))
        return Table(identifier, metadata, location, self._files, self._catalog)

    def create(self, identifier: Identifier, location: str | None, properties: dict[str, str]) -> Table:
        assert location is not None
        if identifier[0] not in self._namespaces:
            self._catalog.create_namespace_if_not_exists(identifier[0])
            self._namespaces.add(identifier[0])
        metadata = new_table_metadata(Schema(), UNPARTITIONED_PARTITION_SPEC, UNSORTED_SORT_ORDER, location, properties)
        return StagedTable(identifier, metadata, "", self._files, self._catalog)

    def commit(self, table: Table, updates: Sequence[update.TableUpdate]) -> None:
        namespace, name = table.name()
        old = table.metadata_location
        metadata = update.update_table_metadata(table.metadata, tuple(updates), metadata_location=old)
        version = self._catalog._parse_metadata_version(old) + 1
        new = table.location_provider().new_table_metadata_file_location(version)
        with self._files.new_output(new).create() as output:
            output.write(metadata.model_dump_json().encode())
        with self._catalog.engine.begin() as connection:
            if isinstance(table, StagedTable):
                connection.execute(_TABLES.insert(), self._catalog._create_table_row(namespace, name, new))
            elif not connection.execute(_SWAP, {**self._key((namespace, name)), "old": old, "new": new}).rowcount:
                raise CommitFailedException(f"Table has been updated by another process: {namespace}.{name}")

    def _key(self, identifier: Identifier) -> dict[str, str]:
        namespace, name = identifier
        return {"catalog": self._catalog.name, "namespace": namespace, "name": name}


def committer_for(catalog: Catalog, files: FileIO) -> Committer:
    return SqlCommitter(catalog, files) if isinstance(catalog, SqlCatalog) else Committer(catalog)
