"""Converts tables to the kind of data frame that a Python function asks for, and its result back to Arrow.

Frame types are recognised by their names, so that pandas and Polars are only imported by projects that use them.
"""

import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from forge_dagster.core.errors import ErrorCode, ForgeError
from forge_dagster.sql.engine import Engine

if TYPE_CHECKING:
    import pyarrow as pa

FrameType = Literal["arrow", "pandas", "polars", "lazy", "relation"]
#: By the package and the name of the class.
_FRAME_TYPES: dict[tuple[str, str], FrameType] = {
    ("pyarrow", "Table"): "arrow",
    ("pandas", "DataFrame"): "pandas",
    ("polars", "DataFrame"): "polars",
    ("polars", "LazyFrame"): "lazy",
    ("duckdb", "DuckDBPyRelation"): "relation",
}
SUPPORTED_FRAMES = "pyarrow.Table, pandas.DataFrame, polars.DataFrame, polars.LazyFrame or duckdb.DuckDBPyRelation"


def _frame_type_of(class_: object) -> FrameType | None:
    # DuckDB's classes are defined in _duckdb.
    package = getattr(class_, "__module__", "").partition(".")[0].lstrip("_")
    return _FRAME_TYPES.get((package, getattr(class_, "__name__", "")))


def annotated_frame_type(function: Callable[..., Any], argument: inspect.Parameter) -> FrameType | None:
    """Return the frame type for an argument: Arrow if it has no annotation, and None if FORGE cannot provide it."""
    annotation = argument.annotation
    if annotation is inspect.Parameter.empty:
        return "arrow"
    if isinstance(annotation, str):
        try:
            annotation = eval(annotation, inspect.unwrap(function).__globals__)
        except Exception:
            return None
    # A union, such as `pa.Table | None`, counts as its first frame type.
    options = getattr(annotation, "__args__", (annotation,))
    return next(filter(None, map(_frame_type_of, options)), None)


def as_frame(table: "pa.Table", frame_type: FrameType, open_engine: Callable[[], Engine]) -> Any:
    """Return a table as a frame of this type. `open_engine` is called only for a DuckDB relation."""
    import pyarrow as pa

    if frame_type == "pandas":
        import pandas as pd

        # Plain pandas would turn integers into floats as soon as one is missing.
        nullable = {pa.int32(): pd.Int32Dtype(), pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
        return table.to_pandas(types_mapper=nullable.get)
    if frame_type in ("polars", "lazy"):
        # The function's annotation has imported it.
        result = sys.modules["polars"].DataFrame(table)
        return result.lazy() if frame_type == "lazy" else result
    if frame_type == "relation":
        return open_engine().connection.from_arrow(table)
    return table


def as_arrow(result: Any) -> "pa.Table":
    """Return a function's result as an Arrow table. A pandas index is kept, as columns, only if it has a name."""
    import pyarrow as pa

    match _frame_type_of(type(result)):
        case "pandas":
            named_index = any(name is not None for name in result.index.names)
            return pa.Table.from_pandas(result.reset_index() if named_index else result, preserve_index=False)
        case "lazy":
            return result.collect().to_arrow()
        case "polars":
            return result.to_arrow()
        case "relation":
            return result.to_arrow_table()
    if isinstance(result, pa.Table) or hasattr(result, "__arrow_c_stream__"):
        return pa.table(result)
    message = f"The function returned {type(result).__name__}."
    raise ForgeError(message, hint=f"Return a {SUPPORTED_FRAMES}.", code=ErrorCode.TRANSFORM_FAILED)
