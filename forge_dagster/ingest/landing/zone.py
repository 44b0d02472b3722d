"""Finds the landing files that a source has not loaded yet, without reading those that have not been touched."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from forge_dagster.core.wording import format_list
from forge_dagster.ingest.landing.bucket import BucketConnector
from forge_dagster.ingest.landing.connector import Connector
from forge_dagster.ingest.landing.fetched import FetchedConnector, is_fetched, replaced_by_full_fetch
from forge_dagster.ingest.landing.folder import FolderConnector
from forge_dagster.ingest.landing.patterns import natural_sort_key
from forge_dagster.pipeline.landing_file import LandingFile
from forge_dagster.pipeline.manifest import Manifest
from forge_dagster.store.records import Delivery
from forge_dagster.store.store import Store

#: The connectors for places other than this machine. The first that handles a path gets it, so one with a scheme of
#: its own belongs before the bucket, which may also take every relative path.
REMOTE_CONNECTORS: list[type[Connector]] = [FetchedConnector, BucketConnector]


class LandingZone:
    """The landing files of a project's sources, wherever they lie.

    `ignored_paths` holds, by source, a pattern whose files are never pending. A diff uses it to keep new data out of
    its comparison.
    """

    def __init__(self, store: Store, ignored_paths: Mapping[str, str]) -> None:
        self.root = store.root
        self._store = store
        self._ignored_paths = ignored_paths
        self._folder = FolderConnector(store)
        self._connectors = [*(connector(store) for connector in REMOTE_CONNECTORS), self._folder]
        #: By source, a sentence about what it waits for: files that are not finished, or its first fetch.
        self.waiting: dict[str, str] = {}

    def pending_by_node(
        self, manifest: Manifest, deliveries: Callable[[str], Iterable[Delivery]]
    ) -> dict[str, list[LandingFile]]:
        """Return the pending files of each node that takes deliveries. `deliveries` gives a source's so far."""
        pending = {}
        for name, node in manifest.nodes.items():
            if not node.landing_path:
                continue
            source, so_far = node.dataset, list(deliveries(node.dataset))
            pending[name] = self.pending(source, node.landing_path, node.settle_seconds, so_far)
            if is_fetched(node.landing_path) and (so_far or node.is_placeholder) and not self.files(node.landing_path):
                fact = "has the rows of its earlier declaration" if so_far else "is empty"
                self.waiting[source] = f"{source} {fact} until you run forge fetch"
        return pending

    def pending(
        self, source: str, pattern: str, settle_seconds: float | None, deliveries: Iterable[Delivery]
    ) -> list[LandingFile]:
        """Return the finished files whose content differs from the last accepted delivery under their path.

        A file is finished once it has not changed for `settle_seconds`, or without that, once nothing writes to it.
        """
        new_files = self._new_files(source, self.files(pattern), list(deliveries))
        if settle_seconds is None:
            unfinished = self._connector_for(pattern).still_being_written(new_files)
            reason = "is still being written"
        else:
            unfinished = _recently_changed(new_files, settle_seconds)
            reason = "has not settled yet"
        if unfinished:
            names = format_list(file.path for file in unfinished)
            self.waiting[source] = f"{names} {reason}, and is left for a later build"
        return [file for file in new_files if file not in unfinished]

    def files(self, pattern: str) -> list[LandingFile]:
        """Return all files that a source's path selects, in natural order."""
        return sorted(self._connector_for(pattern).list_files(pattern), key=lambda file: natural_sort_key(file.path))

    def has_had_rows(self, source: str, pattern: str) -> bool:
        """Return whether a source has any delivery, or a file that is to become one."""
        return bool(self.files(pattern) or self._store.ledger.deliveries(source))

    def find(self, path: str) -> LandingFile | None:
        return self._connector_for(path).find(path)

    def local_path(self, file: LandingFile, *, header_only: bool = False) -> Path:
        """Return where a file can be read on this machine, after fetching it if need be."""
        return self._connector_of(file).fetch(file, header_only)

    def is_unchanged(self, file: LandingFile) -> bool:
        """Return whether the bytes that were just read all belong to the version that was listed."""
        return self._connector_of(file).is_unchanged(file)

    def remember_digest(self, file: LandingFile, sha256: str) -> None:
        self._connector_of(file).remember_digest(file, sha256)

    def save_digests(self) -> None:
        for connector in self._connectors:
            connector.save_digests()

    def _new_files(
        self, source: str, files: Sequence[LandingFile], deliveries: Sequence[Delivery]
    ) -> list[LandingFile]:
        ignored = set()
        if source in self._ignored_paths:
            ignored = {file.path for file in self.files(self._ignored_paths[source])}
        # A refused fetch cannot be mended like a file, but a full one takes its place.
        ignored |= replaced_by_full_fetch(files) & {delivery.path for delivery in deliveries if not delivery.number}
        accepted = {delivery.path: delivery.sha256 for delivery in deliveries if delivery.number}

        def is_new(file: LandingFile) -> bool:
            return file.path not in accepted or self._connector_of(file).content_digest(file) != accepted[file.path]

        new_files = [file for file in files if file.path not in ignored and is_new(file)]
        self.save_digests()
        return new_files

    def _connector_for(self, path: str) -> Connector:
        return next(connector for connector in self._connectors if connector.handles(path))

    def _connector_of(self, file: LandingFile) -> Connector:
        return self._folder if file.remote is None else self._connector_for(file.path)


def _recently_changed(files: Sequence[LandingFile], seconds: float) -> list[LandingFile]:
    if not seconds:
        # With `settle: 0s` nothing waits, not even a file from a server whose clock is ahead.
        return []
    return [file for file in files if time.time_ns() - file.changed_ns < seconds * 1e9]
