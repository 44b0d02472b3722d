"""Writes the manifests of a snapshot, position deletes included.

pyiceberg has no call for delete manifests, so this is the one module that relies on its private interface.
"""

from collections import Counter
from uuid import uuid4

from pyiceberg.manifest import (
    DataFile,
    DataFileContent,
    FileFormat,
    ManifestContent,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestFile,
    ManifestWriterV2,
    write_manifest_list,
)
from pyiceberg.schema import Schema
from pyiceberg.table import Table
from pyiceberg.table.snapshots import Operation, Snapshot, Summary
from pyiceberg.typedef import Record

from forge_dagster.store.iceberg.placement import PlacedFile


class _DeleteManifestWriter(ManifestWriterV2):
    def content(self) -> ManifestContent:
        return ManifestContent.DELETES

    @property
    def _meta(self) -> dict[str, str]:
        return {**super()._meta, "content": "deletes"}


def current_entries(table: Table) -> list[ManifestEntry]:
    """An entry for each data file and delete file of the table's current snapshot."""
    snapshot = table.current_snapshot()
    manifests = snapshot.manifests(table.io) if snapshot else []
    return [entry for manifest in manifests for entry in manifest.fetch_manifest_entry(table.io)]


def write_snapshot(
    table: Table,
    schema: Schema,
    entries: list[ManifestEntry],
    data: list[PlacedFile],
    deletes: list[PlacedFile],
    summary: dict[str, str],
) -> Snapshot:
    """A snapshot of exactly these files. Those among its parent's `entries` keep their sequence numbers."""
    wanted = [_file(DataFileContent.DATA, *file) for file in data]
    wanted += [_file(DataFileContent.POSITION_DELETES, *file) for file in deletes]
    parent = table.current_snapshot()
    before = {entry.data_file.file_path: entry for entry in entries}
    paths = {file.file_path for file in wanted}
    added = [file for file in wanted if file.file_path not in before]
    removed = [entry.data_file for path, entry in before.items() if path not in paths]

    snapshot_id, sequence = table.metadata.new_snapshot_id(), table.metadata.next_sequence_number()
    manifests: list[ManifestFile] = []
    # A catalog that looks after its bucket may refuse files that are not named as Iceberg's own writers do.
    folder, commit = f"{table.location()}/metadata", uuid4()
    for content, kind in (
        (DataFileContent.DATA, ManifestWriterV2),
        (DataFileContent.POSITION_DELETES, _DeleteManifestWriter),
    ):
        new = [file for file in added if file.content == content]
        old = [entry for entry in before.values() if entry.data_file.content == content]
        if not new and not old:
            continue
        output = table.io.new_output(f"{folder}/{commit}-m{len(manifests)}.avro")
        with kind(table.spec(), schema, output, snapshot_id, "deflate") as writer:
            for file in new:
                writer.add(ManifestEntry.from_args(status=ManifestEntryStatus.ADDED, data_file=file))
            for entry in old:
                (writer.existing if entry.data_file.file_path in paths else writer.delete)(entry)
        manifests.append(writer.to_manifest_file())

    parent_id = parent.snapshot_id if parent else None
    listing = table.io.new_output(f"{folder}/snap-{snapshot_id}-0-{commit}.avro")
    with write_manifest_list(2, listing, snapshot_id, parent_id, sequence, "deflate") as list_writer:
        list_writer.add_manifests(manifests)
    appends = not removed and all(file.content == DataFileContent.DATA for file in added)
    counts = {**_counts(added, "added"), **_counts(removed, "removed"), **_counts(wanted, "total")}
    return Snapshot(
        snapshot_id=snapshot_id,
        parent_snapshot_id=parent_id,
        sequence_number=sequence,
        manifest_list=listing.location,
        schema_id=schema.schema_id,
        summary=Summary(Operation.APPEND if appends else Operation.OVERWRITE, **counts, **summary),
    )


def _file(content: DataFileContent, location: str, rows: int, size: int) -> DataFile:
    return DataFile.from_args(
        content=content,
        file_path=location,
        file_format=FileFormat.PARQUET,
        partition=Record(),
        record_count=rows,
        file_size_in_bytes=size,
    )


def _counts(files: list[DataFile], prefix: str) -> dict[str, str]:
    """The summary fields of the Iceberg spec, which says "deleted" of data and "removed" of the rest."""
    of_data = "deleted" if prefix == "removed" else prefix
    data, deletes = (
        (f"{of_data}-data-files", f"{of_data}-records"),
        (f"{prefix}-delete-files", f"{prefix}-position-deletes"),
    )
    counts = Counter(
        dict.fromkeys([*data, *deletes, "total-files-size", "total-equality-deletes"], 0) if prefix == "total" else {}
    )
    for file in files:
        number, rows = data if file.content == DataFileContent.DATA else deletes
        counts.update({number: 1, rows: file.record_count, f"{prefix}-files-size": file.file_size_in_bytes})
    return {name: str(value) for name, value in counts.items()}
