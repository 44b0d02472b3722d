"""Which of the ledger's tables other engines get to see, and at which address."""

import re
from typing import NamedTuple

from forge_dagster.core.table_names import Namespace, TableName, iceberg_identifier, is_private
from forge_dagster.core.tables import IDENTITY_AUXILIARY, States, TableState

#: The folder of the warehouse, or of a data branch in it, that holds the addresses.
ADDRESS_FOLDER = "tables"


class CatalogTable(NamedTuple):
    state: TableState
    #: The ledger's table that it is published with. That is the table itself, except for `identity.Type`.
    owner: str


def catalog_tables(states: States) -> dict[str, CatalogTable]:
    """Return the tables that have an Iceberg table, by name. Private tables and views have none."""
    tables = {}
    for table, state in states.items():
        if is_private(table) or state.view:
            continue
        tables[table] = CatalogTable(state, table)
        if (name := identity_table_of(table)) and IDENTITY_AUXILIARY in state.auxiliary:
            tables[name] = CatalogTable(state.auxiliary[IDENTITY_AUXILIARY], table)
    return tables


def identity_table_of(table: str) -> str | None:
    """Return `identity.Customer` for `objects.Customer`, and None for a table that is not an object type."""
    name = TableName.parse(table)
    return name.in_namespace(Namespace.IDENTITY) if name.is_object_type and name.version is None else None


def address_path(table: str) -> str:
    """Return the path of a table's address, such as `tables/datasets/orders`. No two tables have the same.

    A character that could mean something in a URL or a file pattern is written as ~ and its bytes, so `#` is `~23`.
    """
    parts = (
        re.sub(r"[^\w@-]", lambda match: f"~{match[0].encode().hex()}", part) for part in iceberg_identifier(table)
    )
    return "/".join([ADDRESS_FOLDER, *parts])
