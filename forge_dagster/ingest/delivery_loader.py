"""How a source takes its files in: each one whole, or refused with a reason."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING

from forge_dagster.core.errors import (
    ColumnError,
    ErrorCode,
    ForgeError,
    Location,
    OutageError,
    Problem,
    SafeTextError,
    redacted_text,
)
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import LANDING_PATH_NOTE, LAST_DECISION_NOTE, new_id
from forge_dagster.core.wording import closest_match, format_list, pluralize, suggest
from forge_dagster.ingest.landing.patterns import natural_sort_key
from forge_dagster.ingest.landing.zone import LandingZone
from forge_dagster.ingest.notes import WITHDRAWN_NOTE
from forge_dagster.ingest.ordering import active_deliveries, date_in_name, in_source_order
from forge_dagster.ingest.queries import READ_ID
from forge_dagster.ingest.raw_writer import RawTableWriter
from forge_dagster.ingest.readers.cells import LINE
from forge_dagster.ingest.readers.data_file import DataFile
from forge_dagster.ingest.rereading import ArchivedFiles
from forge_dagster.ingest.withdrawal import withdrawn_numbers, without_replaced, without_withdrawn
from forge_dagster.pipeline.context import BuildContext, StagedResult
from forge_dagster.pipeline.landing_file import LandingFile
from forge_dagster.store.records import Delivery, now

if TYPE_CHECKING:
    from forge_dagster.ingest.raw_step import RawStep

#: In the notes of a raw table that has withdrawals: the columns of its last delivery that counts, as it was last read.
_USUAL = "usual"


class DeliveryLoader:
    """One build's intake: reread the kept bytes if a declaration or withdrawal calls for it, then take new files."""

    def __init__(self, step: "RawStep", context: BuildContext, landing: LandingZone) -> None:
        self._step = step
        self._context = context
        self._landing = landing
        known = context.store.ledger.deliveries(step.source_name)
        self._accepted = [delivery for delivery in known if delivery.number]
        self._last = {delivery.path: delivery for delivery in known}
        discreet = any(context.masked_columns.of_column(step.name, name) for name in step.source.key)
        self._decisions = context.store.ledger.decisions(step.source_name)
        self._withdrawn = withdrawn = withdrawn_numbers(self._decisions, context.store.root, step.source.path)
        self._rereads = context.previous_inputs is None or step.needs_rereading(
            context.engine, context.store, context.states[step.name], withdrawn
        )
        self._intake = RawTableWriter(
            context.engine,
            step.source_name,
            step.source,
            context.states,
            withdrawn,
            afresh=self._rereads,
            discreet=discreet,
        )
        #: The columns of the last delivery that is not withdrawn, which the next one is expected to have.
        self._usual_columns = next((d.columns for d in reversed(self._accepted) if d.number not in withdrawn), [])
        if not self._rereads and (notes := context.states[step.name].notes).get(WITHDRAWN_NOTE) == withdrawn:
            self._usual_columns = notes.get(_USUAL, self._usual_columns)
        self._arrived: list[Delivery] = []
        self._warnings: list[str] = []

    @property
    def _standing(self) -> list[Delivery]:
        return without_withdrawn(self._accepted, self._withdrawn)

    def stage(self) -> StagedResult:
        unreadable = self._reread() if self._rereads else {}
        errors, left = [], []
        for file in self._in_order(self._context.pending):
            self._context.progress(f"reading {file.path}")
            try:
                with self._context.engine.scratch():
                    if not self._receive(file):
                        self._warnings.append(f"{file.path} changed while it was read, and is left for a later build.")
                        left.append(file)
            except ForgeError as error:
                if error.systemic:
                    raise
                errors.append(str(error))
                left.append(file)
        self._landing.save_digests()
        self._validate_unreadable(unreadable, errors)
        tables = self._intake.finish(self._notes())
        if not tables and not errors:
            raise ForgeError(
                f"No file with a header matches {self._step.source.path}.",
                self._step.source.at("path"),
                "Check the path.",
            )
        arrived = [delivery for delivery in self._arrived if tables or not delivery.number]
        incremental = not self._rereads
        return StagedResult(
            tables,
            incremental,
            warnings=self._warnings,
            deliveries=arrived,
            files_left=left,
            problems=[Problem(text, code=ErrorCode.DELIVERY_REFUSED) for text in errors],
        )

    def _notes(self) -> dict[str, object]:
        """What the raw table has taken into account, by which the next build tells whether it is stale."""
        notes: dict[str, object] = {"deliveries": len(self._accepted), LAST_DECISION_NOTE: 0}
        notes[READ_ID] = new_id() if self._rereads else self._context.states[self._step.name].notes.get(READ_ID)
        if self._decisions:
            notes |= {
                LAST_DECISION_NOTE: self._decisions[-1].id,
                WITHDRAWN_NOTE: self._withdrawn,
                LANDING_PATH_NOTE: self._step.source.path,
            }
            notes[_USUAL] = self._usual_columns
        return notes

    def _validate_unreadable(
        self, unreadable: Mapping[int | None, tuple[Delivery, ForgeError]], errors: list[str]
    ) -> None:
        """Kept bytes that no longer fit the declaration may be left out only if they are replaced or withdrawn."""
        replaces = self._step.source.on_rewrite == "replace"
        needed = {each.number for each in without_replaced(self._step.source, self._standing)}
        for number, (delivery, problem) in unreadable.items():
            if number in needed:
                mend = ", deliver a mended file under that path," if replaces else ""
                way_out = f"forge source withdraw {self._step.source_name} {number}"
                hint = f"This is the raw zone's copy. Change the declaration{mend} or run {way_out}."
                raise ForgeError("\n".join([f"{problem} {hint}", *errors]))
            self._warnings.append(
                f"A version of {delivery.path} that does not count no longer fits, and is left out: {problem}"
            )

    def _told(self, error: ForgeError) -> ForgeError:
        """An error about a column lists what depends on it, and shows no marked value."""
        problem, table, masked_columns = error.problems[0], self._step.name, self._context.masked_columns
        if not isinstance(error, ColumnError):
            redacted = masked_columns.in_table(table) and redacted_text(error)
            return SafeTextError(redacted, problem.location, problem.hint) if redacted else error
        message = (masked_columns.of_column(table, error.column) and error.redacted) or problem.message
        return ForgeError(
            message,
            problem.location,
            f"{problem.hint} {self._context.column_impact(table, error.column).sentence}".strip(),
        )

    def _in_order(self, files: Sequence[LandingFile]) -> list[LandingFile]:
        """Files that are found together arrived in the order of their modification."""
        if self._step.source.order == "path":
            return list(files)
        return sorted(files, key=lambda file: (file.modified_ns, natural_sort_key(file.path)))

    def _reread(self) -> dict[int | None, tuple[Delivery, ForgeError]]:
        unreadable, never = {}, list(self._step.source.columns)
        kept = ArchivedFiles(self._context.engine, self._context.store, self._step.source, self._withdrawn)
        for delivery in self._accepted:
            self._context.progress(f"rereading {delivery.path}")
            try:
                with self._context.engine.scratch():
                    file = kept.open(delivery)
                    self._require(
                        file,
                        delivery.path,
                        [name for name in file.missing_columns if find_name(name, delivery.columns)],
                    )
                    self._tell_quarantined(delivery, self._intake.append(file, delivery)[1])
                    never = [name for name in never if name in file.missing_columns]
            except ForgeError as error:
                if error.systemic:
                    raise
                unreadable[delivery.number] = delivery, self._told(error)
        self._usual_columns = kept.previous_columns
        if never and self._accepted and not unreadable:
            self._warnings.append(
                f"No earlier delivery has the declared column {format_list(never)}, so it is NULL in their rows."
            )
        return unreadable

    def _receive(self, file: LandingFile) -> bool:
        """False if the file is not finished."""
        store = self._context.store
        try:
            path = self._landing.local_path(file)
            path.open("rb").close()
        except FileNotFoundError:
            return False
        except OSError as error:
            raise ForgeError(f"The file cannot be opened: {error.strerror}.", Location(file.path)) from None
        sha256 = store.add_raw_file(path, partial(self._landing.is_unchanged, file))
        if sha256 is None:
            return False
        self._landing.remember_digest(file, sha256)
        # History needs an order among the files of one build, even on a coarse clock.
        arrived_at = max([now(), *(d.arrived_at + timedelta(microseconds=1) for d in self._accepted[-1:])])
        delivery = Delivery(
            self._step.source_name, file.path, sha256, store.fetch_raw_file(sha256).stat().st_size, arrived_at
        )
        try:
            self._accept(replace(delivery, number=len(self._accepted) + 1))
        except ForgeError as error:
            last, told = self._last.get(file.path), self._told(error)
            if last is None or (last.sha256, last.error) != (sha256, str(told)):
                self._arrived.append(replace(delivery, error=str(told)))
            raise told from None
        return True

    def _accept(self, delivery: Delivery) -> None:
        if self._step.source.dated_by and not date_in_name(self._step.source, delivery.path):
            message = f'The name does not fit dated_by: "{self._step.source.dated_by}".'
            raise ForgeError(
                message, Location(delivery.path), "Rename the file, or change dated_by or path in forge.yaml."
            )
        kept = self._context.store.fetch_raw_file(delivery.sha256)
        file = self._step.open_file(self._context.engine, kept, delivery.path, usual=self._usual_columns)
        warnings = [*file.parsed.warnings, *self._absent(file, delivery)]
        rows, bad = self._intake.append(file, delivery, partial(self._validate_rows, delivery, file))
        self._tell_quarantined(delivery, bad)
        self._accepted.append(replace(delivery, rows=rows, columns=list(file.columns), reading=file.detected_settings))
        self._arrived.append(self._accepted[-1])
        self._usual_columns = list(file.columns)
        self._warnings += warnings

    def _validate_rows(self, delivery: Delivery, file: DataFile, rows: int) -> None:
        """An export that broke off looks like one without rows."""
        source = self._step.source
        if rows or (source.may_be_empty and not file.parsed.warnings):
            return
        others = self._standing
        before, after = (
            sum(d.rows or 0 for d in active_deliveries(source, each)) for each in (others, [*others, delivery])
        )
        if after < before and file.parsed.warnings:
            message = f"The file is empty, and would delete {pluralize(before - after, 'row')}."
            raise ForgeError(message, Location(delivery.path), "Deliver it again.")
        if before and not after and source.mode == "append":
            self._warnings.append(f"{delivery.path} has no rows any more, and so the source has none.")
        elif before and not after:
            hint = "Deliver it again, or if that is right, set may_be_empty: true for the source."
            raise ForgeError(
                "The file has no rows, and would delete all of the source's.", Location(delivery.path), hint
            )

    def _tell_quarantined(self, delivery: Delivery, rows: int) -> None:
        if rows:
            self._warnings.append(f"{delivery.path} has {pluralize(rows, 'bad row')}, which forge.quarantine lists.")

    def _require(self, file: DataFile, label: str, declared: Sequence[str]) -> None:
        """Refuse a file that lacks one of these columns, or one that identifies its rows."""
        source = self._step.source
        identifying = [name for name in (*source.key, *source.order_by) if name != LINE]
        needed = [] if file.parsed.sparse else [name for name in declared if not find_name(name, source.may_lack)]
        for name in (*identifying, *needed) if file.columns else ():
            if find_name(name, file.columns) is None:
                way_out = "the source in forge.yaml" if name in identifying else "list it in the source's may_lack"
                # A file without a header has values where the names should be.
                is_marked = bool(self._context.masked_columns.in_table(self._step.name))
                offered = filter(None, [closest_match(name, file.columns)]) if is_marked else file.columns
                hint = f"{suggest(name, offered)} Mend the file, or {way_out}.".lstrip()
                location = Location(label, file.parsed.detected.get("header_line"))
                raise ColumnError(name, f'The file has no column "{name}".', location, hint)

    def _absent(self, file: DataFile, delivery: Delivery) -> list[str]:
        """Refuse a file without a column that is declared or in use, and warn of others that it lacks."""
        expected = [*file.missing_columns, *self._usual_columns]
        lacking = [name for name in dict.fromkeys(expected) if file.columns and find_name(name, file.columns) is None]
        lacking = [name for name in lacking if not find_name(name, self._step.source.may_lack)]
        needed = (
            name
            for name in lacking
            if name in file.missing_columns or self._context.column_impact(self._step.name, name).sure
        )
        missing = [] if file.parsed.sparse else [name for name in needed if not self._comes_later(name, delivery)]
        self._require(file, delivery.path, missing)
        return (
            [f"{delivery.path} has no column {format_list(lacking)}, so its rows hold NULL there."] if lacking else []
        )

    def _comes_later(self, column: str, delivery: Delivery) -> bool:
        """Whether the file is from before a declared column existed: only files after it have that column."""
        pending = [file.path for file in self._in_order(self._context.pending)]
        waiting = [replace(delivery, path=path, number=None) for path in pending[pending.index(delivery.path) + 1 :]]
        ordered = in_source_order(self._step.source, [*self._standing, delivery, *waiting])
        having = (d for d in ordered if (find_name(column, d.columns) if d.number else self._has(d.path, column)))
        first = next(having, None)
        return first is not None and ordered.index(first) > ordered.index(delivery)

    def _has(self, label: str, column: str) -> bool:
        with self._context.engine.scratch():
            try:
                path = self._landing.local_path(next(file for file in self._context.pending if file.path == label))
                return column in self._step.open_file(self._context.engine, path, label, header_only=True).columns
            except OutageError:
                raise
            except (ForgeError, OSError):
                return False
