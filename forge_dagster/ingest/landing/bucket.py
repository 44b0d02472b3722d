"""Landing files on S3."""

import re
from contextlib import suppress
from pathlib import Path

from forge_dagster.core.caching import cached_property
from forge_dagster.core.digest import content_digest, digest
from forge_dagster.core.errors import ErrorCode, InvalidError, Location
from forge_dagster.core.project_files import CONFIG_FILE
from forge_dagster.ingest.landing.connector import Connector
from forge_dagster.ingest.landing.patterns import ignore_extension_case, is_deliverable
from forge_dagster.ingest.readers.formats import has_columns_at_its_ends
from forge_dagster.pipeline.landing_file import LandingFile
from forge_dagster.store.store import Store
from forge_dagster.store.warehouse.s3 import S3, S3Object

#: This many bytes from each end of a CSV or Parquet file are enough to tell its columns.
_BYTES_AT_EACH_END = 8 << 20


class BucketConnector(Connector):
    """Downloads files from S3. A path is an `s3://` address, or relative to the project's `landing` setting.

    The digest of each version of a file is recorded in the ledger, so that no machine has to read it a second time.
    """

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._landing_prefix = f"{store.settings.landing}/" if store.settings and store.settings.landing else ""
        self._unsaved_digests: dict[str, str] = {}

    def handles(self, path: str) -> bool:
        return path.startswith("s3://") or (bool(self._landing_prefix) and not Path(path).is_absolute())

    def list_files(self, pattern: str) -> list[LandingFile]:
        """Select files by the same rules as in a folder. No wildcard leads into a hidden folder."""
        from fsspec.utils import glob_translate

        prefix = self._prefix_for(pattern)
        pattern = pattern.removeprefix("./").rstrip("/")
        glob = ignore_extension_case(pattern)
        regex = re.compile(glob_translate(glob))
        # S3 can only list by prefix, which is the part before the first wildcard. A bucket's name is never cut.
        is_whole_bucket = re.fullmatch("s3://[^/]+", pattern)
        literal_start = f"{pattern}/" if is_whole_bucket else re.split(r"[*?\[]", glob)[0]
        literal_folder = literal_start[: literal_start.rfind("/") + 1]

        files = []
        for item in self._s3.list_objects(prefix + literal_start):
            path = item.url.removeprefix(prefix)
            is_selected = path == pattern or path.startswith(f"{pattern}/") or regex.match(path)
            is_hidden = any(part.startswith(".") for part in path.removeprefix(literal_folder).split("/"))
            if is_selected and is_deliverable(path) and not is_hidden:
                files.append(_landing_file(path, item))
        return files

    def find(self, path: str) -> LandingFile | None:
        item = self._s3.find(self._prefix_for(path) + path)
        return _landing_file(path, item) if item else None

    def fetch(self, file: LandingFile, header_only: bool) -> Path:
        assert isinstance(file.remote, S3Object)
        ends_only = header_only and file.remote.size > 2 * _BYTES_AT_EACH_END and has_columns_at_its_ends(file.path)
        target = self._store.downloads.path / digest(file.signature, ends_only)
        if not target.exists():
            self._s3.download(file.remote, target, _BYTES_AT_EACH_END if ends_only else None)
        return target

    def content_digest(self, file: LandingFile) -> str | None:
        assert isinstance(file.remote, S3Object)
        if file.signature not in self._digests:
            with suppress(FileNotFoundError), self._s3.open(file.remote) as content:
                self.remember_digest(file, content_digest(content))
        return self._digests.get(file.signature)

    def remember_digest(self, file: LandingFile, sha256: str) -> None:
        if file.signature not in self._digests:
            self._digests[file.signature] = sha256
            self._unsaved_digests[file.signature] = sha256

    def save_digests(self) -> None:
        self._store.ledger.record_landing_digests(self._unsaved_digests)
        self._unsaved_digests = {}

    @property
    def _s3(self) -> S3:
        if self._store.s3 is None:
            raise InvalidError(
                "A source's files are on S3.",
                Location(CONFIG_FILE),
                "Add s3: {endpoint: ..., region: ...}.",
                code=ErrorCode.INVALID_SETTING,
                fields={"setting": "s3"},
            )
        return self._store.s3

    @cached_property
    def _digests(self) -> dict[str, str]:
        """The digest for each signature."""
        return self._store.ledger.landing_digests()

    def _prefix_for(self, path: str) -> str:
        return "" if path.startswith("s3://") else self._landing_prefix


def _landing_file(path: str, item: S3Object) -> LandingFile:
    """Describe an object. It appears whole and its ETag changes with its content, so its signature is reliable."""
    modified_ns = int(item.modified.timestamp() * 1e9)
    return LandingFile(
        path,
        signature=digest(item.url, item.size, item.etag),
        signature_is_reliable=True,
        modified_ns=modified_ns,
        changed_ns=modified_ns,
        remote=item,
    )
