"""The graph with its fingerprints, without the code. It is cached, so a project at rest is not compiled again."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, Self

from forge_dagster.digest import digest, file_digest
from forge_dagster.errors import InvalidError, suggest
from forge_dagster.plan.files import project_files, read_cache, write_cache
from forge_dagster.tables import find_dataset
from forge_dagster.version import __version__

Kind = Literal["raw", "source", "lookup", "sql", "python", "records", "object", "link", "version"]


@dataclass(frozen=True)
class CheckNode:
    """An expectation's fingerprint, the other table that it looks at, if any, and a digest of what its sample masks.

    `method` is set for a kind of check whose verdicts a release has corrected. Verdicts by another method do not stand.
    """

    name: str
    digest: str
    aborts: bool
    refers: str | None = None
    masks: str | None = None
    method: str | None = None


@dataclass(frozen=True)
class Node:
    """One step of the graph, named after the first table that it writes.

    `code` holds a digest for each thing that decides the result, under the words that a reason uses for it.
    `after` names the nodes that go first: those of its inputs, and of the tables that its checks refer to.
    A `helper` prepares the rows of the node that it `serves`, and reports show the two as one dataset.
    """

    name: str
    kind: Kind
    tables: tuple[str, ...]
    inputs: tuple[str, ...]
    code: Mapping[str, str]
    checks: tuple[CheckNode, ...] = ()
    after: tuple[str, ...] = ()
    landing: str | None = None
    helper: str | None = None
    serves: str | None = None
    settle: float | None = None

    @property
    def dataset(self) -> str:
        return self.serves or self.name


@dataclass(frozen=True)
class Outline:
    """Nodes in the order of building. `files` holds a digest of each file that they were compiled from."""

    nodes: Mapping[str, Node]
    files: Mapping[str, str]

    def named(self, names: Iterable[str]) -> list[str]:
        found, known = [], [node.name for node in self.nodes.values() if node.kind != "records"]
        for name in names:
            if (match := find_dataset(name, known)) is None:
                raise InvalidError(f'There is no dataset "{name}".', hint=suggest(name, known))
            found.append(match)
        return found

    def with_records(self, names: Iterable[str]) -> set[str]:
        """The records that objects are made from are no dataset of their own, so nobody can ask for them."""
        wanted = set(names)
        before = (self.nodes[other] for name in wanted for other in self.nodes[name].after)
        return wanted | {node.name for node in before if node.kind == "records"}

    def with_upstream(self, names: Iterable[str]) -> set[str]:
        wanted = set(names)
        for node in reversed(list(self.nodes.values())):
            if node.name in wanted:
                wanted.update(node.after)
        return wanted

    def is_current(self, root: Path) -> bool:
        return self.files == digests(root, {*self.files, *project_files(root)})

    def save(self, path: Path) -> None:
        write_cache(path, {"tools": _tools(), "files": self.files, "nodes": [asdict(n) for n in self.nodes.values()]})

    @classmethod
    def load(cls, path: Path, root: Path) -> Self | None:
        """The cached outline, if no file has changed since."""
        cached = read_cache(path)
        if not cached or cached.get("tools") != _tools():
            return None
        nodes = {}
        for node in cached["nodes"]:
            node["checks"] = [CheckNode(**check) for check in node["checks"]]
            nodes[node["name"]] = Node(**{**node, **{k: tuple(v) for k, v in node.items() if isinstance(v, list)}})
        outline = cls(nodes, cached["files"])
        return outline if outline.is_current(root) else None


def digests(root: Path, files: Iterable[str]) -> dict[str, str]:
    return {file: file_digest(root / file) if (root / file).is_file() else "" for file in files}


def _tools() -> str:
    duckdb = find_spec("duckdb")
    return digest(__version__, duckdb and duckdb.origin and Path(duckdb.origin).stat().st_mtime_ns)
