"""Finds the tables that a query reads as of another time, and replaces each by a view of that time's rows.

    before:  FROM objects.Customer(valid_at := DATE '2024-01-01') c
    after:   FROM forge.t1 c

It works on tokens and not on the syntax tree, so that the rest of the user's text stays as it is.
"""

from collections.abc import Callable
from dataclasses import dataclass

from forge_dagster.core.errors import Location
from forge_dagster.core.table_names import TableName
from forge_dagster.sql.text import location_at, splice, tokens

TIME_ARGUMENTS = ("valid_at", "known_at")
#: Functions whose named arguments are the names of fields, which may happen to be valid_at or known_at.
_STRUCT_FUNCTIONS = ("struct_pack", "struct_insert", "struct_update", "union_value")


@dataclass(frozen=True)
class TimeTravelCall:
    """A table that a query calls like a function, to read it as of a time."""

    table: str
    #: The text between the brackets.
    arguments: str
    location: Location


def replace_time_travel_calls(text: str, start: Location, bind: Callable[[TimeTravelCall], str]) -> str:
    """Replace each call by the name of the view that `bind` makes for it. Every line keeps its number."""
    found, content = tokens(text), text.encode()
    offsets = [offset for offset, _ in found]
    # The padding lets the loop look ahead at the end of the text.
    words = [token for _, token in found] + [""] * 3
    edits, position = {}, 0
    while position < len(found):
        opening = position + (3 if words[position + 1] == "." else 1)
        name = ".".join(_unquote(word) for word in words[position:opening:2])
        is_call = words[opening : opening + 1] == ["("] and _is_time_travel(name, words[opening + 1 : opening + 3])
        if is_call and (closing := _closing_bracket(words, opening)):
            first, last = offsets[position], offsets[closing]
            arguments = content[offsets[opening] + 1 : last].decode()
            view = bind(TimeTravelCall(name, arguments, location_at(start, text, first)))
            edits[first] = last + 1 - first, view + "\n" * content[first:last].count(b"\n")
            position = closing
        position += 1
    return splice(text, edits)


def _is_time_travel(name: str, first_words: list[str]) -> bool:
    """Return whether a call reads a table as of a time. `first_words` are the two tokens after its bracket."""
    if TableName.parse(name.lower()).is_ontology:
        return True
    if name.lower() in _STRUCT_FUNCTIONS or not name[:1].isalpha():
        return False
    return first_words[0].lower() in TIME_ARGUMENTS and first_words[1][:1] in (":", "=")


def _closing_bracket(words: list[str], opening: int) -> int | None:
    depth = 0
    for position in range(opening, len(words)):
        depth += {"(": 1, ")": -1}.get(words[position], 0)
        if not depth:
            return position
    return None


def _unquote(word: str) -> str:
    return word[1:-1].replace('""', '"') if word.startswith('"') else word
