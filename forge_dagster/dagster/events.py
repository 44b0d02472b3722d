"""Turns ledger entries into Dagster events. They look the same whether Dagster or the command line ran the build.

A new state of a partitioned dataset becomes a *series* of materializations, one for each changed partition. Only the
last has the full metadata. The others are small, and record their position in the series. So the asset's latest event
always says what Dagster still lacks, and any tick or run can finish a series that another began.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import dagster as dg

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.core.caching import cached_property
from forge_dagster.core.digest import digest
from forge_dagster.core.reasons import ReasonCode
from forge_dagster.core.tables import TableState
from forge_dagster.dagster.badges import SEEN_THROUGH, has_wrong_badge, provenance_tags
from forge_dagster.dagster.columns import column_metadata
from forge_dagster.dagster.deliveries import delivery_metadata, register_deliveries
from forge_dagster.dagster.matching import identity_metadata
from forge_dagster.dagster.names import asset_key, code_version
from forge_dagster.dagster.partitions import PartitionChanges, partition_changes, partitioning_of
from forge_dagster.ingest.withdrawal import deliveries_in
from forge_dagster.store.ledger.ledger import Head
from forge_dagster.store.records import CheckResult, Delivery, Entry, Run
from forge_dagster.store.store import Store

# Metadata that FORGE reads back from an asset's latest event.
_STATE = "forge/state"
_MADE_FROM = "forge/made_from"
_PARTITIONING = "forge/partitioning"
#: On all but the last event of a series: the state from which the changes are counted.
_CHANGED_SINCE = "forge/changed_since"
#: On all but the last event of a series: the event's number, from 1.
_POSITION = "forge/position"

_PARTITION_ROWS = "dagster/partition_row_count"


@dataclass(frozen=True)
class _Series:
    """The partitions that changed between two states of a dataset."""

    state: TableState
    partitions: PartitionChanges
    #: What each of its small events says about it.
    metadata: dict[str, Any]
    #: How many of the changed partitions Dagster has events for.
    sent: int


@dataclass(frozen=True)
class DatasetEvents:
    """Compares a dataset's published state with what Dagster has seen of it, and makes the missing events."""

    instance: dg.DagsterInstance
    store: Store
    compiled: CompiledProject
    head: Head
    #: The run and the entry that the events name as their cause.
    run: Run
    entry: Entry
    #: Whether the dataset needs no build.
    is_current: bool
    #: What the sensor's cursor knows of an unfinished series, as `progress_after` returned it.
    sent: Mapping[str, int] = field(default_factory=dict)

    @property
    def state(self) -> TableState:
        return self.head.states[self.entry.dataset]

    @property
    def is_unreported(self) -> bool:
        """Whether Dagster's latest event shows something other than the published state, or only a part of it."""
        reported, name = self._reported_metadata, self.entry.dataset
        return (
            self._latest_event is None
            or has_wrong_badge(self.compiled, self.head, name, self._latest_event, is_current=self.is_current)
            or reported.get(_STATE) != self.state.id
            or reported.get(_MADE_FROM) != self._made_from
            or not self._has_same_partitioning
            or _POSITION in reported
        )

    @property
    def metadata(self) -> dict[str, Any]:
        """The full metadata of the published state."""
        run, entry = self.run, self.entry
        metadata = self._brief_metadata | column_metadata(self.compiled, entry.dataset, self.state.columns)
        metadata["reason"] = describe_reason(entry)
        if entry.mode:
            metadata["mode"] = entry.mode
        if run.commit:
            metadata["commit"] = f"{run.commit} with uncommitted changes" if run.dirty else run.commit
        if self.store.branch:
            metadata["branch"] = self.store.branch
        if entry.warnings:
            metadata["warnings"] = "\n".join(entry.warnings)
        if self._deliveries:
            metadata |= delivery_metadata(self._deliveries)
        if self._partitioning_metadata:
            metadata[SEEN_THROUGH] = self._current_series.partitions.through
        return metadata | identity_metadata(self.store.ledger, self.state)

    def partition_metadata(self, partition: str, *, is_last: bool) -> dict[str, Any]:
        """Return the metadata of one partition. Only the last event of a series gets the dataset's full metadata."""
        metadata = self.metadata if is_last else self._brief_metadata
        return metadata | {_PARTITION_ROWS: self._current_series.partitions.rows.get(partition, 0)}

    def events(self) -> Iterator[dg.AssetMaterialization]:
        """Yield all events that Dagster lacks, for a build that did not run as this asset's step."""
        series = self._current_series
        unsent = series.partitions.changed[series.sent :]
        last = unsent[-1:]
        yield from self.changed_partition_events(skip=last)
        if last:
            yield from self.range_events(last)
        else:
            yield self._event(self.state, None, self.metadata)

    def changed_partition_events(self, skip: Collection[str] = ()) -> Iterator[dg.AssetMaterialization]:
        """Yield a small event for each changed partition that Dagster lacks. The caller has to end the series.

        The rest of an unfinished series for an earlier state comes first.
        """
        register_deliveries(self.instance, self.compiled.name, self._deliveries[self._reported_deliveries :])
        if self._unfinished_series and self._unfinished_series is not self._current_series:
            yield from self._small_events(self._unfinished_series, skip=())
        yield from self._small_events(self._current_series, skip)

    def range_events(self, partitions: Sequence[str]) -> Iterator[dg.AssetMaterialization]:
        """Yield an event for each of these partitions, changed or not. The last one ends the series."""
        for key in partitions:
            yield self._event(self.state, key, self.partition_metadata(key, is_last=key == partitions[-1]))

    # What the published state is

    @property
    def _published(self) -> Entry:
        return self.head.in_force[self.entry.dataset]

    @property
    def _made_from(self) -> str:
        """A digest of the code and the inputs. They can change while the state stays the same."""
        return digest(code_version(self._published.code), sorted(self._published.inputs.items()))[:12]

    @property
    def _partitioning_metadata(self) -> dict[str, str]:
        if (spec := partitioning_of(self.compiled, self.entry.dataset)) is None:
            return {}
        return {_PARTITIONING: f"every {spec.every} of {spec.column} from {spec.start}"}

    @property
    def _brief_metadata(self) -> dict[str, Any]:
        """The part of `metadata` by which the state is recognised later."""
        return {
            **({} if self.state.view else {"dagster/row_count": self.state.rows}),
            **self._partitioning_metadata,
            "forge/run": self.run.id,
            _MADE_FROM: self._made_from,
            _STATE: self.state.id,
        }

    @cached_property
    def _deliveries(self) -> Sequence[Delivery]:
        """The deliveries in the published state, if this is a raw table."""
        node = self.compiled.manifest.nodes.get(self.entry.dataset)
        if node is None or not node.takes_deliveries:
            return []
        return deliveries_in(self.store.ledger, node.dataset, self.state)

    @cached_property
    def _provenance_tags(self) -> dict[str, str]:
        return provenance_tags(self.compiled, self.head, self.entry.dataset, is_current=self.is_current)

    # What Dagster has seen

    @cached_property
    def _latest_event(self) -> dg.AssetMaterialization | None:
        event = self.instance.get_latest_materialization_event(asset_key(self.entry.dataset))
        return event.asset_materialization if event else None

    @cached_property
    def _reported_metadata(self) -> dict[str, Any]:
        return _plain_metadata(self._latest_event) if self._latest_event else {}

    @property
    def _seen_through(self) -> str:
        """The key up to which Dagster had an event for every period, when its last series ended."""
        return self._reported_metadata.get(SEEN_THROUGH, "") if self._has_same_partitioning else ""

    @property
    def _has_same_partitioning(self) -> bool:
        return self._reported_metadata.get(_PARTITIONING) == self._partitioning_metadata.get(_PARTITIONING)

    @property
    def _reported_deliveries(self) -> int:
        reported = self._reported_state(_STATE) if self._deliveries else None
        return reported.notes["deliveries"] if reported else 0

    def _reported_state(self, key: str) -> TableState | None:
        """Return the state that the latest event names under this key. After a change of partitioning, none counts."""
        if not self._has_same_partitioning:
            return None
        return self.store.ledger.find_state(self._reported_metadata.get(key, ""))

    # The difference between the two

    @cached_property
    def _unfinished_series(self) -> _Series | None:
        """The series of which Dagster has seen only the beginning, if there is one."""
        state = self._reported_state(_STATE)
        if state is None or _POSITION not in self._reported_metadata:
            return None
        # The first release left out the empty periods, so its positions do not count.
        sent = self._reported_metadata[_POSITION] if SEEN_THROUGH in self._reported_metadata else 0
        return self._series(self._reported_state(_CHANGED_SINCE), state, self._seen_through, sent)

    @cached_property
    def _current_series(self) -> _Series:
        """The series that leads to the published state."""
        unfinished, seen_through = self._unfinished_series, self._seen_through
        if unfinished and unfinished.state.id == self.state.id:
            return unfinished
        if unfinished:
            seen_through = unfinished.partitions.through
        return self._series(self._reported_state(_STATE), self.state, seen_through, sent=0)

    def _series(self, since: TableState | None, state: TableState, seen_through: str, sent: int) -> _Series:
        """Return a series. The cursor may know of more sent events than Dagster has stored so far."""
        changes = PartitionChanges({}, [], "")
        if partitioning := partitioning_of(self.compiled, self.entry.dataset):
            changes = partition_changes(self.store, self.entry.dataset, partitioning, since, state, seen_through)
        metadata = {
            **self._partitioning_metadata,
            _STATE: state.id,
            _CHANGED_SINCE: since.id if since else "",
            SEEN_THROUGH: seen_through,
        }
        return _Series(state, changes, metadata, max(sent, self.sent.get(_series_name(metadata), 0)))

    def _small_events(self, series: _Series, skip: Collection[str]) -> Iterator[dg.AssetMaterialization]:
        for position, key in enumerate(series.partitions.changed[series.sent :], series.sent + 1):
            if key not in skip:
                metadata = {_PARTITION_ROWS: series.partitions.rows.get(key, 0), _POSITION: position}
                yield self._event(series.state, key, metadata | series.metadata)

    def _event(self, state: TableState, partition: str | None, metadata: dict[str, Any]) -> dg.AssetMaterialization:
        tags = {"dagster/data_version": state.version, "dagster/data_version_is_user_provided": "true"}
        if state.id == self.state.id:
            tags |= self._provenance_tags
        return dg.AssetMaterialization(asset_key(self.entry.dataset), metadata=metadata, partition=partition, tags=tags)


def progress_after(event: dg.AssetMaterialization) -> dict[str, int]:
    """Return the name of an event's series with the number of events sent, or nothing if the event ends its series."""
    metadata = _plain_metadata(event)
    if _POSITION not in metadata:
        return {}
    return {_series_name(metadata): metadata[_POSITION]}


def _series_name(metadata: Mapping[str, Any]) -> str:
    return digest([metadata.get(key) for key in (_CHANGED_SINCE, _STATE, _PARTITIONING, SEEN_THROUGH)])[:12]


def describe_reason(entry: Entry) -> str:
    """Return why a build did what it did. Beside a finished build, "never built" would read as its status."""
    if entry.status != "built":
        return entry.reason
    return "; ".join("first build" if each.code is ReasonCode.NEVER_BUILT else str(each) for each in entry.reasons)


def _plain_metadata(event: dg.AssetMaterialization) -> dict[str, Any]:
    return {key: item.value for key, item in event.metadata.items()}


def check_result_arguments(entry: Entry, check: CheckResult) -> dict[str, Any]:
    """Return the arguments for an `AssetCheckResult` in a run, or for an `AssetCheckEvaluation` outside of one."""
    metadata: dict[str, Any] = {"failing_rows": check.failing_rows}
    if check.sample:
        schema = dg.TableSchema([dg.TableColumn(name, "text") for name in check.sample[0]])
        metadata["sample"] = dg.MetadataValue.table([dg.TableRecord(dict(row)) for row in check.sample], schema)
    description = f"{entry.error} {check.detail}" if check.aborts else check.detail
    return {
        "asset_key": asset_key(entry.dataset),
        "check_name": check.name,
        "passed": check.passed,
        "severity": dg.AssetCheckSeverity.ERROR if check.severity == "abort" else dg.AssetCheckSeverity.WARN,
        "description": description or None,
        "metadata": metadata,
    }
