"""Finds the landing files that hold new content, without reading those that have not been touched."""

import glob
import re
import time
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from forge_dagster.core.digest import file_digest
from forge_dagster.core.project_files import read_cache, write_cache
from forge_dagster.core.wording import format_list
from forge_dagster.ingest.landing.bucket import BucketLanding
from forge_dagster.ingest.landing.open_files import files_open_for_writing
from forge_dagster.pipeline.landing_file import LandingFile, ignore_extension_case, is_deliverable
from forge_dagster.pipeline.manifest import Manifest
from forge_dagster.store.records import Delivery
from forge_dagster.store.store import Store


def natural_sort_key(path: str) -> tuple[list[str | int], str]:
    """The sort key that puts 2.csv before 10.csv."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path.lower()))], path


def matching_files(root: Path, pattern: str) -> list[str]:
    """The files that a source's path names, in natural order. An extension matches in any case."""
    if Path(pattern).is_relative_to(root):
        pattern = Path(pattern).relative_to(root).as_posix()
    if (root / pattern).is_file():
        return [Path(pattern).as_posix()]
    if (root / pattern).is_dir():
        pattern = f"{glob.escape(pattern)}/**/*"
    found = map(Path, glob.iglob(ignore_extension_case(pattern), root_dir=root, recursive=True))  # noqa: PTH207
    return sorted(
        filter(is_deliverable, {path.as_posix() for path in found if (root / path).is_file()}), key=natural_sort_key
    )


def path_matches(root: Path, pattern: str, path: str) -> bool:
    """Whether a source's path would name a file, which need not exist."""

    def parts(text: str) -> tuple[str, ...]:
        return Path(str(root / text).lower()).parts

    def rest_fits(wanted: tuple[str, ...], names: tuple[str, ...]) -> bool:
        if not wanted or not names:
            return not wanted
        if wanted[0] == "**":
            return rest_fits(wanted[1:], names) or rest_fits(wanted, names[1:])
        return (wanted[0] == names[0] or fnmatchcase(names[0], wanted[0])) and rest_fits(wanted[1:], names[1:])

    return rest_fits(parts(pattern), parts(path))


class LandingZone:
    """`closed` holds, by source, a path whose files are not pending."""

    def __init__(self, store: Store, closed: Mapping[str, str]) -> None:
        self.root = store.root
        self._closed = closed
        self._bucket = BucketLanding(store)
        self._cache = store.cache_folder / "landing.json"
        self._digests: dict[str, list[str]] = read_cache(self._cache) or {}
        self._learned = False
        #: By source, what `pending` has left out for now, in words.
        self.waiting: dict[str, str] = {}

    def pending(
        self, source: str, pattern: str, settle: float | None, deliveries: Iterable[Delivery]
    ) -> list[LandingFile]:
        """Finished files whose content is not that of their path's last accepted delivery.

        A file is finished once it has not changed for `settle` seconds, or without that once nothing writes to it.
        """
        left = {file.path for file in self.files(self._closed[source])} if source in self._closed else ()
        last = {delivery.path: delivery.sha256 for delivery in deliveries if delivery.number}
        files = (file for file in self.files(pattern) if file.path not in left)
        new = [file for file in files if file.path not in last or self._digest(file) != last[file.path]]
        self.save()
        if settle is None:
            writing = files_open_for_writing() if new else set()
            unfinished = [file for file in new if str((self.root / file.path).resolve()) in writing]
        else:
            unfinished = [file for file in new if settle and time.time_ns() - file.changed_ns < settle * 1e9]
        if unfinished:
            why = "is still being written" if settle is None else "has not settled yet"
            self.waiting[source] = (
                f"{format_list(file.path for file in unfinished)} {why}, and is left for a later build"
            )
        return [file for file in new if file not in unfinished]

    def pending_by_node(
        self, manifest: Manifest, deliveries: Callable[[str], Iterable[Delivery]]
    ) -> dict[str, list[LandingFile]]:
        """The pending files of each raw node."""
        return {
            name: self.pending(node.dataset, node.landing_path, node.settle_seconds, deliveries(node.dataset))
            for name, node in manifest.nodes.items()
            if node.landing_path
        }

    def files(self, pattern: str) -> list[LandingFile]:
        """Those that a source's path names, in natural order."""
        if self._bucket.holds(pattern):
            return sorted(self._bucket.files(pattern), key=lambda file: natural_sort_key(file.path))
        return list(filter(None, map(self.find, matching_files(self.root, pattern))))

    def local_path(self, file: LandingFile, header_only: bool = False) -> Path:
        """Where it can be read on this machine."""
        return self._bucket.fetch(file, header_only) if file.remote else self.root / file.path

    def is_unchanged(self, file: LandingFile) -> bool:
        """Whether what was read of it is all of one version. A bucket gives no other than the one that was listed."""
        return bool(file.remote) or ((after := self.find(file.path)) is not None and after.signature == file.signature)

    def find(self, path: str) -> LandingFile | None:
        if self._bucket.holds(path):
            return self._bucket.find(path)
        try:
            stat = (self.root / path).stat()
        except FileNotFoundError:
            return None
        # A second write within one tick of the file system's clock would leave the times as they are.
        tick = 20_000_000 if stat.st_ctime_ns % 10**9 else 2 * 10**9
        signature = f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}:{stat.st_ino}"
        return LandingFile(
            path, signature, time.time_ns() - stat.st_ctime_ns > tick, stat.st_mtime_ns, stat.st_ctime_ns
        )

    def remember(self, file: LandingFile, sha256: str) -> None:
        if file.remote:
            self._bucket.remember(file, sha256)
        elif file.signature_is_reliable:
            self._digests[file.path] = [file.signature, sha256]
            self._learned = True

    def save(self) -> None:
        self._bucket.save()
        if self._learned:
            write_cache(self._cache, self._digests)
            self._learned = False

    def _digest(self, file: LandingFile) -> str | None:
        if file.remote:
            return self._bucket.digest(file)
        signature, sha256 = self._digests.get(file.path, ("", ""))
        if signature != file.signature:
            try:
                sha256 = file_digest(self.root / file.path)
            except OSError:
                return None
            self.remember(file, sha256)
        return sha256
