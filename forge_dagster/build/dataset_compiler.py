"""Registers a project's sources, lookup tables and transforms, and gives each what its NAME.yaml declares."""

from dataclasses import replace
from functools import partial

from forge_dagster.build.declarations import Declarations
from forge_dagster.core.errors import ErrorCode, Location
from forge_dagster.core.project_files import dataset_name
from forge_dagster.core.table_names import TableName
from forge_dagster.core.wording import suggest
from forge_dagster.expectations.compile import compile_expectations
from forge_dagster.ingest.compiler import register_source
from forge_dagster.ingest.landing.zone import LandingZone
from forge_dagster.ingest.lookup_step import LookupStep
from forge_dagster.pipeline.compile_context import CompileContext, StepFactory
from forge_dagster.pipeline.dataset_spec import DatasetSpec
from forge_dagster.pipeline.step import Step, Transform
from forge_dagster.sql.statement import Statement
from forge_dagster.transforms.compiler import compile_python_transform, compile_sql_transform


def register_datasets(context: CompileContext, declared: Declarations, landing: LandingZone) -> list[StepFactory]:
    """Register the name of every dataset, and return the factories of their steps."""
    factories: list[StepFactory] = []

    def add(factory: StepFactory) -> None:
        factories.append(lambda: _with_spec(context, declared, factory()))

    for name, source in declared.sources.items():
        assert declared.config is not None
        with context.diagnostics.collect():
            raw_step, source_step = register_source(context, name, declared.config.at("sources", name), source, landing)
            factories.append(raw_step)
            add(source_step)
    for file in declared.lookups:
        with context.diagnostics.collect():
            name = context.names.register(dataset_name(file), Location(file, 1))
            add(partial(LookupStep, name=name, location=Location(file, 1), file=declared.root / file))
    Statement.parse_ahead(context.engine, declared.queries.values())
    for file, text in declared.queries.items():
        with context.diagnostics.collect():
            name = context.names.register(dataset_name(file), Location(file, 1))
            add(partial(compile_sql_transform, context, name, Location(file, 1), text))
    for function in declared.functions:
        with context.diagnostics.collect():
            name = context.names.register(function.function.__name__, function.location)
            add(partial(compile_python_transform, context, name, function))
    _report_unused_specs(context, declared)
    return factories


def _with_spec(context: CompileContext, declared: Declarations, step: Step) -> Step:
    """Return the step with its NAME.yaml and the expectations in that."""
    step = replace(step, spec=declared.specs.get(step.name.lower(), DatasetSpec()))
    step.validate_spec(context.diagnostics)
    is_spec_broken = any(dataset_name(file).lower() == step.name.lower() for file in context.names.broken)
    if isinstance(step, Transform) and not step.spec.tests and not is_spec_broken:
        context.diagnostics.warn(
            f"{step.name} has no test.",
            step.location,
            f"Add one under tests in {step.name}.yaml.",
            code=ErrorCode.MISSING_TEST,
            fields={"dataset": step.name},
        )
    expectations = compile_expectations(
        context.engine,
        step.spec.key,
        step.spec.at("key"),
        step.spec.expect,
        context.parameters_with_today,
        context.names.resolve,
        context.diagnostics,
    )
    return replace(step, expectations=expectations)


def _report_unused_specs(context: CompileContext, declared: Declarations) -> None:
    # A file that could not be read may be the one that declares the dataset.
    if context.names.broken:
        return
    datasets = [table for table in context.names.tables if TableName.parse(table).is_dataset]
    for name in declared.specs.keys() - {dataset.lower() for dataset in datasets}:
        context.diagnostics.error(
            f'There is no dataset "{name}" for this file to describe.',
            Location(declared.specs[name].at().file, 1),
            suggest(name, datasets),
            code=ErrorCode.UNKNOWN_NAME,
            fields={"dataset": name},
        )
