"""The protocol of a kind of place that deliveries come from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from forge_dagster.pipeline.landing_file import LandingFile
from forge_dagster.store.store import Store


class Connector(ABC):
    """Lists the files in one kind of place, and brings them to this machine.

    Everything after that is the same for all connectors: archiving, reading, checking and withdrawing.
    """

    def __init__(self, store: Store) -> None:
        self._store = store

    @abstractmethod
    def handles(self, path: str) -> bool:
        """Return whether a source's `path`, or the path of one of its files, lies in this kind of place."""

    @abstractmethod
    def list_files(self, pattern: str) -> list[LandingFile]:
        """Return the files that a source's `path` selects, in any order. Every build calls this, so keep it cheap."""

    @abstractmethod
    def find(self, path: str) -> LandingFile | None:
        """Return the current version of one file, if it exists."""

    @abstractmethod
    def fetch(self, file: LandingFile, header_only: bool) -> Path:
        """Return where the file can be read on this machine. Raise FileNotFoundError if this version is gone.

        With `header_only`, only its columns are wanted, and a part of the file may do.
        """

    @abstractmethod
    def content_digest(self, file: LandingFile) -> str | None:
        """Return the SHA-256 of the bytes that `fetch` gives, or None if they cannot be read.

        Every build asks this for every file that it has seen before, so remember the answer for each signature.
        """

    def remember_digest(self, file: LandingFile, sha256: str) -> None:
        """Take note of a digest that a build has computed while it archived the file."""
        return

    def save_digests(self) -> None:
        """Store the digests that were noted, for later builds."""
        return

    def still_being_written(self, files: Sequence[LandingFile]) -> list[LandingFile]:
        """Return those of these files that are known to be incomplete."""
        return []

    def is_unchanged(self, file: LandingFile) -> bool:
        """Return whether the bytes that were just read all belong to the version that was listed."""
        return True
