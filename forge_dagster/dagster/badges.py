"""Keeps Dagster's badges "Unsynced" and "Missing" in line with `forge status`.

Dagster calls an asset unsynced if the versions of its code and inputs differ from the tags of its latest event. That
can happen while the dataset is current: a link does not read the properties that an action changed, and a run may
have newer code than the graph. Such a dataset is reported again, with the same data version.
"""

import dagster as dg

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.dagster.names import asset_key, code_version
from forge_dagster.dagster.partitions import partitioning_of, present_partition
from forge_dagster.dagster.specs import asset_inputs
from forge_dagster.store.ledger.ledger import Head

#: The metadata of a partitioned asset's event that names the last period which Dagster has an event for.
SEEN_THROUGH = "forge/seen_through"

_CODE_VERSION = "dagster/code_version"
_INPUT_VERSION = "dagster/input_data_version"


def provenance_tags(loaded: CompiledProject, head: Head, name: str, *, is_current: bool) -> dict[str, str]:
    """Return the versions of a dataset's code and inputs. If it is current, they are those that Dagster expects."""
    node, published = loaded.manifest.nodes.get(name), head.in_force[name]
    tags = {_CODE_VERSION: code_version(node.code if node and is_current else published.code)}
    for table in asset_inputs(loaded.manifest, node) if node else ():
        if table not in head.states:
            continue
        read = head.states[table] if is_current else published.inputs.get(table, head.states[table])
        key = asset_key(table).to_user_string()
        tags[f"{_INPUT_VERSION}/{key}"] = read.version
        tags[f"dagster/input_event_pointer/{key}"] = "NULL"
    return tags


def has_wrong_badge(
    loaded: CompiledProject, head: Head, name: str, latest: dg.AssetMaterialization, *, is_current: bool
) -> bool:
    """Return whether, going by an asset's latest event, a period is missing or a current dataset is unsynced."""
    if partitioning := partitioning_of(loaded, name):
        # Dagster never calls a partitioned asset unsynced as a whole.
        seen_through = latest.metadata.get(SEEN_THROUGH)
        return seen_through is None or str(seen_through.value) < present_partition(partitioning)
    if not is_current or name not in loaded.manifest.nodes:
        return False
    expected = provenance_tags(loaded, head, name, is_current=True)
    return _compared_versions(loaded, expected) != _compared_versions(loaded, dict(latest.tags or {}))


def _compared_versions(loaded: CompiledProject, tags: dict[str, str]) -> dict[str, str]:
    """Return the tags that decide the badge. Dagster disregards the version of a partitioned input."""
    partitioned = (name for name in loaded.steps if partitioning_of(loaded, name))
    disregarded = {f"{_INPUT_VERSION}/{asset_key(name).to_user_string()}" for name in partitioned}
    versions = tags.keys() - disregarded
    return {tag: tags[tag] for tag in versions if tag.startswith((_CODE_VERSION, _INPUT_VERSION))}
