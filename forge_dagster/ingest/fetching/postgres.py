"""Reads rows from PostgreSQL with ADBC, which turns its binary COPY format straight into Arrow.

ADBC is exact for the usual types. For the others, the statement selects a form that it does read exactly:

    SELECT id, CAST(price AS NUMERIC), CAST(duration AS TEXT), tags, array_ndims(tags) FROM products
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import adbc_driver_postgresql.dbapi as adbc
import psycopg
import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa

from forge_dagster.core import datatypes
from forge_dagster.core.table_names import find_name
from forge_dagster.ingest.fetching.cursor import Cursor
from forge_dagster.ingest.fetching.reader import FetchError
from forge_dagster.ingest.fetching.relation import Relation
from forge_dagster.ingest.fetching.values import INSTANT, MAX_DECIMAL_DIGITS, narrowest_decimal

#: The types that ADBC reads as they are, by PostgreSQL's name.
_TYPES = {
    "bool": pa.bool_(),
    "int2": pa.int32(),
    "int4": pa.int32(),
    "int8": pa.int64(),
    "float4": pa.float32(),
    "float8": pa.float64(),
    "bytea": pa.binary(),
    "date": pa.date32(),
    "time": pa.time64("us"),
    "timestamp": pa.timestamp("us"),
    "timestamptz": INSTANT,
    "uuid": pa.uuid(),
    **dict.fromkeys(("text", "varchar"), pa.string()),
}
#: ADBC moves PostgreSQL's epoch of 2000 to 1970, by this many days. That makes infinity overflow to a large negative.
_EPOCH_DAYS = 10_957


@dataclass(frozen=True)
class _Column:
    name: str
    #: What is selected.
    sql: str
    #: The type of its values, or of their elements. It is null for a NUMERIC without a size.
    element_type: pa.DataType
    is_array: bool = False

    @property
    def type(self) -> pa.DataType:
        return pa.list_(self.element_type) if self.is_array else self.element_type


class PostgresRows:
    """The `DatabaseRows` of a PostgreSQL connection. That only describes the columns, and ADBC opens another."""

    def __init__(self, connection: sa.Connection, relation: Relation, declared_types: Mapping[str, str]) -> None:
        self._connection = connection
        self._relation = relation
        connection.exec_driver_sql("SET TRANSACTION READ ONLY")
        with connection.execute(relation.without_rows) as result:
            described: list[Any] = list(result.cursor.description)
        # An array of an enum or a domain has a type of its own, which the driver does not know.
        types = connection.execute(
            sa.text(
                "SELECT t.oid, coalesce(e.typname, t.typname), e.oid IS NOT NULL FROM pg_type t "
                "LEFT JOIN pg_type e ON e.oid = t.typelem AND t.typcategory = 'A' WHERE t.oid = ANY(:oids)"
            ),
            {"oids": [column.type_code for column in described]},
        )
        type_by_oid = {oid: (name, is_array) for oid, name, is_array in types}
        connection.rollback()
        self._columns = [
            _plan(
                column, *type_by_oid[column.type_code], declared_types.get(find_name(column.name, declared_types) or "")
            )
            for column in described
        ]
        self.schema = pa.schema([(column.name, column.type) for column in self._columns])

    def batches(self, cursor: Cursor | None) -> Iterator[pa.Table]:
        arrays = [column for column in self._columns if column.is_array]
        selected = [*(column.sql for column in self._columns), *(f"array_ndims({column.sql})" for column in arrays)]
        statement = self._statement(selected, cursor)
        with adbc.connect(self._libpq_uri()) as connection, connection.cursor() as reader:
            reader.execute("SET TRANSACTION READ ONLY")
            reader.execute(statement)
            for batch in reader.fetch_record_batch():
                for column, dimensions in zip(arrays, batch.columns[len(self._columns) :], strict=True):
                    _require_one_dimension(column, dimensions)
                values = [_convert(batch.column(index), column) for index, column in enumerate(self._columns)]
                table = pa.table(values, self.schema.names)
                if cursor:
                    cursor.advance(table[cursor.column])
                yield table

    def _statement(self, selected: list[str], cursor: Cursor | None) -> str:
        """Return the statement with its one value filled in by the driver, since COPY takes no parameters."""
        items: list[sa.ColumnElement[Any]] = [sa.literal_column(sql).label(f"c{n}") for n, sql in enumerate(selected)]
        compiled = self._relation.select(items, cursor).compile(self._connection)
        driver_connection: Any = self._connection.connection.driver_connection
        return psycopg.ClientCursor(driver_connection).mogrify(str(compiled), compiled.params)

    def _libpq_uri(self) -> str:
        url = self._connection.engine.url
        _, parameters = self._connection.dialect.create_connect_args(url)
        return psycopg.conninfo.make_conninfo(
            **{name: value for name, value in parameters.items() if name != "context"}
        )


def _plan(described: psycopg.Column, type_name: str, is_array: bool, declared_type: str | None) -> _Column:
    """Decide how to select a column, and which type it gets."""
    name, quoted = described.name, '"{}"'.format(described.name.replace('"', '""'))
    brackets = "[]" if is_array else ""
    if is_array and declared_type and (declared_type == datatypes.TEXT or declared_type.endswith("[][]")):
        return _Column(name, f"CAST(to_json({quoted}) AS TEXT)", pa.string())
    if type_name in _TYPES:
        return _Column(name, quoted, _TYPES[type_name], is_array)
    if type_name not in ("numeric", "money"):
        # This is how PostgreSQL itself writes JSON, enums, intervals, ranges and the rest.
        return _Column(name, f"CAST({quoted} AS TEXT{brackets})", pa.string(), is_array)
    type_ = pa.null()
    if size := re.search(r"\((\d+),(\d+)\)", described.type_display):
        precision, scale = int(size[1]), int(size[2])
        if scale <= precision <= MAX_DECIMAL_DIGITS:
            type_ = pa.decimal128(precision, scale)
    return _Column(name, f"CAST({quoted} AS NUMERIC{brackets})", type_, is_array)


def _require_one_dimension(column: _Column, dimensions: pa.Array) -> None:
    """Raise for an array of arrays, which ADBC would flatten."""
    if (pc.max(dimensions).as_py() or 0) > 1:
        raise FetchError(
            f'Column "{column.name}" has an array with several dimensions.',
            hint='Declare it under columns, as text or as a list of lists such as "integer[][]".',
            fields={"column": column.name},
        )


def _convert(array: pa.Array, column: _Column) -> pa.Array:
    if not column.is_array:
        return _convert_values(array, column.element_type)
    return pa.ListArray.from_arrays(
        array.offsets, _convert_values(array.values, column.element_type), mask=array.is_null()
    )


def _convert_values(array: pa.Array, type_: pa.DataType) -> pa.Array:
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if pa.types.is_null(type_):
        return narrowest_decimal(array)
    if pa.types.is_date(type_):
        return _restore_infinity(array, pa.int32(), _EPOCH_DAYS)
    if pa.types.is_timestamp(type_):
        return _restore_infinity(array, pa.int64(), _EPOCH_DAYS * 86_400_000_000)
    try:
        return array.cast(type_)
    except pa.ArrowInvalid:
        # A NUMERIC may be NaN. As text, the build names its row.
        return array


def _restore_infinity(array: pa.Array, integer: pa.DataType, epoch_shift: int) -> pa.Array:
    """Give infinity and its negative the greatest integer and its negative, which is how DuckDB knows them."""
    greatest = 2 ** (integer.bit_width - 1) - 1
    shifted_least = -greatest - 1 + epoch_shift
    numbers = array.view(integer)
    if (pc.min(numbers).as_py() or 0) > shifted_least:
        return array
    for shifted, restored in ((shifted_least - 1, greatest), (shifted_least, -greatest)):
        numbers = pc.if_else(pc.equal(numbers, shifted), pa.scalar(restored, integer), numbers)
    return numbers.view(array.type)
