"""The pages that draw the ontology, and the lineage and impact of a column."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from forge_dagster.console.context import RequestContext, Row
from forge_dagster.console.diagram import Arrow, Box, Diagram, Line
from forge_dagster.console.formatting import address, clip
from forge_dagster.core.table_names import Namespace, TableName
from forge_dagster.lineage.counts import counted_datasets
from forge_dagster.lineage.impact import column_impact, column_lineage, find_columns
from forge_dagster.ontology.model import PropertyDef, TypeModel
from forge_dagster.ontology.objects.step import ObjectStep
from forge_dagster.ontology.projection_steps import LinkStep
from forge_dagster.sql.column_lineage.edges import Column

#: An edge of a lineage report, with the keys `from`, `from_column`, `to`, `to_column`, `way` and `sure`.
_Edge = dict[str, Any]
#: A table and one of its columns.
_Column = tuple[str, str]
#: The way of an edge from a dataset to a column that counts its rows.
_COUNT = "rows counted"
#: With more types than this, a box shows only its references.
_MAX_DETAILED_TYPES = 6


def ontology(context: RequestContext) -> Row:
    """The types and links as the code declares them, built or not. With `focus`, one type and its neighbours."""
    all_steps = context.compiled.steps.values()
    steps = [step for step in all_steps if isinstance(step, ObjectStep) and context.policy.can_read_type(step.model)]
    link_names = {
        (step.via.table, column): TableName.parse(step.name).name
        for step in all_steps
        if isinstance(step, LinkStep)
        for column in step.via.columns
    }
    models = {step.model.name: step.model for step in steps}
    arrows = [
        _reference_arrow(model, prop, link_names.get((model.table, prop.name), ""))
        for model in models.values()
        for prop in model.slots
        if prop.target and prop.target.name in models
    ]
    shown = set(models)
    if (focus := context.params.get("focus")) in models:
        shown = _neighbourhood(focus, models, arrows)
    is_brief = len(shown) > _MAX_DETAILED_TYPES
    boxes = [
        _type_box(model, is_brief=is_brief and name != focus, is_focus=name == focus)
        for name, model in models.items()
        if name in shown
    ]
    return {
        "diagram": Diagram(boxes, [arrow for arrow in arrows if {arrow.source, arrow.target} <= shown]),
        "names": sorted(models),
        "steps": [step for step in steps if step.model.name in shown],
        "markings": context.compiled.lineage.markings,
    }


def _neighbourhood(name: str, models: Mapping[str, TypeModel], arrows: list[Arrow]) -> set[str]:
    """Return a type and those next to it. A many-to-many link is drawn as a box, so its other end counts too."""
    near = {name} | {end for a in arrows if name in (a.source, a.target) for end in (a.source, a.target)}
    return near | {arrow.target for arrow in arrows if arrow.source in near and models[arrow.source].is_link}


def _type_box(model: TypeModel, *, is_brief: bool, is_focus: bool) -> Box:
    """Return a type's box. A brief one has only the references, at which its arrows start."""
    lines = [
        Line(
            prop.name,
            note=prop.target.name if prop.target else prop.unit or prop.kind,
            href=address("/lineage", dataset=model.table, column=prop.name),
            style="key" if prop.name in model.keys else "",
        )
        for prop in model.slots
        if prop.target or not is_brief
    ]
    style = ("link" if model.is_link else "type") + (" focus" if is_focus else "")
    return Box(model.name, lines, address("/ontology", focus=model.name), style)


def _reference_arrow(model: TypeModel, prop: PropertyDef, link_name: str) -> Arrow:
    assert prop.target is not None
    is_key = prop.name in model.keys
    if model.is_link and is_key:
        cardinality = "many to many"
    elif prop.one_to_one:
        cardinality = "1 : 1"
    else:
        cardinality = "n : 1"
    label = f"{link_name} {cardinality}" if link_name else ""
    return Arrow(model.name, prop.name, prop.target.name, None, label=label, tooltip=cardinality)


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
    left_out = len(edges) - len(shown)
    counts = _count_edges(context, [*start, *(_end(edge, "from") for edge in shown if edge in upstream.edges)])
    shown = [*shown, *counts]
    start_table = start[0][0] if start else dataset
    step = context.compiled.steps.get(start_table)
    distances = _distances(shown, start_table)
    if steps_wanted := context.number("steps", 0):
        shown = [edge for edge in shown if max(distances[edge["from"]], distances[edge["to"]]) <= steps_wanted]
    return {
        "dataset": columns[0].table if columns else dataset,
        "columns": [column.name for column in columns],
        "description": step.description if step else "",
        "tags": [*step.spec.tags, *(["view"] if step.spec.view else [])] if step else [],
        "descriptions": [
            (each.name, text) for each in selected if step and (text := step.spec.description_of(each.name))
        ],
        "upstream": upstream,
        "downstream": downstream,
        "counted": sorted({edge["from"] for edge in counts}),
        "left_out": left_out,
        "farthest": max(distances.values()),
        "diagram": _lineage_diagram(context, shown, start),
    }


def _count_edges(context: RequestContext, columns: list[_Column]) -> list[_Edge]:
    """Return an edge into each of these columns that counts rows, from each dataset that gives those."""
    return [
        {"from": counted, "from_column": None, "to": table, "to_column": name, "way": _COUNT, "sure": True}
        for table, name in dict.fromkeys(columns)
        if name
        for counted in counted_datasets(context.engine, context.compiled.lineage, Column(table, name))
    ]


def _distances(edges: list[_Edge], start: str) -> dict[str, int]:
    """Return how many steps lie between one table and each of the others."""
    neighbours = defaultdict(set)
    for edge in edges:
        neighbours[edge["from"]].add(edge["to"])
        neighbours[edge["to"]].add(edge["from"])
    distances, waiting = defaultdict(int, {start: 0}), [start]
    for table in waiting:
        for other in neighbours[table] - distances.keys():
            distances[other] = distances[table] + 1
            waiting.append(other)
    return distances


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
    focus = start[0][0] if start else None
    boxes = [_table_box(context, table, names, chosen, table == focus) for table, names in columns_by_table.items()]
    return Diagram(boxes, [_lineage_arrow(edge) for edge in edges])


def _table_box(context: RequestContext, table: str, names: list[str], chosen: _Column | None, is_focus: bool) -> Box:
    """Return a box with some of a table's columns in the table's own order. An edge to a whole table has no name."""
    project_lineage = context.compiled.lineage
    table_order = [column.name for column in project_lineage.graph.columns(table)]
    shown = set(filter(None, names))
    lines = [
        Line(
            name,
            note=clip(", ".join(sorted(project_lineage.markings.of_column(table, name))), 20),
            href=address(
                "/lineage", dataset=table, column=name, all=context.params.get("all"), steps=context.params.get("steps")
            ),
            style="chosen" if (table, name) == chosen else "",
        )
        for name in dict.fromkeys([*table_order, *names])
        if name in shown
    ]
    style = ("type" if TableName.parse(table).is_ontology else "") + (" focus" if is_focus else "")
    return Box(table, lines, address("/lineage", dataset=table, steps=context.params.get("steps")), style)


def _lineage_arrow(edge: _Edge) -> Arrow:
    style = "" if edge["way"] in ("value", _COUNT) else "indirect"
    tooltip = edge["way"]
    if not edge["sure"]:
        style += " unsure"
        tooltip += ", perhaps"
    label = _COUNT if edge["way"] == _COUNT else ""
    return Arrow(edge["from"], edge["from_column"], edge["to"], edge["to_column"], style, label, tooltip)
