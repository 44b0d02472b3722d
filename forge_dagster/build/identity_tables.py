"""Adds `identity.Type` to the object types that FORGE 0.1 has published, without building their objects again."""

from forge_dagster.build.workspace import Workspace
from forge_dagster.core.errors import Diagnostics, ForgeError, OutageError
from forge_dagster.core.reasons import Reason, ReasonCode
from forge_dagster.core.table_names import Namespace
from forge_dagster.core.tables import IDENTITY_AUXILIARY
from forge_dagster.core.wording import format_list
from forge_dagster.store.catalog_tables import identity_table_of
from forge_dagster.store.ledger.ledger import Head
from forge_dagster.store.records import Entry, Run, now


def add_identity_tables(workspace: Workspace, head: Head) -> list[str]:
    """Publish the identity tables that the head lacks, and return a warning for each that fails. Needs the lock.

    As in a compaction, the objects keep their rows, content version and origin, so nothing becomes stale.
    """
    missing = {
        table: name
        for table, state in head.states.items()
        if (name := identity_table_of(table)) and IDENTITY_AUXILIARY not in state.auxiliary
    }
    if not missing:
        return []
    # Imported on use, so that a build with nothing to do does not import DuckDB.
    from forge_dagster.build.declarations import read_config
    from forge_dagster.ontology.objects.identity_table import with_missing_identity_table
    from forge_dagster.ontology.objects.state import ObjectState
    from forge_dagster.sql.engine import Engine

    store, run = workspace.store, Run.start(None, False)
    states, warnings = {}, []
    config = read_config(workspace.code().folder, Diagnostics())
    with Engine(store.warehouse, config.engine.options if config else {}, spill=store.scratch_folder) as engine:
        engine.staging_prefix = store.branch_prefix
        for table, name in missing.items():
            try:
                states[table] = with_missing_identity_table(ObjectState(engine, store.ledger, head.states[table]))
            except OutageError:
                raise
            except ForgeError:
                warnings.append(f"The Iceberg table of {name} could not be made from its records. Run forge verify.")
    if states:
        store.ledger.record_run(run, head)
        reasons = (Reason(ReasonCode.COMPACTED, detail=f"added {format_list([missing[table] for table in states])}"),)
        entry = Entry(run.id, Namespace.FORGE.table("maintenance"), "compacted", False, reasons, run.started_at, now())
        store.commit(head, entry, states)
    return warnings
