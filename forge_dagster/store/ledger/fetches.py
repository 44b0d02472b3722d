"""The ledger's record of what has been fetched from databases and functions.

One row names a fetch's file and holds the cursor after it, so the two are committed together. Fetches are the landing
zone of their sources: they take no build lock, and they outlast a data branch that begins anew.

A branch sees production's fetches of a source until it makes one of its own. From there it numbers on by itself:

    production   1 - 2 - 3 - 4
    feature          + - 3          sees production's 1 and 2, and its own 3
"""

from dataclasses import asdict

import sqlalchemy as sa

from forge_dagster.core.errors import CommitConflictError
from forge_dagster.store.ledger import branches
from forge_dagster.store.ledger.database import Database
from forge_dagster.store.ledger.schema import fetches
from forge_dagster.store.records import PRODUCTION, Fetch


class FetchLog:
    """Reads and appends to the fetches that production or one data branch sees."""

    def __init__(self, database: Database, branch: str) -> None:
        self._database, self._branch = database, branch

    def visible(self, source: str | None = None) -> list[Fetch]:
        """Return the fetches of one source, or of all, oldest first."""
        query = sa.select(fetches).where(fetches.c.branch.in_([PRODUCTION, self._branch])).order_by(fetches.c.number)
        if source is not None:
            query = query.where(fetches.c.source == source)
        found = [Fetch(**row) for row in self._database.select(query)]
        first_own = {fetch.source: fetch.number for fetch in reversed(found) if fetch.branch == self._branch}
        return [
            fetch
            for fetch in found
            if fetch.branch == self._branch or fetch.source not in first_own or fetch.number < first_own[fetch.source]
        ]

    def record(self, fetch: Fetch) -> None:
        """Commit a fetch. Raise if another has taken its number, since that went on from the same cursor."""
        with self._database.transaction() as connection:
            branches.create_if_missing(connection, self._branch)
            try:
                connection.execute(fetches.insert().values(asdict(fetch)))
            except sa.exc.IntegrityError:
                message = f"Another fetch of {fetch.source} ended while this one ran."
                raise CommitConflictError(message, hint="Try again.") from None

    def delete_branch(self) -> None:
        """Delete this branch's own fetches. Their files stay in the warehouse."""
        assert self._branch != PRODUCTION
        with self._database.transaction() as connection:
            connection.execute(fetches.delete().where(fetches.c.branch == self._branch))
