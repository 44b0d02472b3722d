"""Tells whether a change in the withdrawals means that a source's archived files must all be read again.

A source has to look as if its withdrawn deliveries had never come. Mostly that only takes rows away, and the raw table
can stay as it is. It cannot if a withdrawn file has brought a column, widened a type or led to another file's header,
or if a delivery counts again whose rows the raw table lacks.
"""

from collections.abc import Collection, Sequence

from forge_dagster.core.errors import ForgeError
from forge_dagster.core.tables import LAST_DECISION_NOTE, TableState
from forge_dagster.ingest.columns import ColumnTypes, has_narrower_source, widen_columns
from forge_dagster.ingest.notes import COLUMNS_NOTE, WITHDRAWN_NOTE
from forge_dagster.ingest.ordering import except_deliveries, without_replaced
from forge_dagster.ingest.source_files import ArchivedFiles, has_columns_of
from forge_dagster.ingest.spec import Source
from forge_dagster.ingest.withdrawal import deliveries_in, missing_from_raw, without_withdrawn
from forge_dagster.sql.engine import Engine
from forge_dagster.store.records import Delivery
from forge_dagster.store.store import Store


def needs_rereading(
    engine: Engine, store: Store, name: str, source: Source, raw: TableState, withdrawn: Collection[int]
) -> bool:
    """Return whether the raw table of the source `name` would come out differently with these deliveries withdrawn."""
    withdrawn_before = set(raw.notes.get(WITHDRAWN_NOTE, ()))
    # A raw table of the first release does not tell which withdrawals it was made under.
    knows_its_withdrawals = LAST_DECISION_NOTE in raw.notes or not store.ledger.decisions(name)
    if knows_its_withdrawals and withdrawn_before == set(withdrawn):
        return False
    if has_narrower_source(raw) or not withdrawn_before <= set(withdrawn):
        return True

    deliveries = deliveries_in(store.ledger, name, raw)
    remaining = without_withdrawn(deliveries, withdrawn)
    missing = missing_from_raw(engine, raw, remaining)
    if any(delivery in missing for delivery in without_replaced(source, remaining)):
        return True
    files = ArchivedFiles(engine, store, source, withdrawn)
    return not _give_same_columns(engine, files, source, raw, deliveries, except_deliveries(remaining, missing))


def _give_same_columns(
    engine: Engine,
    files: ArchivedFiles,
    source: Source,
    raw: TableState,
    deliveries: Sequence[Delivery],
    readable: Sequence[Delivery],
) -> bool:
    """Return whether the `readable` ones of the deliveries alone give the raw table's columns and types.

    Usually the header of the first is enough to show that: later files can only add to the columns, and the raw table
    has all that any file brought.
    """
    readable_numbers = {delivery.number for delivery in readable}
    raw_columns = list(raw.notes[COLUMNS_NOTE].items())
    columns: ColumnTypes = {}
    for delivery in deliveries:
        can_change_nothing = list(columns.items()) == raw_columns and not files.needs_new_header(delivery)
        if can_change_nothing or delivery.number not in readable_numbers:
            files.skip(delivery)
            continue
        try:
            with engine.scratch():
                file = files.open(delivery, header_only=True)
                columns = widen_columns(widen_columns(columns, file.columns), source.columns)
        except ForgeError as error:
            if error.systemic:
                raise
            return False
        if not has_columns_of(file, delivery):
            return False
    return list(columns.items()) == raw_columns
