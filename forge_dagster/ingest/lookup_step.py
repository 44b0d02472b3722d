"""A lookup table: a data file that is versioned with the code."""

from dataclasses import dataclass
from pathlib import Path

from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.core.digest import digest, file_digest
from forge_dagster.core.errors import ColumnError, ForgeError, SafeTextError
from forge_dagster.core.quoting import idents
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import InferredSchema
from forge_dagster.core.wording import suggest
from forge_dagster.ingest.readers.data_file import DataFile
from forge_dagster.ingest.recipes import LookupRecipe
from forge_dagster.pipeline.context import BuildContext, StagedResult
from forge_dagster.pipeline.step import SchemaContext, Step
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.writer import TableWriter


@dataclass(frozen=True, kw_only=True)
class LookupStep(Step):
    kind = "lookup"
    supports_spark = False

    file: Path

    @property
    def unsupported_settings(self) -> dict[str, str]:
        return {"engine": "Remove it.", "tests": "Remove it."}

    @property
    def recipe(self) -> LookupRecipe:
        spec, sha256 = self.spec, file_digest(self.file)
        return LookupRecipe(
            kind="lookup",
            file=self.location.file,
            sha256=sha256,
            read=spec.read,
            columns=spec.columns,
            **self.declared_markings,
        )

    @property
    def code(self) -> dict[str, str]:
        settings = digest(sorted(self.spec.columns.items()), self.spec.read and self.spec.read.model_dump())
        return {"the file": file_digest(self.file)[:20], "columns or read": settings}

    def infer_schemas(self, context: SchemaContext) -> dict[str, InferredSchema]:
        if context.has_same_code:
            return {self.name: InferredSchema(context.head.states[self.name].columns)}
        return {self.name: InferredSchema(context.engine.columns(self.rows(context.engine)))}

    def stage(self, context: BuildContext) -> StagedResult:
        if not context.is_replay:
            context.store.add_raw_file(self.file)
        state = TableWriter(context.engine, self.name).rewrite(self.rows(context.engine), context.states.get(self.name))
        return StagedResult({self.name: state})

    def rows(self, engine: Engine) -> str:
        file = DataFile(engine, self.file, self.location.file, self.spec.read or ReadSettings(), self.spec.columns)
        for name in file.missing_columns:
            message = f'{self.location.file} has no column "{name}".'
            raise ForgeError(message, self.spec.at("columns", name), suggest(name, file.columns))
        if not file.columns:
            raise ForgeError("The lookup table is empty.", self.location, "Give it at least a header.")
        try:
            return f"SELECT {idents(file.columns)} FROM {file.read(engine.materialize)}"
        except ColumnError as error:
            if error.redacted and find_name(error.column, self.spec.markings):
                raise SafeTextError(error.redacted, error.problems[0].location, error.problems[0].hint) from None
            raise
