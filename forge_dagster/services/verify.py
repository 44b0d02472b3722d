"""`forge verify`: are the stored files whole, and does a full build give the rows that are published?"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from forge_dagster.build.redaction import mask_sample, redact_step_error
from forge_dagster.build.workspace import Workspace
from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import ForgeError
from forge_dagster.core.quoting import idents
from forge_dagster.core.reasons import describe
from forge_dagster.core.table_names import is_private
from forge_dagster.core.tables import TableState
from forge_dagster.expectations.base import Sample
from forge_dagster.lineage.markings import Markings
from forge_dagster.pipeline.context import BuildContext
from forge_dagster.pipeline.manifest import Node
from forge_dagster.pipeline.staleness import code_changes
from forge_dagster.services.results import DatasetVerification, VerifyReport
from forge_dagster.sql import changes
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.value_comparison import added_and_removed_rows
from forge_dagster.store.integrity import find_bad_files

_SAMPLE_ROWS = 10


def verify(workspace: Workspace, names: Sequence[str], progress: Callable[[str], None]) -> VerifyReport:
    """Each dataset is computed from the input states that it was built on, so a stale one can be verified too."""
    compiled, store = workspace.compile(), workspace.store
    wanted, head = (
        compiled.manifest.with_records(compiled.manifest.resolve_names(names)) or compiled.steps,
        store.ledger.head(),
    )
    progress("checking the stored files")
    with_helpers = [*wanted, *filter(None, (compiled.manifest.nodes[name].helper for name in wanted))]
    files = tuple(
        find_bad_files(
            store, {t for name in with_helpers for t in compiled.manifest.nodes[name].tables} if names else None
        )
    )
    results = []
    with Engine(store.warehouse, compiled.engine_options) as engine:
        for node in (
            node for node in compiled.manifest.nodes.values() if node.name in wanted and not node.takes_deliveries
        ):
            if reasons := code_changes(node, head):
                results += [] if node.helper_for else [DatasetVerification(node.name, "skipped", describe(reasons))]
                continue
            progress(f"verifying {node.dataset}")
            try:
                with engine.scratch():
                    engine.staging_prefix = engine.temporary_folder()
                    inputs = {
                        table: store.ledger.state(pin.state) for table, pin in head.in_force[node.name].inputs.items()
                    }
                    # Arrivals, last accepted values and withdrawals are stored, and no input has them.
                    own = {
                        table: head.states[table] for table in node.tables if compiled.steps[node.name].needs_own_tables
                    }
                    tables = (
                        compiled.steps[node.name]
                        .stage_locally(BuildContext(engine, store, inputs | own, is_replay=True))
                        .tables
                    )
                    compared = [_compare(engine, table, head.states[table], state) for table, state in tables.items()]
                compared = [replace(each, sample=_masked(compiled.masked_columns, node, each)) for each in compared]
                results += [each for each in compared if each.name == node.dataset or each.status != "equal"]
            except ForgeError as error:
                reason = str(redact_step_error(error, compiled, node, f"forge build {node.dataset} --full --unmask"))
                results.append(DatasetVerification(node.name, "failed", reason))
    return VerifyReport(tuple(results), files)


def _masked(masked_columns: Markings, node: Node, result: DatasetVerification) -> Sample:
    """The columns of a private table have no lineage, so none is shown where the type has anything marked."""
    if is_private(result.name):
        return [] if masked_columns.in_table(node.dataset) else result.sample
    return mask_sample(masked_columns, result.name, result.sample)


def _compare(engine: Engine, name: str, published: TableState, full: TableState) -> DatasetVerification:
    texts = [[(column, type_ == TEXT) for column, type_ in state.columns.items()] for state in (published, full)]
    if texts[0] != texts[1] and (published.rows or full.rows):
        return DatasetVerification(name, "differs", "a full build has other columns or types")
    if not published.rows and not full.rows:
        return DatasetVerification(name, "equal")
    exact = (
        f"FROM {engine.materialize(changes.difference_sql(engine.scan(published), engine.scan(full), full.columns))}"
    )
    missing, unexpected = added_and_removed_rows(engine, exact, published.columns)
    counts = engine.count(missing), engine.count(unexpected)
    if not any(counts):
        return DatasetVerification(
            name, "equal", f"floats within {changes.RELATIVE_TOLERANCE:g}" if engine.exists(exact) else ""
        )
    labelled = f"SELECT 'missing' AS _row, * FROM ({missing}) UNION ALL SELECT 'unexpected', * FROM ({unexpected})"
    sample = engine.sample(f"FROM ({labelled}) ORDER BY {idents(published.columns)}, 1", _SAMPLE_ROWS)
    return DatasetVerification(name, "differs", "", *counts, sample)
