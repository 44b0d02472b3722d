"""Stable digests of values and files."""

import hashlib
import json
from pathlib import Path
from typing import BinaryIO


def digest(*values: object) -> str:
    """Equal for equal values, in every process. What JSON cannot hold counts by its repr."""
    return hashlib.sha256(json.dumps(values, default=repr).encode()).hexdigest()[:20]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return content_digest(file)


def content_digest(file: BinaryIO) -> str:
    hashed = hashlib.sha256()
    while block := file.read(1 << 20):
        hashed.update(block)
    return hashed.hexdigest()
