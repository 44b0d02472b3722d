"""SQL that reads dates and times as people write them, such as `14.03.2024` and `Mar 14, 2024 9:30 PM`.

An argument named `text` is SQL for a text without outer spaces. DuckDB's parsers accept too much, so a regular
expression checks each text before they see it. A *local* time has no zone, and an *instant* is a TIMESTAMPTZ.
"""

import re

from forge_dagster.core.datatypes import INSTANT
from forge_dagster.core.quoting import literal

#: Excel's numbers for the days from 1927 to 2099. A smaller one may be a year, and a larger one a placeholder.
EXCEL_SERIALS = range(10_000, 73_051)

# Regular expressions
_DAY = r"\d{4}-\d\d-\d\d"
_YEAR_FROM_ONE = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_HOUR_AND_MINUTE = r"(?:[01]\d|2[0-3]):\d\d"
_SECONDS = r":\d\d(?:\.\d{1,6}0*)?"
_CLOCK = rf"[T ]{_HOUR_AND_MINUTE}(?:{_SECONDS})?"
_OFFSET_HOURS = r"(?:[01]\d|2[0-3])"
_OFFSET_MINUTES = r"[0-5]\d"
_ISO = rf"{_DAY}(?:{_CLOCK})?"
_ISO_WITH_OFFSET = rf"{_DAY}{_CLOCK} ?(?:Z|UTC|[-+]{_OFFSET_HOURS}(?::?{_OFFSET_MINUTES})?)"
_DAY_AND_MONTH_IN_ANY_ORDER = r"^(\d\d?)[/-](\d\d?)[/-]\d{4}"
_TIME_OF_DAY = r",? (\d\d?:\d\d.*)$"

#: The strptime formats that can be read in only one way. Nobody puts the month first between dots.
_UNAMBIGUOUS_FORMATS = (
    *("%d.%m.%Y", "%d. %m. %Y", "%Y/%m/%d", "%Y.%m.%d", "%Y-%m-%d"),
    *("%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%b %d %Y"),
    *("%d %B %Y", "%d-%B-%Y", "%B %d, %Y", "%B %d %Y"),
)
_TIME_FORMATS = ("%H:%M:%S", "%H:%M", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p")
#: The fewest and the most digits of each numeric strptime code.
_CODE_DIGITS = {
    "%Y": (4, 4),
    "%y": (2, 2),
    "%j": (1, 3),
    **dict.fromkeys(("%d", "%m", "%H", "%I", "%M", "%S"), (1, 2)),
}
#: A regular expression for each of the other codes.
_CODE_PATTERNS = {
    "%f": r"\d+",
    "%z": rf"(?:Z|[-+]{_OFFSET_HOURS}(?::?{_OFFSET_MINUTES}){{0,2}})",
    "%%": "%",
    **dict.fromkeys(("%a", "%A", "%b", "%B", "%p"), "[A-Za-z]+"),
}


def parse_datetime(
    text: str,
    type_: str,
    date_format: str | None,
    day_first: bool | None,
    zone: str | None,
    *,
    excel_serials: bool = False,
) -> str:
    """Return SQL for the text's value as a date, timestamp or instant, which is NULL if it is none.

    It tries each accepted spelling in turn:

        coalesce(if(regexp_full_match(t, '<ISO>'), TRY_CAST(t AS TIMESTAMP), NULL),
                 if(regexp_full_match(t, '<the formats>'), try_strptime(t, ['%d/%m/%Y', '%d.%m.%Y', ...]), NULL))

    `zone` converts between local times and instants. A date may only have the time 00:00.
    """
    local = _parse_local(text, date_format, day_first)
    if excel_serials:
        local = f"coalesce({_parse_excel_serial(text)}, {local})"
    instant = _parse_instant(text, date_format)
    if type_ == INSTANT:
        return f"coalesce({instant}, {local_to_instant(local, zone)})"
    timestamp = f"coalesce({local}, timezone({literal(zone or 'UTC')}, {instant}))"
    if type_ == "TIMESTAMP":
        return timestamp
    return _let(timestamp, "if(it::TIME = TIME '00:00', it::DATE, NULL)")


def fast_cast_pattern(type_: str, date_format: str | None, zone: str | None) -> str | None:
    """Return a regular expression for the texts that DuckDB's own cast reads correctly, if there are any."""
    if _looks_like_iso_but_is_not(date_format):
        return None
    day = rf"{_YEAR_FROM_ONE}-\d\d-\d\d"
    if type_ == "DATE":
        return day
    local = f"{day}(?:{_CLOCK})?"
    if type_ == "TIMESTAMP":
        return local
    clock = f"[T ]{_HOUR_AND_MINUTE}{_SECONDS}"
    # An offset can move an early date to before the year 1, so those are left to the full conversion.
    with_offset = rf"{day}{clock}(?:Z|\+00:00)|[1-9]\d{{3}}-\d\d-\d\d{clock}[-+]{_OFFSET_HOURS}:{_OFFSET_MINUTES}"
    return with_offset if zone else f"{local}|{with_offset}"


def local_to_instant(local: str, zone: str | None) -> str:
    """Return SQL for the instant of a local time. One that the clocks skip is NULL, and of two the later counts."""
    if zone is None:
        return f"CAST({local} AS TIMESTAMPTZ)"
    instant = f"timezone({literal(zone)}, it)"
    return _let(local, f"if(timezone({literal(zone)}, {instant}) = it, {instant}, NULL)")


def is_before_year_one(value: str) -> str:
    """Return the condition that a date or timestamp lies before the year 1.

    DuckDB reads the year 0000 as 1 BC, whereas files mean that the year is unknown.
    """
    return f"(isfinite({value}) AND {value} < '0001-01-01')"


def null_before_year_one(value: str) -> str:
    """Return SQL for the date or timestamp, which is NULL if that lies before the year 1."""
    return _let(value, f"if({is_before_year_one('it')}, NULL, it)")


def detect_day_first(text: str) -> str:
    """Return SQL that is true for `14/03/2024`, false for `03/14/2024`, and NULL where the text does not tell."""
    first, second = _first_two_numbers(text)
    return f"CASE WHEN ({first} > 12) <> ({second} > 12) THEN {first} > 12 END"


def is_ambiguous(text: str) -> str:
    """Return the condition that the text is one date with the day first, and another with the month first."""
    first, second = _first_two_numbers(text)
    has_year = f"NOT regexp_matches({text}, '^[0-9/-]+[/-]0000')"
    return f"({first} <> {second} AND greatest({first}, {second}) <= 12 AND {has_year})"


def has_offset(text: str) -> str:
    """Return the condition that the text is an ISO timestamp with an offset from UTC."""
    return f"regexp_full_match({text}, {literal(_ISO_WITH_OFFSET)})"


def is_excel_serial(text: str) -> str:
    """Return the condition that the text is one of `EXCEL_SERIALS`, perhaps with a fraction of a day."""
    in_range = f"TRY_CAST(left({text}, 5) AS INTEGER) BETWEEN {EXCEL_SERIALS[0]} AND {EXCEL_SERIALS[-1]}"
    return f"(regexp_full_match({text}, '\\d{{5}}([.,]\\d+)?') AND {in_range})"


def _first_two_numbers(text: str) -> list[str]:
    pattern = literal(_DAY_AND_MONTH_IN_ANY_ORDER)
    return [f"TRY_CAST(regexp_extract({text}, {pattern}, {group}) AS INTEGER)" for group in (1, 2)]


def _looks_like_iso_but_is_not(date_format: str | None) -> bool:
    """Return whether the format puts the day where ISO has the month. ISO dates are then not accepted beside it."""
    return date_format is not None and date_format.startswith("%Y-%d")


def _parse_excel_serial(text: str) -> str:
    """A fraction of a day is never exact. Up to nine places are rounded to the second, and more to the millisecond."""
    days = f"TRY_CAST(replace({text}, ',', '.') AS DOUBLE)"
    unit_ms = f"if(length({text}) > 15, 1, 1000)"
    since_epoch = f"to_milliseconds(TRY_CAST(round({days} * 86400000 / {unit_ms}) * {unit_ms} AS BIGINT))"
    return f"if({is_excel_serial(text)}, TIMESTAMP '1899-12-30' + {since_epoch}, NULL)"


def _parse_local(text: str, date_format: str | None, day_first: bool | None) -> str:
    """Return SQL for the timestamp of a text without an offset."""
    iso = _if_matches(text, _ISO, f"TRY_CAST({text} AS TIMESTAMP)")
    if date_format and "%z" in date_format:
        return iso
    if date_format:
        in_format = _parse_formats(text, (date_format,))
        return in_format if _looks_like_iso_but_is_not(date_format) else f"coalesce({in_format}, {iso})"

    with_slashes = "%m/%d/%Y" if day_first is False else "%d/%m/%Y"
    in_usual_format = _parse_formats(text, (with_slashes, *_UNAMBIGUOUS_FORMATS, with_slashes.replace("/", "-")))
    if day_first is None:
        in_usual_format = f"if({is_ambiguous(text)} IS TRUE, NULL, {in_usual_format})"
    compact = _if_matches(text, r"\d{8}", f"try_strptime({text}, '%Y%m%d')")
    return f"coalesce({iso}, {compact}, {in_usual_format})"


def _parse_instant(text: str, date_format: str | None) -> str:
    """Return SQL for the instant of a text with an offset."""
    # DuckDB wants a numeric offset with no space before it, and seconds.
    numeric_offset = f"regexp_replace(regexp_replace({text}, 'Z$|UTC$', '+00'), ' ([-+])', '\\1')"
    with_seconds = f"regexp_replace({numeric_offset}, '^(.{{16}})([-+])', '\\1:00\\2')"
    iso = f"if({has_offset(text)}, TRY_CAST({with_seconds} AS TIMESTAMPTZ), NULL)"
    if not date_format or "%z" not in date_format:
        return iso
    in_format = _if_matches(text, _format_pattern(date_format), f"try_strptime({text}, {literal(date_format)})")
    return f"coalesce({in_format}, {iso})"


def _parse_formats(text: str, formats: tuple[str, ...]) -> str:
    """Return SQL for a date in one of these formats. If they have no time of day, the text may add one."""
    value = f"try_strptime({text}, {literal(formats)})"
    pattern = "|".join(map(_format_pattern, formats))
    if "%M" not in formats[0]:
        pattern = f"(?:{pattern})(?:{_TIME_OF_DAY})?"
        day = f"try_strptime(regexp_replace({text}, {literal(_TIME_OF_DAY)}, ''), {literal(formats)})"
        time = f"try_strptime(regexp_extract({text}, {literal(_TIME_OF_DAY)}, 1), {literal(_TIME_FORMATS)})"
        value = f"if(contains({text}, ':'), {day}::DATE + {time}::TIME, {value})"
    return _if_matches(text, pattern, value)


def _format_pattern(date_format: str) -> str:
    """Return a regular expression that a text must match before strptime may read it in this format.

    DuckDB's strptime alone takes 24 for the year 0024, `epoch` and `infinity` in any format, and +99 for an offset.
    Numbers with nothing between them need all of their digits: in %Y%m%d, 2024111 could be in January or November.
    """
    parts = re.findall(r"%.|\s+|.", date_format.replace("%-", "%"))
    pattern = ""
    for before, part, after in zip(["", *parts], parts, [*parts[1:], ""], strict=False):
        if part in _CODE_DIGITS:
            fewest, most = _CODE_DIGITS[part]
            if before in _CODE_DIGITS or after in _CODE_DIGITS:
                fewest = most
            pattern += rf"\d{{{fewest},{most}}}"
        elif part.isspace():
            pattern += r"\s*"
        else:
            pattern += _CODE_PATTERNS.get(part, re.escape(part))
    return pattern + r"\s*"


def _if_matches(text: str, pattern: str, value: str) -> str:
    return f"if(regexp_full_match({text}, {literal(pattern)}), {value}, NULL)"


def _let(value: str, body: str) -> str:
    """Return SQL for the body with the value named `it`. Inside a CASE, DuckDB would compute each mention anew."""
    return f"list_transform([{value}], lambda it: {body})[1]"
