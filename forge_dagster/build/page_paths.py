"""The names and addresses of a dataset in Dagster and in the console, which link to each other."""

import re
from urllib.parse import quote, urlencode

from forge_dagster.core.digest import digest
from forge_dagster.core.table_names import TableName


def dagster_name(name: str) -> str:
    """Return a name that Dagster accepts: ASCII letters, digits and underscores.

    A name that had to be changed gets a short digest, so that different names stay different.
    """
    cleaned = re.sub(r"[^A-Za-z0-9_]", "_", name)
    return cleaned if cleaned == name else f"{cleaned}_{digest(name)[:4]}"


def asset_path(dataset: str) -> list[str]:
    """Return the parts of a dataset's asset key, such as ["objects", "Customer"]."""
    return [dagster_name(part) for part in dataset.split(".", 1)]


def console_path(dataset: str) -> str:
    """Return the console's page for a dataset: the objects of an object type, and the lineage of anything else."""
    table = TableName.parse(dataset)
    if table.is_object_type and table.version is None:
        return f"/objects/{quote(table.name)}"
    return f"/lineage?{urlencode({'dataset': table.name if table.is_raw else dataset})}"
