"""A transform that is one SELECT."""

from collections.abc import Mapping
from dataclasses import dataclass

from forge_dagster.datatypes import TEXT
from forge_dagster.engine.session import Engine, SqlError, empty
from forge_dagster.engine.writer import stored_columns
from forge_dagster.errors import ForgeError, listed
from forge_dagster.incremental.dealing import SHUFFLE, Dealing
from forge_dagster.lineage.edges import OTHERS
from forge_dagster.lineage.recipes import SqlRecipe
from forge_dagster.sql.statement import Statement, missing_column
from forge_dagster.steps.base import Look, Transform
from forge_dagster.steps.query import derive, plan_update
from forge_dagster.steps.work import Staged, Work
from forge_dagster.tables import Shape, find_name


@dataclass(frozen=True, kw_only=True)
class SqlStep(Transform):
    kind = "sql"

    statement: Statement

    @property
    def query(self) -> str:
        return self.statement.render(self.parameters)

    @property
    def recipe(self) -> SqlRecipe:
        return SqlRecipe(kind="sql", query=self.query, inputs=self.inputs, **self.marks)

    @property
    def code(self) -> dict[str, str]:
        return {
            "code": self.statement.fingerprint,
            **self.parameter_code(list(self.statement.parameters)),
        } | self.contract_code

    def shapes(self, look: Look) -> dict[str, Shape]:
        inputs = {table: look.shapes[table] for table in self.inputs}
        vague = [table for table, shape in inputs.items() if not shape.complete]
        if self.statement.pivots:
            known = look.head.states[self.name].columns if look.same_code else self.spec.columns
            return {self.name: Shape(known, complete=False)}
        assumed = self.assume_columns(look.engine, inputs) if vague else {t: s.columns for t, s in inputs.items()}
        guessed = any(
            shape.guessed or not shape.columns or assumed[table] != shape.columns for table, shape in inputs.items()
        )
        if guessed:
            what = f"{self.name} could not be checked, because not all columns of {listed(vague)} are known."
            look.findings.warn(what, self.place, "Declare them under columns, or build once.")
        try:
            columns = self._columns(look.engine, assumed)
        except ForgeError:
            if not guessed:
                raise
            return {self.name: Shape(self.spec.columns, complete=False)}
        if not vague:
            self.honour_contract(columns)
        return {self.name: Shape(columns, complete=not vague, guessed=guessed)}

    def assume_columns(self, engine: Engine, inputs: Mapping[str, Shape]) -> dict[str, dict[str, str]]:
        """The inputs' columns, plus those that the query needs and an input may have. Undeclared ones are text."""
        assumed = {table: dict(shape.columns) for table, shape in inputs.items()}
        while wanted := self._first_missing(engine, assumed):
            hosts = (table for table, shape in inputs.items() if not shape.complete)
            trials = (
                {**assumed, t: {**assumed[t], wanted[0]: TEXT}} for t in hosts if not find_name(wanted[0], assumed[t])
            )
            if (better := next((t for t in trials if self._first_missing(engine, t) != wanted), None)) is None:
                break
            assumed = better
        return assumed

    def _first_missing(self, engine: Engine, inputs: Mapping[str, Mapping[str, str]]) -> tuple[str, str] | None:
        """A column that does not bind, and what tells this failure from another of that name."""
        try:
            self._describe(engine, inputs)
        except SqlError as error:
            if column := missing_column(error):
                return column, f"{error.offset} {error}"
        return None

    def _describe(self, engine: Engine, inputs: Mapping[str, Mapping[str, str]]) -> list[tuple[str, str]]:
        with engine.scratch():
            for table, columns in inputs.items():
                engine.bind(table, empty(columns or {"unknown": TEXT}))
            return engine.describe(self.query)

    def stage(self, work: Work) -> Staged:
        inputs = {table: work.states[table].columns for table in self.inputs}
        if not self.statement.pivots:
            self.honour_contract(self._columns(work.engine, inputs))
        try:
            staged = derive(work, self.name, self.query, self.inputs, self.statement.pivots, self.stage)
        except SqlError as error:
            raise self._explained(error, Engine.creation(self.query), inputs) from None
        self.honour_contract(staged.tables[self.name].columns)
        return staged

    def may_read(self, column: str) -> bool:
        names = self.statement.column_names
        return names is None or column == OTHERS or column.lower() in names

    def vet_for_spark(self, look: Look) -> None:
        shapes = {table: look.shapes[table] for table in self.inputs}
        if (
            shapes
            and all(shape.columns for shape in shapes.values())
            and (self.statement.pivots or look.shapes[self.name].columns)
        ):
            columns = {table: shape.columns for table, shape in shapes.items()}
            columns = columns if self.statement.pivots else dict(self.assume_columns(look.engine, shapes))
            with look.engine.scratch():
                dealing = Dealing(look.engine, self.query, columns, dict.fromkeys(columns, 1), SHUFFLE + 1)
            if not dealing.ways:
                what, node = dealing.obstacle
                hint = f"The result is the same. engine: duckdb in {self.name}.yaml builds it on the driver."
                place = self.statement.place_of(node, self.query)
                look.findings.warn(f"Spark builds {self.name} in one task, because of {what}.", place, hint)

    def foresee(self, work: Work) -> None:
        plan_update(work, self.query, self.inputs)

    def _columns(self, engine: Engine, inputs: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
        try:
            return stored_columns(self._describe(engine, inputs))
        except SqlError as error:
            raise self._explained(error, f"DESCRIBE {self.query}", inputs) from None
        except ForgeError as error:
            raise error.at(self.place) from None

    def _explained(self, error: SqlError, statement: str, inputs: Mapping[str, Mapping[str, str]]) -> ForgeError:
        problem = self.statement.explain(error, statement, inputs)
        return ForgeError(problem.what, problem.place, problem.hint)
