"""SQL that converts one value exactly, and gives NULL where it cannot."""

import re
from dataclasses import dataclass

from forge_dagster import datatypes
from forge_dagster.datatypes import INSTANT, TEXT
from forge_dagster.errors import ForgeError
from forge_dagster.quoting import literal
from forge_dagster.readers import dates, numbers
from forge_dagster.specs.config import ReadSettings

_TRUE, _FALSE = ["true", "t", "yes", "y", "1", "wahr", "ja"], ["false", "f", "no", "n", "0", "falsch", "nein"]
_TIME = r"\d\d?:\d\d(:\d\d(\.\d{1,6}0*)?)?"
_OUTER_SPACE = r"^[\s\pZ]+|[\s\pZ]+$"


@dataclass(frozen=True)
class Conventions:
    """How one file writes numbers and dates. None until a setting or one of its values settles it."""

    decimal: str | None = None
    day_first: bool | None = None


def present(cell: str, held: str, settings: ReadSettings) -> str:
    """The cell as a conversion sees it: without outer spaces, and NULL if it stands for no value."""
    if held != TEXT:
        return cell
    text = f"regexp_replace({cell}, {literal(_OUTER_SPACE)}, '', 'g')"
    return f"if({text} IN {literal(['', *settings.nulls])}, NULL, {text})" if settings.nulls else f"nullif({text}, '')"


def converted(cell: str, held: str, type_: str, settings: ReadSettings, conventions: Conventions) -> str:
    if held != TEXT:
        if type_ == INSTANT and re.fullmatch("DATE|TIMESTAMP(_.?S)?", held):
            return dates.in_zone(exact_cast(cell, held, "TIMESTAMP"), settings.timezone)
        return exact_cast(cell, held, type_)
    text = present(cell, held, settings)
    if type_ == TEXT:
        return f"if(trim({cell}) IN {literal(settings.nulls)}, NULL, {cell})" if settings.nulls else cell
    if datatypes.is_number(type_):
        plain: str | None = numbers.plain_pattern(type_, conventions.decimal)
        return _shortcut(cell, type_, plain, settings, numbers.to_number(text, type_, conventions.decimal))
    if type_ in datatypes.TIMES:
        plain = dates.plain_pattern(type_, settings.date_format, settings.timezone)
        general = dates.to_time(text, type_, settings.date_format, conventions.day_first, settings.timezone)
        return _shortcut(cell, type_, plain, settings, general)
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


def _shortcut(cell: str, type_: str, plain: str | None, settings: ReadSettings, general: str) -> str:
    nulls = f"WHEN {cell} IN {literal(settings.nulls)} THEN NULL " if settings.nulls else ""
    cast = f"WHEN regexp_full_match({cell}, {literal(plain)}) THEN TRY_CAST({cell} AS {type_}) " if plain else ""
    return f"CASE WHEN {cell} IS NULL THEN NULL {nulls}{cast}ELSE {general} END"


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
