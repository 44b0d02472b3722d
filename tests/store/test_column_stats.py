"""Column statistics: what the ledger records about a file, and which files FORGE and pyiceberg then skip."""

import json
from dataclasses import replace
from datetime import UTC, date, datetime, time
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg import expressions

from forge_dagster.core.column_stats import files_that_may_hold
from forge_dagster.core.tables import ColumnStats, DataFile, Field, TableState
from forge_dagster.sql.parquet_files import MAX_COLUMNS_WITH_STATS, read_stats
from forge_dagster.sql.writer import TableWriter
from forge_dagster.store.store import Store

#: Two values of each type that has bounds. The first delivery has the smaller, and the second the greater.
WITH_BOUNDS = {
    "boolean": (pa.bool_(), False, True),
    "integer": (pa.int32(), -2147483648, 9),
    "bigint": (pa.int64(), 9, 2**63 - 1),
    "double": (pa.float64(), -1e-300, 0.1),
    "decimal": (pa.decimal128(9, 2), Decimal("-0.50"), Decimal("10.00")),
    "wide_decimal": (pa.decimal128(38, 9), Decimal("0.000000001"), Decimal("12345678901234567890123456789.123456789")),
    "date": (pa.date32(), date(1, 1, 1), date(2024, 2, 29)),
    "time": (pa.time64("us"), time(0), time(23, 59, 59, 999999)),
    "timestamp": (pa.timestamp("us"), datetime(1969, 12, 31, 1, 2, 3, 400), datetime(9999, 1, 1)),
    "instant": (pa.timestamp("us", "UTC"), datetime(2024, 1, 1, tzinfo=UTC), datetime(2024, 1, 1, 0, 0, 0, 1, UTC)),
    "text": (pa.string(), "Z" * 500, "é" + "\U0010ffff" * 40),
}
WITHOUT_BOUNDS = {
    "float": (pa.float32(), 0.1, 0.7),
    "blob": (pa.binary(), b"\x00", b"\xff"),
    "uuid": (pa.uuid(), UUID(int=1).bytes, UUID(int=2**128 - 1).bytes),
}
NESTED = {
    "list": (pa.list_(pa.int64()), [None], [2]),
    "struct": (pa.struct({"a": pa.int64()}), {"a": None}, {"a": 2}),
    "map": (pa.map_(pa.string(), pa.int64()), [("k", None)], [("k", 2)]),
}


def three_deliveries(scratch):
    """The third has only NULLs."""
    scratch.source("path: d/*.parquet")
    (scratch.root / "d").mkdir()
    for n in range(3):
        types = (WITH_BOUNDS | WITHOUT_BOUNDS | NESTED).items()
        columns = {name: pa.array([[*values, None][n]], type_) for name, (type_, *values) in types}
        pq.write_table(pa.table({"n": [n], **columns}), scratch.root / f"d/{n}.parquet")
        scratch.build()


@pytest.fixture(scope="module")
def iceberg(built_once):
    return built_once(three_deliveries).project.catalog().load_table("datasets.s")


def scan(table, condition):
    """Return how many files pyiceberg reads, and which rows it finds."""
    found = table.scan(condition, selected_fields=("n",))
    return len(list(found.plan_files())), sorted(found.to_arrow()["n"].to_pylist())


@pytest.mark.parametrize("column", WITH_BOUNDS)
def test_pyiceberg_reads_only_the_files_that_can_match(iceberg, column):
    _, smaller, greater = WITH_BOUNDS[column]
    assert scan(iceberg, expressions.EqualTo(column, smaller)) == (1, [0])
    assert scan(iceberg, expressions.GreaterThanOrEqual(column, greater)) == (1, [1])
    assert scan(iceberg, expressions.LessThanOrEqual(column, greater)) == (2, [0, 1])
    assert scan(iceberg, expressions.IsNull(column)) == (1, [2])


@pytest.mark.parametrize("column", WITHOUT_BOUNDS)
def test_pyiceberg_skips_only_by_nulls_where_a_type_has_no_bounds(iceberg, column):
    _, smaller, _ = WITHOUT_BOUNDS[column]
    assert len(list(iceberg.scan(expressions.EqualTo(column, smaller)).plan_files())) == 2
    assert scan(iceberg, expressions.NotNull(column)) == (2, [0, 1])


def test_nested_columns_have_no_statistics(iceberg):
    assert scan(iceberg, expressions.EqualTo("struct.a", 2)) == (3, [1])
    for task in iceberg.scan().plan_files():
        assert not {iceberg.schema().find_field(name).field_id for name in NESTED} & set(task.file.null_value_counts)


@pytest.mark.parametrize("column", [name for name in WITH_BOUNDS if name != "double"])
def test_a_range_of_values_selects_files_by_their_index(built_once, column):
    state = Store(built_once(three_deliveries).root).ledger.head().states["s"]
    _, smaller, greater = WITH_BOUNDS[column]
    assert files_that_may_hold(state, column, greater, greater) == {1: state.files[1]}
    assert list(files_that_may_hold(state, column, None, smaller)) == [0]
    assert list(files_that_may_hold(state, column, smaller, None)) == [0, 1]
    assert list(files_that_may_hold(state, column, greater, None, or_null=True)) == [1, 2]


def written(engine, query):
    return TableWriter(engine, "t").rewrite(query, None)


@pytest.mark.parametrize(
    ("values", "bounds"),
    [
        ("[9, 10, -11]", ("-11", "10")),
        ("[0::DOUBLE]", ("-0.0", "0.0")),
        ("['-0.0'::DOUBLE]", ("-0.0", "0.0")),
        ("['nan'::DOUBLE, 1]", (None, None)),
        ("[DATE '2024-01-01', 'infinity']", ("2024-01-01", None)),
        ("[DATE '0044-03-15 (BC)', '12024-01-01']", (None, None)),
        ("[TIME '01:00', '24:00']", ("01:00:00", None)),
        ("['']", ("", "")),
        ("[repeat('a', 1000)]", ("a" * 32, "a" * 31 + "b")),
        ("[repeat(chr(55295), 33)]", ("\ud7ff" * 32, None)),
    ],
)
def test_a_bound_is_safe_or_unknown(engine, values, bounds):
    [file] = written(engine, f"SELECT unnest({values}) AS v").files
    assert file.stats == (ColumnStats(1, 0, *bounds),)


def test_the_statistics_cover_all_row_groups(engine):
    values = "if(r < 130000, NULL, r) AS a, if(r = 250000, 'nan'::DOUBLE, r) AS b, 300000 - r AS c"
    [file] = written(engine, f"SELECT {values} FROM range(300000) t(r)").files
    assert file.stats == ((1, 130000, "130000", "299999"), (2, 0, None, None), (3, 0, "1", "300000"))


def test_a_wide_table_has_statistics_for_its_first_columns(engine):
    state = written(engine, "SELECT " + ", ".join(f"{n} AS c{n}" for n in range(100)))
    assert len(state.files[0].stats) == MAX_COLUMNS_WITH_STATS
    assert not files_that_may_hold(state, "c0", 500, 500)
    assert files_that_may_hold(state, "c99", 500, 500)


def test_a_column_is_not_mistaken_for_a_nested_field(engine):
    assert not written(engine, """SELECT {'b': NULL::INT} AS a, 5 AS "a, b" """).files[0].stats


def test_a_file_stays_where_the_comparison_is_uncertain(engine):
    state = written(engine, "SELECT 1.5::DOUBLE AS f, DATE '2024-01-01' AS d")
    assert files_that_may_hold(state, "f", 7.0, float("nan"))
    assert files_that_may_hold(state, "d", "0044-03-15 (BC)", date(2025, 1, 1))


@pytest.mark.parametrize(("has_statistics", "expected"), [(True, ((7, 1, "a", "c"),)), (False, ())])
def test_the_statistics_of_another_writers_file_are_read(engine, tmp_path, has_statistics, expected):
    table = pa.table({"v": ["c", None, "a"]})
    pq.write_table(table, tmp_path / "f.parquet", row_group_size=1, write_statistics=has_statistics)
    assert read_stats(engine, "f.parquet", [Field(7, "v", "VARCHAR"), Field(8, "absent", "BIGINT")]) == expected


def test_statistics_are_stored_but_neither_compared_nor_shown(engine):
    state = written(engine, "SELECT 'secret' AS v")
    [file] = TableState.from_dict(json.loads(json.dumps(state.to_dict()))).files
    assert file.stats == state.files[0].stats
    assert "secret" not in repr(state)
    older = DataFile.from_dict({"path": file.path, "rows": 1, "size": file.size, "deleted": 0})
    assert {older} == {file}
    assert files_that_may_hold(replace(state, files=(older,)), "v", "x", "y") == {0: older}
