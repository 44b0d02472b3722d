"""Reads files of CREATE MACRO statements.

DuckDB gives no syntax tree for such a statement. So it checks the syntax, and the tokens then tell where the name, the
parameters and the body lie. Each of these is parsed as part of a SELECT.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from forge_dagster.core.digest import digest
from forge_dagster.core.errors import Diagnostics, ErrorCode, InvalidError, Location, Problem
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.macros.substitution import ORIGIN, Origin, free_columns
from forge_dagster.sql.statement import Statement, statement_kinds
from forge_dagster.sql.text import find_parameters, location_at, splice, tokens
from forge_dagster.sql.tree import Tree, parse, walk

_HEADER = re.compile(r"create (or replace )?(temp |temporary )?(macro|function) (if not exists )?(main \. )?")
_HINT = "Write CREATE MACRO name(parameter, ...) AS expression;"
#: A `$name` travels through a syntax tree as a text literal that starts with this.
_PARAMETER_MARK = "_forge_parameter:"


class MacroParameter(NamedTuple):
    #: In lower case.
    name: str
    #: For a parameter with a type: a CAST to that type.
    cast: Tree | None
    default: Tree | None


class Overload(NamedTuple):
    """One list of parameters with its body. Each node of the trees has its `ORIGIN`."""

    parameters: tuple[MacroParameter, ...]
    #: An expression, or a query for a table macro.
    body: Tree
    is_table: bool
    fingerprint: str


@dataclass(frozen=True)
class Macro:
    name: str
    location: Location
    overloads: tuple[Overload, ...] = ()
    #: What is wrong with its definition. A call then repeats this, in place of saying that there is no such function.
    problems: tuple[Problem, ...] = ()

    @property
    def fingerprint(self) -> str:
        return digest([overload.fingerprint for overload in self.overloads])


#: By their names in lower case.
Macros = Mapping[str, Macro]


class _Token(NamedTuple):
    offset: int
    text: str


def is_macro_file(text: str) -> bool:
    """Return whether an SQL file starts with CREATE MACRO, and so is no transform."""
    if "create" not in text.lower():
        return False
    return _HEADER.match("".join(f"{token} " for _, token in tokens(text)[:8]).lower()) is not None


def read_macros(engine: Engine, files: Mapping[str, str], diagnostics: Diagnostics) -> Macros:
    """Return the macros in these files, given with their texts. Report each definition that is wrong."""
    macros: dict[str, Macro] = {}
    for file, text in files.items():
        reader = _FileReader(engine, file, text)
        for statement in filter(None, _split([_Token(*token) for token in tokens(text)], ";", any_depth=True)):
            with diagnostics.collect():
                macro = reader.read(statement)
                diagnostics.errors.extend(macro.problems)
                if (first := macros.setdefault(macro.name.lower(), macro)) is not macro:
                    message = f"{first.location} already declares the macro {first.name}."
                    raise InvalidError(message, macro.location, "Rename one of them.", code=ErrorCode.DUPLICATE_NAME)
    return macros


def tree_with_origins(engine: Engine, statement: Statement, macro: str = "") -> Tree:
    """Return a statement's tree with the `ORIGIN` of each node, in a form that keeps its `$name`s when it is rendered.

    `restore_parameters` turns the rendered text back into the user's notation.
    """
    # DuckDB reads `x IN $list` as a call of contains, but `x IN ('text')` as a list of one value. So these stay.
    lists = {start for (_, before), (start, _) in pairwise(tokens(statement.text)) if before == "in"}
    marks = {
        start: (1 + len(name.encode()), f"('{_PARAMETER_MARK}{name}')")
        for start, name in find_parameters(statement.text)
        if start not in lists
    }
    text = splice(statement.text, marks)
    tree = parse(engine, text)
    assert tree is not None
    size = len(text.encode())
    for node in walk(tree):
        if node.get("query_location", size) < size:
            node[ORIGIN] = Origin(location_at(statement.location, text, node["query_location"]), macro)
    return tree


def restore_parameters(rendered: str) -> str:
    return re.sub(rf"'{_PARAMETER_MARK}(\w+)'", r"$\1", rendered)


class _FileReader:
    """Reads the statements of one file."""

    def __init__(self, engine: Engine, file: str, text: str) -> None:
        self._engine = engine
        self._text = text
        self._start = Location(file, 1)

    def read(self, statement: Sequence[_Token]) -> Macro:
        location = self._location_of(statement)
        header = _HEADER.match("".join(f"{token.text} " for token in statement[:12]).lower())
        if header is None or len(statement) == len(header[0].split()):
            raise InvalidError("A file of macros holds only CREATE MACRO.", location, _HINT, code=ErrorCode.SYNTAX)
        name_token, *rest = statement[len(header[0].split()) :]
        name = _unquote(name_token.text)
        try:
            statement_kinds(self._engine, self._text_of(statement), location)
            if rest[0].text != "(":
                raise InvalidError("A macro's name cannot have a schema.", location, _HINT, code=ErrorCode.SYNTAX)
            return Macro(name, location, tuple(self._overload(name, each) for each in _split_overloads(rest)))
        except InvalidError as error:
            return Macro(name, location, problems=error.problems)

    def _overload(self, name: str, definition: Sequence[_Token]) -> Overload:
        """Read `(parameters) AS body`."""
        closing = _closing_bracket(definition)
        written = [each for each in _split(definition[1:closing], ",") if each]
        parameters = tuple(self._parameter(name, each) for each in written)
        body = definition[closing + 2 :]
        is_table = body[0].text == "table"
        statement = self._parse(body[1:], "{}") if is_table else self._parse(body, "SELECT {}")
        if statement.has_dynamic_pivot:
            raise InvalidError("A PIVOT in a macro needs its values.", statement.location, "List them with IN (...).")
        tree = tree_with_origins(self._engine, statement, name)
        if not is_table:
            [tree] = tree["select_list"]
            _require_parameters(name, tree, parameters)
        signature = [[token.text for token in each] for each in written]
        return Overload(parameters, tree, is_table, digest(signature, statement.fingerprint))

    def _parameter(self, macro: str, written: Sequence[_Token]) -> MacroParameter:
        """Read `name [type] [:= default]`."""
        texts = [token.text for token in written]
        assignment = next((index for index, text in enumerate(texts) if text in (":=", "=>")), len(texts))
        type_, default = written[1:assignment], written[assignment + 1 :]

        def expression(part: Sequence[_Token], template: str) -> Tree | None:
            return (
                tree_with_origins(self._engine, self._parse(part, template), macro)["select_list"][0] if part else None
            )

        name = _unquote(texts[0]).lower()
        return MacroParameter(name, expression(type_, "SELECT CAST(NULL AS {})"), expression(default, "SELECT {}"))

    def _parse(self, part: Sequence[_Token], template: str) -> Statement:
        return Statement.parse(self._engine, template.format(self._text_of(part)), self._location_of(part), _HINT)

    def _text_of(self, part: Sequence[_Token]) -> str:
        return self._text.encode()[part[0].offset : part[-1].offset].decode() + part[-1].text

    def _location_of(self, part: Sequence[_Token]) -> Location:
        return location_at(self._start, self._text, part[0].offset)


def _require_parameters(macro: str, body: Tree, parameters: Sequence[MacroParameter]) -> None:
    """Raise for a column that is no parameter. DuckDB refuses it too, since it would depend on the caller."""
    names = {parameter.name for parameter in parameters}
    for column in free_columns(body):
        name = column["column_names"][0]
        if name.lower() not in names and not name.lower().startswith(("current_", "localtime")):
            message, hint = f'The macro {macro} has no parameter "{name}".', "Pass each column that it needs."
            raise InvalidError(message, column[ORIGIN].location, hint, code=ErrorCode.UNKNOWN_NAME)


def _split_overloads(definitions: Sequence[_Token]) -> Iterator[Sequence[_Token]]:
    """Split `(a) AS a, (a, b) AS a + b`. The commas of a table macro's select list do not count."""
    while definitions:
        body = [token.text for token in definitions[_closing_bracket(definitions) + 2 :]]
        is_bare_query = body[0] == "table" and body[1] != "("
        first = definitions if is_bare_query else next(_split(definitions, ","))
        yield first
        definitions = definitions[len(first) + 1 :]


def _depths(part: Sequence[_Token]) -> Iterator[int]:
    """Yield how many brackets are open after each token."""
    depth = 0
    for token in part:
        depth += (token.text in ("(", "[", "{")) - (token.text in (")", "]", "}"))
        yield depth


def _closing_bracket(part: Sequence[_Token]) -> int:
    """Return the index of the bracket that closes the one with which these tokens start."""
    return list(_depths(part)).index(0)


def _split(part: Sequence[_Token], separator: str, any_depth: bool = False) -> Iterator[Sequence[_Token]]:
    start = 0
    for index, (token, depth) in enumerate(zip(part, _depths(part), strict=True)):
        if token.text == separator and (any_depth or depth == 0):
            yield part[start:index]
            start = index + 1
    yield part[start:]


def _unquote(name: str) -> str:
    return name[1:-1].replace('""', '"') if name.startswith('"') else name
