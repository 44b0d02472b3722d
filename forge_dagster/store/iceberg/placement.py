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

from forge_dagster.core.tables import ColumnStats, DataFile, DeleteFile, TableState
from forge_dagster.store.iceberg.files import IcebergFiles
from forge_dagster.store.warehouse.base import Warehouse

COPY_SUFFIX = "-copy.parquet"


class PlacedFile(NamedTuple):
    """A file as an Iceberg manifest lists it."""

    location: str
    rows: int
    size: int
    stats: tuple[ColumnStats, ...] = ()


@dataclass(frozen=True)
class FilePlacement:
    """Finds the snapshot locations of one table's files, and copies those files that are not there yet."""

    warehouse: Warehouse
    files: IcebergFiles
    #: The table's location, if all of its files have to lie there.
    within: str | None
    #: The size of each file of the current snapshot, by location. These need not be copied again.
    current_files: Mapping[str, int]

    def data_files(self, state: TableState) -> list[PlacedFile]:
        return [self._place_data_file(file) for file in state.files]

    def delete_files(self, state: TableState) -> list[PlacedFile]:
        return [self._place_delete_file(file, state) for file in state.deletes]

    def _original_location(self, path: str) -> str:
        return f"{self.warehouse.location}/{path}"

    def _copy_location(self, path: str) -> str:
        return f"{self.within}/data/{PurePosixPath(path).stem}{COPY_SUFFIX}"

    def _snapshot_location(self, path: str) -> str:
        """Return the location under which the snapshot names a warehouse file."""
        if self.within is None or self._original_location(path).startswith(f"{self.within}/"):
            return self._original_location(path)
        return self._copy_location(path)

    def _place_data_file(self, file: DataFile) -> PlacedFile:
        location = self._snapshot_location(file.path)
        if location != self._original_location(file.path) and location not in self.current_files:
            self.files.copy(self._original_location(file.path), location)
        return PlacedFile(location, file.rows, file.size, file.stats)

    def _place_delete_file(self, file: DeleteFile, state: TableState) -> PlacedFile:
        paths = [file.path, *(data_file.path for data_file in state.files)]
        is_still_accurate = all(self._snapshot_location(path) == f"{file.base}/{path}" for path in paths)
        if is_still_accurate:
            return PlacedFile(self._original_location(file.path), file.rows, file.size)
        if self.within:
            location = self._copy_location(file.path)
        else:
            location = self._original_location(f"{file.path.removesuffix('.parquet')}-moved.parquet")
        size = self.current_files.get(location) or self._rewrite_delete_file(file, location)
        return PlacedFile(location, file.rows, size)

    def _rewrite_delete_file(self, file: DeleteFile, location: str) -> int:
        """Write a copy of a delete file that names the data files as the snapshot does. Returns its size."""
        # Imported on use, since few builds need it and it is slow to import.
        import pyarrow as pa
        import pyarrow.parquet as pq

        deletes = pq.ParquetFile(self.warehouse.fetch(file.path)).read()
        old = deletes["file_path"].combine_chunks().dictionary_encode()
        new = [self._snapshot_location(url.removeprefix(f"{file.base}/")) for url in old.dictionary.to_pylist()]
        deletes = deletes.set_column(0, deletes.schema.field(0), pa.array(new, pa.string()).take(old.indices))
        with TemporaryDirectory(prefix="forge-") as folder:
            temporary = Path(folder, "deletes.parquet")
            # The Iceberg spec requires this order.
            pq.write_table(deletes.sort_by([("file_path", "ascending"), ("pos", "ascending")]), temporary)
            self.files.copy(str(temporary), location)
            return temporary.stat().st_size
