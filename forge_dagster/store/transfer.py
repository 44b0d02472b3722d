"""Copies a store's files and ledger to another, of any kind."""

import shutil
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import sqlalchemy as sa

from forge_dagster.errors import ForgeError
from forge_dagster.storage.warehouse import Warehouse
from forge_dagster.store import schema
from forge_dagster.store.integrity import is_whole
from forge_dagster.store.records import StoredFile
from forge_dagster.tables import new_id

#: Each path with what the ledger knows of a table's file, or None for bytes that are kept under their digest.
Wanted = Mapping[str, StoredFile | None]
_BATCH = 1000


class Copied(NamedTuple):
    files: int
    bytes: int


def wanted_files(files: Iterable[StoredFile], warehouse: Warehouse, folders: Iterable[str]) -> Wanted:
    """The files of tables, and the raw zones in these folders."""
    found = (path for folder in folders for path, _ in warehouse.listing(f"{folder}/deliveries".removeprefix("./")))
    kept = dict.fromkeys(path for path in found if len(path.rpartition("/")[2]) == 64)
    return {**{file.path: file for file in files}, **kept}


def copy_files(source: Warehouse, target: Warehouse, wanted: Wanted, progress: Callable[[str], None]) -> Copied:
    """Files never change, so those that the target has are skipped. A damaged one must not pass for a copy."""
    present = dict(target.listing())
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
                if not is_whole(copy, path, wanted[path]):
                    raise FileNotFoundError
            target.put(draft, path)
        except FileNotFoundError:
            what = f"{source.where(path)} is missing or damaged, so the copy is not made."
            raise ForgeError(what, hint="Run forge verify.") from None
        finally:
            draft.unlink(missing_ok=True)
        target.unburden(path)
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
