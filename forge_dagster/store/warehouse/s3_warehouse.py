"""A warehouse on S3."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from forge_dagster.store.warehouse.base import Warehouse
from forge_dagster.store.warehouse.disk import LazyTempFolder
from forge_dagster.store.warehouse.s3 import S3

if TYPE_CHECKING:
    import duckdb

_PARALLEL_UPLOADS = 8


class S3Warehouse(Warehouse):
    """Keeps the warehouse's files under an S3 URL.

    Its `folder` is a temporary one. New files are written there, and uploaded when they are published. Reads use the
    local copy of a file while there is one.
    """

    def __init__(self, s3: S3, url: str) -> None:
        super().__init__(Path())
        self._s3, self._url, self._local = s3, url, LazyTempFolder()

    @property
    def folder(self) -> Path:
        return self._local.path

    @property
    def url(self) -> str:
        return self._url

    @property
    def location(self) -> str:
        return self._url

    def _url_of(self, path: str) -> str:
        return f"{self._url}/{path}"

    def display_path(self, path: str) -> str:
        return self._url_of(path)

    def register_with_duckdb(self, connection: "duckdb.DuckDBPyConnection") -> list[str]:
        # Imported on use, since fsspec is slow to import.
        from forge_dagster.store.warehouse.s3_filesystem import ImmutableS3FileSystem

        connection.register_filesystem(ImmutableS3FileSystem(self._s3))
        return [self._url_of("")]

    def duckdb_path(self, path: str) -> str:
        is_local = Path(path).is_absolute() or (self.folder / path).exists()
        return super().duckdb_path(path) if is_local else self._url_of(path)

    def _make_durable(self, paths: list[str]) -> None:
        with ThreadPoolExecutor(_PARALLEL_UPLOADS) as pool:
            list(pool.map(lambda path: self._s3.upload(self.folder / path, self._url_of(path)), paths))

    def size(self, path: str) -> int | None:
        item = self._s3.find(self._url_of(path))
        return item.size if item else None

    def open(self, path: str) -> BinaryIO:
        return self._s3.open(self._s3.require(self._url_of(path)))

    def fetch(self, path: str) -> Path:
        local = self.folder / path
        if not local.exists():
            with suppress(FileNotFoundError):
                self._s3.download(self._s3.require(self._url_of(path)), local)
        return local

    def evict_local_copy(self, path: str) -> None:
        super().remove([path])

    def list_files(self, below: str = "") -> Iterator[tuple[str, int]]:
        for item in self._s3.list_objects(self._url_of(f"{below}/" if below else "")):
            yield item.url.removeprefix(self._url_of("")), item.size

    def remove(self, paths: Iterable[str]) -> None:
        paths = list(paths)
        super().remove(paths)
        self._s3.remove(map(self._url_of, paths))

    def remove_folder(self, below: str) -> None:
        super().remove_folder(below)
        self.remove(path for path, _ in self.list_files(below))
