"""Landing files on S3. What each version holds is noted in the ledger, so no machine reads one a second time."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from forge_dagster.core.digest import content_digest, digest
from forge_dagster.core.errors import InvalidError, Location
from forge_dagster.core.project_files import CONFIG_FILE
from forge_dagster.pipeline.landing_file import LandingFile, ignore_extension_case, is_deliverable
from forge_dagster.store.store import Store
from forge_dagster.store.warehouse.s3 import S3, S3Object

#: So many bytes at each end of a text or Parquet file are enough to tell its columns.
_ENDS = 8 << 20


class BucketLanding:
    """A path is an address, or relative to the project's `landing`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._base = f"{store.settings.landing}/" if store.settings and store.settings.landing else ""
        self._learned: dict[str, str] = {}

    @property
    def _s3(self) -> S3:
        if self._store.s3 is None:
            raise InvalidError(
                "A source's files are on S3.", Location(CONFIG_FILE), "Add s3: {endpoint: ..., region: ...}."
            )
        return self._store.s3

    @cached_property
    def _digests(self) -> dict[str, str]:
        return self._store.ledger.landing_digests()

    def holds(self, path: str) -> bool:
        return path.startswith("s3://") or (bool(self._base) and not Path(path).is_absolute())

    def _base_of(self, path: str) -> str:
        return "" if path.startswith("s3://") else self._base

    def files(self, pattern: str) -> Iterator[LandingFile]:
        """As in a folder: a glob, a file or all below a folder, and no wildcard leads into a hidden folder."""
        from fsspec.utils import glob_translate

        base, pattern = self._base_of(pattern), pattern.removeprefix("./").rstrip("/")
        fixed = re.split(r"[*?\[]", ignore_extension_case(pattern))[0]
        fitting = re.compile(glob_translate(ignore_extension_case(pattern)))
        # A bucket's name is whole, whatever it ends with.
        fixed = f"{pattern}/" if re.fullmatch("s3://[^/]+", pattern) else fixed
        for item in self._s3.list_objects(base + fixed):
            path = item.url.removeprefix(base)
            is_named = path == pattern or path.startswith(f"{pattern}/") or fitting.match(path)
            if is_named and is_deliverable(path) and "/." not in f"/{path[fixed.rfind('/') + 1 :]}":
                yield _file(path, item)

    def find(self, path: str) -> LandingFile | None:
        item = self._s3.find(self._base_of(path) + path)
        return _file(path, item) if item else None

    def fetch(self, file: LandingFile, header_only: bool) -> Path:
        assert file.remote is not None
        in_part = (
            header_only and file.remote.size > 2 * _ENDS and file.path.lower().endswith((".csv", ".tsv", ".parquet"))
        )
        target = self._store.downloads.path / digest(file.signature, in_part)
        if not target.exists():
            self._s3.download(file.remote, target, _ENDS if in_part else None)
        return target

    def digest(self, file: LandingFile) -> str | None:
        assert file.remote is not None
        if file.signature not in self._digests:
            with suppress(FileNotFoundError), self._s3.open(file.remote) as content:
                self.remember(file, content_digest(content))
        return self._digests.get(file.signature)

    def remember(self, file: LandingFile, sha256: str) -> None:
        if file.signature not in self._digests:
            self._digests[file.signature] = self._learned[file.signature] = sha256

    def save(self) -> None:
        self._store.ledger.record_landing_digests(self._learned)
        self._learned = {}


def _file(path: str, item: S3Object) -> LandingFile:
    """An object appears whole, and its ETag changes with its content."""
    modified = int(item.modified.timestamp() * 1e9)
    return LandingFile(path, digest(item.url, item.size, item.etag), True, modified, modified, item)
