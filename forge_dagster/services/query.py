"""`forge query`: runs a user's SQL over the published tables, as they are or as they were.

Each table that the query names becomes a view of its masked rows, and the user's text then runs unchanged. A call such
as `orders(known_at := '2024-01-31')` is replaced by a view of its own first.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from forge_dagster.build.workspace import Workspace
from forge_dagster.core.errors import ErrorCode, ForgeError, InvalidError, Location
from forge_dagster.core.quoting import Sql, literal, table_ident
from forge_dagster.core.table_names import SYSTEM_TABLES, find_name, unversioned
from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.core.wording import suggest
from forge_dagster.ontology.parameters import argument_text
from forge_dagster.services.point_in_time import PointInTime, TimeLike
from forge_dagster.services.session import Session, open_session, with_compile_cache
from forge_dagster.sql.engine import Engine, SqlError
from forge_dagster.sql.statement import Statement
from forge_dagster.sql.text import fill_parameters, find_parameters, location_at
from forge_dagster.sql.time_travel import TIME_ARGUMENTS, TimeTravelCall, replace_time_travel_calls

if TYPE_CHECKING:
    from forge_dagster.ontology.compiler.consumers import NamedQuery

#: Errors count their lines from here, since the query is in no file.
_QUERY_START = Location("query", 1)


@contextmanager
def prepare_query(
    workspace: Workspace,
    sql: str,
    valid_at: TimeLike | None,
    known_at: TimeLike | None,
    role: str | None,
    arguments: Mapping[str, object],
) -> Iterator[tuple[Engine, str]]:
    """Yield an engine and the query to run on it, so that the caller can fetch or export the rows as it likes.

    `sql` is a SELECT or the name of a declared query, and `arguments` has a value for each `$name` in it. If the query
    fails within the block, the error is explained in terms of the user's text.
    """
    workspace = with_compile_cache(workspace)
    declared = _declared_query(workspace, sql.strip()) if re.fullmatch(r"\w+", sql.strip()) else None
    with open_session(workspace, role, valid_at, known_at) as session:
        engine = session.engine
        if declared:
            texts = {name: argument_text(value) for name, value in arguments.items()}
            sql = fill_parameters(declared.sql, declared.parameters.as_sql(declared.parameters.validate(engine, texts)))
        else:
            sql = fill_parameters(sql, _constants(sql, arguments))
        binder = _TableBinder(session, valid_at, known_at)
        sql = replace_time_travel_calls(sql, _QUERY_START, binder.bind_call)
        statement = Statement.parse_query(engine, sql, _QUERY_START)
        session.policy.validate_query(statement)
        binder.bind_tables(statement)
        if _is_show_tables(statement):
            names = sorted(filter(session.policy.can_read, session.tables.queries))
            yield engine, f"SELECT unnest({literal(names)}) AS name"
            return
        try:
            # DuckDB allows no view of a PIVOT whose columns depend on the data.
            create = engine.materialize if statement.has_dynamic_pivot else engine.create_view
            yield engine, f"FROM {create(statement.text)}"
        except SqlError as error:
            if error.from_storage:
                raise
            raise binder.explain(error, statement) from None


def _declared_query(workspace: Workspace, name: str) -> "NamedQuery":
    compiled = workspace.compiled()
    queries = compiled.consumers.queries
    if found := find_name(name, queries):
        return queries[found]
    if find_name(name, compiled.steps):
        hint = f'To read a dataset, write "FROM {name}".'
    else:
        hint = suggest(name, queries) or "Write a SELECT, or declare it under ontology/."
    raise InvalidError(f'There is no query "{name}".', hint=hint, code=ErrorCode.UNKNOWN_NAME, fields={"query": name})


def _constants(sql: str, arguments: Mapping[str, object]) -> dict[str, Sql]:
    """Return the SQL for each parameter of a query. A text is in brackets, or it could name a file."""
    used = {name: offset for offset, name in find_parameters(sql)}
    for name in used.keys() - arguments.keys():
        location = location_at(_QUERY_START, sql, used[name])
        hint = f"Add --param {name}=VALUE, or give it in params."
        raise InvalidError(f"${name} has no value.", location, hint, fields={"parameter": name})
    constants = {}
    for name, value in arguments.items():
        fields = {"parameter": name}
        if name not in used:
            message, hint = f'The query has no parameter "{name}".', suggest(name, used) or f"Write ${name} in it."
            raise InvalidError(message, hint=hint, code=ErrorCode.UNKNOWN_NAME, fields=fields)
        try:
            constants[name] = Sql(f"({literal(value)})" if isinstance(value, str) else literal(value))
        except TypeError:
            message = f"${name} cannot be a {type(value).__name__}."
            raise InvalidError(message, hint="Give a text, a number, a time or a list.", fields=fields) from None
    return constants


def _is_show_tables(statement: Statement) -> bool:
    return statement.tree.get("from_table", {}).get("type") == "SHOW_REF" and not statement.tables


class _TableBinder:
    """Creates the views through which one query reads its tables."""

    def __init__(self, session: Session, valid_at: TimeLike | None, known_at: TimeLike | None) -> None:
        self._session = session
        self._engine = session.engine
        self._valid_at = valid_at
        self._known_at = known_at
        #: The table behind each view that stands for a call.
        self._called_tables: dict[str, str] = {}
        #: Each known time is resolved once, so a build that publishes meanwhile cannot show in only some tables.
        self._known_times: dict[TimeLike | None, PointInTime] = {known_at: session.time}

    def bind_tables(self, statement: Statement) -> None:
        """Create a view for each table that the query names without a call."""
        for written, location in statement.tables.items():
            if written not in self._called_tables:
                table = _find_table(self._session, written, location, self._known_at)
                self._engine.bind(table, self._session.table_sql(table, location))

    def bind_call(self, call: TimeTravelCall) -> str:
        """Create a view of a table at the times of a call, and return the SQL that replaces the call."""
        times = self._evaluate_arguments(call)
        known_at = times.get("known_at", self._known_at)
        try:
            session = self._session_at(times.get("valid_at", self._valid_at), known_at)
        except InvalidError as error:
            raise InvalidError.of(replace(error.problems[0], location=call.location)) from None
        table = _find_table(session, call.table, call.location, known_at)
        # Each view has a schema of its own, so that the query can still refer to it by the table's name.
        view = f"{INTERNAL_PREFIX}{len(self._called_tables)}.{table.rpartition('.')[2]}"
        self._engine.bind(view, session.table_sql(table, call.location))
        self._called_tables[view] = table
        return table_ident(view)

    def _session_at(self, valid_at: TimeLike | None, known_at: TimeLike | None) -> Session:
        if known_at not in self._known_times:
            self._known_times[known_at] = self._session.time_of(None, known_at)
        return self._session.at(self._known_times[known_at].with_valid_time(valid_at))

    def _evaluate_arguments(self, call: TimeTravelCall) -> dict[str, str]:
        """Return the times that a call gives, by name. They may be any constant SQL."""
        if not call.arguments.strip():
            return {}
        self._session.policy.validate_time_arguments(call)
        try:
            [given] = self._engine.sample(f"SELECT unnest(struct_pack({call.arguments}\n))", 1)
        except SqlError:
            hint = f"Write {call.table}(valid_at := '2024-01-31', known_at := 'a time or a run'), with one or both."
            raise InvalidError(f"{call.table} takes constant times by name.", call.location, hint) from None
        for name in given:
            if name.lower() not in TIME_ARGUMENTS:
                raise InvalidError(f'{call.table} takes no "{name}".', call.location, suggest(name, TIME_ARGUMENTS))
        return {name.lower(): value for name, value in given.items() if value is not None}

    def explain(self, error: SqlError, statement: Statement) -> ForgeError:
        """Return the error to show for a query that failed, with its line and a hint."""
        columns = {
            self._called_tables.get(view, view): self._engine.columns(f"FROM {table_ident(view)}")
            for view in statement.tables
        }
        problem = statement.explain_error(error, Engine.create_statement(statement.text), columns)
        reads_a_version = any(table != unversioned(table) for table in columns)
        if reads_a_version and "Conversion" in error.details.get("exception_type", ""):
            hint = "A migration's backward may fail on an object. The type's check readable lists those."
            problem = replace(problem, hint=hint)
        return ForgeError.of(problem) if error.systemic else InvalidError.of(problem)


def _find_table(session: Session, name: str, location: Location, known_at: TimeLike | None) -> str:
    """Return the table that a query means by a name, or raise an error that says why there is none."""
    tables = list(session.tables.queries)
    if found := find_name(name, tables):
        return found

    def error(message: str, hint: str, code: ErrorCode) -> InvalidError:
        return InvalidError(message, location, hint, code=code, fields={"table": name})

    type_table, at_sign, number = name.partition("@")
    if at_sign and (found := find_name(type_table, session.tables.published)):
        model = session.tables.published[found].model
        readable = ", ".join(f"{model.name}@{version.number}" for version in model.versions if version.readable)
        if number in map(str, range(1, model.number)):
            raise error(f"{model.name}@{number} is retired.", f"Choose from: {readable}.", ErrorCode.NOT_FOUND)
        raise error(f"{model.name}@{number} has not been built.", f"Choose from: {readable}.", ErrorCode.NOT_BUILT)
    if known_at is not None:
        raise error(f'There was no table "{name}" at {known_at}.', suggest(name, tables), ErrorCode.UNKNOWN_NAME)

    manifest = session.workspace.cached_manifest()
    is_declared = manifest is not None and find_name(name, (node.dataset for node in manifest.nodes.values()))
    nothing_is_built = set(tables) <= set(SYSTEM_TABLES)
    if is_declared or nothing_is_built:
        raise error(f'"{name}" has not been built.', "Run forge build.", ErrorCode.NOT_BUILT)
    raise error(f'There is no table "{name}".', suggest(name, tables), ErrorCode.UNKNOWN_NAME)
