"""A transform that is one SELECT."""

from collections.abc import Mapping
from dataclasses import dataclass

from forge_dagster.engine.session import Engine, SqlError, empty
from forge_dagster.engine.writer import stored_columns
from forge_dagster.errors import ForgeError, listed
from forge_dagster.sql.statement import Statement, missing_column
from forge_dagster.steps.base import Look, Staged, Transform, Work
from forge_dagster.steps.query import derive
from forge_dagster.tables import Shape


@dataclass(frozen=True, kw_only=True)
class SqlStep(Transform):
    kind = "sql"

    statement: Statement

    @property
    def query(self) -> str:
        return self.statement.render(self.parameters)

    @property
    def code(self) -> dict[str, str]:
        return {
            "code": self.statement.fingerprint,
            **self.parameter_code(list(self.statement.parameters)),
        } | self.contract_code

    def shapes(self, look: Look) -> dict[str, Shape]:
        inputs = {table: look.shapes[table] for table in self.inputs}
        vague = [table for table, shape in inputs.items() if not shape.complete]
        unknown = {self.name: Shape(self.spec.columns, complete=False)}
        try:
            if all(shape.columns for shape in inputs.values()):
                columns = self._columns(
                    look.engine, {table: shape.columns for table, shape in inputs.items()}, bool(vague)
                )
                if not vague and not self.statement.pivots:
                    self.honour_contract(columns)
                    return {self.name: Shape(columns)}
                if self.statement.pivots and look.same_code:
                    columns = look.head.states[self.name].columns
                return {self.name: Shape(columns, complete=False)}
        except _UncheckedError:
            pass
        what = f"{self.name} could not be checked, because not all columns of {listed(vague) or 'its PIVOT'} are known."
        look.findings.warn(what, self.place, "Declare them under columns, or build once.")
        return unknown

    def stage(self, work: Work) -> Staged:
        inputs = {table: work.states[table].columns for table in self.inputs}
        if not self.statement.pivots:
            with work.engine.scratch():
                self.honour_contract(self._columns(work.engine, inputs))
        try:
            staged = derive(work, self.name, self.query, self.inputs, self.statement.pivots)
        except SqlError as error:
            raise self._explained(error, Engine.creation(self.query), inputs) from None
        self.honour_contract(staged.tables[self.name].columns)
        return staged

    def _columns(self, engine: Engine, inputs: Mapping[str, Mapping[str, str]], vague: bool = False) -> dict[str, str]:
        for table, columns in inputs.items():
            engine.bind(table, empty(columns))
        try:
            return stored_columns(engine.describe(self.query))
        except SqlError as error:
            if (vague or self.statement.pivots) and missing_column(error):
                raise _UncheckedError from None
            raise self._explained(error, f"DESCRIBE {self.query}", inputs) from None
        except ForgeError as error:
            raise ForgeError(error.problems[0].what, self.place, error.problems[0].hint) from None

    def _explained(self, error: SqlError, statement: str, inputs: Mapping[str, Mapping[str, str]]) -> ForgeError:
        problem = self.statement.explain(error, statement, inputs)
        return ForgeError(problem.what, problem.place, problem.hint)


class _UncheckedError(Exception):
    """A column is missing that may well exist."""
