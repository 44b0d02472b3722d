"""Converts the rows of many small files with the same columns together.

Planning a conversion takes far longer than running it on a few rows. So Python parses such files, and DuckDB converts
all of their cells in one statement. Each file still has conventions of its own.

A batch only has to succeed if all of its files are faultless. It gives up at anything else, and does not say why. The
files are then read one by one, which finds the fault and its line.
"""

import json
from collections import defaultdict
from collections.abc import Sequence

from forge_dagster.core.quoting import literal
from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.ingest.readers.cells import LINE, has_value_sql
from forge_dagster.ingest.readers.converter import ROWS_IN_FIRST_ATTEMPT
from forge_dagster.ingest.readers.data_file import DataFile
from forge_dagster.ingest.readers.errors import NoShortcutError
from forge_dagster.sql.engine import Engine, path_list_sql

#: The column with the position in the batch of the file that a row is from.
FILE_NUMBER = f"{INTERNAL_PREFIX}file_number"


class FileBatch:
    """Files that were opened with `for_shortcut`. It can only be used inside their `engine.scratch()`."""

    def __init__(self, engine: Engine, files: Sequence[DataFile]) -> None:
        self._engine = engine
        self._files = files
        self._columns = files[0].parsed.columns
        if any(not file.parsed.rows or file.parsed.columns != self._columns for file in files):
            raise NoShortcutError
        self._cells = f"FROM {engine.materialize(self._cells_sql())}"
        counts = engine.rows(f"SELECT count(*) {self._cells} GROUP BY {FILE_NUMBER} ORDER BY {FILE_NUMBER}")
        #: The number of rows of each file.
        self.row_counts: list[int] = [count for (count,) in counts]
        if len(self.row_counts) < len(files):
            raise NoShortcutError
        self._detect_conventions()

    def rows_sql(self) -> str:
        """Return the query for the typed columns, `_line` and `FILE_NUMBER`. It fails if a value does not convert."""
        by_conventions = defaultdict(list)
        for number, file in enumerate(self._files):
            by_conventions[file.converter.conventions].append(number)
        return " UNION ALL ".join(
            self._files[numbers[0]].converter.converted_rows_sql(
                f"{self._cells} WHERE {FILE_NUMBER} IN {literal(numbers)}", FILE_NUMBER
            )
            for numbers in by_conventions.values()
        )

    def _cells_sql(self) -> str:
        """Pass the rows to DuckDB as JSON, and return the query for those that have any value."""
        path = self._engine.temporary_folder() / "cells.jsonl"
        with path.open("w", encoding="utf-8") as target:
            for number, file in enumerate(self._files):
                target.write(json.dumps({"file": number, "rows": file.parsed.rows}) + "\n")
        types = literal({"file": "INTEGER", "rows": "VARCHAR[][]"})
        files = f"read_json({path_list_sql([path])}, columns = {types}, hive_partitioning = false)"
        cells = ", ".join(f"cells[{position}] AS {column.cell}" for position, column in enumerate(self._columns, 2))
        rows = f"SELECT file, unnest(rows) AS cells FROM {files}"
        named = f"SELECT file AS {FILE_NUMBER}, cells[1]::BIGINT AS {LINE}, {cells} FROM ({rows})"
        return f"FROM ({named}) WHERE {has_value_sql(self._columns)}"

    def _detect_conventions(self) -> None:
        position = f"row_number() OVER (PARTITION BY {FILE_NUMBER} ORDER BY {LINE})"
        first_rows = f"{self._cells} QUALIFY {position} <= {ROWS_IN_FIRST_ATTEMPT}"
        known = {number: file.converter.conventions for number, file in enumerate(self._files)}
        for number, conventions in self._files[0].converter.detect(first_rows, known, FILE_NUMBER).items():
            self._files[number].converter.conventions = conventions
