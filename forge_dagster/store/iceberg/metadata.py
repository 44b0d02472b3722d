"""An Iceberg table's metadata file, and how one commit changes it.

The classes name only the parts of Iceberg's specification that FORGE reads or changes. They keep the others.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

from pydantic import BaseModel, ConfigDict, Field

#: The Iceberg branch that readers see.
MAIN = "main"
#: The table property that limits how many earlier metadata files are listed in the current one.
PREVIOUS_VERSIONS = "write.metadata.previous-versions-max"

#: The namespace and the name of a table in a catalog.
Identifier = tuple[str, str]


def now_ms() -> int:
    return time.time_ns() // 1_000_000


class _Part(BaseModel):
    """An object in Iceberg's JSON, whose keys have hyphens in place of underscores."""

    model_config = ConfigDict(
        frozen=True,
        extra="allow",
        alias_generator=lambda name: name.replace("_", "-"),
        validate_by_name=True,
        serialize_by_alias=True,
        defer_build=True,
    )

    def to_json(self) -> str:
        return self.model_dump_json(exclude_none=True)


class Schema(_Part):
    type: str = "struct"
    schema_id: int = 0
    fields: list[dict[str, Any]] = Field(default_factory=list)


class Snapshot(_Part):
    snapshot_id: int
    parent_snapshot_id: int | None = None
    sequence_number: int = 0
    timestamp_ms: int
    manifest_list: str
    summary: dict[str, str] = Field(default_factory=dict)
    schema_id: int | None = None


@dataclass(frozen=True)
class Commit:
    """What changes in a table at once: its properties, its current snapshot, or both."""

    properties: Mapping[str, str] = field(default_factory=dict)
    #: The new current snapshot. Its schema becomes the table's.
    snapshot: Snapshot | None = None
    #: The contents of its manifests and manifest list, by their locations. They are still to be written.
    files: Mapping[str, bytes] = field(default_factory=dict)
    #: The snapshot's schema, if the table does not have it yet, and the greatest field id in it.
    new_schema: Schema | None = None
    highest_field_id: int = 0
    #: The ids of the snapshots to remove. No branch or tag names them.
    expired: Sequence[int] = ()


class TableMetadata(_Part):
    """The content of a metadata file. The defaults are those of a new table without columns or partitions."""

    location: str
    table_uuid: str = Field(default_factory=lambda: str(uuid4()))
    format_version: int = 2
    last_updated_ms: int = Field(default_factory=now_ms)
    properties: dict[str, str] = Field(default_factory=dict)

    schemas: list[Schema] = Field(default_factory=lambda: [Schema()])
    current_schema_id: int = 0
    last_column_id: int = 0
    partition_specs: list[dict[str, Any]] = [{"spec-id": 0, "fields": []}]
    default_spec_id: int = 0
    last_partition_id: int = 999
    sort_orders: list[dict[str, Any]] = [{"order-id": 0, "fields": []}]
    default_sort_order_id: int = 0

    snapshots: list[Snapshot] = Field(default_factory=list)
    current_snapshot_id: int | None = None
    last_sequence_number: int = 0
    #: The branches and tags, by name.
    refs: dict[str, dict[str, Any]] = Field(default_factory=dict)
    snapshot_log: list[dict[str, Any]] = Field(default_factory=list)
    metadata_log: list[dict[str, Any]] = Field(default_factory=list)
    statistics: list[dict[str, Any]] = Field(default_factory=list)
    partition_statistics: list[dict[str, Any]] = Field(default_factory=list)

    @property
    def current_snapshot(self) -> Snapshot | None:
        return next((each for each in self.snapshots if each.snapshot_id == self.current_snapshot_id), None)

    def after(self, commit: Commit, own_location: str | None) -> "TableMetadata":
        """Return the metadata that a commit leads to. `own_location` is the file of this one, if it has one."""
        changes: dict[str, Any] = {"properties": {**self.properties, **commit.properties}, "last_updated_ms": now_ms()}
        if own_location:
            log = [*self.metadata_log, {"metadata-file": own_location, "timestamp-ms": self.last_updated_ms}]
            changes["metadata_log"] = log[-max(1, int(self.properties.get(PREVIOUS_VERSIONS, 100))) :]
        if commit.new_schema:
            changes["schemas"] = [*self.schemas, commit.new_schema]
            changes["last_column_id"] = max(self.last_column_id, commit.highest_field_id)
        if commit.snapshot:
            changes |= self._with_current(commit.snapshot)
        changed = self.model_copy(update=changes)
        return changed._without_snapshots(commit.expired) if commit.expired else changed

    def _with_current(self, snapshot: Snapshot) -> dict[str, Any]:
        """Return the fields that change when a snapshot is added and becomes the current one."""
        logged = {"snapshot-id": snapshot.snapshot_id, "timestamp-ms": snapshot.timestamp_ms}
        return {
            "snapshots": [*self.snapshots, snapshot],
            "current_snapshot_id": snapshot.snapshot_id,
            "current_schema_id": snapshot.schema_id,
            "last_sequence_number": snapshot.sequence_number,
            "last_updated_ms": snapshot.timestamp_ms,
            "refs": {**self.refs, MAIN: {"snapshot-id": snapshot.snapshot_id, "type": "branch"}},
            "snapshot_log": [*self.snapshot_log, logged],
        }

    def _without_snapshots(self, ids: Sequence[int]) -> "TableMetadata":
        """Return the metadata without these snapshots, and without anything that refers to them."""
        snapshots = [
            each.model_copy(update={"parent_snapshot_id": None}) if each.parent_snapshot_id in ids else each
            for each in self.snapshots
            if each.snapshot_id not in ids
        ]
        changes: dict[str, Any] = {"snapshots": snapshots}
        for name in ("snapshot_log", "statistics", "partition_statistics"):
            changes[name] = [item for item in getattr(self, name) if item["snapshot-id"] not in ids]
        return self.model_copy(update=changes)


@dataclass(frozen=True)
class Table:
    """A table as it was when it was loaded from its catalog."""

    identifier: Identifier
    metadata: TableMetadata
    #: None for a new table, which enters a SQL catalog together with its first commit.
    metadata_location: str | None

    @property
    def location(self) -> str:
        return self.metadata.location.rstrip("/")
