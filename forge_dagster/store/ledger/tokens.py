"""The ledger's record of the tokens that applications use. All data branches share them."""

from dataclasses import asdict
from datetime import datetime

import sqlalchemy as sa

from forge_dagster.core.errors import CommitConflictError
from forge_dagster.store.ledger.database import Database
from forge_dagster.store.ledger.schema import tokens
from forge_dagster.store.records import Token


class TokenTable:
    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self) -> list[Token]:
        """Return every token, revoked or not, oldest first."""
        return [Token(**row) for row in self._database.select(sa.select(tokens).order_by(tokens.c.id))]

    def add(self, token: Token) -> None:
        """Record a token. Its id must follow that of the last one which the caller has seen."""
        with self._database.transaction() as connection:
            try:
                connection.execute(tokens.insert().values(asdict(token)))
            except sa.exc.IntegrityError:
                raise CommitConflictError("Someone else made a token at the same moment.", hint="Try again.") from None

    def revoke(self, token: Token, moment: datetime) -> None:
        with self._database.transaction() as connection:
            connection.execute(tokens.update().where(tokens.c.id == token.id).values(revoked_at=moment))
