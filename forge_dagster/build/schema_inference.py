"""Passes columns down the graph without building anything, so that a mistake shows before a build starts.

A step may fail to fit its inputs because of its code, or because new data has other columns. If all code up to the
step has been built before, the data is at fault. That must fail only this step and not the whole project, so such
errors are left for the build to report. `forge check` reports them all.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from forge_dagster.core.datatypes import TIMES
from forge_dagster.core.errors import Diagnostics, ErrorCode, ForgeError, UnsupportedSchemaError
from forge_dagster.core.table_names import find_name, is_private
from forge_dagster.core.tables import UNKNOWN_SCHEMA, InferredSchema
from forge_dagster.core.wording import suggest
from forge_dagster.pipeline.staleness import NodeStatus, code_changes
from forge_dagster.pipeline.step import SchemaContext, Step
from forge_dagster.store.column_limits import require_storable


def infer_schemas(
    context: SchemaContext,
    tables: Iterable[str],
    steps: Mapping[str, Step],
    statuses: Mapping[str, NodeStatus],
    thorough: bool,
) -> dict[str, InferredSchema]:
    """Return the schema of every table, and check the expectations against them.

    `statuses` is in the order of building. The tables of a step that does not fit its inputs stay unknown.
    """
    schemas = dict.fromkeys([*tables, *(table for step in steps.values() for table in step.tables)], UNKNOWN_SCHEMA)
    data_diagnostics = context.diagnostics if thorough else Diagnostics(warnings=context.diagnostics.warnings)
    built_before: set[str] = set()
    for name, status in statuses.items():
        has_same_code = not code_changes(status.node, context.head)
        if has_same_code and built_before.issuperset(status.node.after):
            built_before.add(name)
        step_context = replace(
            context,
            schemas=schemas,
            diagnostics=data_diagnostics if name in built_before else context.diagnostics,
            has_same_code=has_same_code,
            is_current=status.status in ("current", "unchecked"),
        )
        with step_context.diagnostics.collect(), context.engine.scratch():
            try:
                schemas |= _infer_for_step(steps[name], step_context, thorough)
            except UnsupportedSchemaError as error:
                located = error.at(error.problems[0].location or steps[name].location)
                data_diagnostics.errors.extend(located.problems)

    for name, step in steps.items():
        with context.diagnostics.collect():
            _validate_partitioning(step, schemas[name])
        for column in step.spec.descriptions:
            if schemas[name].complete and find_name(column, schemas[name].columns) is None:
                context.diagnostics.warn(
                    f'{name} has no column "{column}" to describe.',
                    step.spec.at("descriptions", column),
                    suggest(column, schemas[name].columns),
                    code=ErrorCode.UNKNOWN_COLUMN,
                    fields={"table": name, "column": column},
                )
        results = context.head.in_force[name].checks if name in built_before else ()
        checked_before = {result.basis["expectation"] for result in results}
        for expectation in step.expectations:
            diagnostics = data_diagnostics if expectation.node.digest in checked_before else context.diagnostics
            with diagnostics.collect():
                expectation.bind(context.engine, name, schemas)
                if thorough:
                    expectation.validate()
    return schemas


def _infer_for_step(step: Step, context: SchemaContext, thorough: bool) -> dict[str, InferredSchema]:
    schemas = step.infer_schemas(context)
    for table, schema in schemas.items():
        if thorough and not is_private(table):
            require_storable(schema.columns)
    return schemas


def _validate_partitioning(step: Step, schema: InferredSchema) -> None:
    partitioning = step.spec.partition_by
    if partitioning is None or schema.guessed:
        return
    schema.require_column(partitioning.column, step.name, partitioning.at("column"))
    column = find_name(partitioning.column, schema.columns)
    if column and schema.columns[column] not in TIMES:
        raise ForgeError(
            f'partition_by needs a date or timestamp, but "{column}" is {schema.columns[column]}.',
            partitioning.at("column"),
            "Declare the column's type, or cast it in the transform.",
            code=ErrorCode.INVALID_SETTING,
            fields={"table": step.name, "column": column},
        )
