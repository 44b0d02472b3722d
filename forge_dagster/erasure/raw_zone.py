"""Cleans the files that the raw zone keeps: deliveries and fetches."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from forge_dagster.core.digest import file_digest
from forge_dagster.core.errors import ForgeError
from forge_dagster.core.table_names import Namespace
from forge_dagster.core.tables import new_id
from forge_dagster.erasure.states import erased_in_quarantine_sql, row_edit
from forge_dagster.ingest.cleaning import FileCleaner
from forge_dagster.ingest.landing.fetched import FetchedPath, is_fetched
from forge_dagster.ingest.queries import DELIVERY
from forge_dagster.ingest.raw_writer import quarantine_table
from forge_dagster.ingest.readers.data_file import DataFile
from forge_dagster.ingest.recipes import SourceRecipe
from forge_dagster.ingest.source_files import open_source_file
from forge_dagster.ingest.spec import Source
from forge_dagster.ingest.suppression import RowFilter
from forge_dagster.lineage.recipes import recipe_of
from forge_dagster.sql.engine import Engine
from forge_dagster.store.history import History
from forge_dagster.store.ledger.rewriting import recorded_deliveries, recorded_fetches
from forge_dagster.store.records import REMAINDER, Delivery, Fetch

ERASED_ERROR = "The text of this error has gone with an erasure."


class RawZoneCleaner:
    """Call `clean_all`, and then read the attributes. `declared` has the sources of today's code."""

    def __init__(
        self, engine: Engine, history: History, filters: Mapping[str, RowFilter], declared: Mapping[str, Source]
    ) -> None:
        self._engine = engine
        self._history = history
        self._store = history.store
        self._filters = filters
        self._declared = declared
        self._recorded = recorded_deliveries(self._store.database)
        #: What has changed. The deliveries are listed by the ids of their rows.
        self.deliveries: dict[int, Delivery] = {}
        self.fetches: list[Fetch] = []
        #: The local file for each new path of the warehouse.
        self.new_files: dict[str, Path] = {}
        #: How many rows of the raw tables are removed or blanked, by source.
        self.rows: dict[str, int] = {}

    def clean_all(self) -> None:
        for fetch in recorded_fetches(self._store.database):
            if fetch.sha256 and fetch.source in self._filters:
                self._clean_fetch(fetch)
        suspects = {source: self._deliveries_with_hits(source) for source in self._filters}
        accepted = {at: each for at, each in self._recorded.items() if each[1].number and not is_fetched(each[1].path)}
        # Another source may have read the same file, such as another sheet of it.
        to_replace = {each.kept_sha256 for _, each in accepted.values() if each.number in suspects.get(each.source, ())}
        for row_id, (branch, delivery) in self._recorded.items():
            if row_id in accepted and delivery.kept_sha256 in to_replace:
                self._clean_delivery(row_id, branch, delivery)
            elif not delivery.number and (delivery.source in self._filters or delivery.kept_sha256 in to_replace):
                self.deliveries[row_id] = replace(delivery, reading={REMAINDER: None}, error=ERASED_ERROR)

    def _deliveries_with_hits(self, source: str) -> set[int]:
        """Return the numbers of the deliveries in which any raw state or the quarantine has found an erased row."""
        engine, row_filter = self._engine, self._filters[source]
        places: set[tuple[int, int]] = set()
        for state in self._history.distinct_files(Namespace.RAW.table(source)):
            touches = row_edit(row_filter, list(state.columns)).touches
            places.update(engine.rows(f"SELECT {DELIVERY}, _line FROM ({engine.scan(state)}) WHERE {touches}"))
        for state in self._history.distinct_files(quarantine_table(source)):
            is_erased = erased_in_quarantine_sql(self._history, source, row_filter)
            places.update(engine.rows(f"SELECT delivery, line FROM ({engine.scan(state)}) WHERE {is_erased}"))
        self.rows[source] = len(places)
        return {number for number, _ in places}

    def _clean_delivery(self, row_id: int, branch: str, delivery: Delivery) -> None:
        store = self._store.on_branch(branch) if branch else self._store
        with self._engine.scratch():
            file = self._open(delivery.source, store.fetch_delivery(delivery), delivery.path, delivery)
            cleaner = FileCleaner(self._engine, file, self._filters.get(delivery.source, RowFilter(())))
            sha256, local = self._keep(cleaner.write_remainder())
            removed = cleaner.count_removed()
        self.new_files[store.own_raw_file_path(sha256)] = local
        rows = delivery.rows and max(delivery.rows - removed, 0)
        self.deliveries[row_id] = replace(delivery, rows=rows, reading={**delivery.reading, REMAINDER: sha256})

    def _clean_fetch(self, fetch: Fetch) -> None:
        path = self._store.warehouse.fetch(self._store.fetched_file_path(fetch))
        label = str(FetchedPath.of(fetch))
        with self._engine.scratch():
            cleaner = FileCleaner(self._engine, self._open(fetch.source, path, label), self._filters[fetch.source])
            if not cleaner.has_erased_rows():
                return
            written, rows = cleaner.write_fetched(path)
            sha256, local = self._keep(written)
        self.fetches.append(replace(fetch, sha256=sha256, rows=rows))
        self.new_files[self._store.fetched_file_path(self.fetches[-1])] = local
        for row_id, (branch, delivery) in self._recorded.items():
            if (delivery.path, delivery.sha256) == (label, fetch.sha256):
                self.new_files[self._store.on_branch(branch).own_raw_file_path(sha256)] = local
                self.deliveries[row_id] = replace(
                    delivery, sha256=sha256, size=local.stat().st_size, rows=delivery.rows and rows
                )

    def _keep(self, file: Path) -> tuple[str, Path]:
        """Move a file to where it lasts as long as the engine, and return its digest and that place."""
        return file_digest(file), Path(shutil.move(file, self._engine.folder / new_id()))

    def _open(self, source: str, path: Path, label: str, delivery: Delivery | None = None) -> DataFile:
        """Open a file under the newest declaration that it fits."""
        recorded, is_remainder = (delivery.reading, delivery.is_remainder) if delivery else (None, False)
        *newer, oldest = self._declarations(source)
        for declared in newer:
            with suppress(ForgeError):
                return open_source_file(
                    self._engine, declared, path, label, recorded=recorded, is_remainder=is_remainder
                )
        return open_source_file(self._engine, oldest, path, label, recorded=recorded, is_remainder=is_remainder)

    def _declarations(self, source: str) -> Iterator[Source]:
        recipes = {str(each.state.notes.get("recipe")): each.state for each in self._history.publications[source]}
        for recipe in map(recipe_of, reversed(recipes.values())):
            if isinstance(recipe, SourceRecipe):
                yield recipe.source
        yield self._declared.get(source) or Source(path="*")
