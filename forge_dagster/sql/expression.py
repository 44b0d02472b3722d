"""An SQL expression in a YAML file, such as a mapping's `sql` or an expectation's condition. It sees one row."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from forge_dagster.core.digest import digest
from forge_dagster.core.errors import Diagnostics, ErrorCode, InvalidError, Location
from forge_dagster.core.quoting import Sql, literal
from forge_dagster.core.tables import InferredSchema
from forge_dagster.sql import nodes
from forge_dagster.sql.engine import Engine, SqlError, empty_table_sql
from forge_dagster.sql.macros.expansion import expand_macros
from forge_dagster.sql.statement import PARAMETERS_FILE, Statement, missing_column
from forge_dagster.sql.tree import is_window, parse, render, walk


@dataclass(frozen=True)
class Expression:
    """An expression that has been parsed, and found to be repeatable and to read no table."""

    #: The expression in brackets, with its parameters filled in: `amount > $limit` becomes `(amount > 100)`.
    sql: str
    #: A digest of the expression and of the values of its parameters.
    fingerprint: str
    _statement: Statement

    @classmethod
    def parse(
        cls, engine: Engine, text: str, location: Location, parameters: Mapping[str, Any], owner: str = PARAMETERS_FILE
    ) -> Self:
        """Parse an expression, or raise InvalidError. `owner` is what declares the parameters, for messages."""
        text = text.strip()
        # After a comment, the closing bracket needs a line of its own.
        query = f"SELECT ({text}\n)" if "--" in text else f"SELECT ({text})"
        statement = expand_macros(engine, Statement.parse(engine, query, location), names_columns=False)
        diagnostics = Diagnostics()
        statement.validate(parameters, diagnostics, owner)
        for table in statement.tables:
            hint = "It can use the row's own columns only."
            diagnostics.error(f"This expression reads {table}.", location, hint, fields={"table": table})
        if not _is_one_expression(engine, text) or any(map(is_window, walk(statement.tree))):
            diagnostics.error("This is not one expression over one row.", location, "Do the rest in a transform.")
        diagnostics.raise_if_errors()
        values = [_digest_form(parameters[name]) for name in statement.parameters]
        sql = statement.render(parameters).removeprefix("SELECT ")
        if statement.written is not statement:
            sql = f"({sql})"
        return cls(sql, digest(statement.fingerprint, values), statement)

    def alternatives(self, engine: Engine) -> list[str]:
        """Return the SQL for each part of a condition such as `a = 1 OR b = 2`, or else the whole condition."""
        [condition] = self._statement.tree["select_list"]
        if condition["type"] != "CONJUNCTION_OR" or self._statement.parameters:
            return [self.sql]
        return [render(engine, nodes.select([part])).removeprefix("SELECT ") for part in condition["children"]]

    def validate_against(self, engine: Engine, table: str, schema: InferredSchema, condition: bool = False) -> None:
        """Raise InvalidError unless it gives one value from a table's columns, as far as these are known.

        With `condition`, that value must be true or false.
        """
        if schema.guessed or not schema.columns:
            return
        rows = f"FROM ({empty_table_sql(schema.columns)})"
        try:
            # DuckDB refuses aggregates and unnest in WHERE.
            engine.describe(f"SELECT 1 {rows} WHERE {self.sql} IS NULL")
            (_, type_), *more_columns = engine.describe(f"SELECT {self.sql} {rows}")
        except SqlError as error:
            if missing_column(error) and not schema.complete:
                return
            raise InvalidError.of(self._statement.explain_error(error, "", {table: schema.columns})) from None
        if more_columns:
            raise InvalidError("This gives several values.", self._statement.location, "Name one column.")
        if condition and type_ != "BOOLEAN":
            message = f"This gives {type_}, but a condition is true or false."
            raise InvalidError(message, self._statement.location, "Compare it with something.")


def validate_pattern(engine: Engine, pattern: str, location: Location) -> None:
    """Raise InvalidError unless DuckDB accepts a text as a regular expression."""
    try:
        engine.execute(f"SELECT regexp_full_match('', {literal(pattern)})")
    except SqlError as error:
        message = f"This is not a regular expression: {error}"
        raise InvalidError(message, location, "Use RE2 syntax.", code=ErrorCode.SYNTAX) from None


def _is_one_expression(engine: Engine, text: str) -> bool:
    """Return whether a text is one expression. It is parsed without brackets, to refuse `a, b`."""
    query = parse(engine, f"SELECT {text}")
    return query is not None and len(query.get("select_list", ())) == 1


def _digest_form(parameter: object) -> object:
    """An action's parameter is SQL text. It enters digests in the form that the first release gave it."""
    return f"Sql(text={parameter.text!r})" if isinstance(parameter, Sql) else parameter
