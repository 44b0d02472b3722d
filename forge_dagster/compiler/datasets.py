"""Turns sources, lookup tables and transforms into steps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from forge_dagster.compiler.names import BrokenError, Names
from forge_dagster.engine.session import Engine
from forge_dagster.errors import Findings, Place, suggest
from forge_dagster.expectations.compile import compile_expectations
from forge_dagster.loader.project import Declarations
from forge_dagster.loader.python import PythonTransform
from forge_dagster.plan.files import dataset_name
from forge_dagster.specs.config import Source
from forge_dagster.specs.dataset import DatasetSpec
from forge_dagster.sql.expression import Expression
from forge_dagster.sql.statement import Statement
from forge_dagster.steps.base import Step, Transform
from forge_dagster.steps.lookup import LookupStep
from forge_dagster.steps.python import PythonStep
from forge_dagster.steps.raw import RawStep
from forge_dagster.steps.source import SourceStep
from forge_dagster.steps.sql import SqlStep

#: Makes a step once every name is claimed.
Maker = Callable[[], Step]


@dataclass(frozen=True)
class Datasets:
    """`reads` gathers where each step names each of its inputs, also for steps that turn out to be invalid."""

    engine: Engine
    declared: Declarations
    names: Names
    findings: Findings
    reads: dict[str, dict[str, Place]]

    def claim(self) -> list[Maker]:
        declared, names = self.declared, self.names
        makers: list[Maker] = []
        for name, source in declared.config.sources.items() if declared.config else ():
            with self.findings.gathering():
                place = declared.config.at("sources", name) if declared.config else source.at()
                names.claim(name, place)
                raw = names.claim(name, place, "raw")
                if source.key:
                    names.claim(name, place, "history")
                makers += [
                    partial(RawStep, name=raw, place=place, source=source),
                    partial(self._source, name, place, source),
                ]
        for file in (*declared.lookups, *declared.queries):
            with self.findings.gathering():
                name = names.claim(dataset_name(file), Place(file, 1))
                makers.append(partial(self._query if file in declared.queries else self._lookup, name, Place(file, 1)))
        for function in declared.functions:
            with self.findings.gathering():
                makers.append(
                    partial(self._function, names.claim(function.function.__name__, function.place), function)
                )
        datasets = [table for table in names.tables if "." not in table]
        for name in declared.specs.keys() - {dataset.lower() for dataset in datasets}:
            if not names.broken:
                place = Place(declared.specs[name].at().file, 1)
                self.findings.error(
                    f'There is no dataset "{name}" for this file to describe.', place, suggest(name, datasets)
                )
        return makers

    def _described(self, step: Step) -> Step:
        spec = self.declared.specs.get(step.name.lower(), DatasetSpec())
        misplaced = {
            "read": spec.read is not None and not isinstance(step, LookupStep),
            "columns": bool(spec.columns) and isinstance(step, SourceStep),
            "engine": spec.engine is not None and isinstance(step, LookupStep),
            "tests": bool(spec.tests) and not isinstance(step, Transform),
        }
        for key in (key for key, wrong in misplaced.items() if wrong):
            hint = (
                "Move it to the source in forge.yaml."
                if isinstance(step, SourceStep) and key != "tests"
                else "Remove it."
            )
            self.findings.error(f"{key} does not apply to {step.name}.", spec.at(key), hint)
        if isinstance(step, Transform):
            self._vet_tests(step, spec)
        expectations = compile_expectations(
            self.engine, spec, self.declared.parameters, self.names.resolve, self.findings
        )
        return replace(step, spec=spec, expectations=expectations)

    def _vet_tests(self, step: Transform, spec: DatasetSpec) -> None:
        unread = any(dataset_name(file).lower() == step.name.lower() for file in self.names.broken)
        if not spec.tests and not unread:
            self.findings.warn(f"{step.name} has no test.", step.place, f"Add one under tests in {step.name}.yaml.")
        for test in spec.tests:
            for table in test.given:
                if table.lower() not in map(str.lower, step.inputs):
                    self.findings.error(
                        f'{step.name} does not read "{table}".', test.at("given", table), suggest(table, step.inputs)
                    )
            for name in test.parameters.keys() - step.parameters.keys():
                what = f'transforms/parameters.yaml has no parameter "{name}".'
                self.findings.error(what, test.at("parameters", name), suggest(name, step.parameters))

    def inputs(self, name: str, written: Mapping[str, Place]) -> tuple[str, ...]:
        """Resolve a step's inputs, reporting each one that is unknown."""
        found = self.reads[name] = {}
        resolved = 0
        for table, place in written.items():
            with self.findings.gathering():
                found.setdefault(self.names.resolve(table, place), place)
                resolved += 1
        if resolved < len(written):
            raise BrokenError
        return tuple(found)

    def _source(self, name: str, place: Place, source: Source) -> Step:
        inputs = self.inputs(name, {f"raw.{name}": place})
        deleted = None
        if source.deleted_when is not None:
            deleted = Expression.parse(
                self.engine, source.deleted_when, source.at("deleted_when"), self.declared.parameters
            )
        return self._described(SourceStep(name=name, place=place, inputs=inputs, source=source, deleted=deleted))

    def _lookup(self, name: str, place: Place) -> Step:
        return self._described(LookupStep(name=name, place=place, file=self.declared.root / place.file))

    def _query(self, name: str, place: Place) -> Step:
        statement = Statement.parse(self.engine, self.declared.queries[place.file], place)
        errors = len(self.findings.errors)
        unreadable = any(file.startswith("transforms/parameters.") for file in self.names.broken)
        statement.judge(statement.parameters if unreadable else self.declared.parameters, self.findings)
        inputs = self.inputs(name, statement.tables)
        if len(self.findings.errors) > errors or (unreadable and statement.parameters):
            raise BrokenError
        return self._described(
            SqlStep(name=name, place=place, inputs=inputs, statement=statement, parameters=self.declared.parameters)
        )

    def _function(self, name: str, source: PythonTransform) -> Step:
        inputs = self.inputs(name, dict.fromkeys(source.declaration.reads, source.place))
        return self._described(
            PythonStep(name=name, place=source.place, inputs=inputs, source=source, parameters=self.declared.parameters)
        )
