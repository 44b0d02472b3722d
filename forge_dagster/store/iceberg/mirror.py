"""Mirrors the ledger's table states into an Iceberg catalog, so that other engines can read them.

Each state becomes one snapshot over the same Parquet files. FORGE itself never reads rows through Iceberg. So the
catalog may lag behind the ledger, and a damaged table is simply dropped and made again.
"""

import json
import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from forge_dagster.core.errors import ForgeError, OutageError
from forge_dagster.core.tables import DOCUMENTATION_NOTE, TableState
from forge_dagster.store.catalog_tables import ADDRESS_FOLDER
from forge_dagster.store.column_limits import require_storable
from forge_dagster.store.iceberg.catalogs import CatalogConfig
from forge_dagster.store.iceberg.column_types import highest_field_id, schema_fields
from forge_dagster.store.iceberg.manifests import Record, SnapshotWriter, live_entries, read_manifest_list
from forge_dagster.store.iceberg.metadata import PREVIOUS_VERSIONS, Commit, Schema, Table, TableMetadata
from forge_dagster.store.iceberg.placement import COPY_SUFFIX, FilePlacement
from forge_dagster.store.iceberg.sql_catalog import SqlCatalog
from forge_dagster.store.records import Entry, Run
from forge_dagster.store.warehouse.base import Warehouse

if TYPE_CHECKING:
    import pyiceberg.catalog
    import pyiceberg.table

logger = logging.getLogger(__name__)

#: Commits slow down with a table's history, and FORGE reads old states through the ledger anyway.
KEPT_SNAPSHOTS = 10

#: The table property that tells this project's tables from other people's in a REST catalog.
_OWNER_PROPERTY = "forge.warehouse"
#: The table property with the dataset's tags, as a JSON list.
_TAGS_PROPERTY = "forge.tags"
#: With garbage collection off, other engines refuse to expire snapshots and remove orphans, and keep the data files
#: of a table that they purge. They would delete files that only the ledger's history still names.
_NO_GC = {"gc.enabled": "false"}
#: Matches the files that only Iceberg needs: metadata, and copies of data files. FORGE reads states without them.
_ICEBERG_ONLY_FILE = re.compile(
    rf"/metadata/[^/]+\.(avro|metadata\.json)$|/data/[0-9a-f]{{20}}{re.escape(COPY_SUFFIX)}$"
)
#: What reading a table raises if one of its metadata files is missing or damaged.
_DAMAGED_METADATA = (FileNotFoundError, ValueError, KeyError)
#: The snapshot property with the id of the ledger's state.
_STATE_PROPERTY = "forge.state"


class IcebergMirror:
    """Creates, updates and drops FORGE's tables in one Iceberg catalog.

    Methods raise OutageError if the catalog as a whole cannot be used, and ForgeError if only one table is at fault.
    """

    def __init__(self, config: CatalogConfig, warehouse: Warehouse) -> None:
        self._config, self._warehouse = config, warehouse
        with self._catalog_errors("The Iceberg catalog cannot be opened"):
            self.catalog = config.open()

    def update_table(self, name: str, state: TableState, run: Run, entry: Entry) -> None:
        """Make an Iceberg table and its address show a state, and create them if needed. It is safe to do twice."""
        with self._table_errors(f"{name} is published, but its Iceberg table could not follow"):
            table, entries = self._load_or_discard(name)
            if table and not _NO_GC.items() <= table.metadata.properties.items():
                self.catalog.commit(table, Commit(properties=_NO_GC))
                table = self._load(name)
            require_storable(state.columns)
            summary = _snapshot_summary(state, run, entry)
            metadata = self._commit_snapshot(table or self._create(name), entries, state, summary)
            self._config.addresses.publish(name, metadata)

    def state_at_address(self, name: str) -> str | None:
        """Return the id of the state that a table's address shows, if it shows any."""
        metadata = self._config.addresses.read(name)
        return _shown_state(metadata) if metadata else None

    def expire_snapshots(self, name: str, state_ids: Collection[str]) -> set[str]:
        """Remove a table's snapshots of these states. Return the states of those that stay, as a tagged one does."""
        with self._table_errors(f"The old snapshots of {name} could not be removed"):
            if (table := self._load(name)) is None:
                return set()
            named = {ref["snapshot-id"] for ref in table.metadata.refs.values()}
            states = {each.snapshot_id: each.summary.get(_STATE_PROPERTY, "") for each in table.metadata.snapshots}
            expired = [snapshot for snapshot, state in states.items() if state in state_ids and snapshot not in named]
            if expired:
                self._config.addresses.publish(name, self.catalog.commit(table, Commit(expired=expired)))
            return {state for snapshot, state in states.items() if snapshot not in expired}

    def drop(self, table: str, keep_address: bool) -> None:
        """Remove a table from the catalog. Its data files stay, since earlier states name them."""
        with self._table_errors(f"The Iceberg table of {table} could not be dropped"):
            if not keep_address:
                self._config.addresses.remove(table)
            self._drop(table)

    def drop_all(self) -> None:
        """Remove every table and namespace. This is only for the catalog of a data branch."""
        assert isinstance(self.catalog, SqlCatalog)
        with self._catalog_errors("The Iceberg catalog cannot be emptied"):
            self.catalog.drop_all()

    def catalog_for_readers(
        self, errors: Mapping[str, ForgeError], unconfirmed: Callable[[], Mapping[str, str]]
    ) -> "pyiceberg.catalog.Catalog":
        """Open the catalog so that loading a table that is behind the ledger raises an error.

        Args:
            errors: Why each table that is known to be behind could not be updated.
            unconfirmed: Returns the tables whose last update may have failed, each with the id of the state that it
                should show. It is called at each load, since a build may fail while the reader holds the catalog.
        """
        with self._catalog_errors("The Iceberg catalog cannot be opened"):
            catalog = self.catalog.open_in_pyiceberg()
        load = catalog.load_table

        def load_if_current(identifier: str | tuple[str, ...]) -> "pyiceberg.table.Table":
            wanted = catalog.identifier_to_tuple(identifier)
            for name, error in errors.items():
                if self._config.identifier(name) == wanted:
                    raise error
            expected = {name: state for name, state in unconfirmed().items() if self._config.identifier(name) == wanted}
            table = load(identifier)
            snapshot = table.current_snapshot()
            shown = snapshot.summary[_STATE_PROPERTY] if snapshot and snapshot.summary else None
            for name, state_id in expected.items():
                if shown != state_id:
                    raise ForgeError(
                        f"The Iceberg table of {name} is behind its published rows.",
                        hint="Run forge build, which tries to update it. forge query is not affected.",
                    )
            return table

        catalog.load_table = load_if_current  # type: ignore[method-assign]
        return catalog

    def remove_expired(self, tables: Collection[str], in_warehouse: Mapping[str, int]) -> list[int]:
        """Remove the metadata files and copies that no kept snapshot or address needs, and return their sizes.

        Args:
            tables: FORGE's tables. In a REST catalog, their locations are searched.
            in_warehouse: The size of each of production's files, by path. With a SQL catalog, these are searched.
        """
        sizes: dict[str, int] = {}
        needed_names: set[str] = set()
        with self._catalog_errors("The Iceberg catalog cannot be read"):
            removed_addresses = self._config.addresses.remove_all_but(tables)
            if isinstance(self.catalog, SqlCatalog):
                tables = [".".join(identifier) for identifier in self.catalog.identifiers()]
                sizes = {
                    f"{self._config.folder}/{path}": size
                    for path, size in in_warehouse.items()
                    if not path.startswith(f"{ADDRESS_FOLDER}/")
                }
            for name in tables:
                try:
                    with self._table_errors(f"The Iceberg table of {name} cannot be read"):
                        table = self._load(name)
                        if table is None:
                            raise ForgeError("The catalog does not have it.")
                        needed_names |= self._referenced_file_names(table)
                        if self._config.is_rest:
                            sizes |= self._files_in_rest_location(table)
                except OutageError:
                    raise
                except ForgeError:
                    # Nothing tells which of its files this table needs, so all of them stay.
                    prefix = f"{self._config.location(name)}/"
                    needed_names |= {_file_name(file) for file in sizes if file.startswith(prefix)}
            expired = [f for f in sizes if _ICEBERG_ONLY_FILE.search(f) and _file_name(f) not in needed_names]
            for file in expired:
                self._config.files.delete(file)
        return [sizes[file] for file in expired] + removed_addresses

    def _referenced_file_names(self, table: Table) -> set[str]:
        """Return the names of all files that a table's metadata and snapshots refer to."""
        files = self._config.files
        locations = {table.metadata_location or "", *(item["metadata-file"] for item in table.metadata.metadata_log)}
        for snapshot in table.metadata.snapshots:
            manifests = read_manifest_list(files, snapshot)
            locations.add(snapshot.manifest_list)
            locations.update(manifest["manifest_path"] for manifest in manifests)
            locations.update(entry["data_file"]["file_path"] for entry in live_entries(files, manifests))
        return set(map(_file_name, locations))

    def _files_in_rest_location(self, table: Table) -> dict[str, int]:
        """List a table's files, except for metadata.json files, which a REST catalog writes and removes itself."""
        sizes = self._config.files.list_files(table.location)
        return {file: size for file, size in sizes.items() if not file.endswith(".json")}

    def _load(self, name: str) -> Table | None:
        """Load a table. In a REST catalog, which may hold other people's tables, refuse one that is not FORGE's."""
        try:
            table = self.catalog.load(self._config.identifier(name))
        except _DAMAGED_METADATA:
            if not self._config.is_rest:
                raise
            # A REST catalog reads the metadata file itself. So the reply is at fault, and the table may well be sound.
            raise ForgeError(
                "The catalog's reply does not describe a table, so the table stays as it is.",
                hint="Check the catalog and any proxy before it. The next build tries again.",
            ) from None
        if table and self._config.is_rest and table.metadata.properties.get(_OWNER_PROPERTY) != self._warehouse.url:
            shown = ".".join(table.identifier)
            raise ForgeError(
                f"The catalog has a table {shown} that is not this project's, so it stays as it is.",
                hint="Drop or rename it there, or give the project a warehouse of its own.",
            )
        return table

    def _load_or_discard(self, name: str) -> tuple[Table | None, list[Record]]:
        """Return a table, or None if it has to be created, and the files of its current snapshot.

        A table that is damaged, or was made for another address of the warehouse, is dropped.
        """
        try:
            table = self._load(name)
            if table is None:
                return None, []
            if self._config.location(name) in (None, table.location):
                files, snapshot = self._config.files, table.metadata.current_snapshot
                return table, live_entries(files, read_manifest_list(files, snapshot)) if snapshot else []
        except _DAMAGED_METADATA:
            pass
        self._drop(name)
        return None, []

    def _create(self, name: str) -> Table:
        return self.catalog.create(
            self._config.identifier(name),
            location=self._config.location(name),
            properties={
                _OWNER_PROPERTY: self._warehouse.url,
                **_NO_GC,
                PREVIOUS_VERSIONS: str(KEPT_SNAPSHOTS),
                "write.metadata.delete-after-commit.enabled": "true",
                # In older releases of Iceberg for Spark, only the other reader knows Parquet's delta encodings.
                "read.parquet.vectorization.enabled": "false",
            },
        )

    def _drop(self, name: str) -> None:
        in_rest_catalog = self._load(name) if self._config.is_rest else None
        if self._config.is_rest and not in_rest_catalog:
            return
        self.catalog.drop(self._config.identifier(name))
        logger.debug("Dropped the Iceberg table of %s", name)
        if in_rest_catalog:
            # Once a REST catalog has forgotten the location, forge maintain cannot find the copies and manifests there.
            for file in self._config.files.list_files(in_rest_catalog.location):
                if file.endswith((COPY_SUFFIX, ".avro")):
                    self._config.files.delete(file)

    def _commit_snapshot(
        self, table: Table, entries: list[Record], state: TableState, summary: dict[str, str]
    ) -> TableMetadata:
        """Set the table's schema and add a snapshot of the state's files in one commit, and return the new metadata."""
        files, metadata = self._config.files, table.metadata
        sizes = {entry["data_file"]["file_path"]: entry["data_file"]["file_size_in_bytes"] for entry in entries}
        within = table.location if self._config.self_contained else None
        placement = FilePlacement(self._warehouse, files, within, sizes)
        data, deletes = placement.data_files(state), placement.delete_files(state)
        if _shown_state(metadata) == state.id and sizes.keys() == {file.location for file in data + deletes}:
            return metadata

        documentation = state.notes.get(DOCUMENTATION_NOTE, {})
        tags = json.dumps(documentation.get("tags", []))
        columns = schema_fields(state.fields)
        for column in columns:
            if description := documentation.get("columns", {}).get(column["name"].lower()):
                column["doc"] = description
        known = next((schema for schema in metadata.schemas if schema.fields == columns), None)
        schema = known or Schema(schema_id=max(schema.schema_id for schema in metadata.schemas) + 1, fields=columns)
        writer = SnapshotWriter(table, schema, state.fields)
        snapshot = writer.write(entries, data, deletes, summary)
        commit = Commit(
            properties={_TAGS_PROPERTY: tags} if tags != metadata.properties.get(_TAGS_PROPERTY, "[]") else {},
            snapshot=snapshot,
            files=writer.files,
            new_schema=None if known else schema,
            highest_field_id=highest_field_id(state.fields),
            expired=_snapshots_to_expire(metadata),
        )
        committed = self.catalog.commit(table, commit)
        logger.debug(
            "Committed Iceberg snapshot %d to %s for state %s", snapshot.snapshot_id, table.identifier, state.id
        )
        return committed

    @contextmanager
    def _catalog_errors(self, message: str) -> Iterator[None]:
        """Turn any error of work on the whole catalog into an OutageError. pyiceberg's errors have no common root."""
        try:
            yield
        except ForgeError:
            raise
        except Exception as error:
            raise self._outage(message, error) from None

    @contextmanager
    def _table_errors(self, message: str) -> Iterator[None]:
        """Turn any error of work on one table into a ForgeError, or an OutageError if the catalog no longer answers."""
        try:
            yield
        except Exception as error:
            if not self.catalog.is_reachable():
                raise self._outage(message, error) from None
            if isinstance(error, ForgeError):
                [problem] = error.problems
                raise ForgeError.of(replace(problem, message=f"{message}. {problem.message}", location=None)) from None
            raise ForgeError(
                f"{message}: {self._redacted_cause(error)}.",
                hint="The catalog itself answers, so look at this table's name, rights and files. "
                "The next build tries again.",
            ) from None

    def _outage(self, message: str, error: Exception) -> OutageError:
        hint = f"The next build tries again. {self._config.recovery_hint}"
        return OutageError(f"{message}: {self._redacted_cause(error)}.", hint=hint)

    def _redacted_cause(self, error: Exception) -> str:
        """Return the first line of an error, without the credentials that a server may have repeated."""
        text = str(getattr(error, "orig", error))
        for credential in self._config.credentials:
            text = text.replace(credential, "***")
        text = re.sub(r"Bearer \S+", "Bearer ***", text)
        return text.strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _shown_state(metadata: TableMetadata) -> str | None:
    snapshot = metadata.current_snapshot
    return snapshot.summary.get(_STATE_PROPERTY) if snapshot else None


def _snapshots_to_expire(metadata: TableMetadata) -> list[int]:
    """Return the ids of the old snapshots that go when one is added. Those that a tag or branch names stay."""
    named = {ref["snapshot-id"] for ref in metadata.refs.values()}
    oldest = metadata.snapshots[: 1 - KEPT_SNAPSHOTS]
    return [snapshot.snapshot_id for snapshot in oldest if snapshot.snapshot_id not in named]


def _file_name(location: str) -> str:
    return location.rpartition("/")[2]


def _snapshot_summary(state: TableState, run: Run, entry: Entry) -> dict[str, str]:
    """Return the snapshot properties that tell other readers how a state was built."""
    return {
        _STATE_PROPERTY: state.id,
        "forge.version": state.version,
        "forge.run": run.id,
        **({"forge.commit": run.commit, "forge.dirty": json.dumps(run.dirty)} if run.commit else {}),
        "forge.inputs": json.dumps({table: pinned._asdict() for table, pinned in entry.inputs.items()}),
        "forge.checks": json.dumps([check.summary() for check in entry.checks]),
        "forge.started-at": entry.started_at.isoformat(),
        "forge.finished-at": entry.finished_at.isoformat(),
    }
