"""The file formats that FORGE reads. A new format is one entry in `FORMATS` and a module with its reader.

This module names the readers without importing them. The landing zone needs it in every build, and a project without
workbooks should not pay for importing their libraries.
"""

import pkgutil
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class FileFormat:
    """How to recognise a format, and which function reads it."""

    #: `module:function` in this package. It takes the engine, a path and `OpenOptions`, and returns a `ParsedFile`.
    reader: str
    #: The endings of its files' names, in lower case and without `.gz`.
    suffixes: tuple[str, ...]
    #: A regular expression for the first bytes of its files. For text, these are UTF-8 without leading white space.
    signature: bytes | None = None
    #: Whether it is text. Its reader then gets the file in UTF-8, whatever the encoding was.
    is_text: bool = False
    #: Whether DuckDB opens the file itself, which it may only do inside the engine's own folders.
    is_read_by_duckdb: bool = False
    #: Whether the first and last few megabytes are enough to tell the columns of a large file.
    has_columns_at_its_ends: bool = False

    def load_reader(self) -> Any:
        return pkgutil.resolve_name(f"{__package__}.{self.reader}")


#: Any text that is in no other format is read as this one.
DELIMITED = FileFormat(
    "delimited:read_delimited", (".csv", ".tsv"), is_text=True, is_read_by_duckdb=True, has_columns_at_its_ends=True
)
JSON = FileFormat("json_file:read_json", (".json", ".jsonl", ".ndjson"), rb'[ \r\n\t\[]*\{"', is_text=True)

#: The first that fits a file reads it.
FORMATS = [
    FileFormat(
        "parquet:read_parquet", (".parquet", ".pq"), b"PAR1", is_read_by_duckdb=True, has_columns_at_its_ends=True
    ),
    FileFormat("workbook:read_workbook", (".xlsx", ".xlsm", ".xls", ".ods"), b"PK\x03\x04|\xd0\xcf\x11\xe0"),
    FileFormat("unsupported:refuse_markup", (), rb"(?i)<(!doctype|html|\?xml|table)", is_text=True),
    JSON,
    DELIMITED,
]


#: Many programs give this ending to a text file or a web page, so that Excel opens it.
_MISLEADING_SUFFIX = ".xls"


def suffix_of(name: str) -> str:
    """Return `.csv` for `Orders.CSV.gz`."""
    return Path(name.lower().removesuffix(".gz")).suffix


def find_format(name: str, first_bytes: bytes, *, is_text: bool) -> FileFormat | None:
    """Return the first binary or text format that a file's content or name points to."""
    suffix = suffix_of(name)
    for candidate in FORMATS:
        has_signature = candidate.signature is not None and re.match(candidate.signature, first_bytes)
        has_name = suffix in candidate.suffixes and suffix != _MISLEADING_SUFFIX
        if candidate.is_text == is_text and (has_signature or has_name):
            return candidate
    return None


def is_named_as_delimited(name: str) -> bool:
    """Return whether a file of this name is read as delimited text, unless its content points to another format."""
    suffix = suffix_of(name)
    return not any(suffix in known.suffixes for known in FORMATS if known is not DELIMITED)


def has_columns_at_its_ends(name: str) -> bool:
    """Return whether the two ends of a file of this name tell its columns. Those of a gzipped file never do."""
    return any(name.lower().endswith(known.suffixes) for known in FORMATS if known.has_columns_at_its_ends)
