"""The commit point. A state exists once an entry names it, and FORGE reads through nothing else."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from forge_dagster.errors import ForgeError
from forge_dagster.store import schema
from forge_dagster.store.records import Attempt, CheckResult, Decision, Delivery, Entry, Message, Pin, Run, next_id
from forge_dagster.store.schema import attempts, decisions, deliveries, entries, messages, mirrors, runs, states
from forge_dagster.tables import TableState


@dataclass
class Head:
    """The project as of one entry: each table's state, and each dataset's entry in force and latest entry.

    `decided` holds the id of the last decision so far about each dataset.
    """

    states: dict[str, TableState] = field(default_factory=dict)
    in_force: dict[str, Entry] = field(default_factory=dict)
    latest: dict[str, Entry] = field(default_factory=dict)
    entry: int = 0
    decided: dict[str, int] = field(default_factory=dict)

    def advance(self, entry: Entry, tables: Mapping[str, TableState | None]) -> None:
        self.entry = entry.id
        self.latest[entry.dataset] = entry
        if entry.in_force:
            self.in_force[entry.dataset] = entry
        for table, state in tables.items():
            if state is None:
                del self.states[table]
            else:
                self.states[table] = state


class Ledger:
    """Reads of a ledger that does not exist yet find nothing, and create nothing."""

    def __init__(self, path: Path) -> None:
        self._path = path
        url = sa.URL.create("sqlite", database=str(path))
        self._database = sa.create_engine(url, poolclass=sa.NullPool, connect_args={"timeout": 60})
        self._opened = False

    def create(self) -> None:
        if self._path.exists():
            return
        draft = self._path.with_suffix(".new")
        draft.unlink(missing_ok=True)
        with Ledger(draft)._database.begin() as connection:
            schema.metadata.create_all(connection)
            connection.execute(schema.formats.insert().values(version=schema.FORMAT))
        draft.replace(self._path)

    @contextmanager
    def _transaction(self) -> Iterator[sa.Connection]:
        try:
            with self._database.begin() as connection:
                if not self._opened:
                    found = connection.scalar(sa.select(sa.func.max(schema.formats.c.version)))
                    if found != schema.FORMAT:
                        what = f"{self._path} has format {found}, and this FORGE reads format {schema.FORMAT}."
                        raise ForgeError(what, hint="Upgrade FORGE.")
                    self._opened = True
                yield connection
        except sa.exc.DBAPIError as error:
            hint = "Check the disk and the file's permissions, or restore the folder from a backup."
            raise ForgeError(f"The ledger {self._path} cannot be used: {error.orig}.", hint=hint) from None

    def _select(self, query: sa.Select[Any]) -> Sequence[sa.RowMapping]:
        if not self._path.exists():
            return []
        with self._transaction() as connection:
            return connection.execute(query).mappings().all()

    def _scalar(self, query: sa.Select[Any]) -> Any:
        return next((value for row in self._select(query) for value in row.values()), None)

    def start(self, run: Run, head: Head) -> None:
        with self._transaction() as connection:
            connection.execute(runs.insert().values(**asdict(run), after_entry=head.entry))

    def commit(
        self, head: Head, entry: Entry, tables: Mapping[str, TableState | None], arrived: Sequence[Delivery] = ()
    ) -> Entry:
        """Append an entry with its new states and deliveries, all or nothing, if `head` is still the head."""
        entry = replace(entry, id=head.entry + 1)
        with self._transaction() as connection:
            try:
                connection.execute(entries.insert().values(asdict(entry)))
            except sa.exc.IntegrityError:
                raise ForgeError("Another build published while this one ran.", hint="Build again.") from None
            for table, state in tables.items():
                row = {"id": state.id, "body": state.to_dict()} if state else {}
                connection.execute(states.insert().values(table=table, entry=entry.id, **row))
            if arrived:
                connection.execute(deliveries.insert(), [{**asdict(item), "entry": entry.id} for item in arrived])
        head.advance(entry, tables)
        return entry

    def last_entry(self, at: datetime | None = None) -> int:
        query = sa.select(sa.func.max(entries.c.id))
        return self._scalar(query.where(entries.c.finished_at <= at) if at else query) or 0

    def first_run(self) -> str | None:
        found: str | None = self._scalar(sa.select(runs.c.id).order_by(runs.c.started_at).limit(1))
        return found

    def end_of(self, run: str) -> tuple[int, datetime] | None:
        """The last entry and the time at the end of a run, or None if there is no such run."""
        entry = sa.func.coalesce(sa.func.max(entries.c.id), runs.c.after_entry)
        time = sa.func.coalesce(sa.func.max(entries.c.finished_at), runs.c.started_at)
        query = sa.select(entry.label("entry"), time.label("time")).select_from(runs.outerjoin(entries))
        rows = self._select(query.where(runs.c.id == run).group_by(runs.c.id))
        return (rows[0]["entry"], rows[0]["time"]) if rows else None

    def head(self, entry: int | None = None) -> Head:
        head = Head(entry=self.last_entry() if entry is None else entry)
        newest = sa.select(sa.func.max(entries.c.id)).where(entries.c.id <= head.entry)
        newest = newest.group_by(entries.c.dataset, entries.c.in_force)
        for row in self._select(sa.select(entries).where(entries.c.id.in_(newest)).order_by(entries.c.id)):
            found = head.latest[row["dataset"]] = _entry(row)
            if found.in_force:
                head.in_force[found.dataset] = found
        last = sa.select(states.c.table, sa.func.max(states.c.entry)).where(states.c.entry <= head.entry)
        is_last = sa.tuple_(states.c.table, states.c.entry).in_(last.group_by(states.c.table))
        for row in self._select(sa.select(states).where(is_last, states.c.id.is_not(None))):
            head.states[row["table"]] = TableState.from_dict(row["body"])
        decided = sa.select(decisions.c.dataset, sa.func.max(decisions.c.id).label("id")).group_by(decisions.c.dataset)
        head.decided = {row["dataset"]: row["id"] for row in self._select(decided)}
        return head

    def find_state(self, state_id: str) -> TableState | None:
        body = self._scalar(sa.select(states.c.body).where(states.c.id == state_id))
        return TableState.from_dict(body) if body else None

    def state(self, state_id: str) -> TableState:
        """A state that an entry has pinned."""
        found = self.find_state(state_id)
        assert found is not None
        return found

    def states_after(self, table: str, state_id: str) -> list[TableState | None]:
        """A table's states since this one, oldest first."""
        since = sa.select(sa.func.max(states.c.entry)).where(states.c.id == state_id).scalar_subquery()
        query = sa.select(states.c.body).where(states.c.table == table, states.c.entry > since)
        return [
            row["body"] and TableState.from_dict(row["body"]) for row in self._select(query.order_by(states.c.entry))
        ]

    def states_of(self, table: str, until: int) -> list[tuple[datetime, TableState | None]]:
        """Each state that a table had up to an entry, with the time at which it was published."""
        query = sa.select(entries.c.finished_at, states.c.body).join_from(states, entries).order_by(states.c.entry)
        rows = self._select(query.where(sa.func.lower(states.c.table) == sa.func.lower(table), states.c.entry <= until))
        return [(row["finished_at"], row["body"] and TableState.from_dict(row["body"])) for row in rows]

    def history(self, after: int = 0, until: int | None = None) -> list[tuple[Run, Entry]]:
        own = [runs.c[item.name].label(f"run_{item.name}") for item in fields(Run)]
        query = sa.select(entries, *own).join(runs).where(entries.c.id > after).order_by(entries.c.id)
        rows = self._select(query if until is None else query.where(entries.c.id <= until))
        return [(Run(*(row[column.name] for column in own)), _entry(row)) for row in rows]

    def origin(self, state_id: str) -> tuple[Run, Entry]:
        """The run and entry that published a state."""
        entry = self._scalar(sa.select(sa.func.max(states.c.entry)).where(states.c.id == state_id))
        return self.history(entry - 1, entry)[0]

    def last_built(self, dataset: str, until: int) -> tuple[Run, Entry] | None:
        """The last build, up to an entry, that published a dataset. Checking it again is no build."""
        built = entries.c.dataset == dataset, entries.c.in_force, entries.c.mode.is_not(None), entries.c.id <= until
        entry = self._scalar(sa.select(sa.func.max(entries.c.id)).where(*built))
        return self.history(entry - 1, entry)[0] if entry else None

    def revisions(self) -> list[tuple[str, int]]:
        """For each dataset and each code that has ever built it, the last such entry."""
        query = sa.select(entries.c.dataset, sa.func.max(entries.c.id).label("id"))
        query = query.where(entries.c.in_force, entries.c.mode.is_not(None))
        rows = self._select(query.group_by(entries.c.dataset, sa.cast(entries.c.code, sa.Text)))
        return [(row["dataset"], row["id"]) for row in rows]

    def state_at(self, table: str, entry: int) -> TableState | None:
        query = sa.select(states.c.body).where(states.c.table == table, states.c.entry <= entry)
        body = self._scalar(query.order_by(states.c.entry.desc()).limit(1))
        return TableState.from_dict(body) if body else None

    def deliveries(self, source: str | None = None, until: int | None = None) -> list[Delivery]:
        """Accepted and refused deliveries, in the order of their arrival."""
        query = sa.select(*(deliveries.c[item.name] for item in fields(Delivery))).order_by(deliveries.c.id)
        if source is not None:
            query = query.where(deliveries.c.source == source)
        if until is not None:
            query = query.where(deliveries.c.entry <= until)
        return [Delivery(**row) for row in self._select(query)]

    def decisions(self, dataset: str | None = None, until: int | None = None) -> list[Decision]:
        query = sa.select(decisions).order_by(decisions.c.id)
        if dataset is not None:
            query = query.where(decisions.c.dataset == dataset)
        if until is not None:
            query = query.where(decisions.c.id <= until)
        return [Decision(**row) for row in self._select(query)]

    def decide(self, decision: Decision, seen: Sequence[Decision], message: Message | None = None) -> Decision:
        """Append a decision with its message, if those that were `seen` are still all. It need not wait for a build."""
        decision = replace(decision, id=next_id(seen))
        with self._transaction() as connection:
            try:
                connection.execute(decisions.insert().values(asdict(decision)))
            except sa.exc.IntegrityError:
                raise ForgeError("Someone else decided at the same moment.", hint="Try again.") from None
            if message:
                connection.execute(messages.insert().values(asdict(replace(message, decision=decision.id))))
        return decision

    def messages(self) -> list[Message]:
        return [Message(**row) for row in self._select(sa.select(messages).order_by(messages.c.decision))]

    def attempts(self, message: str | None = None) -> list[Attempt]:
        query = sa.select(attempts).order_by(attempts.c.at)
        return [
            Attempt(**row) for row in self._select(query.where(attempts.c.message == message) if message else query)
        ]

    def note_attempt(self, attempt: Attempt) -> None:
        with self._transaction() as connection:
            connection.execute(attempts.insert().values(asdict(attempt)))

    def mirrors(self) -> dict[str, tuple[str, str]]:
        return {row["table"]: (row["state"], row["warehouse"]) for row in self._select(sa.select(mirrors))}

    def note_mirror(self, table: str, state: TableState | None, warehouse: str) -> None:
        with self._transaction() as connection:
            connection.execute(mirrors.delete().where(mirrors.c.table == table))
            if state:
                connection.execute(mirrors.insert().values(table=table, state=state.id, warehouse=warehouse))


def _entry(row: sa.RowMapping) -> Entry:
    values = {item.name: row[item.name] for item in fields(Entry)}
    values["inputs"] = {table: Pin(*pin) for table, pin in row["inputs"].items()}
    values["checks"] = tuple(CheckResult(**check) for check in row["checks"])
    values["warnings"] = tuple(row["warnings"])
    return Entry(**values)
