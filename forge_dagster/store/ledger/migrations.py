"""The store's format, and the way from each earlier one to it."""

from collections.abc import Callable

import sqlalchemy as sa

from forge_dagster.store.ledger.schema import formats


def _add_corrections_and_codes(connection: sa.Connection) -> None:
    connection.exec_driver_sql("ALTER TABLE entries ADD COLUMN corrections INTEGER NOT NULL DEFAULT 0")
    for column in ("outdated", "reasons", "problems"):
        connection.exec_driver_sql(f"ALTER TABLE entries ADD COLUMN {column} TEXT")


#: Each leads from one format to the next, starting from 1. It changes the ledger alone, since files never change.
STEPS: list[Callable[[sa.Connection], None]] = [_add_corrections_and_codes]


def current_format() -> int:
    return len(STEPS) + 1


def stored_format(connection: sa.Connection) -> int:
    return int(connection.scalar(sa.select(sa.func.max(formats.c.version))) or 0)


def migrate(connection: sa.Connection) -> None:
    """Within one transaction, in which no other process writes."""
    for version in range(stored_format(connection), current_format()):
        STEPS[version - 1](connection)
        connection.execute(formats.insert().values(version=version + 1))
