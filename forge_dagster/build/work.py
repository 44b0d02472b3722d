"""What a build has to do for one node, and how much data that involves."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from forge_dagster.core.reasons import Reason
from forge_dagster.pipeline import staleness
from forge_dagster.pipeline.landing_file import LandingFile
from forge_dagster.pipeline.manifest import Node
from forge_dagster.store.ledger.ledger import Head


class Work(NamedTuple):
    """A node that has to be built, and why."""

    node: Node
    reasons: Sequence[Reason]
    #: The new landing files, for a node that takes deliveries.
    pending: Sequence[LandingFile]
    #: Whether to compute its tables anew, even if they could be updated.
    full: bool


class WorkSize(NamedTuple):
    """The size of the files that a step may read, and of the part of them that it has to process, in bytes."""

    inputs: int
    to_process: int


def estimate_size(work: Work, head: Head, root: Path) -> WorkSize:
    """Return the size of some work from the ledger and the landing files. An update processes only what has changed."""
    node, landed = work.node, 0
    for file in work.pending:
        with suppress(OSError):
            landed += (root / file.path).stat().st_size
    pins = {} if work.full or staleness.code_changes(node, head) else head.in_force[node.name].inputs
    inputs = to_process = landed
    for table in node.inputs:
        if (state := head.states.get(table)) is None:
            continue
        stored = state.view.tables.values() if state.view else [state]
        size = sum(file.size for each in stored for file in each.files)
        inputs += size
        last_version = pins[table].version if table in pins else None
        if state.version == last_version:
            continue
        if state.change and state.change.since == last_version:
            size = min(size, size * (state.change.added + state.change.removed) // max(state.rows, 1))
        to_process += size
    return WorkSize(inputs, to_process)
