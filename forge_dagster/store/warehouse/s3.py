"""Reads and writes objects on an S3 server."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO

from forge_dagster.core.errors import OutageError
from forge_dagster.core.tables import new_id
from forge_dagster.store.warehouse.s3_client import MAX_ATTEMPTS, get_client

_BLOCK = 8 << 20


@dataclass(frozen=True)
class S3Object:
    url: str
    size: int
    etag: str
    modified: datetime


def _named(url: str) -> dict[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    return {"Bucket": bucket, "Key": key}


def _whole_or_nothing(body: Any) -> bytes:
    from botocore.exceptions import BotoCoreError
    from urllib3.exceptions import HTTPError

    try:
        return bytes(body.read())
    # botocore wraps only some of urllib3's errors, and not those of TLS.
    except (BotoCoreError, HTTPError):
        body.close()
        return b""


@dataclass(frozen=True)
class S3:
    """An object that is not there, or not in the version asked for, raises FileNotFoundError."""

    endpoint: str
    region: str
    #: As the setting `s3.credentials`.
    credentials: str = "keys"

    @contextmanager
    def _calling(self, url: str) -> Iterator[Any]:
        client = get_client(self.endpoint, self.region, self.credentials, url)
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield client
        except (ClientError, BotoCoreError, Boto3Error) as error:
            # A server's own words may repeat the request, with its token.
            answer = getattr(error, "response", None) or getattr(error.__context__, "response", None)
            code = answer["Error"].get("Code") if isinstance(answer, dict) else None
            if code in ("404", "NoSuchKey", "412", "PreconditionFailed"):
                raise FileNotFoundError(2, "No such object", url) from None
            message = f"answered {code}" if code else f"cannot be reached ({type(error).__name__})"
            hint = "Check the bucket's name, the keys and their rights." if code else "Check it, and try again."
            raise OutageError(f"The S3 server {self.endpoint} {message} for {url}.", hint=hint) from None

    def list_objects(self, prefix: str) -> Iterator[S3Object]:
        bucket, key = _named(prefix).values()
        with self._calling(prefix) as client:
            for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key):
                for each in (each for each in page.get("Contents", ()) if not each["Key"].endswith("/")):
                    yield S3Object(f"s3://{bucket}/{each['Key']}", each["Size"], each["ETag"], each["LastModified"])

    def find(self, url: str) -> S3Object | None:
        with suppress(FileNotFoundError), self._calling(url) as client:
            found = client.head_object(**_named(url))
            return S3Object(url, found["ContentLength"], found["ETag"], found["LastModified"])
        return None

    def require(self, url: str) -> S3Object:
        if found := self.find(url):
            return found
        raise FileNotFoundError(2, "No such object", url)

    def read(self, item: S3Object, start: int, end: int) -> bytes:
        """The bytes from `start` up to `end`. botocore retries a request, but not a body that breaks off."""
        length = min(end, item.size) - start
        if length <= 0:
            return b""
        for _ in range(MAX_ATTEMPTS):
            with self._calling(item.url) as client:
                answer = client.get_object(**_named(item.url), Range=f"bytes={start}-{end - 1}", IfMatch=item.etag)
            if len(content := _whole_or_nothing(answer["Body"])) == length:
                return content
        message = f"The S3 server {self.endpoint} sent {item.url} incompletely {MAX_ATTEMPTS} times."
        raise OutageError(message, hint="Check the server and the network, and try again.")

    def open(self, item: S3Object, ahead: int = _BLOCK) -> BinaryIO:
        """It reads at least `ahead` bytes at a time."""
        return io.BufferedReader(_Ranges(self, item), ahead)

    def download(self, item: S3Object, target: Path, ends: int | None = None) -> None:
        """With `ends`, only so many bytes from each end, and a hole between them."""
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(new_id())
        spans = [(0, ends), (max(item.size - ends, 0), item.size)] if ends else None
        with draft.open("wb") as file:
            for start, end in spans or ((start, start + _BLOCK) for start in range(0, item.size, _BLOCK)):
                file.seek(start)
                file.write(self.read(item, start, end))
        draft.replace(target)

    def upload(self, file: Path, url: str) -> None:
        with self._calling(url) as client:
            client.upload_file(str(file), **_named(url))

    def write(self, url: str, content: bytes) -> None:
        with self._calling(url) as client:
            client.put_object(**_named(url), Body=content)

    def copy(self, source: str, target: str) -> None:
        """The server makes the copy, so the bytes do not pass through this machine."""
        with self._calling(target) as client:
            client.copy(_named(source), **_named(target))

    def remove(self, urls: Iterable[str]) -> None:
        """One by one, since servers disagree on the checksum that removing many at once needs."""
        for url in urls:
            with suppress(FileNotFoundError), self._calling(url) as client:
                client.delete_object(**_named(url))


class _Ranges(io.RawIOBase):
    def __init__(self, s3: S3, item: S3Object) -> None:
        self._s3, self._item, self._position = s3, item, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._item.size)[whence]
        return self._position

    def readall(self) -> bytes:
        return self.read(max(self._item.size - self._position, 0)) or b""

    def readinto(self, buffer: Any) -> int:
        content = self._s3.read(self._item, self._position, self._position + len(buffer))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)
