"""A warehouse on S3. Files are written to a folder of this process, and read from there while it lasts."""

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


class S3Warehouse(Warehouse):
    def __init__(self, s3: S3, url: str) -> None:
        super().__init__(Path())
        self._s3, self._url, self._own = s3, url, LazyTempFolder()

    @property
    def folder(self) -> Path:
        return self._own.path

    @property
    def url(self) -> str:
        return self._url

    @property
    def location(self) -> str:
        return self._url

    def display_path(self, path: str) -> str:
        return f"{self._url}/{path}"

    def register_with_duckdb(self, connection: "duckdb.DuckDBPyConnection") -> list[str]:
        from forge_dagster.store.warehouse.s3_filesystem import ImmutableS3FileSystem

        connection.register_filesystem(ImmutableS3FileSystem(self._s3))
        return [self.display_path("")]

    def duckdb_path(self, path: str) -> str:
        is_here = Path(path).is_absolute() or (self.folder / path).exists()
        return super().duckdb_path(path) if is_here else self.display_path(path)

    def _secure(self, paths: list[str]) -> None:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda path: self._s3.upload(self.folder / path, self.display_path(path)), paths))

    def size(self, path: str) -> int | None:
        found = self._s3.find(self.display_path(path))
        return found.size if found else None

    def open(self, path: str) -> BinaryIO:
        return self._s3.open(self._s3.require(self.display_path(path)))

    def fetch(self, path: str) -> Path:
        if not (self.folder / path).exists():
            with suppress(FileNotFoundError):
                self._s3.download(self._s3.require(self.display_path(path)), self.folder / path)
        return self.folder / path

    def evict_local_copy(self, path: str) -> None:
        super().remove([path])

    def list_files(self, below: str = "") -> Iterator[tuple[str, int]]:
        found = self._s3.list_objects(self.display_path(f"{below}/" if below else ""))
        return ((each.url.removeprefix(self.display_path("")), each.size) for each in found)

    def remove(self, paths: Iterable[str]) -> None:
        super().remove(paths := list(paths))
        self._s3.remove(map(self.display_path, paths))

    def remove_folder(self, below: str) -> None:
        super().remove_folder(below)
        self.remove(path for path, _ in self.list_files(below))
