"""SQL that reads numbers as people write them, such as `1.234,50`, `1'234.5` and `125e-2`.

An argument named `text` is SQL for a text without outer spaces. `mark` is the file's decimal mark. While that is
unknown it is None, and only numbers that contain neither a point nor a comma can be read.
"""

from forge_dagster.core import datatypes
from forge_dagster.core.quoting import literal

DECIMAL_MARKS = (".", ",")
_UNICODE_MINUS = "\u2212"
#: Spaces and apostrophes, which separate thousands whatever the decimal mark is.
_NEUTRAL_SEPARATORS = " '\u00a0\u202f\u2019"
#: The thousands separator that goes with each decimal mark.
_OTHER_MARK = {".": ",", ",": ".", None: ""}
_EXPONENT = r"(?:[eE][-+]?\d+)?"
#: No exact type holds a number whose point has to move this many places.
_MAX_SHIFT = 80


def is_number(text: str, mark: str | None) -> str:
    """Return the condition that the text is a number under this decimal mark."""
    return f"regexp_full_match({text}, {literal(_number_pattern(mark))})"


def detect_decimal_mark(text: str) -> str:
    """Return SQL for the only decimal mark under which the text is a number. It is NULL for `12` and for `1.234`."""
    with_point, with_comma = (is_number(text, mark) for mark in DECIMAL_MARKS)
    return f"CASE WHEN {with_point} <> {with_comma} THEN if({with_point}, '.', ',') END"


def fast_cast_pattern(type_: str, mark: str | None) -> str:
    """Return a regular expression for the texts that DuckDB's own cast reads exactly."""
    if type_ in datatypes.FLOATS:
        # Longer whole numbers may not survive in a float.
        whole, fraction = r"\d{1,7}", r"\d*"
    else:
        whole, fraction = r"\d+", _exact_fraction_pattern(type_)
    if mark == ".":
        return rf"-?{whole}(?:\.{fraction})?"
    return f"-?{whole}"


def parse_number(text: str, type_: str, mark: str | None) -> str:
    """Return SQL for the text's value in a numeric type, which is NULL if the type cannot hold it.

    A regular expression checks the text first. Then `translate` drops the separators, and DuckDB casts the rest:

        CASE WHEN regexp_full_match(t, '...') THEN TRY_CAST(translate(t, '...', '-.') AS DECIMAL(12,2)) ... END
    """
    # The minus and the decimal mark are replaced, and all characters after them are deleted.
    characters = _UNICODE_MINUS + (mark or ".") + _OTHER_MARK[mark] + _NEUTRAL_SEPARATORS
    value = f"TRY_CAST(translate({text}, {literal(characters)}, '-.') AS {type_})"
    if type_ in datatypes.FLOATS:
        return _parse_float(text, mark, value)
    without_exponent = _number_pattern(mark, fraction=_exact_fraction_pattern(type_), exponent="")
    return (
        f"CASE WHEN regexp_full_match({text}, {literal(without_exponent)}) THEN {value} "
        f"{_exponent_case(text, type_, mark)} END"
    )


def _parse_float(text: str, mark: str | None, value: str) -> str:
    """A float takes the nearest value that it has. But a long whole number, such as an id, must keep every digit."""
    return (
        f"CASE WHEN regexp_full_match({text}, '-?\\d{{8,38}}') "
        f"THEN if(TRY_CAST({value} AS HUGEINT) = TRY_CAST({text} AS HUGEINT), {value}, NULL) "
        f"WHEN {is_number(text, mark)} THEN if(isfinite({value}), {value}, NULL) "
        f"WHEN regexp_full_match({text}, '(?i)nan|[-+]?inf(inity)?') THEN {value} END"
    )


def _exponent_case(text: str, type_: str, mark: str | None) -> str:
    """Return the WHEN clause that reads a number with an exponent as an exact type, by rewriting 125e-2 as 1.25.

    DuckDB's own cast to a DECIMAL rounds first: it reads 0.00001e5 as 0, and refuses 125e-2.
    """
    fraction = f"regexp_extract({text}, '[{mark or '.'}](\\d*)[eE]', 1)"
    exponent = f"TRY_CAST(regexp_extract({text}, '[eE](.*)', 1) AS INTEGER)"
    digits = f"regexp_replace({text}, '[eE].*|\\D', '', 'g')"
    places = f"(length({fraction}) - {exponent})"
    trailing_zeros = f"(length({digits}) - length(rtrim({digits}, '0')))"
    fits_scale = f"({places} - {trailing_zeros} <= {_scale(type_)} OR {trailing_zeros} = length({digits}))"
    # From twelve digits on, a spreadsheet writes 1.23457E+11 and has lost the rest.
    has_all_digits = f"({exponent} < 11 OR {exponent} <= length({fraction}) OR {fraction} = '')"
    sign = f"if({text}[1] IN ('-', '{_UNICODE_MINUS}'), '-', '')"
    value = f"TRY_CAST({sign} || {_insert_point(digits, places)} AS {type_})"
    return f"WHEN {is_number(text, mark)} AND {fits_scale} AND {has_all_digits} THEN {value}"


def _insert_point(digits: str, places: str) -> str:
    """Return SQL for the digits with `places` of them after the point. A negative number of places appends zeros."""
    padded = f"(repeat('0', {_MAX_SHIFT}) || {digits} || repeat('0', {_MAX_SHIFT}))"
    after_point = f"({places} + {_MAX_SHIFT})"
    with_point = f"left({padded}, -{after_point}) || '.' || right({padded}, {after_point})"
    return f"if(abs({places}) < {_MAX_SHIFT}, {with_point}, NULL)"


def _number_pattern(mark: str | None, fraction: str = r"\d+", exponent: str = _EXPONENT) -> str:
    sign = f"[-+{_UNICODE_MINUS}]?"
    # Digits, perhaps in groups of three.
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{_NEUTRAL_SEPARATORS}{_OTHER_MARK[mark]}]\d{{3}})+)"
    if mark is None:
        return f"{sign}{whole}{exponent}"
    return f"{sign}(?:{whole}(?:[{mark}](?:{fraction})?)?|[{mark}]{fraction}){exponent}"


def _exact_fraction_pattern(type_: str) -> str:
    """Return a regular expression for the decimal places that an exact type holds. Further zeros do no harm."""
    return rf"\d{{0,{_scale(type_)}}}0*"


def _scale(type_: str) -> int:
    _, scale = datatypes.decimal_digits(type_) or (0, 0)
    return scale
