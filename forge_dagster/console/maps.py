"""The pages that draw the ontology, and the way of a column."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from forge_dagster.console.desk import Desk, Row
from forge_dagster.console.layout import Arrow, Box, Diagram, Line
from forge_dagster.console.texts import address, clipped
from forge_dagster.ontology.model import Model, Slot
from forge_dagster.plan.pages import console_path
from forge_dagster.run.impact import downstream, find_columns, upstream
from forge_dagster.steps.objects import ObjectStep
from forge_dagster.steps.projections import LinkStep
from forge_dagster.tables import unversioned


def ontology(desk: Desk) -> Row:
    """As the code declares it, built or not."""
    readable = desk.access.role.versions if desk.access else None
    steps = [step for step in desk.plan.steps.values() if isinstance(step, ObjectStep)]
    steps = [step for step in steps if readable is None or _types_of(step.model) <= readable.keys()]
    vias = [step for step in desk.plan.steps.values() if isinstance(step, LinkStep)]
    names = {(step.via.table, column): step.name for step in vias for column in step.via.columns}
    boxes = {step.model.name: _box(desk, step.model) for step in steps}
    arrows = [
        _reference(step.model, slot, boxes, names.get((step.name, slot.name), "").removeprefix("links."))
        for step in steps
        for slot in step.model.slots
        if slot.target and slot.target.name in boxes
    ]
    markings = desk.plan.lineage.markings
    return {"diagram": Diagram(list(boxes.values()), arrows), "steps": steps, "markings": markings}


def _types_of(model: Model) -> set[str]:
    return {slot.target.name for slot in model.key_slots if slot.target} if model.is_link else {model.name}


def _box(desk: Desk, model: Model) -> Box:
    lines = [
        Line(
            slot.name,
            slot.target.name if slot.target else slot.unit or slot.kind,
            address("/lineage", dataset=model.table, column=slot.name),
            "key" if slot.name in model.keys else "",
        )
        for slot in model.slots
    ]
    href = console_path(model.table) if model.table in desk.models else None
    return Box(model.name, lines, href, "link" if model.is_link else "type")


def _reference(model: Model, slot: Slot, boxes: dict[str, Box], link: str) -> Arrow:
    assert slot.target is not None
    kind = "many to many" if model.is_link and slot.name in model.keys else "1 : 1" if slot.one_to_one else "n : 1"
    label = "" if slot.name in model.keys else " ".join(filter(None, [link, kind]))
    return Arrow(boxes[model.name], slot.name, boxes[slot.target.name], None, label=label, says=kind)


def lineage(desk: Desk) -> Row:
    """What a column is made from, to its left, and what it reaches, to its right."""
    graph = desk.plan.lineage
    datasets = sorted(step.name for step in desk.plan.steps.values() if not step.serves and step.kind != "version")
    page: Row = {"datasets": datasets}
    if not (dataset := desk.asked.get("dataset")):
        return page
    columns = find_columns(graph, dataset)
    start = find_columns(graph, f"{dataset}.{name}") if (name := desk.asked.get("column")) else columns
    before, after = upstream(graph, start), downstream(graph, start)
    edges: list[dict[str, Any]] = [*before.edges, *(edge for edge in after.edges if edge not in before.edges)]
    edges = _without_idle_views(edges, {each.table for each in start})
    shown = edges if desk.asked.get("all") else _of_values(edges, {(each.table, each.name) for each in start})
    return page | {
        "dataset": columns[0].table if columns else dataset,
        "columns": [each.name for each in columns],
        "before": before,
        "after": after,
        "left_out": len(edges) - len(shown),
        "diagram": _graph(desk, shown, [(each.table, each.name) for each in start]),
    }


def _without_idle_views(edges: list[dict[str, Any]], start: set[str]) -> list[dict[str, Any]]:
    """A source's history and a type's versions matter only where something else is made from them."""
    read = start | {edge["from"] for edge in edges if edge["from"] != edge["to"]}
    views = {each for edge in edges if (each := edge["to"]).startswith("history.") or unversioned(each) != each}
    kept = [edge for edge in edges if edge["to"] not in views - read]
    return edges if len(kept) == len(edges) else _without_idle_views(kept, start)


def _of_values(edges: list[dict[str, Any]], start: set[tuple[str, str]]) -> list[dict[str, Any]]:
    """Those along which values flow from or to the start."""
    flowing = [edge for edge in edges if edge["way"] == "value" and edge["from_column"] and edge["to_column"]]
    kept = []
    for near, far in (("to", "from"), ("from", "to")):
        leaving = defaultdict(list)
        for edge in flowing:
            leaving[edge[near], edge[f"{near}_column"]].append(edge)
        waiting = list(start)
        while waiting:
            found = leaving.pop(waiting.pop(), [])
            kept += found
            waiting += [(edge[far], edge[f"{far}_column"]) for edge in found]
    return kept


def _graph(desk: Desk, edges: list[dict[str, Any]], start: Iterable[tuple[str, str]]) -> Diagram:
    rows: dict[str, dict[str | None, None]] = defaultdict(dict)
    start = list(start)
    for table, name in (*start, *((edge[end], edge[f"{end}_column"]) for edge in edges for end in ("from", "to"))):
        rows[table][name] = None

    def line(table: str, name: str) -> Line:
        href = address("/lineage", dataset=table, column=name, all=desk.asked.get("all"))
        marks = ", ".join(sorted(desk.plan.lineage.markings.of(table, name)))
        return Line(name, clipped(marks, 20), href, "chosen" if [(table, name)] == start else "")

    def in_order(table: str) -> list[str]:
        own = [each.name for each in desk.plan.lineage.graph.columns(table)]
        return [name for name in dict.fromkeys([*own, *rows[table]]) if name and name in rows[table]]

    boxes = {
        table: Box(
            table,
            [line(table, name) for name in in_order(table)],
            address("/lineage", dataset=table),
            "type" if table.startswith(("objects.", "links.")) else "",
        )
        for table in rows
    }
    arrows = [
        Arrow(
            boxes[edge["from"]],
            edge["from_column"],
            boxes[edge["to"]],
            edge["to_column"],
            "indirect" * (edge["way"] != "value") + " unsure" * (not edge["sure"]),
            says=edge["way"] + ", perhaps" * (not edge["sure"]),
        )
        for edge in edges
    ]
    return Diagram(list(boxes.values()), arrows)
