"""The step that builds a source's raw zone: the bytes and the rows of everything that ever arrived."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

from forge_dagster.config.spec import parse_duration
from forge_dagster.core.digest import digest
from forge_dagster.core.errors import ErrorCode, ForgeError, OutageError
from forge_dagster.core.table_names import Namespace, TableName, find_name
from forge_dagster.core.tables import InferredSchema
from forge_dagster.core.wording import format_list
from forge_dagster.ingest.columns import ColumnLayout, default_to_text, widen_columns
from forge_dagster.ingest.delivery_loader import DeliveryLoader, no_files_problem
from forge_dagster.ingest.landing.zone import LandingZone
from forge_dagster.ingest.ordering import active_deliveries
from forge_dagster.ingest.queries import RAW_COLUMNS
from forge_dagster.ingest.raw_writer import empty_raw_tables, quarantine_table
from forge_dagster.ingest.readers.formats import FORMATS, suffix_of
from forge_dagster.ingest.refused_fetches import with_advice_on_refusals
from forge_dagster.ingest.rereading import needs_rereading
from forge_dagster.ingest.source_files import ArchivedFiles, open_source_file
from forge_dagster.ingest.spec import Source
from forge_dagster.ingest.withdrawal import withdrawn_numbers, without_withdrawn
from forge_dagster.pipeline.context import BuildContext, StagedResult
from forge_dagster.pipeline.landing_file import LandingFile
from forge_dagster.pipeline.manifest import Node
from forge_dagster.pipeline.step import SchemaContext, Step
from forge_dagster.store.records import Delivery


@dataclass(frozen=True, kw_only=True)
class RawStep(Step):
    """Takes a source's deliveries into `raw.NAME`. It is the helper of that source's `SourceStep`."""

    kind = "raw"
    activity = None
    redacts_own_errors = True
    uses_column_impact = True

    source: Source
    #: Where the compiler looks for files from which to infer the columns.
    landing: LandingZone
    #: Whether it publishes an empty table, because its source waits for a first fetch and nothing reads that.
    is_placeholder: bool = False

    def as_needed(self, tables_in_use: Collection[str]) -> Self:
        """A source that has not been fetched yet fails the build only if another step would take it for empty."""
        own_tables = (self.name, self.source_name, Namespace.HISTORY.table(self.source_name))
        is_read = any(table in tables_in_use for table in own_tables)
        if not self.source.is_fetched or not self.source.columns or is_read:
            return self
        return replace(self, is_placeholder=not self.landing.has_had_rows(self.source_name, self.source.path))

    @property
    def source_name(self) -> str:
        return TableName.parse(self.name).name

    @property
    def helper_for(self) -> str:
        return self.source_name

    @property
    def tables(self) -> tuple[str, ...]:
        if self.source.quarantines:
            return self.name, quarantine_table(self.source_name)
        return (self.name,)

    @property
    def description(self) -> str:
        if self.source.is_fetched:
            return "Every accepted row that was ever fetched, with its delivery."
        return f"Every accepted row that ever arrived under `{self.source.path}`, with its file and line."

    @property
    def code(self) -> dict[str, str]:
        """The settings that decide how a file is read and whether it is accepted."""
        return {
            "columns": digest(self.source.read.columns_to_digest(self.source.columns)),
            "read": digest(self.source.read.model_dump(exclude_defaults=True)),
            "key": digest(self.source.key, self.source.order_by),
            "on_invalid": self.source.on_invalid,
            **({"first fetch": "awaited"} if self.is_placeholder else {}),
        }

    def to_node(self, after: tuple[str, ...]) -> Node:
        """A new version of DuckDB is no reason to read all deliveries again, so the engine is left out of `code`."""
        node = super().to_node(after)
        return replace(
            node,
            code=self.code,
            landing_path=self.source.path,
            settle_seconds=self._settle_seconds,
            is_placeholder=self.is_placeholder,
        )

    def can_run_beside_others(self, pending: Sequence[LandingFile]) -> bool:
        """It can if it has new files, which are all on this machine and in formats that DuckDB reads itself."""
        suffixes = {suffix for known in FORMATS if known.is_read_by_duckdb for suffix in known.suffixes}
        return bool(pending) and all(file.remote is None and suffix_of(file.path) in suffixes for file in pending)

    def needs_local_files(self, context: BuildContext) -> bool:
        return any(file.remote is None for file in context.pending)

    def stage(self, context: BuildContext) -> StagedResult:
        name = self.source_name
        if self.is_placeholder:
            return StagedResult(empty_raw_tables(name, self.source, context.states))
        if self.source.is_fetched and not self.landing.has_had_rows(name, self.source.path):
            hint = f"Run forge fetch {name}, or forge build --fetch."
            raise ForgeError("It has not been fetched yet.", self.source.at(), hint, code=ErrorCode.NOT_FETCHED)
        staged = DeliveryLoader(name, self.source, context).stage()
        return with_advice_on_refusals(staged, name, context) if self.source.is_fetched else staged

    def infer_schemas(self, context: SchemaContext) -> dict[str, InferredSchema]:
        """Return the columns of the raw table and of its source, as the next build will leave them."""
        ledger = context.store.ledger
        deliveries = ledger.deliveries(self.source_name)
        withdrawn = withdrawn_numbers(ledger.decisions(self.source_name), context.store.root, self.source.path)
        layout, is_certain = self._predict_layout(context, deliveries, withdrawn)
        self._validate_spelling(context)
        self._warn_of_unselected_files(context, without_withdrawn(deliveries, withdrawn))
        if is_certain and not layout.raw and not self.source.is_fetched:
            context.diagnostics.warnings.append(no_files_problem(self.source))

        is_complete = is_certain and bool(layout.raw)
        raw_columns = default_to_text(widen_columns(layout.raw, self.source.columns))
        source_columns = default_to_text(widen_columns(layout.source or layout.raw, self.source.columns))
        return {
            self.name: InferredSchema({**raw_columns, **RAW_COLUMNS}, is_complete),
            self.source_name: InferredSchema(source_columns, is_complete),
        }

    def _predict_layout(
        self, context: SchemaContext, deliveries: Sequence[Delivery], withdrawn: Collection[int]
    ) -> tuple[ColumnLayout, bool]:
        """Return the columns after the headers of all files that the next build reads, and whether that is certain.

        It is not if the build may refuse one of them. Such a file is left for the build to report.
        """
        engine, store = context.engine, context.store
        raw = context.head.states[self.name] if context.has_same_code else None
        files: list[Delivery | LandingFile] = []
        if raw and not needs_rereading(engine, store, self.source_name, self.source, raw, withdrawn):
            layout = ColumnLayout.of(raw)
        else:
            layout = ColumnLayout({}, {})
            files += [delivery for delivery in deliveries if delivery.number]
        files += self.landing.pending(self.source_name, self.source.path, self._settle_seconds, deliveries)

        archive = ArchivedFiles(engine, store, self.source, withdrawn)
        is_certain = True
        for file in files:
            is_withdrawn = isinstance(file, Delivery) and file.number in withdrawn
            with engine.scratch():
                try:
                    if isinstance(file, Delivery):
                        header = archive.open(file, header_only=True)
                    else:
                        path = self.landing.local_path(file, header_only=True)
                        header = open_source_file(engine, self.source, path, file.path, header_only=True)
                        if header.missing_columns and not header.parsed.sparse:
                            is_certain = False
                    layout = layout.with_file(header.columns, {}, file.path, is_withdrawn=is_withdrawn)
                except OutageError:
                    raise
                except (ForgeError, OSError):
                    if not is_withdrawn:
                        is_certain = False
        return layout, is_certain

    def _validate_spelling(self, context: SchemaContext) -> None:
        """Raise if only the case of the source's name has changed, since the ledger would take it for a new one."""
        stored = find_name(self.name, context.head.states)
        if stored is not None and stored != self.name:
            raise ForgeError(
                f'The raw zone holds this source as "{TableName.parse(stored).name}".',
                self.location,
                "Keep that spelling, or its deliveries would be left behind.",
                code=ErrorCode.DUPLICATE_NAME,
                fields={"source": self.source_name},
            )

    def _warn_of_unselected_files(self, context: SchemaContext, deliveries: Sequence[Delivery]) -> None:
        """Warn of active files that still exist, but that a narrower `path` no longer selects."""
        if self.source.is_fetched:
            return
        selected = {file.path for file in self.landing.files(self.source.path)}
        unselected = [
            delivery.path
            for delivery in active_deliveries(self.source, deliveries)
            if delivery.path not in selected and self.landing.find(delivery.path)
        ]
        if unselected:
            context.diagnostics.warn(
                f"The rows of {format_list(unselected)} still count, although the path no longer matches.",
                self.source.at("path"),
                "To leave them behind, run forge source withdraw.",
                fields={"source": self.source_name},
            )

    @property
    def _settle_seconds(self) -> float | None:
        return None if self.source.settle is None else parse_duration(self.source.settle).total_seconds()
