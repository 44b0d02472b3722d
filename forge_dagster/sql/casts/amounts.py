"""SQL that rewrites an amount as ledgers write it, such as `($1,234.50)` or `7,25- €`, as a plain number.

An argument named `text` is SQL for a text without outer spaces.
"""

from forge_dagster.core.quoting import literal

_CODES = (
    "AED|ARS|AUD|BGN|BRL|CAD|CHF|CLP|CNY|COP|CZK|DKK|EGP|EUR|GBP|HKD|HUF|IDR|ILS|INR|ISK|JPY|KRW|MXN|MYR|NGN|NOK|NZD|"
    "PHP|PLN|RON|RSD|RUB|SAR|SEK|SGD|THB|TRY|TWD|UAH|USD|VND|ZAR"
)
#: The cent sign is left out, since it would change the amount a hundredfold.
_CURRENCY = rf"(?:{_CODES}|[A-Z]{{0,2}}[^\P{{Sc}}¢]|kr\.?|Fr\.|zł|Kč|Ft)"
#: The currencies whose signs stand for one code, so that both may occur in one column.
_CODE_OF_SIGN = {"$": "USD", "US$": "USD", "€": "EUR", "£": "GBP", "₹": "INR", "Fr.": "CHF", "zł": "PLN", "Kč": "CZK"}

_SPACE = r"[\s\pZ]*"
_DIGITS = r"[.,]?\d(?:[\d.,'\x{2019}\pZ]*\d)?"
_OPEN, _CLOSE = rf"(?:[-+\x{{2212}}(]{_SPACE})?", rf"(?:{_SPACE}[-)])?"
_AMOUNT = "|".join(
    [
        rf"{_OPEN}{_CURRENCY}{_SPACE}{_OPEN}{_DIGITS}{_CLOSE}",
        rf"{_OPEN}{_DIGITS}{_CLOSE}{_SPACE}{_CURRENCY}{_CLOSE}",
        rf"\({_SPACE}{_DIGITS}{_SPACE}\)",
        rf"{_DIGITS}{_SPACE}-",
    ]
)
_NEGATIVE = rf"^(?:\(({_DIGITS})\)|({_DIGITS})-)$"


def is_amount(text: str) -> str:
    """Return the condition that the text has a currency, brackets or a minus at its end around its digits."""
    return f"regexp_full_match({text}, {literal(_AMOUNT)})"


def currency_of(text: str) -> str:
    """Return SQL for the currency of an amount as it is written, which is empty if it has none."""
    return f"regexp_extract({text}, {literal(_CURRENCY)})"


def currency_code(written: str) -> str:
    """Return the same text for the different ways to write one currency, as far as those are known."""
    return _CODE_OF_SIGN.get(written, written)


def plain_number(text: str) -> str:
    """Return SQL for `-1,234.50` from `($1,234.50)`. Any text that is no amount stays as it is."""
    decoration = rf"{_SPACE}{_CURRENCY}{_SPACE}|{_SPACE}([-+\x{{2212}}()]){_SPACE}"
    bare = f"regexp_replace({text}, {literal(decoration)}, '\\1', 'g')"
    return f"if({is_amount(text)}, regexp_replace({bare}, {literal(_NEGATIVE)}, '-\\1\\2'), {text})"
