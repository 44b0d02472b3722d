"""A lookup table: a data file that is versioned with the code."""

from dataclasses import dataclass
from pathlib import Path

from forge_dagster.digest import digest, file_digest
from forge_dagster.engine.session import Engine
from forge_dagster.engine.writer import Writer
from forge_dagster.errors import ColumnError, DiscreetError, ForgeError, suggest
from forge_dagster.lineage.recipes import LookupRecipe
from forge_dagster.quoting import idents
from forge_dagster.readers.file import DataFile
from forge_dagster.specs.config import ReadSettings
from forge_dagster.steps.base import Look, Step
from forge_dagster.steps.work import Staged, Work
from forge_dagster.tables import Shape, find_name


@dataclass(frozen=True, kw_only=True)
class LookupStep(Step):
    kind = "lookup"

    file: Path

    @property
    def recipe(self) -> LookupRecipe:
        spec, sha256 = self.spec, file_digest(self.file)
        return LookupRecipe(
            kind="lookup", file=self.place.file, sha256=sha256, read=spec.read, columns=spec.columns, **self.marks
        )

    @property
    def code(self) -> dict[str, str]:
        settings = digest(sorted(self.spec.columns.items()), self.spec.read and self.spec.read.model_dump())
        return {"the file": file_digest(self.file)[:20], "columns or read": settings}

    def shapes(self, look: Look) -> dict[str, Shape]:
        if look.same_code:
            return {self.name: Shape(look.head.states[self.name].columns)}
        return {self.name: Shape(look.engine.columns(self.rows(look.engine)))}

    def stage(self, work: Work) -> Staged:
        if work.landing:
            work.store.keep(self.file)
        state = Writer(work.engine, self.name).rewrite(self.rows(work.engine), work.states.get(self.name))
        return Staged({self.name: state})

    def rows(self, engine: Engine) -> str:
        file = DataFile(engine, self.file, self.place.file, self.spec.read or ReadSettings(), self.spec.columns)
        for name in file.missing:
            what = f'{self.place.file} has no column "{name}".'
            raise ForgeError(what, self.spec.at("columns", name), suggest(name, file.columns))
        if not file.columns:
            raise ForgeError("The lookup table is empty.", self.place, "Give it at least a header.")
        try:
            return f"SELECT {idents(file.columns)} FROM {file.read(engine.table)}"
        except ColumnError as error:
            if error.redacted and find_name(error.column, self.spec.markings):
                raise DiscreetError(error.redacted, error.problems[0].place, error.problems[0].hint) from None
            raise
