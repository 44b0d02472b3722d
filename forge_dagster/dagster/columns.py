"""Describes a dataset's columns as asset metadata: their types, markings and lineage."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import dagster as dg

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.core.table_names import Namespace, TableName
from forge_dagster.dagster.names import asset_key
from forge_dagster.sql.column_lineage.edges import ROWS, Column, Edge

_LINEAGE_HEADER = ("column", "values from", "decided by", "markings")


def marking_tags(markings: Iterable[str]) -> dict[str, str]:
    return {f"marking/{marking}": "" for marking in sorted(markings)}


def column_metadata(compiled: CompiledProject, table: str, columns: Mapping[str, str]) -> dict[str, Any]:
    """Return a table's schema and column lineage as metadata.

    Dagster's open-source UI does not draw `dagster/column_lineage`, so the lineage is also given as a table.
    """
    lineage = compiled.lineage
    markings = {name: lineage.markings.of_column(table, name) for name in columns}
    # The sensor also reports datasets that are newer than the code which Dagster has loaded.
    step = compiled.steps.get(table)
    schema = [
        dg.TableColumn(name, type_, step.spec.description_of(name) if step else None, tags=marking_tags(markings[name]))
        for name, type_ in columns.items()
    ]
    metadata: dict[str, Any] = {"dagster/column_schema": dg.TableSchema(schema)}

    inputs = {name: lineage.graph.inputs_of(table, name) for name in (*columns, ROWS)}
    if any(inputs.values()):
        dependencies = {
            name: [_dependency(source) for source in sorted({e.source for e in inputs[name] if e.way == "value"})]
            for name in columns
        }
        metadata["dagster/column_lineage"] = dg.TableColumnLineage(dependencies)
        metadata["lineage"] = _lineage_table(inputs, markings)
    return metadata


def _dependency(column: Column) -> dg.TableColumnDep:
    """Return a column as Dagster refers to it. A history is no asset, so its source stands in for it."""
    table = TableName.parse(column.table)
    dataset = table.name if table.namespace is Namespace.HISTORY else column.table
    return dg.TableColumnDep(asset_key(dataset), column.name)


def _lineage_table(inputs: Mapping[str, set[Edge]], markings: Mapping[str, frozenset[str]]) -> dg.TableMetadataValue:
    records = []
    for name, edges in inputs.items():
        if name == ROWS and not edges:
            continue
        cells = (
            "(which rows)" if name == ROWS else name,
            _describe_edges([edge for edge in edges if edge.way == "value"]),
            _describe_edges([edge for edge in edges if edge.way != "value"]),
            ", ".join(sorted(markings.get(name, ()))),
        )
        records.append(dg.TableRecord(dict(zip(_LINEAGE_HEADER, cells, strict=True))))
    return dg.MetadataValue.table(records, dg.TableSchema([dg.TableColumn(name) for name in _LINEAGE_HEADER]))


def _describe_edges(edges: Collection[Edge]) -> str:
    """Return a text such as "people.id (join); may depend on people.town".

    A column that is certain in one way is not also listed as uncertain.
    """
    certain = [edge for edge in edges if edge.sure]
    uncertain = {edge.source for edge in edges} - {edge.source for edge in certain}
    parts = []
    if certain:
        labels = {str(edge.source) if edge.way == "value" else f"{edge.source} ({edge.way})" for edge in certain}
        parts.append(", ".join(sorted(labels)))
    if uncertain:
        parts.append(f"may depend on {', '.join(sorted(map(str, uncertain)))}")
    return "; ".join(parts)
