"""Hands tables to a Python function in the type that it asks for, and takes its result back."""

import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from forge_dagster.core.errors import ForgeError
from forge_dagster.sql.engine import Engine

if TYPE_CHECKING:
    import pyarrow as pa

FrameType = Literal["arrow", "pandas", "polars", "lazy", "relation"]
_FRAMES: dict[tuple[str, str], FrameType] = {
    ("pyarrow", "Table"): "arrow",
    ("pandas", "DataFrame"): "pandas",
    ("polars", "DataFrame"): "polars",
    ("polars", "LazyFrame"): "lazy",
    ("duckdb", "DuckDBPyRelation"): "relation",
}
SUPPORTED_FRAMES = "pyarrow.Table, pandas.DataFrame, polars.DataFrame, polars.LazyFrame or duckdb.DuckDBPyRelation"


def _frame_of(kind: object) -> FrameType | None:
    package = getattr(kind, "__module__", "").partition(".")[0].lstrip("_")
    return _FRAMES.get((package, getattr(kind, "__name__", "")))


def annotated_frame_type(function: Callable[..., Any], argument: inspect.Parameter) -> FrameType | None:
    """Arrow for an argument without annotation, and None for one that FORGE cannot provide."""
    annotation = argument.annotation
    if annotation is inspect.Parameter.empty:
        return "arrow"
    if isinstance(annotation, str):
        try:
            annotation = eval(annotation, inspect.unwrap(function).__globals__)
        except Exception:
            return None
    options = getattr(annotation, "__args__", (annotation,))
    return next(filter(None, map(_frame_of, options)), None)


def as_frame(table: "pa.Table", frame: FrameType, confined: Callable[[], Engine]) -> Any:
    import pyarrow as pa

    if frame == "pandas":
        import pandas as pd

        # Plain pandas would turn integers into floats as soon as one is missing.
        nullable = {pa.int32(): pd.Int32Dtype(), pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
        return table.to_pandas(types_mapper=nullable.get)
    if frame in ("polars", "lazy"):
        result = sys.modules["polars"].DataFrame(table)
        return result.lazy() if frame == "lazy" else result
    return confined().connection.from_arrow(table) if frame == "relation" else table


def as_arrow(result: Any) -> "pa.Table":
    import pyarrow as pa

    match _frame_of(type(result)):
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
    raise ForgeError(f"The function returned {type(result).__name__}.", hint=f"Return a {SUPPORTED_FRAMES}.")
