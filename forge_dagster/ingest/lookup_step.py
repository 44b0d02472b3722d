"""The step that builds a lookup table, which is a data file under transforms/ that is versioned with the code."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.core.digest import digest, file_digest
from forge_dagster.core.errors import ColumnError, ErrorCode, ForgeError, SafeTextError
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
    """Reads one file. Its content counts as code, so it has no deliveries and is always built in full."""

    kind = "lookup"
    supports_spark = False

    file: Path

    @property
    def unsupported_settings(self) -> dict[str, str]:
        return {"engine": "Remove it.", "tests": "Remove it."}

    @property
    def recipe(self) -> LookupRecipe:
        return LookupRecipe(
            kind="lookup",
            file=self.location.file,
            sha256=file_digest(self.file),
            read=self.spec.read,
            columns=self.spec.columns,
            **self.declared_markings,
        )

    @property
    def _read_settings(self) -> ReadSettings:
        return self.spec.read or ReadSettings()

    @property
    def code(self) -> dict[str, str]:
        read = self.spec.read.model_dump() if self.spec.read else None
        settings = digest(self._read_settings.columns_to_digest(self.spec.columns), read)
        return {"the file": file_digest(self.file)[:20], "columns or read": settings}

    def infer_schemas(self, context: SchemaContext) -> dict[str, InferredSchema]:
        if context.has_same_code:
            return {self.name: InferredSchema(context.head.states[self.name].columns)}
        return {self.name: InferredSchema(context.engine.columns(self._read(context.engine)[0]))}

    def stage(self, context: BuildContext) -> StagedResult:
        if not context.is_replay:
            # A trace reads the archived copy, since the file may have changed by then.
            context.store.add_raw_file(self.file)
        rows, remarks = self._read(context.engine)
        state = TableWriter(context.engine, self.name).rewrite(rows, context.states.get(self.name))
        return StagedResult({self.name: state}, warnings=[f"{self.location.file}: {remark}" for remark in remarks])

    def _read(self, engine: Engine) -> tuple[str, Sequence[str]]:
        """Read the file into a temporary table. Return the query for that, and the remarks on lines left out."""
        file = DataFile(engine, self.file, self.location.file, self._read_settings, self.spec.columns)
        if file.missing_columns:
            name = file.missing_columns[0]
            raise ForgeError(
                f'{self.location.file} has no column "{name}".',
                self.spec.at("columns", name),
                suggest(name, file.columns),
                code=ErrorCode.UNKNOWN_COLUMN,
                fields={"table": self.name, "column": name},
            )
        if not file.columns:
            hint = "Give it at least a header."
            raise ForgeError("The lookup table is empty.", self.location, hint, code=ErrorCode.UNREADABLE_FILE)
        try:
            return f"SELECT {idents(file.columns)} FROM {file.read(engine.materialize)}", file.remarks
        except ColumnError as error:
            # A marking may be on one field of a struct.
            marked = [part for name in self.spec.markings for part in (name, name.partition(".")[0])]
            if error.redacted and find_name(error.column, marked):
                raise SafeTextError.of(replace(error.problems[0], message=error.redacted)) from None
            raise
