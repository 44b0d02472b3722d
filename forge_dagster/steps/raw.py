"""A source's raw zone: the bytes and the rows of everything that ever arrived."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from forge_dagster.digest import digest
from forge_dagster.engine.session import Engine
from forge_dagster.errors import ForgeError, OutageError, listed
from forge_dagster.plan.arrivals import LandingFile
from forge_dagster.readers.file import DataFile
from forge_dagster.sources.columns import Layout, typed, widened
from forge_dagster.sources.intake import quarantine_table
from forge_dagster.sources.order import counting
from forge_dagster.sources.rereading import KeptFiles, needs_rereading
from forge_dagster.sources.rows import RAW_COLUMNS
from forge_dagster.sources.withdrawal import standing, withdrawn_by
from forge_dagster.specs.base import duration
from forge_dagster.specs.config import Source
from forge_dagster.steps.arrival import Arrival
from forge_dagster.steps.base import Look, Step
from forge_dagster.steps.work import Staged, Work
from forge_dagster.store.records import Delivery
from forge_dagster.store.store import Store
from forge_dagster.tables import Shape, TableState, find_name


@dataclass(frozen=True, kw_only=True)
class RawStep(Step):
    kind = "raw"

    source: Source

    @property
    def serves(self) -> str:
        return self.name.removeprefix("raw.")

    @property
    def tables(self) -> tuple[str, ...]:
        return (self.name, quarantine_table(self.source_name)) if self._is_lenient else (self.name,)

    @property
    def _is_lenient(self) -> bool:
        return self.source.on_invalid == "quarantine"

    @property
    def settle(self) -> float | None:
        return None if self.source.settle is None else duration(self.source.settle).total_seconds()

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
            "on_invalid": source.on_invalid,
        }

    def open(
        self, engine: Engine, path: Path, label: str, *, usual: Sequence[str] = (), header_only: bool = False
    ) -> DataFile:
        """Open a new file. `usual` holds the columns of the delivery before it."""
        read, columns = self.source.read, self.source.columns
        return DataFile(engine, path, label, read, columns, None, usual, header_only, self._is_lenient)

    def shapes(self, look: Look) -> dict[str, Shape]:
        """Those of the raw table and of its source, from the declaration, the raw zone and the landing files.

        A file that cannot be read is left for the build to report.
        """
        deliveries = look.store.ledger.deliveries(self.source_name)
        withdrawn = withdrawn_by(look.store.ledger.decisions(self.source_name), look.store.root, self.source.path)
        raw = look.head.states[self.name] if look.same_code else None
        files: list[Delivery | LandingFile] = []
        if raw and not self.needs_rereading(look.engine, look.store, raw, withdrawn):
            layout = Layout.of(raw)
        else:
            layout = Layout({}, {})
            files += [each for each in deliveries if each.number]
        files += look.landing.pending(self.source_name, self.source.path, self.settle, deliveries)
        kept, doubtful = KeptFiles(look.engine, look.store, self.source, withdrawn), False
        for each in files:
            is_withdrawn = isinstance(each, Delivery) and each.number in withdrawn
            with look.engine.scratch():
                try:
                    if isinstance(each, Delivery):
                        file = kept.open(each, header_only=True)
                    else:
                        file = self.open(look.engine, look.landing.local(each, True), each.path, header_only=True)
                        doubtful |= bool(file.missing) and not file.cells.sparse
                    layout = layout.after(file.columns, {}, each.path, is_withdrawn)
                except OutageError:
                    raise
                except (ForgeError, OSError):
                    doubtful |= not is_withdrawn
        self._mind_strays(look, deliveries, withdrawn)
        complete = bool(layout.raw) and not doubtful
        if not layout.raw and not doubtful:
            look.findings.warn(
                f"No file with a header matches {self.source.path}.", self.source.at("path"), "Check the path."
            )
        raw_columns = typed(widened(layout.raw, self.source.columns, ""))
        own_columns = typed(widened(layout.source or layout.raw, self.source.columns, ""))
        return {self.name: Shape({**raw_columns, **RAW_COLUMNS}, complete), self.serves: Shape(own_columns, complete)}

    def _mind_strays(self, look: Look, deliveries: Sequence[Delivery], withdrawn: Collection[int]) -> None:
        if (known := find_name(self.name, look.head.states)) not in (None, self.name):
            what = f'The raw zone holds this source as "{str(known).removeprefix("raw.")}".'
            raise ForgeError(what, self.place, "Keep that spelling, or its deliveries would be left behind.")
        present = {file.path for file in look.landing.files(self.source.path)}
        paths = (delivery.path for delivery in counting(self.source, standing(deliveries, withdrawn)))
        if strays := [path for path in paths if path not in present and look.landing.look(path)]:
            what = f"The rows of {listed(strays)} still count, although the path no longer matches."
            look.findings.warn(what, self.source.at("path"), "To leave them behind, run forge source withdraw.")

    def needs_rereading(self, engine: Engine, store: Store, raw: TableState, withdrawn: Collection[int]) -> bool:
        return needs_rereading(engine, store, self.source_name, self.source, raw, withdrawn)

    def stage(self, work: Work) -> Staged:
        assert work.landing is not None
        return Arrival(self, work, work.landing).stage()
