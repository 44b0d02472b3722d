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
    """Return the cause for each stale step that cannot be built incrementally although its code is unchanged.

    Causes that lie in the data, such as the size of a change, show only in the build.
    """
    compiled = workspace.compile()
    stale = [status.node for status in statuses.values() if status.status == "stale"]
    will_change = {table for node in stale for table in node.tables}
    always = compiled.config.engine.always_incremental
    causes = {}
    with Engine(workspace.store.warehouse) as engine:
        for node in stale:
            has_inputs = all(table in head.states for table in node.inputs)
            if node.name not in compiled.steps or code_changes(node, head) or not has_inputs:
                continue
            # Only versions are compared, so the empty version makes an input count as changed.
            previous_inputs = {
                table: replace(head.states[table], version="" if table in will_change else pin.version)
                for table, pin in head.in_force[node.name].inputs.items()
                if table in node.inputs
            }
            context = BuildContext(engine, workspace.store, head.states, previous_inputs, always_incremental=always)
            try:
                with engine.scratch():
                    compiled.steps[node.name].require_incremental(context)
            except NotIncrementalError as obstacle:
                causes[node.name] = str(obstacle)
    return causes
