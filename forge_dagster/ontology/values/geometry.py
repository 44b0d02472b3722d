"""Geometries as SQL functions that Shapely computes, a batch of rows at a time."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import shapely

from forge_dagster.core.datatypes import TEXT
from forge_dagster.sql.engine import Engine

#: `flaw` says why there is no `wkb`.
_RESULT = "STRUCT(wkb BLOB, flaw VARCHAR)"


def parse_geometry_sql(engine: Engine, value: str, held: str) -> str:
    """SQL for the geometry in WKT, GeoJSON or WKB."""
    if held == "BLOB":
        return f"{engine.register_function(_from_wkb, [held], _RESULT)}({value})"
    text = f"to_json({value})::TEXT" if held.startswith("STRUCT") else f"{value}::TEXT"
    return f"{engine.register_function(_from_text, [TEXT], _RESULT)}({text})"


def point_sql(engine: Engine, lon: str, lat: str) -> str:
    return f"{engine.register_function(_from_degrees, ['DOUBLE', 'DOUBLE'], _RESULT)}({lon}, {lat})"


def _from_text(texts: pa.ChunkedArray) -> pa.Array:
    texts = pc.utf8_trim_whitespace(texts)
    shapes = _parsed(shapely.from_wkt, texts)
    is_json = pc.starts_with(texts, "{").to_numpy(zero_copy_only=False)
    shapes[is_json] = _parsed(shapely.from_geojson, texts.filter(is_json))
    return _judged(shapes, "this is neither WKT nor GeoJSON")


def _from_wkb(blobs: pa.ChunkedArray) -> pa.Array:
    return _judged(_parsed(shapely.from_wkb, blobs), "this is not WKB")


def _from_degrees(lons: pa.ChunkedArray, lats: pa.ChunkedArray) -> pa.Array:
    return _judged(shapely.points(lons.to_numpy(), lats.to_numpy()), "")


def _parsed(parse: Callable[..., Any], values: pa.ChunkedArray) -> Any:
    given = values.to_numpy(zero_copy_only=False)
    try:
        return parse(given, on_invalid="ignore")
    except NotImplementedError:
        # A curve, which Shapely does not take, fails its whole batch.
        shapes = given.copy()
        shapes[:] = [_parsed(parse, values[i : i + 1])[0] for i in range(len(given))] if len(given) > 1 else None
        return shapes


def _judged(shapes: Any, unreadable: str) -> pa.Array:
    flawed = ~shapely.is_valid(shapes)
    flaws = shapes.copy()
    flaws[:] = None
    reasons = shapely.is_valid_reason(shapes[flawed])
    flaws[flawed] = [f"this geometry is not valid: {reason}" if reason else unreadable for reason in reasons]
    shapes[flawed] = None
    wkb = pa.array(shapely.to_wkb(shapes, byte_order=1, flavor="iso"), pa.binary())
    return pa.StructArray.from_arrays([wkb, pa.array(flaws, pa.string())], ["wkb", "flaw"])
