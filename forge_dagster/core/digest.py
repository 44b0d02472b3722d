"""Digests of values and files, which tell whether code or data has changed since a build.

Digests are stored. If the same project gave another digest after an upgrade, its tables would be rebuilt, and refused
records would lose their last accepted values. So what goes into a digest is part of the store's format. That includes
the English words in some of them. `tests/core/test_stored_forms.py` pins them.
"""

import hashlib
import json
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from typing import BinaryIO

#: The values that YAML can hold and JSON cannot. Their `repr` is Python's own, so no rename in FORGE can change it.
_YAML_SCALARS = (Decimal, date, datetime, bytes)


def digest(*values: object) -> str:
    """Return 20 hexadecimal digits that are the same for equal values, in every process and every release.

    Only plain data is accepted. An object must be turned into that first, in a form that names no Python class or field
    by reflection.
    """
    return hashlib.sha256(json.dumps(values, default=_scalar_text).encode()).hexdigest()[:20]


def _scalar_text(value: object) -> str:
    if type(value) not in _YAML_SCALARS:
        raise TypeError(f"A {type(value).__name__} cannot go into a digest. Pass plain data that describes it.")
    return repr(value)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return content_digest(file)


def content_digest(file: BinaryIO) -> str:
    hashed = hashlib.sha256()
    while block := file.read(1 << 20):
        hashed.update(block)
    return hashed.hexdigest()
