"""A plan's steps as asset specs, and its expectations as check specs."""

import warnings
from collections.abc import Iterator

import dagster as dg

from forge_dagster.compiler.plan import Plan
from forge_dagster.dagster.columns import column_metadata, marking_tags
from forge_dagster.dagster.names import asset_key, code_version
from forge_dagster.dagster.partitions import partitions_of
from forge_dagster.plan.outline import Node, Outline
from forge_dagster.plan.pages import console_path, plain
from forge_dagster.steps.sql import SqlStep
from forge_dagster.tables import qualified

_KINDS = {"sql": "duckdb", "python": "python", "lookup": "csv"}


def asset_inputs(outline: Outline, node: Node) -> Iterator[str]:
    """Records are no asset. Another type's show as that type, unless the two refer to each other."""
    for earlier in (outline.nodes[name] for name in node.after):
        if set(earlier.tables).isdisjoint(node.inputs):
            continue
        if earlier.kind != "records":
            yield earlier.name
        elif earlier.dataset in node.after:
            yield earlier.dataset
        else:
            yield from asset_inputs(outline, earlier)


def asset_spec(branch: str, plan: Plan, node: Node) -> dg.AssetSpec:
    """A data branch shows in the group's name."""
    step = plan.steps[node.name]
    description = step.description or f"Declared in `{step.place}`."
    if isinstance(step, SqlStep):
        description += f"\n\n````sql\n{step.statement.text.strip()}\n````"
    with warnings.catch_warnings(action="ignore", category=dg.BetaWarning):
        link = dg.LocalFileCodeReference(file_path=str(plan.folder / step.place.file), line_number=step.place.line or 1)
        links = dg.CodeReferencesMetadataValue(code_references=[link])
    return dg.AssetSpec(
        asset_key(node.name),
        deps=[asset_key(name) for name in dict.fromkeys(asset_inputs(plan.outline, node))],
        description=description,
        group_name="_on_".join(plain(name) for name in (plan.name or "forge", branch) if name),
        kinds={"iceberg", _KINDS.get(node.kind, "iceberg")},
        code_version=code_version(node.code),
        tags=marking_tags(plan.lineage.markings.in_table(node.name).values()),
        skippable=True,
        partitions_def=partitions_of(plan, node.name),
        metadata={
            "dagster/table_name": ".".join(qualified(node.name)),
            "console": dg.MetadataValue.url(plan.config.urls.console + console_path(node.name)),
            **({"branch": branch} if branch else {}),
            **column_metadata(plan, node.name, plan.shapes[node.name].columns),
            "dagster/code_references": links,
        },
    )


def check_specs(plan: Plan, node: Node) -> list[dg.AssetCheckSpec]:
    return [
        dg.AssetCheckSpec(
            each.node.name, asset=asset_key(node.name), description=f"Expects {each.says}.", blocking=each.node.aborts
        )
        for each in plan.steps[node.name].expectations
    ]
