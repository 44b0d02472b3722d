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
from forge_dagster.core.tables import TableState
from forge_dagster.dagster.columns import column_metadata
from forge_dagster.dagster.matching import identity_metadata
from forge_dagster.dagster.names import asset_key, code_version
from forge_dagster.dagster.partitions import (
    PartitionChanges,
    partition_changes,
    partitions_definition,
    register_partitions,
)
from forge_dagster.dagster.specs import asset_inputs
from forge_dagster.store.ledger.ledger import Head
from forge_dagster.store.records import CheckResult, Entry, Run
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
#: Dagster adds dynamic partitions in one SQL statement, which takes only so many values.
_KEYS_PER_STATEMENT = 500


@dataclass(frozen=True)
class _Series:
    """The partitions that changed between two states of a dataset."""

    since: TableState | None
    state: TableState
    partitions: PartitionChanges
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
    #: What the sensor's cursor knows of an unfinished series, as `progress_after` returned it.
    sent: Mapping[str, int] = field(default_factory=dict)

    @property
    def state(self) -> TableState:
        return self.head.states[self.entry.dataset]

    @property
    def is_unreported(self) -> bool:
        """Whether Dagster's latest event shows something other than the published state, or only a part of it."""
        reported = self._reported_metadata
        return (
            reported.get(_STATE) != self.state.id
            or reported.get(_MADE_FROM) != self._made_from
            or not self._has_same_partitioning
            or _POSITION in reported
        )

    @property
    def metadata(self) -> dict[str, Any]:
        """The full metadata of the published state."""
        run, entry = self.run, self.entry
        metadata = self._brief_metadata | column_metadata(self.compiled, entry.dataset, self.state.columns)
        metadata["reason"] = entry.reason
        if entry.mode:
            metadata["mode"] = entry.mode
        if run.commit:
            metadata["commit"] = f"{run.commit} with uncommitted changes" if run.dirty else run.commit
        if self.store.branch:
            metadata["branch"] = self.store.branch
        if entry.warnings:
            metadata["warnings"] = "\n".join(entry.warnings)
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
        register_partitions(self.instance, self.compiled, self.entry.dataset, last)
        if last:
            yield from self.range_events(last)
        else:
            yield self._event(self.state, None, self.metadata)

    def changed_partition_events(self, skip: Collection[str] = ()) -> Iterator[dg.AssetMaterialization]:
        """Yield a small event for each changed partition that Dagster lacks. The caller has to end the series.

        The rest of an unfinished series for an earlier state comes first.
        """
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
        step = self.compiled.steps.get(self.entry.dataset)
        if step is None or (spec := step.spec.partition_by) is None:
            return {}
        return {_PARTITIONING: f"every {spec.every} of {spec.column} from {spec.start}"}

    @property
    def _brief_metadata(self) -> dict[str, Any]:
        """The part of `metadata` by which the state is recognised later."""
        return {
            "dagster/row_count": self.state.rows,
            **self._partitioning_metadata,
            "forge/run": self.run.id,
            _MADE_FROM: self._made_from,
            _STATE: self.state.id,
        }

    @cached_property
    def _provenance_tags(self) -> dict[str, str]:
        """The versions of the code and the inputs, by which Dagster shows an asset as stale.

        Without these tags Dagster goes by the order of events, as it has to if an input has partitions.
        """
        node = self.compiled.manifest.nodes.get(self.entry.dataset)
        inputs = list(asset_inputs(self.compiled.manifest, node)) if node else []
        if any(name not in self.head.states or partitions_definition(self.compiled, name) for name in inputs):
            return {}
        tags = {"dagster/code_version": code_version(self._published.code)}
        for name in inputs:
            key = asset_key(name).to_user_string()
            version = self._published.inputs.get(name, self.head.states[name]).version
            tags[f"dagster/input_data_version/{key}"] = version
            tags[f"dagster/input_event_pointer/{key}"] = "NULL"
        return tags

    # What Dagster has seen

    @cached_property
    def _reported_metadata(self) -> dict[str, Any]:
        """The metadata of the asset's latest materialization."""
        event = self.instance.get_latest_materialization_event(asset_key(self.entry.dataset))
        if event is None or event.asset_materialization is None:
            return {}
        return _plain_metadata(event.asset_materialization)

    @property
    def _has_same_partitioning(self) -> bool:
        return self._reported_metadata.get(_PARTITIONING) == self._partitioning_metadata.get(_PARTITIONING)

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
        return self._series(self._reported_state(_CHANGED_SINCE), state, sent=self._reported_metadata[_POSITION])

    @cached_property
    def _current_series(self) -> _Series:
        """The series that leads to the published state."""
        if self._unfinished_series and self._unfinished_series.state.id == self.state.id:
            return self._unfinished_series
        return self._series(self._reported_state(_STATE), self.state, sent=0)

    def _series(self, since: TableState | None, state: TableState, sent: int) -> _Series:
        """Return a series. The cursor may know of more sent events than Dagster has stored so far."""
        name = _series_name(since.id if since else "", state.id, self._partitioning_metadata.get(_PARTITIONING))
        changes = partition_changes(self.store, self.compiled, self.entry.dataset, since, state)
        return _Series(since, state, changes, max(sent, self.sent.get(name, 0)))

    def _small_events(self, series: _Series, skip: Collection[str]) -> Iterator[dg.AssetMaterialization]:
        changed = series.partitions.changed
        series_metadata = {
            **self._partitioning_metadata,
            _STATE: series.state.id,
            _CHANGED_SINCE: series.since.id if series.since else "",
        }
        for start in range(series.sent, len(changed), _KEYS_PER_STATEMENT):
            keys = changed[start : start + _KEYS_PER_STATEMENT]
            register_partitions(self.instance, self.compiled, self.entry.dataset, keys)
            for position, key in enumerate(keys, start + 1):
                if key not in skip:
                    metadata = {_PARTITION_ROWS: series.partitions.rows.get(key, 0), _POSITION: position}
                    yield self._event(series.state, key, metadata | series_metadata)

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
    name = _series_name(metadata[_CHANGED_SINCE], metadata[_STATE], metadata.get(_PARTITIONING))
    return {name: metadata[_POSITION]}


def _series_name(since: str, state: str, partitioning: str | None) -> str:
    return digest(since, state, partitioning)[:12]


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
