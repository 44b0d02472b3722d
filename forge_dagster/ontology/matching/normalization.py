"""SQL that removes those differences of spelling which say nothing about identity. It knows German and English.

Each function takes the SQL for a text and returns SQL. Stored features were computed by it, and a change here does not
make them stale, so old and new records would no longer compare alike.
"""

from collections.abc import Iterable, Mapping

from forge_dagster.core.quoting import literal

#: Letters that `strip_accents` leaves, and the spellings of umlauts.
_LETTERS = {"ß": "ss", "æ": "a", "œ": "o", "ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "ae": "a", "oe": "o", "ue": "u"}
_TITLES = "dipl ing|dr med|mr|mrs|ms|miss|herr|frau|dr|prof|the|and|und"
_LEGAL_FORMS = (
    "gmbh|mbh|ag|kg|kgaa|ohg|gbr|ug|se|ev|e v|e k|co|company|corp|corporation|inc|incorporated|ltd|limited|llc|llp"
    "|plc|pty|aktiengesellschaft|gesellschaft mit beschrankter haftung|haftungsbeschrankt"
)
#: Words that an acronym may leave out.
_FILLERS = "of|for|the|and|und|fur|de|der|des|du|la|van|von|et"
_DOUBLE_LETTERS = {f"{letter}{{2,}}": letter for letter in "bdfgklmnprstz"}
#: Texts are compared by this many of their first characters.
MAX_TEXT_LENGTH = 400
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


def in_other_script(text: str) -> str:
    """Return a text that tells whether two names in another script than Latin are equal. A Latin name gives NULL."""
    # Going by way of upper case makes the two lower-case forms of the Greek sigma one.
    letters = letters_and_digits(f"upper(strip_accents({text}))")
    return rf"if(regexp_matches({text}, '[^\PL\p{{Latin}}\p{{Common}}]'), {letters}, NULL)"


def consonants(letters: str) -> str:
    """Reduce a romanised name to what its spellings share. Mohammed equals Muhammad, and Yuriy equals Jurij."""
    return _replace_all(letters, {"x": "ks", "ph": "f", "[vw]": "f", "[cq]": "k", "[aeiouyjh]": "", **_DOUBLE_LETTERS})


def without_ending(folded: str, phrases: Iterable[str]) -> str:
    """Remove some phrases from the end of folded words. The first word always stays."""
    trimmed = _replace_all(folded, {f"( ({'|'.join(phrases)}))+$": ""})
    return f"if(contains({folded}, ' '), {trimmed}, {folded})"


def acronyms(name: str, with_legal_form: str) -> str:
    """Turn "bank of america corp" into " ba boa bac ". A name of one word gives NULL."""

    def first_letters(words: str) -> str:
        return _replace_all(words, {"([^ ])[^ ]* ?": r"\1"})

    def without_fillers(words: str) -> str:
        return _replace_all(words, {rf"\b({_FILLERS}) ": ""})

    forms = ", ' ', ".join(map(first_letters, (without_fillers(name), name, without_fillers(with_legal_form))))
    return f"if(contains({name}, ' '), concat(' ', {forms}, ' '), NULL)"


def is_abbreviated(one: str, other: str) -> str:
    """Return the condition that two names differ only in abbreviated words, as "intl mfg" and "international mfg" do.

    An abbreviation has the first letter of its word, and one or more of the later ones in their order.
    """

    def abbreviates(short: str, long: str) -> str:
        return rf"length({short}) > 1 AND regexp_full_match({long}, regexp_replace({short}, '(.)', '\1.*', 'g'))"

    agrees = f"two[1] = two[2] OR {abbreviates('two[1]', 'two[2]')} OR {abbreviates('two[2]', 'two[1]')}"
    word_pairs = f"list_zip(string_split({one}, ' '), string_split({other}, ' '))"
    return f"list_bool_and(list_transform({word_pairs}, lambda two: coalesce({agrees}, false)))"


def text_terms(text: str) -> str:
    """Fold the start of a text, keeping each model number in one piece. KX-TS108/W equals KXTS108W."""
    patterns = {
        r"(\d)\.0+\b": r"\1",
        r"([\pL\d])[-/.](\pL*\d)": r"\1\2",
        r"(\d\pL*)[-/](\pL\pL?)\b": r"\1\2",
    }
    return fold_words(_replace_all(f"left({text}, {MAX_TEXT_LENGTH})", patterns))


def mark_unit(address: str) -> str:
    """Write the word "apt" for other words for a unit, and for a # that follows the street."""
    patterns = {
        r"(?i)\b(appt|app|whg|wohnung|we|top|room|rm|zimmer)\b\.? ?(nr\b\.?|no\b\.?|#)? ?(\d|\pL\d*\b)": r"apt \3",
        r"(?i)\b(apt|apartment|flat|suite|ste|unit)\.? ?#? ?(\d)": r"apt \2",
        r"(\d.*\pL.*)#": r"\1 apt ",
        # A unit such as 4-B or B-12 is one word.
        r"(?i)\b(apt \d+|(?:apt|apartment|flat|suite|ste|unit)\.? \pL)[-/.](\d+|\pL)\b": r"\1\2",
    }
    return _replace_all(address, patterns)


def normalize_address(folded: str) -> str:
    """Give a folded address one spelling. Haupt-Straße 5 a equals Hauptstr.5a, and North Main Street N Main St."""
    # Part a number from the word before it, join it with its letter, and drop its leading zeros.
    numbers = {r"(\pL\pL)(\d)": r"\1 \2", r"(\pL \d+) ([a-h])\b": r"\1\2", r"\b0+(\d)": r"\1"}
    short_forms = {rf"\b({spellings})\b": form for form, spellings in _STREET_WORDS.items()}
    return _collapse_spaces(_replace_all(folded, {**numbers, **_GERMAN_ENDINGS, **short_forms}))


_NUMBER = r"\b\d+[a-z]?\b"
_UNIT = r"\bapt ([a-z]?\d+[a-z]?|[a-z])\b"


def address_unit(address: str) -> str:
    """Return the flat or unit of a normalised address, such as "6a", or NULL."""
    return f"nullif(replace(regexp_extract({address}, {literal(_UNIT)}, 1), ' ', ''), '')"


def address_without_unit(address: str) -> str:
    return _replace_all(address, {_UNIT: ""})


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


def international_phone(text: str) -> str:
    """Return a phone number from the plus sign on that begins its country code, or NULL if it has none."""
    with_plus = _replace_all(text, {r"^(\D*)00([1-9])": r"\1+\2"})
    return rf"nullif(regexp_extract({with_plus}, '^\D*(\+.*)', 1), '')"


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
