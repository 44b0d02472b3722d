"""Dates and times as people write them. Every function returns SQL over trimmed text."""

import re

from forge_dagster.core.datatypes import INSTANT
from forge_dagster.core.quoting import literal

_DAY = r"\d{4}-\d\d-\d\d"
_YEAR_FROM_ONE = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_HOUR = r"(?:[01]\d|2[0-3]):\d\d"
_SECONDS = r":\d\d(?:\.\d{1,6}0*)?"
_CLOCK = rf"[T ]{_HOUR}(?:{_SECONDS})?"
_OFFSET_HOURS, _OFFSET_MINUTES = r"(?:[01]\d|2[0-3])", r"[0-5]\d"
_ISO = rf"{_DAY}(?:{_CLOCK})?"
_ISO_WITH_OFFSET = rf"{_DAY}{_CLOCK} ?(?:Z|UTC|[-+]{_OFFSET_HOURS}(?::?{_OFFSET_MINUTES})?)"
_TWO_WAYS = r"^(\d\d?)[/-](\d\d?)[/-]\d{4}"
_TIME_OF_DAY = r",? (\d\d?:\d\d.*)$"
#: Nobody puts the month first between dots.
_ONE_WAY = (
    *("%d.%m.%Y", "%d. %m. %Y", "%Y/%m/%d", "%Y.%m.%d", "%Y-%m-%d"),
    *(form.format(month) for month in ("%b", "%B") for form in ("%d {} %Y", "%d-{}-%Y", "{} %d, %Y", "{} %d %Y")),
)
#: Excel's days from 1927 to 2099. A shorter number may be a year, and a larger one is more likely a placeholder.
EXCEL_SERIALS = range(10_000, 73_051)
_TIMES = ("%H:%M:%S", "%H:%M", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p")
#: The fewest and the most digits of each numeric strptime code.
_DIGITS = {"%Y": (4, 4), "%y": (2, 2), "%j": (1, 3), **dict.fromkeys(("%d", "%m", "%H", "%I", "%M", "%S"), (1, 2))}
_OTHER_CODES = {
    "%f": r"\d+",
    "%z": rf"(?:Z|[-+]{_OFFSET_HOURS}(?::?{_OFFSET_MINUTES}){{0,2}})",
    "%%": "%",
    **dict.fromkeys(("%a", "%A", "%b", "%B", "%p"), "[A-Za-z]+"),
}


def fast_cast_pattern(type_: str, date_format: str | None, zone: str | None) -> str | None:
    """The values that a plain cast reads correctly, which is many times faster."""
    if (date_format or "").startswith("%Y-%d"):
        return None
    day = rf"{_YEAR_FROM_ONE}-\d\d-\d\d"
    local, clock = f"{day}(?:{_CLOCK})?", f"[T ]{_HOUR}{_SECONDS}"
    # An offset can move an early date to before the year 1, so those are left to the full conversion.
    with_offset = rf"{day}{clock}(?:Z|\+00:00)|[1-9]\d{{3}}-\d\d-\d\d{clock}[-+]{_OFFSET_HOURS}:{_OFFSET_MINUTES}"
    return {"DATE": day, "TIMESTAMP": local, INSTANT: with_offset if zone else f"{local}|{with_offset}"}[type_]


def is_before_year_one(value: str) -> str:
    """Takes a date or timestamp. DuckDB reads the year 0000 as 1 BC, where files mean that the year is unknown."""
    return f"(isfinite({value}) AND {value} < '0001-01-01')"


def null_before_year_one(value: str) -> str:
    """The date or timestamp, or NULL if it lies before the year 1."""
    return _once(value, f"if({is_before_year_one('it')}, NULL, it)")


def _parts(text: str) -> list[str]:
    return [f"TRY_CAST(regexp_extract({text}, {literal(_TWO_WAYS)}, {group}) AS INTEGER)" for group in (1, 2)]


def detect_day_first(text: str) -> str:
    """Whether the day comes first, if the text is a date that only one order fits."""
    first, second = _parts(text)
    return f"CASE WHEN ({first} > 12) <> ({second} > 12) THEN {first} > 12 END"


def is_ambiguous(text: str) -> str:
    """Whether the text is one date with the day first and another with the month first."""
    first, second = _parts(text)
    has_year = f"NOT regexp_matches({text}, '^[0-9/-]+[/-]0000')"
    return f"({first} <> {second} AND greatest({first}, {second}) <= 12 AND {has_year})"


def has_offset(text: str) -> str:
    return f"regexp_full_match({text}, {literal(_ISO_WITH_OFFSET)})"


def is_excel_serial(text: str) -> str:
    in_range = f"TRY_CAST(left({text}, 5) AS INTEGER) BETWEEN {EXCEL_SERIALS[0]} AND {EXCEL_SERIALS[-1]}"
    return f"(regexp_full_match({text}, '\\d{{5}}([.,]\\d+)?') AND {in_range})"


def _from_serial(text: str) -> str:
    """A fraction of a day is never exact. With up to nine places it is taken to the second, else to the millisecond."""
    days, unit = f"TRY_CAST(replace({text}, ',', '.') AS DOUBLE)", f"if(length({text}) > 15, 1, 1000)"
    since = f"to_milliseconds(TRY_CAST(round({days} * 86400000 / {unit}) * {unit} AS BIGINT))"
    return f"if({is_excel_serial(text)}, TIMESTAMP '1899-12-30' + {since}, NULL)"


def parse_datetime(
    text: str, type_: str, date_format: str | None, day_first: bool | None, zone: str | None, serial: bool = False
) -> str:
    """The exact date, timestamp or instant, or NULL. With `serial`, Excel's numbers count as local times."""
    local, instant = _local(text, date_format, day_first), _instant(text, date_format)
    local = f"coalesce({_from_serial(text)}, {local})" if serial else local
    if type_ == INSTANT:
        return f"coalesce({instant}, {local_to_instant(local, zone)})"
    wall = f"coalesce({local}, timezone({literal(zone or 'UTC')}, {instant}))"
    return wall if type_ == "TIMESTAMP" else _once(wall, "if(it::TIME = TIME '00:00', it::DATE, NULL)")


def local_to_instant(local: str, zone: str | None) -> str:
    """The instant of a local time. One that the clocks skip is NULL; one that occurs twice is the later."""
    if zone is None:
        return f"CAST({local} AS TIMESTAMPTZ)"
    instant = f"timezone({literal(zone)}, it)"
    return _once(local, f"if(timezone({literal(zone)}, {instant}) = it, {instant}, NULL)")


def _once(value: str, body: str) -> str:
    """The body with the value as `it`. Inside a CASE, DuckDB would compute a repeated value each time."""
    return f"list_transform([{value}], lambda it: {body})[1]"


def _local(text: str, date_format: str | None, day_first: bool | None) -> str:
    iso = _if_matches(text, _ISO, f"TRY_CAST({text} AS TIMESTAMP)")
    if date_format and "%z" in date_format:
        return iso
    if date_format:
        given = _parsed(text, (date_format,))
        return given if date_format.startswith("%Y-%d") else f"coalesce({given}, {iso})"
    order = "%m{0}%d{0}%Y" if day_first is False else "%d{0}%m{0}%Y"
    spelt = _parsed(text, (order.format("/"), *_ONE_WAY, order.format("-")))
    if day_first is None:
        spelt = f"if({is_ambiguous(text)} IS TRUE, NULL, {spelt})"
    compact = _if_matches(text, r"\d{8}", f"try_strptime({text}, '%Y%m%d')")
    return f"coalesce({iso}, {compact}, {spelt})"


def _parsed(text: str, formats: tuple[str, ...]) -> str:
    """A date in one of these formats, perhaps followed by a time of day."""
    parsed = f"try_strptime({text}, {literal(formats)})"
    shape = "|".join(map(_shape, formats))
    if "%M" not in formats[0]:
        shape = f"(?:{shape})(?:{_TIME_OF_DAY})?"
        day = f"try_strptime(regexp_replace({text}, {literal(_TIME_OF_DAY)}, ''), {literal(formats)})"
        time = f"try_strptime(regexp_extract({text}, {literal(_TIME_OF_DAY)}, 1), {literal(_TIMES)})"
        parsed = f"if(contains({text}, ':'), {day}::DATE + {time}::TIME, {parsed})"
    return _if_matches(text, shape, parsed)


def _shape(date_format: str) -> str:
    """A regular expression that a text must match before strptime may read it in this format.

    DuckDB's strptime alone takes 24 for the year 0024, `epoch` and `infinity` in any format, and +99 for an offset.
    Numbers with nothing between them need all of their digits: in %Y%m%d, 2024111 could be in January or November.
    """
    parts = re.findall(r"%.|\s+|.", date_format.replace("%-", "%"))
    shape = ""
    for before, part, after in zip(["", *parts], parts, [*parts[1:], ""], strict=False):
        if part in _DIGITS:
            fewest, most = _DIGITS[part]
            touches_number = before in _DIGITS or after in _DIGITS
            shape += rf"\d{{{most if touches_number else fewest},{most}}}"
        elif part.isspace():
            shape += r"\s*"
        else:
            shape += _OTHER_CODES.get(part, re.escape(part))
    return shape + r"\s*"


def _if_matches(text: str, pattern: str, value: str) -> str:
    return f"if(regexp_full_match({text}, {literal(pattern)}), {value}, NULL)"


def _instant(text: str, date_format: str | None) -> str:
    offset = f"regexp_replace(regexp_replace({text}, 'Z$|UTC$', '+00'), ' ([-+])', '\\1')"
    with_seconds = f"regexp_replace({offset}, '^(.{{16}})([-+])', '\\1:00\\2')"
    iso = f"if({has_offset(text)}, TRY_CAST({with_seconds} AS TIMESTAMPTZ), NULL)"
    if not date_format or "%z" not in date_format:
        return iso
    given = _if_matches(text, _shape(date_format), f"try_strptime({text}, {literal(date_format)})")
    return f"coalesce({given}, {iso})"
