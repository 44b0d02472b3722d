"""Describes an object type's matching as asset metadata: merges, open reviews and the weights of its model."""

from base64 import b64encode
from collections.abc import Mapping
from html import escape
from typing import Any

import dagster as dg

from forge_dagster.core.tables import TableState
from forge_dagster.ontology.model import side_table
from forge_dagster.store.ledger.ledger import Ledger

# The chart's measures, in pixels.
_ROW_HEIGHT = 16
_LABEL_WIDTH = 300
_WIDTH_PER_BIT = 9


def identity_metadata(ledger: Ledger, state: TableState) -> dict[str, Any]:
    """Return what the side tables of an object type's state say about matching. Other states have none."""
    type_name = state.notes.get("model", {}).get("name")
    pinned_states = state.notes.get("parts", {})
    side_states = {
        purpose: ledger.state(pinned_states[table])
        for purpose in ("merges", "reviews", "model")
        if (table := side_table(purpose, type_name)) in pinned_states
    }
    metadata: dict[str, Any] = {}
    if merges := side_states.get("merges"):
        metadata |= {"merges": merges.notes["merge"], "splits": merges.notes["split"]}
    if model := side_states.get("model"):
        image = b64encode(_weights_chart(model.notes["weights"]).encode()).decode()
        metadata |= {
            "open reviews": side_states["reviews"].rows,
            "match model": model.version,
            "match weights": dg.MetadataValue.md(f"![The bits of each level](data:image/svg+xml;base64,{image})"),
        }
    return metadata


def _weights_chart(weights: Mapping[str, Any]) -> str:
    """Return an SVG with a bar for each level of each comparison. Green speaks for a match, and red against."""
    bars = [("prior", weights["prior"])]
    for name, levels in weights["levels"].items():
        bars += [(f"{name}: {level}", bits) for level, bits in levels.items()]
    bars += [(f"rivals: {level}", bits) for level, bits in weights.get("rivals", {}).items()]
    all_bits = [bits for _, bits in bars]
    zero_x = _LABEL_WIDTH + _WIDTH_PER_BIT * max(0, -min(all_bits))
    width = zero_x + _WIDTH_PER_BIT * max(0, *all_bits) + 10

    shapes = "".join(_bar(label, bits, zero_x, row * _ROW_HEIGHT) for row, (label, bits) in enumerate(bars))
    size = f'width="{width:.0f}" height="{len(bars) * _ROW_HEIGHT}"'
    style = 'font-family="sans-serif" font-size="12"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}><rect {size} fill="white"/>{shapes}</svg>'


def _bar(label: str, bits: float, zero_x: float, y: int) -> str:
    left = zero_x + min(0, bits) * _WIDTH_PER_BIT
    width = abs(bits) * _WIDTH_PER_BIT
    colour = "#2f9e6b" if bits > 0 else "#d1493f"
    return (
        f'<text x="4" y="{y + 12}">{escape(label)}</text>'
        f'<text x="{_LABEL_WIDTH - 6}" y="{y + 12}" text-anchor="end">{bits:+.1f}</text>'
        f'<rect x="{left:.0f}" y="{y + 2}" width="{width:.0f}" height="{_ROW_HEIGHT - 4}" fill="{colour}"/>'
    )
