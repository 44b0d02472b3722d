"""Turns a source's declaration into its two steps."""

from functools import partial

from forge_dagster.core.errors import Location
from forge_dagster.core.table_names import Namespace
from forge_dagster.ingest.landing.zone import LandingZone
from forge_dagster.ingest.raw_step import RawStep
from forge_dagster.ingest.source_step import SourceStep
from forge_dagster.ingest.spec import Source
from forge_dagster.pipeline.compile_context import CompileContext, StepFactory
from forge_dagster.sql.expression import Expression


def register_source(
    context: CompileContext, name: str, location: Location, source: Source, landing: LandingZone
) -> tuple[StepFactory, StepFactory]:
    """Register a source's tables. Return the factories of the step that takes its deliveries, and of its own."""
    context.names.register(name, location)
    raw_table = context.names.register(name, location, Namespace.RAW)
    if source.key:
        context.names.register(name, location, Namespace.HISTORY)

    def source_step() -> SourceStep:
        inputs = context.resolve_inputs(name, {raw_table: location})
        deleted = None
        if source.deleted_when is not None:
            deleted = Expression.parse(
                context.engine, source.deleted_when, source.at("deleted_when"), context.parameters
            )
        return SourceStep(name=name, location=location, inputs=inputs, source=source, deleted=deleted)

    return partial(RawStep, name=raw_table, location=location, source=source, landing=landing), source_step
