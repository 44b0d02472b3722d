"""Turns the rows that a test writes in YAML into a query with the right column types."""

from collections.abc import Mapping, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

from forge_dagster.core import datatypes
from forge_dagster.core.errors import ErrorCode, ForgeError, Location
from forge_dagster.core.quoting import idents, literal
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import InferredSchema
from forge_dagster.sql.engine import Engine, SqlError, empty_table_sql

Rows = Sequence[Mapping[str, Any]]


def named_columns(rows: Rows, table: str, schema: InferredSchema, location: Location) -> list[str]:
    """Return the columns that the rows name, spelt as the table does. Raise for one that the table cannot have."""
    names: list[str] = []
    for row in rows:
        for written in row:
            schema.require_column(written, table, location)
            if not find_name(written, names):
                names.append(find_name(written, schema.columns) or written)
    return names


def given_columns(engine: Engine, rows: Rows, table: str, schema: InferredSchema, location: Location) -> dict[str, str]:
    """Return the columns of an input in a test. Where the type is unknown or only guessed, the values decide it."""
    columns = dict(schema.columns)
    for name in named_columns(rows, table, schema, location):
        if name not in columns or (schema.guessed and columns[name] == datatypes.TEXT):
            columns[name] = _type_of_values(engine, [_value_of(row, name) for row in rows])
    return columns


def _type_of_values(engine: Engine, values: Sequence[Any]) -> str:
    try:
        [(_, type_)] = engine.describe(f"SELECT unnest([{', '.join(map(literal, values))}])")
    except SqlError:
        return datatypes.TEXT
    return "BIGINT" if type_ == "INTEGER" else datatypes.storable_type(type_)


def rows_sql(engine: Engine, rows: Rows, columns: Mapping[str, str], location: Location) -> str:
    """Load the rows with these column types, and return the query for them. A column that a row omits is NULL."""
    if not rows:
        return empty_table_sql(columns)
    tuples = []
    for row in rows:
        values = (_value_sql(_value_of(row, name), name, type_, location) for name, type_ in columns.items())
        tuples.append(f"({', '.join(values)})")
    try:
        table = engine.materialize(f"FROM (VALUES {', '.join(tuples)}) given({idents(columns)})")
    except SqlError as error:
        raise ForgeError(f"A value does not fit its column: {error}", location, code=ErrorCode.INVALID_VALUE) from None
    return f"FROM {table}"


def fetch_rows(engine: Engine, query: str) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = engine.arrow(query).to_pylist()
    return rows


def _value_of(row: Mapping[str, Any], column: str) -> Any:
    return row.get(find_name(column, row) or column)


def _value_sql(value: Any, column: str, type_: str, location: Location) -> str:
    if _would_be_rounded(value, type_):
        message = f'{value} does not fit "{column}", which is {type_}.'
        hint = "Mend the value or the type."
        raise ForgeError(message, location, hint, code=ErrorCode.INVALID_VALUE, fields={"column": column})
    if type_ == datatypes.TEXT and isinstance(value, Decimal | date):
        value = str(value)
    return f"CAST({literal(value)} AS {type_})"


def _would_be_rounded(value: Any, type_: str) -> bool:
    """Return whether a cast would change the value, as from 10.004 to 10.00. That could let a wrong test pass."""
    if isinstance(value, datetime):
        return type_ == "DATE" and value.time() != time()
    digits = datatypes.decimal_digits(type_)
    if not isinstance(value, Decimal) or not (digits or type_ in datatypes.INTEGERS):
        return False
    scaled = value.scaleb(digits[1] if digits else 0)
    return scaled != scaled.to_integral_value()
