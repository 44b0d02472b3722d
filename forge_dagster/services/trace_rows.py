"""The raw rows in which a trace ends, masked for the caller: their files, their places and their cells.

A place such as `products.csv:3` is one in a certain delivery. The file may have been delivered again since, with
another row in that line. So each file comes with its delivery, and says whether that has happened.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from forge_dagster.core.quoting import idents
from forge_dagster.core.table_names import Namespace, find_name
from forge_dagster.ingest.landing.fetched import FetchedPath
from forge_dagster.ingest.queries import DELIVERY, RAW_COLUMNS
from forge_dagster.ingest.readers.cells import LINE
from forge_dagster.ingest.recipes import SourceRecipe
from forge_dagster.lineage.recipes import recipe_of
from forge_dagster.pipeline.masking import mask_if
from forge_dagster.services.pages import Page, Paging
from forge_dagster.services.results import TextValues
from forge_dagster.services.session import Session
from forge_dagster.services.trace_walk import TraceWalk


@dataclass(frozen=True)
class TracedFile:
    """One delivery of a source, or the file of a lookup table, with the number of its rows that were reached."""

    file: str
    delivery: int
    rows: int
    #: For a lookup table, when it was built from this file. None if that is masked.
    arrived_at: datetime | None
    #: Whether the file has had other content since.
    has_changed: bool

    @property
    def label(self) -> str:
        fetched = FetchedPath.parse(self.file)
        return f"{fetched.origin}, fetched {fetched.fetched_at:%Y-%m-%d %H:%M:%S} UTC" if fetched else self.file


@dataclass(frozen=True)
class RawRow:
    """Where a row stands in a file."""

    file: str
    line: int
    delivery: int

    @property
    def label(self) -> str:
        fetched = FetchedPath.parse(self.file)
        return fetched.origin if fetched else f"{self.file}:{self.line}"


@dataclass(frozen=True)
class TracedSource:
    """The rows of one source or lookup table that a trace has reached."""

    name: str
    is_lookup: bool
    files: list[TracedFile]
    #: The columns that went into the value.
    used: set[str]
    page: Page[tuple[RawRow, TextValues]]


class RawRows:
    """Reads the rows of one source that a finished walk has reached."""

    def __init__(self, session: Session, walk: TraceWalk, source: str) -> None:
        self._session = session
        self._engine = session.engine
        self._walk = walk
        self._source = source
        self._places = walk.places[source]
        self._lookup = walk.lookups.get(source)
        self._table = source if self._lookup else Namespace.RAW.table(source)

    def count(self) -> int:
        return self._engine.count(f"FROM {self._places}")

    def places(self, limit: int, offset: int = 0, delivery: int | None = None) -> list[RawRow]:
        """Return some of the rows' places, in the order of their arrival."""
        rows = self._engine.rows(
            f"SELECT file, line, delivery FROM ({self._places_sql(delivery)}) "
            f"ORDER BY delivery, line LIMIT {limit} OFFSET {offset}"
        )
        return [RawRow(self._file_name(file), line, number) for file, line, number in rows]

    def origins(self, limit: int) -> list[tuple[int, dict[str, Any]]]:
        """Return the first rows for a report, each with the number of its delivery.

        Nobody has the file of a fetched row. So that also says from which `table` it is, when, and under which `key`.
        """
        places = self.places(limit)
        fetched = {row: path for row in places if (path := FetchedPath.parse(row.file))}
        cells = self._cells(list(fetched)) if fetched else {}
        origins = []
        for row in places:
            origin: dict[str, Any] = {"source": self._source, "file": row.file, "line": row.line}
            if path := fetched.get(row):
                values = cells.get((row.delivery, row.line), {})
                key = {name: value for name, value in values.items() if find_name(name, self._key)}
                origin |= {"table": path.origin, "fetched_at": path.fetched_at.isoformat(), "key": key}
            origins.append((row.delivery, origin))
        return origins

    @property
    def _key(self) -> Sequence[str]:
        state = self._session.time.head.states.get(self._source)
        recipe = recipe_of(state) if state else None
        return recipe.source.key if isinstance(recipe, SourceRecipe) else ()

    def describe(self, paging: Paging, delivery: int | None = None) -> TracedSource:
        """Return all files, and a page of rows with their cells. With a `delivery`, the rows are of that alone."""
        total = self._engine.count(self._places_sql(delivery))
        paging = paging.within(total)
        places = self.places(paging.size, paging.offset, delivery)
        cells = self._cells(places)
        own_tables = self._source, Namespace.HISTORY.table(self._source)
        return TracedSource(
            name=self._source,
            is_lookup=self._lookup is not None,
            files=self.files(),
            used={name for step in self._walk.path if step["dataset"] in own_tables for name in step["columns"]},
            page=Page([(row, cells.get((row.delivery, row.line), {})) for row in places], total, paging),
        )

    def files(self) -> list[TracedFile]:
        """Return every file that has any of the rows."""
        counts = self._engine.rows(f"SELECT delivery, file, count(*) FROM {self._places} GROUP BY ALL ORDER BY ALL")
        if self._lookup:
            build, _ = self._lookup
            latest = self._session.ledger.head().states.get(self._source)
            has_changed = latest is None or latest.notes.get("recipe") != build.state.notes.get("recipe")
            return [TracedFile(file, 1, rows, build.entry.finished_at, has_changed) for _, file, rows in counts]

        deliveries = self._session.ledger.deliveries(self._source)
        by_number = {delivery.number: delivery for delivery in deliveries}
        latest_content = {delivery.path: delivery.sha256 for delivery in deliveries}
        files = []
        for number, file, rows in counts:
            delivery = by_number[number]
            arrived_at = None if self._is_masked("_arrived_at") else delivery.arrived_at
            has_changed = latest_content[delivery.path] != delivery.sha256
            files.append(TracedFile(self._file_name(file), number, rows, arrived_at, has_changed))
        return files

    def _places_sql(self, delivery: int | None) -> str:
        return f"FROM {self._places}" if delivery is None else f"FROM {self._places} WHERE delivery = {int(delivery)}"

    def _cells(self, places: list[RawRow]) -> dict[tuple[int, int], TextValues]:
        """Return the cells of some rows as text, by delivery and line."""
        if self._lookup:
            build, table = self._lookup
            rows = f"SELECT 1 AS {DELIVERY}, {idents([LINE, *build.state.columns])} FROM {table}"
        elif self._table in self._session.tables.queries:
            rows = self._session.tables.queries[self._table]()
        else:
            return {}
        wanted = " OR ".join(f"({DELIVERY} = {row.delivery} AND {LINE} = {row.line})" for row in places) or "false"
        masked = self._session.policy.masked_in_trace(self._table)
        cells: dict[tuple[int, int], dict[str, Any]] = {}
        for row in self._engine.sample(f"FROM ({rows}) WHERE {wanted}", len(places)):
            own = (name for name in row if name not in RAW_COLUMNS)
            values = {name: mask_if(row[name], name in masked or self._is_masked(name)) for name in own}
            cells[int(row[DELIVERY] or 0), int(row[LINE] or 0)] = values
        return cells

    def _is_masked(self, column: str) -> bool:
        return bool(self._session.policy.masked_columns.of_column(self._table, column))

    def _file_name(self, file: str) -> str:
        return str(mask_if(file, self._is_masked("_file")))
