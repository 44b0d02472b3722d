"""Writes the data file for a large CSV delivery on several threads.

DuckDB numbers the rows of a CSV file only if it reads them on one thread. But it can keep their order on many. So the
rows are first written to Parquet without their lines. If there is then one row for each line of the file, the lines are
consecutive numbers, and splicing adds them.
"""

from concurrent.futures import ThreadPoolExecutor

from forge_dagster.core.tables import TableState
from forge_dagster.ingest.queries import RAW_COLUMNS
from forge_dagster.ingest.readers.data_file import DataFile
from forge_dagster.ingest.readers.errors import NoShortcutError
from forge_dagster.ingest.splicing.errors import CannotSpliceError
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.writer import TableWriter
from forge_dagster.store.records import Delivery


def write_large_csv(
    engine: Engine, table: str, raw: TableState, file: DataFile, select_list: str, delivery: Delivery
) -> TableState:
    """Return a state with the fields of `raw` and just the rows of a file that was opened `for_shortcut`, or raise.

    `select_list` turns a row of the file into one of the table, but for the `RAW_COLUMNS`.
    """
    # Only Parquet and large files need this package, which is slow to import.
    from forge_dagster.ingest.splicing.columns import can_be_copied
    from forge_dagster.ingest.splicing.splicer import splice

    unnumbered = file.parsed.unnumbered
    fields = tuple(field for field in raw.fields if field.name not in RAW_COLUMNS)
    if unnumbered is None or not all(can_be_copied(field.type) for field in fields):
        raise NoShortcutError
    file.converter.detect_in_first_rows()
    rows = f"SELECT {select_list} FROM ({file.converter.converted_rows_sql(unnumbered.query)})"
    with ThreadPoolExecutor(1) as pool:
        line_count = pool.submit(unnumbered.count_lines)
        draft = TableWriter(engine, table).append(TableState(fields, raw.last_field_id), rows)
    if not draft.rows or draft.rows != line_count.result():
        raise NoShortcutError

    path, names = engine.warehouse.folder / draft.files[0].path, [field.name for field in fields]
    try:
        data_file = splice(engine, table, raw.fields, path, names, delivery, unnumbered.first_line, is_own=True)
    except CannotSpliceError:
        raise NoShortcutError from None
    finally:
        path.unlink()
    return TableState(raw.fields, raw.last_field_id, files=(data_file,))
