"""The ledger's entries as Dagster events. They look the same whichever side ran the build."""

from typing import Any

import dagster as dg

from forge_dagster.dagster.specs import asset_key, code_version, table_schema
from forge_dagster.store.records import CheckResult, Entry, Run
from forge_dagster.tables import TableState

_STATE = "forge/state"


def is_shown(instance: dg.DagsterInstance, name: str, state: TableState) -> bool:
    """Whether Dagster's latest materialisation of a dataset is this state."""
    event = instance.get_latest_materialization_event(asset_key(name))
    shown = event and event.asset_materialization and event.asset_materialization.metadata.get(_STATE)
    return bool(shown and shown.value == state.id)


def metadata(run: Run, entry: Entry, state: TableState) -> dict[str, Any]:
    return {
        "dagster/row_count": state.rows,
        "dagster/column_schema": table_schema(state.columns),
        "reason": entry.reason,
        **({"mode": entry.mode} if entry.mode else {}),
        **({"commit": run.commit + (" with uncommitted changes" if run.dirty else "")} if run.commit else {}),
        **({"warnings": "\n".join(entry.warnings)} if entry.warnings else {}),
        "forge/run": run.id,
        _STATE: state.id,
    }


def materialization(run: Run, entry: Entry, state: TableState) -> dg.AssetMaterialization:
    """For a build that did not run as this asset's step."""
    tags = {
        "dagster/data_version": state.version,
        "dagster/data_version_is_user_provided": "true",
        "dagster/code_version": code_version(entry.code),
    }
    return dg.AssetMaterialization(asset_key(entry.dataset), metadata=metadata(run, entry, state), tags=tags)


def verdict(entry: Entry, check: CheckResult) -> dict[str, Any]:
    """The arguments that a check's result and its evaluation share."""
    details: dict[str, Any] = {"failing_rows": check.failing_rows}
    if check.sample:
        schema = table_schema(dict.fromkeys(check.sample[0], "text"))
        details["sample"] = dg.MetadataValue.table([dg.TableRecord(dict(row)) for row in check.sample], schema)
    return {
        "asset_key": asset_key(entry.dataset),
        "check_name": check.name,
        "passed": check.passed,
        "severity": dg.AssetCheckSeverity.ERROR if check.severity == "abort" else dg.AssetCheckSeverity.WARN,
        "description": f"{entry.error} {check.detail}" if check.aborts else check.detail or None,
        "metadata": details,
    }
