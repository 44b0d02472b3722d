"""One object, for people."""

import re
from collections.abc import Sequence
from typing import Any

from forge_dagster.cli.output import print_labeled, print_table
from forge_dagster.services.results import ObjectReport

_STATUS = {"holds": "", "withheld": " is withheld", "absent": " does not exist at that time"}
_TIMES = ("valid_from", "valid_to", "known_from", "known_to", "arrived_at", "happened_at")


def print_object(report: ObjectReport) -> None:
    times = f", valid at {_short(report.valid_at)} and known at {_short(report.known_at)} UTC"
    print_labeled(f"{report.type} {report.key}", "bold", _STATUS[report.status] + times)
    values = [
        {"property": row["property"], "value": _with_unit(row), "from": row["record"] if row["value"] else None}
        for row in report.properties
    ]
    _section("", values)
    _section("Links", [row for link in report.links for row in _link_rows(link)])
    _section("Losing values", report.losers)
    _section("Open conflicts", report.conflicts)
    _section("Merges and splits", report.merges)
    _section("Refused", report.rejects)
    if any(row["valid_from"] or row["valid_to"] for row in report.timeline):
        _section("Timeline", report.timeline)
    _section("Known earlier", report.superseded)


def _with_unit(row: dict[str, Any]) -> str | None:
    return f"{row['value']} {row['unit']}" if row["value"] and row["unit"] else row["value"]


def _link_rows(link: dict[str, Any]) -> list[dict[str, str]]:
    def row(other: str, properties: str) -> dict[str, str]:
        return {"link": link["link"], "direction": link["direction"], "object": other, "properties": properties}

    rows = [
        row(f"{link['type']} {each['key']}", ", ".join(f"{k} {v}" for k, v in each["properties"].items() if v))
        for each in link["first"]
    ]
    return rows + ([row(f"and {more:,} more", "")] if (more := link["count"] - len(rows)) else [])


def _section(title: str, rows: Sequence[dict[str, Any]]) -> None:
    """A column without any value is left out."""
    if rows:
        print()
        if title:
            print_labeled(title, "bold", "")
        names = [name for name in rows[0] if any(row[name] for row in rows)]
        cells = ([_short(row[name]) if name in _TIMES else row[name] or "" for name in names] for row in rows)
        print_table([name.replace("_", " ") for name in names], cells, indent=2)


def _short(time: str | None) -> str:
    return re.sub(r"( 00:00:00)?(\.\d+)?\+00$", "", time or "")
