"""SQL that removes those differences of spelling which say nothing about identity. It knows German and English.

Each function takes the SQL for a text and returns SQL. Stored features were computed by it, and a change here does not
make them stale, so old and new records would no longer compare alike.
"""

from collections.abc import Mapping

from forge_dagster.core.quoting import literal

#: Letters that `strip_accents` leaves, and the spellings of umlauts.
_LETTERS = {"ß": "ss", "æ": "a", "œ": "o", "ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "ae": "a", "oe": "o", "ue": "u"}
_TITLES = "dipl ing|dr med|mr|mrs|ms|miss|herr|frau|dr|prof|the|and|und"
_LEGAL_FORMS = (
    "gmbh|mbh|ag|kg|kgaa|ohg|gbr|ug|se|ev|e v|e k|co|company|corp|corporation|inc|incorporated|ltd|limited|llc|llp"
    "|plc|pty|aktiengesellschaft|gesellschaft mit beschrankter haftung|haftungsbeschrankt"
)
#: Each short form with the words that it stands for. They are spelt as `fold_words` leaves them, hence "avenu".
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
#: These may be written apart or as the end of the street's name.
_GERMAN_ENDINGS = {" ?(strasse|str)\\b": "str", " ?platz\\b": "pl", " (weg|gasse|allee|ring|damm)\\b": "\\1"}
#: What people type where they have no value.
_NO_VALUE = (
    r"NA|(?i:[^\pL\pN]*|[0 .-]{2,}|x{3,}|#?n/a|[nk]\. ?a\.?|nan|none|null|tbd|unknown|missing|not available"
    "|unbekannt|keine( angabe)?|entfällt|nicht vorhanden)"
)
#: In an identifier, values such as DE000, -1 and 99999 are placeholders too.
_NO_IDENTIFIER = "|".join([_NO_VALUE, "[A-Za-z]{0,3}0+", "-1", *(f"{digit}{{5,}}" for digit in range(1, 10))])


def is_placeholder_sql(text: str, *, identifier: bool = False) -> str:
    """Return the condition that a text is a placeholder, such as "n/a" or "unknown"."""
    return f"regexp_full_match(trim({text}), {literal(_NO_IDENTIFIER if identifier else _NO_VALUE)})"


def _replace_all(text: str, patterns: Mapping[str, str]) -> str:
    for pattern, replacement in patterns.items():
        text = f"regexp_replace({text}, {literal(pattern)}, {literal(replacement)}, 'g')"
    return text


def _remove(text: str, pattern: str) -> str:
    return f"nullif({_replace_all(text, {pattern: ''})}, '')"


def _collapse_spaces(text: str) -> str:
    return f"nullif(trim({_replace_all(text, {'  +': ' '})}), '')"


def fold_words(text: str) -> str:
    """Keep only the words, in lower case and without accents, or NULL if there are none. Müller equals Mueller."""
    folded = f"strip_accents(lower({text}))"
    for letter, plain in _LETTERS.items():
        folded = f"replace({folded}, {literal(letter)}, {literal(plain)})"
    return _collapse_spaces(_replace_all(folded, {"['\u2019`\u00b4]": "", r"[^\pL\pN]+": " "}))


def letters_and_digits(text: str) -> str:
    """Turn "NN16 9-RF" into "nn169rf"."""
    return _remove(f"lower({text})", r"[^\pL\pN]+")


def normalize_name(folded: str) -> str:
    """Remove titles and legal forms from folded words, unless nothing else would be left."""
    bare = _replace_all(folded, {rf"\b({_TITLES})\b| ({_LEGAL_FORMS})\b": ""})
    return f"coalesce({_collapse_spaces(bare)}, {folded})"


def normalize_address(folded: str) -> str:
    """Give a folded address one spelling. Haupt-Straße 5 a equals Hauptstr.5a, and North Main Street N Main St."""
    # Part a number from the word before it, join it with its letter, and drop its leading zeros.
    numbers = {r"(\pL\pL)(\d)": r"\1 \2", r"(\pL \d+) ([a-h])\b": r"\1\2", r"\b0+(\d)": r"\1"}
    short_forms = {rf"\b({spellings})\b": form for form, spellings in _STREET_WORDS.items()}
    return _collapse_spaces(_replace_all(folded, {**numbers, **_GERMAN_ENDINGS, **short_forms}))


_NUMBER = r"\b\d+[a-z]?\b"


def address_numbers(address: str) -> str:
    """List the numbers in a normalised address, such as ["10115", "5a"]."""
    return f"regexp_extract_all({address}, {literal(_NUMBER)})"


def address_street(address: str) -> str:
    """Remove the numbers and spaces from a normalised address."""
    return _remove(address, f"{_NUMBER}| ")


def date_digits(text: str) -> str:
    """Turn a date into digits such as 19991231, even if it is not valid. In 03/04/1999, the day comes first."""
    patterns = {
        # Drop the time.
        r"^(\d{4}-\d\d-\d\d)[T ].*": r"\1",
        # In 12/31/1999 only the month can be first.
        r"^(\d\d?)[/-](1[3-9]|[23]\d)[/-](\d{4})$": r"\3-\1-\2",
        r"^(\d\d?)[./-] ?(\d\d?)[./-] ?(\d{4})$": r"\3-\2-\1",
        # Pad single digits.
        r"[/-](\d)\b": r"-0\1",
    }
    return letters_and_digits(_replace_all(f"trim({text})", patterns))


def phone_digits(text: str) -> str:
    """Keep the digits of a phone number, without its extension, a "(0)" and leading zeros."""
    digits = _replace_all(text, {r"(?i)(\d)[ ,]*(ext|x)\.? ?\d+$": r"\1", r"\(0\)|\D": "", "^0+": ""})
    return f"nullif({digits}, '')"


def parse_number(text: str) -> str:
    """Read text such as "$1,299.00" or "1.299,50 €" as a DOUBLE, or as NULL if it is no number.

    A comma before exactly three digits groups them, and so does a point if another point or a comma follows it.
    """
    bare = _replace_all(text, {r"(^|[^\d])\pL+\.?|\pL+\.?$": r"\1", r"[^-\d.,eE]": ""})
    is_german = f"regexp_matches({bare}, ',(\\d\\d?|\\d{{4,}})$|\\..*[.,]')"
    return f"TRY_CAST(if({is_german}, translate({bare}, ',.', '.'), replace({bare}, ',', '')) AS DOUBLE)"
