"""Copies the files and the ledger of one store to another. Backups and moves both use it."""

import shutil
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import sqlalchemy as sa

from forge_dagster.core.errors import ErrorCode, ForgeError
from forge_dagster.core.tables import new_id
from forge_dagster.store.integrity import is_intact
from forge_dagster.store.ledger import schema
from forge_dagster.store.records import StoredFile
from forge_dagster.store.warehouse.base import Warehouse

#: By path: the ledger's record of a table's file, or None for a raw-zone file.
FilesToCopy = Mapping[str, StoredFile | None]
_ROWS_PER_INSERT = 1000
_SHA256_LENGTH = 64


class CopyTotals(NamedTuple):
    files: int
    bytes: int


def files_to_copy(
    table_files: Iterable[StoredFile], warehouse: Warehouse, branch_prefixes: Iterable[str]
) -> FilesToCopy:
    """Return these files of tables, together with the raw zone of each branch. Production's prefix is "."."""
    files: dict[str, StoredFile | None] = {file.path: file for file in table_files}
    for prefix in branch_prefixes:
        for path, _ in warehouse.list_files(f"{prefix}/deliveries".removeprefix("./")):
            # Any other name is that of a temporary file.
            if len(path.rpartition("/")[2]) == _SHA256_LENGTH:
                files[path] = None
    return files


def copy_files(source: Warehouse, target: Warehouse, files: FilesToCopy, progress: Callable[[str], None]) -> CopyTotals:
    """Copy the files that the target lacks. Files never change, so those that it has are skipped."""
    sizes = dict(target.list_files())
    missing = [path for path, file in files.items() if path not in sizes or (file and file.size != sizes[path])]
    total_size = 0
    for number, path in enumerate(missing, 1):
        progress(f"copying file {number:,} of {len(missing):,}")
        total_size += _copy_file(source, target, path, files[path])
        target.evict_local_copy(path)
    return CopyTotals(len(missing), total_size)


def _copy_file(source: Warehouse, target: Warehouse, path: str, file: StoredFile | None) -> int:
    """Copy one file, and return its size. The copy is published only if its checksum is right."""
    temporary = (target.folder / path).with_name(f"{new_id()}.parquet")
    temporary.parent.mkdir(parents=True, exist_ok=True)
    try:
        with source.open(path) as original, temporary.open("wb+") as copy:
            shutil.copyfileobj(original, copy, 1 << 20)
            size = copy.tell()
            copy.seek(0)
            if not is_intact(copy, path, file):
                raise _missing_or_damaged(source, path)
        target.publish_as(temporary, path)
    except FileNotFoundError:
        raise _missing_or_damaged(source, path) from None
    finally:
        temporary.unlink(missing_ok=True)
    return size


def _missing_or_damaged(source: Warehouse, path: str) -> ForgeError:
    message = f"{source.display_path(path)} is missing or damaged, so the copy is not made."
    return ForgeError(message, hint="Run forge verify.", code=ErrorCode.DAMAGED_STORE, fields={"path": path})


def copy_ledger(source: sa.Connection, target: sa.Connection) -> None:
    """Copy a ledger's rows to one that is just being created.

    The target keeps its own format and warehouse address, and its Iceberg tables are made again later.
    """
    for table in schema.metadata.sorted_tables:
        if table in (schema.formats, schema.warehouses, schema.mirrors):
            continue
        # The target numbers the deliveries itself, or its sequence would fall behind.
        columns = [column for column in table.c if column is not schema.deliveries.c.id]
        rows = source.execute(sa.select(*columns).order_by(*table.primary_key)).mappings()
        for batch in rows.partitions(_ROWS_PER_INSERT):
            target.execute(table.insert(), [dict(row) for row in batch])
