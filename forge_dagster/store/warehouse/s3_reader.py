"""An S3 object as a seekable file."""

from collections.abc import Callable

from fsspec.spec import AbstractBufferedFile


class RangeReader(AbstractBufferedFile):  # type: ignore[misc]
    """A read-only file whose bytes come from `fetch(start, end)`. fsspec does the seeking and reading ahead."""

    def __init__(self, url: str, size: int, fetch: Callable[[int, int], bytes], read_ahead: int) -> None:
        self._fetch = fetch
        cache_type = "readahead" if read_ahead else "none"
        super().__init__(fs=None, path=url, block_size=read_ahead, cache_type=cache_type, size=size)
        # fsspec would otherwise ask a file system for these.
        self.details = {"name": url, "size": size}

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._fetch(start, end)
