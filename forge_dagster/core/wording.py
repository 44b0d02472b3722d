"""Small pieces of messages: lists, counts, and suggestions for a misspelt name."""

from collections.abc import Iterable
from difflib import get_close_matches


def closest_match(word: str, known: Iterable[str]) -> str | None:
    """Return the known name that a misspelt word most likely means, ignoring case."""
    spellings = {name.lower(): name for name in known}
    matches = get_close_matches(word.lower(), spellings, n=1)
    return spellings[matches[0]] if matches else None


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a hint for a name that does not exist: the closest one that does, or else all choices."""
    names = list(dict.fromkeys(known))
    if match := closest_match(word, names):
        return f'Did you mean "{match}"?'
    if not names:
        return ""
    return f"Choose from: {format_list(names, 12)}."


def format_list(names: Iterable[str], most: int = 3) -> str:
    """Return a list such as "a, b, c and 2 more". Its form is part of the digests of expectations."""
    items = list(names)
    shown = ", ".join(items[:most])
    if len(items) > most:
        return f"{shown} and {len(items) - most} more"
    return shown


def pluralize(number: int, noun: str) -> str:
    """Return a count such as "1 row" or "2,500 rows"."""
    suffix = "" if number == 1 else "s"
    return f"{number:,} {noun}{suffix}"
