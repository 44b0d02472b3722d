"""What counts as a landing file, in a folder or a bucket."""

import re
from dataclasses import dataclass

from forge_dagster.core.project_files import is_hidden
from forge_dagster.store.warehouse.s3 import S3Object

#: Downloads under way, and the bookkeeping of Spark and Hadoop.
_UNFINISHED = re.compile(
    r"\.(tmp|part|partial|filepart|crdownload)$|(^|/)_(temporary/|SUCCESS$|(common_)?metadata$|started_|committed_)"
)


@dataclass(frozen=True)
class LandingFile:
    """`signature` changes whenever the content may have, once the file is `settled`."""

    path: str
    signature: str
    signature_is_reliable: bool
    modified_ns: int
    changed_ns: int
    remote: S3Object | None = None


def is_deliverable(path: str) -> bool:
    return not is_hidden(path.rpartition("/")[2]) and not _UNFINISHED.search(path)


def ignore_extension_case(pattern: str) -> str:
    """A glob whose extension matches in any case."""
    return re.sub(
        r"(\.[A-Za-z]+)+$", lambda end: re.sub("[A-Za-z]", lambda c: f"[{c[0].lower()}{c[0].upper()}]", end[0]), pattern
    )
