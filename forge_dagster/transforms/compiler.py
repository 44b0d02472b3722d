"""Turns SQL files and `@transform` functions into steps."""

from forge_dagster.core.errors import Location
from forge_dagster.pipeline.compile_context import CompileContext
from forge_dagster.pipeline.table_registry import AlreadyReportedError
from forge_dagster.sql.statement import PARAMETERS_FILE, Statement
from forge_dagster.transforms.python_loader import PythonTransform
from forge_dagster.transforms.python_step import PythonStep
from forge_dagster.transforms.sql_step import SqlStep


def compile_sql_transform(context: CompileContext, name: str, location: Location, text: str) -> SqlStep:
    """Return the step for a SQL file. If it has mistakes, report all of them and raise."""
    statement = Statement.parse(context.engine, text, location)
    errors_before = len(context.diagnostics.errors)
    # While the file of parameters is broken, reporting each use of one would only add noise.
    parameters_unknown = not context.names.broken.isdisjoint((PARAMETERS_FILE, "transforms/parameters.yml"))
    statement.validate(statement.parameters if parameters_unknown else context.parameters, context.diagnostics)
    inputs = context.resolve_inputs(name, statement.tables)
    if len(context.diagnostics.errors) > errors_before or (parameters_unknown and statement.parameters):
        raise AlreadyReportedError
    return SqlStep(name=name, location=location, inputs=inputs, statement=statement, parameters=context.parameters)


def compile_python_transform(context: CompileContext, name: str, source: PythonTransform) -> PythonStep:
    """Return the step for a function. Its arguments are validated later, when its columns are inferred."""
    inputs = context.resolve_inputs(name, dict.fromkeys(source.declaration.reads, source.location))
    return PythonStep(name=name, location=source.location, inputs=inputs, source=source, parameters=context.parameters)
