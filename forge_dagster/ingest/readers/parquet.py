"""Parquet, which keeps its types. A row's line is its number in the file, from 1."""

from pathlib import Path

from forge_dagster.core import datatypes
from forge_dagster.core.errors import ForgeError, Location
from forge_dagster.core.quoting import ident
from forge_dagster.ingest.readers import limits
from forge_dagster.ingest.readers.cells import LINE, FileColumn, ParsedFile, clean_column_names
from forge_dagster.sql.engine import Engine, SqlError, path_list_sql


def read_parquet(engine: Engine, path: Path, label: str) -> ParsedFile:
    source = f"read_parquet({path_list_sql([path])}, hive_partitioning = false)"
    try:
        leaves = engine.rows(
            f"SELECT name, num_children, precision FROM parquet_schema({path_list_sql([path])}) OFFSET 1"
        )
        names = clean_column_names(_top_level(leaves, label), Location(label))
        described = engine.describe(f"FROM {source}")
    except SqlError as error:
        message = f"This is not a whole Parquet file: {str(error).replace(str(path), label)}"
        raise ForgeError(message, Location(label), "Deliver it again.") from None
    for name, _, precision in leaves:
        if (precision or 0) > 38:
            message = f'Column "{name}" is a decimal of {precision} digits, and DuckDB reads at most 38 exactly.'
            raise ForgeError(message, Location(label), "Export it as a narrower decimal, or as text.")
    columns = [
        FileColumn(name, f"c{index}", type_, None if type_ == datatypes.UNTYPED else type_)
        for index, (name, (_, type_)) in enumerate(zip(names, described, strict=True))
    ]
    picks = ", ".join(f"{ident(name)} AS c{index}" for index, (name, _) in enumerate(described))
    hidden = "file_row_number" in (name.lower() for name, _ in described)
    return ParsedFile(
        f"SELECT {picks}, {'row_number() OVER ()' if hidden else 'file_row_number + 1'} AS {LINE} FROM {source}",
        columns,
    )


def _top_level(elements: list[tuple[str, int | None, int | None]], label: str) -> list[str]:
    """The columns' names as written. DuckDB's own would hide a duplicate."""
    names: list[str] = []
    left: list[int] = []
    for name, children, _ in elements:
        if left:
            left[-1] -= 1
        else:
            names.append(name)
        left.append(children or 0)
        if len(left) > limits.MAX_DEPTH:
            raise limits.too_deep_error(Location(label))
        while left and not left[-1]:
            left.pop()
    return names
