"""The `read` settings of a source or lookup table, which say how its files are written."""

import codecs
import re
from typing import Annotated, Literal
from zoneinfo import ZoneInfo, available_timezones

from pydantic import AfterValidator, Field, field_validator

from forge_dagster.config.spec import Spec
from forge_dagster.core.wording import suggest


def _known_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f'"{name}" is not a time zone. {suggest(name, available_timezones())}') from None
    return name


EXCEL_DATE_FORMAT = "excel"


Zone = Annotated[str, AfterValidator(_known_zone)]


class ReadSettings(Spec):
    """How to read a file. FORGE works out what is left unset, and refuses what stays ambiguous."""

    encoding: str | None = None
    """A Python codec name, such as utf-8 or cp1252."""
    delimiter: str | None = None
    quote: Literal['"', "'", "none"] = '"'
    """What stands around a cell that holds the delimiter. With none, quotes are ordinary characters."""
    sheet: str | None = None
    """The sheet of a workbook."""
    header_line: int | None = Field(default=None, ge=1)
    """The line that holds the column names."""
    decimal: Literal[".", ","] | None = None
    date_format: str | None = None
    """A strptime format, such as %d.%m.%Y, or excel for its serial numbers."""
    timezone: Zone | None = None
    """The zone of times without an offset. UTC by default."""
    nulls: tuple[str, ...] = ()
    """Texts that mean NULL, besides the empty cell."""

    @property
    def date_pattern(self) -> str | None:
        return None if self.date_format == EXCEL_DATE_FORMAT else self.date_format

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
            return codecs.lookup(name).name
        except (LookupError, TypeError):
            hint = suggest(name, ["utf-8", "utf-16", "cp1252", "latin-1", "cp850"])
            raise ValueError(f'"{name}" is not an encoding. {hint}') from None

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, text: str) -> str:
        text = "\t" if text in ("tab", "\\t") else text
        if not text or len(text) != 1 or text in '"\r\n':
            raise ValueError('A delimiter is one character, such as ";", or the word tab.')
        return text

    @field_validator("date_format")
    @classmethod
    def _full_date(cls, text: str) -> str:
        if text != EXCEL_DATE_FORMAT and (
            not re.search("%[Yy]", text or "") or re.search("%[^aAbBdfHIjmMpSyYz%-]|%$", text)
        ):
            raise ValueError(f'"{text}" is not a date format. Use strptime codes, as in "%d.%m.%Y".')
        return text
