"""The pages that draw the ontology, and the way of a column."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from forge_dagster.build.page_paths import console_path
from forge_dagster.console.context import RequestContext, Row
from forge_dagster.console.diagram import Arrow, Box, Diagram, Line
from forge_dagster.console.formatting import address, clipped
from forge_dagster.core.table_names import unversioned
from forge_dagster.lineage.impact import column_impact, column_lineage, find_columns
from forge_dagster.ontology.model import PropertyDef, TypeModel
from forge_dagster.ontology.objects.step import ObjectStep
from forge_dagster.ontology.projection_steps import LinkStep


def ontology(context: RequestContext) -> Row:
    """As the code declares it, built or not."""
    readable = context.access.role.versions if context.access else None
    steps = [step for step in context.compiled.steps.values() if isinstance(step, ObjectStep)]
    steps = [step for step in steps if readable is None or _types_of(step.model) <= readable.keys()]
    vias = [step for step in context.compiled.steps.values() if isinstance(step, LinkStep)]
    names = {(step.via.table, column): step.name for step in vias for column in step.via.columns}
    boxes = {step.model.name: _box(context, step.model) for step in steps}
    arrows = [
        _reference(step.model, prop, boxes, names.get((step.name, prop.name), "").removeprefix("links."))
        for step in steps
        for prop in step.model.slots
        if prop.target and prop.target.name in boxes
    ]
    markings = context.compiled.lineage.markings
    return {"diagram": Diagram(list(boxes.values()), arrows), "steps": steps, "markings": markings}


def _types_of(model: TypeModel) -> set[str]:
    return {prop.target.name for prop in model.key_properties if prop.target} if model.is_link else {model.name}


def _box(context: RequestContext, model: TypeModel) -> Box:
    lines = [
        Line(
            prop.name,
            prop.target.name if prop.target else prop.unit or prop.kind,
            address("/lineage", dataset=model.table, column=prop.name),
            "key" if prop.name in model.keys else "",
        )
        for prop in model.slots
    ]
    href = console_path(model.table) if model.table in context.models else None
    return Box(model.name, lines, href, "link" if model.is_link else "type")


def _reference(model: TypeModel, prop: PropertyDef, boxes: dict[str, Box], link: str) -> Arrow:
    assert prop.target is not None
    kind = "many to many" if model.is_link and prop.name in model.keys else "1 : 1" if prop.one_to_one else "n : 1"
    label = "" if prop.name in model.keys else " ".join(filter(None, [link, kind]))
    return Arrow(boxes[model.name], prop.name, boxes[prop.target.name], None, label=label, says=kind)


def lineage(context: RequestContext) -> Row:
    """What a column is made from, to its left, and what it reaches, to its right."""
    graph = context.compiled.lineage
    datasets = sorted(
        step.name for step in context.compiled.steps.values() if not step.helper_for and step.kind != "version"
    )
    page: Row = {"datasets": datasets}
    if not (dataset := context.asked.get("dataset")):
        return page
    columns = find_columns(graph, dataset)
    start = find_columns(graph, f"{dataset}.{name}") if (name := context.asked.get("column")) else columns
    before, after = column_lineage(graph, start), column_impact(graph, start)
    edges: list[dict[str, Any]] = [*before.edges, *(edge for edge in after.edges if edge not in before.edges)]
    edges = _without_idle_views(edges, {each.table for each in start})
    shown = edges if context.asked.get("all") else _of_values(edges, {(each.table, each.name) for each in start})
    return page | {
        "dataset": columns[0].table if columns else dataset,
        "columns": [each.name for each in columns],
        "before": before,
        "after": after,
        "left_out": len(edges) - len(shown),
        "diagram": _graph(context, shown, [(each.table, each.name) for each in start]),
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


def _graph(context: RequestContext, edges: list[dict[str, Any]], start: Iterable[tuple[str, str]]) -> Diagram:
    rows: dict[str, dict[str | None, None]] = defaultdict(dict)
    start = list(start)
    for table, name in (*start, *((edge[end], edge[f"{end}_column"]) for edge in edges for end in ("from", "to"))):
        rows[table][name] = None

    def line(table: str, name: str) -> Line:
        href = address("/lineage", dataset=table, column=name, all=context.asked.get("all"))
        marks = ", ".join(sorted(context.compiled.lineage.markings.of_column(table, name)))
        return Line(name, clipped(marks, 20), href, "chosen" if [(table, name)] == start else "")

    def in_order(table: str) -> list[str]:
        own = [each.name for each in context.compiled.lineage.graph.columns(table)]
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
