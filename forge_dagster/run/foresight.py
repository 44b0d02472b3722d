"""Tells which stale datasets will be built in full, and why, without computing any rows."""

from collections.abc import Mapping
from dataclasses import replace

from forge_dagster.engine.session import Engine
from forge_dagster.incremental.relation import NotIncrementalError
from forge_dagster.plan.staleness import Standing, code_changes
from forge_dagster.run.workspace import Workspace
from forge_dagster.steps.work import Work
from forge_dagster.store.ledger import Head


def full_build_causes(workspace: Workspace, head: Head, standings: Mapping[str, Standing]) -> dict[str, str]:
    """Changed code needs no further cause. The size of a change, or a tie in the data, only shows in the build."""
    plan, causes = workspace.compile(), {}
    stale = [standing.node for standing in standings.values() if standing.status == "stale"]
    moving = {table for node in stale for table in node.tables}
    with Engine(workspace.store.warehouse) as engine:
        for node in stale:
            if node.name not in plan.steps or code_changes(node, head) or not head.states.keys() >= set(node.inputs):
                continue
            pins = head.in_force[node.name].inputs
            since = {
                t: replace(head.states[t], version="" if t in moving else pin.version)
                for t, pin in pins.items()
                if t in node.inputs
            }
            try:
                with engine.scratch():
                    plan.steps[node.name].foresee(Work(engine, workspace.store, head.states, since))
            except NotIncrementalError as obstacle:
                causes[node.name] = str(obstacle)
    return causes
