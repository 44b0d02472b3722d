"""Keeps the tables that single objects are read from in memory, with an index on their keys.

Finding one key among a million in Parquet files takes tens of milliseconds. The copies are made in the background after
each build. Until one is ready, or if it does not fit, `Engine.scan` reads the files, with the same result.
"""

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from forge_dagster.core.errors import ForgeError
from forge_dagster.core.quoting import ident
from forge_dagster.core.tables import TableState, new_id
from forge_dagster.services.serving.engines import EnginePool, SharedTable
from forge_dagster.services.system_tables import published_types
from forge_dagster.sql.engine import Engine, ResidentCopy
from forge_dagster.store.ledger.ledger import Ledger

logger = logging.getLogger(__name__)

#: The share of the engine's memory limit that the copies may take. The old ones stay while the new ones are made.
_MEMORY_SHARE = 0.3
#: Roughly what one value takes in memory, and one entry of an index.
_VALUE_BYTES, _INDEX_BYTES = 16, 80
#: A smaller table is scanned as fast as its index is searched.
_MIN_ROWS_TO_INDEX = 10_000


@dataclass(frozen=True)
class _Wanted:
    state: TableState
    #: The columns by which rows are looked up.
    indexed: Sequence[str]

    @property
    def size(self) -> int:
        return self.state.rows * (len(self.state.fields) * _VALUE_BYTES + len(self.indexed) * _INDEX_BYTES)


class ResidentTables:
    """The copies, by the content version of their table. `copies` is replaced as a whole, and never changed."""

    def __init__(self, pool: EnginePool) -> None:
        self._pool = pool
        self.copies: Mapping[str, ResidentCopy] = {}
        self._lock = threading.Lock()
        #: The ledger to catch up with, and the thread that does so.
        self._due: Ledger | None = None
        self._loader: threading.Thread | None = None

    def follow(self, ledger: Ledger) -> None:
        """Start to copy the tables of a ledger's head. If another comes meanwhile, only the last is followed."""
        with self._lock:
            self._due = ledger
            if self._loader is None:
                self._loader = threading.Thread(target=self._catch_up, name="forge-resident-tables")
                self._loader.start()

    def wait(self) -> None:
        """Return once the copies are up to date."""
        if loader := self._loader:
            loader.join()

    def _catch_up(self) -> None:
        while True:
            with self._lock:
                ledger, self._due = self._due, None
                if ledger is None:
                    self._loader = None
                    return
            try:
                with self._pool.borrow() as engine:
                    self._load(engine, ledger)
            except (ForgeError, OSError, KeyboardInterrupt) as error:
                logger.info("The objects are read from their files, since they could not be loaded: %r", error)

    def _load(self, engine: Engine, ledger: Ledger) -> None:
        _, memory_limit = engine.resources()
        room, wanted = memory_limit * _MEMORY_SHARE, {}
        for table in sorted(_wanted_tables(engine, ledger), key=lambda each: each.size):
            room -= table.size
            if room > 0:
                wanted[table.state.version] = table
        self.copies = {
            version: copy
            for version, copy in self.copies.items()
            if version in wanted and copy.holds(wanted[version].state)
        }
        for version, table in wanted.items():
            if version not in self.copies:
                shared = self._copy(engine, table)
                self.copies = {**self.copies, version: ResidentCopy(table.state, shared.name, keeps_alive=shared)}

    def _copy(self, engine: Engine, table: _Wanted) -> SharedTable:
        shared = self._pool.share(engine, engine.scan(table.state))
        for column in table.indexed if table.state.rows >= _MIN_ROWS_TO_INDEX else ():
            engine.execute(f"CREATE INDEX i{new_id()} ON {shared.name} ({ident(column)})")
        return shared


def _wanted_tables(engine: Engine, ledger: Ledger) -> Iterator[_Wanted]:
    for published in published_types(engine, ledger, ledger.head()).values():
        model = published.model
        yield _Wanted(published.state, model.keys)
        yield _Wanted(published.records, [f"v_{model.keys[0]}", "record"])
        if aliases := published.pinned_state(model.side_table("aliases")):
            yield _Wanted(aliases, ["key", "object"])
