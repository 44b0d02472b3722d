"""A source's raw zone: the bytes and the rows of everything that ever arrived."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from forge_dagster.config.spec import parse_duration
from forge_dagster.core.digest import digest
from forge_dagster.core.errors import ForgeError, OutageError
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import InferredSchema, TableState
from forge_dagster.core.wording import format_list
from forge_dagster.ingest.columns import ColumnLayout, default_to_text, widen_columns
from forge_dagster.ingest.delivery_loader import DeliveryLoader
from forge_dagster.ingest.landing.zone import LandingZone
from forge_dagster.ingest.ordering import active_deliveries
from forge_dagster.ingest.queries import RAW_COLUMNS
from forge_dagster.ingest.raw_writer import quarantine_table
from forge_dagster.ingest.readers.data_file import DataFile
from forge_dagster.ingest.rereading import ArchivedFiles, needs_rereading
from forge_dagster.ingest.spec import Source
from forge_dagster.ingest.withdrawal import withdrawn_numbers, without_withdrawn
from forge_dagster.pipeline.context import BuildContext, StagedResult
from forge_dagster.pipeline.landing_file import LandingFile
from forge_dagster.pipeline.manifest import Node
from forge_dagster.pipeline.step import SchemaContext, Step
from forge_dagster.sql.engine import Engine
from forge_dagster.store.records import Delivery
from forge_dagster.store.store import Store


@dataclass(frozen=True, kw_only=True)
class RawStep(Step):
    kind = "raw"
    activity = None
    redacts_own_errors = True

    source: Source
    #: Where the compiler looks for files from which to infer the columns.
    landing: LandingZone

    def to_node(self, after: tuple[str, ...]) -> Node:
        """A new version of DuckDB is no reason to read all deliveries again, so the engine is left out of `code`."""
        node = super().to_node(after)
        return replace(node, code=self.code, landing_path=self.source.path, settle_seconds=self.settle_seconds)

    def needs_local_files(self, context: BuildContext) -> bool:
        return not all(file.remote for file in context.pending)

    @property
    def helper_for(self) -> str:
        return self.name.removeprefix("raw.")

    @property
    def tables(self) -> tuple[str, ...]:
        return (self.name, quarantine_table(self.source_name)) if self._is_lenient else (self.name,)

    @property
    def _is_lenient(self) -> bool:
        return self.source.on_invalid == "quarantine"

    @property
    def settle_seconds(self) -> float | None:
        return None if self.source.settle is None else parse_duration(self.source.settle).total_seconds()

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

    def open_file(
        self, engine: Engine, path: Path, label: str, *, usual: Sequence[str] = (), header_only: bool = False
    ) -> DataFile:
        """Open a new file. `usual` holds the columns of the delivery before it."""
        read, columns = self.source.read, self.source.columns
        return DataFile(engine, path, label, read, columns, None, usual, header_only, self._is_lenient)

    def infer_schemas(self, context: SchemaContext) -> dict[str, InferredSchema]:
        """Those of the raw table and of its source, from the declaration, the raw zone and the landing files.

        A file that cannot be read is left for the build to report.
        """
        deliveries = context.store.ledger.deliveries(self.source_name)
        withdrawn = withdrawn_numbers(
            context.store.ledger.decisions(self.source_name), context.store.root, self.source.path
        )
        raw = context.head.states[self.name] if context.has_same_code else None
        files: list[Delivery | LandingFile] = []
        if raw and not self.needs_rereading(context.engine, context.store, raw, withdrawn):
            layout = ColumnLayout.of(raw)
        else:
            layout = ColumnLayout({}, {})
            files += [each for each in deliveries if each.number]
        files += self.landing.pending(self.source_name, self.source.path, self.settle_seconds, deliveries)
        kept, doubtful = ArchivedFiles(context.engine, context.store, self.source, withdrawn), False
        for each in files:
            is_withdrawn = isinstance(each, Delivery) and each.number in withdrawn
            with context.engine.scratch():
                try:
                    if isinstance(each, Delivery):
                        file = kept.open(each, header_only=True)
                    else:
                        file = self.open_file(
                            context.engine, self.landing.local_path(each, header_only=True), each.path, header_only=True
                        )
                        doubtful |= bool(file.missing_columns) and not file.parsed.sparse
                    layout = layout.with_file(file.columns, {}, each.path, is_withdrawn)
                except OutageError:
                    raise
                except (ForgeError, OSError):
                    doubtful |= not is_withdrawn
        self._mind_strays(context, deliveries, withdrawn)
        complete = bool(layout.raw) and not doubtful
        if not layout.raw and not doubtful:
            context.diagnostics.warn(
                f"No file with a header matches {self.source.path}.", self.source.at("path"), "Check the path."
            )
        raw_columns = default_to_text(widen_columns(layout.raw, self.source.columns, ""))
        own_columns = default_to_text(widen_columns(layout.source or layout.raw, self.source.columns, ""))
        return {
            self.name: InferredSchema({**raw_columns, **RAW_COLUMNS}, complete),
            self.helper_for: InferredSchema(own_columns, complete),
        }

    def _mind_strays(self, context: SchemaContext, deliveries: Sequence[Delivery], withdrawn: Collection[int]) -> None:
        if (known := find_name(self.name, context.head.states)) not in (None, self.name):
            message = f'The raw zone holds this source as "{str(known).removeprefix("raw.")}".'
            raise ForgeError(message, self.location, "Keep that spelling, or its deliveries would be left behind.")
        present = {file.path for file in self.landing.files(self.source.path)}
        paths = (delivery.path for delivery in active_deliveries(self.source, without_withdrawn(deliveries, withdrawn)))
        if strays := [path for path in paths if path not in present and self.landing.find(path)]:
            message = f"The rows of {format_list(strays)} still count, although the path no longer matches."
            context.diagnostics.warn(
                message, self.source.at("path"), "To leave them behind, run forge source withdraw."
            )

    def needs_rereading(self, engine: Engine, store: Store, raw: TableState, withdrawn: Collection[int]) -> bool:
        return needs_rereading(engine, store, self.source_name, self.source, raw, withdrawn)

    def stage(self, context: BuildContext) -> StagedResult:
        return DeliveryLoader(self, context, LandingZone(context.store, {})).stage()
