"""Values as JSON. Exact decimals are strings, times are ISO 8601, and geometries are GeoJSON."""

import json
import math
from base64 import b64encode
from collections.abc import Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any

from starlette.responses import Response

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.quoting import literal
from forge_dagster.ontology.model import PropertyDef
from forge_dagster.sql.engine import Engine

_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


def json_response(content: object, status: int = 200, media_type: str = "application/json") -> Response:
    try:
        text = _ENCODER.encode(content)
    except (ValueError, TypeError):
        text = _ENCODER.encode(_with_what_json_lacks_as_text(content))
    return Response(text, status, _HEADERS, media_type)


def _to_json(value: object) -> object:
    match value:
        case Decimal():
            return format(value, "f")
        case date() | time():
            return value.isoformat()
        case timedelta():
            return f"{'-' if value.days < 0 else ''}PT{Decimal(str(abs(value).total_seconds())).normalize():f}S"
        case bytes():
            return _geojson(value) or b64encode(value).decode()
    return str(value)


_ENCODER = json.JSONEncoder(default=_to_json, allow_nan=False, separators=(",", ":"))


def _geojson(wkb: bytes) -> object:
    """Return a geometry as GeoJSON, or None if the bytes are none."""
    # Shapely is slow to import, and most projects have no geometry.
    import shapely

    geometry = shapely.from_wkb(wkb, on_invalid="ignore")
    return None if geometry is None else geometry.__geo_interface__


def _with_what_json_lacks_as_text(value: object) -> object:
    """Replace NaN, the infinities, and the keys of maps."""
    match value:
        case float() if not math.isfinite(value):
            return json.dumps(value)
        case dict():
            return {
                key if isinstance(key, str) else str(_to_json(key)): _with_what_json_lacks_as_text(item)
                for key, item in value.items()
            }
        case list() | tuple():
            return [_with_what_json_lacks_as_text(item) for item in value]
    return value


def typed_values(engine: Engine, texts: Sequence[tuple[PropertyDef, str | None]]) -> list[Any]:
    """Return values that services give as text in the types of their properties. A set is a JSON array.

    A text that is no such value stays as it is, such as the name of a record that a reference waits for.
    """
    values: list[Any] = [text for _, text in texts]
    places = [number for number, (prop, text) in enumerate(texts) if prop.type != TEXT and text is not None]
    conversions = [_conversion_sql(*texts[number]) for number in places]
    for number, value in zip(places, engine.rows(f"SELECT {', '.join(conversions)}")[0] if places else (), strict=True):
        if value is not None:
            values[number] = value
    return values


def _conversion_sql(prop: PropertyDef, text: str | None) -> str:
    if prop.property_type.is_wkb:
        return f"try(ST_AsWKB({literal(text)}::GEOMETRY))"
    return f"try({prop.decode_sql(literal(text))})"
