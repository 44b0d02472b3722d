"""Remembers the steps in which a build's process died, so that later builds run them last.

A step can take the whole process down, as when the system kills it for its memory. If it kept its place in the order,
no build would ever get to the datasets after it.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from forge_dagster.core.project_files import read_cache, write_cache
from forge_dagster.pipeline.manifest import Manifest, Node


class CrashLog:
    """A list of steps in a cache file. A step is added when it starts and taken out when it ends."""

    def __init__(self, cache: Path) -> None:
        self._file = cache / "unfinished-steps.json"
        #: The most recent crash comes last.
        self.steps: list[str] = read_cache(self._file) or []
        self._running: list[str] = []

    @contextmanager
    def watching(self, step: str) -> Iterator[None]:
        """List the step as unfinished until the block ends. If the process dies, it stays listed."""
        self.start(step)
        try:
            yield
        finally:
            self.finish(step)

    def start(self, step: str) -> None:
        self.steps = [name for name in self.steps if name != step]
        self._running.append(step)
        self._save()

    def finish(self, step: str) -> None:
        self._running = [name for name in self._running if name != step]
        self._save()

    def _save(self) -> None:
        if unfinished := [*self.steps, *self._running]:
            write_cache(self._file, unfinished)
        else:
            with suppress(OSError):
                self._file.unlink()

    def safest_first(self, nodes: list[Node], manifest: Manifest) -> list[Node]:
        """Move the steps that crashed to the end, together with all that depends on them."""
        rank = {name: number for number, name in enumerate(self.steps, 1)}
        for node in manifest.nodes.values():
            rank[node.name] = max(rank.get(name, 0) for name in (node.name, *node.after))
        return sorted(nodes, key=lambda node: rank[node.name])
