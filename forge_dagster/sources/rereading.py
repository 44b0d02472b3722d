"""Tells whether a withdrawal calls for reading a source's kept files again."""

from collections.abc import Collection

from forge_dagster.engine.session import Engine
from forge_dagster.errors import ForgeError
from forge_dagster.readers.file import DataFile
from forge_dagster.sources.columns import Columns, has_narrower_source, widened
from forge_dagster.sources.withdrawal import WITHDRAWN, deliveries_in, left_unread, standing, unreplaced
from forge_dagster.specs.config import Source
from forge_dagster.store.store import Store
from forge_dagster.tables import DECIDED, TableState


def needs_rereading(
    engine: Engine, store: Store, name: str, source: Source, raw: TableState, withdrawn: Collection[int]
) -> bool:
    """Whether the raw table of the source `name` would come out differently with these deliveries withdrawn.

    Most withdrawals only take rows away, and the header of one other file is enough to show that.
    """
    before = set(raw.notes.get(WITHDRAWN, ()))
    # A raw table of format 1 does not tell which withdrawals it was made under.
    is_known = DECIDED in raw.notes or not store.ledger.decisions(name)
    if is_known and before == set(withdrawn):
        return False
    if has_narrower_source(raw) or not before <= set(withdrawn):
        return True
    others = standing(deliveries_in(store.ledger, name, raw), withdrawn)
    unread = left_unread(engine, raw, others)
    if any(delivery in unread for delivery in unreplaced(source, others)):
        return True
    columns: Columns = {}
    for delivery in (each for each in others if each not in unread):
        try:
            with engine.scratch():
                kept, path = store.kept(delivery.sha256), delivery.path
                file = DataFile(engine, kept, path, source.read, source.columns, delivery.reading, header_only=True)
                columns = widened(widened(columns, file.columns, path), source.columns, path)
        except ForgeError as error:
            if error.systemic:
                raise
            return True
        # Later files can only add to the columns, and the raw table has all that any file brought.
        if list(columns.items()) == list(raw.notes["columns"].items()):
            return False
    return True
