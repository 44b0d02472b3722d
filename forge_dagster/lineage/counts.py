"""Finds the datasets whose rows a column counts. Such a column has no edges, since no value flows into it."""

from forge_dagster.lineage.project_lineage import ProjectLineage
from forge_dagster.pipeline.recipe import SqlRecipe
from forge_dagster.sql.column_lineage.edges import ROWS, Column
from forge_dagster.sql.column_lineage.queries import may_reveal_row_count
from forge_dagster.sql.engine import Engine


def counted_datasets(engine: Engine, lineage: ProjectLineage, column: Column) -> list[str]:
    """Return the datasets that give the rows for a column such as `count(*)`. For any other column, return none."""
    recipe, incoming = lineage.recipes.get(column.table), lineage.graph.incoming
    if not isinstance(recipe, SqlRecipe) or any(edge.way == "value" for edge in incoming.get(column, ())):
        return []
    inputs = {table: lineage.schemas[table] for table in recipe.inputs}
    if not may_reveal_row_count(engine, recipe.query, inputs, [column.name]):
        return []
    edges = incoming[Column(column.table, ROWS)]
    return sorted({edge.source.table for edge in edges if edge.source.name == ROWS and edge.way == "value"})
