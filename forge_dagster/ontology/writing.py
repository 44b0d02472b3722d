"""Writes a whole table of a type. Its columns follow from the model, so its query need not be asked for them."""

from collections.abc import Mapping

from forge_dagster.core.tables import TableState
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.writer import TableWriter, empty_state


def rewrite_table(
    engine: Engine, table: str, columns: Mapping[str, str], query: str, previous: TableState | None
) -> TableState:
    """Write a state with these columns and exactly the query's rows. Return `previous` if that holds the same rows.

    `TableWriter.rewrite` would first describe the query, which for a few rows costs about as much as running it.
    """
    writer = TableWriter(engine, table)
    return writer.reuse_if_unchanged(writer.append(empty_state(columns, previous), query), previous)
