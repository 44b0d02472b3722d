"""A plan's steps as asset specs, and its expectations as check specs."""

import warnings
from collections.abc import Iterator

import dagster as dg

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.build.page_paths import console_path, dagster_name
from forge_dagster.core.table_names import iceberg_identifier
from forge_dagster.dagster.columns import column_metadata, marking_tags
from forge_dagster.dagster.names import asset_key, code_version
from forge_dagster.dagster.partitions import partitions_definition
from forge_dagster.pipeline.manifest import Manifest, Node
from forge_dagster.transforms.sql_step import SqlStep

_KINDS = {"sql": "duckdb", "python": "python", "lookup": "csv"}


def asset_inputs(manifest: Manifest, node: Node) -> Iterator[str]:
    """Records are no asset. Another type's show as that type, unless the two refer to each other."""
    for earlier in (manifest.nodes[name] for name in node.after):
        if set(earlier.tables).isdisjoint(node.inputs):
            continue
        if earlier.kind != "records":
            yield earlier.name
        elif earlier.dataset in node.after:
            yield earlier.dataset
        else:
            yield from asset_inputs(manifest, earlier)


def asset_spec(branch: str, compiled: CompiledProject, node: Node) -> dg.AssetSpec:
    """A data branch shows in the group's name."""
    step = compiled.steps[node.name]
    description = step.description or f"Declared in `{step.location}`."
    if isinstance(step, SqlStep):
        description += f"\n\n````sql\n{step.statement.text.strip()}\n````"
    with warnings.catch_warnings(action="ignore", category=dg.BetaWarning):
        link = dg.LocalFileCodeReference(
            file_path=str(compiled.folder / step.location.file), line_number=step.location.line or 1
        )
        links = dg.CodeReferencesMetadataValue(code_references=[link])
    return dg.AssetSpec(
        asset_key(node.name),
        deps=[asset_key(name) for name in dict.fromkeys(asset_inputs(compiled.manifest, node))],
        description=description,
        group_name="_on_".join(dagster_name(name) for name in (compiled.name or "forge", branch) if name),
        kinds={"iceberg", _KINDS.get(node.kind, "iceberg")},
        code_version=code_version(node.code),
        tags=marking_tags(compiled.lineage.markings.in_table(node.name).values()),
        skippable=True,
        partitions_def=partitions_definition(compiled, node.name),
        metadata={
            "dagster/table_name": ".".join(iceberg_identifier(node.name)),
            "console": dg.MetadataValue.url(compiled.config.urls.console + console_path(node.name)),
            **({"branch": branch} if branch else {}),
            **column_metadata(compiled, node.name, compiled.schemas[node.name].columns),
            "dagster/code_references": links,
        },
    )


def check_specs(compiled: CompiledProject, node: Node) -> list[dg.AssetCheckSpec]:
    return [
        dg.AssetCheckSpec(
            each.node.name,
            asset=asset_key(node.name),
            description=f"Expects {each.requirement}.",
            blocking=each.node.aborts,
        )
        for each in compiled.steps[node.name].expectations
    ]
