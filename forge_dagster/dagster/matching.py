"""What an object type's materialisation says about identity."""

from base64 import b64encode
from collections.abc import Mapping
from html import escape
from typing import Any

import dagster as dg

from forge_dagster.core.tables import TableState
from forge_dagster.ontology.model import side_table
from forge_dagster.store.ledger.ledger import Ledger

_ROW, _LABELS, _PER_BIT = 16, 300, 9


def identity_metadata(ledger: Ledger, state: TableState) -> dict[str, Any]:
    name, parts = state.notes.get("model", {}).get("name"), state.notes.get("parts", {})
    pinned = {
        what: ledger.state(parts[table])
        for what in ("merges", "reviews", "model")
        if (table := side_table(what, name)) in parts
    }
    metadata: dict[str, Any] = {}
    if merges := pinned.get("merges"):
        metadata |= {"merges": merges.notes["merge"], "splits": merges.notes["split"]}
    if model := pinned.get("model"):
        image = b64encode(chart(model.notes["weights"]).encode()).decode()
        metadata |= {
            "open reviews": pinned["reviews"].rows,
            "match model": model.version,
            "match weights": dg.MetadataValue.md(f"![The bits of each level](data:image/svg+xml;base64,{image})"),
        }
    return metadata


def chart(weights: Mapping[str, Any]) -> str:
    """A bar for each level: green speaks for a match and red against."""
    bars = [("prior", weights["prior"])]
    bars += [(f"{name}: {level}", bits) for name, levels in weights["levels"].items() for level, bits in levels.items()]
    zero = _LABELS + _PER_BIT * max(0, -min(bits for _, bits in bars))
    width = zero + _PER_BIT * max(0, *(bits for _, bits in bars)) + 10
    shapes = [
        f'<text x="4" y="{y + 12}">{escape(label)}</text>'
        f'<text x="{_LABELS - 6}" y="{y + 12}" text-anchor="end">{bits:+.1f}</text>'
        f'<rect x="{zero + min(0, bits) * _PER_BIT:.0f}" y="{y + 2}" width="{abs(bits) * _PER_BIT:.0f}" '
        f'height="{_ROW - 4}" fill="{"#2f9e6b" if bits > 0 else "#d1493f"}"/>'
        for y, (label, bits) in zip(range(0, len(bars) * _ROW, _ROW), bars, strict=True)
    ]
    size = f'width="{width:.0f}" height="{len(bars) * _ROW}"'
    style = 'font-family="sans-serif" font-size="12"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}><rect {size} fill="white"/>{"".join(shapes)}</svg>'
