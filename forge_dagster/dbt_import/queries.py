"""Turns a node's compiled SQL into a FORGE query, and keeps its comments and layout where the dialect is DuckDB's.

Tables and variables first become placeholders, which any dialect reads as plain names, and so pass the translation.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

import sqlglot
from sqlglot.errors import SqlglotError
from sqlglot.tokenizer_core import Token, TokenType

from forge_dagster.core.caching import cached_property
from forge_dagster.core.errors import Diagnostics, ForgeError, InvalidError, Location
from forge_dagster.core.wording import format_list
from forge_dagster.dbt_import import templates
from forge_dagster.dbt_import.dialects import dialect_of, translate
from forge_dagster.dbt_import.manifest import Manifest, Node
from forge_dagster.dbt_import.names import Names
from forge_dagster.dbt_import.references import Target, name_tables
from forge_dagster.dbt_import.report import CannotConvertError
from forge_dagster.pipeline.today import TODAY
from forge_dagster.sql.binding import is_unnest
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.statement import Statement
from forge_dagster.sql.text import splice, tokens
from forge_dagster.sql.tree import function_name, walk

_TABLE, _PARAMETER = "_forge_table_", "_forge_parameter_"
_NO_FILE = Location("query", 1)
#: Of one input of a unit test.
_MAX_ROWS = 1_000
_MIDNIGHT = "CAST($today AS TIMESTAMPTZ)"
_CLOCK = {
    "current_date": "$today",
    "today": "$today",
    **dict.fromkeys(["now", "current_timestamp", "get_current_timestamp", "transaction_timestamp"], _MIDNIGHT),
    **dict.fromkeys(["localtimestamp", "current_localtimestamp"], "CAST($today AS TIMESTAMP)"),
}
LOST_TIME_OF_DAY = (
    "The current time becomes the start of $today, the date of the run in UTC. Check that a day is exact enough."
)
_CLOCK_WITHOUT_BRACKETS = ("current_date", "current_timestamp", "localtimestamp")

#: The text that replaces each span of a query, by its start and end.
_Edits = dict[tuple[int, int], str]


class _VariableEdit(NamedTuple):
    span: tuple[int, int]
    text: str
    variable: str
    parameter: str


@dataclass(frozen=True)
class Query:
    sql: str
    notes: tuple[str, ...]
    #: The parameter that each of its variables has become.
    parameters: dict[str, str]


class QueryConverter:
    """Converts the SQL of one dbt project, and collects the values of its variables."""

    def __init__(self, engine: Engine, manifest: Manifest, names: Names) -> None:
        self.dialect = dialect_of(manifest.adapter_type)
        #: The value of each parameter that a variable has become.
        self.values: dict[str, Any] = {}
        self._engine = engine
        self._manifest = manifest
        self._names = names
        self._converted: dict[str, Query] = {}

    def query(self, node: Node) -> Query:
        """Return the query of a model or a test, or raise CannotConvertError."""
        if node.unique_id not in self._converted:
            self._converted[node.unique_id] = self._convert(node)
        return self._converted[node.unique_id]

    def expression(self, sql: str) -> tuple[str, list[str]]:
        """Return a condition from a YAML file in FORGE's SQL, with notes."""
        sql, notes = translate(sql, self.dialect)
        sql, clock_notes = _without_clock(sql)
        return sql, notes + clock_notes

    def rows(self, sql: str) -> list[dict[str, Any]]:
        """Return the rows, as text, of a query that reads no table."""
        diagnostics = Diagnostics()
        try:
            statement = Statement.parse(self._engine, translate(sql, self.dialect)[0], _NO_FILE)
            statement.validate({}, diagnostics)
            diagnostics.raise_if_errors()
            rows = self._engine.sample(f"{statement.text}\n", _MAX_ROWS + 1)
        except ForgeError as error:
            raise CannotConvertError(f"Its rows are SQL that fails: {error.problems[0].message} List them.") from None
        if len(rows) > _MAX_ROWS:
            raise CannotConvertError(f"Its SQL gives more than {_MAX_ROWS:,} rows. Write it with fewer.")
        return rows

    def require_known_functions(self, query: Query) -> None:
        """Raise for a function that DuckDB lacks. forge check finds that only once the sources' columns are known."""
        tree = Statement.parse(self._engine, query.sql, _NO_FILE).tree
        called = (function_name(node) for node in walk(tree) if node.get("class") == "FUNCTION" and not is_unnest(node))
        if unknown := sorted(set(called) - self._functions):
            raise CannotConvertError(
                f"DuckDB has no function {format_list(unknown)}. Write one with CREATE MACRO under transforms/."
            )

    @cached_property
    def _functions(self) -> set[str]:
        return {name for (name,) in self._engine.rows("SELECT DISTINCT lower(function_name) FROM duckdb_functions()")}

    def _convert(self, node: Node) -> Query:
        sql, notes = templates.full_query(self._manifest, node, templates.own_sql(node))
        try:
            words = sqlglot.tokenize(sql, self.dialect)
        except SqlglotError:
            raise CannotConvertError("Its SQL has an open quote or comment. Mend it in dbt.") from None
        tables, targets = self._table_edits(node, sql, words)
        variables = self._variable_edits(node, sql, words)

        def finish(chosen: list[_VariableEdit]) -> tuple[str, list[str]]:
            return self._finish(_apply(sql, tables | {each.span: each.text for each in chosen}), targets)

        if variables and not _succeeds(finish, variables):
            # A variable may stand where SQL allows only a literal, as in DECIMAL(16, 2).
            variables = [each for each in variables if _succeeds(finish, [each])]
        converted, sql_notes = finish(variables)
        uses = [(each.variable, each.parameter) for each in variables]
        notes += sql_notes + templates.frozen_values(self._manifest, node, [variable for variable, _ in uses])
        return Query(converted, tuple(notes), dict(uses))

    def _finish(self, sql: str, targets: dict[str, Target]) -> tuple[str, list[str]]:
        sql, notes = translate(sql, self.dialect)
        try:
            sql = name_tables(self._engine, sql, targets)
        except InvalidError as error:
            raise CannotConvertError(f"{error.problems[0].message} Rewrite it as one SELECT for DuckDB.") from None
        sql, clock_notes = _without_clock(re.sub(rf"\b{_PARAMETER}", "$", sql))
        # Jinja's tags leave empty lines behind.
        code_only = [token for _, token in tokens(sql)]
        tidy = re.sub(r"\n{3,}", "\n\n", re.sub(r"[ \t]+\n", "\n", sql))
        is_same_code = [token for _, token in tokens(tidy)] == code_only
        return (tidy if is_same_code else sql).strip() + "\n", notes + clock_notes

    def _table_edits(self, node: Node, sql: str, words: list[Token]) -> tuple[_Edits, dict[str, Target]]:
        """Replace the tables that the node refers to, but not their names within texts and comments."""
        starts = {word.start for word in words}
        edits: _Edits = {}
        targets: dict[str, Target] = {}
        for parent in self._manifest.parents(node):
            if parent.resource_type not in ("model", "seed", "snapshot", "source"):
                continue
            spellings = [parent.relation_name, *(f"__dbt__cte__{name}" for name in (parent.name, parent.table))]
            placeholder = f"{_TABLE}{len(targets)}"
            targets[placeholder] = Target(self._names.of(parent), parent.table)
            for match in re.finditer(rf"(?:{'|'.join(map(re.escape, filter(None, spellings)))})(?![\w$])", sql):
                if match.start() in starts:
                    edits[match.span()] = placeholder
        return edits, targets

    def _variable_edits(self, node: Node, sql: str, words: list[Token]) -> list[_VariableEdit]:
        """Replace the values of variables that are whole literals."""
        index_of, ends = {word.start: index for index, word in enumerate(words)}, {word.end + 1 for word in words}
        edits = []
        for variable, start, end in dict.fromkeys(templates.variable_uses(node, sql)):
            if not index_of.get(start) or end not in ends or "\\" in sql[start:end]:
                continue
            before = words[index_of[start] - 1]
            parameter = self._parameter_for(variable, _value_of(sql[start:end]))
            text = _PARAMETER + parameter
            if sql[start] == "'" and before.text.lower() in ("date", "timestamp", "timestamptz", "interval"):
                start, text = before.start, f"CAST({text} AS {before.text})"
            elif before.token_type is TokenType.INTERVAL:
                text = f"({text})"
            edits.append(_VariableEdit((start, end), text, variable, parameter))
        return edits

    def _parameter_for(self, variable: str, value: Any) -> str:
        """Return a parameter's name. One variable may have several values, by its defaults or by package."""
        name = stem = re.sub(r"\W", "_", variable, flags=re.ASCII)
        number = 1
        while name == TODAY or repr(self.values.setdefault(name, value)) != repr(value):
            number += 1
            name = f"{stem}_{number}"
        return name


def _succeeds(finish: Callable[[list[_VariableEdit]], object], edits: list[_VariableEdit]) -> bool:
    try:
        finish(edits)
    except CannotConvertError:
        return False
    return True


def _value_of(literal: str) -> Any:
    if literal.startswith("'"):
        return literal[1:-1]
    if literal.isalpha():
        return literal.lower() == "true"
    return Decimal(literal) if "." in literal else int(literal)


def _apply(sql: str, edits: _Edits) -> str:
    for (start, end), text in sorted(edits.items(), reverse=True):
        sql = sql[:start] + text + sql[end:]
    return sql


def _without_clock(sql: str) -> tuple[str, list[str]]:
    """Turn each call of the clock in DuckDB's SQL into `$today`. Also return a note if that loses the time of day."""
    words = [(0, ""), *tokens(sql), (0, ""), (0, "")]
    edits = {}
    for (_, before), (start, word), (_, opening), (last, closing) in zip(*(words[n:] for n in range(4)), strict=False):
        if word.lower() not in _CLOCK or before in (".", "as"):
            continue
        if (opening, closing) == ("(", ")"):
            edits[start] = last + 1 - start, _CLOCK[word.lower()]
        elif word.lower() in _CLOCK_WITHOUT_BRACKETS:
            edits[start] = len(word), _CLOCK[word.lower()]
    loses_time = any(text != "$today" for _, text in edits.values())
    return splice(sql, edits), [LOST_TIME_OF_DAY] if loses_time else []
