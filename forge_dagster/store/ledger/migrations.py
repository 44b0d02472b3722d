"""Upgrades a ledger from an older format to the current one.

To change the format, change the tables in `schema.py` and append a function to `STEPS` that does the same to an
existing ledger. A step changes the ledger alone, since warehouse files never change.
"""

from collections.abc import Callable

import sqlalchemy as sa

from forge_dagster.store.ledger.schema import erasure_secrets, erasures, fetches, formats, suppressions, tokens


def _to_format_2(connection: sa.Connection) -> None:
    """Add corrections and codes to the entries, `feeds` to the decisions, and the new tables."""
    connection.exec_driver_sql("ALTER TABLE entries ADD COLUMN corrections INTEGER NOT NULL DEFAULT 0")
    for column in ("outdated", "reasons", "problems"):
        connection.exec_driver_sql(f"ALTER TABLE entries ADD COLUMN {column} TEXT")
    connection.exec_driver_sql("ALTER TABLE decisions ADD COLUMN feeds TEXT")
    for table in (fetches, tokens, erasures, suppressions, erasure_secrets):
        table.create(connection)


#: The first step leads from format 1 to format 2, and so on.
STEPS: list[Callable[[sa.Connection], None]] = [_to_format_2]


def current_format() -> int:
    """Return the format that this version of FORGE writes."""
    return len(STEPS) + 1


def stored_format(connection: sa.Connection) -> int:
    """Return the format that a ledger has."""
    return int(connection.scalar(sa.select(sa.func.max(formats.c.version))) or 0)


def migrate(connection: sa.Connection) -> None:
    """Run the steps that a ledger lacks. The caller provides a transaction in which no other process writes."""
    for version in range(stored_format(connection), current_format()):
        STEPS[version - 1](connection)
        connection.execute(formats.insert().values(version=version + 1))
