"""Loads a source's new files into its raw zone. Each is accepted whole, or refused with a reason.

A file's bytes are archived first, and that copy is what is read. A refused file does not hold up the others: they are
published, and the step fails with its problem until it is mended or removed.
"""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

from forge_dagster.core.digest import file_digest
from forge_dagster.core.errors import ColumnError, ErrorCode, ForgeError, Location, Problem, redacted_text
from forge_dagster.core.table_names import Namespace
from forge_dagster.core.tables import LANDING_PATH_NOTE, LAST_DECISION_NOTE, new_id
from forge_dagster.core.wording import format_list, pluralize
from forge_dagster.ingest.archive_loader import ArchiveLoader
from forge_dagster.ingest.cleaning import FileCleaner
from forge_dagster.ingest.delivery_checks import DeliveryChecks
from forge_dagster.ingest.landing.patterns import natural_sort_key
from forge_dagster.ingest.landing.zone import LandingZone
from forge_dagster.ingest.notes import DELIVERY_COUNT_NOTE, PREVIOUS_COLUMNS_NOTE, READ_ID_NOTE, WITHDRAWN_NOTE
from forge_dagster.ingest.ordering import without_replaced
from forge_dagster.ingest.raw_writer import RawTableWriter
from forge_dagster.ingest.readers.data_file import DataFile
from forge_dagster.ingest.readers.errors import NoShortcutError
from forge_dagster.ingest.rereading import needs_rereading
from forge_dagster.ingest.shortcuts import load_with_shortcuts
from forge_dagster.ingest.source_files import open_source_file
from forge_dagster.ingest.spec import Source
from forge_dagster.ingest.suppression import RowFilter
from forge_dagster.ingest.withdrawal import withdrawn_numbers, without_withdrawn
from forge_dagster.pipeline.context import BuildContext, StagedResult
from forge_dagster.pipeline.landing_file import LandingFile
from forge_dagster.store.records import REMAINDER, Delivery, now


class _UnreadableDelivery(NamedTuple):
    """An archived file that was accepted once, but does not fit the source as it is declared now."""

    delivery: Delivery
    problem: Problem


def no_files_problem(source: Source) -> Problem:
    message = f"No file with a header matches {source.path}."
    return Problem(message, source.at("path"), "Check the path.", ErrorCode.NOT_FOUND, {"path": source.path})


class DeliveryLoader:
    """One build of a raw table. If the declaration or a withdrawal calls for it, the archived files are read again."""

    def __init__(self, source_name: str, source: Source, context: BuildContext) -> None:
        engine, store = context.engine, context.store
        self._source_name = source_name
        self._raw_table = Namespace.RAW.table(source_name)
        self._source = source
        self._context = context
        self._landing = LandingZone(store, {})
        self._pending = _in_loading_order(source, context.pending)
        self._checks = DeliveryChecks(self._raw_table, source, context, self._landing, self._pending)

        recorded = store.ledger.deliveries(source_name)
        #: All accepted deliveries, to which this build adds.
        self._accepted = [delivery for delivery in recorded if delivery.number]
        self._last_arrival = self._accepted[-1].arrived_at if self._accepted else None
        self._last_by_path = {delivery.path: delivery for delivery in recorded}
        self._decisions = store.ledger.decisions(source_name)
        self._withdrawn = withdrawn_numbers(self._decisions, store.root, source.path)
        self._must_reread = context.previous_inputs is None or needs_rereading(
            engine, store, source_name, source, context.states[self._raw_table], self._withdrawn
        )
        #: The columns that the next file is expected to have.
        self._previous_columns = self._columns_of_last_delivery()
        self._writer = RawTableWriter(
            engine,
            source_name,
            source,
            context.states,
            self._withdrawn,
            start_empty=self._must_reread,
            hide_keys=any(context.masked_columns.of_column(self._raw_table, name) for name in source.key),
        )

        self._erased_rows = RowFilter.stored(engine, store, source_name)

        #: The accepted and refused deliveries that this build has to record.
        self._new_deliveries: list[Delivery] = []
        self._problems: list[Problem] = []
        self._warnings: list[str] = []
        #: The paths of the accepted files, by what their reader has remarked of them.
        self._remarks: dict[str, list[str]] = {}

    def stage(self) -> StagedResult:
        unreadable = self._reread_archive() if self._must_reread else []
        load_with_shortcuts(self._archive_pending(), self._accept_by_shortcut, self._accept_or_refuse)
        accepted_paths = {delivery.path for delivery in self._new_deliveries if delivery.number}
        self._landing.save_digests()
        # Only now is it known whether a new file has replaced an unreadable one.
        self._validate_unreadable(unreadable)

        tables = self._writer.finish(self._notes())
        if not tables and not self._problems:
            raise ForgeError.of(no_files_problem(self._source))
        return StagedResult(
            tables,
            incremental=not self._must_reread,
            warnings=[*self._remark_warnings(), *self._warnings],
            # Empty files make no table, and are only recorded as accepted once there is one.
            deliveries=[delivery for delivery in self._new_deliveries if tables or not delivery.number],
            files_left=[file for file in self._pending if file.path not in accepted_paths],
            problems=self._problems,
        )

    def _columns_of_last_delivery(self) -> list[str]:
        """Return the columns of the last delivery that is not withdrawn, as it was last read."""
        remaining = [delivery for delivery in self._accepted if delivery.number not in self._withdrawn]
        columns = remaining[-1].columns if remaining else []
        if not self._must_reread:
            notes = self._context.states[self._raw_table].notes
            if notes.get(WITHDRAWN_NOTE) == self._withdrawn:
                columns = notes.get(PREVIOUS_COLUMNS_NOTE, columns)
        return columns

    def _reread_archive(self) -> list[_UnreadableDelivery]:
        """Append every accepted delivery anew, and return those for which that fails."""
        loader = ArchiveLoader(self._source, self._context, self._withdrawn, self._checks, self._writer)
        loader.load(self._accepted)
        self._previous_columns = loader.files.previous_columns
        for delivery, rows in loader.quarantined:
            self._warn_of_quarantine(delivery, rows)
        if loader.never_delivered and self._accepted and not loader.unreadable:
            names = format_list(loader.never_delivered)
            self._warnings.append(f"No earlier delivery has the declared column {names}, so it is NULL in their rows.")
        return [_UnreadableDelivery(delivery, self._to_safe_problem(error)) for delivery, error in loader.unreadable]

    def _validate_unreadable(self, unreadable: Sequence[_UnreadableDelivery]) -> None:
        """Raise unless each archived file that no longer fits has been replaced or withdrawn."""
        needed = {delivery.number for delivery in without_replaced(self._source, self._not_withdrawn())}
        for delivery, problem in unreadable:
            if delivery.number in needed:
                remedies = "Change the declaration"
                if self._source.on_rewrite == "replace":
                    remedies += ", deliver a mended file under that path,"
                command = f"forge source withdraw {self._source_name} {delivery.number}"
                hint = f"{problem.hint} This is the raw zone's copy. {remedies} or run {command}.".lstrip()
                fields = {**problem.fields, "source": self._source_name, "delivery": delivery.number or 0}
                raise ForgeError.of(replace(problem, hint=hint, fields=fields), *self._problems)
            self._warnings.append(
                f"A version of {delivery.path} that does not count no longer fits, and is left out: {problem}"
            )

    def _archive_pending(self) -> Iterator[Delivery]:
        """Yield a delivery without a number for each landing file that can be archived, and note why others cannot."""
        for file in self._pending:
            self._context.progress(f"reading {file.path}")
            try:
                delivery = self._archive(file)
            except ForgeError as error:
                if error.systemic:
                    raise
                self._problems.append(self._to_safe_problem(error))
                continue
            if delivery:
                yield delivery
            else:
                self._warnings.append(f"{file.path} changed while it was read, and is left for a later build.")

    def _archive(self, file: LandingFile) -> Delivery | None:
        """Copy a file into the raw zone. Return None if it has changed or vanished since it was listed."""
        store = self._context.store
        try:
            path = self._landing.local_path(file)
            # An error here is this file's alone, whereas one while copying may be the store's.
            path.open("rb").close()
        except FileNotFoundError:
            return None
        except OSError as error:
            message = f"The file cannot be opened: {error.strerror}."
            raise ForgeError(message, Location(file.path), code=ErrorCode.UNREADABLE_FILE) from None
        if self._erased_rows and not self._source.is_fetched:
            return self._archive_without_erased(file, path)
        sha256 = store.add_raw_file(path, partial(self._landing.is_unchanged, file))
        if sha256 is None:
            return None
        self._landing.remember_digest(file, sha256)
        arrived_at = self._next_arrival_time()
        return Delivery(self._source_name, file.path, sha256, store.fetch_raw_file(sha256).stat().st_size, arrived_at)

    def _archive_without_erased(self, file: LandingFile, path: Path) -> Delivery | None:
        """Look at a file before the raw zone gets it, since that must never hold an erased row again."""
        engine, store = self._context.engine, self._context.store
        with engine.scratch():
            copy = Path(shutil.copyfile(path, engine.temporary_folder() / "arrived"))
            if not self._landing.is_unchanged(file):
                return None
            sha256, reading = file_digest(copy), {}
            opened = open_source_file(engine, self._source, copy, file.path, expected_columns=self._previous_columns)
            cleaner = FileCleaner(engine, opened, self._erased_rows)
            if cleaner.has_erased_rows():
                reading = {REMAINDER: store.add_raw_file(cleaner.write_remainder())}
                self._warnings.append(f"{file.path} has erased rows, which are left out.")
            else:
                store.add_raw_file(copy)
            self._landing.remember_digest(file, sha256)
            size = copy.stat().st_size
        return Delivery(self._source_name, file.path, sha256, size, self._next_arrival_time(), reading=reading)

    def _next_arrival_time(self) -> datetime:
        """Return the time now. History needs an order among the files of one build, even on a coarse clock."""
        arrival = now()
        if self._last_arrival:
            arrival = max(arrival, self._last_arrival + timedelta(microseconds=1))
        self._last_arrival = arrival
        return arrival

    def _accept_or_refuse(self, delivery: Delivery) -> None:
        try:
            with self._context.engine.scratch():
                self._accept(replace(delivery, number=len(self._accepted) + 1))
        except ForgeError as error:
            if error.systemic:
                raise
            self._refuse(delivery, self._to_safe_problem(error))

    def _accept(self, delivery: Delivery) -> None:
        """Check an archived file and append its rows, or raise."""
        file = self._open(delivery, self._previous_columns)
        earlier = self._not_withdrawn()
        column_warnings = self._checks.validate_new_columns(file, delivery, self._previous_columns, earlier)

        def validate_rows(rows: int) -> None:
            self._checks.validate_currencies(file, delivery, earlier)
            if not rows:
                self._warnings += self._checks.validate_without_rows(file, delivery, earlier)

        counts = self._writer.append(file, delivery, validate_rows)
        self._warn_of_quarantine(delivery, counts.quarantined)
        if file.parsed.is_empty:
            self._warnings.append(f"{delivery.path} is empty.")
        self._warnings += column_warnings
        self._record_accepted(delivery, file, counts.accepted)

    def _accept_by_shortcut(self, unnumbered: Sequence[Delivery]) -> None:
        """Accept archived files that have the same columns and call for no warning, or raise."""
        deliveries = [replace(each, number=number) for number, each in enumerate(unnumbered, len(self._accepted) + 1)]
        files = []
        with self._context.engine.scratch():
            columns = self._previous_columns
            for delivery in deliveries:
                file = self._open(delivery, columns, for_shortcut=True)
                # The earlier deliveries only decide between a warning and an error, and either ends the shortcut.
                if self._checks.validate_new_columns(file, delivery, columns, earlier=()):
                    raise NoShortcutError
                files.append(file)
                columns = list(file.columns)
            row_counts = self._writer.append_by_shortcut(deliveries, files)
        for delivery, file, rows in zip(deliveries, files, row_counts, strict=True):
            self._record_accepted(delivery, file, rows)

    def _open(self, delivery: Delivery, expected_columns: Sequence[str], *, for_shortcut: bool = False) -> DataFile:
        self._checks.validate_name(delivery.path)
        engine, path = self._context.engine, self._context.store.fetch_delivery(delivery)
        return open_source_file(
            engine,
            self._source,
            path,
            delivery.path,
            expected_columns=expected_columns,
            for_shortcut=for_shortcut,
            is_remainder=delivery.is_remainder,
        )

    def _record_accepted(self, delivery: Delivery, file: DataFile, rows: int) -> None:
        reading = {**file.detected_settings, **delivery.reading}
        accepted = replace(delivery, rows=rows, columns=list(file.columns), reading=reading)
        self._accepted.append(accepted)
        self._new_deliveries.append(accepted)
        self._previous_columns = list(file.columns)
        for remark in file.remarks:
            self._remarks.setdefault(remark, []).append(delivery.path)

    def _remark_warnings(self) -> list[str]:
        """Return each remark once, with the files that it is about."""
        return [f"{format_list(paths)}: {remark}" for remark, paths in self._remarks.items()]

    def _refuse(self, delivery: Delivery, problem: Problem) -> None:
        """Report a problem, and record the file as refused unless the last build did just the same."""
        self._problems.append(problem)
        if self._erased_rows and not self._source.is_fetched:
            delivery = self._without_bytes(delivery)
        last = self._last_by_path.get(delivery.path)
        if last is None or (last.sha256, last.error) != (delivery.sha256, str(problem)):
            self._new_deliveries.append(replace(delivery, error=str(problem)))

    def _without_bytes(self, refused: Delivery) -> Delivery:
        """Remove a refused file from the raw zone. It may lack the very columns by which erased rows are known."""
        store = self._context.store
        in_use = {each.kept_sha256 for each in [*store.ledger.deliveries(), *self._accepted]}
        if refused.kept_sha256 and refused.kept_sha256 not in in_use:
            store.discard_files([store.raw_file_path(refused.kept_sha256)])
        return replace(refused, reading={REMAINDER: None})

    def _to_safe_problem(self, error: ForgeError) -> Problem:
        """Return an error's problem without any marked value. One about a column also says what depends on that."""
        problem, masked = error.problems[0], self._context.masked_columns
        if isinstance(error, ColumnError):
            if error.redacted and (self._erased_rows or masked.of_column(self._raw_table, error.column)):
                problem = replace(problem, message=error.redacted)
            impact = self._context.column_impact(self._raw_table, error.column)
            return replace(problem, hint=f"{problem.hint} {impact.sentence}".strip())
        if (self._erased_rows or masked.in_table(self._raw_table)) and (redacted := redacted_text(error)):
            return replace(problem, message=redacted)
        return problem

    def _warn_of_quarantine(self, delivery: Delivery, rows: int) -> None:
        if rows:
            self._warnings.append(f"{delivery.path} has {pluralize(rows, 'bad row')}, which forge.quarantine lists.")

    def _not_withdrawn(self) -> list[Delivery]:
        return without_withdrawn(self._accepted, self._withdrawn)

    def _notes(self) -> dict[str, object]:
        """Return what the raw table has taken into account, by which the next build tells whether it is stale."""
        read_id = new_id() if self._must_reread else self._context.states[self._raw_table].notes.get(READ_ID_NOTE)
        notes: dict[str, object] = {
            DELIVERY_COUNT_NOTE: len(self._accepted),
            LAST_DECISION_NOTE: 0,
            READ_ID_NOTE: read_id,
        }
        if self._decisions:
            notes |= {
                LAST_DECISION_NOTE: self._decisions[-1].id,
                WITHDRAWN_NOTE: self._withdrawn,
                LANDING_PATH_NOTE: self._source.path,
                PREVIOUS_COLUMNS_NOTE: self._previous_columns,
            }
        return notes


def _in_loading_order(source: Source, files: Sequence[LandingFile]) -> list[LandingFile]:
    """Order the files of one build. With `order: arrival`, they are taken to have arrived as they were modified."""
    if source.order == "path":
        return list(files)
    return sorted(files, key=lambda file: (file.modified_ns, natural_sort_key(file.path)))
