"""Counts a dataset's rows by time period, and finds the periods in which rows have changed."""

from datetime import datetime

from forge_dagster.core.quoting import ident
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import TableState
from forge_dagster.pipeline.dataset_spec import Partitioning
from forge_dagster.sql import changes
from forge_dagster.sql.engine import Engine
from forge_dagster.store.store import Store


def count_rows_by_period(
    store: Store, table: str, partitioning: Partitioning, since: TableState | None, state: TableState
) -> tuple[dict[datetime, int], set[datetime]]:
    """Return the number of rows in each period, and the periods that differ from the state `since`.

    A period is given by its start in UTC, as in `date_trunc('day', TRY_CAST("ordered" AS TIMESTAMP))`.
    """
    if not find_name(partitioning.column, state.columns):
        return {}, set()
    period = f"date_trunc('{partitioning.every}', TRY_CAST({ident(partitioning.column)} AS TIMESTAMP))::TIMESTAMP"
    with Engine(store.warehouse) as engine:

        def count_by_period(rows: str) -> dict[datetime, int]:
            return dict(engine.rows(f"SELECT {period}, count(*) FROM ({rows}) WHERE isfinite({period}) GROUP BY ALL"))

        counts = count_by_period(engine.scan(state))
        if since is None or not since.has_columns(state.columns):
            return counts, set(counts)
        if since.version == state.version:
            return counts, set()
        changed_rows = changes.between_states(engine, since, store.ledger.states_after(table, since.id), state)
        return counts, set(count_by_period(changed_rows))
