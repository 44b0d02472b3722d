"""A dataset's columns as asset metadata: their types, markings and lineage."""

from collections.abc import Iterable, Mapping
from typing import Any

import dagster as dg

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.dagster.names import asset_key
from forge_dagster.sql.column_lineage.edges import ROWS, Edge

_HEADER = ("column", "values from", "decided by", "markings")


def marking_tags(markings: Iterable[Iterable[str]]) -> dict[str, str]:
    return {f"marking/{name}": "" for name in sorted({name for each in markings for name in each})}


def column_metadata(compiled: CompiledProject, table: str, columns: Mapping[str, str]) -> dict[str, Any]:
    """Dagster's open-source UI does not draw `dagster/column_lineage`, so the same is there as a table."""
    lineage = compiled.lineage
    markings = {name: lineage.markings.of_column(table, name) for name in columns}
    schema = [dg.TableColumn(name, type_, tags=marking_tags([markings[name]])) for name, type_ in columns.items()]
    metadata: dict[str, Any] = {"dagster/column_schema": dg.TableSchema(schema)}
    inputs = {name: lineage.graph.inputs_of(table, name) for name in (*columns, ROWS)}
    if not any(inputs.values()):
        return metadata
    flowing = {name: sorted({edge.source for edge in inputs[name] if edge.way == "value"}) for name in columns}
    deps = {
        name: [dg.TableColumnDep(asset_key(each.table.removeprefix("history.")), each.name) for each in sources]
        for name, sources in flowing.items()
    }
    rows = [
        (name or "(which rows)", _listed(edges, True), _listed(edges, False), ", ".join(sorted(markings.get(name, ()))))
        for name, edges in inputs.items()
        if name or edges
    ]
    records = [dg.TableRecord(dict(zip(_HEADER, row, strict=True))) for row in rows]
    shown = dg.MetadataValue.table(records, dg.TableSchema([dg.TableColumn(name) for name in _HEADER]))
    return metadata | {"dagster/column_lineage": dg.TableColumnLineage(deps), "lineage": shown}


def _listed(edges: Iterable[Edge], values: bool) -> str:
    """A column that is certain in one way is not listed as doubtful too."""
    chosen = [edge for edge in edges if (edge.way == "value") == values]
    certain = {edge.source for edge in chosen if edge.sure}
    names = sorted({f"{edge.source}" + f" ({edge.way})" * (not values) for edge in chosen if edge.sure})
    doubtful = sorted({str(edge.source) for edge in chosen if edge.source not in certain})
    return "; ".join(filter(None, [", ".join(names), f"may depend on {', '.join(doubtful)}" if doubtful else ""]))
