"""One SELECT as the user wrote it. DuckDB binds this very text, with only its parameters filled in."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import duckdb

from forge_dagster.core.digest import digest
from forge_dagster.core.errors import Diagnostics, InvalidError, Location, Problem
from forge_dagster.core.quoting import literal
from forge_dagster.core.wording import suggest
from forge_dagster.sql import determinism
from forge_dagster.sql.engine import TOO_DEEP_MESSAGE, Engine, SqlError
from forge_dagster.sql.tree import Tree, parse, table_name, table_references, walk, without_locations

PARAMETERS_FILE = "transforms/parameters.yaml"
_ONE_SELECT = "A transform is one SELECT, and FORGE writes its result."


@dataclass(frozen=True)
class Statement:
    """`place` is where the text starts. `pivots` says that its columns come from the data."""

    text: str
    location: Location
    tree: Tree
    has_dynamic_pivot: bool

    @classmethod
    def parse(cls, engine: Engine, text: str, location: Location) -> Self:
        probe = _probe(text)
        try:
            with engine.translate_errors(probe):
                kinds = [statement.type.name for statement in engine.connection.extract_statements(probe)]
        except SqlError as error:
            at = _below(location, error.line or text.rstrip().count("\n") + 1)
            if error.problems[0].message == TOO_DEEP_MESSAGE:
                raise InvalidError(TOO_DEEP_MESSAGE, at, error.problems[0].hint) from None
            if re.search(r"\{\{\s*(ref|source|config|var)\s*\(", text):
                raise InvalidError(
                    "FORGE has no templating.", at, "Name inputs as tables, and parameters as $name."
                ) from None
            raise InvalidError(f"This is not valid SQL: {error}", at, "Check the syntax here.") from None
        if len(kinds) != 1:
            raise InvalidError(f"This holds {len(kinds) or 'no'} statements.", location, _ONE_SELECT)
        text = splice(text, {start: (1, " ") for start, token in tokens(text) if token.startswith(";")})
        pivots = kinds == ["MULTI"]
        tree = parse(engine, _with_fixed_pivots(probe) if pivots else probe)
        if tree is None:
            raise InvalidError("This is not a SELECT.", location, _ONE_SELECT)
        return cls(text, location, tree, pivots)

    @classmethod
    def parse_query(cls, engine: Engine, text: str, location: Location) -> Self:
        """The same for a SELECT that is no transform."""
        try:
            return cls.parse(engine, text, location)
        except InvalidError as error:
            problem = error.problems[0]
            hint = "A query is one SELECT." if problem.hint == _ONE_SELECT else problem.hint
            raise InvalidError(problem.message, problem.location, hint) from None

    @cached_property
    def fingerprint(self) -> str:
        if self.has_dynamic_pivot:
            return digest([token for _, token in tokens(self.text)])
        tree = without_locations(self.tree)
        for node in walk(tree):
            if node.get("class") in ("FUNCTION", "WINDOW", "TYPE") or node.get("type") == "BASE_TABLE":
                node["qualified_name"] = [part.lower() for part in node["qualified_name"]["path"]]
                for spelling in ("type_name", "table_name", "schema_name"):
                    node.pop(spelling, None)
        return digest(tree)

    @property
    def tables(self) -> dict[str, Location]:
        """The tables that it reads, as it spells them, and where it first does."""
        references = [reference for reference, cte in table_references(self.tree) if cte is None]
        references.sort(key=lambda reference: -reference["query_location"])
        first = {table_name(reference): reference for reference in references}
        return {name: self.location_of(reference) for name, reference in reversed(first.items())}

    @property
    def parameters(self) -> dict[str, Location]:
        last = {name: start for start, name in _placeholders(self.text)}
        return {name: location_at(self.location, self.text, start) for name, start in last.items()}

    @cached_property
    def referenced_names(self) -> frozenset[str] | None:
        """Every name, in lower case, that may be a column's. None if it also reads columns without naming them."""
        columns: set[str] = set()
        tables: set[str] = set()
        # A table's name in the place of a column stands for its whole row.
        last_names: set[str] = set()
        for node in walk(self.tree):
            if node.get("type") == "BASE_TABLE":
                tables |= {node["table_name"].lower(), node["alias"].lower()}
            takes_all = (
                node.get("type") in ("STAR", "POSITIONAL_REFERENCE", "PIVOT") or node.get("ref_type") == "NATURAL"
            )
            if takes_all or (node.get("type") == "BASE_TABLE" and node["column_name_alias"]):
                return None
            # A function's qualifier may be its first argument, as in name.upper().
            path = (
                node["qualified_name"]["path"][:-1] if node.get("class") == "FUNCTION" else node.get("column_names", [])
            )
            columns |= {name.lower() for name in (*path, *node.get("using_columns", ()))}
            last_names |= {path[-1].lower()} if path else set()
        return None if last_names & tables else frozenset(columns)

    def validate(self, parameters: Mapping[str, Any], diagnostics: Diagnostics, owner: str = PARAMETERS_FILE) -> None:
        for node, what, hint in determinism.find_forbidden(self.tree):
            diagnostics.error(what, self.location_of(node), hint)
        for node, what, hint in determinism.find_order_dependent(self.tree):
            diagnostics.warn(what, self.location_of(node), hint)
        self.require_parameters(parameters, diagnostics, owner)

    def require_parameters(
        self, parameters: Mapping[str, Any], diagnostics: Diagnostics, owner: str = PARAMETERS_FILE
    ) -> None:
        """`owner` is what declares the parameters."""
        for name, location in self.parameters.items():
            if name not in parameters:
                hint = suggest(name, parameters) or "Add it there."
                diagnostics.error(f'{owner} has no parameter "{name}".', location, hint)

    def render(self, parameters: Mapping[str, Any]) -> str:
        """The text to run. Every line stays the line that it was."""
        return fill_parameters(self.text, parameters)

    def explain_error(self, error: SqlError, statement: str, inputs: Mapping[str, Mapping[str, str]]) -> Problem:
        """DuckDB's complaint about `statement`, which holds the text from its first line, in the user's terms."""
        location = _below(self.location, error.line_in(statement) or 1)
        if column := missing_column(error):
            owners = [table for table, columns in inputs.items() if column.lower() in map(str.lower, columns)]
            known = [name for columns in inputs.values() for name in columns]
            in_scope = re.findall(r'"(?:[^"]*\.)?([^"]*)"', error.message.partition("Candidate bindings")[2])
            if len(inputs) == 1 and not owners:
                return Problem(
                    f'{next(iter(inputs))} has no column "{column}".', location, suggest(column, known + in_scope)
                )
            hint = f"{owners[0]} has one, but it is not in reach." if owners else suggest(column, known + in_scope)
            return Problem(f'There is no column "{column}" here.', location, hint)
        rest = [line.strip() for line in error.message.strip().splitlines()[1:2] if not line.startswith("\t")]
        return Problem(error.problems[0].message, location, error.problems[0].hint or "".join(rest))

    @cached_property
    def _probed(self) -> str:
        return _probe(self.text)

    def location_of(self, node: Tree, rendered: str | None = None) -> Location:
        """Of a node of its own tree, or of the `rendered` text's."""
        probe = rendered or self._probed
        offsets = (item.get("query_location", -1) for item in walk(node))
        known = (offset for offset in offsets if 0 <= offset <= len(probe.encode()))
        return self.location if self.has_dynamic_pivot else location_at(self.location, probe, next(known, 0))


def missing_column(error: SqlError) -> str | None:
    found = re.search(r'(?:Referenced column|column named|^Column) "?([^"]+?)(?:"| not found)', error.message)
    return found[1] if found and re.search("not found|does not (have|exist)", error.message) else None


def _placeholders(text: str) -> Iterator[tuple[int, str]]:
    content = text.encode()
    for start, token in tokens(text) if "$" in text else ():
        # The tokenizer may part the name from its $, and a name is short.
        following = content[start : start + 1000].decode(errors="ignore") if token.startswith("$") else ""
        if name := re.match(r"\$(\w+)(?![\w$])", following):
            yield start, name[1]


def _filled(text: str, value: Callable[[str], str]) -> str:
    return splice(text, {start: (1 + len(name.encode()), value(name)) for start, name in _placeholders(text)})


def fill_parameters(text: str, parameters: Mapping[str, Any]) -> str:
    return _filled(text, lambda name: literal(parameters[name]))


def _probe(text: str) -> str:
    """The text to parse. Literals may stand in more places than DuckDB's own parameters."""
    return _filled(text, lambda name: f"('${name}')")


def location_at(start: Location, text: str, offset: int) -> Location:
    return _below(start, text.encode()[:offset].count(b"\n") + 1)


def _below(start: Location, line: int) -> Location:
    return Location(start.file, (start.line or 1) + line - 1)


def tokens(text: str) -> list[tuple[int, str]]:
    """Each token's byte offset and text, without comments and with keywords in lower case."""
    content, starts = text.encode(), duckdb.tokenize(text)
    ends = [start for start, _ in starts[1:]] + [len(content)]
    found = [
        (start, content[start:end].decode().strip(), kind.name)
        for (start, kind), end in zip(starts, ends, strict=False)
    ]
    return [(start, token.lower() if kind == "keyword" else token) for start, token, kind in found if kind != "comment"]


def splice(text: str, edits: Mapping[int, tuple[int, str]]) -> str:
    """Each edit replaces some bytes from an offset on."""
    content, pieces, end = text.encode(), [], 0
    for start, (length, replacement) in sorted(edits.items()):
        pieces += [content[end:start], replacement.encode()]
        end = start + length
    return b"".join([*pieces, content[end:]]).decode()


def _with_fixed_pivots(text: str) -> str:
    """DuckDB has no tree for a PIVOT that takes its columns from the data, so give each a column to analyse."""
    import sqlglot
    from sqlglot import exp

    try:
        query = sqlglot.parse_one(text, dialect="duckdb")
    except sqlglot.errors.SqlglotError:
        return text
    for pivot in query.find_all(exp.Pivot):
        for column in [] if pivot.args.get("fields") or pivot.args.get("unpivot") else list(pivot.expressions):
            if not isinstance(column, exp.In):
                column.replace(exp.In(this=exp.paren(column), expressions=[exp.Literal.string("")]))
            elif column.args.get("query"):
                query = exp.select("*").from_(exp.paren(query)).join(column.args["query"].pop())
                column.set("expressions", [exp.Literal.string("")])
    return query.sql(dialect="duckdb")
