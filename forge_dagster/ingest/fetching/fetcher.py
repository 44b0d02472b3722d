"""One fetch of one source: reads its rows, keeps those that are new, and commits them together with the cursor.

The file is made durable first, and one row of the ledger then names it and holds the reader's state. A fetch that
fails or is killed before that leaves both as they were, so the next one reads the same rows again.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import dropwhile
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.parquet as pq

from forge_dagster.core.digest import file_digest
from forge_dagster.core.wording import pluralize
from forge_dagster.ingest.fetching import state
from forge_dagster.ingest.fetching.extract import Extract, ExtractWriter, empty_table
from forge_dagster.ingest.fetching.reader import Reader, Reading, State
from forge_dagster.ingest.landing.fetched import FetchedPath
from forge_dagster.ingest.spec import Source
from forge_dagster.ingest.withdrawal import withdrawn_numbers
from forge_dagster.store.records import Fetch, now
from forge_dagster.store.store import Store

if TYPE_CHECKING:
    from forge_dagster.ingest.fetching.new_rows import RowComparison

_PROGRESS_SECONDS = 2
#: Comparing rows spills to disk beyond this.
_ENGINE_OPTIONS = {"memory_limit": "512MB", "threads": 2}


@dataclass(frozen=True)
class Outcome:
    """What a fetch has read and stored."""

    rows_read: int
    #: None if nothing was new.
    delivery: Fetch | None
    #: As in `Reading`.
    cause: str


def fetch_source(
    store: Store, name: str, source: Source, reader: Reader, progress: Callable[[str], None], *, full: bool
) -> Outcome:
    """Fetch a source. With `full`, the reader starts without a state, and so reads everything."""
    with store.fetching(name, lambda: progress(f"waiting for another fetch of {name}")) as folder:
        progress(f"fetching {name}")
        return _Fetcher(store, name, source, folder).run(reader, _throttled(progress, name), full=full)


def _throttled(progress: Callable[[str], None], name: str) -> Callable[[int], None]:
    reported_at = time.monotonic()

    def on_rows(rows: int) -> None:
        nonlocal reported_at
        if time.monotonic() - reported_at >= _PROGRESS_SECONDS:
            reported_at = time.monotonic()
            progress(f"fetching {name}: {pluralize(rows, 'row')}")

    return on_rows


class _Fetcher:
    """A fetch that holds its source's lock. It keeps its temporary files in `folder`."""

    def __init__(self, store: Store, name: str, source: Source, folder: Path) -> None:
        self._store = store
        self._name = name
        self._source = source
        self._folder = folder
        self._all_fetches = store.fetches.visible(name)
        # What came from another table, query or function is no guide to this one.
        own = [fetch for fetch in self._all_fetches if fetch.folder == source.path]
        self._last = own[-1] if own else None
        delivered = [fetch for fetch in own if fetch.sha256]
        last_full = max((index for index, fetch in enumerate(delivered) if fetch.is_full), default=0)
        #: The deliveries that add up to the source's rows.
        self._stored = delivered[last_full:]

    def run(self, reader: Reader, on_rows: Callable[[int], None], *, full: bool) -> Outcome:
        fetched_at = now()
        if self._all_fetches:
            # Deliveries count in the order of their times, even if a clock is set back.
            fetched_at = max(fetched_at, self._all_fetches[-1].fetched_at + timedelta(microseconds=1))
        with ExtractWriter(self._folder, on_rows) as writer:
            reading = reader.read(state.from_json(self._last.state) if self._last and not full else None, writer.add)
            extract = writer.finish() or self._extract_without_rows(writer)
        if extract and any(scope.get("source") == self._name for scope, _ in self._store.erasures.digests()):
            extract = self._without_erased_rows(extract)
        new_state = state.to_json(reading.state)
        sha256 = file_digest(extract.path) if extract else None
        new_rows = extract and sha256 and self._new_rows(extract, sha256, reading, full=full)
        if new_rows and new_rows is not extract:
            sha256 = file_digest(new_rows.path)

        fetch = Fetch(
            branch=self._store.branch,
            source=self._name,
            number=self._all_fetches[-1].number + 1 if self._all_fetches else 1,
            folder=self._source.path,
            fetched_at=fetched_at,
            is_full=reading.is_full,
            sha256=sha256 if new_rows else None,
            rows=new_rows.rows if new_rows else 0,
            state=new_state,
        )
        if new_rows:
            self._store.warehouse.publish_as(new_rows.path, self._store.fetched_file_path(fetch))
        if new_rows or (self._last and new_state != self._last.state):
            self._store.fetches.record(fetch)
        return Outcome(extract.rows if extract else 0, fetch if new_rows else None, reading.cause)

    def _without_erased_rows(self, extract: Extract) -> Extract:
        from forge_dagster.ingest.cleaning import FileCleaner
        from forge_dagster.ingest.source_files import open_source_file
        from forge_dagster.ingest.suppression import RowFilter
        from forge_dagster.sql.engine import Engine

        with Engine(self._store.warehouse, _ENGINE_OPTIONS, spill=self._folder) as engine:
            file = open_source_file(engine, self._source, extract.path, f"{self._name}.parquet")
            cleaner = FileCleaner(engine, file, RowFilter.stored(engine, self._store, self._name))
            if not cleaner.has_erased_rows():
                return extract
            cleaned, rows = cleaner.write_fetched(extract.path)
            return extract._replace(path=cleaned.replace(extract.path), rows=rows)

    def _extract_without_rows(self, writer: ExtractWriter) -> Extract | None:
        """Return an empty extract for a function that has yielded nothing, if any of its columns are known."""
        names = [*self._source.columns, *self._source.key]
        if self._stored:
            names = pq.read_schema(self._path_of(self._stored[-1])).names
        writer.add(empty_table(pa.schema(dict.fromkeys(names, pa.null()))))
        return writer.finish()

    def _new_rows(self, extract: Extract, sha256: str, reading: Reading, *, full: bool) -> Extract | None:
        """Return what to deliver of an extract, or None if it would change nothing."""
        if not self._stored:
            return extract
        last = self._stored[-1]
        has_same_bytes = sha256 == last.sha256
        if reading.is_full:
            if not last.is_full or last.rows != extract.rows or (full and self._is_withdrawn(last)):
                return extract
            if has_same_bytes:
                return None
            with self._comparing(extract, [last]) as comparison:
                return None if comparison.has_same_rows() else extract
        if not extract.rows:
            return None
        if reading.overlaps:
            return None if has_same_bytes else self._without_known_rows(extract, reading.overlaps)
        if self._source.key:
            return None if has_same_bytes or self._are_all_in(extract, last) else extract
        # Equal rows that come with another state are new events that look alike.
        has_same_state = self._last is not None and state.to_json(reading.state) == self._last.state
        return None if has_same_bytes and has_same_state and self._source.on_duplicate == "skip" else extract

    def _without_known_rows(self, extract: Extract, overlaps: Callable[[State], bool]) -> Extract | None:
        """Drop the rows that a cursor has read again. A later fetch may have changed one, so all later ones count."""
        from forge_dagster.ingest.fetching.new_rows import without_rows

        earlier = list(dropwhile(lambda fetch: not overlaps(state.from_json(fetch.state)), self._stored))
        if not earlier:
            return extract
        with self._comparing(extract, earlier) as comparison:
            known = comparison.known_rows(self._source.key)
        if len(known) == extract.rows:
            return None
        return without_rows(extract, known) if len(known) else extract

    def _are_all_in(self, extract: Extract, fetch: Fetch) -> bool:
        if extract.rows > fetch.rows:
            return False
        with self._comparing(extract, [fetch]) as comparison:
            return len(comparison.known_rows(self._source.key)) == extract.rows

    @contextmanager
    def _comparing(self, extract: Extract, earlier: Sequence[Fetch]) -> Iterator["RowComparison"]:
        # A first fetch compares nothing, and need not import DuckDB.
        from forge_dagster.ingest.fetching.new_rows import RowComparison
        from forge_dagster.sql.engine import Engine

        with Engine(self._store.warehouse, _ENGINE_OPTIONS, spill=self._folder) as engine:
            yield RowComparison(engine, extract, [self._path_of(fetch) for fetch in earlier])

    def _path_of(self, fetch: Fetch) -> Path:
        return self._store.warehouse.fetch(self._store.fetched_file_path(fetch))

    def _is_withdrawn(self, fetch: Fetch) -> bool:
        ledger, path = self._store.ledger, str(FetchedPath.of(fetch))
        withdrawn = withdrawn_numbers(ledger.decisions(self._name), self._store.root, self._source.path)
        return any(each.path == path and each.number in withdrawn for each in ledger.deliveries(self._name))
