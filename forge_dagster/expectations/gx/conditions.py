"""Turns a `row_condition` into SQL, so that it selects rows by their exact values.

    amount + fee > 0.3 and status != "void"

becomes, with its casts left out,

    coalesce(amount + fee > 0.3, false) AND coalesce(status <> 'void', true)

Great Expectations' own conditions treat NULL as SQL does. One in pandas' syntax, like this, treats it as pandas does.
A division of exact numbers is left to `quotients`.
pandas itself evaluates what goes beyond comparisons and arithmetic, if it can hold the columns exactly.
"""

import ast
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from operator import add, mod, mul, neg, sub, truediv
from typing import Any

from forge_dagster.core import datatypes
from forge_dagster.core.errors import ErrorCode, InvalidError
from forge_dagster.core.quoting import ident, idents, literal
from forge_dagster.core.table_names import find_name
from forge_dagster.core.wording import suggest
from forge_dagster.expectations.gx import floats, quotients
from forge_dagster.expectations.gx.floats import UNROUNDED
from forge_dagster.expectations.gx.operands import USE_HOLDS, Operand, as_double, in_common_type, mark_as_revealing
from forge_dagster.expectations.gx.quotients import Numbers
from forge_dagster.expectations.gx.ranks import ROW
from forge_dagster.sql.engine import Engine

_COMPARISONS = {
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.In: "IN",
    ast.NotIn: "NOT_IN",
}
_ARITHMETIC = {ast.Add: add, ast.Sub: sub, ast.Mult: mul, ast.Div: truediv, ast.Mod: mod}
_AS_SQL: dict[Callable[..., Any], str] = {
    add: "{} + {}",
    sub: "{} - {}",
    mul: "{} * {}",
    truediv: "{} / {}",
    # Python's remainder has the sign of the divisor, and SQL's that of the dividend.
    mod: "{0} % {1} + if(sign({0} % {1}) = -sign({1}), {1}, 0)",
    neg: "-{}",
    abs: "abs({})",
}
_KEEP_SIMPLE = f"Keep to comparisons and arithmetic. Or: {USE_HOLDS}"
_NULL_TESTS = {"isnull": "IS NULL", "isna": "IS NULL", "notnull": "IS NOT NULL", "notna": "IS NOT NULL"}
_TOKENS = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]*)`|[&|]""")
#: Names that pandas knows in a query, besides those of the columns.
_BUILT_IN = ("index", "inf", "Inf", "Timestamp", "datetime")


class _OnlyPandasError(Exception):
    """The query uses something that has no translation to SQL."""


@dataclass(frozen=True)
class Conditions:
    """Translates conditions on some rows to SQL."""

    engine: Engine
    #: The query for the rows, which have `ROW` as well as the `columns`.
    rows: str
    columns: Mapping[str, str]

    def column(self, name: str) -> Operand:
        if (found := find_name(name, self.columns)) is None:
            message, hint = f'There is no column "{name}".', suggest(name, self.columns)
            raise InvalidError(message, hint=hint, code=ErrorCode.UNKNOWN_COLUMN, fields={"column": name})
        return Operand(found, ident(found), self.columns[found])

    def sql(self, condition: Any) -> str:
        """Return the SQL for one of Great Expectations' condition objects."""
        if condition.type in ("and", "or"):
            return "(" + f" {condition.type} ".join(map(self.sql, condition.conditions)) + ")"
        if condition.type == "pass_through":
            return _PandasQuery(self, condition.pass_through_filter).sql()
        column = self.column(condition.column.name)
        if condition.type == "nullity":
            return f"({column.sql} IS {'' if condition.is_null else 'NOT '}NULL)"
        other = condition.parameter if condition.type == "comparison" else self.column(condition.other_column.name)
        return self.compare(column, str(condition.operator), other)

    def compare(self, left: Any, operator: str, right: Any) -> str:
        """Return SQL that compares two operands or values exactly. For IN and NOT_IN, `right` is a list of values."""
        is_membership = operator in ("IN", "NOT_IN")
        sides = [left, *right] if is_membership else [left, right]
        if any(isinstance(side, Numbers) for side in sides):
            return self._compare_fractions(operator, sides)
        operands = [side for side in sides if isinstance(side, Operand)]
        values = [side for side in sides if not isinstance(side, Operand)]
        ordered = operator.startswith(("<", ">"))
        columns, literals = in_common_type(self.engine, operands, values, ordered)
        # Put the SQL for the sides back into their order.
        first, *others = [(columns if isinstance(side, Operand) else literals).pop(0) for side in sides]
        if ordered:
            return f"({first} {operator} {others[0]})"
        equal = f"coalesce({first} IN ({', '.join(others) or 'NULL'}), false)"
        known = " AND ".join(f"{operand.sql} IS NOT NULL" for operand in operands)
        return f"if({known}, {'NOT ' if operator in ('!=', 'NOT_IN') else ''}{equal}, NULL)"

    def _compare_fractions(self, operator: str, sides: Sequence[Any]) -> str:
        """Compare in Python, and return SQL that looks up the outcome for a row."""
        import pyarrow as pa

        ordered = operator.startswith(("<", ">"))
        left, *others = [quotients.numbers_of(self.engine, self.rows, side, ordered) for side in sides]
        outcomes = pa.array(quotients.compare(left, operator, others), pa.bool_())
        numbers = self.engine.arrow(f"SELECT {ROW} FROM ({self.rows}) ORDER BY 1").column(0)
        table = self.engine.load_arrow(pa.table({"number": numbers, "holds": outcomes}))
        return f"(SELECT outcome.holds FROM {table} outcome WHERE outcome.number = {ROW})"


def _join_conditions(node: ast.BoolOp, parts: Iterable[str]) -> str:
    return "(" + (" AND " if isinstance(node.op, ast.And) else " OR ").join(parts) + ")"


def _exact_part(term: Operand | Decimal | int) -> str:
    """Return SQL for a term of arithmetic without floats, in a type that leaves room for the result."""
    if isinstance(term, Operand):
        return f"{term.sql}::BIGINT" if term.type == "INTEGER" else term.sql
    return f"({term})"


def _float_parts(terms: Sequence[Operand | Decimal | int]) -> list[str]:
    """Return SQL for the terms of arithmetic with a float: as FLOAT if that holds them all, and else as DOUBLE."""
    written = [Decimal(term) for term in terms if not isinstance(term, Operand)]
    for number in written:
        if abs(number) > floats.LARGEST_WHOLE and floats.side(number, "DOUBLE"):
            raise InvalidError(f"{floats.TOO_LARGE}: {number}.", hint=USE_HOLDS)
    all_single = all(term.type == "FLOAT" for term in terms if isinstance(term, Operand))
    type_ = "FLOAT" if all_single and not any(floats.side(number, "FLOAT") for number in written) else "DOUBLE"
    doubles = [as_double(term) if isinstance(term, Operand) else literal(float(term)) for term in terms]
    return [f"CAST({double} AS {type_})" for double in doubles]


class _PandasQuery:
    """Translates a condition in the syntax of pandas' DataFrame.query, by way of Python's syntax tree."""

    def __init__(self, conditions: Conditions, text: str) -> None:
        self._conditions = conditions
        #: The column name behind each placeholder for a name in backticks.
        self._quoted: dict[str, str] = {}
        self._source = _TOKENS.sub(self._as_python, text).strip()
        try:
            self._tree = ast.parse(self._source, mode="eval").body
        except (SyntaxError, ValueError):
            raise InvalidError(
                "The row_condition is no pandas query.", hint='Write it like status == "paid".'
            ) from None

    def _as_python(self, token: re.Match[str]) -> str:
        """Rewrite a token that Python would misread. In a query, & and | bind as loosely as `and` and `or`."""
        if token[2] is None:
            return {"&": " and ", "|": " or "}.get(token[0], token[0])
        placeholder = f"_quoted_{len(self._quoted)}"
        self._quoted[placeholder] = token[2]
        return placeholder

    def sql(self) -> str:
        return self._selection(self._tree)

    def _selection(self, node: ast.expr) -> str:
        """Return SQL for a condition, leaving to pandas only those parts of an `and` or `or` that need it."""
        if isinstance(node, ast.BoolOp):
            return _join_conditions(node, map(self._selection, node.values))
        try:
            return self._condition(node)
        except _OnlyPandasError:
            return self._by_pandas(node)

    def _condition(self, node: ast.expr) -> str:
        """Return SQL for a condition, or raise _OnlyPandasError."""
        match node:
            case ast.BoolOp(_, parts):
                return _join_conditions(node, map(self._condition, parts))
            case ast.UnaryOp(ast.Not() | ast.Invert(), part):
                return f"(NOT {self._condition(part)})"
            case ast.Compare(left, operators, rights):
                pairs = zip([left, *rights], operators, rights, strict=False)
                return "(" + " AND ".join(self._comparison(*pair) for pair in pairs) + ")"
            case ast.Call(ast.Attribute(ast.Name(name), method), [], []) if method in _NULL_TESTS:
                return f"({self._column(name).sql} {_NULL_TESTS[method]})"
            case ast.Call(ast.Attribute(left, "isin"), [right], []):
                return self._comparison(left, ast.In(), right)
            case ast.Call(ast.Attribute(middle, "between"), [low, high], []):
                return self._condition(ast.Compare(low, [ast.LtE(), ast.LtE()], [middle, high]))
            case ast.Name(name) if self._column(name).type == "BOOLEAN":
                return self._column(name).sql
        raise _OnlyPandasError

    def _comparison(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> str:
        operator = _COMPARISONS.get(type(op), "")
        one = self._term(left)
        if isinstance(right, ast.List | ast.Tuple):
            operator = {"==": "IN", "!=": "NOT_IN"}.get(operator, operator)
            other = [self._term(item) for item in right.elts]
        else:
            other = self._term(right)
        operands = [side for side in (one, other) if isinstance(side, Operand)]
        is_membership = operator in ("IN", "NOT_IN")
        reads_rows = operands or isinstance(one, Numbers) or isinstance(other, Numbers)
        if not operator or not reads_rows or is_membership != isinstance(other, list):
            raise _OnlyPandasError
        sql = self._conditions.compare(one, operator, other)
        # To pandas a missing value differs from all others, except that integers and booleans have SQL's NULL.
        if not is_membership and any(operand.type in ("BOOLEAN", *datatypes.INTEGERS) for operand in operands):
            return sql
        return f"coalesce({sql}, {operator in ('!=', 'NOT_IN')})"

    def _term(self, node: ast.expr) -> Any:
        """Return what a side of a comparison stands for: an operand, the numbers that a division gives, or a value."""
        match node:
            case ast.Name(name) if name not in _BUILT_IN or find_name(name, self._conditions.columns):
                return self._column(name)
            case ast.Constant(float()):
                return UNROUNDED.create_decimal((ast.get_source_segment(self._source, node) or "").replace("_", ""))
            case ast.Constant(str() | int() as value):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float()) as number):
                return UNROUNDED.minus(self._term(number))
            case ast.UnaryOp(ast.USub(), part):
                return self._arithmetic(neg, [part])
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return self._arithmetic(_ARITHMETIC[type(op)], [left, right])
            case ast.Call(ast.Name("abs"), [part], []) | ast.Call(ast.Attribute(part, "abs"), [], []):
                return self._arithmetic(abs, [part])
        raise _OnlyPandasError

    def _arithmetic(self, function: Callable[..., Any], nodes: Sequence[ast.expr]) -> Operand | Numbers:
        """Apply arithmetic in SQL, or on fractions in Python if DuckDB would turn exact numbers into a float."""
        engine, rows = self._conditions.engine, self._conditions.rows
        terms = [self._term(node) for node in nodes]
        if any(isinstance(term, str) for term in terms):
            raise _OnlyPandasError
        types = [term.type for term in terms if isinstance(term, Operand)]
        if not all(map(datatypes.is_number, types)):
            raise _OnlyPandasError
        if not any(isinstance(term, Numbers) for term in terms):
            has_float = any(type_ in datatypes.FLOATS for type_ in types)
            parts = _float_parts(terms) if has_float else map(_exact_part, terms)
            sql = f"({_AS_SQL[function].format(*parts)})"
            [(_, type_)] = engine.describe(f"SELECT {sql} FROM ({rows})")
            if has_float or type_ not in datatypes.FLOATS:
                return Operand("the calculated number", sql, datatypes.storable_type(type_))
        return quotients.calculate(function, [quotients.numbers_of(engine, rows, term) for term in terms])

    def _column(self, name: str) -> Operand:
        return self._conditions.column(self._quoted.get(name, name))

    def _by_pandas(self, part: ast.expr) -> str:
        """Let pandas evaluate a condition, and return SQL that looks up the rows which it selected."""
        import pyarrow as pa

        engine, rows = self._conditions.engine, self._conditions.rows
        nodes = list(ast.walk(part))
        functions = [node.func for node in nodes if isinstance(node, ast.Call)]
        names = {node.id for node in nodes if isinstance(node, ast.Name) and node not in functions}
        names -= {name for name in _BUILT_IN if not find_name(name, self._conditions.columns)}
        columns = {name: self._column(name) for name in sorted(names)}
        for column in columns.values():
            self._require_exact_in_pandas(column)
        self._require_whole_numbers_kept(nodes, list(columns.values()))
        query = f"SELECT {idents([ROW, *(column.name for column in columns.values())])} FROM ({rows}) ORDER BY 1"
        with engine.translate_errors(query):
            frame = engine.connection.execute(query).df().set_axis([ROW, *columns], axis="columns")
        try:
            selected = frame.query(ast.unparse(part), local_dict={}, global_dict={})[ROW]
        except Exception as error:
            refusal = InvalidError(f"pandas cannot evaluate the row_condition: {error}", hint=USE_HOLDS)
            refusal.redacted = f"pandas cannot evaluate the row_condition: {type(error).__name__}."
            raise refusal from None
        return f"{ROW} IN (FROM {engine.load_arrow(pa.table({ROW: selected}))})"

    def _require_exact_in_pandas(self, column: Operand) -> None:
        """Raise if pandas would change a value of the column: a decimal, NaN, or an infinite time."""
        if datatypes.decimal_digits(column.type):
            raise column.type_error("used exactly in this row_condition", _KEEP_SIMPLE)
        if column.type in (*datatypes.FLOATS, *datatypes.TIMES):
            special = f"{'isnan' if column.type in datatypes.FLOATS else 'isinf'}({column.sql})"
            if self._conditions.engine.exists(f"FROM ({self._conditions.rows}) WHERE {special}"):
                message = f'"{column.name}" holds NaN or infinity, which pandas would change.'
                raise mark_as_revealing(InvalidError(message, hint=_KEEP_SIMPLE))

    def _require_whole_numbers_kept(self, nodes: Sequence[ast.AST], columns: Sequence[Operand]) -> None:
        """Raise if pandas would round a whole number. It makes floats of them in a query with a float or a division."""
        written = [node.value for node in nodes if isinstance(node, ast.Constant)]
        types = {column.type for column in columns if column.type in datatypes.FLOATS}
        if any(isinstance(value, float) for value in written) or any(isinstance(node, ast.Div) for node in nodes):
            types.add("DOUBLE")
        for value in written:
            if isinstance(value, int) and any(floats.side(Decimal(value), type_) for type_ in types):
                raise InvalidError(f"pandas would round {value} to a float.", hint=_KEEP_SIMPLE)
        for column in columns:
            if types and column.type == "BIGINT":
                is_rounded = f"{column.sql}::DOUBLE::HUGEINT <> {column.sql}"
                if self._conditions.engine.exists(f"FROM ({self._conditions.rows}) WHERE {is_rounded}"):
                    message = f'"{column.name}" holds a number that pandas would round to a float.'
                    raise mark_as_revealing(InvalidError(message, hint=_KEEP_SIMPLE))
