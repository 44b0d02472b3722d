"""Copies a store's files and ledger to another, of any kind."""

import shutil
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import sqlalchemy as sa

from forge_dagster.core.errors import ForgeError
from forge_dagster.core.tables import new_id
from forge_dagster.store.integrity import is_intact
from forge_dagster.store.ledger import schema
from forge_dagster.store.records import StoredFile
from forge_dagster.store.warehouse.base import Warehouse

#: Each path with what the ledger knows of a table's file, or None for bytes that are kept under their digest.
Wanted = Mapping[str, StoredFile | None]
_BATCH = 1000


class Copied(NamedTuple):
    files: int
    bytes: int


def files_to_copy(files: Iterable[StoredFile], warehouse: Warehouse, folders: Iterable[str]) -> Wanted:
    """The files of tables, and the raw zones in these folders."""
    found = (path for folder in folders for path, _ in warehouse.list_files(f"{folder}/deliveries".removeprefix("./")))
    kept = dict.fromkeys(path for path in found if len(path.rpartition("/")[2]) == 64)
    return {**{file.path: file for file in files}, **kept}


def copy_files(source: Warehouse, target: Warehouse, wanted: Wanted, progress: Callable[[str], None]) -> Copied:
    """Files never change, so those that the target has are skipped. A damaged one must not pass for a copy."""
    present = dict(target.list_files())
    lacking = [path for path, file in wanted.items() if path not in present or (file and file.size != present[path])]
    size = 0
    for number, path in enumerate(lacking, 1):
        progress(f"copying file {number:,} of {len(lacking):,}")
        draft = (target.folder / path).with_name(f"{new_id()}.parquet")
        draft.parent.mkdir(parents=True, exist_ok=True)
        try:
            with source.open(path) as original, draft.open("wb+") as copy:
                shutil.copyfileobj(original, copy, 1 << 20)
                size += copy.tell()
                copy.seek(0)
                if not is_intact(copy, path, wanted[path]):
                    raise FileNotFoundError
            target.publish_as(draft, path)
        except FileNotFoundError:
            message = f"{source.display_path(path)} is missing or damaged, so the copy is not made."
            raise ForgeError(message, hint="Run forge verify.") from None
        finally:
            draft.unlink(missing_ok=True)
        target.evict_local_copy(path)
    return Copied(len(lacking), size)


def copy_ledger(source: sa.Connection, target: sa.Connection) -> None:
    """To one that is just being made. Iceberg's tables are made anew from it."""
    for table in schema.metadata.sorted_tables:
        if table not in (schema.formats, schema.warehouses, schema.mirrors):
            # The target numbers the deliveries itself, or its sequence would fall behind.
            columns = [column for column in table.c if column is not schema.deliveries.c.id]
            rows = source.execute(sa.select(*columns).order_by(*table.primary_key)).mappings()
            for batch in rows.partitions(_BATCH):
                target.execute(table.insert(), [dict(row) for row in batch])
