"""Reads a source's accepted deliveries again from the raw zone, for a raw table that starts empty."""

from collections.abc import Collection, Sequence

from forge_dagster.core.errors import ForgeError
from forge_dagster.ingest.delivery_checks import DeliveryChecks
from forge_dagster.ingest.raw_writer import RawTableWriter
from forge_dagster.ingest.readers.data_file import DataFile
from forge_dagster.ingest.shortcuts import load_with_shortcuts
from forge_dagster.ingest.source_files import ArchivedFiles
from forge_dagster.ingest.spec import Source
from forge_dagster.pipeline.context import BuildContext
from forge_dagster.store.records import Delivery


class ArchiveLoader:
    """Appends archived files to a raw table, and notes what its caller has to report of them."""

    def __init__(
        self,
        source: Source,
        context: BuildContext,
        withdrawn: Collection[int],
        checks: DeliveryChecks,
        writer: RawTableWriter,
    ) -> None:
        self._context = context
        self._checks = checks
        self._writer = writer
        self.files = ArchivedFiles(context.engine, context.store, source, withdrawn)
        #: The deliveries that do not fit the source as it is declared now, each with the reason.
        self.unreadable: list[tuple[Delivery, ForgeError]] = []
        #: The deliveries that have bad rows, each with their number.
        self.quarantined: list[tuple[Delivery, int]] = []
        #: The declared columns that no file has had.
        self.never_delivered = list(source.columns)

    def load(self, deliveries: Sequence[Delivery]) -> None:
        load_with_shortcuts(deliveries, self._load_by_shortcut, self._load)

    def _load(self, delivery: Delivery) -> None:
        self._context.progress(f"rereading {delivery.path}")
        try:
            with self._context.engine.scratch():
                file = self.files.open(delivery)
                self._checks.validate_reread_columns(file, delivery)
                counts = self._writer.append(file, delivery)
        except ForgeError as error:
            if error.systemic:
                raise
            self.unreadable.append((delivery, error))
            return
        if counts.quarantined:
            self.quarantined.append((delivery, counts.quarantined))
        self._note_columns(file)

    def _load_by_shortcut(self, deliveries: Sequence[Delivery]) -> None:
        files = []
        with self._context.engine.scratch():
            for delivery in deliveries:
                self._context.progress(f"rereading {delivery.path}")
                files.append(self.files.open_for_shortcut(delivery))
                self._checks.validate_reread_columns(files[-1], delivery)
            self._writer.append_by_shortcut(deliveries, files)
        self.files.skip(deliveries[-1])
        self._note_columns(files[0])

    def _note_columns(self, file: DataFile) -> None:
        self.never_delivered = [name for name in self.never_delivered if name in file.missing_columns]
