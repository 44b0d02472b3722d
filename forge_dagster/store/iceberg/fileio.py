"""Gives pyiceberg access to the warehouse's files, in a folder or on S3.

On S3, pyiceberg's own FileIO classes would be a second client, which needs the keys among the catalog's properties.
"""

import io

from pyiceberg.io import PY_IO_IMPL, FileIO, InputFile, InputStream, OutputFile, OutputStream

from forge_dagster.store.iceberg.files import IcebergFiles
from forge_dagster.store.warehouse.s3 import S3

_ENDPOINT, _REGION, _CREDENTIALS = "forge.s3.endpoint", "forge.s3.region", "forge.s3.credentials"


def file_io_properties(s3: S3 | None) -> dict[str, str]:
    """Return the catalog properties that make pyiceberg use `WarehouseFileIO`, with this S3 server."""
    properties = {PY_IO_IMPL: f"{__name__}.{WarehouseFileIO.__name__}"}
    if s3:
        properties |= {_ENDPOINT: s3.endpoint, _REGION: s3.region, _CREDENTIALS: s3.credentials}
    return properties


class WarehouseFileIO(FileIO):
    """`IcebergFiles` behind pyiceberg's interface."""

    def new_input(self, location: str) -> InputFile:
        return _File(self._files, location)

    def new_output(self, location: str) -> OutputFile:
        return _File(self._files, location)

    def delete(self, location: str | InputFile | OutputFile) -> None:
        self._files.delete(location if isinstance(location, str) else location.location)

    @property
    def _files(self) -> IcebergFiles:
        if _ENDPOINT not in self.properties:
            return IcebergFiles(None)
        return IcebergFiles(S3(self.properties[_ENDPOINT], self.properties[_REGION], self.properties[_CREDENTIALS]))


class _File(InputFile, OutputFile):
    def __init__(self, files: IcebergFiles, location: str) -> None:
        super().__init__(location)
        self._files = files

    def __len__(self) -> int:
        size = self._files.size(self.location)
        if size is None:
            raise FileNotFoundError(self.location)
        return size

    def exists(self) -> bool:
        return self._files.size(self.location) is not None

    def open(self, seekable: bool = True) -> InputStream:
        return self._files.open(self.location)

    def create(self, overwrite: bool = False) -> OutputStream:
        if not overwrite and self.exists():
            raise FileExistsError(self.location)
        return _WriteOnClose(self._files, self.location)

    def to_input_file(self) -> InputFile:
        return self


class _WriteOnClose(io.BytesIO):
    def __init__(self, files: IcebergFiles, location: str) -> None:
        super().__init__()
        self._files, self._location = files, location

    def close(self) -> None:
        if not self.closed:
            content = self.getvalue()
            super().close()
            self._files.write({self._location: content})
