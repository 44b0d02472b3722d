"""Users' names and texts as Python source, laid out as ruff would."""

import keyword
import re
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence

LINE_LENGTH = 120
INDENT = "    "
#: What generated annotations and method bodies refer to. A field, method or argument of the same name would hide it.
USED_NAMES = frozenset(
    {"bool", "dict", "float", "int", "list", "str", "tuple", "self", "dt", "models", "runtime"}
    | {"Annotated", "Any", "Decimal", "Iterator", "Literal", "UUID", "Unpack", "annotations", "dataclass"}
)


class Scope:
    """Hands out the names of one module, class or signature. A name that is not free gets a _ at its end."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {*USED_NAMES, *keyword.kwlist, *taken}

    def add(self, name: str) -> str:
        free = identifier(name)
        while free in self._taken:
            free += "_"
        self._taken.add(free)
        return free

    def add_all(self, names: Iterable[str]) -> dict[str, str]:
        """Return the Python name for each name. Those that can stay as they are do, whatever their order."""
        names = list(names)
        kept = {name for name in names if name == identifier(name) and name not in self._taken}
        self._taken |= kept
        return {name: name if name in kept else self.add(name) for name in names}


def identifier(name: str) -> str:
    """Return a public Python name, such as `net_price` for "net price" and `n2nd` for "2nd"."""
    written = "".join(each if f"_{each}".isidentifier() else " " for each in name)
    joined = "_".join(written.split()).lstrip("_")
    # Python reads names in this form.
    return unicodedata.normalize("NFKC", joined if joined.isidentifier() else f"n{joined}")


def class_name(*names: str) -> str:
    """Return names as one in CamelCase, such as `InTownRow` for "in_town" and "Row"."""
    words = (word for name in names for word in identifier(name).split("_"))
    return "".join(word[:1].upper() + word[1:] for word in words)


def _escaped(text: str) -> str:
    return "".join(each if each.isprintable() and each != "\\" else repr(each)[1:-1] for each in text)


def string(text: str) -> str:
    """Return a text as a literal."""
    if text.count('"') > text.count("'"):
        return "'" + _escaped(text).replace("'", "\\'") + "'"
    return '"' + _escaped(text).replace('"', '\\"') + '"'


def docstring(*paragraphs: str, depth: int) -> list[str]:
    """Return the lines of a docstring, or none if there is no text. The texts keep their line breaks."""
    text = "\n\n".join(filter(None, map(str.strip, paragraphs)))
    indent = INDENT * depth
    width = LINE_LENGTH - len(indent) - len('""""""')
    lines = []
    for line in text.splitlines():
        # A quote needs a backslash where it could be part of the three that end the docstring.
        safe = re.sub(r'"(?=""|"?$)|^"', r'\\"', _escaped(line.expandtabs(4)))
        lines += textwrap.wrap(safe, width, break_long_words=False, break_on_hyphens=False) or [""]
    if len(lines) <= 1:
        return [f'{indent}"""{line}"""' for line in lines]
    return [f'{indent}"""{lines[0]}', *(indent + line if line else "" for line in lines[1:]), f'{indent}"""']


def bracketed(start: str, items: Sequence[str], end: str, *, depth: int) -> list[str]:
    """Return a call, a signature or a collection: on one line if it fits, and otherwise with a line for each item."""
    indent = INDENT * depth
    line = f"{indent}{start}{', '.join(items)}{end}"
    if len(line) <= LINE_LENGTH or not items:
        return [line]
    return [indent + start, *(f"{indent}{INDENT}{item}," for item in items), indent + end]


def separated(blocks: Iterable[Sequence[str]], blank_lines: int) -> list[str]:
    """Return the lines of all blocks that have any, with blank lines between them."""
    lines: list[str] = []
    for block in filter(None, blocks):
        lines += [*[""] * blank_lines, *block] if lines else block
    return lines
