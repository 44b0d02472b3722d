"""Reads rows through a database's SQLAlchemy driver: those of SQLite, MySQL and any other but PostgreSQL.

The statement gives its columns no types, so SQLAlchemy hands on what the driver returns. It would otherwise parse JSON
into floats, and fail on an SQLite value that does not have its column's type.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from forge_dagster.ingest.fetching.connection import MYSQL_FAMILY
from forge_dagster.ingest.fetching.cursor import Cursor
from forge_dagster.ingest.fetching.relation import Relation
from forge_dagster.ingest.fetching.values import INSTANT, MAX_DECIMAL_DIGITS, to_array

_BATCH_ROWS = 10_000
#: The codes of MySQL's protocol for the types that need more than the driver does.
_MYSQL_FLOAT, _MYSQL_TIMESTAMP, _MYSQL_BIT = 4, 7, 16


class DriverRows:
    """The `DatabaseRows` of a connection."""

    def __init__(self, connection: sa.Connection, relation: Relation) -> None:
        self._connection = connection
        self._relation = relation
        self._is_sqlite = connection.dialect.name == "sqlite"
        is_mysql = connection.dialect.name in MYSQL_FAMILY
        if is_mysql:
            # A TIMESTAMP is an instant, which MySQL shows in the session's time zone.
            connection.exec_driver_sql("SET time_zone = '+00:00'")
            connection.exec_driver_sql("SET SESSION TRANSACTION READ ONLY")
            connection.rollback()
        with connection.execute(relation.without_rows) as result:
            names, type_codes = list(result.keys()), [column[1] for column in result.cursor.description]

        self._columns: list[sa.ColumnElement[Any]] = []
        self._types: list[pa.DataType | None] = []
        for name, code in zip(names, type_codes, strict=True):
            column: sa.ColumnElement[Any] = sa.column(name)
            type_ = _arrow_type(relation.types.get(name))
            if is_mysql and code == _MYSQL_TIMESTAMP:
                type_ = INSTANT
            elif is_mysql and code == _MYSQL_FLOAT:
                # MySQL would send only six digits of it.
                column, type_ = column.op("+")(sa.literal_column("0e0")), pa.float32()
            elif is_mysql and code == _MYSQL_BIT:
                column, type_ = column.op("+")(sa.literal_column("0")), pa.int64()
            self._columns.append(column)
            self._types.append(type_)
        self.schema = pa.schema([(name, type_ or pa.null()) for name, type_ in zip(names, self._types, strict=True)])

    def batches(self, cursor: Cursor | None) -> Iterator[pa.Table]:
        query = self._relation.select(self._columns, cursor).execution_options(stream_results=True)
        result = self._connection.execute(query)
        driver_result = getattr(result.cursor, "_result", None)
        try:
            for rows in result.partitions(_BATCH_ROWS):
                yield self._to_table(rows, cursor)
        finally:
            if driver_result and self._connection.dialect.driver == "pymysql":
                # After a failure it would try to read the other rows when it is collected, and print a traceback.
                driver_result.unbuffered_active = False

    def _to_table(self, rows: Sequence[sa.Row[Any]], cursor: Cursor | None) -> pa.Table:
        names = self.schema.names
        columns = dict(zip(names, zip(*rows, strict=True), strict=True))
        table = pa.table(list(map(to_array, names, columns.values(), self._types)), names)
        if cursor and self._is_sqlite:
            # SQLite compares what it has stored, such as the text of a time.
            cursor.advance(_as_stored(cursor, columns[cursor.column]))
        elif cursor:
            cursor.advance(table[cursor.column])
        return table


def _as_stored(cursor: Cursor, values: tuple[Any, ...]) -> pa.Array:
    """Return SQLite's values of the cursor. They must be all text or all numbers, since any text sorts after those."""
    if len({isinstance(value, str) for value in values if value is not None}) > 1:
        raise cursor.mixed_types_error()
    return to_array(cursor.column, values)


def _arrow_type(declared: sa.types.TypeEngine[Any] | None) -> pa.DataType | None:
    """Return the type that a column's values are expected to have, or None if only they can tell."""
    match declared:
        case sa.Boolean():
            return pa.bool_()
        case sa.BigInteger() if getattr(declared, "unsigned", False):
            return pa.decimal128(20, 0)
        case sa.Integer():
            return pa.int64()
        case sa.Float():
            return pa.float64()
        case sa.Numeric(precision=int(precision)) if precision <= MAX_DECIMAL_DIGITS:
            return pa.decimal128(precision, declared.scale or 0)
        case sa.DateTime():
            return INSTANT if declared.timezone else pa.timestamp("us")
        case sa.Date():
            return pa.date32()
        case sa.String():
            return pa.string()
    return None
