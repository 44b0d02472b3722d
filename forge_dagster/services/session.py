"""A session is what one call reads and decides through: an engine, the tables at one point in time, and a policy.

with open_session(workspace, role) as session:
    rows = session.engine.rows(session.table_sql("objects.Customer"))
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from forge_dagster.build.declarations import read_config
from forge_dagster.build.workspace import Workspace
from forge_dagster.core.errors import Diagnostics, Location
from forge_dagster.ontology.published import PublishedType
from forge_dagster.services.access.policy import AccessPolicy, UnrestrictedPolicy
from forge_dagster.services.point_in_time import PointInTime, TimeLike
from forge_dagster.services.readable_tables import ReadableTables
from forge_dagster.sql.engine import Engine
from forge_dagster.store.ledger.ledger import Ledger
from forge_dagster.store.readers import reading
from forge_dagster.store.records import Decision


@dataclass(frozen=True)
class Session:
    """The project at one point in time, as one caller may see it."""

    workspace: Workspace
    #: Not masked. Whatever is read from here and not through `table_sql` needs the policy's masks before it is shown.
    tables: ReadableTables
    policy: AccessPolicy

    @property
    def engine(self) -> Engine:
        return self.tables.engine

    @property
    def ledger(self) -> Ledger:
        return self.tables.ledger

    @property
    def time(self) -> PointInTime:
        return self.tables.time

    @property
    def decisions(self) -> list[Decision]:
        """All decisions so far. In a live session, those up to its known time."""
        return self.ledger.decisions(until=self.time.last_decision)

    def at(self, time: PointInTime) -> Self:
        """Return the same caller's session at another point in time. It shares the engine."""
        tables = self.tables.at(time)
        return replace(self, tables=tables, policy=self.policy.for_tables(tables))

    def unrestricted(self) -> Self:
        """Return the session without its role, for work whose result the caller is not shown."""
        return replace(self, policy=UnrestrictedPolicy(self.tables))

    def time_of(self, valid_at: TimeLike | None, known_at: TimeLike | None) -> PointInTime:
        """Resolve other times that the caller has given. They are live if this session is."""
        return PointInTime.of(self.ledger, valid_at, known_at, live=self.time.last_decision is not None)

    def table_sql(self, table: str, location: Location | None = None) -> str:
        """Return the query for a table's rows as the caller may see them. Raise if the caller may not read it."""
        return self.policy.table_sql(table, location)

    def type_for_lookup(self, name: str, known_at: TimeLike | None = None) -> PublishedType:
        """Return an object type, and raise unless the caller may look up its objects by key."""
        published = self.tables.object_type(name, known_at)
        self.policy.require_lookup(published.model.table)
        return published


@contextmanager
def open_session(
    workspace: Workspace,
    role: str | None,
    valid_at: TimeLike | None = None,
    known_at: TimeLike | None = None,
    *,
    live: bool = False,
) -> Iterator[Session]:
    """Open a session for a role, or an unrestricted one for None. The times default to now.

    A `live` session also shows the actions that no build has applied yet. All sessions of a server are live.
    """
    workspace = with_compile_cache(workspace)
    ledger, serving = workspace.store.ledger, workspace.serving
    with reading(workspace.store), serving.engine() if serving else open_read_engine(workspace) as engine:
        time = PointInTime.of(ledger, valid_at, known_at, live=live or serving is not None)
        tables = ReadableTables(engine, ledger, time, overlays=serving)
        policy = _policy_of(workspace, role, tables, is_now=known_at is None)
        with policy.redacting_errors():
            yield Session(workspace, tables, policy)


def with_compile_cache(workspace: Workspace) -> Workspace:
    """Return a workspace that compiles only once, however many parts of a call need the compiled project."""
    has_cache = workspace.compile_cache is not None or workspace.serving
    return workspace if has_cache else replace(workspace, compile_cache={})


def open_read_engine(workspace: Workspace, spill: Path | None = None) -> Engine:
    """Open an engine without compiling the project, so that data stays readable while its files are broken."""
    workspace.require_branch()
    config = read_config(workspace.code().folder, Diagnostics())
    return Engine(workspace.store.warehouse, config.engine.options if config else {}, spill=spill)


def _policy_of(workspace: Workspace, role: str | None, tables: ReadableTables, is_now: bool) -> AccessPolicy:
    if role is None:
        return UnrestrictedPolicy(tables)
    # This imports all of lineage, which a query without a role does not need.
    from forge_dagster.services.access.role import RolePolicy, find_role

    rules = workspace.access_rules(tables.time.head if is_now else tables.ledger.head())
    return RolePolicy(rules, find_role(rules, role), tables, workspace.memo_file)
