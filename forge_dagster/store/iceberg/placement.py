"""Decides under which locations an Iceberg snapshot names a state's files, and makes the copies that this needs.

A snapshot normally names the very files that FORGE reads. There are two exceptions:

- Readers of a bucket or a REST catalog often get credentials for one table's location alone. A file that lies
  elsewhere is then copied to `<table location>/data/<name>-copy.parquet`.
- A position-delete file names data files by their full locations. If those are no longer the locations in the
  snapshot, because the data files are copies or the warehouse has moved, a rewritten copy takes its place.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import NamedTuple

from forge_dagster.core.tables import DataFile, DeleteFile, TableState
from forge_dagster.store.iceberg.fileio import WarehouseFileIO
from forge_dagster.store.warehouse.base import Warehouse

COPY_SUFFIX = "-copy.parquet"


class PlacedFile(NamedTuple):
    location: str
    rows: int
    size: int


@dataclass(frozen=True)
class FilePlacement:
    """Places the files of one table.

    Attributes:
        within: The table's location, if all of its files have to lie there.
        present: The size of each file of the current snapshot, by location. These need not be copied again.
    """

    warehouse: Warehouse
    files: WarehouseFileIO
    within: str | None
    present: Mapping[str, int]

    def data_files(self, state: TableState) -> list[PlacedFile]:
        return [self._data_file(file) for file in state.files]

    def delete_files(self, state: TableState) -> list[PlacedFile]:
        return [self._delete_file(file, state) for file in state.deletes]

    def _original(self, path: str) -> str:
        return f"{self.warehouse.location}/{path}"

    def _copy(self, path: str) -> str:
        return f"{self.within}/data/{PurePosixPath(path).stem}{COPY_SUFFIX}"

    def _location(self, path: str) -> str:
        if self.within is None or self._original(path).startswith(f"{self.within}/"):
            return self._original(path)
        return self._copy(path)

    def _data_file(self, file: DataFile) -> PlacedFile:
        location = self._location(file.path)
        if location != self._original(file.path) and location not in self.present:
            self.files.copy(self._original(file.path), location)
        return PlacedFile(location, file.rows, file.size)

    def _delete_file(self, file: DeleteFile, state: TableState) -> PlacedFile:
        paths = [file.path, *(each.path for each in state.files)]
        if all(self._location(path) == f"{file.base}/{path}" for path in paths):
            return PlacedFile(self._original(file.path), file.rows, file.size)
        if self.within:
            location = self._copy(file.path)
        else:
            location = self._original(f"{file.path.removesuffix('.parquet')}-moved.parquet")
        return PlacedFile(location, file.rows, self.present.get(location) or self._rewrite(file, location))

    def _rewrite(self, file: DeleteFile, location: str) -> int:
        """Write a copy of a delete file that names the data files as the snapshot does. Returns its size."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        deletes = pq.ParquetFile(self.warehouse.fetch(file.path)).read()
        old = deletes["file_path"].combine_chunks().dictionary_encode()
        new = [self._location(each.removeprefix(f"{file.base}/")) for each in old.dictionary.to_pylist()]
        deletes = deletes.set_column(0, deletes.schema.field(0), pa.array(new, pa.string()).take(old.indices))
        with TemporaryDirectory(prefix="forge-") as folder:
            draft = Path(folder, "deletes.parquet")
            # The Iceberg spec requires this order.
            pq.write_table(deletes.sort_by([("file_path", "ascending"), ("pos", "ascending")]), draft)
            self.files.copy(str(draft), location)
            return draft.stat().st_size
