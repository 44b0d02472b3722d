"""What libraries know about names and phone numbers. Each library is imported when a value first needs it."""

import re
from functools import cache

#: `fold_words` takes these for spellings of umlauts, so the words here must lose the same letters.
_UMLAUT = re.compile("(?<=[aou])e")


def romanize(name: str) -> str:
    """Return a name in Latin letters, such as "Ivan Petrov" for "Иван Петров"."""
    from anyascii import anyascii

    return anyascii(name)


def formal_names(first_name: str) -> str | None:
    """Return the English given names that a folded one may stand for, with spaces between: "robert" for "bob"."""
    return _formal_names_by_name().get(first_name)


@cache
def _formal_names_by_name() -> dict[str, str]:
    from nicknames import name_triplets

    names: dict[str, set[str]] = {}
    for formal, relationship, nickname in name_triplets():
        if relationship == "has_nickname":
            for name in (formal, nickname):
                names.setdefault(_UMLAUT.sub("", name), set()).add(formal)
    return {name: " ".join(sorted(formal)) for name, formal in names.items()}


@cache
def legal_forms() -> list[str]:
    """Return a pattern for each legal form of a company in folded words, such as "s ?p ?a" for S.p.A."""
    from cleanco.clean import get_unique_terms, remove_accents

    forms = (re.findall(r"[a-z0-9]+", _UMLAUT.sub("", remove_accents(term))) for term in get_unique_terms())
    patterns = {" ?".join(words) for words in forms if len("".join(words)) > 1}
    return sorted(patterns, key=lambda pattern: (-len(pattern), pattern))


def parse_phone(international: str) -> str | None:
    """Return the country code and the national number of a text such as "+49 (0)30 123456 ext. 4": "49 30123456"."""
    import phonenumbers

    try:
        number = phonenumbers.parse(international)
    except phonenumbers.NumberParseException:
        return None
    return f"{number.country_code} {number.national_number}"
