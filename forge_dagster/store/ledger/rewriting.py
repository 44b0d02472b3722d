"""Changes what the ledger has recorded, on all branches at once. Only erasure and retention do that."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from typing import Any

import sqlalchemy as sa

from forge_dagster.core.tables import TableState
from forge_dagster.store.ledger import schema
from forge_dagster.store.ledger.database import Database
from forge_dagster.store.ledger.ledger import entry_from_row, entry_to_row
from forge_dagster.store.records import Decision, Delivery, Entry, Fetch
from forge_dagster.store.warehouse.base import FileChecksum


@dataclass(frozen=True)
class RecordedState:
    """One row of the ledger's states."""

    branch: str
    entry: int
    table: str
    #: None where the table left the project.
    state: TableState | None


def recorded_states(database: Database) -> list[RecordedState]:
    """Return every state of every branch in the order of the entries. Those with the same id are one object."""
    states = schema.states
    known: dict[str | None, TableState | None] = {None: None}
    found = []
    for row in database.select(sa.select(states).order_by(states.c.entry, states.c.branch, states.c.table)):
        if row["id"] not in known:
            known[row["id"]] = TableState.from_dict(row["body"])
        found.append(RecordedState(row["branch"], row["entry"], row["table"], known[row["id"]]))
    return found


def recorded_entries(database: Database) -> list[tuple[str, Entry]]:
    """Return every entry with its branch, in the order of their ids."""
    query = sa.select(schema.entries).order_by(schema.entries.c.id, schema.entries.c.branch)
    return [(row["branch"], entry_from_row(row)) for row in database.select(query)]


def recorded_deliveries(database: Database) -> dict[int, tuple[str, Delivery]]:
    """Return every delivery with its branch, by the id of its row."""
    names = [item.name for item in fields(Delivery)]
    rows = database.select(sa.select(schema.deliveries).order_by(schema.deliveries.c.id))
    return {row["id"]: (row["branch"], Delivery(**{name: row[name] for name in names})) for row in rows}


def recorded_fetches(database: Database) -> list[Fetch]:
    return [Fetch(**row) for row in database.select(sa.select(schema.fetches))]


@contextmanager
def rewriting(database: Database) -> Iterator["Rewrite"]:
    """Yield the means to change the ledger. All changes take effect together, once the block has succeeded."""
    with database.transaction() as connection:
        yield Rewrite(connection)


@dataclass(frozen=True)
class Rewrite:
    _connection: sa.Connection

    def _update(self, table: sa.Table, where: Mapping[str, Any], values: Mapping[str, Any]) -> None:
        self._connection.execute(table.update().filter_by(**where).values(dict(values)))

    def replace_states(
        self, recorded: Iterable[RecordedState], new: Mapping[str, TableState], checksums: Mapping[str, FileChecksum]
    ) -> None:
        """Put the `new` states in the place of those with the same ids, and make the list of files agree.

        `checksums` has the files that are new.
        """
        for state_id, state in new.items():
            self._update(schema.states, {"id": state_id}, {"body": state.to_dict()})
        first_use: dict[str, RecordedState] = {}
        # A file that production needs must stay on record when a branch is deleted.
        for each in sorted(recorded, key=lambda each: (bool(each.branch), each.entry)):
            for path in new.get(each.state.id, each.state).paths if each.state else ():
                first_use.setdefault(path, each)
        files = schema.files
        if unused := set(self._connection.scalars(sa.select(files.c.path))) - first_use.keys():
            statement = files.delete().where(files.c.path == sa.bindparam("unused"))
            self._connection.execute(statement, [{"unused": path} for path in unused])
        for path in checksums.keys() & first_use.keys():
            use = first_use[path]
            place = {"branch": use.branch, "entry": use.entry, "table": use.table, "path": path}
            self._connection.execute(files.insert().values(place | checksums[path]._asdict()))

    def replace_entry(self, branch: str, entry: Entry) -> None:
        self._update(schema.entries, {"branch": branch, "id": entry.id}, entry_to_row(entry))

    def replace_delivery(self, row_id: int, delivery: Delivery) -> None:
        self._update(schema.deliveries, {"id": row_id}, asdict(delivery))

    def replace_fetch(self, fetch: Fetch) -> None:
        where = {"branch": fetch.branch, "source": fetch.source, "number": fetch.number}
        self._update(schema.fetches, where, asdict(fetch))

    def replace_decisions(self, change: Callable[[str, Decision], Decision], dropped: Collection[str]) -> None:
        """Pass each decision and its branch through a function. One that gets a `dropped` kind loses its message."""
        for row in self._connection.execute(sa.select(schema.decisions).order_by("id", "branch")).mappings().all():
            branch, old = row["branch"], Decision(**{name: row[name] for name in row if name != "branch"})
            new = change(branch, old)
            if new != old:
                self._update(schema.decisions, {"branch": branch, "id": old.id}, asdict(new))
            if new != old and new.kind in dropped and not branch:
                message = sa.select(schema.messages.c.id).filter_by(decision=old.id)
                self._connection.execute(schema.attempts.delete().where(schema.attempts.c.message.in_(message)))
                self._connection.execute(schema.messages.delete().filter_by(decision=old.id))

    def update_erasure(self, erasure: int, **values: Any) -> None:
        self._update(schema.erasures, {"id": erasure}, values)

    def disown_iceberg_tables(self, tables: Collection[str]) -> None:
        """Note that these Iceberg tables have to be dropped with their snapshots, and made again."""
        self._connection.execute(schema.mirrors.update().where(schema.mirrors.c.table.in_(tables)).values(place=""))
