"""Keeps erased records out of a type.

Mostly their rows are gone from the sources. But a row that is also about something else stays, with its key: an order
that named its customer still says that there is such a customer.
"""

from forge_dagster.core.tables import TableState
from forge_dagster.sql import changes
from forge_dagster.sql.engine import FILE_INDEX, ROW_POSITION, Engine
from forge_dagster.sql.keyed_hashes import keyed_hash_sql, text_table
from forge_dagster.sql.writer import TableWriter
from forge_dagster.store.store import Store


def record_scope(table: str) -> dict[str, str]:
    return {"type": table, "part": "record"}


def key_scope(table: str) -> dict[str, str]:
    return {"type": table, "part": "key"}


def without_erased_records(
    engine: Engine, store: Store, table: str, writer: TableWriter, state: TableState, among: str | None
) -> TableState:
    """Return a state of one of a type's tables without the erased records. `among` lists the candidates."""
    digests = next((own for scope, own in store.erasures.digests() if scope == record_scope(table)), None)
    if not digests:
        return state
    rows = engine.scan(state, positions=True)
    is_erased = f"{keyed_hash_sql(store.erasures.secret(), 'record')} IN (FROM {text_table(engine, digests)})"
    erased = engine.materialize(f"SELECT record FROM {among or f'({rows})'} WHERE {is_erased}")
    if not engine.exists(f"FROM {erased}"):
        return state
    found = f"FROM {engine.materialize(f'FROM ({rows}) SEMI JOIN {erased} USING (record)')}"
    removal = changes.weighted_sql(f"SELECT * EXCLUDE ({FILE_INDEX}, {ROW_POSITION}) {found}", -1)
    return writer.apply_change(state, changes.net_sql([removal], state.columns), among=found)
