"""`forge verify`: checks that the stored files are whole, and that a full build gives the published rows.

Each dataset is computed from the input states that it was built on, so a stale one can be verified too.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from datetime import date

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.build.redaction import mask_sample, redact_step_error
from forge_dagster.build.workspace import Workspace
from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import ForgeError
from forge_dagster.core.quoting import idents
from forge_dagster.core.reasons import describe
from forge_dagster.core.table_names import is_private
from forge_dagster.core.tables import States, TableState
from forge_dagster.pipeline.context import BuildContext
from forge_dagster.pipeline.manifest import Manifest, Node
from forge_dagster.pipeline.selection import select
from forge_dagster.pipeline.staleness import code_changes
from forge_dagster.pipeline.step import Transform
from forge_dagster.pipeline.today import TODAY_CODE
from forge_dagster.services.results import DatasetVerification, VerifyReport
from forge_dagster.sql import changes
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.value_comparison import added_and_removed_rows
from forge_dagster.store.catalog_tables import catalog_tables
from forge_dagster.store.integrity import find_bad_files
from forge_dagster.store.ledger.ledger import Head
from forge_dagster.store.readers import reading
from forge_dagster.store.store import Store

_SAMPLE_ROWS = 10


def verify(
    workspace: Workspace, names: Sequence[str], exclude: Sequence[str], progress: Callable[[str], None]
) -> VerifyReport:
    """Verify the named datasets, or all. Nothing is changed."""
    with reading(workspace.store):
        return _verify(workspace, names, exclude, progress)


def _verify(
    workspace: Workspace, names: Sequence[str], exclude: Sequence[str], progress: Callable[[str], None]
) -> VerifyReport:
    compiled = workspace.compile()
    manifest = compiled.manifest
    store = workspace.store
    selected = manifest.with_records(select(manifest, names or None, exclude))
    head = store.ledger.head()

    progress("checking the stored files")
    bad_files = tuple(find_bad_files(store, _tables_of(manifest, selected) if names or exclude else None))

    results = []
    with Engine(store.warehouse, compiled.engine_options) as engine:
        verifier = _Verifier(compiled, store, head, engine)
        for node in manifest.nodes.values():
            if node.name not in selected or node.takes_deliveries:
                continue
            if reasons := code_changes(_on_recorded_date(node, head), head):
                # Other code may rightly give other rows.
                if not node.helper_for:
                    results.append(DatasetVerification(node.name, "skipped", describe(reasons)))
                continue
            if head.states[node.name].view:
                results.append(DatasetVerification(node.name, "skipped", "a view stores no rows"))
                continue
            progress(f"verifying {node.dataset}")
            results += verifier.verify(node)
    return VerifyReport(tuple(results), bad_files)


def _on_recorded_date(node: Node, head: Head) -> Node:
    """Return a node with the `$today` of its last build, if both use one."""
    built = head.in_force[node.name].code if node.name in head.in_force else {}
    if TODAY_CODE in built and TODAY_CODE in node.code:
        return replace(node, code={**node.code, TODAY_CODE: built[TODAY_CODE]})
    return node


def _tables_of(manifest: Manifest, names: Collection[str]) -> set[str]:
    """Return the tables of some steps and of their helpers."""
    nodes = [manifest.nodes[name] for name in names]
    nodes += [manifest.nodes[node.helper] for node in nodes if node.helper]
    return {table for node in nodes for table in node.tables}


@dataclass(frozen=True)
class _Verifier:
    """Rebuilds steps in a temporary folder, and compares the result with the tables at `head`."""

    compiled: CompiledProject
    store: Store
    head: Head
    engine: Engine

    def verify(self, node: Node) -> list[DatasetVerification]:
        """Return the result for a step's dataset, and for any of its other tables that differs."""
        try:
            with self.engine.scratch():
                published, rebuilt = _with_identity_tables(self.head.states), _with_identity_tables(self._rebuild(node))
                results = [
                    _compare(self.engine, table, published[table], state)
                    for table, state in rebuilt.items()
                    # A type that FORGE 0.1 built has no identity table until the next build.
                    if table in published
                ]
        except ForgeError as error:
            problem = redact_step_error(error, self.compiled, node, f"forge build {node.dataset} --full --unmask")
            return [DatasetVerification(node.name, "failed", str(problem))]
        return [
            self._masked(node, result) for result in results if result.name == node.dataset or result.status != "equal"
        ]

    def _rebuild(self, node: Node) -> dict[str, TableState]:
        step = self.compiled.steps[node.name]
        entry = self.head.in_force[node.name]
        if isinstance(step, Transform) and step.run_date:
            step = step.on_date(date.fromisoformat(entry.code[TODAY_CODE]))
        states = {table: self.store.ledger.state(pin.state) for table, pin in entry.inputs.items()}
        if step.needs_own_tables:
            # Arrival times, last accepted values and withdrawals are stored only there. No input has them.
            states |= {table: self.head.states[table] for table in node.tables}
        self.engine.staging_prefix = self.engine.temporary_folder()
        return dict(step.stage_locally(BuildContext(self.engine, self.store, states, is_replay=True)).tables)

    def _masked(self, node: Node, result: DatasetVerification) -> DatasetVerification:
        masked_columns = self.compiled.masked_columns
        if not is_private(result.name):
            return replace(result, sample=mask_sample(masked_columns, result.name, result.sample))
        # The columns of a private table have no lineage, so none is shown if the dataset has anything marked.
        return replace(result, sample=[]) if masked_columns.in_table(node.dataset) else result


def _with_identity_tables(states: States) -> States:
    return {**states, **{name: table.state for name, table in catalog_tables(states).items()}}


def _compare(engine: Engine, name: str, published: TableState, rebuilt: TableState) -> DatasetVerification:
    if not published.rows and not rebuilt.rows:
        return DatasetVerification(name, "equal")
    if _comparable_columns(published) != _comparable_columns(rebuilt):
        return DatasetVerification(name, "differs", "a full build has other columns or types")

    difference = changes.difference_sql(engine.scan(published), engine.scan(rebuilt), rebuilt.columns)
    exact_difference = f"FROM {engine.materialize(difference)}"
    missing, unexpected = added_and_removed_rows(engine, exact_difference, published.columns)
    missing_count = engine.count(missing)
    unexpected_count = engine.count(unexpected)
    if not missing_count and not unexpected_count:
        reason = f"floats within {changes.RELATIVE_TOLERANCE:g}" if engine.exists(exact_difference) else ""
        return DatasetVerification(name, "equal", reason)
    labelled = f"SELECT 'missing' AS _row, * FROM ({missing}) UNION ALL SELECT 'unexpected', * FROM ({unexpected})"
    sample = engine.sample(f"FROM ({labelled}) ORDER BY {idents(published.columns)}, 1", _SAMPLE_ROWS)
    return DatasetVerification(name, "differs", missing=missing_count, unexpected=unexpected_count, sample=sample)


def _comparable_columns(state: TableState) -> list[tuple[str, bool]]:
    """Return what two tables must share to be compared: the columns' names, and which of them are text."""
    return [(column, type_ == TEXT) for column, type_ in state.columns.items()]
