"""Keeps data branches in the same ledger tables as production.

Each row has a `branch` column. A branch remembers its fork point: production's last entry and last decision when it
began. It sees production's rows up to there, and numbers its own on from there:

    production   1 - 2 - 3 - 4 - 5
    feature              + - 4 - 5 - 6      sees production's 1 to 3, and its own 4 to 6

So `Ledger` works with one linear history, whichever branch it is on.
"""

from dataclasses import asdict
from datetime import datetime
from functools import lru_cache

import sqlalchemy as sa

from forge_dagster.store.ledger.database import Database
from forge_dagster.store.ledger.schema import branches, decisions, deliveries, entries, files, mirrors, runs, states
from forge_dagster.store.records import PRODUCTION, DataBranch, now

#: The tables that a branch shares with production. A row of production is visible while the first column, in that
#: table, is at most the second, in `branches`.
_FORK_COLUMNS = {
    runs: ("after_entry", "entry"),
    entries: ("id", "entry"),
    states: ("entry", "entry"),
    files: ("entry", "entry"),
    deliveries: ("entry", "entry"),
    decisions: ("id", "decision"),
}
_MAX_ID = 2**31 - 1


@lru_cache(maxsize=256)
def visible_rows(branch: str, table: sa.Table) -> sa.Subquery:
    """Return the rows of a ledger table that a branch sees. One that does not exist yet sees all of production's."""
    is_shared: sa.ColumnElement[bool] = sa.false()
    if branch != PRODUCTION:
        column, fork_column = _FORK_COLUMNS[table]
        fork = sa.select(branches.c[fork_column]).where(branches.c.name == branch).scalar_subquery()
        is_shared = sa.and_(table.c.branch == PRODUCTION, table.c[column] <= sa.func.coalesce(fork, _MAX_ID))
    columns = (column for column in table.c if column.name != "branch")
    rows = sa.select(*columns).where(sa.or_(table.c.branch == branch, is_shared)).subquery()
    # Threads share the result, and SQLAlchemy sets up its columns on first use.
    assert len(rows.c) == len(table.c) - 1
    return rows


def create_if_missing(connection: sa.Connection, branch: str) -> None:
    """Fork a branch from production as it is now, unless the branch exists."""
    if branch == PRODUCTION or connection.scalar(sa.select(branches.c.name).where(branches.c.name == branch)):
        return
    fork = DataBranch(branch, _last_id(connection, entries), _last_id(connection, decisions), now())
    connection.execute(branches.insert().values(asdict(fork)))


def _last_id(connection: sa.Connection, table: sa.Table) -> int:
    return connection.scalar(sa.select(sa.func.max(table.c.id)).where(table.c.branch == PRODUCTION)) or 0


def delete(connection: sa.Connection, branch: str) -> None:
    """Delete a branch and its own rows."""
    assert branch != PRODUCTION
    for table in (*reversed(_FORK_COLUMNS), mirrors):
        connection.execute(table.delete().where(table.c.branch == branch))
    connection.execute(branches.delete().where(branches.c.name == branch))


def promote_to_production(connection: sa.Connection, branch: str, known_at: datetime) -> None:
    """Hand a branch's builds to production, all with the same known time, and delete the branch.

    If production has new entries since the fork, the ids collide and the database raises an integrity error.
    """
    connection.execute(entries.update().where(entries.c.branch == branch).values(known_at=known_at))
    for table in (runs, entries, states, files, deliveries):
        connection.execute(table.update().where(table.c.branch == branch).values(branch=PRODUCTION))
    delete(connection, branch)


def all_branches(database: Database) -> list[DataBranch]:
    return [DataBranch(**row) for row in database.select(sa.select(branches).order_by(branches.c.name))]
