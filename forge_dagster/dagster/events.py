"""The ledger's entries as Dagster events. They look the same whichever side ran the build.

A new state of a partitioned dataset is a series of events, one for each changed partition. Only the last has the full
metadata. The others are small, and say how far the series has got. So the asset's latest event tells what Dagster
lacks, and any tick or run can finish a series that another began.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import dagster as dg

from forge_dagster.build.compiler import CompiledProject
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

_STATE, _CODE, _PARTITIONING = "forge/state", "dagster/code_version", "forge/partitioning"
#: On all but the last event of a series: the state that the changes are counted from, and the event's number.
_SINCE, _POSITION = "forge/changed_since", "forge/position"
_PARTITION_ROWS = "dagster/partition_row_count"
#: Dagster adds dynamic partitions in one SQL statement, which takes only so many values.
_KEYS_AT_ONCE = 500


@dataclass(frozen=True)
class _Series:
    """The partitions that changed between two states, of which Dagster has been `sent` the first few."""

    since: TableState | None
    state: TableState
    partitions: PartitionChanges
    sent: int


@dataclass(frozen=True)
class DatasetEvents:
    """A dataset's published state, beside what Dagster has seen of it. `run` and `entry` are those that it credits.

    `sent` is what a sensor's cursor knows of an unfinished series, in the form that `progress_after` gives.
    """

    instance: dg.DagsterInstance
    store: Store
    compiled: CompiledProject
    head: Head
    run: Run
    entry: Entry
    sent: Mapping[str, int] = field(default_factory=dict)

    @property
    def state(self) -> TableState:
        return self.head.states[self.entry.dataset]

    @cached_property
    def _shown(self) -> dict[str, Any]:
        event = self.instance.get_latest_materialization_event(asset_key(self.entry.dataset))
        latest = event.asset_materialization if event else None
        return {key: item.value for key, item in latest.metadata.items()} if latest else {}

    @property
    def _partitioning(self) -> dict[str, str]:
        step = self.compiled.steps.get(self.entry.dataset)
        spec = step.spec.partition_by if step else None
        return {_PARTITIONING: f"every {spec.every} of {spec.column} from {spec.start}"} if spec else {}

    @property
    def _same_partitioning(self) -> bool:
        return self._shown.get(_PARTITIONING) == self._partitioning.get(_PARTITIONING)

    @property
    def is_unreported(self) -> bool:
        shown = self._shown.get(_STATE), self._shown.get("forge/made_from")
        return shown != (self.state.id, self._made_from) or not self._same_partitioning or _POSITION in self._shown

    @property
    def _code(self) -> str:
        return code_version(self.head.in_force[self.entry.dataset].code)

    @property
    def _made_from(self) -> str:
        return digest(self._code, sorted(self.head.in_force[self.entry.dataset].inputs.items()))[:12]

    @cached_property
    def _provenance(self) -> dict[str, str]:
        """Without it Dagster goes by the order of events, as it must where an input has partitions."""
        node = self.compiled.manifest.nodes.get(self.entry.dataset)
        inputs = list(asset_inputs(self.compiled.manifest, node)) if node else []
        if any(name not in self.head.states or partitions_definition(self.compiled, name) for name in inputs):
            return {}
        pins = self.head.in_force[self.entry.dataset].inputs
        tags = {_CODE: self._code}
        for name in inputs:
            key = asset_key(name).to_user_string()
            tags[f"dagster/input_data_version/{key}"] = pins.get(name, self.head.states[name]).version
            tags[f"dagster/input_event_pointer/{key}"] = "NULL"
        return tags

    @cached_property
    def _unfinished(self) -> _Series | None:
        """The series that Dagster has seen only the beginning of."""
        state = self._shown_state(_STATE)
        if state is None or _POSITION not in self._shown:
            return None
        return self._series(self._shown_state(_SINCE), state, self._shown[_POSITION])

    @cached_property
    def _current(self) -> _Series:
        """The series that leads to the published state."""
        if self._unfinished and self._unfinished.state.id == self.state.id:
            return self._unfinished
        return self._series(self._shown_state(_STATE), self.state, 0)

    def _shown_state(self, key: str) -> TableState | None:
        return self.store.ledger.find_state(self._shown.get(key, "")) if self._same_partitioning else None

    def _series(self, since: TableState | None, state: TableState, sent: int) -> _Series:
        name = _series_name(since.id if since else "", state.id, self._partitioning.get(_PARTITIONING))
        sent = max(sent, self.sent.get(name, 0))
        return _Series(
            since, state, partition_changes(self.store, self.compiled, self.entry.dataset, since, state), sent
        )

    def partition_metadata(self, partition: str, is_last: bool) -> dict[str, Any]:
        rows = {_PARTITION_ROWS: self._current.partitions.rows.get(partition, 0)}
        return (self.metadata if is_last else self._brief_metadata) | rows

    @property
    def _brief_metadata(self) -> dict[str, Any]:
        """The part of `metadata` by which the state is recognised later."""
        return {
            "dagster/row_count": self.state.rows,
            **self._partitioning,
            "forge/run": self.run.id,
            "forge/made_from": self._made_from,
            _STATE: self.state.id,
        }

    @property
    def metadata(self) -> dict[str, Any]:
        run, entry = self.run, self.entry
        return {
            **self._brief_metadata,
            **column_metadata(self.compiled, entry.dataset, self.state.columns),
            "reason": entry.reason,
            **({"mode": entry.mode} if entry.mode else {}),
            **({"commit": run.commit + (" with uncommitted changes" if run.dirty else "")} if run.commit else {}),
            **({"branch": self.store.branch} if self.store.branch else {}),
            **({"warnings": "\n".join(entry.warnings)} if entry.warnings else {}),
            **identity_metadata(self.store.ledger, self.state),
        }

    def changed_partition_events(self, but: Collection[str] = ()) -> Iterator[dg.AssetMaterialization]:
        """A small event for each changed partition that Dagster lacks. The caller ends the series with `metadata`.

        An unfinished series of an earlier state comes first.
        """
        if self._unfinished and self._unfinished is not self._current:
            yield from self._small_events(self._unfinished, ())
        yield from self._small_events(self._current, but)

    def events(self) -> Iterator[dg.AssetMaterialization]:
        """The whole series, for a build that did not run as this asset's step."""
        changed = self._current.partitions.changed
        last = changed[-1:] if len(changed) > self._current.sent else []
        yield from self.changed_partition_events(but=last)
        register_partitions(self.instance, self.compiled, self.entry.dataset, last)
        yield from self.range_events(last) if last else [self._event(self.state, None, self.metadata)]

    def range_events(self, partitions: Sequence[str]) -> Iterator[dg.AssetMaterialization]:
        """An event for each of these partitions, changed or not. The last ends the series."""
        for key in partitions:
            yield self._event(self.state, key, self.partition_metadata(key, is_last=key == partitions[-1]))

    def _small_events(self, series: _Series, but: Collection[str]) -> Iterator[dg.AssetMaterialization]:
        changed = series.partitions.changed
        common = {**self._partitioning, _STATE: series.state.id, _SINCE: series.since.id if series.since else ""}
        for index in range(series.sent, len(changed)):
            if (index - series.sent) % _KEYS_AT_ONCE == 0:
                register_partitions(
                    self.instance, self.compiled, self.entry.dataset, changed[index : index + _KEYS_AT_ONCE]
                )
            if (key := changed[index]) not in but:
                own = {_PARTITION_ROWS: series.partitions.rows.get(key, 0), _POSITION: index + 1}
                yield self._event(series.state, key, own | common)

    def _event(self, state: TableState, partition: str | None, metadata: dict[str, Any]) -> dg.AssetMaterialization:
        tags = {"dagster/data_version": state.version, "dagster/data_version_is_user_provided": "true"}
        if state.id == self.state.id:
            tags |= self._provenance
        return dg.AssetMaterialization(asset_key(self.entry.dataset), metadata=metadata, partition=partition, tags=tags)


def progress_after(event: dg.AssetMaterialization) -> dict[str, int]:
    """The name of the event's series, with the number of events sent. Empty if the event ends its series."""
    metadata: dict[str, Any] = {key: item.value for key, item in event.metadata.items()}
    if _POSITION not in metadata:
        return {}
    return {_series_name(metadata[_SINCE], metadata[_STATE], metadata.get(_PARTITIONING)): metadata[_POSITION]}


def _series_name(since: str, state: str, partitioning: str | None) -> str:
    return digest(since, state, partitioning)[:12]


def check_result_arguments(entry: Entry, check: CheckResult) -> dict[str, Any]:
    """The arguments that a check's result and its evaluation share."""
    details: dict[str, Any] = {"failing_rows": check.failing_rows}
    if check.sample:
        schema = dg.TableSchema([dg.TableColumn(name, "text") for name in check.sample[0]])
        details["sample"] = dg.MetadataValue.table([dg.TableRecord(dict(row)) for row in check.sample], schema)
    return {
        "asset_key": asset_key(entry.dataset),
        "check_name": check.name,
        "passed": check.passed,
        "severity": dg.AssetCheckSeverity.ERROR if check.severity == "abort" else dg.AssetCheckSeverity.WARN,
        "description": f"{entry.error} {check.detail}" if check.aborts else check.detail or None,
        "metadata": details,
    }
