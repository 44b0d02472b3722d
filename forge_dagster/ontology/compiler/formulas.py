"""Compiles the SQL expressions of migrations and actions."""

from collections.abc import Mapping

from forge_dagster.core.datatypes import nested_parts
from forge_dagster.core.errors import ErrorCode, InvalidError, Location
from forge_dagster.core.tables import InferredSchema
from forge_dagster.ontology.compiler.context import OntologyContext
from forge_dagster.ontology.model import Formula, PropertyDef
from forge_dagster.sql.column_lineage.queries import columns_used
from forge_dagster.sql.engine import Engine, empty_table_sql
from forge_dagster.sql.expression import Expression
from forge_dagster.sql.statement import PARAMETERS_FILE


def compile_formula(
    context: OntologyContext,
    text: str | None,
    location: Location,
    owner: str,
    columns: Mapping[str, str],
    action_parameters: Mapping[str, object] | None = None,
    *,
    condition: bool = False,
) -> Formula:
    """Parse an expression, and raise unless it runs on these columns. No text at all stands for NULL.

    `owner` is what errors call the type, such as `Customer@1`. A `condition` must give a boolean.
    """
    engine = context.engine
    parameters = {**context.parameters, **(action_parameters or {})}
    declared_in = "The action" if action_parameters else PARAMETERS_FILE
    expression = Expression.parse(engine, "NULL" if text is None else text, location, parameters, declared_in)
    expression.validate_against(engine, owner, InferredSchema(columns), condition=condition)
    return Formula(sql=expression.sql, uses=columns_used(engine, expression.sql, columns))


def fit_formula(
    engine: Engine, formula: Formula, columns: Mapping[str, str], prop: PropertyDef, location: Location
) -> Formula:
    """Return a formula over some columns that gives a list if the property has `many`.

    Raise if it hands several values on to a property without, which would store their list as one text.
    """
    reads_list = any(nested_parts(columns[name])[0] == "list" for name in formula.uses)
    if not prop.many and not reads_list:
        return formula
    [(_, result_type)] = engine.describe(f"SELECT {formula.sql} FROM ({empty_table_sql(columns)})")
    gives_list = nested_parts(result_type)[0] == "list"
    if gives_list and not prop.many:
        raise InvalidError(
            f"This gives a list, but {prop.name} holds one value.",
            location,
            f"Pick one with [1], join them with array_to_string, or give {prop.name} many: true.",
            code=ErrorCode.INVALID_SETTING,
            fields={"property": prop.name},
        )
    if prop.many and not gives_list:
        return Formula(sql=f"[{formula.sql}]", uses=formula.uses)
    return formula
