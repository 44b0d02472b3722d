"""Tells from a workbook's bytes, without parsing them, what its reader has to know."""

import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from forge_dagster.core.errors import Location
from forge_dagster.ingest.readers import limits
from forge_dagster.ingest.readers.compression import BLOCK_SIZE, first_bytes
from forge_dagster.ingest.readers.errors import UnreadableFileError

#: calamine takes up to about 100 bytes for each cell of a sheet's rectangle, and 3 for each byte of its XML.
_MAX_CELLS_IN_MEMORY, _MAX_XML_IN_MEMORY = 8_000_000, 256 << 20

#: What to look for in the XML of a sheet. Each pattern starts with fixed bytes, which are found many times faster.
_SHEET_PATTERNS = {
    "formula": re.compile(rb"<f[ />]|:f[ />]"),
    "negative number": re.compile(rb"v>-"),
    "long integer": re.compile(rb"v>-?\d{16,}<"),
    "entities": re.compile(rb"<!DOCTYPE"),
}
_END_OF_FORMULA = rb"(?:</(?:\w+:)?f>|<(?:\w+:)?f(?: [^>]*)?/>)"
#: The last condition passes over a formula at the end of a block, which the next block has again.
_FORMULA_WITHOUT_RESULT = re.compile(_END_OF_FORMULA + rb"\s*+(?!<(?:\w+:)?v>[^<])(?=.{9})", re.DOTALL)
#: calamine drops the outer spaces of a text that does not ask to keep them.
_UNPRESERVED_SPACE = re.compile(rb"t>(?:(?<=[<:]t>)\s|(?<=\s</t>))")
_DIMENSION = re.compile(rb'dimension ref="[A-Z\d]+:([A-Z]{1,3})(\d+)"')


@dataclass(frozen=True)
class WorkbookFacts:
    kind: Literal["xlsx", "xls", "ods"]
    # The rest is only known of xlsx.
    counts_from_1904: bool = False
    needs_openpyxl: bool = False
    has_formulas: bool = False
    #: Whether the program that wrote it says that the stored results of its formulas are only placeholders.
    is_uncalculated: bool = False
    has_negative_numbers: bool = False


def inspect_workbook(path: Path, label: str) -> WorkbookFacts:
    """Return the facts of a workbook. Raise for a zip file that is too large to unpack, or holds something else."""
    if first_bytes(path, 2) == b"\xd0\xcf":
        return WorkbookFacts("xls")
    with zipfile.ZipFile(path) as archive:
        limits.validate_unpacked_size(sum(each.file_size for each in archive.infolist()), path.stat().st_size, label)
        names = archive.namelist()
        if "xl/workbook.xml" in names:
            return _inspect_xlsx(archive)
        if "mimetype" in names and b"opendocument.spreadsheet" in archive.read("mimetype"):
            return WorkbookFacts("ods")
    message = "This is an archive or a document, but no xlsx, xls or ods workbook."
    raise UnreadableFileError(message, Location(label), "Unpack it, or save it as xlsx or CSV.")


def _inspect_xlsx(archive: zipfile.ZipFile) -> WorkbookFacts:
    workbook = archive.read("xl/workbook.xml")
    is_uncalculated = bool(re.search(rb'fullCalcOnLoad="(1|true)"', workbook))
    found: set[str] = set()
    for member in archive.infolist():
        if member.filename.startswith(("xl/worksheets/", "xl/sharedStrings")):
            found |= _search(archive, member)
    if "xl/styles.xml" in archive.namelist() and re.search(rb'formatCode="00+"', archive.read("xl/styles.xml")):
        found.add("leading zeros")
    return WorkbookFacts(
        "xlsx",
        counts_from_1904=bool(re.search(rb'date1904="(1|true)"', workbook)),
        needs_openpyxl=bool(found - {"formula", "negative number"}) or (is_uncalculated and "formula" in found),
        has_formulas="formula" in found,
        is_uncalculated=is_uncalculated,
        has_negative_numbers="negative number" in found,
    )


def _search(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> set[str]:
    """Return the names of the things that a sheet or the shared texts have."""
    found = set()
    with archive.open(member) as xml:
        text = xml.read(BLOCK_SIZE)
        if member.file_size > _MAX_XML_IN_MEMORY or _stated_cell_count(text[:4096]) > _MAX_CELLS_IN_MEMORY:
            found.add("large")
        while True:
            found |= {name for name, pattern in _SHEET_PATTERNS.items() if name not in found and pattern.search(text)}
            if "formula" in found and _FORMULA_WITHOUT_RESULT.search(text):
                found.add("formula without a result")
            if _UNPRESERVED_SPACE.search(text):
                found.add("outer spaces")
            if not (block := xml.read(BLOCK_SIZE)):
                return found
            text = text[-1024:] + block


def _stated_cell_count(xml: bytes) -> int:
    match = _DIMENSION.search(xml)
    if match is None:
        return 0
    columns = sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(match[1])))
    return int(columns * int(match[2]))
