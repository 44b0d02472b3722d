"""A *remainder* is what the raw zone keeps in place of a delivery from which rows have been erased.

No format allows cutting rows out of it in the same way, and some cannot be written at all. So a remainder is a Parquet
file with the cells of the other rows as they were before any conversion, each row with the line that it had. It can be
read again with other types and conventions. Where the table lay in the file is settled for good.
"""

import json
from dataclasses import asdict
from pathlib import Path

from forge_dagster.core.errors import Location
from forge_dagster.core.quoting import idents, literal
from forge_dagster.ingest.readers.cells import BAD_ROW_COLUMNS, LINE, FileColumn, OpenOptions, ParsedFile
from forge_dagster.ingest.readers.errors import UnreadableFileError
from forge_dagster.sql.engine import Engine, empty_table_sql, path_list_sql

#: The key of the footer's JSON, and the column for a row that could not be split into cells.
_LAYOUT, _BAD_ROW = "forge.remainder", "bad_row"


def write_remainder(engine: Engine, parsed: ParsedFile, target: Path) -> None:
    """Write the rows and the bad rows of a parsed file."""
    bad_rows = f"FROM ({parsed.bad_rows_sql or empty_table_sql(BAD_ROW_COLUMNS)}) {_BAD_ROW}({idents(BAD_ROW_COLUMNS)})"
    cells = ", ".join([*(column.cell for column in parsed.columns), LINE])
    rows = f"SELECT {cells} FROM ({parsed.query}) UNION ALL BY NAME SELECT {_BAD_ROW} {bad_rows}"
    layout = {
        "columns": list(map(asdict, parsed.columns)),
        "sparse": parsed.sparse,
        "detected": parsed.detected,
        "remarks": list(parsed.remarks),
    }
    footer = literal({_LAYOUT: json.dumps(layout)})
    engine.execute(f"COPY ({rows}) TO {literal(target)} (FORMAT parquet, KV_METADATA {footer})")


def read_remainder(engine: Engine, path: Path, options: OpenOptions) -> ParsedFile:
    paths = path_list_sql([path])
    layout = json.loads(engine.value(f"SELECT value FROM parquet_kv_metadata({paths}) WHERE key = {literal(_LAYOUT)}"))
    columns = [FileColumn(**column) for column in layout.pop("columns")]
    table = f"read_parquet({paths}, hive_partitioning = false)"
    bad_rows = f"SELECT {_BAD_ROW}.* FROM {table} WHERE {LINE} IS NULL"
    first_bad = engine.rows(f"SELECT line, reason FROM ({bad_rows}) ORDER BY line LIMIT 1")
    if first_bad and not options.quarantine:
        raise UnreadableFileError(first_bad[0][1], Location(options.label, first_bad[0][0]))
    cells = [
        f"{column.cell}::{column.cell_type} AS {column.cell}" if column.inferred_type else column.cell
        for column in columns
    ]
    query = f"SELECT {', '.join([*cells, LINE])} FROM {table} WHERE {LINE} IS NOT NULL"
    return ParsedFile(query, columns, bad_rows_sql=bad_rows if first_bad else None, **layout)
