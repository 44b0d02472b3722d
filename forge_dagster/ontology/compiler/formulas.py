"""Compiles the SQL expressions of migrations and actions."""

from collections.abc import Mapping

from forge_dagster.core.errors import Location
from forge_dagster.core.tables import InferredSchema
from forge_dagster.ontology.compiler.context import OntologyContext
from forge_dagster.ontology.model import Formula
from forge_dagster.sql.column_lineage.queries import columns_used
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
