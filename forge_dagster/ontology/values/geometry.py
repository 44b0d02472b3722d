"""SQL functions that parse and validate geometries. Shapely computes them, a batch of rows at a time.

Each gives a struct as `property_types.Parser` describes it, with the geometry as WKB.
"""

from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import shapely

from forge_dagster.core.datatypes import TEXT
from forge_dagster.sql.engine import Engine

_RESULT_TYPE = "STRUCT(parsed BLOB, flaw VARCHAR)"


def parse_geometry_sql(engine: Engine, value: str, value_type: str) -> str:
    """Return SQL that parses WKB, WKT or GeoJSON. The last may be text or a struct."""
    if value_type == "BLOB":
        return f"{engine.register_function(_from_wkb, [value_type], _RESULT_TYPE)}({value})"
    text = f"to_json({value})::TEXT" if value_type.startswith("STRUCT") else f"{value}::TEXT"
    return f"{engine.register_function(_from_text, [TEXT], _RESULT_TYPE)}({text})"


def point_sql(engine: Engine, lon: str, lat: str) -> str:
    """Return SQL that makes a point of a longitude and a latitude."""
    return f"{engine.register_function(_from_degrees, ['DOUBLE', 'DOUBLE'], _RESULT_TYPE)}({lon}, {lat})"


def _from_text(texts: pa.ChunkedArray) -> pa.Array:
    texts = pc.utf8_trim_whitespace(texts)
    shapes = _parse(shapely.from_wkt, texts)
    is_json = pc.starts_with(texts, "{").to_numpy(zero_copy_only=False)
    shapes[is_json] = _parse(shapely.from_geojson, texts.filter(is_json))
    return _validate(shapes, "this is neither WKT nor GeoJSON")


def _from_wkb(blobs: pa.ChunkedArray) -> pa.Array:
    return _validate(_parse(shapely.from_wkb, blobs), "this is not WKB")


def _from_degrees(lons: pa.ChunkedArray, lats: pa.ChunkedArray) -> pa.Array:
    return _validate(shapely.points(lons.to_numpy(), lats.to_numpy()), "")


def _parse(reader: Callable[..., Any], values: pa.ChunkedArray) -> Any:
    """Return a NumPy array of geometries, with None for each value that Shapely cannot read."""
    inputs = values.to_numpy(zero_copy_only=False)
    try:
        return reader(inputs, on_invalid="ignore")
    except NotImplementedError:
        # Shapely does not support curves, and one of them fails its whole batch. So try the values one by one.
        shapes = inputs.copy()
        if len(inputs) == 1:
            shapes[:] = None
        else:
            shapes[:] = [_parse(reader, values[index : index + 1])[0] for index in range(len(inputs))]
        return shapes


def _validate(shapes: Any, flaw_if_unreadable: str) -> pa.Array:
    """Return a struct for each geometry: its WKB if it is valid, and otherwise its flaw."""
    flawed = ~shapely.is_valid(shapes)
    flaws = shapes.copy()
    flaws[:] = None
    reasons = shapely.is_valid_reason(shapes[flawed])
    flaws[flawed] = [f"this geometry is not valid: {reason}" if reason else flaw_if_unreadable for reason in reasons]
    shapes[flawed] = None
    wkb = pa.array(shapely.to_wkb(shapes, byte_order=1, flavor="iso"), pa.binary())
    return pa.StructArray.from_arrays([wkb, pa.array(flaws, pa.string())], ["parsed", "flaw"])
