"""Reads Parquet, whose columns keep their types. A row's line is its number in the file, counting from 1."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from forge_dagster.core import datatypes
from forge_dagster.core.errors import Location
from forge_dagster.core.quoting import ident
from forge_dagster.ingest.readers import limits
from forge_dagster.ingest.readers.cells import LINE, FileColumn, OpenOptions, ParsedFile
from forge_dagster.ingest.readers.errors import UnreadableFileError
from forge_dagster.ingest.readers.names import clean_column_names
from forge_dagster.sql.engine import Engine, SqlError, path_list_sql

#: DuckDB reads a wider decimal as a DOUBLE.
_MAX_DECIMAL_DIGITS = 38


class _SchemaElement(NamedTuple):
    """A column or a nested field. Parquet lists them depth first."""

    name: str
    child_count: int | None
    precision: int | None


def read_parquet(engine: Engine, path: Path, options: OpenOptions) -> ParsedFile:
    label, paths = options.label, path_list_sql([path])
    table = f"read_parquet({paths}, hive_partitioning = false)"
    try:
        # The first element is the root of the schema.
        schema = engine.rows(f"SELECT name, num_children, precision FROM parquet_schema({paths}) OFFSET 1")
        elements = [_SchemaElement(*row) for row in schema]
        names = clean_column_names(_top_level_names(elements, label), Location(label))
        described = engine.describe(f"FROM {table}")
    except SqlError as error:
        message = f"This is not a whole Parquet file: {str(error).replace(str(path), label)}"
        raise UnreadableFileError(message, Location(label), "Deliver it again.") from None
    _validate_decimals(elements, label)

    columns, cells = [], []
    for index, (name, (duckdb_name, type_)) in enumerate(zip(names, described, strict=True)):
        inferred_type = None if type_ == datatypes.UNTYPED else type_
        columns.append(FileColumn(name, f"c{index}", cell_type=type_, inferred_type=inferred_type))
        cells.append(f"{ident(duckdb_name)} AS c{index}")
    # A column of this name hides DuckDB's own, which is the faster way to number the rows.
    hides_row_number = any(name.lower() == "file_row_number" for name, _ in described)
    line = "row_number() OVER ()" if hides_row_number else "file_row_number + 1"
    return ParsedFile(f"SELECT {', '.join(cells)}, {line} AS {LINE} FROM {table}", columns, parquet_path=path)


def _validate_decimals(elements: Sequence[_SchemaElement], label: str) -> None:
    for name, _, precision in elements:
        if (precision or 0) > _MAX_DECIMAL_DIGITS:
            raise UnreadableFileError(
                f'Column "{name}" is a decimal of {precision} digits, '
                f"and DuckDB reads at most {_MAX_DECIMAL_DIGITS} exactly.",
                Location(label),
                "Export it as a narrower decimal, or as text.",
                fields={"column": name},
            )


def _top_level_names(elements: Sequence[_SchemaElement], label: str) -> list[str]:
    """Return the columns' names as they are written, and raise if one of them nests too deeply."""
    names: list[str] = []
    # For each element that is still open, how many of its children are yet to come.
    children_left: list[int] = []
    for element in elements:
        if children_left:
            children_left[-1] -= 1
        else:
            names.append(element.name)
        children_left.append(element.child_count or 0)
        if len(children_left) > limits.MAX_DEPTH:
            raise limits.too_deep_error(Location(label))
        while children_left and not children_left[-1]:
            children_left.pop()
    return names
