"""The ledger: the append-only record of builds, table states, deliveries, decisions and releases.

It is the commit point. A table state exists once an entry names it, and FORGE reads through nothing else.

Entries are numbered 1, 2, 3 and so on, and a writer appends the number that follows the head it has read. If another
writer was first, the primary key refuses the row. So a commit never rests on an outdated head. Decisions are numbered
in the same way.
"""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import datetime
from functools import cache
from typing import Any

import sqlalchemy as sa

from forge_dagster.core.errors import CommitConflictError, ErrorCode, ForgeError, Problem
from forge_dagster.core.reasons import Reason, reasons_of_first_release
from forge_dagster.core.tables import TableState
from forge_dagster.store.ledger import branches, schema
from forge_dagster.store.ledger.database import Database
from forge_dagster.store.ledger.erasures import ErasureLog
from forge_dagster.store.records import (
    PRODUCTION,
    CheckResult,
    DataBranch,
    Decision,
    Delivery,
    Entry,
    Erasure,
    OutboxMessage,
    PinnedInput,
    Release,
    Run,
    SendAttempt,
    StoredFile,
    next_decision_id,
)

logger = logging.getLogger(__name__)

#: The new state of each table that an entry changes. None removes the table.
TableUpdates = Mapping[str, TableState | None]

_FORGET_MIRROR = schema.mirrors.delete().filter_by(branch=sa.bindparam("branch"), table=sa.bindparam("table"))


@dataclass
class Head:
    """The project's data as of one ledger entry."""

    #: The state of each table.
    states: dict[str, TableState] = field(default_factory=dict)
    #: For each dataset, the entry that describes its published tables.
    in_force: dict[str, Entry] = field(default_factory=dict)
    #: For each dataset, its last entry. This may be a failed attempt that came after the one in force.
    latest: dict[str, Entry] = field(default_factory=dict)
    #: The id of the last entry that is included.
    entry: int = 0
    #: For each dataset, the id of the last decision about it when the head was read.
    last_decision_ids: dict[str, int] = field(default_factory=dict)

    def copy(self) -> "Head":
        """Return a head that stays as this one is now."""
        return Head(dict(self.states), dict(self.in_force), dict(self.latest), self.entry, self.last_decision_ids)

    def advance(self, entry: Entry, tables: TableUpdates) -> None:
        """Apply an entry that has just been committed."""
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
    """Reads and appends to the history of production, or of one data branch.

    Parameters named `after` and `until` are ids. `after` is exclusive, and `until` inclusive.
    """

    def __init__(self, database: Database, branch: str) -> None:
        self._database, self._branch = database, branch
        self._select, self._scalar = database.select, database.scalar
        # Reads go through these subqueries, which hide other branches. Writes go to the tables of `schema`.
        self._runs = branches.visible_rows(branch, schema.runs)
        self._entries = branches.visible_rows(branch, schema.entries)
        self._states = branches.visible_rows(branch, schema.states)
        self._deliveries = branches.visible_rows(branch, schema.deliveries)
        self._decisions = branches.visible_rows(branch, schema.decisions)
        #: The last run that this object recorded, and by state id the origins of what that run has just committed.
        self._run: Run | None = None
        self._latest_origins: dict[str, tuple[Run, Entry]] = {}
        #: By table, the state that this object's last commit has replaced. The steps that read it will ask for it.
        self._replaced_states: dict[str, TableState] = {}

    # Committing builds

    def record_run(self, run: Run, head: Head) -> None:
        """Record that a run starts from this head."""
        with self._database.transaction() as connection:
            self._insert(connection, schema.runs, {**asdict(run), "after_entry": head.entry})
        self._run = run

    def commit(
        self, head: Head, entry: Entry, tables: TableUpdates, arrived: Sequence[Delivery], files: Sequence[StoredFile]
    ) -> Entry:
        """Append an entry with its new states, deliveries and files in one transaction, and advance `head`.

        Returns the entry with its id. Raises if another build has committed since `head` was read.
        """
        entry = replace(entry, id=head.entry + 1)
        origins = {}
        if entry.status == "compacted":
            # Compacting changes no row, so each new state keeps the origin of the one that it replaces.
            origins = {table: self.origin_of_state(head.states[table].id)[1].id for table in tables}
        with self._append_transaction() as connection:
            self._append(connection, entry, tables, origins)
            self._insert(connection, schema.deliveries, *({**asdict(item), "entry": entry.id} for item in arrived))
            self._insert(connection, schema.files, *({**asdict(item), "entry": entry.id} for item in files))
        self._replaced_states |= {table: head.states[table] for table in tables if table in head.states}
        head.advance(entry, tables)
        self._latest_origins = {}
        if self._run and self._run.id == entry.run and not origins:
            self._latest_origins = {state.id: (self._run, entry) for state in tables.values() if state}
        logger.info(
            "Committed entry %d on %s: %s is %s (changed tables: %d, new files: %d)",
            entry.id,
            self._branch or "production",
            entry.dataset,
            entry.status,
            len(tables),
            len(files),
        )
        return entry

    def record_corrections(self, entry: Entry) -> None:
        """Update an existing entry's `corrections` and `outdated`. On a branch, it may be one of production's."""
        entries = schema.entries
        change = entries.update().values(corrections=entry.corrections, outdated=entry.outdated)
        with self._database.transaction() as connection:
            connection.execute(change.where(entries.c.id == entry.id, entries.c.run == entry.run))

    @contextmanager
    def _append_transaction(self) -> Iterator[sa.Connection]:
        """Yield a transaction in which an id that is already taken means that another writer was first."""
        with self._database.transaction() as connection:
            try:
                yield connection
            except sa.exc.IntegrityError:
                message = "Another build published while this one ran."
                raise ForgeError(message, hint="Try again.", code=ErrorCode.COMMIT_CONFLICT) from None

    def _append(
        self, connection: sa.Connection, entry: Entry, tables: TableUpdates, origins: Mapping[str, int]
    ) -> None:
        self._insert(connection, schema.entries, {**entry_to_row(entry), "known_at": entry.finished_at})
        states = (
            {
                "table": table,
                "entry": entry.id,
                "id": state.id if state else None,
                "body": state.to_dict() if state else None,
                "origin": origins.get(table, entry.id),
            }
            for table, state in tables.items()
        )
        self._insert(connection, schema.states, *states)

    def _insert(self, connection: sa.Connection, table: sa.Table, *rows: Mapping[str, Any]) -> None:
        if rows:
            connection.execute(_insert_into(table), [{**row, "branch": self._branch} for row in rows])

    # Runs and entries

    def head(self, entry: int | None = None) -> Head:
        """Read the project's data as of an entry, by default the last one."""
        head = Head(entry=self.last_entry_id() if entry is None else entry)
        entries, states, decisions = self._entries, self._states, self._decisions

        # At most two entries for each dataset: its last one that is in force, and its last one that is not.
        last_ids = sa.select(sa.func.max(entries.c.id)).where(entries.c.id <= head.entry).correlate(None)
        last_ids = last_ids.group_by(entries.c.dataset, entries.c.in_force)
        for row in self._select(sa.select(entries).where(entries.c.id.in_(last_ids)).order_by(entries.c.id)):
            latest = head.latest[row["dataset"]] = entry_from_row(row)
            if latest.in_force:
                head.in_force[latest.dataset] = latest

        for row in self._select(self._last_states_query(head.entry).where(states.c.id.is_not(None))):
            head.states[row["table"]] = TableState.from_dict(row["body"])

        subjects, last_id = (decisions.c.dataset, decisions.c.feeds), sa.func.max(decisions.c.id).label("id")
        for row in self._select(sa.select(*subjects, last_id).group_by(*subjects).order_by(last_id)):
            head.last_decision_ids |= dict.fromkeys(filter(None, (row["dataset"], row["feeds"])), row["id"])
        return head

    def _last_states_query(self, until: int) -> sa.Select[Any]:
        """Return the query for each table's last row in `states` up to an entry."""
        states = self._states
        last_states = sa.select(states.c.table, sa.func.max(states.c.entry)).where(states.c.entry <= until)
        is_last = sa.tuple_(states.c.table, states.c.entry).in_(last_states.group_by(states.c.table).correlate(None))
        return sa.select(states).where(is_last)

    def last_entry_id(self, at: datetime | None = None) -> int:
        """Return the id of the last entry, or of the last one that was known `at` a time. It is 0 if there is none."""
        query = sa.select(sa.func.max(self._entries.c.id))
        if at:
            query = query.where(self._entries.c.known_at <= at)
        return self._scalar(query) or 0

    def first_run_id(self) -> str | None:
        """Return the id of the branch's own first run. It tells a history from one that was started afresh."""
        own_runs = sa.select(schema.runs.c.id).where(schema.runs.c.branch == self._branch)
        run_id: str | None = self._scalar(own_runs.order_by(schema.runs.c.started_at).limit(1))
        return run_id

    def end_of_run(self, run: str) -> tuple[int, datetime] | None:
        """Return the id of the last entry and the time at the end of a run, or None if there is no such run."""
        runs, entries = self._runs, self._entries
        entry = sa.func.coalesce(sa.func.max(entries.c.id), sa.func.max(runs.c.after_entry))
        time = sa.func.coalesce(sa.func.max(entries.c.known_at), sa.func.max(runs.c.started_at))
        query = sa.select(entry.label("entry"), time.label("time"))
        query = query.select_from(runs.outerjoin(entries, entries.c.run == runs.c.id))
        rows = self._select(query.where(runs.c.id == run).group_by(runs.c.id))
        return (rows[0]["entry"], rows[0]["time"]) if rows else None

    def history(self, after: int = 0, until: int | None = None) -> list[tuple[Run, Entry]]:
        """Return the entries with their runs, oldest first."""
        entries = self._entries
        return self._entries_with_runs(
            entries.c.id > after if until is None else entries.c.id.between(after + 1, until)
        )

    def _entries_with_runs(self, condition: sa.ColumnElement[bool]) -> list[tuple[Run, Entry]]:
        runs, entries = self._runs, self._entries
        run_columns = [runs.c[item.name].label(f"run_{item.name}") for item in fields(Run)]
        query = sa.select(entries, *run_columns).join(runs, entries.c.run == runs.c.id)
        rows = self._select(query.where(condition).order_by(entries.c.id))
        return [(Run(*(row[column.name] for column in run_columns)), entry_from_row(row)) for row in rows]

    def last_build(self, dataset: str, until: int) -> tuple[Run, Entry] | None:
        """Return the run and entry that computed the rows which a dataset had at an entry.

        Entries that only checked the dataset again are skipped, and a rollback leads to the build that it restored.
        """
        entries = self._entries
        conditions = entries.c.dataset == dataset, self._is_build, entries.c.id <= until
        entry_id = self._scalar(sa.select(sa.func.max(entries.c.id)).where(*conditions))
        if not entry_id:
            return None
        [(run, entry)] = self.history(entry_id - 1, entry_id)
        return self.last_build(dataset, entry.restores) if entry.restores else (run, entry)

    @property
    def _is_build(self) -> sa.ColumnElement[bool]:
        """The condition that an entry has computed or restored the rows that it published."""
        entries = self._entries
        return sa.and_(entries.c.in_force, sa.or_(entries.c.mode.is_not(None), entries.c.restores.is_not(None)))

    def last_entry_per_code_version(self) -> list[tuple[str, int]]:
        """Return, for each dataset and each version of its code, the dataset and the id of its last build."""
        entries = self._entries
        query = sa.select(entries.c.dataset, sa.func.max(entries.c.id).label("id"))
        query = query.where(entries.c.in_force, entries.c.mode.is_not(None))
        rows = self._select(query.group_by(entries.c.dataset, entries.c.code))
        return [(row["dataset"], row["id"]) for row in rows]

    # Table states and their files

    def find_state(self, state_id: str) -> TableState | None:
        query = sa.select(self._states.c.body).where(self._states.c.id == state_id)
        return _state_from_body(self._scalar(query.limit(1)))

    def state(self, state_id: str) -> TableState:
        """Return a state that is known to exist, such as one that an entry has pinned."""
        replaced = next((state for state in list(self._replaced_states.values()) if state.id == state_id), None)
        state = replaced or self.find_state(state_id)
        assert state is not None
        return state

    def state_at(self, table: str, entry: int) -> TableState | None:
        """Return the state that a table had at an entry, or None if it did not exist then."""
        states = self._states
        query = sa.select(states.c.body).where(states.c.table == table, states.c.entry <= entry)
        return _state_from_body(self._scalar(query.order_by(states.c.entry.desc()).limit(1)))

    def states_after(self, table: str, state_id: str) -> list[TableState | None]:
        """Return the states that a table has had since this one, oldest first. None stands for its removal."""
        states = self._states
        since = self._last_entry_of_state(state_id, "entry")
        if not since:
            return []
        query = sa.select(states.c.body).where(states.c.table == table, states.c.entry > since).order_by(states.c.entry)
        return [_state_from_body(row["body"]) for row in self._select(query)]

    def state_history(self, table: str, until: int) -> list[tuple[datetime, TableState | None]]:
        """Return each state that a table had up to an entry, with the time at which it was published."""
        entries, states = self._entries, self._states
        query = sa.select(entries.c.known_at, states.c.body).join_from(states, entries, states.c.entry == entries.c.id)
        query = query.where(sa.func.lower(states.c.table) == sa.func.lower(table), states.c.entry <= until)
        rows = self._select(query.order_by(states.c.entry))
        return [(row["known_at"], _state_from_body(row["body"])) for row in rows]

    def origin_of_state(self, state_id: str) -> tuple[Run, Entry]:
        """Return the run and entry that published a state's rows."""
        if origin := self._latest_origins.get(state_id):
            return origin
        entry_id = self._last_entry_of_state(state_id, "origin")
        return self.history(entry_id - 1, entry_id)[0]

    def _last_entry_of_state(self, state_id: str, column: str) -> int:
        """Return a state's greatest `entry` or `origin`, or 0. A rollback names a state a second time."""
        return self._scalar(sa.select(sa.func.max(self._states.c[column])).where(self._states.c.id == state_id)) or 0

    def files(self, paths: Collection[str] | None = None) -> list[StoredFile]:
        """Return the table files that have been published, or only these, each with its size and checksum."""
        files = branches.visible_rows(self._branch, schema.files)
        query = sa.select(*(files.c[item.name] for item in fields(StoredFile))).order_by(files.c.entry, files.c.path)
        if paths is not None:
            query = query.where(files.c.path.in_(paths))
        return [StoredFile(**row) for row in self._select(query)]

    def all_paths(self) -> set[str]:
        """Return the paths of the files that any state names, on any branch."""
        query = sa.select(schema.states.c.body).where(schema.states.c.id.is_not(None))
        with self._database.transaction() as connection:
            return {path for body in connection.scalars(query) for path in TableState.from_dict(body).paths}

    # Deliveries

    def deliveries(self, source: str | None = None, until: int | None = None) -> list[Delivery]:
        """Return the accepted and refused deliveries up to an entry, in the order of their arrival."""
        deliveries = self._deliveries
        query = sa.select(*(deliveries.c[item.name] for item in fields(Delivery))).order_by(deliveries.c.id)
        if source is not None:
            query = query.where(deliveries.c.source == source)
        if until is not None:
            query = query.where(deliveries.c.entry <= until)
        return [Delivery(**row) for row in self._select(query)]

    def landing_digests(self) -> dict[str, str]:
        """Return the SHA-256 of each version of a landing file on S3 that has been read, by its signature."""
        return {row["signature"]: row["sha256"] for row in self._select(sa.select(schema.digests))}

    def record_landing_digests(self, digests: Mapping[str, str]) -> None:
        if digests and self._database.exists():
            rows = [{"signature": signature, "sha256": sha256} for signature, sha256 in digests.items()]
            with self._database.transaction() as connection:
                connection.execute(schema.digests.insert(), rows)

    # Decisions and their outbox

    def decisions(self, dataset: str | None = None, until: int | None = None, after: int = 0) -> list[Decision]:
        """Return the decisions, oldest first, including those that were undone. The bounds are decisions' ids."""
        decisions = self._decisions
        query = sa.select(decisions).where(decisions.c.id > after).order_by(decisions.c.id)
        if dataset is not None:
            query = query.where(decisions.c.dataset == dataset)
        if until is not None:
            query = query.where(decisions.c.id <= until)
        return [Decision(**row) for row in self._select(query)]

    def last_decision_id(self, at: datetime | None = None) -> int:
        """Return the id of the last decision, or of the last one that was made by a time. It is 0 if there is none."""
        query = sa.select(sa.func.max(self._decisions.c.id))
        if at:
            query = query.where(self._decisions.c.decided_at <= at)
        return self._scalar(query) or 0

    def record_decision(
        self, decision: Decision, seen: Sequence[Decision], message: OutboxMessage | None = None
    ) -> Decision:
        """Append a decision and its outbox message in one transaction, and return the decision with its id.

        This takes no lock, so it need not wait for a build. It raises if there is a newer decision than those `seen`.
        """
        assert message is None or self._branch == PRODUCTION
        decision = replace(decision, id=next_decision_id(seen))
        conflict = CommitConflictError("Someone else decided at the same moment.", hint="Try again.")
        with self._database.transaction() as connection:
            branches.create_if_missing(connection, self._branch)
            # On a branch the id may be taken by a row of production, which the primary key does not catch.
            if connection.scalar(sa.select(self._decisions.c.id).where(self._decisions.c.id == decision.id)):
                raise conflict
            try:
                self._insert(connection, schema.decisions, asdict(decision))
            except sa.exc.IntegrityError:
                raise conflict from None
            if message:
                connection.execute(schema.messages.insert().values(asdict(replace(message, decision=decision.id))))
        logger.info("Committed decision %d: %s on %s", decision.id, decision.kind, decision.dataset)
        return decision

    def messages(self) -> list[OutboxMessage]:
        """Return the outbox's messages, sent or not, oldest first. A data branch has none."""
        if self._branch != PRODUCTION:
            return []
        query = sa.select(schema.messages).order_by(schema.messages.c.decision)
        return [OutboxMessage(**row) for row in self._select(query)]

    def attempts(self, message: str | None = None) -> list[SendAttempt]:
        """Return the attempts to send the message with this id, or any message, oldest first."""
        query = sa.select(schema.attempts).order_by(schema.attempts.c.at)
        if message:
            query = query.where(schema.attempts.c.message == message)
        return [SendAttempt(**row) for row in self._select(query)]

    def record_attempt(self, attempt: SendAttempt) -> None:
        with self._database.transaction() as connection:
            connection.execute(schema.attempts.insert().values(asdict(attempt)))

    def erasures(self) -> list[Erasure]:
        """Return the erasures, which all branches share. `ErasureLog` makes them."""
        return ErasureLog(self._database).all()

    # Data branches

    def branches(self) -> list[DataBranch]:
        """Return all data branches, by name."""
        return branches.all_branches(self._database)

    def fork_point(self) -> DataBranch | None:
        """Return where this branch left production, or None for production and a branch that does not exist yet."""
        return next((branch for branch in self.branches() if branch.name == self._branch), None)

    def create_branch(self) -> None:
        """Fork this branch from production, unless it exists. From then on it no longer sees production's new rows."""
        if self._branch != PRODUCTION:
            with self._database.transaction() as connection:
                branches.create_if_missing(connection, self._branch)

    def delete_branch(self) -> None:
        """Delete this branch's own rows. Its files stay in the warehouse."""
        with self._database.transaction() as connection:
            branches.delete(connection, self._branch)

    # Releases

    def releases(self) -> list[Release]:
        """Return production's releases and rollbacks, oldest first."""
        return [Release(**row) for row in self._select(sa.select(schema.releases).order_by(schema.releases.c.id))]

    def current_release(self) -> Release | None:
        """Return the last release or rollback, which names the code that production runs."""
        rows = self._select(sa.select(schema.releases).order_by(schema.releases.c.id.desc()).limit(1))
        return Release(**rows[0]) if rows else None

    def commit_release(self, release: Release) -> None:
        """Record a release and hand this branch's builds to production, in one transaction."""
        with self._append_transaction() as connection:
            branches.promote_to_production(connection, self._branch, release.made_at)
            connection.execute(schema.releases.insert().values(asdict(release)))
        logger.info("Committed release %d of commit %s", release.id, release.commit)

    def commit_rollback(
        self, release: Release, run: Run, restored: Sequence[tuple[Entry, TableUpdates]], decisions: Sequence[Decision]
    ) -> None:
        """Record a rollback with its run, its decisions and the entries that restore states, in one transaction."""
        with self._append_transaction() as connection:
            self._insert(connection, schema.decisions, *map(asdict, decisions))
            self._insert(connection, schema.runs, {**asdict(run), "after_entry": release.after_entry})
            for entry_id, (entry, tables) in enumerate(restored, release.after_entry + 1):
                self._append(connection, replace(entry, id=entry_id), tables, {})
            connection.execute(schema.releases.insert().values(asdict(release)))
        logger.info("Committed a rollback to commit %s, with %d entries", release.commit, len(restored))

    # What the Iceberg catalog shows

    def mirrored_tables(self) -> dict[str, tuple[str, str]]:
        """Return, for each Iceberg table, the id of its state and the catalog address that it was written for."""
        rows = self._select(sa.select(schema.mirrors).where(schema.mirrors.c.branch == self._branch))
        return {row["table"]: (row["state"], row["place"]) for row in rows}

    def record_mirrored_table(self, table: str, state: TableState | None, address: str) -> None:
        """Record which state an Iceberg table shows, or with None that it has been dropped."""
        with self._database.transaction() as connection:
            connection.execute(_FORGET_MIRROR, {"branch": self._branch, "table": table})
            if state:
                self._insert(connection, schema.mirrors, {"table": table, "state": state.id, "place": address})

    def clear_mirrored_tables(self) -> None:
        """Forget what the catalog shows, so that every Iceberg table is written again."""
        if self.mirrored_tables():
            with self._database.transaction() as connection:
                connection.execute(schema.mirrors.delete().where(schema.mirrors.c.branch == self._branch))


@cache
def _insert_into(table: sa.Table) -> sa.Insert:
    """Return one statement for each table, which SQLAlchemy then recognises without looking at its parts."""
    return table.insert()


def _state_from_body(body: Mapping[str, Any] | None) -> TableState | None:
    return TableState.from_dict(body) if body else None


def entry_to_row(entry: Entry) -> dict[str, object]:
    return {
        **vars(entry),
        "checks": [asdict(check) for check in entry.checks],
        "reason": entry.reason,
        "reasons": [reason.to_dict() for reason in entry.reasons],
        "problems": [problem.to_dict() for problem in entry.problems],
    }


def entry_from_row(row: sa.RowMapping) -> Entry:
    values = {item.name: row[item.name] for item in fields(Entry)}
    values["inputs"] = {table: PinnedInput(*pinned) for table, pinned in row["inputs"].items()}
    values["checks"] = tuple(CheckResult.from_dict(check) for check in row["checks"])
    values["warnings"] = tuple(row["warnings"])
    if row["reasons"] is None:
        # Format 1 stored only the texts.
        values["reasons"] = reasons_of_first_release(row["reason"])
        values["problems"] = (Problem(row["error"]),) if row["error"] else ()
    else:
        values["problems"] = tuple(map(Problem.from_dict, row["problems"]))
        values["reasons"] = tuple(map(Reason.from_dict, row["reasons"]))
    return Entry(**values)
