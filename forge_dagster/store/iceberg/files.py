"""Reads and writes the files of Iceberg tables by their locations: a path, a file: URL or an S3 URL."""

import io
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from forge_dagster.core.errors import ForgeError
from forge_dagster.core.tables import new_id
from forge_dagster.store.warehouse.disk import fsync_paths
from forge_dagster.store.warehouse.s3 import S3


@dataclass(frozen=True)
class IcebergFiles:
    """The files in local folders and on the project's S3 server. What it writes survives a crash."""

    s3: S3 | None

    def open(self, location: str) -> BinaryIO:
        if s3 := self._server_of(location):
            return s3.open(s3.require(location))
        return _local_path(location).open("rb")

    def read(self, location: str) -> bytes:
        with self.open(location) as file:
            return file.read()

    def size(self, location: str) -> int | None:
        """Return a file's size, or None if there is no such file."""
        if s3 := self._server_of(location):
            found = s3.find(location)
            return found.size if found else None
        path = _local_path(location)
        return path.stat().st_size if path.exists() else None

    def write(self, contents: Mapping[str, bytes]) -> None:
        """Write files that no reader knows of yet, given by their locations."""
        local = {}
        for location, content in contents.items():
            if s3 := self._server_of(location):
                s3.write(location, content)
            else:
                local[_local_path(location)] = content
        folders = {path.parent for path in local}
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
        for path, content in local.items():
            path.write_bytes(content)
        fsync_paths([*local, *folders])

    def replace(self, location: str, content: bytes) -> None:
        """Write a file that a reader may open at any moment. It finds the old file, if any, or the whole new one."""
        if s3 := self._server_of(location):
            s3.write(location, content)
        else:
            _replace_local_file(_local_path(location), io.BytesIO(content))

    def copy(self, source: str, target: str) -> None:
        """Copy a file. The target is replaced atomically, since a reader may be using an earlier copy."""
        s3 = self._server_of(target)
        if s3 is None:
            with self.open(source) as content:
                _replace_local_file(_local_path(target), content)
        elif self._server_of(source):
            s3.copy(source, target)
        else:
            s3.upload(_local_path(source), target)

    def delete(self, location: str) -> None:
        if s3 := self._server_of(location):
            s3.remove([location])
        else:
            _local_path(location).unlink()

    def list_files(self, folder: str) -> dict[str, int]:
        """Return the size of each file below a folder, by location."""
        if s3 := self._server_of(folder):
            return {item.url: item.size for item in s3.list_objects(f"{folder}/")}
        return {str(path): path.stat().st_size for path in _local_path(folder).rglob("*") if path.is_file()}

    def _server_of(self, location: str) -> S3 | None:
        """Return the S3 server that holds a file, or None for a local one."""
        if "://" not in location.removeprefix("file://"):
            return None
        if not location.startswith(("s3://", "s3a://", "s3n://")) or self.s3 is None:
            message = f"{location} is neither in a folder nor on the s3 of forge.yaml."
            raise ForgeError(message, hint="Have the catalog keep its tables on that S3 server.")
        return self.s3


def _replace_local_file(target: Path, content: BinaryIO) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    # With such a name, forge maintain removes it if the process is killed.
    temporary = target.with_name(f"{new_id()}.parquet")
    with temporary.open("wb") as output:
        shutil.copyfileobj(content, output)
    fsync_paths([temporary])
    temporary.replace(target)
    fsync_paths([target.parent])


def _local_path(location: str) -> Path:
    # Catalogs that are written in Java spell it file:/path.
    return Path(re.sub("^file:(//)?", "", location))
