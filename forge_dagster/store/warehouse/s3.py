"""Reads and writes objects on an S3 server, by URL.

boto3 does the requests, their retries, paging and multipart transfers. This module adds what it lacks:

- Errors are FORGE's, and never quote the server, whose reply may repeat a token.
- A read is tied to the version of the object that was listed, and is fetched again if it comes back short. boto3's
  `download_file` cannot be given an ETag or a range, and accepts a cut-off body that has no Content-Length.
"""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from forge_dagster.core.errors import OutageError
from forge_dagster.core.tables import new_id
from forge_dagster.store.warehouse.s3_client import MAX_ATTEMPTS, error_code, get_client

_BLOCK_SIZE = 8 << 20
#: The codes for an object that does not exist, or no longer has the ETag that was asked for.
_NOT_FOUND_CODES = ("404", "NoSuchKey", "412", "PreconditionFailed")


@dataclass(frozen=True)
class S3Object:
    """One version of an object."""

    url: str
    size: int
    etag: str
    modified: datetime


@dataclass(frozen=True)
class S3:
    """An S3 server, as the setting `s3` in forge.yaml describes it.

    An object that is missing, or has changed since it was looked up, raises FileNotFoundError. Any other failure of the
    server raises OutageError.
    """

    endpoint: str
    region: str
    credentials: str = "keys"

    def list_objects(self, prefix: str) -> Iterator[S3Object]:
        """Yield the objects whose URLs start with a prefix, without the markers that stand for folders."""
        bucket, key = _bucket_and_key(prefix).values()
        with self._client(prefix) as client:
            for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key):
                for item in page.get("Contents", ()):
                    if not item["Key"].endswith("/"):
                        yield S3Object(f"s3://{bucket}/{item['Key']}", item["Size"], item["ETag"], item["LastModified"])

    def require(self, url: str) -> S3Object:
        """Look up the current version of an object that must exist."""
        with self._client(url) as client:
            head = client.head_object(**_bucket_and_key(url))
        return S3Object(url, head["ContentLength"], head["ETag"], head["LastModified"])

    def find(self, url: str) -> S3Object | None:
        """Look up the current version of an object, or return None if there is none."""
        try:
            return self.require(url)
        except FileNotFoundError:
            return None

    def read(self, item: S3Object, start: int, end: int) -> bytes:
        """Return an object's bytes from `start` up to `end`, which is exclusive and may lie beyond the object."""
        length = min(end, item.size) - start
        if length <= 0:
            return b""
        request = {**_bucket_and_key(item.url), "Range": f"bytes={start}-{end - 1}", "IfMatch": item.etag}
        # botocore retries a request, but not a body that breaks off.
        for _ in range(MAX_ATTEMPTS):
            with self._client(item.url) as client:
                response = client.get_object(**request)
            content = _read_body(response["Body"])
            if len(content) == length:
                return content
        message = f"The S3 server {self.endpoint} sent {item.url} incompletely {MAX_ATTEMPTS} times."
        raise OutageError(message, hint="Check the server and the network, and try again.")

    def open(self, item: S3Object, read_ahead: int = _BLOCK_SIZE) -> BinaryIO:
        """Open an object as a seekable file. Each request fetches `read_ahead` bytes more than were asked for."""
        # Imported on use, since fsspec is slow to import.
        from forge_dagster.store.warehouse.s3_reader import RangeReader

        return RangeReader(item.url, item.size, partial(self.read, item), read_ahead)

    def download(self, item: S3Object, target: Path, ends: int | None = None) -> None:
        """Copy an object to a local file, which appears only once it is complete.

        With `ends`, only so many bytes are fetched from each end of the object, and a hole is left between them.
        """
        if ends:
            ranges = [(0, ends), (max(item.size - ends, 0), item.size)]
        else:
            ranges = [(start, start + _BLOCK_SIZE) for start in range(0, item.size, _BLOCK_SIZE)]
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = target.with_name(new_id())
        with temporary.open("wb") as file:
            for start, end in ranges:
                file.seek(start)
                file.write(self.read(item, start, end))
        temporary.replace(target)

    def upload(self, file: Path, url: str) -> None:
        with self._client(url) as client:
            client.upload_file(str(file), **_bucket_and_key(url))

    def write(self, url: str, content: bytes) -> None:
        with self._client(url) as client:
            client.put_object(**_bucket_and_key(url), Body=content)

    def copy(self, source: str, target: str) -> None:
        """Have the server copy an object, so that the bytes do not pass through this machine."""
        with self._client(target) as client:
            client.copy(_bucket_and_key(source), **_bucket_and_key(target))

    def remove(self, urls: Iterable[str]) -> None:
        """Delete objects one by one, since servers disagree on the checksum that a bulk delete needs."""
        for url in urls:
            with suppress(FileNotFoundError), self._client(url) as client:
                client.delete_object(**_bucket_and_key(url))

    @contextmanager
    def _client(self, url: str) -> Iterator[Any]:
        """Yield the boto3 client for requests about a URL, and translate the errors that they raise."""
        client = get_client(self.endpoint, self.region, self.credentials, url)
        # boto3 is optional. `get_client` has said so if it is missing.
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield client
        except (ClientError, BotoCoreError, Boto3Error) as error:
            # `upload_file` wraps the server's error in one of its own.
            code = error_code(error) or error_code(error.__context__)
            if code in _NOT_FOUND_CODES:
                raise FileNotFoundError(errno.ENOENT, "No such object", url) from None
            if code:
                problem, hint = f"answered {code}", "Check the bucket's name, the keys and their rights."
            else:
                problem, hint = f"cannot be reached ({type(error).__name__})", "Check it, and try again."
            raise OutageError(f"The S3 server {self.endpoint} {problem} for {url}.", hint=hint) from None


def _bucket_and_key(url: str) -> dict[str, str]:
    """Split an S3 URL into boto3's arguments. `urlsplit` would cut a key off at # or ?."""
    bucket, _, key = url.partition("://")[2].partition("/")
    return {"Bucket": bucket, "Key": key}


def _read_body(body: Any) -> bytes:
    """Read the body of a response. Returns no bytes if the connection breaks."""
    from botocore.exceptions import BotoCoreError
    from urllib3.exceptions import HTTPError

    try:
        return bytes(body.read())
    # botocore wraps only some of urllib3's errors, and not those of TLS.
    except (BotoCoreError, HTTPError):
        body.close()
        return b""
