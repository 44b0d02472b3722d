"""What FORGE's things are called in Dagster."""

import re
from collections.abc import Mapping

import dagster as dg

from forge_dagster.digest import digest
from forge_dagster.plan.outline import Node


def plain(name: str) -> str:
    """Dagster takes ASCII letters, digits and _ only. A digest keeps other names apart."""
    cleaned = re.sub(r"[^A-Za-z0-9_]", "_", name)
    return cleaned if cleaned == name else f"{cleaned}_{digest(name)[:4]}"


def asset_key(name: str) -> dg.AssetKey:
    return dg.AssetKey([plain(part) for part in name.split(".", 1)])


def check_keys(node: Node) -> list[dg.AssetCheckKey]:
    return [dg.AssetCheckKey(asset_key(node.name), check.name) for check in node.checks]


def code_version(code: Mapping[str, str]) -> str:
    return digest(sorted(code.items()))[:12]
