"""SQL over the published tables, as they are or as they were."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, date, datetime, time
from functools import partial
from typing import Any

from forge_dagster.datatypes import INSTANT, TEXT
from forge_dagster.engine.session import Engine, SqlError, empty
from forge_dagster.errors import Findings, ForgeError, InvalidError, Place, suggest
from forge_dagster.loader.yaml import read_document
from forge_dagster.ontology.objects import REJECT_COLUMNS, REJECTS
from forge_dagster.plan.files import CONFIG
from forge_dagster.quoting import literal, table_ident
from forge_dagster.run.workspace import Workspace
from forge_dagster.sources.rows import SourceQueries
from forge_dagster.specs.config import Config, Source
from forge_dagster.sql.statement import Statement
from forge_dagster.steps.source import deliveries_in
from forge_dagster.store.ledger import Ledger
from forge_dagster.tables import find_name

Moment = str | date | datetime
_RUNS = {
    **dict.fromkeys(("run", "dataset", "status", "mode", "reason", "commit"), TEXT),
    "dirty": "BOOLEAN",
    "rows": "BIGINT",
    "inputs": "JSON",
    "checks": "JSON",
    "error": TEXT,
    **dict.fromkeys(("started_at", "finished_at"), INSTANT),
}
_DELIVERIES = {
    "source": TEXT,
    "number": "INTEGER",
    "path": TEXT,
    "arrived_at": INSTANT,
    "rows": "BIGINT",
    "size": "BIGINT",
    "sha256": TEXT,
    "reading": "JSON",
    "error": TEXT,
}


def instant(moment: Moment) -> datetime:
    """A time without an offset is UTC, and a bare date is its start."""
    if isinstance(moment, str):
        try:
            moment = datetime.fromisoformat(moment)
        except ValueError:
            hint = "Write a time as in 2024-03-31 or 2024-03-31T14:00:00+02:00. forge.runs lists the runs."
            raise InvalidError(f'"{moment}" is neither a time nor a known run.', hint=hint) from None
    if not isinstance(moment, datetime):
        moment = datetime.combine(moment, time())
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


@contextmanager
def reading(workspace: Workspace, sql: str, known_at: Moment | None) -> Iterator[tuple[Engine, str]]:
    """An engine that can read the tables of one moment and write nothing of the project's, and the query to run."""
    with Engine(workspace.store.warehouse, _engine_options(workspace)) as engine:
        try:
            statement = Statement.parse(engine, sql, Place("query", 1))
        except InvalidError as error:
            problem = error.problems[0]
            hint = "A query is one SELECT." if "transform" in problem.hint else problem.hint
            raise InvalidError(problem.what, problem.place, hint) from None
        tables = _Tables(engine, workspace.store.ledger, known_at).queries()
        for written, place in statement.tables.items():
            if (name := find_name(written, tables)) is None:
                raise _unknown(workspace, written, place, list(tables), known_at)
            engine.bind(name, tables[name]())
        if statement.tree.get("from_table", {}).get("type") == "SHOW_REF" and not statement.tables:
            yield engine, f"SELECT unnest({literal(sorted(tables))}) AS name"
            return
        query = statement.text
        try:
            result = engine.table(query) if statement.pivots else engine.view(query)
            yield engine, f"FROM {result}"
        except SqlError as error:
            columns = {table: engine.columns(f"FROM {table_ident(table)}") for table in statement.tables}
            problem = statement.explain(error, Engine.creation(query), columns)
            raise (ForgeError if error.systemic else InvalidError)(problem.what, problem.place, problem.hint) from None


def _engine_options(workspace: Workspace) -> dict[str, Any]:
    """What is published stays readable while forge.yaml is broken."""
    try:
        document = read_document(workspace.root, CONFIG)
    except ForgeError:
        return {}
    config = Config.parse(document, document.place, Findings())
    return config.engine.options if config else {}


def _unknown(workspace: Workspace, name: str, place: Place, tables: list[str], known_at: Moment | None) -> InvalidError:
    if known_at is not None:
        return InvalidError(f'There was no table "{name}" at {known_at}.', place, suggest(name, tables))
    outline = workspace.cached_outline()
    if (outline and find_name(name, outline.nodes)) or all(table.startswith("forge.") for table in tables):
        return InvalidError(f'"{name}" has not been built.', place, "Run forge build.")
    return InvalidError(f'There is no table "{name}".', place, suggest(name, tables))


class _Tables:
    def __init__(self, engine: Engine, ledger: Ledger, known_at: Moment | None) -> None:
        self._engine = engine
        self._ledger = ledger
        entry = ledger.end_of(known_at) if isinstance(known_at, str) else None
        if entry is None and known_at is not None:
            entry = ledger.last_entry(instant(known_at))
        self._head = ledger.head(entry)

    def queries(self) -> dict[str, Callable[[], str]]:
        states = self._head.states
        tables = {
            name: partial(self._engine.scan, state) for name, state in states.items() if not name.startswith(REJECTS)
        }
        keyed = [
            name
            for name, state in states.items()
            if "key" in state.notes.get("source", ()) and f"raw.{name}" in self._head.in_force[name].inputs
        ]
        histories = {f"history.{name}": partial(self._history, name) for name in keyed}
        return {
            **histories,
            **tables,
            "forge.runs": self._runs,
            "forge.deliveries": self._deliveries,
            "forge.rejects": self._rejects,
        }

    def _history(self, name: str) -> str:
        state = self._head.states[name]
        raw = self._ledger.state(self._head.in_force[name].inputs[f"raw.{name}"].state)
        queries = SourceQueries(
            Source.model_validate(state.notes["source"]), state.notes["deleted"], list(state.columns)
        )
        return queries.history(self._engine.scan(raw), deliveries_in(self._ledger, name, raw))

    def _rejects(self) -> str:
        scans = (self._engine.scan(state) for name, state in self._head.states.items() if name.startswith(REJECTS))
        return " UNION ALL ".join(f"FROM ({query})" for query in (empty(REJECT_COLUMNS), *scans))

    def _runs(self) -> str:
        rows: dict[tuple[str, str], dict[str, Any]] = {}
        for run, entry in self._ledger.history(until=self._head.entry):
            row = {**vars(run), **vars(entry), "inputs": {table: pin._asdict() for table, pin in entry.inputs.items()}}
            verdict = {"checks": [check.summary() for check in entry.checks], "finished_at": entry.finished_at}
            failure = {"status": "failed", "error": entry.error} if entry.error else {}
            rows[run.id, entry.dataset] = rows.get((run.id, entry.dataset), row) | verdict | failure
        return self._from_rows(list(rows.values()), _RUNS)

    def _deliveries(self) -> str:
        return self._from_rows([vars(item) for item in self._ledger.deliveries(until=self._head.entry)], _DELIVERIES)

    def _from_rows(self, rows: list[dict[str, Any]], columns: dict[str, str]) -> str:
        file = self._engine.temporary_folder() / "rows.json"
        file.write_text(json.dumps([{name: row[name] for name in columns} for row in rows], default=str))
        options = f"format = 'array', columns = {literal(columns)}, hive_partitioning = false"
        return f"FROM read_json({literal(file)}, {options})"
