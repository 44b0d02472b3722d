"""One SELECT as the user wrote it: its inputs, its parameters, its fingerprint, and its errors with their lines.

The syntax tree is only for analysis. What DuckDB runs is the user's own text, with the parameters filled in.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from forge_dagster.core.caching import cached_property
from forge_dagster.core.digest import digest
from forge_dagster.core.errors import Diagnostics, ErrorCode, InvalidError, Location, Problem
from forge_dagster.core.table_names import find_name
from forge_dagster.core.wording import suggest
from forge_dagster.sql import binding, determinism
from forge_dagster.sql.engine import Engine, SqlError
from forge_dagster.sql.text import (
    fill_parameters,
    find_parameters,
    line_at,
    location_of_line,
    replace_parameters,
    splice,
    tokens,
)
from forge_dagster.sql.tree import Tree, parse, parse_ahead, table_name, walk, without_locations

PARAMETERS_FILE = "transforms/parameters.yaml"
_DBT_TEMPLATE = re.compile(r"\{\{\s*(ref|source|config|var)\s*\(")


@dataclass(frozen=True)
class Statement:
    """A SELECT that has been parsed."""

    #: The user's text, without semicolons.
    text: str
    #: Where the text starts.
    location: Location
    tree: Tree
    #: Whether it has a PIVOT without a list of values, whose columns come from the data.
    has_dynamic_pivot: bool

    @classmethod
    def parse(cls, engine: Engine, text: str, location: Location, hint: str = determinism.ONE_SELECT_HINT) -> Self:
        """Parse the SQL of a transform. Raise InvalidError, with `hint`, unless it is exactly one SELECT."""
        parsable = _with_placeholders(text)
        kinds = statement_kinds(engine, text, location)
        if len(kinds) != 1:
            raise InvalidError(f"This holds {len(kinds) or 'no'} statements.", location, hint, code=ErrorCode.SYNTAX)
        # DuckDB runs a dynamic PIVOT as several statements.
        has_dynamic_pivot = kinds == ["MULTI"]
        tree = parse(engine, _with_static_pivots(parsable) if has_dynamic_pivot else parsable)
        if tree is None:
            raise InvalidError("This is not a SELECT.", location, hint, code=ErrorCode.SYNTAX)
        semicolons = {start: (1, " ") for start, token in tokens(text) if token.startswith(";")}
        return cls(splice(text, semicolons), location, tree, has_dynamic_pivot)

    @staticmethod
    def parse_ahead(engine: Engine, texts: Iterable[str]) -> None:
        """Make `parse` faster for these texts, by parsing them all at once."""
        parse_ahead(engine, map(_with_placeholders, texts))

    @classmethod
    def parse_query(cls, engine: Engine, text: str, location: Location) -> Self:
        """Parse a SELECT that is no transform, such as one given to `forge query`."""
        return cls.parse(engine, text, location, hint="A query is one SELECT.")

    @cached_property
    def fingerprint(self) -> str:
        """A digest that ignores layout, comments, and the case of keywords, functions, types and tables."""
        if self.has_dynamic_pivot:
            # The tree is that of a rewritten query, so it cannot stand for this one.
            return digest([token for _, token in tokens(self.text)])
        tree = without_locations(self.tree)
        for node in walk(tree):
            if node.get("class") in ("FUNCTION", "WINDOW", "TYPE") or node.get("type") == "BASE_TABLE":
                node["qualified_name"] = [part.lower() for part in node["qualified_name"]["path"]]
                for spelling in ("type_name", "table_name", "schema_name"):
                    node.pop(spelling, None)
        return digest(tree)

    @property
    def written(self) -> "Statement":
        """The statement as it stands in the user's file. That is this one, unless it calls macros."""
        return self

    @property
    def code(self) -> dict[str, str]:
        """Its part of a step's `code`."""
        return {"code": self.fingerprint}

    @property
    def tables(self) -> dict[str, Location]:
        """The tables that it reads, as it spells them, each with the location of its first use."""
        references = [reference for reference, cte in binding.table_references(self.tree) if cte is None]
        # Going from the end of the text to its start leaves the first reference to each table in the dict.
        references.sort(key=lambda reference: -reference["query_location"])
        first = {table_name(reference): reference for reference in references}
        return {name: self.location_of(reference) for name, reference in reversed(first.items())}

    @property
    def parameters(self) -> dict[str, Location]:
        """The parameters that it uses, each with the location of its last use."""
        offsets = {name: offset for offset, name in find_parameters(self.text)}
        return {name: self.line_location(line_at(self.text, offset)) for name, offset in offsets.items()}

    @cached_property
    def referenced_names(self) -> frozenset[str] | None:
        """Every name, in lower case, that may be a column's. None if it can also read columns without naming them."""
        return binding.referenced_names(self.tree)

    def validate(self, parameters: Mapping[str, Any], diagnostics: Diagnostics, owner: str = PARAMETERS_FILE) -> None:
        """Report what makes the query unrepeatable, and the parameters that `owner` does not declare."""
        diagnostics.errors.extend(map(self._unrepeatable, determinism.find_forbidden(self.tree)))
        diagnostics.warnings.extend(map(self._unrepeatable, determinism.find_order_dependent(self.tree)))
        self.require_parameters(parameters, diagnostics, owner)

    def _unrepeatable(self, violation: determinism.Violation) -> Problem:
        node, message, hint = violation
        return self.problem_at(self._line_of(node), Problem(message, None, hint, ErrorCode.NOT_REPEATABLE))

    def require_parameters(
        self, parameters: Mapping[str, Any], diagnostics: Diagnostics, owner: str = PARAMETERS_FILE
    ) -> None:
        """Report each parameter that the query uses and `parameters` lacks. `owner` is what declares them."""
        for name, location in self.parameters.items():
            if name not in parameters:
                message, hint = f'{owner} has no parameter "{name}".', suggest(name, parameters) or "Add it there."
                if name == "today":
                    hint = "The run's date is for transforms and their expectations. Compute the value in a transform."
                diagnostics.error(message, location, hint, code=ErrorCode.UNKNOWN_NAME, fields={"parameter": name})

    def render(self, parameters: Mapping[str, Any]) -> str:
        """Return the SQL to run, with the parameters filled in. Every line keeps its number."""
        return fill_parameters(self.text, parameters)

    def explain_error(
        self, error: SqlError, statement: str, inputs: Mapping[str, Mapping[str, str]], first_line: int = 1
    ) -> Problem:
        """Restate DuckDB's error with the user's file, line and table names.

        `statement` is the SQL that failed, in which this one's text starts on `first_line`. `inputs` has the columns
        of each table that it reads.
        """
        line = (error.line_in(statement) or first_line) - first_line + 1
        if column := missing_column(error):
            return self.problem_at(line, _missing_column_problem(error, column, inputs))
        problem = error.problems[0]
        return self.problem_at(line, replace(problem, hint=problem.hint or _duckdb_hint(error)))

    def line_location(self, line: int) -> Location:
        """Return where a line of its text, counted from 1, was written."""
        return location_of_line(self.location, line)

    def problem_at(self, line: int, problem: Problem) -> Problem:
        """Return a problem with the place where a line of its text was written."""
        return replace(problem, location=self.line_location(line))

    @cached_property
    def _parsed_text(self) -> str:
        """The text to which the offsets in the tree refer."""
        return _with_placeholders(self.text)

    def location_of(self, node: Tree, rendered: str | None = None) -> Location:
        """Return the file and line of a node of its tree, or of the tree of the text `rendered` if that is given."""
        return self.line_location(self._line_of(node, rendered))

    def _line_of(self, node: Tree, rendered: str | None = None) -> int:
        if self.has_dynamic_pivot:
            return 1
        text = rendered or self._parsed_text
        size = len(text.encode())
        offsets = (each.get("query_location", -1) for each in walk(node))
        return line_at(text, next((offset for offset in offsets if 0 <= offset <= size), 0))


def statement_kinds(engine: Engine, text: str, location: Location) -> list[str]:
    """Return DuckDB's name for the kind of each statement in a text, such as SELECT. Raise for a syntax error."""
    parsable = _with_placeholders(text)
    try:
        with engine.translate_errors(parsable):
            return [statement.type.name for statement in engine.connection.extract_statements(parsable)]
    except SqlError as error:
        raise InvalidError.of(_syntax_problem(error, text, location)) from None


def missing_column(error: SqlError) -> str | None:
    """Return the name of the column that DuckDB could not find, or None for any other error."""
    match = re.search(r'(?:Referenced column|column named|^Column) "?([^"]+?)(?:"| not found)', error.message)
    # The last is what DuckDB says of `sum(cents) AS cents`.
    is_missing = re.search("not found|does not (have|exist)|before it is defined", error.message)
    return match[1] if match and is_missing else None


def _missing_column_problem(error: SqlError, column: str, inputs: Mapping[str, Mapping[str, str]]) -> Problem:
    input_columns = [name for columns in inputs.values() for name in columns]
    duckdb_candidates = re.findall(r'"(?:[^"]*\.)?([^"]*)"', error.message.partition("Candidate bindings")[2])
    message = f'There is no column "{column}" here.'
    hint = suggest(column, input_columns + duckdb_candidates)
    fields = {"column": column}
    if owner := next((table for table, columns in inputs.items() if find_name(column, columns)), None):
        hint = f"{owner} has one, but this part of the query cannot see it."
    elif len(inputs) == 1:
        [table] = inputs
        message = f'{table} has no column "{column}".'
        fields["table"] = table
    return Problem(message, None, hint, ErrorCode.UNKNOWN_COLUMN, fields)


def _duckdb_hint(error: SqlError) -> str:
    """Return the second line of DuckDB's message, unless it starts an indented list of candidates."""
    lines = error.message.strip().splitlines()
    return lines[1].strip() if len(lines) > 1 and not lines[1].startswith("\t") else ""


def _syntax_problem(error: SqlError, text: str, start: Location) -> Problem:
    last_line = text.rstrip().count("\n") + 1
    location = location_of_line(start, error.line or last_line)
    if error.code is ErrorCode.LIMIT_EXCEEDED:
        return replace(error.problems[0], location=location)
    if _DBT_TEMPLATE.search(text):
        hint = "Name inputs as tables, and parameters as $name."
        return Problem("FORGE has no templating.", location, hint, ErrorCode.SYNTAX)
    return Problem(f"This is not valid SQL: {error}", location, "Check the syntax here.", ErrorCode.SYNTAX)


def _with_placeholders(text: str) -> str:
    """Turn each `$name` into the literal `('$name')`, since DuckDB parses literals in more places than parameters."""
    return replace_parameters(text, lambda name: f"('${name}')")


def _with_static_pivots(text: str) -> str:
    """Give each dynamic PIVOT a placeholder value, since DuckDB has no syntax tree for it otherwise.

        before:  PIVOT sales ON year USING sum(amount)
        after:   PIVOT sales ON (year) IN ('') USING sum(amount)

    The subquery of `ON year IN (SELECT ...)` is joined to the whole query, so that its tables still count as inputs.
    """
    # Only dynamic pivots need sqlglot, which is slow to import.
    import sqlglot
    from sqlglot import exp

    try:
        query = sqlglot.parse_one(text, dialect="duckdb")
    except sqlglot.errors.SqlglotError:
        return text
    for pivot in query.find_all(exp.Pivot):
        if pivot.args.get("fields") or pivot.args.get("unpivot"):
            continue
        for column in list(pivot.expressions):
            if not isinstance(column, exp.In):
                column.replace(exp.In(this=exp.paren(column), expressions=[exp.Literal.string("")]))
            elif column.args.get("query"):
                query = exp.select("*").from_(exp.paren(query)).join(column.args["query"].pop())
                column.set("expressions", [exp.Literal.string("")])
    return query.sql(dialect="duckdb")
