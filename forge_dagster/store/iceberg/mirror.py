"""Shows the ledger's states as Iceberg tables: one snapshot for each, over the same files."""

import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

from pyiceberg import exceptions, types
from pyiceberg.catalog import Catalog
from pyiceberg.manifest import ManifestEntry
from pyiceberg.schema import Schema
from pyiceberg.table import Table, update
from pyiceberg.table.refs import SnapshotRefType

from forge_dagster.core import datatypes
from forge_dagster.core.errors import ForgeError, OutageError
from forge_dagster.core.tables import TableState
from forge_dagster.store.column_limits import require_storable
from forge_dagster.store.iceberg.catalogs import CatalogConfig
from forge_dagster.store.iceberg.manifests import current_entries, write_snapshot
from forge_dagster.store.iceberg.placement import COPY_SUFFIX, FilePlacement
from forge_dagster.store.records import Entry, Run
from forge_dagster.store.warehouse.base import Warehouse

#: Commits slow down with a table's history, and FORGE reads old states through the ledger anyway.
KEPT_SNAPSHOTS = 10

_OWNER = "forge.warehouse"
#: With garbage collection off, other engines refuse to expire snapshots and remove orphans, and keep the data files
#: of a table that they purge. They would delete files that only the ledger's history still names.
_NO_GC = {"gc.enabled": "false"}
#: The files that only snapshots need. FORGE reads earlier states without them.
_EXPIRING = re.compile(rf"/metadata/[^/]+\.(avro|metadata\.json)$|/data/[0-9a-f]{{20}}{re.escape(COPY_SUFFIX)}$")
_ABSENT = (exceptions.NoSuchTableError, exceptions.NoSuchNamespaceError)
#: What reading a table raises if one of its metadata files is missing or damaged.
_DAMAGED = (FileNotFoundError, EOFError, ValueError, zlib.error, exceptions.ValidationError)

_PRIMITIVES: dict[str, type[types.PrimitiveType]] = {
    "BOOLEAN": types.BooleanType,
    "INTEGER": types.IntegerType,
    "BIGINT": types.LongType,
    "FLOAT": types.FloatType,
    "DOUBLE": types.DoubleType,
    "DATE": types.DateType,
    "TIME": types.TimeType,
    "TIMESTAMP": types.TimestampType,
    datatypes.INSTANT: types.TimestamptzType,
    datatypes.TEXT: types.StringType,
    "BLOB": types.BinaryType,
    "UUID": types.UUIDType,
}


class IcebergMirror:
    def __init__(self, place: CatalogConfig, warehouse: Warehouse) -> None:
        self._place, self._warehouse = place, warehouse
        with self._guarded("The Iceberg catalog cannot be opened"):
            self.catalog = place.open()

    @contextmanager
    def _guarded(self, what: str) -> Iterator[None]:
        """For work on the whole catalog. pyiceberg's errors have no common root, so this takes any."""
        try:
            yield
        except ForgeError:
            raise
        except Exception as error:
            raise self._outage(what, error) from None

    @contextmanager
    def _for_one_table(self, what: str) -> Iterator[None]:
        """Raise an OutageError if the catalog has stopped answering, and otherwise an error about this table alone."""
        try:
            yield
        except Exception as error:
            if not self._answers():
                raise self._outage(what, error) from None
            if isinstance(error, ForgeError):
                [problem] = error.problems
                raise ForgeError(f"{what}. {problem.message}", hint=problem.hint) from None
            hint = "The catalog itself answers, so look at this table's name, rights and files."
            raise ForgeError(f"{what}: {self._cause(error)}.", hint=f"{hint} The next build tries again.") from None

    def _answers(self) -> bool:
        try:
            self.catalog.list_namespaces()
        except Exception as error:
            return isinstance(error, exceptions.ForbiddenError | NotImplementedError)
        return True

    def _outage(self, what: str, error: Exception) -> OutageError:
        return OutageError(
            f"{what}: {self._cause(error)}.", hint=f"The next build tries again. {self._place.recovery_hint}"
        )

    def _cause(self, error: Exception) -> str:
        """The first line of an error, without the secrets that a server may have repeated."""
        text = str(getattr(error, "orig", error))
        for secret in self._place.secrets:
            text = text.replace(secret, "***")
        text = re.sub(r"Bearer \S+", "Bearer ***", text)
        return text.strip().partition("\n")[0].rstrip(".") or type(error).__name__

    def drop(self, table: str) -> None:
        """Forget a table. Its files stay, since earlier states name them."""
        with self._for_one_table(f"The Iceberg table of {table} could not be dropped"):
            self._drop(table)

    def _drop(self, table: str) -> None:
        with suppress(*_ABSENT):
            location = None if self._place.folder else self._load(table).location().rstrip("/")
            self.catalog.drop_table(self._place.identifier(table))
            # Once a REST catalog has forgotten the location, forge maintain cannot find the copies there.
            for file in self._place.files.list_files(f"{location}/data") if location else ():
                if file.endswith(COPY_SUFFIX):
                    self._place.files.delete(file)

    def drop_all(self) -> None:
        """Of a data branch's catalog."""
        with self._guarded("The Iceberg catalog cannot be emptied"):
            for space in self.catalog.list_namespaces():
                for name in self.catalog.list_tables(space):
                    self.catalog.drop_table(name)
                self.catalog.drop_namespace(space)

    def update_table(self, name: str, state: TableState, run: Run, entry: Entry) -> None:
        """Set schema and main branch in one commit. Doing it twice changes nothing."""
        with self._for_one_table(f"{name} is published, but its Iceberg table could not follow"):
            table, entries = self._read(name)
            if table and not _NO_GC.items() <= table.properties.items():
                table.transaction().set_properties(_NO_GC).commit_transaction()
            require_storable(state.columns)
            self._show(table or self._create(name), entries, state, _summary(state, run, entry))

    def catalog_for_readers(
        self, errors: Mapping[str, ForgeError], in_doubt: Callable[[], Mapping[str, str]]
    ) -> Catalog:
        """The catalog, except that loading a table that is behind the ledger raises an error.

        Args:
            errors: Why each table that is known to be behind could not be updated.
            in_doubt: Tells the tables whose last update may have failed, each with the id of the state it should show.
                It is asked at each load, since a build may fail while the reader holds the catalog.
        """
        with self._guarded("The Iceberg catalog cannot be opened"):
            catalog = self._place.open()
        load = catalog.load_table

        def load_if_current(identifier: str | tuple[str, ...]) -> Table:
            wanted = Catalog.identifier_to_tuple(identifier)
            for name, error in errors.items():
                if self._place.identifier(name) == wanted:
                    raise error
            expected = {name: state for name, state in in_doubt().items() if self._place.identifier(name) == wanted}
            table = load(identifier)
            for name, state in expected.items():
                if _state_shown(table) != state:
                    message = f"The Iceberg table of {name} is behind its published rows."
                    raise ForgeError(
                        message, hint="Run forge build, which tries to update it. forge query is not affected."
                    )
            return table

        catalog.load_table = load_if_current  # type: ignore[method-assign]
        return catalog

    def remove_expired(self, tables: Iterable[str], in_warehouse: Mapping[str, int]) -> list[int]:
        """Remove the metadata files and copies that no kept snapshot needs, and return their sizes.

        Args:
            tables: FORGE's tables. In a REST catalog, their locations are searched.
            in_warehouse: The size of each of production's files, by path. With an SQL catalog, these are searched.
        """
        files, found = self._place.files, {}
        with self._guarded("The Iceberg catalog cannot be read"):
            if self._place.folder:
                spaces = self.catalog.list_namespaces()
                tables = [".".join(name) for space in spaces for name in self.catalog.list_tables(space)]
                found = {f"{self._place.folder}/{path}": size for path, size in in_warehouse.items()}
            needed: set[str] = set()
            for name in tables:
                try:
                    with self._for_one_table(f"The Iceberg table of {name} cannot be read"):
                        table = self._load(name)
                        needed |= _names_of_files(table)
                        if self._place.folder is None:
                            listed = files.list_files(table.location().rstrip("/"))
                            # The catalog itself writes and removes the metadata.json files.
                            found |= {file: size for file, size in listed.items() if not file.endswith(".json")}
                except OutageError:
                    raise
                except ForgeError:
                    # Nothing tells which of its files this table needs, so all of them stay.
                    needed |= {_name(file) for file in found if file.startswith(f"{self._place.location(name)}/")}
            expired = [file for file in found if _EXPIRING.search(file) and _name(file) not in needed]
            for file in expired:
                files.delete(file)
        return [found[file] for file in expired]

    def _load(self, name: str) -> Table:
        """A REST catalog may hold other people's tables."""
        try:
            table = self.catalog.load_table(self._place.identifier(name))
        except _DAMAGED:
            if self._place.folder:
                raise
            # A REST catalog reads the metadata file itself. So the reply is at fault, and the table may well be sound.
            message = "The catalog's reply does not describe a table, so the table stays as it is."
            raise ForgeError(
                message, hint="Check the catalog and any proxy before it. The next build tries again."
            ) from None
        if self._place.folder is None and table.properties.get(_OWNER) != self._warehouse.url:
            message = (
                f"The catalog has a table {'.'.join(table.name())} that is not this project's, so it stays as it is."
            )
            raise ForgeError(message, hint="Drop or rename it there, or give the project a warehouse of its own.")
        return table

    def _read(self, name: str) -> tuple[Table | None, list[ManifestEntry]]:
        """A table, if it exists, and the files of its current snapshot.

        One that is damaged, or was made for another address of the warehouse, is dropped so that it is made anew.
        """
        try:
            table = self._load(name)
            if self._place.location(name) in (None, table.location()):
                return table, current_entries(table)
        except _ABSENT:
            return None, []
        except _DAMAGED:
            pass
        self._drop(name)
        return None, []

    def _create(self, name: str) -> Table:
        identifier = self._place.identifier(name)
        self.catalog.create_namespace_if_not_exists(identifier[0])
        # The real schema follows in a commit, because creating a table would renumber its fields.
        return self.catalog.create_table(
            identifier,
            Schema(),
            location=self._place.location(name),
            properties={
                _OWNER: self._warehouse.url,
                **_NO_GC,
                "write.metadata.previous-versions-max": str(KEPT_SNAPSHOTS),
                "write.metadata.delete-after-commit.enabled": "true",
                # In older releases of Iceberg for Spark, only the other reader knows Parquet's delta encodings.
                "read.parquet.vectorization.enabled": "false",
            },
        )

    def _show(self, table: Table, entries: list[ManifestEntry], state: TableState, summary: dict[str, str]) -> None:
        parent = table.current_snapshot()
        present = {entry.data_file.file_path: entry.data_file.file_size_in_bytes for entry in entries}
        within = table.location().rstrip("/") if self._place.self_contained else None
        placement = FilePlacement(self._warehouse, self._place.files, within, present)
        data, deletes = placement.data_files(state), placement.delete_files(state)
        if _state_shown(table) == state.id and present.keys() == {file.location for file in data + deletes}:
            return
        updates: list[update.TableUpdate] = []
        columns = [types.NestedField(f.id, f.name, _iceberg_type(f.id, f.type)) for f in state.fields]
        schema = next((known for known in table.metadata.schemas if list(known.fields) == columns), None)
        if schema is None:
            schema = Schema(*columns, schema_id=max(table.schemas()) + 1)
            updates.append(update.AddSchemaUpdate(schema_=schema))
        snapshot = write_snapshot(table, schema, entries, data, deletes, summary)
        updates += [
            update.SetCurrentSchemaUpdate(schema_id=schema.schema_id),
            update.AddSnapshotUpdate(snapshot=snapshot),
            update.SetSnapshotRefUpdate(ref_name="main", type=SnapshotRefType.BRANCH, snapshot_id=snapshot.snapshot_id),  # type: ignore[call-arg]
        ]
        named = {ref.snapshot_id for ref in table.refs().values()}
        if old := [s.snapshot_id for s in table.snapshots()[: 1 - KEPT_SNAPSHOTS] if s.snapshot_id not in named]:
            updates.append(update.RemoveSnapshotsUpdate(snapshot_ids=old))
        unchanged = update.AssertRefSnapshotId(ref="main", snapshot_id=parent.snapshot_id if parent else None)
        self.catalog.commit_table(table, (unchanged,), tuple(updates))


def _state_shown(table: Table) -> str | None:
    """The id of the ledger's state that the table's current snapshot holds."""
    snapshot = table.current_snapshot()
    return snapshot.summary["forge.state"] if snapshot and snapshot.summary else None


def _name(location: str) -> str:
    return location.rpartition("/")[2]


def _names_of_files(table: Table) -> set[str]:
    """The names of all files that a table's metadata and snapshots refer to."""
    locations = {table.metadata_location or "", *(each.metadata_file for each in table.metadata.metadata_log)}
    for snapshot in table.snapshots():
        locations.add(snapshot.manifest_list)
        for manifest in snapshot.manifests(table.io):
            locations.add(manifest.manifest_path)
            locations.update(entry.data_file.file_path for entry in manifest.fetch_manifest_entry(table.io))
    return set(map(_name, locations))


def _summary(state: TableState, run: Run, entry: Entry) -> dict[str, str]:
    return {
        "forge.state": state.id,
        "forge.version": state.version,
        "forge.run": run.id,
        **({"forge.commit": run.commit, "forge.dirty": json.dumps(run.dirty)} if run.commit else {}),
        "forge.inputs": json.dumps({table: pin._asdict() for table, pin in entry.inputs.items()}),
        "forge.checks": json.dumps([check.summary() for check in entry.checks]),
        "forge.started-at": entry.started_at.isoformat(),
        "forge.finished-at": entry.finished_at.isoformat(),
    }


def _iceberg_type(own: int, type_: str) -> types.IcebergType:
    if digits := datatypes.decimal_digits(type_):
        return types.DecimalType(*digits)
    kind, parts = datatypes.nested(type_)
    fields, following = [], own + 1
    for name, part in parts:
        fields.append(types.NestedField(following, name, _iceberg_type(following, part)))
        following += datatypes.width(part)
    match kind, fields:
        case "list", [element]:
            return types.ListType(element.field_id, element.field_type, element_required=False)
        case "map", [key, value]:
            return types.MapType(key.field_id, key.field_type, value.field_id, value.field_type, value_required=False)
        case "struct", _:
            return types.StructType(*fields)
    return _PRIMITIVES[type_]()
