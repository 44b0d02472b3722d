"""The store's format, and the way from each earlier one to it."""

from collections.abc import Callable

import sqlalchemy as sa

from forge_dagster.store.schema import formats

#: Each leads from one format to the next, starting from 1. It changes the ledger alone, since files never change.
STEPS: list[Callable[[sa.Connection], None]] = []


def present() -> int:
    return len(STEPS) + 1


def found_in(connection: sa.Connection) -> int:
    return int(connection.scalar(sa.select(sa.func.max(formats.c.version))) or 0)


def migrate(connection: sa.Connection) -> None:
    """Within one transaction, in which no other process writes."""
    for version in range(found_in(connection), present()):
        STEPS[version - 1](connection)
        connection.execute(formats.insert().values(version=version + 1))
