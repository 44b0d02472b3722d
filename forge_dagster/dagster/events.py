"""The ledger's entries as Dagster events. They look the same whichever side ran the build."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dagster as dg

from forge_dagster.compiler.plan import Plan
from forge_dagster.dagster.columns import column_metadata
from forge_dagster.dagster.matching import identity_metadata
from forge_dagster.dagster.names import asset_key, code_version
from forge_dagster.dagster.partitions import Partitions, partitions_of, partitions_since
from forge_dagster.dagster.specs import asset_inputs
from forge_dagster.digest import digest
from forge_dagster.store.ledger import Head
from forge_dagster.store.records import CheckResult, Entry, Run
from forge_dagster.store.store import Store
from forge_dagster.tables import TableState

_STATE, _CODE, _PARTITIONING = "forge/state", "dagster/code_version", "forge/partitioning"
PARTITION_ROWS = "dagster/partition_row_count"


@dataclass(frozen=True)
class Publication:
    """A dataset's published state, beside what Dagster has seen of it. `run` and `entry` are those that it credits."""

    instance: dg.DagsterInstance
    store: Store
    plan: Plan
    head: Head
    run: Run
    entry: Entry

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
        step = self.plan.steps.get(self.entry.dataset)
        spec = step.spec.partition_by if step else None
        return {_PARTITIONING: f"every {spec.every} of {spec.column} from {spec.start}"} if spec else {}

    @property
    def _same_partitioning(self) -> bool:
        return self._shown.get(_PARTITIONING) == self._partitioning.get(_PARTITIONING)

    @property
    def is_news(self) -> bool:
        shown = self._shown.get(_STATE), self._shown.get("forge/made_from")
        return shown != (self.state.id, self._made_from) or not self._same_partitioning

    @property
    def _code(self) -> str:
        return code_version(self.head.in_force[self.entry.dataset].code)

    @property
    def _made_from(self) -> str:
        return digest(self._code, sorted(self.head.in_force[self.entry.dataset].inputs.items()))[:12]

    @property
    def _provenance(self) -> dict[str, str]:
        """Without it Dagster goes by the order of events, as it must where an input has partitions."""
        node = self.plan.outline.nodes.get(self.entry.dataset)
        inputs = list(asset_inputs(self.plan.outline, node)) if node else []
        if any(name not in self.head.states or partitions_of(self.plan, name) for name in inputs):
            return {}
        pins = self.head.in_force[self.entry.dataset].inputs
        tags = {_CODE: self._code}
        for name in inputs:
            key = asset_key(name).to_user_string()
            tags[f"dagster/input_data_version/{key}"] = pins.get(name, self.head.states[name]).version
            tags[f"dagster/input_event_pointer/{key}"] = "NULL"
        return tags

    @cached_property
    def partitions(self) -> Partitions:
        since = self.store.ledger.find_state(self._shown.get(_STATE, "")) if self._same_partitioning else None
        return partitions_since(self.instance, self.store, self.plan, self.entry.dataset, since, self.state)

    @property
    def metadata(self) -> dict[str, Any]:
        run, entry = self.run, self.entry
        return {
            "dagster/row_count": self.state.rows,
            **column_metadata(self.plan, entry.dataset, self.state.columns),
            "reason": entry.reason,
            **({"mode": entry.mode} if entry.mode else {}),
            **({"commit": run.commit + (" with uncommitted changes" if run.dirty else "")} if run.commit else {}),
            **({"branch": self.store.branch} if self.store.branch else {}),
            **({"warnings": "\n".join(entry.warnings)} if entry.warnings else {}),
            **self._partitioning,
            **identity_metadata(self.store.ledger, self.state),
            "forge/run": run.id,
            "forge/made_from": self._made_from,
            _STATE: self.state.id,
        }

    def of_partitions(self, but: Collection[str] = ()) -> list[dg.AssetMaterialization]:
        """One event for each partition that has changed since Dagster last saw the dataset."""
        return [self._event(key) for key in self.partitions.changed if key not in but]

    def events(self) -> list[dg.AssetMaterialization]:
        """For a build that did not run as this asset's step."""
        return self.of_partitions() or [self._event(None)]

    def _event(self, partition: str | None) -> dg.AssetMaterialization:
        tags = {
            "dagster/data_version": self.state.version,
            "dagster/data_version_is_user_provided": "true",
            **self._provenance,
        }
        rows = {} if partition is None else {PARTITION_ROWS: self.partitions.rows.get(partition, 0)}
        return dg.AssetMaterialization(
            asset_key(self.entry.dataset), metadata=self.metadata | rows, partition=partition, tags=tags
        )


def verdict(entry: Entry, check: CheckResult) -> dict[str, Any]:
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
