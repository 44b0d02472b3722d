"""Gives pyiceberg access to the warehouse's files, in a folder or on S3.

pyiceberg's own FileIO classes do not fit. They never fsync, and importing either costs a large part of a small build.
On S3 they would also be a second client, which needs the keys among the catalog's properties.
"""

import io
import os
import re
import shutil
from pathlib import Path

from pyiceberg.io import PY_IO_IMPL, FileIO, InputFile, InputStream, OutputFile, OutputStream

from forge_dagster.core.errors import ForgeError
from forge_dagster.core.tables import new_id
from forge_dagster.store.warehouse.disk import fsync_paths
from forge_dagster.store.warehouse.s3 import S3

_ENDPOINT, _REGION, _CREDENTIALS = "forge.s3.endpoint", "forge.s3.region", "forge.s3.credentials"


def file_io_properties(s3: S3 | None) -> dict[str, str]:
    """Return the catalog properties that make pyiceberg use `WarehouseFileIO`, with this S3 server."""
    properties = {PY_IO_IMPL: f"{__name__}.{WarehouseFileIO.__name__}"}
    if s3:
        properties |= {_ENDPOINT: s3.endpoint, _REGION: s3.region, _CREDENTIALS: s3.credentials}
    return properties


class WarehouseFileIO(FileIO):
    """Reads and writes files by their Iceberg location: a path, a file: URL or an S3 URL."""

    def new_input(self, location: str) -> InputFile:
        return self._file(location)

    def new_output(self, location: str) -> OutputFile:
        return self._file(location)

    def delete(self, location: str | InputFile | OutputFile) -> None:
        self._file(location if isinstance(location, str) else location.location).delete()

    def copy(self, source: str, target: str) -> None:
        """Copy a file. The target is replaced atomically, since a reader may be using an earlier copy."""
        original, copy = self._file(source), self._file(target)
        if isinstance(copy, _LocalFile):
            temporary = _LocalFile(str(copy.path.with_name(f"{new_id()}.parquet")))
            with original.open() as content, temporary.create() as output:
                shutil.copyfileobj(content, output)
            temporary.path.replace(copy.path)
            fsync_paths([copy.path.parent])
        elif isinstance(original, _LocalFile):
            copy.s3.upload(original.path, target)
        else:
            copy.s3.copy(source, target)

    def list_files(self, folder: str) -> dict[str, int]:
        """Return the size of each file below a folder, by location."""
        top = self._file(folder)
        if isinstance(top, _S3File):
            return {item.url: item.size for item in top.s3.list_objects(f"{folder}/")}
        return {str(path): path.stat().st_size for path in top.path.rglob("*") if path.is_file()}

    def _file(self, location: str) -> "_LocalFile | _S3File":
        if "://" not in location.removeprefix("file://"):
            return _LocalFile(location)
        if not location.startswith(("s3://", "s3a://", "s3n://")) or _ENDPOINT not in self.properties:
            message = f"{location} is neither in a folder nor on the s3 of forge.yaml."
            raise ForgeError(message, hint="Have the catalog keep its tables on that S3 server.")
        s3 = S3(self.properties[_ENDPOINT], self.properties[_REGION], self.properties[_CREDENTIALS])
        return _S3File(s3, location)


class _LocalFile(InputFile, OutputFile):
    @property
    def path(self) -> Path:
        # Catalogs that are written in Java spell it file:/path.
        return Path(re.sub("^file:(//)?", "", self.location))

    def __len__(self) -> int:
        return self.path.stat().st_size

    def exists(self) -> bool:
        return self.path.exists()

    def open(self, seekable: bool = True) -> InputStream:
        return self.path.open("rb")

    def create(self, overwrite: bool = False) -> OutputStream:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        return _FsyncOnClose(io.FileIO(self.path, "w" if overwrite else "x"))

    def to_input_file(self) -> InputFile:
        return self

    def delete(self) -> None:
        self.path.unlink()


class _FsyncOnClose(io.BufferedWriter):
    def close(self) -> None:
        if not self.closed:
            self.flush()
            os.fsync(self.fileno())
            fsync_paths([Path(self.name).parent])
        super().close()


class _S3File(InputFile, OutputFile):
    def __init__(self, s3: S3, location: str) -> None:
        super().__init__(location)
        self.s3 = s3

    def __len__(self) -> int:
        return self.s3.require(self.location).size

    def exists(self) -> bool:
        return self.s3.find(self.location) is not None

    def open(self, seekable: bool = True) -> InputStream:
        return self.s3.open(self.s3.require(self.location))

    def create(self, overwrite: bool = False) -> OutputStream:
        return _UploadOnClose(self.s3, self.location)

    def to_input_file(self) -> InputFile:
        return self

    def delete(self) -> None:
        self.s3.remove([self.location])


class _UploadOnClose(io.BytesIO):
    def __init__(self, s3: S3, url: str) -> None:
        super().__init__()
        self._s3, self._url = s3, url

    def close(self) -> None:
        if not self.closed:
            content = self.getvalue()
            super().close()
            self._s3.write(self._url, content)
