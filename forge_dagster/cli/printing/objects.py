"""Prints one object for `forge show`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from forge_dagster.cli.output import BOLD, print_labeled, print_table
from forge_dagster.services.results import ObjectReport

_STATUS_TEXTS = {"holds": "", "withheld": " is withheld", "absent": " does not exist at that time"}
_TIME_COLUMNS = ("valid_from", "valid_to", "known_from", "known_to", "arrived_at", "happened_at")


def print_object(report: ObjectReport) -> None:
    times = f", valid at {_short_time(report.valid_at)} and known at {_short_time(report.known_at)} UTC"
    print_labeled(f"{report.type} {report.key}", BOLD, _STATUS_TEXTS[report.status] + times)
    _print_section("", [_property_row(row) for row in report.properties])
    _print_section("Links", [row for link in report.links for row in _link_rows(link)])
    _print_section("Losing values", report.losers)
    _print_section("Open conflicts", report.conflicts)
    _print_section("Merges and splits", report.merges)
    _print_section("Refused", report.rejects)
    # Without any valid times, the timeline would only repeat the properties.
    if any(row["valid_from"] or row["valid_to"] for row in report.timeline):
        _print_section("Timeline", report.timeline)
    _print_section("Known earlier", report.superseded)


def _property_row(row: Mapping[str, Any]) -> dict[str, str | None]:
    value = row["value"]
    if value and row["unit"]:
        value = f"{value} {row['unit']}"
    return {"property": row["property"], "value": value, "from": row["record"] if value else None}


def _link_rows(link: Mapping[str, Any]) -> list[dict[str, str]]:
    """Return a row for each of the first linked objects, and one that counts the rest."""
    common = {"link": link["link"], "direction": link["direction"]}
    rows = []
    for linked in link["first"]:
        properties = ", ".join(f"{name} {value}" for name, value in linked["properties"].items() if value)
        rows.append({**common, "object": f"{link['type']} {linked['key']}", "properties": properties})
    if more := link["count"] - len(rows):
        rows.append({**common, "object": f"and {more:,} more", "properties": ""})
    return rows


def _print_section(title: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Print some rows as a table, without the columns that have no value. Without rows, print nothing."""
    if not rows:
        return
    print()
    if title:
        print_labeled(title, BOLD)
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    cells = ([_cell(name, row[name]) for name in names] for row in rows)
    print_table([name.replace("_", " ") for name in names], cells, indent=2)


def _cell(column: str, value: str | None) -> str:
    if not value:
        return ""
    return _short_time(value) if column in _TIME_COLUMNS else value


def _short_time(time: str) -> str:
    """Return a UTC time without its zone and fractions of a second. Midnight is shown as the date alone."""
    return re.sub(r"( 00:00:00)?(\.\d+)?\+00$", "", time)
