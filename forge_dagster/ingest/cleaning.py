"""Takes erased rows out of the files that the raw zone keeps: those that are stored, and those that arrive."""

from dataclasses import replace
from pathlib import Path

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.quoting import idents
from forge_dagster.core.table_names import find_name
from forge_dagster.ingest.readers.cells import BAD_ROW_COLUMNS, LINE
from forge_dagster.ingest.readers.data_file import DataFile
from forge_dagster.ingest.readers.remainder import write_remainder
from forge_dagster.ingest.suppression import RowFilter
from forge_dagster.sql.engine import Engine


class FileCleaner:
    """Applies a filter to an open file. A row counts as erased by its cells as they are, or as they convert."""

    def __init__(self, engine: Engine, file: DataFile, row_filter: RowFilter) -> None:
        self._engine = engine
        self._parsed = parsed = file.cells
        self._filter = row_filter
        cells = {column.name: column.cell for column in parsed.columns}
        wanted = {find_name(name, cells) for each in row_filter.selectors for name in each.scope.columns}
        self._readings = cells, cells | file.converter.lenient_values(name for name in wanted if name)
        self._removes = row_filter.removes_sql(*self._readings)
        #: By cell, the condition under which it is blanked.
        self._blanks = {
            cells[name]: f"{row_filter.blanks_sql(name, *self._readings)} AND {cells[name]} IS NOT NULL"
            for name in row_filter.blanked_columns(cells)
        }

    @property
    def _bad_rows_sql(self) -> str | None:
        bad_rows = self._parsed.bad_rows_sql
        return bad_rows and f"FROM ({bad_rows}) bad_rows({idents(BAD_ROW_COLUMNS)})"

    @property
    def _is_erased_bad_row(self) -> str:
        return self._filter.bad_row_sql('"row"', {column.name: TEXT for column in self._parsed.columns})

    def has_erased_rows(self) -> bool:
        if self._bad_rows_sql and self._engine.exists(f"{self._bad_rows_sql} WHERE {self._is_erased_bad_row}"):
            return True
        is_erased = " OR ".join([self._removes, *self._blanks.values()])
        return self._engine.exists(f"FROM ({self._parsed.query}) WHERE {is_erased}")

    def count_removed(self) -> int:
        return self._engine.count(f"FROM ({self._parsed.query}) WHERE {self._removes}")

    def write_remainder(self) -> Path:
        """Return a temporary file with all that is left."""
        blanked = ", ".join(f"if({condition}, NULL, {cell}) AS {cell}" for cell, condition in self._blanks.items())
        cells = f"* REPLACE ({blanked})" if blanked else "*"
        rows = f"SELECT {cells} FROM ({self._parsed.query}) WHERE NOT {self._removes}"
        bad_rows = self._bad_rows_sql and f"{self._bad_rows_sql} WHERE NOT {self._is_erased_bad_row}"
        target = self._engine.temporary_folder() / "remainder.parquet"
        write_remainder(self._engine, replace(self._parsed, query=rows, bad_rows_sql=bad_rows), target)
        return target

    def write_fetched(self, path: Path) -> tuple[Path, int]:
        """Return a temporary copy of a fetch's own Parquet file without the erased rows, and how many are left.

        Later fetches are compared with it, so it keeps its form, and is no remainder.
        """
        # Only fetched sources need these.
        import pyarrow as pa
        import pyarrow.compute as pc
        import pyarrow.parquet as pq

        def lines_where(condition: str) -> pa.Array:
            return self._engine.arrow(f"SELECT {LINE} FROM ({self._parsed.query}) WHERE {condition}")[
                LINE
            ].combine_chunks()

        removed = lines_where(self._removes)
        cells = [column.cell for column in self._parsed.columns]
        blanked = {cells.index(cell): lines_where(condition) for cell, condition in self._blanks.items()}
        target, first_line = self._engine.temporary_folder() / "fetched.parquet", 1
        with pq.ParquetFile(path) as original, pq.ParquetWriter(target, original.schema_arrow) as writer:
            for batch in original.iter_batches():
                lines = pa.arange(first_line, first_line := first_line + batch.num_rows)
                for index, own_lines in blanked.items():
                    kept = pc.if_else(pc.is_in(lines, own_lines), None, pa.arange(0, batch.num_rows))
                    batch = batch.set_column(index, batch.schema.field(index), batch.column(index).take(kept))
                writer.write_batch(batch.filter(pc.invert(pc.is_in(lines, removed))))
        return target, first_line - 1 - len(removed)
