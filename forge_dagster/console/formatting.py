"""How pages write addresses, times and differences."""

import re
from datetime import datetime
from difflib import SequenceMatcher
from urllib.parse import quote, urlencode

from markupsafe import Markup

from forge_dagster.core.errors import Problem

#: Comparing letter by letter takes quadratic time.
_LONGEST_COMPARED = 500


def address(path: str, /, **query: object) -> str:
    given = urlencode({name: value for name, value in query.items() if value is not None and (value or name == "key")})
    return quote(path) + f"?{given}" * bool(given)


def when(time: datetime | str | None) -> str:
    """In UTC, to the minute. Midnight is its date."""
    return re.sub(r"( 00:00)?:\d\d(\.\d+)?\+00(:00)?$", "", str(time or ""))


def clipped(text: str | None, most: float) -> str:
    text = text or ""
    return text if len(text) <= most else f"{text[: int(most) - 1]}…" if most >= 3 else ""


def highlight_differences(text: str | None, other: str | None) -> Markup:
    """The text, with what the other lacks marked."""
    if not text or not other or max(len(text), len(other)) > _LONGEST_COMPARED:
        return Markup("<mark>{}</mark>" if text and other and text != other else "{}").format(text or "")
    steps = SequenceMatcher(None, text, other, autojunk=False).get_opcodes()
    if sum(end - start for kind, start, end, _, _ in steps if kind == "equal") < len(text) / 2:
        return Markup("<mark>{}</mark>").format(text)
    parts = ((kind, text[start:end]) for kind, start, end, _, _ in steps if start < end)
    return Markup("").join(part if kind == "equal" else Markup("<mark>{}</mark>").format(part) for kind, part in parts)


def for_people(problem: Problem) -> str:
    """Without the advice that needs a terminal."""
    return problem.message if re.search(r"\bforge\b|--", problem.hint) else f"{problem.message} {problem.hint}".strip()
