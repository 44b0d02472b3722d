"""Reads a source's kept files again, and tells whether a withdrawal calls for that."""

from collections.abc import Collection

from forge_dagster.core.errors import ForgeError
from forge_dagster.core.tables import LAST_DECISION_NOTE, TableState
from forge_dagster.ingest.columns import ColumnTypes, has_narrower_source, widen_columns
from forge_dagster.ingest.notes import WITHDRAWN_NOTE
from forge_dagster.ingest.readers.data_file import DataFile
from forge_dagster.ingest.spec import Source
from forge_dagster.ingest.withdrawal import (
    deliveries_in,
    missing_from_raw,
    without_replaced,
    without_withdrawn,
)
from forge_dagster.sql.engine import Engine
from forge_dagster.store.records import Delivery
from forge_dagster.store.store import Store


class ArchivedFiles:
    """Opens a source's accepted deliveries, which must be given in the order of their arrival.

    A file is read as it was when it arrived, with one exception. Its header was found with the help of the columns
    of the file before it, and after a withdrawal that may be another file. The header is then looked for anew.
    """

    def __init__(self, engine: Engine, store: Store, source: Source, withdrawn: Collection[int]) -> None:
        self._engine, self._store, self._source, self._withdrawn = engine, store, source, withdrawn
        #: The columns of the last file that counts.
        self.previous_columns: list[str] = []
        self._is_after_withdrawn = False

    def skip(self, delivery: Delivery) -> None:
        """Pass over a delivery, as one that is read as it was."""
        self._is_after_withdrawn = delivery.number in self._withdrawn
        if not self._is_after_withdrawn:
            self.previous_columns = delivery.columns

    def may_differ(self, delivery: Delivery) -> bool:
        """Whether the next delivery has a header that a withdrawn one may have led to."""
        return self._is_after_withdrawn and delivery.number not in self._withdrawn and "header_line" in delivery.reading

    def open(self, delivery: Delivery, header_only: bool = False) -> DataFile:
        source, recorded, may_differ = self._source, dict(delivery.reading), self.may_differ(delivery)
        usual = self.previous_columns if may_differ else []
        if may_differ:
            recorded = {name: value for name, value in recorded.items() if name not in ("header_line", "delimiter")}
        self.skip(delivery)
        kept, is_lenient = self._store.fetch_raw_file(delivery.sha256), source.on_invalid == "quarantine"
        file = DataFile(
            self._engine, kept, delivery.path, source.read, source.columns, recorded, usual, header_only, is_lenient
        )
        if may_differ and not has_columns_of(file, delivery):
            # The next file's header was found with the help of this one's.
            self.previous_columns, self._is_after_withdrawn = list(file.columns), True
        return file


def has_columns_of(file: DataFile, delivery: Delivery) -> bool:
    return [name.lower() for name in file.columns] == [name.lower() for name in delivery.columns]


def needs_rereading(
    engine: Engine, store: Store, name: str, source: Source, raw: TableState, withdrawn: Collection[int]
) -> bool:
    """Whether the raw table of the source `name` would come out differently with these deliveries withdrawn.

    Most withdrawals only take rows away, and the header of one other file is enough to show that.
    """
    before = set(raw.notes.get(WITHDRAWN_NOTE, ()))
    # A raw table of format 1 does not tell which withdrawals it was made under.
    is_known = LAST_DECISION_NOTE in raw.notes or not store.ledger.decisions(name)
    if is_known and before == set(withdrawn):
        return False
    if has_narrower_source(raw) or not before <= set(withdrawn):
        return True
    taken = deliveries_in(store.ledger, name, raw)
    others = without_withdrawn(taken, withdrawn)
    unread = missing_from_raw(engine, raw, others)
    if any(delivery in unread for delivery in without_replaced(source, others)):
        return True
    files, readable = ArchivedFiles(engine, store, source, withdrawn), {d.number for d in others if d not in unread}
    columns: ColumnTypes = {}
    # Later files can only add to the columns, and the raw table has all that any file brought.
    every_column = list(raw.notes["columns"].items())
    for delivery in taken:
        is_settled = list(columns.items()) == every_column and not files.may_differ(delivery)
        if is_settled or delivery.number not in readable:
            files.skip(delivery)
            continue
        try:
            with engine.scratch():
                file = files.open(delivery, header_only=True)
                columns = widen_columns(
                    widen_columns(columns, file.columns, delivery.path), source.columns, delivery.path
                )
        except ForgeError as error:
            if error.systemic:
                raise
            return True
        if not has_columns_of(file, delivery):
            return True
    return list(columns.items()) != every_column
