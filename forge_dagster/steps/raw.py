"""A source's raw zone: the bytes and the rows of everything that ever arrived."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

from forge_dagster.digest import digest
from forge_dagster.engine.session import Engine, SqlError
from forge_dagster.errors import ColumnError, ForgeError, Place, listed, nearest, suggest
from forge_dagster.plan.landing import Landing, LandingFile, matching, natural
from forge_dagster.readers.cells import LINE
from forge_dagster.readers.file import DataFile
from forge_dagster.sources.intake import Columns, Intake, typed, widened
from forge_dagster.sources.order import counting, date_in_name, ranked
from forge_dagster.sources.rows import RAW_COLUMNS
from forge_dagster.specs.config import Source
from forge_dagster.steps.base import Look, Step
from forge_dagster.steps.work import Staged, Work
from forge_dagster.store.records import Delivery, now
from forge_dagster.tables import Shape, find_name


@dataclass(frozen=True, kw_only=True)
class RawStep(Step):
    kind = "raw"

    source: Source

    @property
    def serves(self) -> str:
        return self.name.removeprefix("raw.")

    @property
    def source_name(self) -> str:
        return self.name.removeprefix("raw.")

    @property
    def description(self) -> str:
        return f"Every accepted row that ever arrived under `{self.source.path}`, with its file and line."

    @property
    def code(self) -> dict[str, str]:
        source = self.source
        return {
            "columns": digest(sorted(source.columns.items())),
            "read": digest(source.read.model_dump(exclude_defaults=True)),
            "key": digest(source.key, source.order_by),
        }

    def open(
        self,
        engine: Engine,
        path: Path,
        label: str,
        earlier: Delivery | None = None,
        *,
        usual: Sequence[str] = (),
        header_only: bool = False,
    ) -> DataFile:
        """`earlier` is the delivery that the file was accepted as, and `usual` the columns of the one before it."""
        recorded = earlier.reading if earlier else None
        return DataFile(engine, path, label, self.source.read, self.source.columns, recorded, usual, header_only)

    def shapes(self, look: Look) -> dict[str, Shape]:
        """From the declaration, the raw zone and the landing files. The build reports a file that cannot be read."""
        deliveries = look.store.ledger.deliveries(self.source_name)
        columns: Columns = dict(look.head.states[self.name].notes["columns"]) if look.same_code else {}
        files = [] if look.same_code else [(look.store.kept(d.sha256), d.path, d) for d in deliveries if d.number]
        arriving = [
            (look.landing.root / f.path, f.path, None)
            for f in look.landing.pending(self.source_name, self.source.path, deliveries)
        ]
        doubtful = False
        for path, label, earlier in [*files, *arriving]:
            with look.engine.scratch():
                try:
                    file = self.open(look.engine, path, label, earlier, header_only=True)
                    columns = widened(columns, file.columns, label)
                    doubtful |= earlier is None and bool(file.missing) and not file.cells.sparse
                except (ForgeError, OSError):
                    doubtful = True
        self._mind_strays(look, deliveries)
        complete = bool(columns) and not doubtful
        if not columns and not doubtful:
            look.findings.warn(
                f"No file with a header matches {self.source.path}.", self.source.at("path"), "Check the path."
            )
        own = typed(widened(columns, self.source.columns, ""))
        return {self.name: Shape({**own, **RAW_COLUMNS}, complete)}

    def _mind_strays(self, look: Look, deliveries: Sequence[Delivery]) -> None:
        if (known := find_name(self.name, look.head.states)) not in (None, self.name):
            what = f'The raw zone holds this source as "{str(known).removeprefix("raw.")}".'
            raise ForgeError(what, self.place, "Keep that spelling, or its deliveries would be left behind.")
        present = set(matching(look.landing.root, self.source.path))
        paths = (delivery.path for delivery in counting(self.source, [d for d in deliveries if d.number]))
        if strays := [path for path in paths if path not in present and (look.landing.root / path).exists()]:
            what = f"The rows of {listed(strays)} still count, although the path no longer matches."
            look.findings.warn(what, self.source.at("path"), "To leave them behind, give the source a new name.")

    def stage(self, work: Work) -> Staged:
        assert work.landing is not None
        return _Arrival(self, work, work.landing).stage()


class _Arrival:
    """One build's intake: reread the kept bytes if the declaration changed, then take the pending files."""

    def __init__(self, step: RawStep, work: Work, landing: Landing) -> None:
        self._step = step
        self._work = work
        self._landing = landing
        known = work.store.ledger.deliveries(step.source_name)
        self._accepted = [delivery for delivery in known if delivery.number]
        self._last = {delivery.path: delivery for delivery in known}
        discreet = any(work.secrets.of(step.name, name) for name in step.source.key)
        self._intake = Intake(
            work.engine, step.name, step.source, work.states.get(step.name), work.since is None, discreet
        )
        self._arrived: list[Delivery] = []
        self._warnings: list[str] = []

    def stage(self) -> Staged:
        unreadable = self._reread() if self._work.since is None else {}
        errors, left = [], []
        for file in self._in_order(self._work.pending):
            self._work.progress(f"reading {file.path}")
            try:
                with self._work.engine.scratch():
                    self._receive(file)
            except ForgeError as error:
                if isinstance(error, SqlError) and error.systemic:
                    raise
                errors.append(str(error))
                left.append(file)
        self._landing.save()
        newest = {delivery.path: delivery.number for delivery in self._accepted}
        for number, (delivery, problem) in unreadable.items():
            if newest[delivery.path] == number or self._step.source.on_rewrite == "append":
                mend = "" if self._step.source.on_rewrite == "append" else ", or deliver a mended file under that path"
                hint = f"This is the raw zone's copy. Change the declaration{mend}."
                raise ForgeError("\n".join([f"{problem} {hint}", *errors]))
            self._warnings.append(f"A replaced version of {delivery.path} no longer fits, and is left out: {problem}")
        state = self._intake.finish(len(self._accepted))
        if state is None and not errors:
            raise ForgeError(
                f"No file with a header matches {self._step.source.path}.",
                self._step.source.at("path"),
                "Check the path.",
            )
        tables = {self._step.name: state} if state else {}
        arrived = [delivery for delivery in self._arrived if state or not delivery.number]
        incremental = self._work.since is not None
        return Staged(
            tables, incremental, warnings=self._warnings, deliveries=arrived, left=left, error="\n".join(errors) or None
        )

    def _told(self, error: ForgeError) -> ForgeError:
        """An error about a column lists what depends on it, and shows no marked value."""
        if not isinstance(error, ColumnError):
            return error
        [problem], table = error.problems, self._step.name
        what = error.discreet if self._work.secrets.of(table, error.column) else problem.what
        return ForgeError(
            what, problem.place, f"{problem.hint} {self._work.reach(table, error.column).sentence}".strip()
        )

    def _in_order(self, files: Sequence[LandingFile]) -> list[LandingFile]:
        """Files that are found together arrived in the order of their modification."""
        if self._step.source.order == "path":
            return list(files)
        return sorted(files, key=lambda file: (file.modified, natural(file.path)))

    def _reread(self) -> dict[int | None, tuple[Delivery, ForgeError]]:
        unreadable, never = {}, list(self._step.source.columns)
        for delivery in self._accepted:
            self._work.progress(f"rereading {delivery.path}")
            try:
                with self._work.engine.scratch():
                    kept = self._work.store.kept(delivery.sha256)
                    file = self._step.open(self._work.engine, kept, delivery.path, delivery)
                    self._require(
                        file, delivery.path, [name for name in file.missing if find_name(name, delivery.columns)]
                    )
                    self._intake.take(file, delivery)
                    never = [name for name in never if name in file.missing]
            except ForgeError as error:
                if isinstance(error, SqlError) and error.systemic:
                    raise
                unreadable[delivery.number] = delivery, self._told(error)
        if never and self._accepted and not unreadable:
            self._warnings.append(
                f"No earlier delivery has the declared column {listed(never)}, so it is NULL in their rows."
            )
        return unreadable

    def _receive(self, file: LandingFile) -> None:
        store, path = self._work.store, self._landing.root / file.path
        try:
            path.open("rb").close()
        except OSError as error:
            raise ForgeError(f"The file cannot be opened: {error.strerror}.", Place(file.path)) from None
        sha256 = store.keep(path)
        if (after := self._landing.look(file.path)) is None or after.signature != file.signature:
            raise ForgeError(
                "The file changed while it was read.", Place(file.path), "Build again once it is complete."
            )
        self._landing.remember(file, sha256)
        # History needs an order among the files of one build, even on a coarse clock.
        arrived_at = max([now(), *(d.arrived_at + timedelta(microseconds=1) for d in self._accepted[-1:])])
        delivery = Delivery(self._step.source_name, file.path, sha256, store.kept(sha256).stat().st_size, arrived_at)
        try:
            self._accept(replace(delivery, number=len(self._accepted) + 1))
        except ForgeError as error:
            last, told = self._last.get(file.path), self._told(error)
            if last is None or (last.sha256, last.error) != (sha256, str(told)):
                self._arrived.append(replace(delivery, error=str(told)))
            raise told from None

    def _accept(self, delivery: Delivery) -> None:
        if self._step.source.dated_by and not date_in_name(self._step.source, delivery.path):
            what = f'The name does not fit dated_by: "{self._step.source.dated_by}".'
            raise ForgeError(what, Place(delivery.path), "Rename the file, or change dated_by or path in forge.yaml.")
        kept, usual = self._work.store.kept(delivery.sha256), self._accepted[-1].columns if self._accepted else []
        file = self._step.open(self._work.engine, kept, delivery.path, usual=usual)
        if not file.columns and self._step.source.mode == "snapshot" and file.cells.notes:
            raise ForgeError(
                "The file is empty, and would delete every row.", Place(delivery.path), "Deliver it again."
            )
        warnings = [*file.cells.notes, *self._absent(file, delivery), *self._repeats(delivery)]
        rows = self._intake.take(file, delivery)
        self._accepted.append(replace(delivery, rows=rows, columns=list(file.columns), reading=file.reading))
        self._arrived.append(self._accepted[-1])
        self._warnings += warnings

    def _repeats(self, delivery: Delivery) -> list[str]:
        source = self._step.source
        twins = [d for d in self._accepted if d.sha256 == delivery.sha256 and d.path != delivery.path and d.rows]
        if twins and not source.key and source.mode == "append" and twins[-1] in counting(source, self._accepted):
            return [f"{delivery.path} has the same content as {twins[-1].path}, and the rows of both count."]
        return []

    def _require(self, file: DataFile, label: str, declared: Sequence[str]) -> None:
        """Refuse a file that lacks one of these columns, or one that identifies its rows."""
        source = self._step.source
        identifying = [name for name in (*source.key, *source.order_by) if name != LINE]
        needed = [] if file.cells.sparse else [name for name in declared if not find_name(name, source.may_lack)]
        for name in (*identifying, *needed) if file.columns else ():
            if find_name(name, file.columns) is None:
                way_out = "the source in forge.yaml" if name in identifying else "list it in the source's may_lack"
                # A file without a header has values where the names should be.
                is_marked = bool(self._work.secrets.in_table(self._step.name))
                offered = filter(None, [nearest(name, file.columns)]) if is_marked else file.columns
                hint = f"{suggest(name, offered)} Mend the file, or {way_out}.".lstrip()
                place = Place(label, file.cells.reading.get("header_line"))
                raise ColumnError(name, f'The file has no column "{name}".', place, hint)

    def _absent(self, file: DataFile, delivery: Delivery) -> list[str]:
        """Refuse a file without a column that is declared or in use, and warn of others that it lacks."""
        expected = [*file.missing, *(self._accepted[-1].columns if self._accepted else ())]
        lacking = [name for name in dict.fromkeys(expected) if file.columns and find_name(name, file.columns) is None]
        lacking = [name for name in lacking if not find_name(name, self._step.source.may_lack)]
        needed = (name for name in lacking if name in file.missing or self._work.reach(self._step.name, name).sure)
        missing = [] if file.cells.sparse else [name for name in needed if not self._comes_later(name, delivery)]
        self._require(file, delivery.path, missing)
        return [f"{delivery.path} has no column {listed(lacking)}, so its rows hold NULL there."] if lacking else []

    def _comes_later(self, column: str, delivery: Delivery) -> bool:
        """Whether the file is from before a declared column existed: only files after it have that column."""
        pending = [file.path for file in self._in_order(self._work.pending)]
        waiting = [replace(delivery, path=path, number=None) for path in pending[pending.index(delivery.path) + 1 :]]
        ordered = ranked(self._step.source, [*self._accepted, delivery, *waiting])
        having = (d for d in ordered if (find_name(column, d.columns) if d.number else self._has(d.path, column)))
        first = next(having, None)
        return first is not None and ordered.index(first) > ordered.index(delivery)

    def _has(self, label: str, column: str) -> bool:
        with self._work.engine.scratch():
            try:
                return (
                    column
                    in self._step.open(self._work.engine, self._landing.root / label, label, header_only=True).columns
                )
            except (ForgeError, OSError):
                return False
