"""Reads YAML 1.2 into plain values that remember their lines, and writes it. A fraction becomes an exact Decimal."""

import io
import re
from decimal import Decimal, InvalidOperation
from functools import lru_cache
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, ScalarNode, SequenceNode
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.representer import SafeRepresenter

from forge_dagster.config.spec import LocatedDict, LocatedList
from forge_dagster.config.text import read_text
from forge_dagster.core.errors import ErrorCode, InvalidError, Location

#: Counted with aliases expanded, which is how a small file can stand for a huge one.
MAX_VALUES, MAX_DEPTH = 1_000_000, 100


def read_documents(root: Path, file: str) -> list[tuple[Any, Location]]:
    """Return each document of a file that is not empty, with its location."""
    return parse_documents(read_text(root, file), file)


def parse_documents(text: str, file: str) -> list[tuple[Any, Location]]:
    try:
        builder, nodes = _Builder(file, YAML(typ="safe", pure=True)), _compose(text)
        known: dict[int, tuple[int, int]] = {}
        extents = [_extent(node, known) for node in nodes]
        if sum(values for values, _ in extents) > MAX_VALUES:
            message = f"The YAML expands to more than the limit of {MAX_VALUES:,} values."
            raise InvalidError(message, Location(file), "Use a lookup table.", code=ErrorCode.LIMIT_EXCEEDED)
        if any(depth > MAX_DEPTH for _, depth in extents):
            raise RecursionError
        documents = [(builder.value(node), builder.location(node)) for node in nodes]
    except MarkedYAMLError as error:
        raise _syntax_error(error, file) from None
    except YAMLError as error:
        raise InvalidError(
            f"This is not valid YAML: {str(error).splitlines()[0]}.", Location(file), code=ErrorCode.SYNTAX
        ) from None
    except RecursionError:
        message = f"The YAML nests deeper than the limit of {MAX_DEPTH} levels, or an alias contains itself."
        raise InvalidError(message, Location(file), code=ErrorCode.LIMIT_EXCEEDED) from None
    return [(document, location) for document, location in documents if document is not None]


@lru_cache(maxsize=256)
def _compose(text: str) -> tuple[Any, ...]:
    """Return the parser's node for each document. A server reads the same texts for each request, and this is slow."""
    return tuple(YAML(typ="safe", pure=True).compose_all(text))


def _extent(node: Any, known: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """Return the number of values and the depth that a node would have with its aliases expanded."""
    if isinstance(node, ScalarNode):
        return 1, 0
    if id(node) not in known:
        parts = [_extent(each[1] if isinstance(node, MappingNode) else each, known) for each in node.value]
        known[id(node)] = 1 + sum(values for values, _ in parts), 1 + max((depth for _, depth in parts), default=0)
    return known[id(node)]


def read_document(root: Path, file: str) -> LocatedDict:
    """Return the one mapping that a file holds. An empty file holds an empty mapping."""
    documents = read_documents(root, file)
    if len(documents) > 1:
        raise InvalidError(
            "This file takes one YAML document.",
            documents[1][1],
            "Remove the --- above this line.",
            code=ErrorCode.SYNTAX,
        )
    if not documents:
        empty = LocatedDict()
        empty.location, empty.locations = Location(file, 1), {}
        return empty
    document, location = documents[0]
    if not isinstance(document, LocatedDict):
        raise InvalidError(
            "Expected keys with values here.", location, "Write each as key: value.", code=ErrorCode.SYNTAX
        )
    return document


def as_yaml(value: Any) -> str:
    """Return YAML that reads back as this value. A collection of scalars goes on one line."""
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer, yaml.width, yaml.sort_base_mapping_type_on_output = _Representer, 120, False  # type: ignore[assignment]
    yaml.dump(value, text)
    return text.getvalue()


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Representer.add_representer(LocatedDict, SafeRepresenter.represent_dict)
_Representer.add_representer(LocatedList, SafeRepresenter.represent_list)
_Representer.add_representer(Decimal, lambda self, value: self.represent_scalar("tag:yaml.org,2002:float", str(value)))


def _syntax_error(error: MarkedYAMLError, file: str) -> InvalidError:
    mark, opened = error.problem_mark or error.context_mark, error.context_mark
    hint = "Check the indentation, and put quotes around text that holds : # [ ] { } or starts with * or %."
    if "\\t" in str(error.problem):
        hint = "Indent with spaces, not tabs."
    elif opened and re.search("flow|quoted", error.context or ""):
        mark, hint = opened, "Close the bracket or quote that opens here, and put quotes around text with , or :."
    return InvalidError(
        f"This is not valid YAML: {error.problem}.", Location(file, mark and mark.line + 1), hint, code=ErrorCode.SYNTAX
    )


class _Builder:
    """Turns the parser's nodes into located dicts and lists."""

    def __init__(self, file: str, yaml: YAML) -> None:
        self._file = file
        self._yaml = yaml

    def location(self, node: Any) -> Location:
        return Location(self._file, node.start_mark.line + 1)

    def value(self, node: Any) -> Any:
        if isinstance(node, MappingNode):
            return self._mapping(node)
        if isinstance(node, SequenceNode):
            items = LocatedList(map(self.value, node.value))
            items.location, items.locations = self.location(node), dict(enumerate(map(self.location, node.value)))
            return items
        return self._scalar(node)

    def _mapping(self, node: MappingNode) -> LocatedDict:
        result = LocatedDict()
        result.location, result.locations = self.location(node), {}
        merged: list[Any] = []
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                raise InvalidError(
                    "A key must be plain text.", self.location(key), "Put it in quotes.", code=ErrorCode.SYNTAX
                )
            if str(key.tag).endswith(":merge"):
                bases = self.value(value)
                merged += bases if isinstance(bases, list) else [bases]
            elif key.value in result:
                first = result.locations[key.value].line
                raise InvalidError(
                    f'The key "{key.value}" is also on line {first}.',
                    self.location(key),
                    "Keep one.",
                    code=ErrorCode.SYNTAX,
                )
            else:
                result[key.value], result.locations[key.value] = self.value(value), self.location(key)
        for base in merged:
            if not isinstance(base, LocatedDict):
                raise InvalidError("<< merges keys with values only.", result.location, code=ErrorCode.SYNTAX)
            for name in [name for name in base if name not in result]:
                result[name], result.locations[name] = base[name], base.locations[name]
        return result

    def _scalar(self, node: ScalarNode) -> Any:
        kind, text = str(node.tag).rpartition(":")[2], node.value
        # A postcode such as 01067 would lose its zero as a number.
        if kind in ("str", "value", "merge") or (kind == "int" and re.fullmatch(r"0\d+", text)):
            return text
        try:
            return Decimal(text) if kind == "float" else self._yaml.constructor.construct_object(node)
        except InvalidOperation:
            return self._yaml.constructor.construct_object(node)
        except ValueError as error:
            raise InvalidError(
                f'"{text}" is not valid: {error}.', self.location(node), "Put text in quotes.", code=ErrorCode.SYNTAX
            ) from None
