"""Turns SQL files and `@transform` functions into steps."""

from forge_dagster.core.errors import Location
from forge_dagster.pipeline.compile_context import CompileContext
from forge_dagster.pipeline.table_registry import AlreadyReportedError
from forge_dagster.pipeline.today import TODAY
from forge_dagster.sql.macros.expansion import expand_macros
from forge_dagster.sql.statement import PARAMETERS_FILE, Statement
from forge_dagster.transforms.python_loader import PythonTransform
from forge_dagster.transforms.python_step import PythonStep
from forge_dagster.transforms.sql_step import SqlStep


def compile_sql_transform(context: CompileContext, name: str, location: Location, text: str) -> SqlStep:
    """Return the step for a SQL file. If it has mistakes, report all of them and raise."""
    statement = expand_macros(context.engine, Statement.parse(context.engine, text, location))
    errors_before = len(context.diagnostics.errors)
    # While the file of parameters is broken, reporting each use of one would only add noise.
    parameters_unknown = not context.names.broken.isdisjoint((PARAMETERS_FILE, "transforms/parameters.yml"))
    statement.validate(
        statement.parameters if parameters_unknown else context.parameters_with_today, context.diagnostics
    )
    inputs = context.resolve_inputs(name, statement.tables)
    if len(context.diagnostics.errors) > errors_before or (parameters_unknown and statement.parameters):
        raise AlreadyReportedError
    step = SqlStep(name=name, location=location, inputs=inputs, statement=statement, parameters=context.parameters)
    return step.on_date(context.run_date) if context.run_date and TODAY in statement.parameters else step


def compile_python_transform(context: CompileContext, name: str, source: PythonTransform) -> PythonStep:
    """Return the step for a function. Its arguments are validated later, when its columns are inferred."""
    inputs = context.resolve_inputs(name, dict.fromkeys(source.declaration.reads, source.location))
    step = PythonStep(name=name, location=source.location, inputs=inputs, source=source, parameters=context.parameters)
    return step.on_date(context.run_date) if context.run_date and TODAY in (source.named_parameters or ()) else step
