"""The landing zone of a fetched source: the files that `forge fetch` has stored. Listing them contacts nothing."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple, Self

from forge_dagster.core.tables import FETCHED_SCHEME
from forge_dagster.ingest.landing.connector import Connector
from forge_dagster.pipeline.landing_file import LandingFile
from forge_dagster.store.records import Fetch, epoch_microseconds

_FULL = ".full"
_EXTENSION = ".parquet"


def origin_path(source: str, origin: str) -> str:
    """Return what stands in for the `path` of a source that is fetched from this table, query or function."""
    return f"{FETCHED_SCHEME}{source}/{origin}"


def is_fetched(path: str) -> bool:
    return path.startswith(FETCHED_SCHEME)


def _source_of(path: str) -> str:
    return path.removeprefix(FETCHED_SCHEME).partition("/")[0]


class FetchedPath(NamedTuple):
    """The path of a fetched delivery, as in `fetched://orders/sales.orders/2025-05-03T10:15:00.000000Z.parquet`."""

    #: The source's path at the time.
    folder: str
    fetched_at: datetime
    #: Whether it holds all rows, and so replaces every earlier delivery.
    is_full: bool

    @classmethod
    def of(cls, fetch: Fetch) -> Self:
        return cls(fetch.folder, fetch.fetched_at, fetch.is_full)

    @classmethod
    def parse(cls, path: str) -> Self | None:
        """Return the parts of a delivery's path, or None if the delivery was not fetched."""
        if not is_fetched(path):
            return None
        folder, _, name = path.removesuffix(_EXTENSION).rpartition("/")
        return cls(folder, datetime.fromisoformat(name.removesuffix(_FULL)), name.endswith(_FULL))

    @property
    def origin(self) -> str:
        """The table, query or function."""
        return self.folder.removeprefix(FETCHED_SCHEME).partition("/")[2]

    def __str__(self) -> str:
        time = f"{self.fetched_at.astimezone(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
        return f"{self.folder}/{time}{_FULL if self.is_full else ''}{_EXTENSION}"


def is_full_fetch(path: str) -> bool:
    return is_fetched(path) and path.endswith(_FULL + _EXTENSION)


def replaced_by_full_fetch(files: Sequence[LandingFile]) -> set[str]:
    """Return the paths of those of a source's files, in their order, that come before its last full fetch."""
    last_full = max((index for index, file in enumerate(files) if is_full_fetch(file.path)), default=0)
    return {file.path for file in files[:last_full]}


class FetchedConnector(Connector):
    """Offers each fetch that brought rows as a file. Such a file never changes, so its signature is its digest."""

    def handles(self, path: str) -> bool:
        return is_fetched(path)

    def list_files(self, pattern: str) -> list[LandingFile]:
        return [
            LandingFile(
                str(FetchedPath.of(fetch)),
                signature=fetch.sha256,
                signature_is_reliable=True,
                modified_ns=epoch_microseconds(fetch.fetched_at) * 1000,
                changed_ns=epoch_microseconds(fetch.fetched_at) * 1000,
                remote=fetch,
            )
            for fetch in self._store.fetches.visible(_source_of(pattern))
            if fetch.folder == pattern and fetch.sha256
        ]

    def find(self, path: str) -> LandingFile | None:
        folder = path.rpartition("/")[0]
        return next((file for file in self.list_files(folder) if file.path == path), None)

    def fetch(self, file: LandingFile, header_only: bool) -> Path:
        assert isinstance(file.remote, Fetch)
        return self._store.warehouse.fetch(self._store.fetched_file_path(file.remote))

    def content_digest(self, file: LandingFile) -> str | None:
        return file.signature
