"""The pages that draw the ontology, and the lineage and impact of a column."""

from collections import defaultdict
from typing import Any

from forge_dagster.build.page_paths import console_path
from forge_dagster.console.context import RequestContext, Row
from forge_dagster.console.diagram import Arrow, Box, Diagram, Line
from forge_dagster.console.formatting import address, clip
from forge_dagster.core.table_names import Namespace, TableName
from forge_dagster.lineage.impact import column_impact, column_lineage, find_columns
from forge_dagster.ontology.model import PropertyDef, TypeModel
from forge_dagster.ontology.objects.step import ObjectStep
from forge_dagster.ontology.projection_steps import LinkStep

#: An edge of a lineage report, with the keys `from`, `from_column`, `to`, `to_column`, `way` and `sure`.
_Edge = dict[str, Any]
#: A table and one of its columns.
_Column = tuple[str, str]


def ontology(context: RequestContext) -> Row:
    """The types and links as the code declares them, whether or not they have been built."""
    all_steps = context.compiled.steps.values()
    steps = [step for step in all_steps if isinstance(step, ObjectStep) and context.policy.can_read_type(step.model)]
    link_names = {
        (step.via.table, column): TableName.parse(step.name).name
        for step in all_steps
        if isinstance(step, LinkStep)
        for column in step.via.columns
    }
    boxes = {step.model.name: _type_box(context, step.model) for step in steps}
    arrows = [
        _reference_arrow(step.model, prop, boxes, link_names.get((step.name, prop.name), ""))
        for step in steps
        for prop in step.model.slots
        if prop.target and prop.target.name in boxes
    ]
    markings = context.compiled.lineage.markings
    return {"diagram": Diagram(list(boxes.values()), arrows), "steps": steps, "markings": markings}


def _type_box(context: RequestContext, model: TypeModel) -> Box:
    lines = [
        Line(
            prop.name,
            note=prop.target.name if prop.target else prop.unit or prop.kind,
            href=address("/lineage", dataset=model.table, column=prop.name),
            style="key" if prop.name in model.keys else "",
        )
        for prop in model.slots
    ]
    href = console_path(model.table) if model.table in context.models else None
    return Box(model.name, lines, href, style="link" if model.is_link else "type")


def _reference_arrow(model: TypeModel, prop: PropertyDef, boxes: dict[str, Box], link_name: str) -> Arrow:
    assert prop.target is not None
    is_key = prop.name in model.keys
    if model.is_link and is_key:
        cardinality = "many to many"
    elif prop.one_to_one:
        cardinality = "1 : 1"
    else:
        cardinality = "n : 1"
    label = "" if is_key else f"{link_name} {cardinality}".strip()
    return Arrow(boxes[model.name], prop.name, boxes[prop.target.name], None, label=label, tooltip=cardinality)


def lineage(context: RequestContext) -> Row:
    """What a dataset or one of its columns is made from, to the left, and what it reaches, to the right."""
    dataset = context.params.get("dataset")
    if not dataset:
        steps = context.compiled.steps.values()
        names = [step.name for step in steps if not step.helper_for and TableName.parse(step.name).version is None]
        return {"datasets": sorted(names)}

    project_lineage = context.compiled.lineage
    columns = selected = find_columns(project_lineage, dataset)
    if column_name := context.params.get("column"):
        selected = find_columns(project_lineage, f"{dataset}.{column_name}")
    upstream = column_lineage(project_lineage, selected)
    downstream = column_impact(project_lineage, selected)

    start = [(column.table, column.name) for column in selected]
    edges: list[_Edge] = [*upstream.edges, *(edge for edge in downstream.edges if edge not in upstream.edges)]
    edges = _without_unread_views(edges, {table for table, _ in start})
    shown = edges if context.params.get("all") else _value_edges(edges, start)
    return {
        "dataset": columns[0].table if columns else dataset,
        "columns": [column.name for column in columns],
        "upstream": upstream,
        "downstream": downstream,
        "left_out": len(edges) - len(shown),
        "diagram": _lineage_diagram(context, shown, start),
    }


def _without_unread_views(edges: list[_Edge], start_tables: set[str]) -> list[_Edge]:
    """Leave out a source's history and a type's versions unless something is made from them. They would be clutter."""
    while True:
        read = start_tables | {edge["from"] for edge in edges if edge["from"] != edge["to"]}
        kept = [edge for edge in edges if edge["to"] in read or not _is_view(edge["to"])]
        if len(kept) == len(edges):
            return edges
        edges = kept


def _is_view(table: str) -> bool:
    parsed = TableName.parse(table)
    return parsed.namespace is Namespace.HISTORY or parsed.version is not None


def _value_edges(edges: list[_Edge], start: list[_Column]) -> list[_Edge]:
    """Return the edges along which values flow into or out of the start, leaving out filters, joins and groups."""
    flowing = [edge for edge in edges if edge["way"] == "value" and edge["from_column"] and edge["to_column"]]
    return _reachable(flowing, start, near="to", far="from") + _reachable(flowing, start, near="from", far="to")


def _reachable(edges: list[_Edge], start: list[_Column], *, near: str, far: str) -> list[_Edge]:
    """Return the edges that are reached by entering each at its `near` end and leaving it at its `far` end."""
    by_near_end = defaultdict(list)
    for edge in edges:
        by_near_end[_end(edge, near)].append(edge)
    reached = []
    waiting = list(start)
    while waiting:
        for edge in by_near_end.pop(waiting.pop(), []):
            reached.append(edge)
            waiting.append(_end(edge, far))
    return reached


def _end(edge: _Edge, end: str) -> _Column:
    return edge[end], edge[f"{end}_column"]


def _lineage_diagram(context: RequestContext, edges: list[_Edge], start: list[_Column]) -> Diagram:
    columns_by_table: dict[str, list[str]] = defaultdict(list)
    for table, name in (*start, *(_end(edge, end) for edge in edges for end in ("from", "to"))):
        columns_by_table[table].append(name)
    chosen = start[0] if len(start) == 1 else None
    boxes = {table: _table_box(context, table, names, chosen) for table, names in columns_by_table.items()}
    return Diagram(list(boxes.values()), [_lineage_arrow(edge, boxes) for edge in edges])


def _table_box(context: RequestContext, table: str, names: list[str], chosen: _Column | None) -> Box:
    """Return a box with some of a table's columns in the table's own order. An edge to a whole table has no name."""
    project_lineage = context.compiled.lineage
    table_order = [column.name for column in project_lineage.graph.columns(table)]
    shown = set(filter(None, names))
    lines = [
        Line(
            name,
            note=clip(", ".join(sorted(project_lineage.markings.of_column(table, name))), 20),
            href=address("/lineage", dataset=table, column=name, all=context.params.get("all")),
            style="chosen" if (table, name) == chosen else "",
        )
        for name in dict.fromkeys([*table_order, *names])
        if name in shown
    ]
    style = "type" if TableName.parse(table).is_ontology else ""
    return Box(table, lines, address("/lineage", dataset=table), style)


def _lineage_arrow(edge: _Edge, boxes: dict[str, Box]) -> Arrow:
    style = "" if edge["way"] == "value" else "indirect"
    tooltip = edge["way"]
    if not edge["sure"]:
        style += " unsure"
        tooltip += ", perhaps"
    return Arrow(boxes[edge["from"]], edge["from_column"], boxes[edge["to"]], edge["to_column"], style, tooltip=tooltip)
