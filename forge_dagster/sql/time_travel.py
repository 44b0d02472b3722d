"""Tables that a query reads at a time of their own, as in objects.Customer(valid_at := DATE '2024-01-01')."""

from collections.abc import Callable
from dataclasses import dataclass

from forge_dagster.core.errors import Location
from forge_dagster.sql.statement import location_at, splice, tokens

TIME_ARGUMENTS = ("valid_at", "known_at")


@dataclass(frozen=True)
class TimeTravelCall:
    """`arguments` is the text between the brackets."""

    table: str
    arguments: str
    location: Location


def replace_time_travel_calls(text: str, start: Location, bind: Callable[[TimeTravelCall], str]) -> str:
    """`bind` names a view for a call. Every line stays the line that it was."""
    found, content = tokens(text), text.encode()
    words = [token for _, token in found] + [""] * 3
    edits, position = {}, 0
    while position < len(found):
        opening = position + (3 if words[position + 1] == "." else 1)
        name = ".".join(_unquoted(word) for word in words[position:opening:2])
        is_call = words[opening : opening + 1] == ["("] and _takes_times(name, words[opening + 1 : opening + 3])
        if is_call and (closing := _closing(words, opening)):
            first, last = found[position][0], found[closing][0]
            call = TimeTravelCall(name, content[found[opening][0] + 1 : last].decode(), location_at(start, text, first))
            edits[first] = last + 1 - first, bind(call) + "\n" * content[first:last].count(b"\n")
            position = closing
        position += 1
    return splice(text, edits)


def _takes_times(name: str, first: list[str]) -> bool:
    if name.lower().startswith(("objects.", "links.")):
        return True
    is_function = (
        name.lower() in ("struct_pack", "struct_insert", "struct_update", "union_value") or not name[:1].isalpha()
    )
    return not is_function and first[0].lower() in TIME_ARGUMENTS and first[1][:1] in (":", "=")


def _closing(words: list[str], opening: int) -> int | None:
    depth = 0
    for position in range(opening, len(words)):
        depth += {"(": 1, ")": -1}.get(words[position], 0)
        if not depth:
            return position
    return None


def _unquoted(word: str) -> str:
    return word[1:-1].replace('""', '"') if word.startswith('"') else word
