"""`forge tables` and `Project.catalog`: the ways in for other engines. Both first update the Iceberg tables."""

from collections.abc import Collection, Mapping, Sequence

from forge_dagster.build.identity_tables import add_identity_tables
from forge_dagster.build.workspace import Workspace
from forge_dagster.core.errors import ErrorCode, ForgeError, InvalidError
from forge_dagster.core.table_names import Namespace, TableName, find_dataset, find_name
from forge_dagster.core.tables import States
from forge_dagster.core.wording import suggest
from forge_dagster.services.results import TableAddress, TablesReport
from forge_dagster.store.catalog_tables import catalog_tables


def update_unless_building(workspace: Workspace) -> Mapping[str, ForgeError]:
    """Update the catalog unless a build is running, and return the error of each table that stays behind."""
    workspace.require_branch()
    if workspace.store.is_locked():
        return {}
    with workspace.store.locked():
        errors, _ = _update_catalog(workspace)
    return errors


def list_tables(workspace: Workspace, names: Sequence[str]) -> TablesReport:
    """Return the addresses of the named tables, or of all."""
    workspace.require_branch()
    store = workspace.store
    errors: Mapping[str, ForgeError] = {}
    warnings: list[str] = []
    # A running build updates the addresses itself, unless its branch has none so far.
    if store.database.exists() and not (store.is_locked() and store.has_catalog()):
        with store.locked():
            store.check_addresses()
            errors, warnings = _update_catalog(workspace)

    states = store.ledger.head().states
    tables = catalog_tables(states)
    chosen = [_find_table(name, tables, states) for name in names] or sorted(
        tables, key=lambda name: ("." in name, name)
    )
    return TablesReport(
        tuple(TableAddress(name, tables[name].state.rows, store.address_of(name)) for name in chosen),
        (*warnings, *(str(error) for name, error in errors.items() if not names or name in chosen)),
    )


def _update_catalog(workspace: Workspace) -> tuple[dict[str, ForgeError], list[str]]:
    """Return the error of each table that could not be updated, and warnings about those that could not be made."""
    store = workspace.store
    store.ledger.create_branch()
    head = store.ledger.head()
    warnings = add_identity_tables(workspace, head)
    return store.update_catalog(head), warnings


def _find_table(name: str, tables: Collection[str], states: States) -> str:
    if found := find_dataset(name, tables):
        return found
    hint = suggest(name, tables) or "forge tables lists them."
    view = find_name(name, states)
    if (view and states[view].view) or TableName.parse(name).namespace in (Namespace.STATEMENTS, Namespace.FORGE):
        hint = "Such a table is computed when it is read. Export it with forge query --output."
    message = f'There is no Iceberg table "{name}".'
    raise InvalidError(message, hint=hint, code=ErrorCode.UNKNOWN_NAME, fields={"table": name})
