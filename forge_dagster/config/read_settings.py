"""The `read` settings of a source or lookup table, which say how its files are written."""

import codecs
import re
from typing import Annotated, Literal
from zoneinfo import ZoneInfo, available_timezones

from pydantic import AfterValidator, Field, field_validator

from forge_dagster.config.spec import Spec
from forge_dagster.core.wording import suggest

#: The `date_format` for dates that are written as Excel's serial numbers, such as 45365 for 14 March 2024.
EXCEL_DATE_FORMAT = "excel"


def _validate_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f'"{name}" is not a time zone. {suggest(name, available_timezones())}') from None
    return name


Zone = Annotated[str, AfterValidator(_validate_zone)]


class ReadSettings(Spec):
    """How to read a file. FORGE detects what is left unset, and refuses what stays ambiguous."""

    encoding: str | None = None
    """A Python codec name, such as utf-8 or cp1252."""
    delimiter: str | None = None
    """The character between the cells of a row, or the word tab."""
    quote: Literal['"', "'", "none"] = '"'
    """The character around a cell that holds the delimiter. With none, quotes are ordinary characters."""
    sheet: str | None = None
    """The sheet of a workbook."""
    header_line: int | None = Field(default=None, ge=1)
    """The line that holds the column names."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. The other of the two may then separate thousands."""
    date_format: str | None = None
    """A strptime format, such as %d.%m.%Y, or excel for its serial numbers."""
    timezone: Zone | None = None
    """The zone of times without an offset. UTC by default."""
    nulls: tuple[str, ...] = ()
    """Texts that mean NULL, besides the empty cell."""

    @property
    def date_pattern(self) -> str | None:
        """The `date_format`, if that is a strptime format."""
        return None if self.date_format == EXCEL_DATE_FORMAT else self.date_format

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, name: str) -> str:
        try:
            # Looking it up is not enough, since codecs such as base64 are not for text.
            "".encode(name)
            return codecs.lookup(name).name
        except (LookupError, TypeError):
            hint = suggest(name, ["utf-8", "utf-16", "cp1252", "latin-1", "cp850"])
            raise ValueError(f'"{name}" is not an encoding. {hint}') from None

    @field_validator("delimiter")
    @classmethod
    def _validate_delimiter(cls, text: str) -> str:
        text = "\t" if text in ("tab", "\\t") else text
        if not text or len(text) != 1 or text in '"\r\n':
            raise ValueError('A delimiter is one character, such as ";", or the word tab.')
        return text

    @field_validator("date_format")
    @classmethod
    def _validate_date_format(cls, text: str) -> str:
        if text == EXCEL_DATE_FORMAT:
            return text
        has_year = re.search("%[Yy]", text or "")
        has_unsupported_code = re.search("%[^aAbBdfHIjmMpSyYz%-]|%$", text or "")
        if not has_year or has_unsupported_code:
            raise ValueError(f'"{text}" is not a date format. Use strptime codes, as in "%d.%m.%Y".')
        return text
