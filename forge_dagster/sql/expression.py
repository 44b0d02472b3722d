"""An SQL expression in a YAML file, over the columns of one row."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from forge_dagster.digest import digest
from forge_dagster.engine.session import Engine, SqlError, empty
from forge_dagster.errors import Findings, InvalidError, Place
from forge_dagster.quoting import Sql, literal
from forge_dagster.sql.statement import PARAMETERS, Statement, missing_column
from forge_dagster.sql.tree import parse, walk
from forge_dagster.tables import Shape


@dataclass(frozen=True)
class Expression:
    """`sql` is in brackets and has its parameters filled in."""

    sql: str
    fingerprint: str
    _statement: Statement

    @classmethod
    def parse(
        cls, engine: Engine, text: str, place: Place, parameters: Mapping[str, Any], owner: str = PARAMETERS
    ) -> Self:
        text = text.strip()
        statement = Statement.parse(engine, f"SELECT ({text}\n)" if "--" in text else f"SELECT ({text})", place)
        findings = Findings()
        statement.judge(parameters, findings, owner)
        for table in statement.tables:
            findings.error(f"This expression reads {table}.", place, "It can use the row's own columns only.")
        alone = parse(engine, f"SELECT {text}")
        if (
            alone is None
            or len(alone.get("select_list", ())) != 1
            or any(n.get("class") == "WINDOW" for n in walk(alone))
        ):
            findings.error("This is not one expression over one row.", place, "Do the rest in a transform.")
        findings.raise_errors()
        used = [_digest_form(parameters[name]) for name in statement.parameters]
        return cls(statement.render(parameters).removeprefix("SELECT "), digest(statement.fingerprint, used), statement)

    def check(self, engine: Engine, table: str, shape: Shape, condition: bool = False) -> None:
        """Refuse it unless it binds to these columns, as far as they are known."""
        if shape.guessed or not shape.columns:
            return
        rows = f"FROM ({empty(shape.columns)})"
        try:
            engine.describe(f"SELECT 1 {rows} WHERE {self.sql} IS NULL")
            (_, type_), *more = engine.describe(f"SELECT {self.sql} {rows}")
        except SqlError as error:
            if shape.complete or not missing_column(error):
                problem = self._statement.explain(error, "", {table: shape.columns})
                raise InvalidError(problem.what, problem.place, problem.hint) from None
            return
        if more:
            raise InvalidError("This gives several values.", self._statement.place, "Name one column.")
        if condition and type_ != "BOOLEAN":
            what = f"This gives {type_}, but a condition is true or false."
            raise InvalidError(what, self._statement.place, "Compare it with something.")


def vet_pattern(engine: Engine, pattern: str, place: Place) -> None:
    try:
        engine.execute(f"SELECT regexp_full_match('', {literal(pattern)})")
    except SqlError as error:
        raise InvalidError(f"This is not a regular expression: {error}", place, "Use RE2 syntax.") from None


def _digest_form(parameter: object) -> object:
    """An action's parameter is SQL text. It enters digests in the form that the first release gave it."""
    return f"Sql(text={parameter.text!r})" if isinstance(parameter, Sql) else parameter
