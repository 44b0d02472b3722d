"""The checks that keep a readable file from damaging its source: by a wrong name, a lost column or missing rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from forge_dagster.core.errors import ColumnError, ErrorCode, ForgeError, Location, OutageError
from forge_dagster.core.table_names import find_name
from forge_dagster.core.wording import closest_match, format_list, pluralize, suggest
from forge_dagster.ingest.landing.zone import LandingZone
from forge_dagster.ingest.ordering import active_deliveries, date_in_name, in_source_order
from forge_dagster.ingest.readers.amounts import TWO_CURRENCIES_HINT
from forge_dagster.ingest.readers.cells import LINE
from forge_dagster.ingest.readers.data_file import DataFile
from forge_dagster.ingest.readers.recorded import CURRENCIES
from forge_dagster.ingest.source_files import open_source_file
from forge_dagster.ingest.spec import Source
from forge_dagster.pipeline.context import BuildContext
from forge_dagster.pipeline.landing_file import LandingFile
from forge_dagster.store.records import Delivery


@dataclass(frozen=True)
class DeliveryChecks:
    """Checks the files of one build. A check raises to refuse the file, and may return warnings.

    An argument named `earlier` holds the source's accepted deliveries so far, without the withdrawn ones.
    """

    raw_table: str
    source: Source
    context: BuildContext
    landing: LandingZone
    #: The build's new files, in the order in which they are loaded.
    pending: Sequence[LandingFile]

    def validate_name(self, path: str) -> None:
        if self.source.dated_by and not date_in_name(self.source, path):
            raise ForgeError(
                f'The name does not fit dated_by: "{self.source.dated_by}".',
                Location(path),
                "Rename the file, or change dated_by or path in forge.yaml.",
                code=ErrorCode.DELIVERY_REFUSED,
                fields={"setting": "dated_by"},
            )

    def validate_new_columns(
        self, file: DataFile, delivery: Delivery, previous_columns: Sequence[str], earlier: Sequence[Delivery]
    ) -> list[str]:
        """Refuse a new file without a column that is declared or in use. Warn of any other that the last one had."""
        if not file.columns:
            return []
        excused = {name.lower() for name in (*file.columns, *self.source.may_lack)}
        expected = dict.fromkeys([*file.missing_columns, *previous_columns])
        lacking = [name for name in expected if name.lower() not in excused]

        def is_required(name: str) -> bool:
            is_needed = name in file.missing_columns or self.context.column_impact(self.raw_table, name).sure
            return is_needed and not self._predates_column(delivery, name, earlier)

        required = [] if file.parsed.sparse else list(filter(is_required, lacking))
        self._require_columns(file, delivery.path, required)
        if lacking:
            return [f"{delivery.path} has no column {format_list(lacking)}, so its rows hold NULL there."]
        return []

    def validate_reread_columns(self, file: DataFile, delivery: Delivery) -> None:
        """Refuse an archived file if the present settings lose a declared column that it arrived with."""
        if not file.columns:
            return
        lost = [
            name
            for name in file.missing_columns
            if find_name(name, delivery.columns) and not find_name(name, self.source.may_lack)
        ]
        self._require_columns(file, delivery.path, [] if file.parsed.sparse else lost)

    def validate_without_rows(self, file: DataFile, delivery: Delivery, earlier: Sequence[Delivery]) -> list[str]:
        """Refuse a file without rows if it would delete others, since an export that broke off looks the same."""
        if self.source.may_be_empty and not file.parsed.is_empty:
            return []
        rows_before = self._count_active_rows(earlier)
        rows_after = self._count_active_rows([*earlier, delivery])
        if file.parsed.is_empty and rows_after < rows_before:
            raise ForgeError(
                f"The file is empty, and would delete {pluralize(rows_before - rows_after, 'row')}.",
                Location(delivery.path),
                "Deliver it again.",
                code=ErrorCode.DELIVERY_REFUSED,
                fields={"rows": rows_before - rows_after},
            )
        if rows_after or not rows_before:
            return []
        if self.source.mode == "append":
            return [f"{delivery.path} has no rows any more, and so the source has none."]
        raise ForgeError(
            "The file has no rows, and would delete all of the source's.",
            Location(delivery.path),
            "Deliver it again, or if that is right, set may_be_empty: true for the source.",
            code=ErrorCode.DELIVERY_REFUSED,
            fields={"rows": rows_before, "setting": "may_be_empty"},
        )

    def validate_currencies(self, file: DataFile, delivery: Delivery, earlier: Sequence[Delivery]) -> None:
        """Refuse a file that has been read if its amounts would stand beside those of another currency."""
        if not file.converter.currencies:
            return
        for other in active_deliveries(self.source, [*earlier, delivery]):
            for name, known in other.reading.get(CURRENCIES, {}).items():
                if (currency := file.converter.currencies.get(name, known)) != known:
                    message = f'Column "{name}" has amounts in {currency} here, and in {known} in {other.path}.'
                    redacted = f'Column "{name}" has another currency here than in {other.path}.'
                    raise ColumnError(name, message, Location(delivery.path), TWO_CURRENCIES_HINT, redacted)

    def _count_active_rows(self, deliveries: Sequence[Delivery]) -> int:
        return sum(delivery.rows or 0 for delivery in active_deliveries(self.source, deliveries))

    def _require_columns(self, file: DataFile, label: str, required: Sequence[str]) -> None:
        """Raise if the file lacks a column of the source's `key` or `order_by`, or one of these."""
        identifying = [name for name in (*self.source.key, *self.source.order_by) if name != LINE]
        for name in (*identifying, *required):
            if find_name(name, file.columns):
                continue
            alternative = "the source in forge.yaml" if name in identifying else "list it in the source's may_lack"
            raise ColumnError(
                name,
                f'The file has no column "{name}".',
                Location(label, file.parsed.detected.get("header_line")),
                f"{self._suggest_column(name, file)} Mend the file, or {alternative}.".lstrip(),
                code=ErrorCode.UNKNOWN_COLUMN,
            )

    def _suggest_column(self, name: str, file: DataFile) -> str:
        # A file without a header has values where the names should be, so those of marked data are not listed.
        if self.context.masked_columns.in_table(self.raw_table) and not closest_match(name, file.columns):
            return ""
        return suggest(name, file.columns)

    def _predates_column(self, delivery: Delivery, column: str, earlier: Sequence[Delivery]) -> bool:
        """Return whether a file is from before the column existed: some file has it, but only files that come later."""
        position = [file.path for file in self.pending].index(delivery.path)
        waiting = {file.path: file for file in self.pending[position + 1 :]}
        future = [replace(delivery, path=path, number=None) for path in waiting]

        def has_column(other: Delivery) -> bool:
            if other.number is None:
                return self._header_has(waiting[other.path], column)
            return find_name(column, other.columns) is not None

        ordered = in_source_order(self.source, [*earlier, delivery, *future])
        first_with_column = next(filter(has_column, ordered), None)
        return first_with_column is not None and ordered.index(first_with_column) > ordered.index(delivery)

    def _header_has(self, file: LandingFile, column: str) -> bool:
        """Return whether a pending file has a column. One that cannot be read is refused when its turn comes."""
        engine = self.context.engine
        with engine.scratch():
            try:
                path = self.landing.local_path(file)
                return column in open_source_file(engine, self.source, path, file.path, header_only=True).columns
            except OutageError:
                raise
            except (ForgeError, OSError):
                return False
