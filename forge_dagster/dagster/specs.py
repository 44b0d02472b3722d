"""Describes a project's steps as asset specs, and its expectations as check specs."""

import re
import warnings
from collections.abc import Iterator
from typing import Any

import dagster as dg

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.build.page_paths import console_path, dagster_name
from forge_dagster.core.table_names import iceberg_identifier
from forge_dagster.dagster.columns import column_metadata, marking_tags
from forge_dagster.dagster.names import asset_key, code_version
from forge_dagster.dagster.partitions import partitioning_of, partitions_definition
from forge_dagster.pipeline.manifest import Manifest, Node
from forge_dagster.pipeline.step import Step
from forge_dagster.transforms.sql_step import SqlStep

#: The icon that Dagster shows beside Iceberg's, by the label of a step's kind.
_ICONS = {"sql": "duckdb", "python": "python", "lookup": "csv"}


def asset_spec(branch: str, compiled: CompiledProject, node: Node) -> dg.AssetSpec:
    """Return the asset for a step. `branch` is the data branch, which is empty for production."""
    step = compiled.steps[node.name]
    group = dagster_name(compiled.name or "forge")
    metadata: dict[str, Any] = {
        "dagster/table_name": ".".join(iceberg_identifier(node.name)),
        "console": dg.MetadataValue.url(compiled.config.urls.console + console_path(node.name)),
    }
    if step.spec.view:
        del metadata["dagster/table_name"]
    if branch:
        group += f"_on_{dagster_name(branch)}"
        metadata["branch"] = branch
    metadata |= column_metadata(compiled, node.name, compiled.schemas[node.name].columns)
    metadata["dagster/code_references"] = _code_references(compiled, step)
    if isinstance(step, SqlStep):
        metadata["sql"] = dg.MetadataValue.md(f"````sql\n{step.statement.written.text.strip()}\n````")
    if node.landing_path:
        metadata["path"] = node.landing_path
    partitioning = partitioning_of(compiled, node.name)
    marked_columns = compiled.lineage.markings.in_table(node.name)
    return dg.AssetSpec(
        asset_key(node.name),
        deps=[asset_key(name) for name in dict.fromkeys(asset_inputs(compiled.manifest, node))],
        description=_description(node, step),
        group_name=group,
        kinds={"view" if step.spec.view else "iceberg", _ICONS.get(node.kind, "iceberg")},
        code_version=code_version(node.code),
        tags=marking_tags(marking for markings in marked_columns.values() for marking in markings)
        | {_tag_key(tag): "" for tag in step.spec.tags},
        skippable=True,
        partitions_def=partitions_definition(partitioning) if partitioning else None,
        metadata=metadata,
    )


def check_specs(compiled: CompiledProject, node: Node) -> list[dg.AssetCheckSpec]:
    """Return an asset check for each expectation of a step. Those that abort a build are blocking."""
    return [
        dg.AssetCheckSpec(
            expectation.node.name,
            asset=asset_key(node.name),
            description=f"Expects {expectation.requirement}.",
            blocking=expectation.node.aborts,
        )
        for expectation in compiled.steps[node.name].expectations
    ]


def asset_inputs(manifest: Manifest, node: Node) -> Iterator[str]:
    """Yield the assets that a step reads.

    The records of an object type are private, and no asset. Those of a type that is built earlier appear as that type.
    A type's own records appear as their inputs, and so do those of two types that refer to each other, which would
    otherwise form a cycle.
    """
    for name in node.after:
        earlier = manifest.nodes[name]
        if set(earlier.tables).isdisjoint(node.inputs):
            # Only the step's checks refer to it.
            continue
        if not earlier.is_private:
            yield earlier.name
        elif earlier.dataset in node.after:
            yield earlier.dataset
        else:
            yield from asset_inputs(manifest, earlier)


def _tag_key(tag: str) -> str:
    """Return a tag in the characters and the length that Dagster allows."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", tag)[:63] or "_"


def _description(node: Node, step: Step) -> str:
    """Return the user's description, or one without Markdown, which Dagster's catalog would show as it is written."""
    if node.takes_deliveries:
        return f"Every accepted row that ever arrived for {node.dataset}, with its file and line."
    return step.description or f"Declared in {step.location}."


def _code_references(compiled: CompiledProject, step: Step) -> dg.CodeReferencesMetadataValue:
    """Return the link that opens a step's file in the user's editor."""
    path = compiled.folder / step.location.file
    with warnings.catch_warnings(action="ignore", category=dg.BetaWarning):
        link = dg.LocalFileCodeReference(file_path=str(path), line_number=step.location.line or 1)
        return dg.CodeReferencesMetadataValue(code_references=[link])
