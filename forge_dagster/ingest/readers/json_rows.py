"""Finds the rows inside a JSON document, such as an API's answer, without holding all of it in memory.

A path such as `data.items` names a key at each level. In a list, a number picks that element, counting from 0, and
a key goes on in every element. So `pages.items` gives the rows of all pages.
"""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from forge_dagster.core.errors import ForgeError, Location
from forge_dagster.core.wording import suggest
from forge_dagster.ingest.readers.errors import UnreadableFileError
from forge_dagster.ingest.readers.json_parser import StreamParser

#: How deep `likely_rows_path` looks.
_MAX_LEVELS = 5
#: An object with such a key is a record itself, whatever lists it has.
_IDENTIFYING_KEY = re.compile(r"(?:.*_)?(?i:id|uuid|no)|.*[a-z]I[dD]")
#: These identify an answer, and no record.
_PAGING_KEY = re.compile("request|trace|correlation|scroll|page|next|first|last", re.IGNORECASE)
#: What APIs call their rows, and the lists beside those that hold none.
_USUAL_NAMES = ("data", "items", "results", "records", "rows", "value", "values", "features", "entries", "hits")
_UNLIKELY_NAMES = ("links", "errors", "warnings", "included", "meta", "metadata", "fields", "columns", "facets")


def rows_at(path: Path, label: str, rows_path: str) -> Iterator[tuple[int, Any]]:
    """Yield each element of the list at this path with its line. A file may hold several documents."""
    with path.open(encoding="utf-8-sig") as file:
        parser = StreamParser(file, label)
        while parser.peek():
            location = parser.location
            lists = 0
            for _ in _descend(parser, rows_path):
                lists += 1
                yield from _elements(parser, rows_path)
            if not lists:
                raise _no_list_error(path, location, rows_path)


def _descend(parser: StreamParser, path: str) -> Iterator[None]:
    """Stop before each value at a path, for the caller to parse it, and pass over all others."""
    step, _, rest = path.partition(".")
    if not path:
        yield
    elif parser.peek() == "{":
        for key in parser.keys():  # noqa: SIM118
            # A key may have dots itself.
            if f"{path}.".startswith(f"{key}."):
                yield from _descend(parser, path[len(key) + 1 :])
            else:
                parser.skip_value()
    elif parser.peek() == "[":
        for index in parser.indexes():
            if not step.isdecimal():
                yield from _descend(parser, path)
            elif step == str(index):
                yield from _descend(parser, rest)
            else:
                parser.skip_value()
    else:
        parser.skip_value()


def _elements(parser: StreamParser, rows_path: str) -> Iterator[tuple[int, Any]]:
    location = parser.location
    if parser.peek() == "[":
        for _ in parser.indexes():
            yield parser.parse_value()
    elif parser.peek() != "n" or parser.parse_value()[1] is not None:
        raise UnreadableFileError(
            f'"{rows_path}" is not a list.', location, "Change read: {rows: ...}.", fields={"setting": "rows"}
        )


def _no_list_error(path: Path, location: Location, rows_path: str) -> ForgeError:
    hint = f"{suggest(rows_path, _Survey.of(path, location.file).lists)} Mend the file, or change read: {{rows: ...}}."
    message = f'This document has no "{rows_path}".'
    return UnreadableFileError(message, location, hint.lstrip(), fields={"setting": "rows"})


def likely_rows_path(path: Path, label: str) -> str | None:
    """Return where the rows of a document seem to lie, or None if the file's own values are the rows."""
    survey = _Survey.of(path, label)
    lists = [name for name in survey.lists if not set(name.lower().split(".")) & set(_UNLIKELY_NAMES)]
    usual = [name for name in lists if name.lower().rpartition(".")[2] in _USUAL_NAMES]
    if survey.is_record or survey.has_more_documents:
        return None
    return max(usual or lists, key=survey.lists.__getitem__, default=None)


class _Survey:
    """The lists of objects in the first document of a file."""

    def __init__(self, parser: StreamParser) -> None:
        self._parser = parser
        #: The number of objects, by the path of their list.
        self.lists: Counter[str] = Counter()
        self.is_record = False
        self.has_more_documents = False

    @classmethod
    def of(cls, path: Path, label: str) -> "_Survey":
        with path.open(encoding="utf-8-sig") as file:
            parser = StreamParser(file, label)
            survey = cls(parser)
            if parser.peek() == "[":
                survey._visit_outer_list()
            elif parser.peek():
                survey._visit(())
                survey.has_more_documents = bool(parser.peek())
        return survey

    def _visit_outer_list(self) -> None:
        """Its elements are the rows, unless it is a pair of some facts and a list."""
        for index in self._parser.indexes():
            if index == 1 and self._parser.peek() == "[":
                self._visit(("1",))
            elif index:
                return
            else:
                self._parser.skip_value()

    def _visit(self, path: tuple[str, ...]) -> None:
        parser = self._parser
        if parser.peek() == "{" and len(path) < _MAX_LEVELS:
            for key in parser.keys():  # noqa: SIM118
                self.is_record |= not path and bool(_IDENTIFYING_KEY.fullmatch(key)) and not _PAGING_KEY.search(key)
                self._visit((*path, key))
        elif parser.peek() == "[":
            for _ in parser.indexes():
                if parser.peek() == "{":
                    self.lists[".".join(path)] += 1
                parser.skip_value()
        else:
            parser.skip_value()
