"""SQL that removes the differences of spelling that say nothing about identity. It knows German and English."""

from collections.abc import Mapping

from forge_dagster.core.quoting import literal

_LETTERS = {"ß": "ss", "æ": "a", "œ": "o", "ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "ae": "a", "oe": "o", "ue": "u"}
_TITLES = "dipl ing|dr med|mr|mrs|ms|miss|herr|frau|dr|prof|the|and|und"
_LEGAL_FORMS = (
    "gmbh|mbh|ag|kg|kgaa|ohg|gbr|ug|se|ev|e v|e k|co|company|corp|corporation|inc|incorporated|ltd|limited|llc|llp"
    "|plc|pty|aktiengesellschaft|gesellschaft mit beschrankter haftung|haftungsbeschrankt"
)
#: Each short form with the words that it stands for, as they read once folded.
_STREET_WORDS = {
    "st": "street|saint|sankt",
    "rd": "road",
    "ave": "avenu|av",
    "blvd": "boulevard|blv",
    "dr": "drive|doktor",
    "ln": "lane",
    "ct": "court",
    "pl": "place",
    "sq": "square",
    "cres": "crescent",
    "hwy": "highway",
    "pkwy": "parkway",
    "ter": "terrace|tce",
    "apt": "apartment|flat|suite|ste|unit",
    "n": "north",
    "s": "south",
    "e": "east",
    "w": "west",
    "1st": "first",
    "2nd": "second",
    "3rd": "third",
    "4th": "fourth",
    "5th": "fifth",
    "": "nr|no|hausnummer",
}
_GERMAN_ENDINGS = {" ?(strasse|str)\\b": "str", " ?platz\\b": "pl", " (weg|gasse|allee|ring|damm)\\b": "\\1"}
_NO_VALUE = (
    r"NA|(?i:[^\pL\pN]*|[0 .-]{2,}|x{3,}|#?n/a|[nk]\. ?a\.?|nan|none|null|tbd|unknown|missing|not available"
    "|unbekannt|keine( angabe)?|entfällt|nicht vorhanden)"
)
_NO_IDENTIFIER = "|".join([_NO_VALUE, "[A-Za-z]{0,3}0+", "-1", *(f"{digit}{{5,}}" for digit in range(1, 10))])


def is_placeholder_sql(text: str, identifier: bool = False) -> str:
    """The condition that a text is what people type where they have no value."""
    return f"regexp_full_match(trim({text}), {literal(_NO_IDENTIFIER if identifier else _NO_VALUE)})"


def _replaced(text: str, patterns: Mapping[str, str]) -> str:
    for pattern, replacement in patterns.items():
        text = f"regexp_replace({text}, {literal(pattern)}, {literal(replacement)}, 'g')"
    return text


def _without(text: str, pattern: str) -> str:
    return f"nullif({_replaced(text, {pattern: ''})}, '')"


def _tidied(text: str) -> str:
    return f"nullif(trim({_replaced(text, {'  +': ' '})}), '')"


def fold_words(text: str) -> str:
    """Words in lower case with one space between. Müller, Mueller and Muller are the same, and nothing is NULL."""
    folded = f"strip_accents(lower({text}))"
    for letter, plain in _LETTERS.items():
        folded = f"replace({folded}, {literal(letter)}, {literal(plain)})"
    return _tidied(_replaced(folded, {"['\u2019`\u00b4]": "", r"[^\pL\pN]+": " "}))


def letters_and_digits(text: str) -> str:
    return _without(f"lower({text})", r"[^\pL\pN]+")


def normalize_name(folded: str) -> str:
    """Without titles and legal forms, unless there is nothing else."""
    bare = _replaced(folded, {rf"\b({_TITLES})\b| ({_LEGAL_FORMS})\b": ""})
    return f"coalesce({_tidied(bare)}, {folded})"


def normalize_address(folded: str) -> str:
    """Haupt-Straße 5 a and Hauptstr.5a are the same, and so are 12 North Main Street and 12 N Main St."""
    apart = {r"(\pL\pL)(\d)": r"\1 \2", r"(\pL \d+) ([a-h])\b": r"\1\2", r"\b0+(\d)": r"\1"}
    short = {rf"\b({spellings})\b": form for form, spellings in _STREET_WORDS.items()}
    return _tidied(_replaced(folded, {**apart, **_GERMAN_ENDINGS, **short}))


_NUMBER = r"\b\d+[a-z]?\b"


def address_numbers(normal: str) -> str:
    return f"regexp_extract_all({normal}, {literal(_NUMBER)})"


def address_street(normal: str) -> str:
    return _without(normal, f"{_NUMBER}| ")


def date_digits(text: str) -> str:
    """The digits as in 19991231, whether or not they are a date. The day comes first unless it cannot."""
    patterns = {
        r"^(\d{4}-\d\d-\d\d)[T ].*": r"\1",
        r"^(\d\d?)[/-](1[3-9]|[23]\d)[/-](\d{4})$": r"\3-\1-\2",
        r"^(\d\d?)[./-] ?(\d\d?)[./-] ?(\d{4})$": r"\3-\2-\1",
        r"[/-](\d)\b": r"-0\1",
    }
    return letters_and_digits(_replaced(f"trim({text})", patterns))


def phone_digits(text: str) -> str:
    digits = _replaced(text, {r"(?i)(\d)[ ,]*(ext|x)\.? ?\d+$": r"\1", r"\(0\)|\D": "", "^0+": ""})
    return f"nullif({digits}, '')"


def parse_number(text: str) -> str:
    """A comma before three digits groups them, as do several points."""
    bare = _replaced(text, {r"(^|[^\d])\pL+\.?|\pL+\.?$": r"\1", r"[^-\d.,eE]": ""})
    is_german = f"regexp_matches({bare}, ',(\\d\\d?|\\d{{4,}})$|\\..*[.,]')"
    return f"TRY_CAST(if({is_german}, translate({bare}, ',.', '.'), replace({bare}, ',', '')) AS DOUBLE)"
