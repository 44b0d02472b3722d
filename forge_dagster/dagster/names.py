"""The keys and versions by which Dagster knows FORGE's datasets, checks and code."""

from collections.abc import Mapping

import dagster as dg

from forge_dagster.build.page_paths import asset_path
from forge_dagster.core.digest import digest
from forge_dagster.pipeline.manifest import Node
from forge_dagster.pipeline.today import TODAY_CODE


def asset_key(name: str) -> dg.AssetKey:
    return dg.AssetKey(asset_path(name))


def check_keys(node: Node) -> list[dg.AssetCheckKey]:
    return [dg.AssetCheckKey(asset_key(node.name), check.name) for check in node.checks]


def code_version(code: Mapping[str, str]) -> str:
    """Return one short digest for all parts of a step's code. The date of the run does not count as code here."""
    return digest(sorted(item for item in code.items() if item[0] != TODAY_CODE))[:12]
