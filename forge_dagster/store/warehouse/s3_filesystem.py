"""Lets DuckDB read from S3 through FORGE's client. DuckDB's own extension for S3 would have to be downloaded."""

from datetime import datetime
from typing import Any, BinaryIO

from fsspec import AbstractFileSystem

from forge_dagster.store.warehouse.s3 import S3, S3Object


class ImmutableS3FileSystem(AbstractFileSystem):  # type: ignore[misc]
    """A read-only file system for objects that never change, and whose names have no wildcards.

    DuckDB asks about a file a dozen times in each query, and this asks the server once.
    """

    protocol = "s3"
    cachable = False

    def __init__(self, s3: S3) -> None:
        super().__init__()
        self._s3 = s3
        self._objects: dict[str, S3Object] = {}

    def _object(self, path: str) -> S3Object:
        url = f"s3://{self._strip_protocol(path)}"
        if url not in self._objects:
            self._objects[url] = self._s3.require(url)
        return self._objects[url]

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return {"name": self._strip_protocol(path), "size": self._object(path).size, "type": "file"}

    def modified(self, path: str) -> datetime:
        return self._object(path).modified

    def isfile(self, path: str) -> bool:
        # fsspec's own version turns every error into False, which would report an outage as a missing file.
        return True

    def glob(self, path: str, *_: Any, **__: Any) -> list[str]:
        return [self._strip_protocol(path)]

    def _open(self, path: str, *_: Any, **__: Any) -> BinaryIO:
        # DuckDB asks for exactly the ranges that it needs.
        return self._s3.open(self._object(path), read_ahead=0)
