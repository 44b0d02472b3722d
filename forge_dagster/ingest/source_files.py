"""Opens a source's files with its settings: new ones, and archived ones that are read again."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from forge_dagster.ingest.readers.data_file import DataFile
from forge_dagster.ingest.readers.errors import NoShortcutError
from forge_dagster.ingest.spec import Source
from forge_dagster.sql.engine import Engine
from forge_dagster.store.records import Delivery
from forge_dagster.store.store import Store


def open_source_file(
    engine: Engine,
    source: Source,
    path: Path,
    label: str,
    *,
    recorded: Mapping[str, Any] | None = None,
    expected_columns: Sequence[str] = (),
    header_only: bool = False,
    for_shortcut: bool = False,
    is_remainder: bool = False,
) -> DataFile:
    """Open a file as the source declares it. The other arguments are those of `DataFile`."""
    file = DataFile(
        engine,
        path,
        label,
        source.read,
        source.columns,
        recorded=recorded,
        expected_columns=expected_columns,
        header_only=header_only,
        for_shortcut=for_shortcut,
        quarantine=source.quarantines,
        is_remainder=is_remainder,
    )
    if source.python:
        # A function's dicts may leave out a key, as the objects in a JSON file may.
        file.parsed = replace(file.parsed, sparse=True)
    return file


def has_columns_of(file: DataFile, delivery: Delivery) -> bool:
    """Return whether a file has the columns that it had when it was delivered."""
    return [name.lower() for name in file.columns] == [name.lower() for name in delivery.columns]


class ArchivedFiles:
    """Opens a source's accepted deliveries. Each must be opened or skipped, in the order of their arrival.

    A file is read as it was when it arrived, with one exception. Its header was found with the help of the columns
    of the file before it, and after a withdrawal that may be another file. The header is then looked for anew.
    """

    def __init__(self, engine: Engine, store: Store, source: Source, withdrawn: Collection[int]) -> None:
        self._engine = engine
        self._store = store
        self._source = source
        self._withdrawn = withdrawn
        #: The columns of the last file that is not withdrawn.
        self.previous_columns: list[str] = []
        #: Whether the next file arrived after other columns than those.
        self._predecessor_has_changed = False

    def skip(self, delivery: Delivery) -> None:
        """Pass over a delivery, and assume that it has the columns that it arrived with."""
        is_withdrawn = delivery.number in self._withdrawn
        self._predecessor_has_changed = is_withdrawn
        if not is_withdrawn:
            self.previous_columns = delivery.columns

    def needs_new_header(self, delivery: Delivery) -> bool:
        """Return whether the header of the next delivery has to be looked for anew."""
        was_detected = "header_line" in delivery.reading
        return was_detected and self._predecessor_has_changed and delivery.number not in self._withdrawn

    def open_for_shortcut(self, delivery: Delivery) -> DataFile:
        """Open one of the next deliveries, which still has to be skipped once it is loaded."""
        if self.needs_new_header(delivery) or delivery.is_remainder:
            raise NoShortcutError
        path = self._store.fetch_delivery(delivery)
        return open_source_file(
            self._engine, self._source, path, delivery.path, recorded=delivery.reading, for_shortcut=True
        )

    def open(self, delivery: Delivery, *, header_only: bool = False) -> DataFile:
        needs_new_header = self.needs_new_header(delivery)
        recorded = delivery.reading
        expected_columns = []
        if needs_new_header:
            recorded = {name: value for name, value in recorded.items() if name not in ("header_line", "delimiter")}
            expected_columns = self.previous_columns
        self.skip(delivery)
        file = open_source_file(
            self._engine,
            self._source,
            self._store.fetch_delivery(delivery),
            delivery.path,
            recorded=recorded,
            expected_columns=expected_columns,
            header_only=header_only,
            is_remainder=delivery.is_remainder,
        )
        if needs_new_header and not has_columns_of(file, delivery):
            # The next file's header was found with the help of this one's old columns.
            self.previous_columns = list(file.columns)
            self._predecessor_has_changed = True
        return file
