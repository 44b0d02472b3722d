"""Numbers as people write them. Every function returns SQL over trimmed text."""

from forge_dagster.core import datatypes
from forge_dagster.core.quoting import literal

DECIMAL_MARKS = (".", ",")
_MINUS = "\u2212"
_SPACERS = " '\u00a0\u202f\u2019"
_EXPONENT = r"(?:[eE][-+]?\d+)?"
_REACH = 80


def _whole(mark: str | None) -> str:
    """Digits, perhaps in groups of three. While the decimal mark is open, neither mark may group them."""
    separators = _SPACERS + {".": ",", ",": ".", None: ""}[mark]
    return rf"(?:\d+|[1-9]\d{{0,2}}(?:[{separators}]\d{{3}})+)"


def _pattern(mark: str | None, fraction: str = r"\d+", exponent: str = _EXPONENT) -> str:
    if mark is None:
        return rf"[-+{_MINUS}]?{_whole(mark)}{exponent}"
    return rf"[-+{_MINUS}]?(?:{_whole(mark)}(?:[{mark}](?:{fraction})?)?|[{mark}]{fraction}){exponent}"


def is_number(text: str, mark: str | None) -> str:
    return f"regexp_full_match({text}, {literal(_pattern(mark))})"


def detect_decimal_mark(text: str) -> str:
    """The decimal mark, if the text is a number with only one of them. `1.234` shows none."""
    point, comma = (is_number(text, mark) for mark in DECIMAL_MARKS)
    return f"CASE WHEN {point} <> {comma} THEN if({point}, '.', ',') END"


def _scale(type_: str) -> int:
    return (datatypes.decimal_digits(type_) or (0, 0))[1]


def _fraction(type_: str) -> str:
    """The decimal places that an exact type holds."""
    return rf"\d{{0,{_scale(type_)}}}0*"


def fast_cast_pattern(type_: str, mark: str | None) -> str:
    """The values that a plain cast reads exactly, which is many times faster."""
    whole, fraction = (r"\d{1,7}", r"\d*") if type_ in datatypes.FLOATS else (r"\d+", _fraction(type_))
    return f"-?{whole}" + (rf"(?:\.{fraction})?" if mark == "." else "")


def _with_point(digits: str, places: str) -> str:
    """The digits with that many of them after the point, or NULL if no exact type reaches that far.

    DuckDB's own cast of an exponent to a DECIMAL rounds first: it reads 0.00001e5 as 0, and refuses 125e-2.
    """
    padded, after = f"(repeat('0', {_REACH}) || {digits} || repeat('0', {_REACH}))", f"({places} + {_REACH})"
    return f"if(abs({places}) < {_REACH}, left({padded}, -{after}) || '.' || right({padded}, {after}), NULL)"


def parse_number(text: str, type_: str, mark: str | None) -> str:
    """The exact value, or NULL."""
    marks = {".": ".,", ",": ",.", None: "."}[mark]
    value = f"TRY_CAST(translate({text}, {literal(_MINUS + marks + _SPACERS)}, '-.') AS {type_})"
    if type_ not in datatypes.FLOATS:
        places = f"regexp_extract({text}, '[{mark or '.'}](\\d*)[eE]', 1)"
        exponent = f"TRY_CAST(regexp_extract({text}, '[eE](.*)', 1) AS INTEGER)"
        digits, shift = f"regexp_replace({text}, '[eE].*|\\D', '', 'g')", f"(length({places}) - {exponent})"
        zeros = f"(length({digits}) - length(rtrim({digits}, '0')))"
        fits = f"({shift} - {zeros} <= {_scale(type_)} OR {zeros} = length({digits}))"
        sign = f"if({text}[1] IN ('-', '{_MINUS}'), '-', '')"
        spelled = f"TRY_CAST({sign} || {_with_point(digits, shift)} AS {type_})"
        # From twelve digits on, a spreadsheet writes 1.23457E+11 and has lost the rest.
        whole = f"({exponent} < 11 OR {exponent} <= length({places}) OR {places} = '')"
        return (
            f"CASE WHEN regexp_full_match({text}, {literal(_pattern(mark, _fraction(type_), ''))}) THEN {value} "
            f"WHEN {is_number(text, mark)} AND {fits} AND {whole} THEN {spelled} END"
        )
    return (
        f"CASE WHEN regexp_full_match({text}, '-?\\d{{8,38}}') "
        f"THEN if(TRY_CAST({value} AS HUGEINT) = TRY_CAST({text} AS HUGEINT), {value}, NULL) "
        f"WHEN {is_number(text, mark)} THEN if(isfinite({value}), {value}, NULL) "
        f"WHEN regexp_full_match({text}, '(?i)nan|[-+]?inf(inity)?') THEN {value} END"
    )
