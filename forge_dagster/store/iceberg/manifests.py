"""Reads and writes the manifests of an Iceberg snapshot, position deletes included.

A snapshot has one manifest for its data files, one for its delete files, and a manifest list that names the two. Their
records are dicts with the fields of `manifest_schemas.py`.
"""

import io
import secrets
import zlib
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from typing import Any
from uuid import uuid4

import fastavro
from fastavro.schema import SchemaParseException

from forge_dagster.core.tables import Field
from forge_dagster.store.iceberg.column_types import encode_bound
from forge_dagster.store.iceberg.files import IcebergFiles
from forge_dagster.store.iceberg.manifest_schemas import MANIFEST_ENTRY, MANIFEST_FILE
from forge_dagster.store.iceberg.metadata import Schema, Snapshot, Table, now_ms
from forge_dagster.store.iceberg.placement import PlacedFile

Record = dict[str, Any]


class _Status(IntEnum):
    """What a snapshot did to a file."""

    EXISTING = 0
    ADDED = 1
    DELETED = 2


class _Content(IntEnum):
    """What a file holds, or the files of a manifest. FORGE's deletes are all position deletes."""

    DATA = 0
    DELETES = 1


def read_manifest_list(files: IcebergFiles, snapshot: Snapshot) -> list[Record]:
    return _read_avro(files, snapshot.manifest_list)


def live_entries(files: IcebergFiles, manifests: Sequence[Record]) -> list[Record]:
    """Return an entry for each data file and delete file that these manifests keep."""
    entries = []
    for manifest in manifests:
        # An entry leaves these out when it is added, since they are then its manifest's.
        sequence = manifest.get("sequence_number", 0)
        inherited = {
            "snapshot_id": manifest["added_snapshot_id"],
            "sequence_number": sequence,
            "file_sequence_number": sequence,
        }
        for entry in _read_avro(files, manifest["manifest_path"], manifest["manifest_length"]):
            if entry["status"] != _Status.DELETED:
                entry["data_file"].setdefault("content", _Content.DATA)
                entries.append(inherited | {name: value for name, value in entry.items() if value is not None})
    return entries


def _read_avro(files: IcebergFiles, location: str, size: int = 0) -> list[Any]:
    """Return the records of an Avro file. Raises ValueError if it is damaged, or shorter than `size`."""
    content = files.read(location)
    if len(content) < size:
        raise ValueError(f"{location} is cut off")
    try:
        return list(fastavro.reader(io.BytesIO(content)))
    except (EOFError, LookupError, TypeError, OverflowError, MemoryError, zlib.error, SchemaParseException) as error:
        raise ValueError(f"{location} is damaged: {error}") from None


class SnapshotWriter:
    """Puts together a table's next snapshot and its files. The catalog stores them when it commits."""

    def __init__(self, table: Table, schema: Schema, fields: Sequence[Field]) -> None:
        """`fields` are the schema's columns, with their DuckDB types."""
        #: The content of each file that `write` has made, by its location.
        self.files: dict[str, bytes] = {}
        self._table, self._schema = table, schema
        self._types = {field.id: field.type for field in fields}
        self._id = secrets.randbits(63)
        self._sequence = table.metadata.last_sequence_number + 1
        # A catalog that looks after its bucket may refuse files that are not named as Iceberg's own writers do.
        self._folder, self._name = f"{table.location}/metadata", uuid4()

    def write(
        self,
        current: Sequence[Record],
        data: Sequence[PlacedFile],
        deletes: Sequence[PlacedFile],
        properties: Mapping[str, str],
    ) -> Snapshot:
        """Return a snapshot that holds exactly these files.

        `current` has the entries of the table's current snapshot, and `properties` go into the new one's summary.
        """
        before = {entry["data_file"]["file_path"]: entry for entry in current}
        locations = {file.location for file in (*data, *deletes)}
        entries = [self._added(_Content.DATA, file) for file in data if file.location not in before]
        entries += [self._added(_Content.DELETES, file) for file in deletes if file.location not in before]
        entries += [self._carried_over(entry, location in locations) for location, entry in before.items()]

        manifests: list[Record] = []
        for content in _Content:
            if own_entries := [entry for entry in entries if entry["data_file"]["content"] == content]:
                manifests.append(self._write_manifest(len(manifests), content, own_entries))
        parent = self._table.metadata.current_snapshot
        parent_id = parent.snapshot_id if parent else None
        manifest_list = f"{self._folder}/snap-{self._id}-0-{self._name}.avro"
        header = {
            "snapshot-id": str(self._id),
            "parent-snapshot-id": str(parent_id or "null"),
            "sequence-number": str(self._sequence),
        }
        self._write_avro(manifest_list, MANIFEST_FILE, header, manifests)
        return Snapshot(
            snapshot_id=self._id,
            parent_snapshot_id=parent_id,
            sequence_number=self._sequence,
            timestamp_ms=now_ms(),
            manifest_list=manifest_list,
            summary={**_summary(entries), **properties},
            schema_id=self._schema.schema_id,
        )

    def _added(self, content: _Content, file: PlacedFile) -> Record:
        data_file = {
            "content": content,
            "file_path": file.location,
            "file_format": "PARQUET",
            "partition": {},
            "record_count": file.rows,
            "file_size_in_bytes": file.size,
        }
        if content is _Content.DATA:
            data_file |= self._column_metrics(file)
        return {"status": _Status.ADDED, "snapshot_id": self._id, "data_file": data_file}

    def _carried_over(self, entry: Record, stays: bool) -> Record:
        """Return the entry for a file of the parent snapshot, which either stays or is deleted by the new one."""
        if stays:
            return {**entry, "status": _Status.EXISTING}
        return {**entry, "status": _Status.DELETED, "snapshot_id": self._id}

    def _column_metrics(self, file: PlacedFile) -> dict[str, list[Record]]:
        """Return the counts and bounds of a data file's columns, by which readers skip it."""
        # A source shares the files of its raw table, which have more columns.
        columns = [(stats, self._types[stats.field_id]) for stats in file.stats if stats.field_id in self._types]
        metrics: dict[str, dict[int, object]] = {
            "value_counts": {stats.field_id: file.rows for stats, _ in columns},
            "null_value_counts": {stats.field_id: stats.nulls for stats, _ in columns},
            "lower_bounds": {stats.field_id: encode_bound(stats.lower, type_) for stats, type_ in columns},
            "upper_bounds": {stats.field_id: encode_bound(stats.upper, type_) for stats, type_ in columns},
        }
        return {
            name: [{"key": key, "value": value} for key, value in by_column.items() if value is not None]
            for name, by_column in metrics.items()
        }

    def _write_manifest(self, number: int, content: _Content, entries: list[Record]) -> Record:
        """Write one manifest, and return its record for the manifest list."""
        location = f"{self._folder}/{self._name}-m{number}.avro"
        header = {
            "schema": self._schema.to_json(),
            "partition-spec": "[]",
            "partition-spec-id": "0",
            "content": content.name.lower(),
        }
        older = (entry["sequence_number"] for entry in entries if entry["status"] == _Status.EXISTING)
        manifest: Record = {
            "manifest_path": location,
            "manifest_length": self._write_avro(location, MANIFEST_ENTRY, header, entries),
            "partition_spec_id": 0,
            "content": content,
            "sequence_number": self._sequence,
            "min_sequence_number": min(older, default=self._sequence),
            "added_snapshot_id": self._id,
            "partitions": [],
        }
        for status in _Status:
            rows = [file["record_count"] for file in _files_with(entries, status)]
            manifest[f"{status.name.lower()}_files_count"] = len(rows)
            manifest[f"{status.name.lower()}_rows_count"] = sum(rows)
        return manifest

    def _write_avro(self, location: str, schema: Any, header: dict[str, str], records: list[Record]) -> int:
        """Add an Avro file to `files`, and return its size."""
        output = io.BytesIO()
        fastavro.writer(output, schema, records, codec="deflate", metadata={**header, "format-version": "2"})
        self.files[location] = output.getvalue()
        return output.tell()


def _files_with(entries: Sequence[Record], *statuses: _Status) -> list[Record]:
    return [entry["data_file"] for entry in entries if entry["status"] in statuses]


def _summary(entries: Sequence[Record]) -> dict[str, str]:
    """Return a snapshot's operation and counts. The totals come from the files, and not from the parent's totals."""
    added, removed = _files_with(entries, _Status.ADDED), _files_with(entries, _Status.DELETED)
    only_appends = not removed and all(file["content"] == _Content.DATA for file in added)
    counts = {f"total-{name}": n for name, n in _counts(_files_with(entries, _Status.ADDED, _Status.EXISTING))}
    counts["total-equality-deletes"] = 0
    del counts["total-position-delete-files"]
    counts |= {f"added-{name}": n for name, n in _counts(added) if n}
    for name, n in _counts(removed):
        if n:
            counts[f"deleted-{name}" if name in ("data-files", "records") else f"removed-{name}"] = n
    return {"operation": "append" if only_appends else "overwrite", **{name: str(n) for name, n in counts.items()}}


def _counts(files: Sequence[Record]) -> Iterator[tuple[str, int]]:
    """Yield what a summary counts about some files, each under the end of its name there."""
    data = [file["record_count"] for file in files if file["content"] == _Content.DATA]
    deletes = [file["record_count"] for file in files if file["content"] == _Content.DELETES]
    yield "files-size", sum(file["file_size_in_bytes"] for file in files)
    yield "data-files", len(data)
    yield "records", sum(data)
    yield "delete-files", len(deletes)
    yield "position-delete-files", len(deletes)
    yield "position-deletes", sum(deletes)
