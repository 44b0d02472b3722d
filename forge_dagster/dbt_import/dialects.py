"""Translates a warehouse's SQL and types to DuckDB's with sqlglot, and lists what may then mean something else."""

import re
from collections.abc import Callable
from typing import NamedTuple

import sqlglot
from sqlglot import exp
from sqlglot.errors import ErrorLevel, ParseError, SqlglotError

from forge_dagster.core import datatypes
from forge_dagster.core.errors import ForgeError, InvalidError
from forge_dagster.dbt_import.report import CannotConvertError

DUCKDB = "duckdb"
_POSTGRES = ("postgres", "redshift")
_SPARK = ("databricks", "spark")
_OTHERS = ("snowflake", "bigquery", *_POSTGRES, *_SPARK)
_WIDE_INTEGERS = dict.fromkeys(("tinyint", "smallint", "int"), "BIGINT")
#: The types that hold other values in a warehouse than the type of the same name does in DuckDB.
_SIZED_TYPES = {
    "snowflake": _WIDE_INTEGERS,
    "bigquery": _WIDE_INTEGERS | {"float": "DOUBLE", "decimal": "DECIMAL(38, 9)", "bigdecimal": "DECIMAL(38, 9)"},
    "postgres": {"decimal": "DECIMAL(38, 9)"},
    "redshift": {"decimal": "DECIMAL(18, 0)"},
    **{dialect: {"decimal": "DECIMAL(10, 0)"} for dialect in _SPARK},
}


class _Difference(NamedTuple):
    dialects: tuple[str, ...]
    applies: Callable[[exp.Expr], bool]
    note: str


def _is(*kinds: type[exp.Expr]) -> Callable[[exp.Expr], bool]:
    return lambda node: isinstance(node, kinds)


def _may_divide_integers(node: exp.Expr) -> bool:
    def is_fraction(side: exp.Expr) -> bool:
        is_cast = isinstance(side, exp.Cast) and side.to.is_type(*exp.DataType.REAL_TYPES)
        return is_cast or (side.is_number and not side.is_int)

    return isinstance(node, exp.Div) and not is_fraction(node.left.unnest()) and not is_fraction(node.right.unnest())


def _is_about_weeks(node: exp.Expr) -> bool:
    unit = node.this if isinstance(node, exp.Extract) else node.args.get("unit")
    is_week_unit = isinstance(unit, exp.Expr) and re.match("week|dow|dayofweek", unit.name.lower()) is not None
    return isinstance(node, exp.Week | exp.WeekOfYear | exp.DayOfWeek) or (
        is_week_unit and not isinstance(node, exp.Interval | exp.DateAdd)
    )


def _is_bare_type(node: exp.Expr, name: str) -> bool:
    """Return whether a node is a type that is written without a size."""
    return isinstance(node, exp.DataType) and node.is_type(name) and not node.expressions


_DIFFERENCES = (
    _Difference(
        _POSTGRES,
        _may_divide_integers,
        "Integer division: / drops the fraction of two integers there, and keeps it in DuckDB. Write // where it must.",
    ),
    _Difference(
        _OTHERS,
        _is(exp.Div, exp.Avg),
        "Division and avg give a DOUBLE in DuckDB, also for decimals, and x / 0 is infinity. Cast where digits matter.",
    ),
    _Difference(
        _OTHERS,
        _is(exp.Ordered),
        "NULL ordering: DuckDB sorts NULL last, so NULLS FIRST is added where the warehouse put it first. "
        "Text is sorted by its bytes, and ties may fall differently.",
    ),
    _Difference(
        ("postgres",),
        lambda node: _is_bare_type(node, "decimal"),
        "A NUMERIC without a size becomes DECIMAL(38, 9), and so may round. Give it a size.",
    ),
    _Difference(
        ("bigquery",),
        lambda node: _is_bare_type(node, "bigdecimal"),
        "A BIGNUMERIC becomes DECIMAL(38, 9), and so may round. Give it a size of up to 38 digits.",
    ),
    _Difference(
        _POSTGRES,
        lambda node: isinstance(node, exp.Cast) and node.to.is_type("varchar", "char") and bool(node.to.expressions),
        "A cast to a text of limited length cuts it there, and not in DuckDB. Add left where it must.",
    ),
    _Difference(
        _OTHERS,
        _is(exp.RegexpLike, exp.RegexpILike, exp.RegexpReplace, exp.RegexpExtract, exp.RegexpExtractAll, exp.SimilarTo),
        "Regular expressions are RE2's in DuckDB, without lookarounds or backreferences. Check the patterns.",
    ),
    _Difference(_OTHERS, _is_about_weeks, "Weeks start on Monday in DuckDB, and its weekdays count from Sunday as 0."),
    _Difference(
        _OTHERS,
        _is(exp.AtTimeZone, exp.ConvertTimezone),
        "Time zones: FORGE runs in UTC, whatever zone the warehouse's session had.",
    ),
    _Difference(
        _OTHERS,
        _is(exp.ApproxDistinct, exp.ApproxQuantile, exp.FarmFingerprint),
        "Approximate aggregates and hashes other than MD5 and SHA give other values in DuckDB.",
    ),
    _Difference(
        _OTHERS,
        _is(exp.JSONExtract, exp.ParseJSON, exp.Explode),
        "Semi-structured values become JSON text or lists, whose quotes, order and missing keys may differ.",
    ),
    _Difference(
        _SPARK,
        lambda node: isinstance(node, exp.Cast) and node.to.is_type(*exp.DataType.INTEGER_TYPES),
        "A cast to an integer cuts the fraction off there, and rounds in DuckDB. Add trunc where it must.",
    ),
)


def dialect_of(adapter: str) -> str:
    """Return sqlglot's name for the SQL of a dbt adapter."""
    dialect = {"sqlserver": "tsql", "synapse": "tsql", "glue": "spark"}.get(adapter, adapter)
    if sqlglot.Dialect.get(dialect) is None:
        hint = "Compile the project for DuckDB, PostgreSQL, Snowflake, BigQuery, Redshift or Databricks."
        raise InvalidError(f'The SQL of the adapter "{adapter}" cannot be translated.', hint=hint)
    return dialect


def translate(sql: str, dialect: str) -> tuple[str, list[str]]:
    """Return a query or an expression in DuckDB's SQL, and notes on what may have another meaning there."""
    if dialect == DUCKDB:
        return sql, []
    generator = sqlglot.Dialect.get_or_raise(DUCKDB).generator(pretty=True, unsupported_level=ErrorLevel.IGNORE)
    try:
        tree = sqlglot.parse_one(sql, dialect=dialect)
        translated = generator.generate(_with_sized_types(tree, dialect))
    except SqlglotError as error:
        details = error.errors[0] if isinstance(error, ParseError) and error.errors else None
        cause = f'{details["description"]}, at "{details["highlight"]}"' if details else str(error).partition("\n")[0]
        raise CannotConvertError(f"Its SQL cannot be translated: {cause}. Rewrite it for DuckDB.") from None
    notes = [each.note for each in _DIFFERENCES if dialect in each.dialects and any(map(each.applies, tree.walk()))]
    if dialect not in _OTHERS:
        notes.append(
            f"It is translated from {dialect}, whose differences from DuckDB are not listed. Compare its rows."
        )
    unsupported = dict.fromkeys(message.rstrip(".") for message in generator.unsupported_messages)
    return translated, notes + [f"A part has no exact translation: {message}." for message in unsupported]


def _with_sized_types(tree: exp.Expr, dialect: str) -> exp.Expr:
    """Return a copy in which each type holds what it does in the warehouse, as far as DuckDB can."""

    def sized(node: exp.Expr) -> exp.Expr:
        for name, replacement in _SIZED_TYPES.get(dialect, {}).items():
            if _is_bare_type(node, name):
                return exp.DataType.build(replacement, dialect=DUCKDB)
        return node

    return tree.transform(sized)


def translate_type(type_: str, dialect: str) -> str:
    """Return a column's type as FORGE stores it, in the spelling of its YAML files."""
    try:
        if dialect != DUCKDB:
            type_ = _with_sized_types(exp.DataType.build(type_, dialect=dialect), dialect).sql(DUCKDB)
        stored = datatypes.parse_declared_type(type_)
    except (SqlglotError, ForgeError, ValueError):
        raise CannotConvertError(f'FORGE cannot store the type "{type_}". Declare another.') from None
    if datatypes.nested_parts(stored)[0]:
        return stored
    return {datatypes.TEXT: "text", datatypes.INSTANT: "timestamptz"}.get(stored, stored.lower())
