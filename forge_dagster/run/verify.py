"""`forge verify`: are the stored files whole, and does a full build give the rows that are published?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from forge_dagster.datatypes import TEXT
from forge_dagster.engine import changes
from forge_dagster.engine.comparison import unmatched
from forge_dagster.engine.session import Engine
from forge_dagster.errors import ForgeError
from forge_dagster.lineage.markings import Markings
from forge_dagster.plan.outline import Node
from forge_dagster.plan.staleness import code_changes
from forge_dagster.quoting import idents
from forge_dagster.run.discretion import Sample, masked_sample, reported_error
from forge_dagster.run.workspace import Workspace
from forge_dagster.steps.work import Work
from forge_dagster.store.integrity import BadFile, bad_files
from forge_dagster.tables import TableState, is_private

_SAMPLE_ROWS = 10


@dataclass(frozen=True)
class Verification:
    """`missing` counts the rows that only a full build gives, and `unexpected` those that are only published."""

    name: str
    status: Literal["equal", "differs", "failed", "skipped"]
    reason: str = ""
    missing: int = 0
    unexpected: int = 0
    sample: list[dict[str, str | None]] = field(default_factory=list)


@dataclass(frozen=True)
class VerifyReport:
    datasets: tuple[Verification, ...]
    files: tuple[BadFile, ...]

    @property
    def ok(self) -> bool:
        return not self.files and all(dataset.status in ("equal", "skipped") for dataset in self.datasets)


def verify(workspace: Workspace, names: Sequence[str], progress: Callable[[str], None]) -> VerifyReport:
    """Each dataset is computed from the input states that it was built on, so a stale one can be verified too."""
    plan, store = workspace.compile(), workspace.store
    wanted, head = plan.outline.with_records(plan.outline.named(names)) or plan.steps, store.ledger.head()
    progress("checking the stored files")
    with_helpers = [*wanted, *filter(None, (plan.outline.nodes[name].helper for name in wanted))]
    files = tuple(
        bad_files(store, {t for name in with_helpers for t in plan.outline.nodes[name].tables} if names else None)
    )
    results = []
    with Engine(store.warehouse, plan.engine_options) as engine:
        for node in (node for node in plan.outline.nodes.values() if node.name in wanted and node.kind != "raw"):
            if reasons := code_changes(node, head):
                results += [] if node.serves else [Verification(node.name, "skipped", "; ".join(reasons))]
                continue
            progress(f"verifying {node.dataset}")
            try:
                with engine.scratch():
                    engine.staging = engine.temporary_folder()
                    inputs = {
                        table: store.ledger.state(pin.state) for table, pin in head.in_force[node.name].inputs.items()
                    }
                    # Arrivals, last accepted values and withdrawals are stored, and no input has them.
                    own = {
                        table: head.states[table]
                        for table in node.tables
                        if node.kind in ("records", "object", "source")
                    }
                    tables = plan.steps[node.name].stage(Work(engine, store, inputs | own, replays=True)).tables
                    compared = [_compare(engine, table, head.states[table], state) for table, state in tables.items()]
                compared = [replace(each, sample=_masked(plan.secrets, node, each)) for each in compared]
                results += [each for each in compared if each.name == node.dataset or each.status != "equal"]
            except ForgeError as error:
                reason = reported_error(error, plan, node, f"forge build {node.dataset} --full --unmask")
                results.append(Verification(node.name, "failed", reason))
    return VerifyReport(tuple(results), files)


def _masked(secrets: Markings, node: Node, result: Verification) -> Sample:
    """The columns of a private table have no lineage, so none is shown where the type has anything marked."""
    if is_private(result.name):
        return [] if secrets.in_table(node.dataset) else result.sample
    return masked_sample(secrets, result.name, result.sample)


def _compare(engine: Engine, name: str, published: TableState, full: TableState) -> Verification:
    texts = [[(column, type_ == TEXT) for column, type_ in state.columns.items()] for state in (published, full)]
    if texts[0] != texts[1] and (published.rows or full.rows):
        return Verification(name, "differs", "a full build has other columns or types")
    if not published.rows and not full.rows:
        return Verification(name, "equal")
    exact = f"FROM {engine.table(changes.difference(engine.scan(published), engine.scan(full), full.columns))}"
    missing, unexpected = unmatched(engine, exact, published.columns)
    counts = engine.count(missing), engine.count(unexpected)
    if not any(counts):
        return Verification(name, "equal", f"floats within {changes.TOLERANCE:g}" if engine.exists(exact) else "")
    labelled = f"SELECT 'missing' AS _row, * FROM ({missing}) UNION ALL SELECT 'unexpected', * FROM ({unexpected})"
    sample = engine.sample(f"FROM ({labelled}) ORDER BY {idents(published.columns)}, 1", _SAMPLE_ROWS)
    return Verification(name, "differs", "", *counts, sample)
