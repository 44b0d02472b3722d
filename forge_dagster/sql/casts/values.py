"""SQL that converts one value to any type exactly, and gives NULL where it cannot."""

import re
from dataclasses import dataclass, replace

from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.core import datatypes
from forge_dagster.core.datatypes import INSTANT, TEXT
from forge_dagster.core.errors import ErrorCode, ForgeError
from forge_dagster.core.quoting import literal
from forge_dagster.sql.casts import dates, nested, numbers

_TRUE_WORDS = ["true", "t", "yes", "y", "1", "wahr", "ja"]
_FALSE_WORDS = ["false", "f", "no", "n", "0", "falsch", "nein"]
#: DuckDB would accept 24:00, which Iceberg's time does not have and other readers turn into 00:00.
_TIME = r"([01]?\d|2[0-3]):\d\d(:\d\d(\.\d{1,6}0*)?)?"
_OUTER_SPACE = r"^[\s\pZ]+|[\s\pZ]+$"


@dataclass(frozen=True)
class Conventions:
    """How one file writes numbers and dates. A field is None until a setting or one of the file's values decides it.

    The names of the fields are stored with each delivery.
    """

    #: The decimal mark.
    decimal: str | None = None
    #: Whether 03/04/2024 is in April.
    day_first: bool | None = None
    #: Whether a date may be one of Excel's serial numbers.
    serial: bool | None = None


def trimmed_cell_sql(cell: str, cell_type: str, settings: ReadSettings) -> str:
    """Return SQL for a text cell without its outer spaces, which is NULL if the cell stands for no value."""
    if cell_type != TEXT:
        return cell
    text = f"regexp_replace({cell}, {literal(_OUTER_SPACE)}, '', 'g')"
    if settings.nulls:
        return f"if({text} IN {literal(['', *settings.nulls])}, NULL, {text})"
    return f"nullif({text}, '')"


def convert_cell_sql(
    cell: str,
    cell_type: str,
    type_: str,
    settings: ReadSettings,
    conventions: Conventions,
    *,
    strict: bool = False,
    any_year: bool = False,
) -> str:
    """Return SQL for a cell's value in the type `type_`.

    A value that does not convert gives NULL, or with `strict` an error. Unless `any_year` is set, that includes a
    date which text or a time zone puts before the year 1.

    Most numbers and dates in text are simple enough for DuckDB's own cast, which is many times faster:

        CASE WHEN c0 IS NULL THEN NULL
             WHEN regexp_full_match(c0, '-?\\d+') THEN TRY_CAST(c0 AS BIGINT)
             ELSE <the full conversion> END
    """
    if cell_type == TEXT and type_ == TEXT:
        return f"if(trim({cell}) IN {literal(settings.nulls)}, NULL, {cell})" if settings.nulls else cell

    if cell_type != type_ and nested.have_same_shape(cell_type, type_):
        return _convert_nested(cell, cell_type, type_, settings, conventions, strict=strict)

    trimmed = trimmed_cell_sql(cell, cell_type, settings)
    if cell_type == TEXT:
        value = _parse_text(trimmed, type_, settings, conventions)
    else:
        value = _convert_typed(cell, cell_type, type_, settings.timezone)
    is_shifted_by_zone = type_ == INSTANT and cell_type != INSTANT and settings.timezone
    if type_ in datatypes.TIMES and (cell_type == TEXT or is_shifted_by_zone) and not any_year:
        value = dates.null_before_year_one(value)
    if strict:
        value = f"coalesce({value}, if({trimmed} IS NULL, NULL, error('a value does not convert')))"

    fast_pattern = _fast_cast_pattern(type_, settings, conventions) if cell_type == TEXT else None
    if fast_pattern is None:
        return value
    # The fast way stays outside the strict check above, which would cost more than all of the conversion.
    cast = "CAST" if strict else "TRY_CAST"
    cases = [f"WHEN {cell} IS NULL THEN NULL"]
    if settings.nulls:
        cases.append(f"WHEN {cell} IN {literal(settings.nulls)} THEN NULL")
    cases.append(f"WHEN regexp_full_match({cell}, {literal(fast_pattern)}) THEN {cast}({cell} AS {type_})")
    return f"CASE {' '.join(cases)} ELSE {value} END"


def _convert_nested(
    value: str, value_type: str, type_: str, settings: ReadSettings, conventions: Conventions, *, strict: bool
) -> str:
    def convert_leaf(leaf: str, leaf_type: str, new_type: str) -> str:
        return _convert_leaf(leaf, leaf_type, new_type, settings, conventions, strict=strict)

    converted = nested.convert_nested(value, value_type, type_, convert_leaf)
    faults = [bad_leaf_sql(each, settings, conventions) for each in nested.leaves_to_convert(value, value_type, type_)]
    return converted if strict or not faults else f"if(coalesce({', '.join(faults)}) IS NULL, {converted}, NULL)"


def bad_leaf_sql(leaves: nested.Leaves, settings: ReadSettings, conventions: Conventions) -> str:
    """Return SQL for the text of the first of some leaves that does not convert, which is NULL if all do."""
    converted = _convert_leaf("leaf", leaves.value_type, leaves.type_, settings, conventions, strict=False)
    is_bad = f"{trimmed_cell_sql('leaf', leaves.value_type, settings)} IS NOT NULL AND {converted} IS NULL"
    return f"list_filter({leaves.values}, lambda leaf: {is_bad})[1]::TEXT"


def _convert_leaf(
    leaf: str, leaf_type: str, type_: str, settings: ReadSettings, conventions: Conventions, *, strict: bool
) -> str:
    """Numbers inside nested values are written by programs, so they have a point. A comma makes one a bad value."""
    if leaf_type == TEXT and datatypes.is_number(type_):
        leaf = f"replace({leaf}, ',', '?')"
    return convert_cell_sql(leaf, leaf_type, type_, settings, replace(conventions, decimal="."), strict=strict)


def _fast_cast_pattern(type_: str, settings: ReadSettings, conventions: Conventions) -> str | None:
    if datatypes.is_number(type_):
        return numbers.fast_cast_pattern(type_, conventions.decimal)
    if type_ in datatypes.TIMES:
        return dates.fast_cast_pattern(type_, settings.date_pattern, settings.timezone)
    return None


def _parse_text(text: str, type_: str, settings: ReadSettings, conventions: Conventions) -> str:
    if datatypes.is_number(type_):
        return numbers.parse_number(text, type_, conventions.decimal)
    if type_ in datatypes.TIMES:
        return dates.parse_datetime(
            text,
            type_,
            settings.date_pattern,
            conventions.day_first,
            settings.timezone,
            excel_serials=bool(conventions.serial),
        )
    if type_ == "BOOLEAN":
        word = f"lower({text})"
        return (
            f"CASE WHEN {word} IN {literal(_TRUE_WORDS)} THEN true "
            f"WHEN {word} IN {literal(_FALSE_WORDS)} THEN false END"
        )
    if type_ == "TIME":
        return f"if(regexp_full_match({text}, {literal(_TIME)}), TRY_CAST({text} AS TIME), NULL)"
    if datatypes.nested_parts(type_)[0]:
        raise ForgeError(
            f"Text cannot be read as {type_}.",
            hint="Leave the column as text, and cast it in a transform.",
            code=ErrorCode.INVALID_SETTING,
            fields={"type": type_},
        )
    return f"TRY_CAST({text} AS {type_})"


def _convert_typed(value: str, value_type: str, type_: str, zone: str | None) -> str:
    """Convert a value that has a type already. A date or timestamp becomes an instant in the given zone."""
    if type_ == INSTANT and re.fullmatch("DATE|TIMESTAMP(_.?S)?", value_type):
        return dates.local_to_instant(exact_cast(value, value_type, "TIMESTAMP"), zone)
    return exact_cast(value, value_type, type_)


def exact_cast(value: str, value_type: str, type_: str) -> str:
    """Return SQL for a typed value in another type, which is NULL unless casting back gives the same value.

    From DOUBLE to BIGINT:

        if(TRY_CAST(TRY_CAST(x AS BIGINT) AS DOUBLE) IS NOT DISTINCT FROM x, TRY_CAST(x AS BIGINT), NULL)
    """
    if type_ in (value_type, TEXT) or value_type == datatypes.UNTYPED:
        return f"CAST({value} AS {type_})"
    cast = f"TRY_CAST({value} AS {type_})"
    return f"if(TRY_CAST({cast} AS {value_type}) IS NOT DISTINCT FROM {value}, {cast}, NULL)"


def strict_cast(value: str, value_type: str, type_: str, column: str) -> str:
    """Return SQL like `exact_cast`, but which fails with the value and the column's name instead of giving NULL."""
    if value_type == type_:
        return value
    message_end = literal(f'" in column "{column}" does not fit {type_.lower()} exactly')
    failure = f"error('\"' || {value}::TEXT || {message_end})"
    return f"CASE WHEN {value} IS NOT NULL THEN coalesce({exact_cast(value, value_type, type_)}, {failure}) END"
