"""Where a dataset shows in Dagster and in the console, which link to each other."""

import re
from urllib.parse import quote, urlencode

from forge_dagster.core.digest import digest


def dagster_name(name: str) -> str:
    """Dagster takes ASCII letters, digits and _ only. A digest keeps other names apart."""
    cleaned = re.sub(r"[^A-Za-z0-9_]", "_", name)
    return cleaned if cleaned == name else f"{cleaned}_{digest(name)[:4]}"


def asset_path(dataset: str) -> list[str]:
    return [dagster_name(part) for part in dataset.split(".", 1)]


def console_path(dataset: str) -> str:
    if dataset.startswith("objects.") and "@" not in dataset:
        return f"/objects/{quote(dataset.removeprefix('objects.'))}"
    return f"/lineage?{urlencode({'dataset': dataset.removeprefix('raw.')})}"
