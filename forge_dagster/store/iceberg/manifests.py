"""Writes the manifests of an Iceberg snapshot, position deletes included.

pyiceberg has no call for delete manifests, so this module puts the records together itself.
"""

from collections.abc import Sequence
from typing import Any
from uuid import uuid4

from pyiceberg.conversions import to_bytes
from pyiceberg.io import OutputFile
from pyiceberg.manifest import (
    DataFile,
    DataFileContent,
    FileFormat,
    ManifestContent,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestFile,
    _inherit_from_manifest,
)
from pyiceberg.schema import Schema
from pyiceberg.table import Table
from pyiceberg.table.snapshots import Operation, Snapshot, Summary, UpdateMetrics, update_snapshot_summaries
from pyiceberg.typedef import Record
from pyiceberg.types import PrimitiveType

from forge_dagster.core.column_stats import parse_bound
from forge_dagster.core.tables import Field
from forge_dagster.store.iceberg.avro import MANIFEST, MANIFEST_LIST
from forge_dagster.store.iceberg.placement import PlacedFile

#: A snapshot has one manifest for its data files, and one for its delete files.
_MANIFEST_CONTENTS = {
    DataFileContent.DATA: ManifestContent.DATA,
    DataFileContent.POSITION_DELETES: ManifestContent.DELETES,
}


def current_entries(table: Table) -> list[ManifestEntry]:
    """Return a manifest entry for each data file and delete file of the table's current snapshot."""
    snapshot = table.current_snapshot()
    manifests = MANIFEST_LIST.read(table.io.new_input(snapshot.manifest_list)) if snapshot else []
    return [
        _inherit_from_manifest(entry, manifest)
        for manifest in manifests
        for entry in MANIFEST.read(table.io.new_input(manifest.manifest_path))
        if entry.status != ManifestEntryStatus.DELETED
    ]


def write_snapshot(
    table: Table,
    schema: Schema,
    fields: Sequence[Field],
    parent_entries: list[ManifestEntry],
    data: list[PlacedFile],
    deletes: list[PlacedFile],
    properties: dict[str, str],
) -> Snapshot:
    """Write the manifests for a snapshot of exactly these files, and return the snapshot for the caller to commit.

    Files among the `parent_entries` keep their sequence numbers. `properties` go into the snapshot's summary.
    """
    files = [_iceberg_file(DataFileContent.DATA, file, **_column_metrics(file, schema, fields)) for file in data]
    files += [_iceberg_file(DataFileContent.POSITION_DELETES, file) for file in deletes]
    paths = {file.file_path for file in files}
    before = {entry.data_file.file_path: entry for entry in parent_entries}
    added = [file for file in files if file.file_path not in before]
    removed = [entry.data_file for path, entry in before.items() if path not in paths]

    snapshot_id, sequence = table.metadata.new_snapshot_id(), table.metadata.next_sequence_number()
    # A catalog that looks after its bucket may refuse files that are not named as Iceberg's own writers do.
    folder, commit = f"{table.location()}/metadata", uuid4()
    entries = [
        ManifestEntry.from_args(status=ManifestEntryStatus.ADDED, snapshot_id=snapshot_id, data_file=file)
        for file in added
    ]
    entries += [_carried_over(entry, path in paths, snapshot_id) for path, entry in before.items()]
    manifests: list[ManifestFile] = []
    for file_content, content in _MANIFEST_CONTENTS.items():
        if own_entries := [entry for entry in entries if entry.data_file.content == file_content]:
            output = table.io.new_output(f"{folder}/{commit}-m{len(manifests)}.avro")
            manifests.append(_write_manifest(output, schema, content, own_entries, snapshot_id, sequence))

    parent_id = table.metadata.current_snapshot_id
    manifest_list = table.io.new_output(f"{folder}/snap-{snapshot_id}-0-{commit}.avro")
    metadata = {
        "snapshot-id": str(snapshot_id),
        "parent-snapshot-id": str(parent_id or "null"),
        "sequence-number": str(sequence),
        "format-version": "2",
    }
    MANIFEST_LIST.write(manifest_list, metadata, manifests)

    only_appends = not removed and all(file.content == DataFileContent.DATA for file in added)
    operation = Operation.APPEND if only_appends else Operation.OVERWRITE
    return Snapshot(
        snapshot_id=snapshot_id,
        parent_snapshot_id=parent_id,
        sequence_number=sequence,
        manifest_list=manifest_list.location,
        schema_id=schema.schema_id,
        summary=Summary(operation, **_change_counts(added, removed), **_total_counts(files), **properties),
    )


def _carried_over(entry: ManifestEntry, stays: bool, snapshot_id: int) -> ManifestEntry:
    """Return the entry for a file of the parent snapshot, which either stays or is deleted by the new snapshot."""
    return ManifestEntry.from_args(
        status=ManifestEntryStatus.EXISTING if stays else ManifestEntryStatus.DELETED,
        snapshot_id=entry.snapshot_id if stays else snapshot_id,
        sequence_number=entry.sequence_number,
        file_sequence_number=entry.file_sequence_number,
        data_file=entry.data_file,
    )


def _write_manifest(
    output: OutputFile,
    schema: Schema,
    content: ManifestContent,
    entries: list[ManifestEntry],
    snapshot_id: int,
    sequence: int,
) -> ManifestFile:
    """Write one manifest, and return its record for the manifest list."""
    metadata = {
        "schema": schema.model_dump_json(),
        "partition-spec": "[]",
        "partition-spec-id": "0",
        "format-version": "2",
        "content": content.name.lower(),
    }
    MANIFEST.write(output, metadata, entries)
    counts: dict[str, Any] = {}
    for status in ManifestEntryStatus:
        rows = [entry.data_file.record_count for entry in entries if entry.status == status]
        counts |= {f"{status.name.lower()}_files_count": len(rows), f"{status.name.lower()}_rows_count": sum(rows)}
    older = (entry.sequence_number for entry in entries if entry.status == ManifestEntryStatus.EXISTING)
    return ManifestFile.from_args(
        manifest_path=output.location,
        manifest_length=len(output),
        partition_spec_id=0,
        content=content,
        sequence_number=sequence,
        min_sequence_number=min(filter(None, older), default=sequence),
        added_snapshot_id=snapshot_id,
        partitions=[],
        **counts,
    )


def _iceberg_file(content: DataFileContent, file: PlacedFile, **metrics: Any) -> DataFile:
    return DataFile.from_args(
        content=content,
        file_path=file.location,
        file_format=FileFormat.PARQUET,
        partition=Record(),
        record_count=file.rows,
        file_size_in_bytes=file.size,
        **metrics,
    )


def _column_metrics(file: PlacedFile, schema: Schema, fields: Sequence[Field]) -> dict[str, dict[int, Any]]:
    """Return the counts and bounds of a data file's columns, by which readers skip it, as a manifest names them."""
    types = {field.id: field.type for field in fields}
    # A source shares the files of its raw table, which have more columns.
    columns = [stats for stats in file.stats if stats.field_id in types]

    def encode(bounds: dict[int, str | None]) -> dict[int, bytes]:
        encoded = {}
        for field_id, text in bounds.items():
            iceberg_type, value = schema.find_type(field_id), parse_bound(text, types[field_id])
            if value is not None and isinstance(iceberg_type, PrimitiveType):
                encoded[field_id] = to_bytes(iceberg_type, value)
        return encoded

    return {
        "value_counts": {stats.field_id: file.rows for stats in columns},
        "null_value_counts": {stats.field_id: stats.nulls for stats in columns},
        "lower_bounds": encode({stats.field_id: stats.lower for stats in columns}),
        "upper_bounds": encode({stats.field_id: stats.upper for stats in columns}),
    }


def _change_counts(added: list[DataFile], removed: list[DataFile]) -> dict[str, str]:
    """Return the summary fields that count a change, such as `added-records`."""
    metrics = UpdateMetrics()
    for file in added:
        metrics.add_file(file)
    for file in removed:
        metrics.remove_file(file)
    return metrics.to_dict()


def _total_counts(files: list[DataFile]) -> dict[str, str]:
    """Return the summary fields such as `total-records`, from the files themselves and not from the parent's totals."""
    summary = update_snapshot_summaries(Summary(Operation.APPEND, **_change_counts(files, [])))
    return {name: value for name, value in summary.additional_properties.items() if name.startswith("total-")}
