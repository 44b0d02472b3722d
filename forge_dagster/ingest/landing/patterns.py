"""The rules by which a source's `path` selects files: a glob, one file, or everything below a folder."""

import glob
import re
from fnmatch import fnmatchcase
from pathlib import Path

from forge_dagster.core.project_files import is_hidden

#: Downloads under way, and the bookkeeping files of Spark and Hadoop.
_NOT_DATA = re.compile(
    r"\.(tmp|part|partial|filepart|crdownload)$|(^|/)_(temporary/|SUCCESS$|(common_)?metadata$|started_|committed_)"
)


def natural_sort_key(path: str) -> tuple[list[str | int], str]:
    """Return the sort key that puts 2.csv before 10.csv."""
    parts = re.split(r"(\d+)", path.lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path


def is_deliverable(path: str) -> bool:
    """Return False for hidden and temporary files, which no wildcard selects."""
    return not is_hidden(path.rpartition("/")[2]) and not _NOT_DATA.search(path)


def ignore_extension_case(pattern: str) -> str:
    """Return a glob whose extension matches in any case: `*.csv` becomes `*.[cC][sS][vV]`."""

    def in_any_case(extension: re.Match[str]) -> str:
        return "".join(char if char == "." else f"[{char.lower()}{char.upper()}]" for char in extension[0])

    return re.sub(r"(\.[A-Za-z]+)+$", in_any_case, pattern)


def matching_files(root: Path, pattern: str) -> list[str]:
    """Return the files on this machine that a source's path selects, in natural order."""
    if Path(pattern).is_relative_to(root):
        pattern = Path(pattern).relative_to(root).as_posix()
    if (root / pattern).is_file():
        return [Path(pattern).as_posix()]
    if (root / pattern).is_dir():
        pattern = f"{glob.escape(pattern)}/**/*"
    matches = glob.iglob(ignore_extension_case(pattern), root_dir=root, recursive=True)  # noqa: PTH207
    files = {Path(match).as_posix() for match in matches if (root / match).is_file()}
    return sorted(filter(is_deliverable, files), key=natural_sort_key)


def path_matches(root: Path, pattern: str, path: str) -> bool:
    """Return whether a source's path would select a file, which need not exist. Case is ignored."""
    pattern_parts, path_parts = (Path(str(root / text).lower()).parts for text in (pattern, path))
    return _parts_match(pattern_parts, path_parts)


def _parts_match(pattern: tuple[str, ...], path: tuple[str, ...]) -> bool:
    if not pattern:
        # A pattern that ends at a folder selects everything below it.
        return True
    if not path:
        return False
    if pattern[0] == "**":
        return _parts_match(pattern[1:], path) or _parts_match(pattern, path[1:])
    first_matches = pattern[0] == path[0] or fnmatchcase(path[0], pattern[0])
    return first_matches and _parts_match(pattern[1:], path[1:])
