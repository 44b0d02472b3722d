"""Rows written in YAML, as a query."""

from collections.abc import Mapping, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

from forge_dagster.core import datatypes
from forge_dagster.core.errors import ForgeError, Location
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import InferredSchema
from forge_dagster.core.wording import suggest
from forge_dagster.sql.engine import Engine, SqlError, empty_table_sql

Rows = Sequence[Mapping[str, Any]]


def named_columns(rows: Rows, table: str, schema: InferredSchema, location: Location) -> list[str]:
    """The columns that the rows name, spelt as the table does."""
    names: list[str] = []
    for written in (name for row in rows for name in row):
        known = find_name(written, schema.columns)
        if known is None and schema.complete:
            raise ForgeError(f'{table} has no column "{written}".', location, suggest(written, schema.columns))
        if not find_name(written, names):
            names.append(known or written)
    return names


def given_columns(engine: Engine, rows: Rows, table: str, schema: InferredSchema, location: Location) -> dict[str, str]:
    """The table's known columns, and any others that the rows name, with the type of their values."""
    columns = dict(schema.columns)
    for name in named_columns(rows, table, schema, location):
        if name not in columns or (schema.guessed and columns[name] == datatypes.TEXT):
            values = ", ".join(literal(_value_of(row, name)) for row in rows)
            try:
                [(_, type_)] = engine.describe(f"SELECT unnest([{values}])")
            except SqlError:
                type_ = datatypes.TEXT
            columns[name] = "BIGINT" if type_ == "INTEGER" else datatypes.storable(type_)
    return columns


def rows_sql(engine: Engine, rows: Rows, columns: Mapping[str, str], location: Location) -> str:
    if not rows:
        return empty_table_sql(columns)
    values = ", ".join(
        f"({', '.join(_cast(_value_of(row, name), name, type_, location) for name, type_ in columns.items())})"
        for row in rows
    )
    try:
        return f"FROM {engine.materialize(f'FROM (VALUES {values}) given(' + ', '.join(map(ident, columns)) + ')')}"
    except SqlError as error:
        raise ForgeError(f"A value does not fit its column: {error}", location) from None


def _value_of(row: Mapping[str, Any], column: str) -> Any:
    return row.get(find_name(column, row) or column)


def _cast(value: Any, column: str, type_: str, location: Location) -> str:
    """A cast would round 10.004 to 10.00, and so let a wrong expectation pass."""
    exact = type_ in datatypes.INTEGERS or datatypes.decimal_digits(type_)
    scale = (datatypes.decimal_digits(type_) or (0, 0))[1]
    rounded = exact and isinstance(value, Decimal) and value.scaleb(scale) != value.scaleb(scale).to_integral_value()
    if rounded or (type_ == "DATE" and isinstance(value, datetime) and value.time() != time()):
        raise ForgeError(f'{value} does not fit "{column}", which is {type_}.', location, "Mend the value or the type.")
    if type_ == datatypes.TEXT and isinstance(value, Decimal | date):
        value = str(value)
    return f"CAST({literal(value)} AS {type_})"
