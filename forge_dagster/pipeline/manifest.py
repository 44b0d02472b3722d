"""The manifest: the graph of steps with the digests of their code, but without the code itself.

It is enough to tell what is stale. It is cached beside the store, so a build with nothing to do compiles nothing.
"""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from forge_dagster.core.digest import digest, file_digest
from forge_dagster.core.errors import ErrorCode, InvalidError
from forge_dagster.core.project_files import project_files, read_cache, write_cache
from forge_dagster.core.table_names import find_dataset, is_private
from forge_dagster.core.wording import suggest
from forge_dagster.expectations.fingerprint import CheckNode
from forge_dagster.pipeline.today import today
from forge_dagster.version import __version__


@dataclass(frozen=True)
class Node:
    """What the manifest knows about one step. See `Step` for the fields that both have."""

    name: str
    kind: str
    tables: tuple[str, ...]
    inputs: tuple[str, ...]
    code: Mapping[str, str]
    checks: tuple[CheckNode, ...] = ()
    #: The nodes that must run first: those that write its inputs, and the tables that its checks refer to.
    after: tuple[str, ...] = ()
    helper: str | None = None
    helper_for: str | None = None
    #: For the step that takes a source's deliveries: the source's `path` and `settle`.
    landing_path: str | None = None
    settle_seconds: float | None = None
    #: Whether that step publishes an empty table until the source's first fetch.
    is_placeholder: bool = False
    tags: tuple[str, ...] = ()
    descriptions: Mapping[str, str] = field(default_factory=dict)

    @property
    def documentation(self) -> dict[str, Any] | None:
        """What its table's state keeps under `DOCUMENTATION_NOTE`. A change of that needs no build."""
        if not self.tags and not self.descriptions:
            return None
        return {"tags": list(self.tags), "columns": {name.lower(): text for name, text in self.descriptions.items()}}

    @property
    def dataset(self) -> str:
        """The dataset under which reports show this step."""
        return self.helper_for or self.name

    @property
    def takes_deliveries(self) -> bool:
        """Whether its input is landing files, and not other tables."""
        return self.landing_path is not None

    @property
    def is_private(self) -> bool:
        """Whether users can neither name nor read it, as with the records of an object type."""
        return is_private(self.name)

    @property
    def private_helper(self) -> str | None:
        """Its helper, if users cannot see that. This step then reports the helper's reasons and warnings as its own."""
        return self.helper if self.helper and is_private(self.helper) else None

    @classmethod
    def from_dict(cls, cached: Mapping[str, Any]) -> Self:
        values = {**cached, "checks": [CheckNode(**check) for check in cached["checks"]]}
        values |= {key: tuple(value) for key, value in values.items() if isinstance(value, list)}
        return cls(**values)


@dataclass(frozen=True)
class Manifest:
    """All nodes in the order of building. `files` has a digest of each file that they were compiled from."""

    nodes: Mapping[str, Node]
    files: Mapping[str, str]
    #: The date for which it was compiled, if anything uses `$today`.
    run_date: str | None = None

    def resolve_names(self, names: Iterable[str]) -> list[str]:
        """Return the nodes that a user means by these names, or raise for one that does not exist."""
        known = [node.name for node in self.nodes.values() if not node.is_private]
        resolved = []
        for name in names:
            if (match := find_dataset(name, known)) is None:
                raise InvalidError(
                    f'There is no dataset "{name}".',
                    hint=suggest(name, known),
                    code=ErrorCode.UNKNOWN_NAME,
                    fields={"dataset": name},
                )
            resolved.append(match)
        return resolved

    def with_records(self, names: Iterable[str]) -> set[str]:
        """Add the private steps that these read directly, since nobody can ask for those by name."""
        wanted = set(names)
        before = (self.nodes[other] for name in wanted for other in self.nodes[name].after)
        return wanted | {node.name for node in before if node.is_private}

    def with_upstream(self, names: Iterable[str]) -> set[str]:
        """Add everything that these depend on."""
        wanted = set(names)
        for node in reversed(list(self.nodes.values())):
            if node.name in wanted:
                wanted.update(node.after)
        return wanted

    def is_current(self, root: Path) -> bool:
        """Return whether the project's files, and the date if that matters, are those that this was compiled from."""
        if self.run_date and self.run_date != today().isoformat():
            return False
        return self.files == file_digests(root, {*self.files, *project_files(root)})

    def has_same_origin(self, other: "Manifest") -> bool:
        """Return whether both were compiled from the same files, for the same date."""
        return (self.files, self.run_date) == (other.files, other.run_date)

    def save(self, path: Path) -> None:
        nodes = [asdict(node) for node in self.nodes.values()]
        write_cache(path, {"tools": _tool_versions(), "files": self.files, "nodes": nodes, "run_date": self.run_date})

    @classmethod
    def load(cls, path: Path, root: Path) -> Self | None:
        """Return the cached manifest, unless a project file, FORGE or DuckDB has changed since it was saved."""
        cached = read_cache(path)
        if not cached or cached.get("tools") != _tool_versions():
            return None
        nodes = {node["name"]: Node.from_dict(node) for node in cached["nodes"]}
        manifest = cls(nodes, cached["files"], cached.get("run_date"))
        return manifest if manifest.is_current(root) else None


def file_digests(root: Path, files: Iterable[str]) -> dict[str, str]:
    """Return the digest of each file, or "" for one that does not exist."""
    return {file: file_digest(root / file) if (root / file).is_file() else "" for file in files}


def _tool_versions() -> str:
    """Return a digest that changes with FORGE or DuckDB. Importing DuckDB for its version would take too long."""
    duckdb = find_spec("duckdb")
    return digest(__version__, duckdb and duckdb.origin and Path(duckdb.origin).stat().st_mtime_ns)
