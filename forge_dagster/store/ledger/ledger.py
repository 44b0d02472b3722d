"""The commit point. A state exists once an entry names it, and FORGE reads through nothing else."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from forge_dagster.core.errors import CommitConflictError, ForgeError, Problem
from forge_dagster.core.reasons import Reason, reasons_of_first_release
from forge_dagster.core.tables import TableState
from forge_dagster.store.ledger import branches, schema
from forge_dagster.store.ledger.database import Database
from forge_dagster.store.ledger.schema import attempts, messages, mirrors
from forge_dagster.store.records import (
    PRODUCTION,
    CheckResult,
    DataBranch,
    Decision,
    Delivery,
    Entry,
    OutboxMessage,
    PinnedInput,
    Release,
    Run,
    SendAttempt,
    StoredFile,
    next_decision_id,
)

#: New states by table. None says that the table leaves.
TableUpdates = Mapping[str, TableState | None]


@dataclass
class Head:
    """The project as of one entry: each table's state, and each dataset's entry in force and latest entry.

    `decided` holds the id of the last decision so far about each dataset.
    """

    states: dict[str, TableState] = field(default_factory=dict)
    in_force: dict[str, Entry] = field(default_factory=dict)
    latest: dict[str, Entry] = field(default_factory=dict)
    entry: int = 0
    last_decision_ids: dict[str, int] = field(default_factory=dict)

    def advance(self, entry: Entry, tables: TableUpdates) -> None:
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
    """As production or one data branch sees it: a single history, to which it writes at the end."""

    def __init__(self, database: Database, branch: str) -> None:
        self._database, self._branch = database, branch
        self._select, self._scalar = database.select, database.scalar
        self._runs, self._entries, self._states, self._deliveries, self._decisions = (
            branches.visible_rows(branch, table)
            for table in (schema.runs, schema.entries, schema.states, schema.deliveries, schema.decisions)
        )

    def _insert(self, connection: sa.Connection, table: sa.Table, *rows: Mapping[str, Any]) -> None:
        if rows:
            connection.execute(table.insert(), [{**row, "branch": self._branch} for row in rows])

    def create_branch(self) -> None:
        """From here on a branch no longer follows production."""
        if self._branch != PRODUCTION:
            with self._database.transaction() as connection:
                branches.create_if_missing(connection, self._branch)

    def delete_branch(self) -> None:
        """Remove what is the branch's own."""
        with self._database.transaction() as connection:
            branches.delete(connection, self._branch)

    def branches(self) -> list[DataBranch]:
        return branches.all_branches(self._database)

    def fork_point(self) -> DataBranch | None:
        return next((each for each in self.branches() if each.name == self._branch), None)

    def record_run(self, run: Run, head: Head) -> None:
        with self._database.transaction() as connection:
            self._insert(connection, schema.runs, {**asdict(run), "after_entry": head.entry})

    def commit(
        self, head: Head, entry: Entry, tables: TableUpdates, arrived: Sequence[Delivery], files: Sequence[StoredFile]
    ) -> Entry:
        """Append an entry with its new states, deliveries and files, all or nothing, if `head` is still the head."""
        entry = replace(entry, id=head.entry + 1)
        origins = (
            {t: self.origin_of_state(head.states[t].id)[1].id for t in tables} if entry.status == "compacted" else {}
        )
        with self._appending() as connection:
            self._append(connection, entry, tables, origins)
            self._insert(connection, schema.deliveries, *({**asdict(item), "entry": entry.id} for item in arrived))
            self._insert(connection, schema.files, *({**asdict(item), "entry": entry.id} for item in files))
        head.advance(entry, tables)
        return entry

    @contextmanager
    def _appending(self) -> Iterator[sa.Connection]:
        with self._database.transaction() as connection:
            try:
                yield connection
            except sa.exc.IntegrityError:
                raise ForgeError("Another build published while this one ran.", hint="Try again.") from None

    def _append(
        self, connection: sa.Connection, entry: Entry, tables: TableUpdates, origins: Mapping[str, int]
    ) -> None:
        self._insert(connection, schema.entries, {**_entry_row(entry), "known_at": entry.finished_at})
        rows = (
            {"table": table, "entry": entry.id, "id": state and state.id, "body": state and state.to_dict()}
            | {"origin": origins.get(table, entry.id)}
            for table, state in tables.items()
        )
        self._insert(connection, schema.states, *rows)

    def record_corrections(self, entry: Entry) -> None:
        """Save an entry's `corrections` and `outdated`. It may be one of production's that a branch sees."""
        entries = schema.entries
        change = entries.update().values(corrections=entry.corrections, outdated=entry.outdated)
        with self._database.transaction() as connection:
            connection.execute(change.where(entries.c.id == entry.id, entries.c.run == entry.run))

    def releases(self) -> list[Release]:
        """Production's, oldest first."""
        return [Release(**row) for row in self._select(sa.select(schema.releases).order_by(schema.releases.c.id))]

    def current_release(self) -> Release | None:
        rows = self._select(sa.select(schema.releases).order_by(schema.releases.c.id.desc()).limit(1))
        return Release(**rows[0]) if rows else None

    def commit_release(self, release: Release) -> None:
        """In one transaction, production takes this branch's builds and the release's code."""
        with self._appending() as connection:
            branches.promote_to_production(connection, self._branch, release.made_at)
            connection.execute(schema.releases.insert().values(asdict(release)))

    def commit_rollback(
        self, release: Release, run: Run, restored: Sequence[tuple[Entry, TableUpdates]], decided: Sequence[Decision]
    ) -> None:
        """In one transaction, production takes these entries and decisions, and the release's code."""
        with self._appending() as connection:
            self._insert(connection, schema.decisions, *map(asdict, decided))
            self._insert(connection, schema.runs, {**asdict(run), "after_entry": release.after_entry})
            for number, (entry, tables) in enumerate(restored, release.after_entry + 1):
                self._append(connection, replace(entry, id=number), tables, {})
            connection.execute(schema.releases.insert().values(asdict(release)))

    def last_entry_id(self, at: datetime | None = None) -> int:
        query = sa.select(sa.func.max(self._entries.c.id))
        return self._scalar(query.where(self._entries.c.known_at <= at) if at else query) or 0

    def first_run_id(self) -> str | None:
        """The first of its own, by which a history that was started afresh is told from the one before."""
        own = sa.select(schema.runs.c.id).where(schema.runs.c.branch == self._branch)
        found: str | None = self._scalar(own.order_by(schema.runs.c.started_at).limit(1))
        return found

    def end_of_run(self, run: str) -> tuple[int, datetime] | None:
        """The last entry and the time at the end of a run, or None if there is no such run."""
        runs, entries = self._runs, self._entries
        entry = sa.func.coalesce(sa.func.max(entries.c.id), sa.func.max(runs.c.after_entry))
        time = sa.func.coalesce(sa.func.max(entries.c.known_at), sa.func.max(runs.c.started_at))
        query = sa.select(entry.label("entry"), time.label("time"))
        query = query.select_from(runs.outerjoin(entries, entries.c.run == runs.c.id))
        rows = self._select(query.where(runs.c.id == run).group_by(runs.c.id))
        return (rows[0]["entry"], rows[0]["time"]) if rows else None

    def head(self, entry: int | None = None) -> Head:
        head = Head(entry=self.last_entry_id() if entry is None else entry)
        entries, states, decisions = self._entries, self._states, self._decisions
        newest = sa.select(sa.func.max(entries.c.id)).where(entries.c.id <= head.entry).correlate(None)
        newest = newest.group_by(entries.c.dataset, entries.c.in_force)
        for row in self._select(sa.select(entries).where(entries.c.id.in_(newest)).order_by(entries.c.id)):
            found = head.latest[row["dataset"]] = _entry(row)
            if found.in_force:
                head.in_force[found.dataset] = found
        last = sa.select(states.c.table, sa.func.max(states.c.entry)).where(states.c.entry <= head.entry)
        is_last = sa.tuple_(states.c.table, states.c.entry).in_(last.group_by(states.c.table).correlate(None))
        for row in self._select(sa.select(states).where(is_last, states.c.id.is_not(None))):
            head.states[row["table"]] = TableState.from_dict(row["body"])
        decided = sa.select(decisions.c.dataset, sa.func.max(decisions.c.id).label("id")).group_by(decisions.c.dataset)
        head.last_decision_ids = {row["dataset"]: row["id"] for row in self._select(decided)}
        return head

    def find_state(self, state_id: str) -> TableState | None:
        body = self._scalar(sa.select(self._states.c.body).where(self._states.c.id == state_id).limit(1))
        return TableState.from_dict(body) if body else None

    def state(self, state_id: str) -> TableState:
        """A state that an entry has pinned."""
        found = self.find_state(state_id)
        assert found is not None
        return found

    def _last_naming(self, state_id: str, column: str) -> int:
        """A rollback names a state a second time."""
        return self._scalar(sa.select(sa.func.max(self._states.c[column])).where(self._states.c.id == state_id)) or 0

    def states_after(self, table: str, state_id: str) -> list[TableState | None]:
        """A table's states since this one, oldest first."""
        states, since = self._states, self._last_naming(state_id, "entry")
        query = sa.select(states.c.body).where(states.c.table == table, states.c.entry > since).order_by(states.c.entry)
        return [row["body"] and TableState.from_dict(row["body"]) for row in self._select(query)] if since else []

    def state_history(self, table: str, until: int) -> list[tuple[datetime, TableState | None]]:
        """Each state that a table had up to an entry, with the time at which it was published."""
        entries, states = self._entries, self._states
        query = sa.select(entries.c.known_at, states.c.body).join_from(states, entries, states.c.entry == entries.c.id)
        query = query.where(sa.func.lower(states.c.table) == sa.func.lower(table), states.c.entry <= until)
        rows = self._select(query.order_by(states.c.entry))
        return [(row["known_at"], row["body"] and TableState.from_dict(row["body"])) for row in rows]

    def history(self, after: int = 0, until: int | None = None) -> list[tuple[Run, Entry]]:
        runs, entries = self._runs, self._entries
        own = [runs.c[item.name].label(f"run_{item.name}") for item in fields(Run)]
        query = sa.select(entries, *own).join(runs, entries.c.run == runs.c.id)
        query = query.where(entries.c.id > after).order_by(entries.c.id)
        rows = self._select(query if until is None else query.where(entries.c.id <= until))
        return [(Run(*(row[column.name] for column in own)), _entry(row)) for row in rows]

    def origin_of_state(self, state_id: str) -> tuple[Run, Entry]:
        """The run and entry that published a state."""
        entry = self._last_naming(state_id, "origin")
        return self.history(entry - 1, entry)[0]

    def last_build(self, dataset: str, until: int) -> tuple[Run, Entry] | None:
        """The build that made a dataset what it was at an entry. Checking it again is no build, nor is restoring it."""
        entries = self._entries
        published = sa.or_(entries.c.mode.is_not(None), entries.c.restores.is_not(None))
        own = entries.c.dataset == dataset, entries.c.in_force, published, entries.c.id <= until
        if not (number := self._scalar(sa.select(sa.func.max(entries.c.id)).where(*own))):
            return None
        [(run, entry)] = self.history(number - 1, number)
        return self.last_build(dataset, entry.restores) if entry.restores else (run, entry)

    def last_entry_per_code_version(self) -> list[tuple[str, int]]:
        """For each dataset and each code that has ever built it, the last such entry."""
        entries = self._entries
        query = sa.select(entries.c.dataset, sa.func.max(entries.c.id).label("id"))
        query = query.where(entries.c.in_force, entries.c.mode.is_not(None))
        rows = self._select(query.group_by(entries.c.dataset, entries.c.code))
        return [(row["dataset"], row["id"]) for row in rows]

    def state_at(self, table: str, entry: int) -> TableState | None:
        states = self._states
        query = sa.select(states.c.body).where(states.c.table == table, states.c.entry <= entry)
        body = self._scalar(query.order_by(states.c.entry.desc()).limit(1))
        return TableState.from_dict(body) if body else None

    def files(self) -> list[StoredFile]:
        files = branches.visible_rows(self._branch, schema.files)
        query = sa.select(*(files.c[item.name] for item in fields(StoredFile))).order_by(files.c.entry, files.c.path)
        return [StoredFile(**row) for row in self._select(query)]

    def all_paths(self) -> set[str]:
        """What any state names, on any branch."""
        query = sa.select(schema.states.c.body).where(schema.states.c.id.is_not(None))
        with self._database.transaction() as connection:
            return {path for body in connection.scalars(query) for path in TableState.from_dict(body).paths}

    def deliveries(self, source: str | None = None, until: int | None = None) -> list[Delivery]:
        """Accepted and refused deliveries, in the order of their arrival."""
        deliveries = self._deliveries
        query = sa.select(*(deliveries.c[item.name] for item in fields(Delivery))).order_by(deliveries.c.id)
        if source is not None:
            query = query.where(deliveries.c.source == source)
        if until is not None:
            query = query.where(deliveries.c.entry <= until)
        return [Delivery(**row) for row in self._select(query)]

    def decisions(self, dataset: str | None = None, until: int | None = None) -> list[Decision]:
        decisions = self._decisions
        query = sa.select(decisions).order_by(decisions.c.id)
        if dataset is not None:
            query = query.where(decisions.c.dataset == dataset)
        if until is not None:
            query = query.where(decisions.c.id <= until)
        return [Decision(**row) for row in self._select(query)]

    def record_decision(
        self, decision: Decision, seen: Sequence[Decision], message: OutboxMessage | None = None
    ) -> Decision:
        """Append a decision with its message, if those that were `seen` are still all. It need not wait for a build."""
        assert message is None or self._branch == PRODUCTION
        decision = replace(decision, id=next_decision_id(seen))
        overtaken = CommitConflictError("Someone else decided at the same moment.", hint="Try again.")
        with self._database.transaction() as connection:
            branches.create_if_missing(connection, self._branch)
            if connection.scalar(sa.select(self._decisions.c.id).where(self._decisions.c.id == decision.id)):
                raise overtaken
            try:
                self._insert(connection, schema.decisions, asdict(decision))
            except sa.exc.IntegrityError:
                raise overtaken from None
            if message:
                connection.execute(messages.insert().values(asdict(replace(message, decision=decision.id))))
        return decision

    def messages(self) -> list[OutboxMessage]:
        """A branch has no outbox."""
        rows = self._select(sa.select(messages).order_by(messages.c.decision)) if self._branch == PRODUCTION else ()
        return [OutboxMessage(**row) for row in rows]

    def attempts(self, message: str | None = None) -> list[SendAttempt]:
        query = sa.select(attempts).order_by(attempts.c.at)
        return [
            SendAttempt(**row) for row in self._select(query.where(attempts.c.message == message) if message else query)
        ]

    def record_attempt(self, attempt: SendAttempt) -> None:
        with self._database.transaction() as connection:
            connection.execute(attempts.insert().values(asdict(attempt)))

    def mirrored_tables(self) -> dict[str, tuple[str, str]]:
        rows = self._select(sa.select(mirrors).where(mirrors.c.branch == self._branch))
        return {row["table"]: (row["state"], row["place"]) for row in rows}

    def clear_mirrored_tables(self) -> None:
        if self.mirrored_tables():
            with self._database.transaction() as connection:
                connection.execute(mirrors.delete().where(mirrors.c.branch == self._branch))

    def record_mirrored_table(self, table: str, state: TableState | None, place: str) -> None:
        with self._database.transaction() as connection:
            connection.execute(mirrors.delete().where(mirrors.c.branch == self._branch, mirrors.c.table == table))
            if state:
                self._insert(connection, mirrors, {"table": table, "state": state.id, "place": place})

    def landing_digests(self) -> dict[str, str]:
        return {row["signature"]: row["sha256"] for row in self._select(sa.select(schema.digests))}

    def record_landing_digests(self, digests: Mapping[str, str]) -> None:
        if digests and self._database.exists():
            with self._database.transaction() as connection:
                connection.execute(schema.digests.insert(), [{"signature": k, "sha256": v} for k, v in digests.items()])


def _entry_row(entry: Entry) -> dict[str, object]:
    return {
        **asdict(entry),
        "reason": entry.reason,
        "reasons": [reason.to_dict() for reason in entry.reasons],
        "problems": [problem.to_dict() for problem in entry.problems],
    }


def _entry(row: sa.RowMapping) -> Entry:
    values = {item.name: row[item.name] for item in fields(Entry)}
    values["inputs"] = {table: PinnedInput(*pin) for table, pin in row["inputs"].items()}
    values["checks"] = tuple(CheckResult(**check) for check in row["checks"])
    values["warnings"] = tuple(row["warnings"])
    if row["reasons"] is None:
        # Format 1 stored only the texts.
        values["reasons"] = reasons_of_first_release(row["reason"])
        values["problems"] = (Problem(row["error"]),) if row["error"] else ()
    else:
        values["problems"] = tuple(map(Problem.from_dict, row["problems"]))
        values["reasons"] = tuple(map(Reason.from_dict, row["reasons"]))
    return Entry(**values)
