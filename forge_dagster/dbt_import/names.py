"""Gives each node that becomes a dataset its name and its folder in FORGE."""

import re
from pathlib import PurePosixPath

from forge_dagster.dbt_import.manifest import Manifest, Node
from forge_dagster.pipeline.table_registry import RESERVED

#: Where two nodes want the same name, the earlier kind gets it.
_FOLDERS = {"model": "", "seed": "seeds", "snapshot": "snapshots", "source": "sources", "test": "tests"}
#: Leaves room for a suffix and an extension within the usual limit of a file's name.
_MAX_LENGTH = 120


class Names:
    """The same manifest always gives the same names, so a comparison finds those of the import again."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._taken = set(RESERVED)
        self._names: dict[str, str] = {}
        for kind in _FOLDERS:
            for node in sorted(manifest.of_kind(kind), key=self._priority):
                if seed := manifest.seed_for(node) if kind == "source" else None:
                    self._names[node.unique_id] = self.of(seed)
                else:
                    self._names[node.unique_id] = self._claim(wanted_name(node), kind)
        self._snapshot_sources = {
            node.unique_id: self._claim(f"{self.of(node)}_rows", "source") for node in manifest.of_kind("snapshot")
        }

    def of(self, node: Node) -> str:
        return self._names[node.unique_id]

    def source_of(self, snapshot: Node) -> str:
        """Return the name for a source that exists only to give a snapshot its history."""
        return self._snapshot_sources[snapshot.unique_id]

    def folder_of(self, node: Node) -> PurePosixPath:
        """Return the folder under transforms/ that mirrors the node's own."""
        package = "" if node.package_name == self._manifest.project_name else node.package_name
        own = re.split(r"[/\\]", node.path)[:-1] if node.resource_type != "source" else []
        return PurePosixPath(*(_plain(part) for part in (package, _FOLDERS[node.resource_type], *own) if part))

    def _priority(self, node: Node) -> tuple[bool, str]:
        return node.package_name != self._manifest.project_name, node.unique_id

    def _claim(self, wanted: str, kind: str) -> str:
        name = stem = _plain(wanted)[:_MAX_LENGTH]
        number = 0
        while name.lower() in self._taken:
            number += 1
            name = f"{stem}_{kind}" if number == 1 else f"{stem}_{kind}_{number}"
        self._taken.add(name.lower())
        return name


def wanted_name(node: Node) -> str:
    if node.resource_type == "source":
        return f"{node.source_name}_{node.name}"
    return f"{node.name}_v{node.version}" if node.version else node.name


def _plain(name: str) -> str:
    return re.sub(r"[^\w -]", "_", name)
