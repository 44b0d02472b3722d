"""Helpers for the templates: addresses, times, percentages, and differences between texts."""

import re
from datetime import datetime
from difflib import SequenceMatcher
from urllib.parse import quote, urlencode

from markupsafe import Markup

from forge_dagster.core.errors import Problem

#: Longer texts are not compared letter by letter, which takes quadratic time.
_MAX_COMPARED_LENGTH = 500
_MAX_DECIMALS = 4
_HIGHLIGHT = Markup("<mark>{}</mark>")


def address(path: str, /, **query: object) -> str:
    """Return a link to a page. Empty parameters are left out, except `key`, since an object's key may be empty."""
    given = {name: value for name, value in query.items() if value or (name == "key" and value is not None)}
    return f"{quote(path)}?{urlencode(given)}" if given else quote(path)


def short_time(time: datetime | str | None) -> str:
    """Shorten a time in UTC to the minute, and midnight to its date."""
    return re.sub(r"( 00:00)?:\d\d(\.\d+)?\+00(:00)?$", "", str(time or ""))


def percent(share: float, *bounds: float) -> str:
    """Return a share in percent, with the fewest decimals that keep it apart from 0%, 100% and the given bounds.

    Beside a bound of 0.999, the share 0.99898 is 99.898%, since both 100% and 99.9% would mislead.
    """

    def sides(value: float) -> list[tuple[bool, bool]]:
        return [(value < bound, value > bound) for bound in (0, 1, *bounds)]

    for decimals in range(_MAX_DECIMALS + 1):
        if sides(round(share, decimals + 2)) == sides(share):
            return f"{100 * share:.{decimals}f}%"
    step = 10**-_MAX_DECIMALS
    if share > 1 - step / 100:
        return f"over {100 - step:.{_MAX_DECIMALS}f}%"
    return f"{100 * share:.{_MAX_DECIMALS}f}%"


def clip(text: str | None, max_length: float) -> str:
    """Cut a text that is too long and end it with an ellipsis. If there is next to no room, return nothing."""
    text = text or ""
    if len(text) <= max_length:
        return text
    return f"{text[: int(max_length) - 1]}…" if max_length >= 3 else ""


def highlight_differences(text: str | None, other: str | None) -> Markup:
    """Return a text as HTML, with the parts highlighted that the other lacks. If they share little, all of it is."""
    if not text or not other or text == other:
        return Markup.escape(text or "")
    if max(len(text), len(other)) > _MAX_COMPARED_LENGTH:
        return _HIGHLIGHT.format(text)
    opcodes = SequenceMatcher(None, text, other, autojunk=False).get_opcodes()
    parts = [(text[start:end], tag == "equal") for tag, start, end, _, _ in opcodes if start < end]
    if sum(len(part) for part, is_shared in parts if is_shared) < len(text) / 2:
        return _HIGHLIGHT.format(text)
    return Markup("").join(part if is_shared else _HIGHLIGHT.format(part) for part, is_shared in parts)


def problem_text(problem: Problem) -> str:
    """Return a problem's message and hint, but leave out a hint that names a command: visitors have no terminal."""
    if re.search(r"\bforge\b|--", problem.hint):
        return problem.message
    return f"{problem.message} {problem.hint}".strip()
