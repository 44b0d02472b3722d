"""An Iceberg REST catalog. Its server writes the metadata files, and is told what to change."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pyiceberg import exceptions
from pyiceberg import table as iceberg
from pyiceberg.schema import Schema
from pyiceberg.table import update
from pyiceberg.table.refs import SnapshotRefType
from pyiceberg.table.snapshots import Snapshot

from forge_dagster.store.iceberg.catalog import Catalog
from forge_dagster.store.iceberg.files import IcebergFiles
from forge_dagster.store.iceberg.metadata import MAIN, Commit, Identifier, Table, TableMetadata
from forge_dagster.store.iceberg.rest_client import RestClient

_NO_SUCH_TABLE = (exceptions.NoSuchTableError, exceptions.NoSuchNamespaceError)


class RestCatalog(Catalog):
    def __init__(self, timeout: float, properties: dict[str, Any], files: IcebergFiles) -> None:
        """Connect to the catalog. `timeout` is in seconds, for each request, and the properties are pyiceberg's."""
        self._timeout, self._properties, self._files = timeout, properties, files
        self._client = self.open_in_pyiceberg()
        #: pyiceberg's own form of the table that was loaded or created last, which it needs to commit.
        self._last_loaded: iceberg.Table | None = None

    def load(self, identifier: Identifier) -> Table | None:
        try:
            return self._convert(identifier, self._client.load_table(identifier))
        except _NO_SUCH_TABLE:
            return None
        except exceptions.ValidationError as error:
            raise ValueError(str(error)) from None

    def create(self, identifier: Identifier, location: str | None, properties: dict[str, str]) -> Table:
        namespace, _ = identifier
        self._client.create_namespace_if_not_exists(namespace)
        created = self._client.create_table(identifier, Schema(), location=location, properties=properties)
        return self._convert(identifier, created)

    def _convert(self, identifier: Identifier, table: iceberg.Table) -> Table:
        self._last_loaded = table
        metadata = TableMetadata.model_validate_json(table.metadata.model_dump_json())
        return Table(identifier, metadata, table.metadata_location)

    def commit(self, table: Table, commit: Commit) -> TableMetadata:
        loaded = self._last_loaded
        if loaded is None or loaded.name() != table.identifier:
            loaded = self._client.load_table(table.identifier)
        self._files.write(commit.files)
        unchanged = update.AssertRefSnapshotId(ref=MAIN, snapshot_id=table.metadata.current_snapshot_id)
        reply = self._client.commit_table(loaded, (unchanged,), tuple(_updates(commit)))
        return TableMetadata.model_validate_json(reply.metadata.model_dump_json())

    def drop(self, identifier: Identifier) -> None:
        with suppress(*_NO_SUCH_TABLE):
            self._client.drop_table(identifier)

    def is_reachable(self) -> bool:
        try:
            self._client.list_namespaces()
        except Exception as error:
            return isinstance(error, exceptions.ForbiddenError | NotImplementedError)
        return True

    def open_in_pyiceberg(self) -> RestClient:
        return RestClient("forge", self._timeout, **self._properties)


def _updates(commit: Commit) -> Iterator[update.TableUpdate]:
    """Yield a commit as the updates of the REST protocol."""
    if commit.properties:
        yield update.SetPropertiesUpdate(updates=dict(commit.properties))
    if commit.new_schema:
        yield update.AddSchemaUpdate(schema_=Schema.model_validate_json(commit.new_schema.to_json()))
    if snapshot := commit.snapshot:
        assert snapshot.schema_id is not None
        yield update.SetCurrentSchemaUpdate(schema_id=snapshot.schema_id)
        yield update.AddSnapshotUpdate(snapshot=Snapshot.model_validate_json(snapshot.to_json()))
        yield update.SetSnapshotRefUpdate(ref_name=MAIN, type=SnapshotRefType.BRANCH, snapshot_id=snapshot.snapshot_id)  # type: ignore[call-arg]
    if commit.expired:
        yield update.RemoveSnapshotsUpdate(snapshot_ids=list(commit.expired))
