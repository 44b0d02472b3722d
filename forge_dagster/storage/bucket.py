"""A warehouse on S3. Files are written to a folder of this process, and read from there while it lasts."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from forge_dagster.storage.disk import OwnFolder
from forge_dagster.storage.s3 import S3
from forge_dagster.storage.warehouse import Warehouse

if TYPE_CHECKING:
    import duckdb


class Bucket(Warehouse):
    def __init__(self, s3: S3, url: str) -> None:
        super().__init__(Path())
        self._s3, self._url, self._own = s3, url, OwnFolder()

    @property
    def folder(self) -> Path:
        return self._own.path

    @property
    def url(self) -> str:
        return self._url

    @property
    def location(self) -> str:
        return self._url

    def where(self, path: str) -> str:
        return f"{self._url}/{path}"

    def admit(self, connection: "duckdb.DuckDBPyConnection") -> list[str]:
        from forge_dagster.storage.filesystem import Unchanging

        connection.register_filesystem(Unchanging(self._s3))
        return [self.where("")]

    def pattern(self, path: str) -> str:
        is_here = Path(path).is_absolute() or (self.folder / path).exists()
        return super().pattern(path) if is_here else self.where(path)

    def _secure(self, paths: list[str]) -> None:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda path: self._s3.upload(self.folder / path, self.where(path)), paths))

    def size(self, path: str) -> int | None:
        found = self._s3.find(self.where(path))
        return found.size if found else None

    def open(self, path: str) -> BinaryIO:
        return self._s3.open(self._s3.require(self.where(path)))

    def fetch(self, path: str) -> Path:
        if not (self.folder / path).exists():
            with suppress(FileNotFoundError):
                self._s3.download(self._s3.require(self.where(path)), self.folder / path)
        return self.folder / path

    def unburden(self, path: str) -> None:
        super().remove([path])

    def listing(self, below: str = "") -> Iterator[tuple[str, int]]:
        found = self._s3.listing(self.where(f"{below}/" if below else ""))
        return ((each.url.removeprefix(self.where("")), each.size) for each in found)

    def remove(self, paths: Iterable[str]) -> None:
        super().remove(paths := list(paths))
        self._s3.remove(map(self.where, paths))

    def remove_all(self, below: str) -> None:
        super().remove_all(below)
        self.remove(path for path, _ in self.listing(below))
