"""Rows written in YAML, as a query."""

from collections.abc import Mapping, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

from forge_dagster import datatypes
from forge_dagster.engine.session import Engine, SqlError, empty
from forge_dagster.errors import ForgeError, Place, suggest
from forge_dagster.quoting import ident, literal
from forge_dagster.tables import Shape, find_name

Rows = Sequence[Mapping[str, Any]]


def named_columns(rows: Rows, table: str, shape: Shape, place: Place) -> list[str]:
    """The columns that the rows name, spelt as the table does."""
    names: list[str] = []
    for written in (name for row in rows for name in row):
        known = find_name(written, shape.columns)
        if known is None and shape.complete:
            raise ForgeError(f'{table} has no column "{written}".', place, suggest(written, shape.columns))
        if not find_name(written, names):
            names.append(known or written)
    return names


def given_columns(engine: Engine, rows: Rows, table: str, shape: Shape, place: Place) -> dict[str, str]:
    """The table's known columns, and any others that the rows name, with the type of their values."""
    columns = dict(shape.columns)
    for name in named_columns(rows, table, shape, place):
        if name not in columns or (shape.guessed and columns[name] == datatypes.TEXT):
            values = ", ".join(literal(_value_of(row, name)) for row in rows)
            try:
                [(_, type_)] = engine.describe(f"SELECT unnest([{values}])")
            except SqlError:
                type_ = datatypes.TEXT
            columns[name] = "BIGINT" if type_ == "INTEGER" else datatypes.storable(type_)
    return columns


def as_query(engine: Engine, rows: Rows, columns: Mapping[str, str], place: Place) -> str:
    if not rows:
        return empty(columns)
    values = ", ".join(
        f"({', '.join(_cast(_value_of(row, name), name, type_, place) for name, type_ in columns.items())})"
        for row in rows
    )
    try:
        return f"FROM {engine.table(f'FROM (VALUES {values}) given(' + ', '.join(map(ident, columns)) + ')')}"
    except SqlError as error:
        raise ForgeError(f"A value does not fit its column: {error}", place) from None


def _value_of(row: Mapping[str, Any], column: str) -> Any:
    return row.get(find_name(column, row) or column)


def _cast(value: Any, column: str, type_: str, place: Place) -> str:
    """A cast would round 10.004 to 10.00, and so let a wrong expectation pass."""
    exact = type_ in datatypes.INTEGERS or datatypes.decimal_digits(type_)
    scale = (datatypes.decimal_digits(type_) or (0, 0))[1]
    rounded = exact and isinstance(value, Decimal) and value.scaleb(scale) != value.scaleb(scale).to_integral_value()
    if rounded or (type_ == "DATE" and isinstance(value, datetime) and value.time() != time()):
        raise ForgeError(f'{value} does not fit "{column}", which is {type_}.', place, "Mend the value or the type.")
    if type_ == datatypes.TEXT and isinstance(value, Decimal | date):
        value = str(value)
    return f"CAST({literal(value)} AS {type_})"
