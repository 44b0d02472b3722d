"""SQL over the published tables, as they are or as they were."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from forge_dagster.engine.session import Engine, SqlError
from forge_dagster.errors import Findings, ForgeError, InvalidError, Place, suggest
from forge_dagster.loader.project import read_config
from forge_dagster.quoting import literal, table_ident
from forge_dagster.run.moment import Moment, Time
from forge_dagster.run.tables import Tables
from forge_dagster.run.workspace import Workspace
from forge_dagster.sql.moments import AXES, Call, with_calls_replaced
from forge_dagster.sql.statement import Statement
from forge_dagster.tables import INTERNAL, find_name, unversioned

if TYPE_CHECKING:
    from forge_dagster.compiler.plan import Plan
    from forge_dagster.run.access import Access

_START = Place("query", 1)


def reader(workspace: Workspace, spill: Path | None = None) -> Engine:
    """An engine that writes nothing of the project's. What is published stays readable while forge.yaml is broken."""
    workspace.require_branch()
    config = read_config(workspace.code().folder, Findings())
    return Engine(workspace.store.warehouse, config.engine.options if config else {}, spill=spill)


def access_of(workspace: Workspace, role: str | None, engine: Engine) -> "Access | None":
    if role is None:
        return None
    from forge_dagster.run.access import Access

    return Access.of(workspace.plan(), role, engine, workspace.store.ledger)


@contextmanager
def reading(
    workspace: Workspace, sql: str, valid_at: Time | None, known_at: Time | None, role: str | None = None
) -> Iterator[tuple[Engine, str]]:
    """An engine with the query's tables, and the query to run on it. `sql` may be the name of a declared query."""
    is_name = re.fullmatch(r"\w+", sql.strip()) is not None
    workspace = replace(workspace, memory={}) if workspace.memory is None else workspace
    if is_name:
        sql = _named(workspace.plan(), sql.strip())
    with reader(workspace) as engine:
        access = access_of(workspace, role, engine)
        binder = _Binder(workspace, engine, valid_at, known_at, access)
        tables = binder.tables(valid_at, known_at)
        statement = Statement.parse_query(engine, with_calls_replaced(sql, _START, binder.bind_call), _START)
        if access:
            access.vet(statement)
        for written, place in statement.tables.items():
            if written not in binder.called:
                name = binder.find(written, place, tables, known_at)
                engine.bind(name, binder.rows(name, tables, place))
        if statement.tree.get("from_table", {}).get("type") == "SHOW_REF" and not statement.tables:
            names = sorted(name for name in tables.queries if access is None or access.allows(name, tables))
            yield engine, f"SELECT unnest({literal(names)}) AS name"
            return
        query = statement.text
        try:
            result = engine.table(query) if statement.pivots else engine.view(query)
            yield engine, f"FROM {result}"
        except SqlError as error:
            if error.from_storage:
                raise
            columns = {binder.called.get(t, t): engine.columns(f"FROM {table_ident(t)}") for t in statement.tables}
            problem = statement.explain(error, Engine.creation(query), columns)
            hint = problem.hint
            if "Conversion" in error.details.get("exception_type", "") and any(t != unversioned(t) for t in columns):
                hint = "A migration's backward may fail on an object. The type's check readable lists those."
            raise (ForgeError if error.systemic else InvalidError)(problem.what, problem.place, hint) from None


def _named(plan: "Plan", name: str) -> str:
    queries = plan.consumers.queries
    if found := find_name(name, queries):
        return queries[found].sql
    hint = f'To read a dataset, write "FROM {name}".' if find_name(name, plan.steps) else suggest(name, queries)
    raise InvalidError(f'There is no query "{name}".', hint=hint or "Write a SELECT, or declare it under ontology/.")


@dataclass(frozen=True)
class _Binder:
    """`called` holds the table behind each view that stands for a call."""

    workspace: Workspace
    engine: Engine
    valid_at: Time | None
    known_at: Time | None
    access: "Access | None"
    called: dict[str, str] = field(default_factory=dict)
    _moments: dict[Time | None, Moment] = field(default_factory=dict)

    def tables(self, valid_at: Time | None, known_at: Time | None) -> Tables:
        ledger = self.workspace.store.ledger
        # Also keeps a build that publishes meanwhile from showing in some of the query's tables.
        if known_at not in self._moments:
            self._moments[known_at] = Moment.of(ledger, None, known_at)
        return Tables(self.engine, ledger, self._moments[known_at].holding_at(valid_at))

    def rows(self, name: str, tables: Tables, place: Place) -> str:
        return self.access.rows(name, tables, place) if self.access else tables.queries[name]()

    def find(self, name: str, place: Place, tables: Tables, known_at: Time | None) -> str:
        known = list(tables.queries)
        if found := find_name(name, known):
            return found
        table, at, number = name.partition("@")
        if at and (found := find_name(table, tables.published)):
            model = tables.published[found].model
            readable = ", ".join(f"{model.name}@{each.number}" for each in model.versions if each.readable)
            state = "is retired" if number in map(str, range(1, model.number)) else "has not been built"
            raise InvalidError(f"{model.name}@{number} {state}.", place, f"Choose from: {readable}.")
        if known_at is not None:
            raise InvalidError(f'There was no table "{name}" at {known_at}.', place, suggest(name, known))
        outline = self.workspace.cached_outline()
        if (outline and find_name(name, (node.dataset for node in outline.nodes.values()))) or all(
            table.startswith("forge.") for table in known
        ):
            raise InvalidError(f'"{name}" has not been built.', place, "Run forge build.")
        raise InvalidError(f'There is no table "{name}".', place, suggest(name, known))

    def bind_call(self, call: Call) -> str:
        """The view is in a schema of its own, so that the query knows it by the table's name."""
        times = self._arguments(call)
        known_at = times.get("known_at", self.known_at)
        try:
            tables = self.tables(times.get("valid_at", self.valid_at), known_at)
        except InvalidError as error:
            raise InvalidError(error.problems[0].what, call.place, error.problems[0].hint) from None
        name = self.find(call.table, call.place, tables, known_at)
        view = f"{INTERNAL}{len(self.called)}.{name.rpartition('.')[2]}"
        self.engine.bind(view, self.rows(name, tables, call.place))
        self.called[view] = name
        return table_ident(view)

    def _arguments(self, call: Call) -> dict[str, str]:
        if not call.arguments.strip():
            return {}
        if self.access:
            self.access.vet(
                Statement.parse_query(self.engine, f"SELECT struct_pack({call.arguments}\n)", call.place), alone=True
            )
        try:
            [given] = self.engine.sample(f"SELECT unnest(struct_pack({call.arguments}\n))", 1)
        except SqlError:
            hint = f"Write {call.table}(valid_at := '2024-01-31', known_at := 'a time or a run'), with one or both."
            raise InvalidError(f"{call.table} takes constant times by name.", call.place, hint) from None
        for name in given:
            if name.lower() not in AXES:
                raise InvalidError(f'{call.table} takes no "{name}".', call.place, suggest(name, AXES))
        return {name.lower(): value for name, value in given.items() if value is not None}
