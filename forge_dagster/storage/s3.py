"""An S3 server. Endpoint, region and keys are all given, so the client looks nothing up elsewhere."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

from forge_dagster.errors import InvalidError, OutageError, needing_extra
from forge_dagster.tables import new_id

_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
_BLOCK = 8 << 20


@dataclass(frozen=True)
class S3Object:
    url: str
    size: int
    etag: str
    modified: datetime


@cache
def _client(endpoint: str, region: str, key: str, secret: str, token: str | None) -> Any:
    with needing_extra("s3", "S3"):
        import boto3
        from botocore.config import Config

    config = Config(
        connect_timeout=10,
        retries={"mode": "standard", "max_attempts": 3},
        max_pool_connections=32,
        # Not every server knows the checksums that came after MD5. The ledger holds its own.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    return boto3.Session(key, secret, token, region).client("s3", endpoint_url=endpoint, config=config)


def _named(url: str) -> dict[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


@dataclass(frozen=True)
class S3:
    """An object that is not there, or not in the version asked for, raises FileNotFoundError."""

    endpoint: str
    region: str

    @contextmanager
    def _calling(self, url: str) -> Iterator[Any]:
        for name in (name for name in _KEYS if not os.environ.get(name)):
            raise InvalidError(f"{url} needs keys, and {name} is not set.", hint="Set it in the environment.")
        keys = (os.environ[name].strip() for name in _KEYS)
        client = _client(self.endpoint, self.region, *keys, os.environ.get("AWS_SESSION_TOKEN") or None)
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
            what = f"answered {code}" if code else f"cannot be reached ({type(error).__name__})"
            hint = "Check the bucket's name, the keys and their rights." if code else "Check it, and try again."
            raise OutageError(f"The S3 server {self.endpoint} {what} for {url}.", hint=hint) from None

    def listing(self, prefix: str) -> Iterator[S3Object]:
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
        if start >= min(end, item.size):
            return b""
        with self._calling(item.url) as client:
            answer = client.get_object(**_named(item.url), Range=f"bytes={start}-{end - 1}", IfMatch=item.etag)
            return bytes(answer["Body"].read())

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
