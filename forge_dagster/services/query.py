"""SQL over the published tables, as they are or as they were."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from forge_dagster.build.declarations import read_config
from forge_dagster.build.workspace import Workspace
from forge_dagster.core.errors import Diagnostics, ForgeError, InvalidError, Location
from forge_dagster.core.quoting import literal, table_ident
from forge_dagster.core.table_names import find_name, unversioned
from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.core.wording import suggest
from forge_dagster.services.point_in_time import PointInTime, TimeLike
from forge_dagster.services.readable_tables import ReadableTables
from forge_dagster.sql.engine import Engine, SqlError
from forge_dagster.sql.statement import Statement
from forge_dagster.sql.time_travel import TIME_ARGUMENTS, TimeTravelCall, replace_time_travel_calls

if TYPE_CHECKING:
    from forge_dagster.build.compiler import CompiledProject
    from forge_dagster.services.access import AccessPolicy

_START = Location("query", 1)


def open_read_engine(workspace: Workspace, spill: Path | None = None) -> Engine:
    """An engine that writes nothing of the project's. What is published stays readable while forge.yaml is broken."""
    workspace.require_branch()
    config = read_config(workspace.code().folder, Diagnostics())
    return Engine(workspace.store.warehouse, config.engine.options if config else {}, spill=spill)


def access_of(workspace: Workspace, role: str | None, engine: Engine) -> "AccessPolicy | None":
    if role is None:
        return None
    from forge_dagster.services.access import AccessPolicy

    return AccessPolicy.of(workspace.compiled(), role, engine, workspace.store.ledger)


@contextmanager
def prepare_query(
    workspace: Workspace, sql: str, valid_at: TimeLike | None, known_at: TimeLike | None, role: str | None = None
) -> Iterator[tuple[Engine, str]]:
    """An engine with the query's tables, and the query to run on it. `sql` may be the name of a declared query."""
    is_name = re.fullmatch(r"\w+", sql.strip()) is not None
    workspace = replace(workspace, compile_cache={}) if workspace.compile_cache is None else workspace
    if is_name:
        sql = _named(workspace.compiled(), sql.strip())
    with open_read_engine(workspace) as engine:
        access = access_of(workspace, role, engine)
        binder = _Binder(workspace, engine, valid_at, known_at, access)
        tables = binder.tables(valid_at, known_at)
        statement = Statement.parse_query(engine, replace_time_travel_calls(sql, _START, binder.bind_call), _START)
        if access:
            access.vet(statement)
        for written, location in statement.tables.items():
            if written not in binder.called:
                name = binder.find(written, location, tables, known_at)
                engine.bind(name, binder.rows(name, tables, location))
        if statement.tree.get("from_table", {}).get("type") == "SHOW_REF" and not statement.tables:
            names = sorted(name for name in tables.queries if access is None or access.allows(name, tables))
            yield engine, f"SELECT unnest({literal(names)}) AS name"
            return
        query = statement.text
        try:
            result = engine.materialize(query) if statement.has_dynamic_pivot else engine.create_view(query)
            yield engine, f"FROM {result}"
        except SqlError as error:
            if error.from_storage:
                raise
            columns = {binder.called.get(t, t): engine.columns(f"FROM {table_ident(t)}") for t in statement.tables}
            problem = statement.explain_error(error, Engine.create_statement(query), columns)
            hint = problem.hint
            if "Conversion" in error.details.get("exception_type", "") and any(t != unversioned(t) for t in columns):
                hint = "A migration's backward may fail on an object. The type's check readable lists those."
            raise (ForgeError if error.systemic else InvalidError)(problem.message, problem.location, hint) from None


def _named(compiled: "CompiledProject", name: str) -> str:
    queries = compiled.consumers.queries
    if found := find_name(name, queries):
        return queries[found].sql
    hint = f'To read a dataset, write "FROM {name}".' if find_name(name, compiled.steps) else suggest(name, queries)
    raise InvalidError(f'There is no query "{name}".', hint=hint or "Write a SELECT, or declare it under ontology/.")


@dataclass(frozen=True)
class _Binder:
    """`called` holds the table behind each view that stands for a call."""

    workspace: Workspace
    engine: Engine
    valid_at: TimeLike | None
    known_at: TimeLike | None
    access: "AccessPolicy | None"
    called: dict[str, str] = field(default_factory=dict)
    _moments: dict[TimeLike | None, PointInTime] = field(default_factory=dict)

    def tables(self, valid_at: TimeLike | None, known_at: TimeLike | None) -> ReadableTables:
        ledger = self.workspace.store.ledger
        # Also keeps a build that publishes meanwhile from showing in some of the query's tables.
        if known_at not in self._moments:
            self._moments[known_at] = PointInTime.of(ledger, None, known_at)
        return ReadableTables(self.engine, ledger, self._moments[known_at].with_valid_time(valid_at))

    def rows(self, name: str, tables: ReadableTables, location: Location) -> str:
        return self.access.rows(name, tables, location) if self.access else tables.queries[name]()

    def find(self, name: str, location: Location, tables: ReadableTables, known_at: TimeLike | None) -> str:
        known = list(tables.queries)
        if found := find_name(name, known):
            return found
        table, at, number = name.partition("@")
        if at and (found := find_name(table, tables.published)):
            model = tables.published[found].model
            readable = ", ".join(f"{model.name}@{each.number}" for each in model.versions if each.readable)
            state = "is retired" if number in map(str, range(1, model.number)) else "has not been built"
            raise InvalidError(f"{model.name}@{number} {state}.", location, f"Choose from: {readable}.")
        if known_at is not None:
            raise InvalidError(f'There was no table "{name}" at {known_at}.', location, suggest(name, known))
        manifest = self.workspace.cached_manifest()
        if (manifest and find_name(name, (node.dataset for node in manifest.nodes.values()))) or all(
            table.startswith("forge.") for table in known
        ):
            raise InvalidError(f'"{name}" has not been built.', location, "Run forge build.")
        raise InvalidError(f'There is no table "{name}".', location, suggest(name, known))

    def bind_call(self, call: TimeTravelCall) -> str:
        """The view is in a schema of its own, so that the query knows it by the table's name."""
        times = self._arguments(call)
        known_at = times.get("known_at", self.known_at)
        try:
            tables = self.tables(times.get("valid_at", self.valid_at), known_at)
        except InvalidError as error:
            raise InvalidError(error.problems[0].message, call.location, error.problems[0].hint) from None
        name = self.find(call.table, call.location, tables, known_at)
        view = f"{INTERNAL_PREFIX}{len(self.called)}.{name.rpartition('.')[2]}"
        self.engine.bind(view, self.rows(name, tables, call.location))
        self.called[view] = name
        return table_ident(view)

    def _arguments(self, call: TimeTravelCall) -> dict[str, str]:
        if not call.arguments.strip():
            return {}
        if self.access:
            self.access.vet(
                Statement.parse_query(self.engine, f"SELECT struct_pack({call.arguments}\n)", call.location), alone=True
            )
        try:
            [given] = self.engine.sample(f"SELECT unnest(struct_pack({call.arguments}\n))", 1)
        except SqlError:
            hint = f"Write {call.table}(valid_at := '2024-01-31', known_at := 'a time or a run'), with one or both."
            raise InvalidError(f"{call.table} takes constant times by name.", call.location, hint) from None
        for name in given:
            if name.lower() not in TIME_ARGUMENTS:
                raise InvalidError(f'{call.table} takes no "{name}".', call.location, suggest(name, TIME_ARGUMENTS))
        return {name.lower(): value for name, value in given.items() if value is not None}
