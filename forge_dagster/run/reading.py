"""SQL over the published tables, as they are or as they were."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from forge_dagster.engine.session import Engine, SqlError
from forge_dagster.errors import Findings, ForgeError, InvalidError, Place, suggest
from forge_dagster.loader.yaml import read_document
from forge_dagster.plan.files import CONFIG
from forge_dagster.quoting import literal, table_ident
from forge_dagster.run.moment import Moment, Time
from forge_dagster.run.tables import Tables
from forge_dagster.run.workspace import Workspace
from forge_dagster.specs.config import Config
from forge_dagster.sql.moments import AXES, Call, with_calls_replaced
from forge_dagster.sql.statement import Statement
from forge_dagster.tables import INTERNAL, find_name

_START = Place("query", 1)


def reader(workspace: Workspace) -> Engine:
    """An engine that writes nothing of the project's. What is published stays readable while forge.yaml is broken."""
    options: dict[str, Any] = {}
    try:
        document = read_document(workspace.root, CONFIG)
        if config := Config.parse(document, document.place, Findings()):
            options = config.engine.options
    except ForgeError:
        pass
    return Engine(workspace.store.warehouse, options)


@contextmanager
def reading(
    workspace: Workspace, sql: str, valid_at: Time | None, known_at: Time | None
) -> Iterator[tuple[Engine, str]]:
    """An engine with the query's tables, and the query to run on it."""
    with reader(workspace) as engine:
        binder = _Binder(workspace, engine, valid_at, known_at)
        tables = binder.tables(valid_at, known_at)
        try:
            statement = Statement.parse(engine, with_calls_replaced(sql, _START, binder.bind_call), _START)
        except InvalidError as error:
            problem = error.problems[0]
            hint = "A query is one SELECT." if "transform" in problem.hint else problem.hint
            raise InvalidError(problem.what, problem.place, hint) from None
        for written, place in statement.tables.items():
            if written not in binder.called:
                name = binder.find(written, place, tables, known_at)
                engine.bind(name, tables.queries[name]())
        if statement.tree.get("from_table", {}).get("type") == "SHOW_REF" and not statement.tables:
            yield engine, f"SELECT unnest({literal(sorted(tables.queries))}) AS name"
            return
        query = statement.text
        try:
            result = engine.table(query) if statement.pivots else engine.view(query)
            yield engine, f"FROM {result}"
        except SqlError as error:
            columns = {binder.called.get(t, t): engine.columns(f"FROM {table_ident(t)}") for t in statement.tables}
            problem = statement.explain(error, Engine.creation(query), columns)
            raise (ForgeError if error.systemic else InvalidError)(problem.what, problem.place, problem.hint) from None


@dataclass(frozen=True)
class _Binder:
    """`called` holds the table behind each view that stands for a call."""

    workspace: Workspace
    engine: Engine
    valid_at: Time | None
    known_at: Time | None
    called: dict[str, str] = field(default_factory=dict)
    _moments: dict[Time | None, Moment] = field(default_factory=dict)

    def tables(self, valid_at: Time | None, known_at: Time | None) -> Tables:
        ledger = self.workspace.store.ledger
        # Also keeps a build that publishes meanwhile from showing in some of the query's tables.
        if known_at not in self._moments:
            self._moments[known_at] = Moment.of(ledger, None, known_at)
        return Tables(self.engine, ledger, self._moments[known_at].holding_at(valid_at))

    def find(self, name: str, place: Place, tables: Tables, known_at: Time | None) -> str:
        known = list(tables.queries)
        if found := find_name(name, known):
            return found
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
        self.engine.bind(view, tables.queries[name]())
        self.called[view] = name
        return table_ident(view)

    def _arguments(self, call: Call) -> dict[str, str]:
        if not call.arguments.strip():
            return {}
        try:
            [given] = self.engine.sample(f"SELECT unnest(struct_pack({call.arguments}\n))", 1)
        except SqlError:
            hint = f"Write {call.table}(valid_at := '2024-01-31', known_at := 'a time or a run'), with one or both."
            raise InvalidError(f"{call.table} takes constant times by name.", call.place, hint) from None
        for name in given:
            if name.lower() not in AXES:
                raise InvalidError(f'{call.table} takes no "{name}".', call.place, suggest(name, AXES))
        return {name.lower(): value for name, value in given.items() if value is not None}
