"""Parquet, which keeps its types. A row's line is its number in the file, from 1."""

from pathlib import Path

from forge_dagster import datatypes
from forge_dagster.engine.session import Engine, SqlError, path_list
from forge_dagster.errors import ForgeError, Place
from forge_dagster.quoting import ident
from forge_dagster.readers import limits
from forge_dagster.readers.cells import LINE, Cells, Column, column_names


def read_parquet(engine: Engine, path: Path, label: str) -> Cells:
    source = f"read_parquet({path_list([path])}, hive_partitioning = false)"
    try:
        leaves = engine.rows(f"SELECT name, num_children, precision FROM parquet_schema({path_list([path])}) OFFSET 1")
        names = column_names(_top_level(leaves, label), Place(label))
        described = engine.describe(f"FROM {source}")
    except SqlError as error:
        what = f"This is not a whole Parquet file: {str(error).replace(str(path), label)}"
        raise ForgeError(what, Place(label), "Deliver it again.") from None
    for name, _, precision in leaves:
        if (precision or 0) > 38:
            what = f'Column "{name}" is a decimal of {precision} digits, and DuckDB reads at most 38 exactly.'
            raise ForgeError(what, Place(label), "Export it as a narrower decimal, or as text.")
    columns = [
        Column(name, f"c{index}", type_, None if type_ == datatypes.UNTYPED else type_)
        for index, (name, (_, type_)) in enumerate(zip(names, described, strict=True))
    ]
    picks = ", ".join(f"{ident(name)} AS c{index}" for index, (name, _) in enumerate(described))
    hidden = "file_row_number" in (name.lower() for name, _ in described)
    return Cells(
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
        if len(left) > limits.MOST_DEPTH:
            raise limits.too_deep(Place(label))
        while left and not left[-1]:
            left.pop()
    return names
