"""Local files for pyiceberg's metadata.

Its own FileIO imports Arrow's dataset and compute modules, which costs more than a small build, and never flushes.
"""

import io
import os
from pathlib import Path

from pyiceberg.io import FileIO, InputFile, InputStream, OutputFile, OutputStream

from forge_dagster.store.disk import flush


class _FlushedWriter(io.BufferedWriter):
    def close(self) -> None:
        if not self.closed:
            self.flush()
            os.fsync(self.fileno())
            flush([Path(self.name).parent])
        super().close()


class _LocalFile(InputFile, OutputFile):
    @property
    def path(self) -> Path:
        return Path(self.location.removeprefix("file://"))

    def __len__(self) -> int:
        return self.path.stat().st_size

    def exists(self) -> bool:
        return self.path.exists()

    def open(self, seekable: bool = True) -> InputStream:
        return self.path.open("rb")

    def create(self, overwrite: bool = False) -> OutputStream:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        return _FlushedWriter(io.FileIO(self.path, "w" if overwrite else "x"))

    def to_input_file(self) -> InputFile:
        return self


class LocalFileIO(FileIO):
    def new_input(self, location: str) -> InputFile:
        return _LocalFile(location)

    def new_output(self, location: str) -> OutputFile:
        return _LocalFile(location)

    def delete(self, location: str | InputFile | OutputFile) -> None:
        _LocalFile(location if isinstance(location, str) else location.location).path.unlink()
