"""Data branches in the ledger. Each goes on from production as it was at one entry and one decision."""

from dataclasses import asdict
from datetime import datetime

import sqlalchemy as sa

from forge_dagster.store.ledger.database import Database
from forge_dagster.store.ledger.schema import branches, decisions, deliveries, entries, files, mirrors, runs, states
from forge_dagster.store.records import PRODUCTION, DataBranch, now

#: Each table that a branch continues, with its column and the branch's that tell where production's rows end.
_CONTINUED = {
    runs: ("after_entry", "entry"),
    entries: ("id", "entry"),
    states: ("entry", "entry"),
    files: ("entry", "entry"),
    deliveries: ("entry", "entry"),
    decisions: ("id", "decision"),
}


def visible_rows(branch: str, table: sa.Table) -> sa.Subquery:
    """A table's rows as one history. A branch that has not begun yet sees all of production's."""
    shared: sa.ColumnElement[bool] = sa.false()
    if branch != PRODUCTION:
        column, bound = _CONTINUED[table]
        fork = sa.select(branches.c[bound]).where(branches.c.name == branch).scalar_subquery()
        shared = sa.and_(table.c.branch == PRODUCTION, table.c[column] <= sa.func.coalesce(fork, 2**31 - 1))
    own = (column for column in table.c if column.name != "branch")
    return sa.select(*own).where(sa.or_(table.c.branch == branch, shared)).subquery()


def create_if_missing(connection: sa.Connection, branch: str) -> None:
    """Fork from production as it is now, unless the branch exists."""
    if branch == PRODUCTION or connection.scalar(sa.select(branches.c.name).where(branches.c.name == branch)):
        return
    entry, decision = (
        connection.scalar(sa.select(sa.func.max(table.c.id)).where(table.c.branch == PRODUCTION)) or 0
        for table in (entries, decisions)
    )
    connection.execute(branches.insert().values(asdict(DataBranch(branch, entry, decision, now()))))


def delete(connection: sa.Connection, branch: str) -> None:
    assert branch != PRODUCTION
    for table in (*reversed(_CONTINUED), mirrors):
        connection.execute(table.delete().where(table.c.branch == branch))
    connection.execute(branches.delete().where(branches.c.name == branch))


def promote_to_production(connection: sa.Connection, branch: str, known_at: datetime) -> None:
    """Make a branch's builds production's, all known from one instant. Fails if production has moved meanwhile."""
    connection.execute(entries.update().where(entries.c.branch == branch).values(known_at=known_at))
    for table in (runs, entries, states, files, deliveries):
        connection.execute(table.update().where(table.c.branch == branch).values(branch=PRODUCTION))
    delete(connection, branch)


def all_branches(database: Database) -> list[DataBranch]:
    return [DataBranch(**row) for row in database.select(sa.select(branches).order_by(branches.c.name))]
