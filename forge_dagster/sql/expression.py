"""An SQL expression in a YAML file, over the columns of one row."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from forge_dagster.core.digest import digest
from forge_dagster.core.errors import Diagnostics, InvalidError, Location
from forge_dagster.core.quoting import Sql, literal
from forge_dagster.core.tables import InferredSchema
from forge_dagster.sql.engine import Engine, SqlError, empty_table_sql
from forge_dagster.sql.statement import PARAMETERS_FILE, Statement, missing_column
from forge_dagster.sql.tree import parse, walk


@dataclass(frozen=True)
class Expression:
    """`sql` is in brackets and has its parameters filled in."""

    sql: str
    fingerprint: str
    _statement: Statement

    @classmethod
    def parse(
        cls, engine: Engine, text: str, location: Location, parameters: Mapping[str, Any], owner: str = PARAMETERS_FILE
    ) -> Self:
        text = text.strip()
        statement = Statement.parse(engine, f"SELECT ({text}\n)" if "--" in text else f"SELECT ({text})", location)
        diagnostics = Diagnostics()
        statement.validate(parameters, diagnostics, owner)
        for table in statement.tables:
            diagnostics.error(f"This expression reads {table}.", location, "It can use the row's own columns only.")
        alone = parse(engine, f"SELECT {text}")
        if (
            alone is None
            or len(alone.get("select_list", ())) != 1
            or any(n.get("class") == "WINDOW" for n in walk(alone))
        ):
            diagnostics.error("This is not one expression over one row.", location, "Do the rest in a transform.")
        diagnostics.raise_if_errors()
        used = [_digest_form(parameters[name]) for name in statement.parameters]
        return cls(statement.render(parameters).removeprefix("SELECT "), digest(statement.fingerprint, used), statement)

    def validate_against(self, engine: Engine, table: str, schema: InferredSchema, condition: bool = False) -> None:
        """Refuse it unless it binds to these columns, as far as they are known."""
        if schema.guessed or not schema.columns:
            return
        rows = f"FROM ({empty_table_sql(schema.columns)})"
        try:
            engine.describe(f"SELECT 1 {rows} WHERE {self.sql} IS NULL")
            (_, type_), *more = engine.describe(f"SELECT {self.sql} {rows}")
        except SqlError as error:
            if schema.complete or not missing_column(error):
                problem = self._statement.explain_error(error, "", {table: schema.columns})
                raise InvalidError(problem.message, problem.location, problem.hint) from None
            return
        if more:
            raise InvalidError("This gives several values.", self._statement.location, "Name one column.")
        if condition and type_ != "BOOLEAN":
            message = f"This gives {type_}, but a condition is true or false."
            raise InvalidError(message, self._statement.location, "Compare it with something.")


def vet_pattern(engine: Engine, pattern: str, location: Location) -> None:
    try:
        engine.execute(f"SELECT regexp_full_match('', {literal(pattern)})")
    except SqlError as error:
        raise InvalidError(f"This is not a regular expression: {error}", location, "Use RE2 syntax.") from None


def _digest_form(parameter: object) -> object:
    """An action's parameter is SQL text. It enters digests in the form that the first release gave it."""
    return f"Sql(text={parameter.text!r})" if isinstance(parameter, Sql) else parameter
