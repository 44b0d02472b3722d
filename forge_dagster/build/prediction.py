"""Tells which stale datasets will be built in full, and why, without computing any rows."""

from collections.abc import Mapping
from dataclasses import replace

from forge_dagster.build.workspace import Workspace
from forge_dagster.core.errors import NotIncrementalError
from forge_dagster.pipeline.context import BuildContext
from forge_dagster.pipeline.staleness import NodeStatus, code_changes
from forge_dagster.sql.engine import Engine
from forge_dagster.store.ledger.ledger import Head


def predict_full_builds(workspace: Workspace, head: Head, statuses: Mapping[str, NodeStatus]) -> dict[str, str]:
    """Changed code needs no further cause. The size of a change, or a tie in the data, only shows in the build."""
    compiled, causes = workspace.compile(), {}
    stale = [node_status.node for node_status in statuses.values() if node_status.status == "stale"]
    moving = {table for node in stale for table in node.tables}
    with Engine(workspace.store.warehouse) as engine:
        for node in stale:
            if (
                node.name not in compiled.steps
                or code_changes(node, head)
                or not head.states.keys() >= set(node.inputs)
            ):
                continue
            pins = head.in_force[node.name].inputs
            since = {
                t: replace(head.states[t], version="" if t in moving else pin.version)
                for t, pin in pins.items()
                if t in node.inputs
            }
            try:
                with engine.scratch():
                    compiled.steps[node.name].require_incremental(
                        BuildContext(engine, workspace.store, head.states, since)
                    )
            except NotIncrementalError as obstacle:
                causes[node.name] = str(obstacle)
    return causes
