"""The ledger's record of erasures, and of the keyed hashes that keep erased rows from coming back."""

import json
import secrets
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import sqlalchemy as sa

from forge_dagster.store.ledger.database import Database
from forge_dagster.store.ledger.schema import erasure_secrets, erasures, suppressions
from forge_dagster.store.records import Erasure, ErasureStage, Suppression, now

_LAST_COMMITTED = sa.select(sa.func.max(erasures.c.id)).where(erasures.c.stage != "begun")


class ErasureLog:
    """All data branches share it. Only a holder of production's lock changes it."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self) -> list[Erasure]:
        """Return every erasure, the oldest first."""
        return [Erasure(**row) for row in self._database.select(sa.select(erasures).order_by(erasures.c.id))]

    def has_unfinished(self) -> bool:
        return bool(self._database.scalar(sa.select(erasures.c.id).where(erasures.c.stage != "finished").limit(1)))

    def last_committed(self) -> int:
        """Return the id of the last erasure that readers can see, or 0."""
        return self._database.scalar(_LAST_COMMITTED) or 0

    def keys_since(self, erasure: int, table: str) -> list[str] | None:
        """Return the keys of a table's objects that later erasures have removed or changed, if they are all known."""
        touched = [each.keys.get(table, []) for each in self.all() if each.id > erasure]
        return None if None in touched else sorted({key for keys in touched for key in keys or ()})

    def secret(self) -> str:
        """Return the key of the store's hashes, which is made on first use."""
        if known := self._database.scalar(sa.select(erasure_secrets.c.secret)):
            return str(known)
        with self._database.transaction() as connection:
            connection.execute(erasure_secrets.insert().values(secret=(secret := secrets.token_hex(16))))
        return secret

    def begin(self, erasure: Erasure, suppressed: Iterable[Suppression]) -> None:
        """Record an erasure with what it is to remove. From then on, any writer can carry it out."""
        rows = [{**asdict(each), "scope": _scope_text(each.scope), "erasure": erasure.id} for each in suppressed]
        with self._database.transaction() as connection:
            connection.execute(erasures.insert().values(asdict(erasure)))
            if rows:
                connection.execute(suppressions.insert(), rows)

    def cancel(self, erasure: int) -> None:
        """Forget an erasure that has been refused before it changed anything."""
        with self._database.transaction() as connection:
            connection.execute(suppressions.delete().filter_by(erasure=erasure))
            connection.execute(erasures.delete().filter_by(id=erasure))

    def digests(self, erasure: int | None = None) -> list[tuple[dict[str, Any], list[str]]]:
        """Return each scope of one erasure, or of all, with its hashes."""
        query = sa.select(suppressions.c.scope, suppressions.c.digest).distinct()
        by_scope = defaultdict(list)
        for row in self._database.select(query if erasure is None else query.filter_by(erasure=erasure)):
            by_scope[row["scope"]].append(row["digest"])
        return [(json.loads(scope), digests) for scope, digests in sorted(by_scope.items())]

    def subjects_with(self, scope: Mapping[str, Any], digest: str) -> Sequence[tuple[int, int]]:
        """Return the erasure and the subject of each suppression with this hash."""
        query = sa.select(suppressions.c.erasure, suppressions.c.subject)
        rows = self._database.select(query.filter_by(scope=_scope_text(scope), digest=digest))
        return [(row["erasure"], row["subject"]) for row in rows]

    def lift(self, erasure: int, subject: int | None, lifted_by: str) -> None:
        """Forget the hashes of one subject of an erasure, or all. Those of no single subject go with the last one."""
        own = suppressions.c.erasure == erasure
        with self._database.transaction() as connection:
            if subject is not None:
                connection.execute(suppressions.delete().where(own, suppressions.c.subject == subject))
            if subject is None or not connection.scalar(sa.select(sa.func.count(suppressions.c.subject)).where(own)):
                connection.execute(suppressions.delete().where(own))
            connection.execute(erasures.update().filter_by(id=erasure).values(lifted_by=lifted_by, lifted_at=now()))

    def advance(self, erasure: int, stage: ErasureStage) -> None:
        with self._database.transaction() as connection:
            connection.execute(erasures.update().filter_by(id=erasure).values(stage=stage))

    def forget_keys(self, erasure: Erasure) -> None:
        """Forget which objects an erasure has changed. A change feed that has not caught up must then start again."""
        with self._database.transaction() as connection:
            connection.execute(erasures.update().filter_by(id=erasure.id).values(keys=dict.fromkeys(erasure.keys)))


def _scope_text(scope: Mapping[str, Any]) -> str:
    return json.dumps(scope, sort_keys=True)
