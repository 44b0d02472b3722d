"""SQL that converts one value exactly, and gives NULL where it cannot."""

import re
from dataclasses import dataclass

from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.core import datatypes
from forge_dagster.core.datatypes import INSTANT, TEXT
from forge_dagster.core.errors import ForgeError
from forge_dagster.core.quoting import literal
from forge_dagster.sql.casts import dates, numbers

_TRUE, _FALSE = ["true", "t", "yes", "y", "1", "wahr", "ja"], ["false", "f", "no", "n", "0", "falsch", "nein"]
#: DuckDB would take 24:00, which Iceberg's time does not have and other readers turn into 00:00.
_TIME = r"([01]?\d|2[0-3]):\d\d(:\d\d(\.\d{1,6}0*)?)?"
_OUTER_SPACE = r"^[\s\pZ]+|[\s\pZ]+$"


@dataclass(frozen=True)
class Conventions:
    """How one file writes numbers and dates. None until a setting or one of its values settles it."""

    decimal: str | None = None
    day_first: bool | None = None
    #: Whether a date may be one of Excel's serial numbers.
    serial: bool | None = None


def trimmed_cell_sql(cell: str, held: str, settings: ReadSettings) -> str:
    """The cell as a conversion sees it: without outer spaces, and NULL if it stands for no value."""
    if held != TEXT:
        return cell
    text = f"regexp_replace({cell}, {literal(_OUTER_SPACE)}, '', 'g')"
    return f"if({text} IN {literal(['', *settings.nulls])}, NULL, {text})" if settings.nulls else f"nullif({text}, '')"


def convert_cell_sql(
    cell: str,
    held: str,
    type_: str,
    settings: ReadSettings,
    conventions: Conventions,
    strict: bool = False,
    any_year: bool = False,
) -> str:
    """The cell, of type `held`, as a value of `type_`. If it is `strict`, a value that does not convert is an error.

    Text or a time zone that gives a date before the year 1 does not convert, unless `any_year` is set.
    """
    text, plain = trimmed_cell_sql(cell, held, settings), None
    if held != TEXT:
        is_local = type_ == INSTANT and re.fullmatch("DATE|TIMESTAMP(_.?S)?", held)
        value = (
            dates.local_to_instant(exact_cast(cell, held, "TIMESTAMP"), settings.timezone)
            if is_local
            else exact_cast(cell, held, type_)
        )
    elif type_ == TEXT:
        return f"if(trim({cell}) IN {literal(settings.nulls)}, NULL, {cell})" if settings.nulls else cell
    elif datatypes.is_number(type_):
        plain, value = (
            numbers.fast_cast_pattern(type_, conventions.decimal),
            numbers.parse_number(text, type_, conventions.decimal),
        )
    elif type_ in datatypes.TIMES:
        plain = dates.fast_cast_pattern(type_, settings.date_pattern, settings.timezone)
        value = dates.parse_datetime(
            text, type_, settings.date_pattern, conventions.day_first, settings.timezone, bool(conventions.serial)
        )
    else:
        value = _other(text, type_)
    may_shift = type_ == INSTANT and held != INSTANT and settings.timezone
    if type_ in datatypes.TIMES and (held == TEXT or may_shift) and not any_year:
        value = dates.null_before_year_one(value)
    if strict:
        value = f"coalesce({value}, if({text} IS NULL, NULL, error('a value does not convert')))"
    if plain is None:
        return value
    # Wrapping the whole of this in the check would cost more than all of the conversion.
    nulls = f"WHEN {cell} IN {literal(settings.nulls)} THEN NULL " if settings.nulls else ""
    cast = (
        f"WHEN regexp_full_match({cell}, {literal(plain)}) THEN {'CAST' if strict else 'TRY_CAST'}({cell} AS {type_})"
    )
    return f"CASE WHEN {cell} IS NULL THEN NULL {nulls}{cast} ELSE {value} END"


def _other(text: str, type_: str) -> str:
    if type_ == "BOOLEAN":
        word = f"lower({text})"
        return f"CASE WHEN {word} IN {literal(_TRUE)} THEN true WHEN {word} IN {literal(_FALSE)} THEN false END"
    if type_ == "TIME":
        return f"if(regexp_full_match({text}, {literal(_TIME)}), TRY_CAST({text} AS TIME), NULL)"
    if datatypes.nested(type_)[0]:
        raise ForgeError(
            f"Text cannot be read as {type_}.", hint="Leave the column as text, and cast it in a transform."
        )
    return f"TRY_CAST({text} AS {type_})"


def exact_cast(value: str, held: str, type_: str) -> str:
    """A typed value in another type, or NULL if that would change it."""
    if type_ in (held, TEXT) or held == datatypes.UNTYPED:
        return f"CAST({value} AS {type_})"
    cast = f"TRY_CAST({value} AS {type_})"
    return f"if(TRY_CAST({cast} AS {held}) IS NOT DISTINCT FROM {value}, {cast}, NULL)"


def strict_cast(value: str, held: str, type_: str, column: str) -> str:
    """A typed value in another type, or an error if that would change it."""
    if held == type_:
        return value
    complaint = literal(f'" in column "{column}" does not fit {type_.lower()} exactly')
    refusal = f"error('\"' || {value}::TEXT || {complaint})"
    return f"CASE WHEN {value} IS NOT NULL THEN coalesce({exact_cast(value, held, type_)}, {refusal}) END"
