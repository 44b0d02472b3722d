"""The protocol of a step. Sources, lookup tables, transforms, object types and links are all built through it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any, ClassVar, Self

import duckdb
from pydantic import BaseModel

from forge_dagster.core.digest import digest
from forge_dagster.core.errors import Diagnostics, ErrorCode, ForgeError, Location
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import InferredSchema
from forge_dagster.core.wording import suggest
from forge_dagster.expectations.base import Expectation
from forge_dagster.pipeline.context import BuildContext, StagedResult
from forge_dagster.pipeline.dataset_spec import DatasetSpec
from forge_dagster.pipeline.distribution import DistributedJob
from forge_dagster.pipeline.landing_file import LandingFile
from forge_dagster.pipeline.manifest import Node
from forge_dagster.pipeline.today import TODAY, TODAY_CODE
from forge_dagster.sql.engine import Engine
from forge_dagster.store.ledger.ledger import Head
from forge_dagster.store.store import Store


@dataclass(frozen=True)
class SchemaContext:
    """What a step may consult to infer its columns without building anything."""

    engine: Engine
    store: Store
    head: Head
    #: The columns of each table that comes earlier in the graph.
    schemas: Mapping[str, InferredSchema]
    diagnostics: Diagnostics
    #: Whether the step's published tables were built by the code as it is now.
    has_same_code: bool = False
    #: Whether a build would leave those tables as they are.
    is_current: bool = False


@dataclass(frozen=True, kw_only=True)
class Step(ABC):
    """One node of the graph, with the code to build it.

    A kind of step sets `kind`, and implements `code`, `infer_schemas` and `stage`. Everything else has a default.
    Staleness, checking and publishing are the same for all kinds, and ask the step wherever kinds differ.

    Two kinds of dataset take two steps. A source has a helper step that takes its deliveries into the raw zone, and
    an object type has one that maps rows to records. Reports show a step and its helper as one dataset.
    """

    #: A label for people and for other tools, such as "sql". No logic depends on it.
    kind: ClassVar[str]
    #: The word for what it is doing in progress messages. None if the step reports its own progress.
    activity: ClassVar[str | None] = "building"
    #: Whether even a full build starts from its own last tables, because they hold facts that no input has.
    needs_own_tables: ClassVar[bool] = False
    #: Whether its errors are free of marked values already.
    redacts_own_errors: ClassVar[bool] = False
    #: Whether it calls `BuildContext.column_impact`, which is costly to send to Spark.
    uses_column_impact: ClassVar[bool] = False
    #: Whether it can be a view, and read one. A view that any other step reads has to be stored.
    reads_views: ClassVar[bool] = False
    #: False for a step that always runs in the process of the build.
    supports_spark: ClassVar[bool] = True

    #: The name of its main table.
    name: str
    location: Location
    inputs: tuple[str, ...] = ()
    spec: DatasetSpec = field(default_factory=DatasetSpec)
    expectations: tuple[Expectation, ...] = ()

    @property
    @abstractmethod
    def code(self) -> dict[str, str]:
        """A digest of each thing besides the inputs that decides the result. If one changes, the step is rebuilt.

        The keys are stored, and appear in reasons such as "parameter rate changed".
        """

    @abstractmethod
    def infer_schemas(self, context: SchemaContext) -> dict[str, InferredSchema]:
        """Return the columns of its tables. Raise if the step cannot work with the columns of its inputs."""

    @abstractmethod
    def stage(self, context: BuildContext) -> StagedResult | DistributedJob:
        """Write the next state of each of its tables.

        A full build of more than `context.rows_per_task` rows may return a job for Spark instead.
        """

    def stage_locally(self, context: BuildContext) -> StagedResult:
        """Run `stage` in a context that has no cluster."""
        staged = self.stage(context)
        assert isinstance(staged, StagedResult)
        return staged

    @property
    def tables(self) -> tuple[str, ...]:
        """All tables that it writes. They are published together."""
        return (self.name,)

    @property
    def helper(self) -> str | None:
        """The name of its helper step."""
        return None

    @property
    def helper_for(self) -> str | None:
        """For a helper step, the name of the dataset that it works for."""
        return None

    @property
    def description(self) -> str:
        return self.spec.description

    @property
    def uses_today(self) -> bool:
        """Whether its code or its expectations may depend on the date of the run."""
        return TODAY_CODE in self.code or TODAY_CODE in repr(self.spec.expect)

    @property
    def recipe(self) -> BaseModel | None:
        """How its table is made, for lineage. A helper step has none."""
        return None

    @property
    def declared_markings(self) -> dict[str, Any]:
        """The arguments that every `DatasetRecipe` takes."""
        return self.spec.model_dump(include={"markings", "unmark"})

    @property
    def sampled_tables(self) -> list[str]:
        """The tables whose values may appear in the samples of its failed checks."""
        return [self.name]

    def to_node(self, after: tuple[str, ...]) -> Node:
        """Return its entry in the manifest. Another minor version of DuckDB counts as changed code."""
        engine = "duckdb " + ".".join(duckdb.__version__.split(".")[:2])
        return Node(
            name=self.name,
            kind=self.kind,
            tables=self.tables,
            inputs=self.inputs,
            code={**self.code, "engine": engine},
            checks=tuple(expectation.node for expectation in self.expectations),
            after=after,
            helper=self.helper,
            helper_for=self.helper_for,
            tags=self.spec.tags,
            descriptions=self.spec.descriptions,
        )

    def as_needed(self, tables_in_use: Collection[str]) -> Self | None:
        """Return the step with only the optional tables that other steps read, or None if it is not needed at all."""
        return self

    def validate_spec(self, diagnostics: Diagnostics) -> None:
        """Report the settings in its NAME.yaml that do not apply to this kind of step."""
        no_view = {} if self.reads_views else {"view": "Only a SQL transform can be a view."}
        for key, hint in (self.unsupported_settings | no_view).items():
            if getattr(self.spec, key) not in (None, False, (), {}):
                message = f"{key} does not apply to {self.name}."
                fields = {"dataset": self.name, "setting": key}
                diagnostics.error(message, self.spec.at(key), hint, code=ErrorCode.INVALID_SETTING, fields=fields)

    @property
    def unsupported_settings(self) -> dict[str, str]:
        """The keys that its NAME.yaml may not have, each with a hint."""
        return {"read": "Remove it.", "tests": "Remove it."}

    def may_read(self, column: str) -> bool:
        """Return False if building it is certain not to touch a column of this name, so no error can quote it."""
        return True

    def can_run_beside_others(self, pending: Sequence[LandingFile]) -> bool:
        """Return False if it must run alone on the calling thread, given the landing files that it would take.

        That is so if it changes the state of the whole process, or needs much memory outside of DuckDB's limit.
        """
        return True

    def needs_local_files(self, context: BuildContext) -> bool:
        """Return whether this build reads files that only the machine of the build can reach."""
        return False

    def validate_for_spark(self, context: SchemaContext) -> None:
        """Warn about whatever keeps its full builds in one Spark task, if the user can change that."""
        return

    def require_incremental(self, context: BuildContext) -> None:
        """Raise NotIncrementalError if any change of the inputs that have changed would need a full build."""
        return


@dataclass(frozen=True, kw_only=True)
class Transform(Step):
    """A step whose code the user wrote, in SQL or Python. It has parameters, a contract and unit tests."""

    parameters: Mapping[str, Any]
    #: The value of `$today`, if it uses that. It is then among the `parameters` as well.
    run_date: date | None = None

    @property
    def unsupported_settings(self) -> dict[str, str]:
        return {"read": "Remove it."}

    def validate_spec(self, diagnostics: Diagnostics) -> None:
        """Also report unit tests that give an input or a parameter which the transform does not have."""
        super().validate_spec(diagnostics)
        for test in self.spec.tests:
            for table in test.given:
                if find_name(table, self.inputs) is None:
                    diagnostics.error(
                        f'{self.name} does not read "{table}".',
                        test.at("given", table),
                        suggest(table, self.inputs),
                        code=ErrorCode.UNKNOWN_NAME,
                        fields={"table": table},
                    )
            for name in test.parameters.keys() - self.parameters.keys():
                diagnostics.error(
                    f'transforms/parameters.yaml has no parameter "{name}".',
                    test.at("parameters", name),
                    suggest(name, self.parameters),
                    code=ErrorCode.UNKNOWN_NAME,
                    fields={"parameter": name},
                )

    def with_parameters(self, overrides: Mapping[str, Any]) -> Self:
        return replace(self, parameters={**self.parameters, **overrides})

    def on_date(self, run_date: date) -> Self:
        """Return the transform with this value for `$today`."""
        return replace(self.with_parameters({TODAY: run_date}), run_date=run_date)

    def parameter_code(self, names: Sequence[str]) -> dict[str, str]:
        """Return the part of `code` for the parameters that the transform uses."""
        code = {f"parameter {name}": digest(self.parameters.get(name)) for name in sorted(names)}
        if self.run_date and code.pop(f"parameter {TODAY}", None):
            code[TODAY_CODE] = self.run_date.isoformat()
        return code

    @property
    def contract_code(self) -> dict[str, str]:
        """The part of `code` for the columns that NAME.yaml promises."""
        return {"contract": digest(sorted(self.spec.columns.items()))} if self.spec.columns else {}

    def enforce_contract(self, columns: Mapping[str, str]) -> None:
        """Raise unless the result has each column that NAME.yaml promises, with the promised type."""
        for name, promised in self.spec.columns.items():
            found = find_name(name, columns)
            if found is None:
                message, hint = f'{self.name} has no column "{name}".', suggest(name, columns)
            elif columns[found] != promised:
                message = f'Column "{name}" of {self.name} is {columns[found]}, but its contract says {promised}.'
                hint = "Cast it in the transform, or change the contract."
            else:
                continue
            fields = {"table": self.name, "column": name}
            raise ForgeError(
                message, self.spec.at("columns", name), hint, code=ErrorCode.CONTRACT_BROKEN, fields=fields
            )
