"""The `read` settings of a source or lookup table, which say how its files are written."""

import codecs
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo, available_timezones

from pydantic import (
    AfterValidator,
    Field,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from forge_dagster.config.spec import Spec
from forge_dagster.core.wording import suggest

#: The `date_format` for dates that are written as Excel's serial numbers, such as 45365 for 14 March 2024.
EXCEL_DATE_FORMAT = "excel"
#: The settings that the first release did not have.
_LATER_SETTINGS = ("header", "data_line", "skip_footer", "rows")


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
    header: bool = True
    """With false, the file has no header, and the declared columns name its cells in order."""
    data_line: int | None = Field(default=None, ge=1)
    """The line on which the rows start, if others lie between them and the header, such as units."""
    skip_footer: int | None = Field(default=None, ge=0)
    """How many lines at the end are no rows, such as a total. With 0, FORGE looks for no footer."""
    rows: str | None = Field(default=None, min_length=1)
    """Where in a JSON document the list of rows lies, such as data.items."""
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

    @property
    def quote_character(self) -> str | None:
        return None if self.quote == "none" else self.quote

    @property
    def first_line(self) -> int:
        """The line at which the settings say that the table starts, or else 1."""
        return (self.header_line if self.header else self.data_line) or 1

    @model_validator(mode="after")
    def _validate_lines(self) -> Self:
        if self.header_line and not self.header:
            raise ValueError("A file without a header has no header_line. Set data_line to the line of its first row.")
        if self.data_line and self.header and self.data_line <= (self.header_line or 1):
            raise ValueError("data_line must lie below the header. For a file without one, set header: false.")
        return self

    def columns_to_digest(self, columns: Mapping[str, str]) -> list[tuple[str, str]]:
        """Return the declared columns, sorted unless their order names the cells."""
        return sorted(columns.items()) if self.header else list(columns.items())

    @model_serializer(mode="wrap")
    def _without_unused_additions(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leave out the later settings that have their defaults, since digests are taken of the result."""
        unused = [name for name in _LATER_SETTINGS if getattr(self, name) == ReadSettings.model_fields[name].default]
        return {name: value for name, value in serialize(self).items() if name not in unused}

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
