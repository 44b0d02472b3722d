"""Parquet deliveries whose pages are copied into the raw table. Each reader must see what the delivery holds."""

import random
from datetime import UTC, datetime
from decimal import Decimal

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.core.errors import ForgeError
from forge_dagster.ingest.raw_writer import RawTableWriter
from forge_dagster.ingest.readers.data_file import DataFile
from forge_dagster.ingest.spec import Source
from forge_dagster.ingest.splicing import splicer
from forge_dagster.store.records import Delivery

ARRIVAL = datetime(2024, 3, 14, 9, 30, 0, 123456, tzinfo=UTC)
EVERY_TYPE = """
    SELECT n AS id, if(n % 7 = 0, NULL, n - 2000)::INTEGER AS small, n % 3 = 0 AS flag, (n / 8)::FLOAT AS light,
           -n / 3 AS heavy, if(n % 5 = 0, NULL, 'é' || n % 9) AS word, md5(n::TEXT) AS hash, encode(n::TEXT) AS bytes,
           DATE '1969-12-01' + n::INTEGER AS day, TIMESTAMP '1969-12-31' + to_minutes(n) AS local,
           TIMESTAMPTZ '2024-01-01 00:00:00+00' + to_microseconds(n) AS instant, NULL::TEXT AS nothing,
           ((n - 2500) * 0.01)::DECIMAL(7, 2) AS price, (n * -0.001)::DECIMAL(18, 3) AS weight,
           (n - 99999999999999999999999999999999999.5)::DECIMAL(38, 1) AS debt
    FROM range(5000) r(n)
"""
WRITERS = {
    "duckdb": lambda path: duckdb.sql(f"COPY ({EVERY_TYPE}) TO '{path}' (ROW_GROUP_SIZE 2048)"),
    "duckdb 2": lambda path: duckdb.sql(f"COPY ({EVERY_TYPE}) TO '{path}' (PARQUET_VERSION v2, COMPRESSION zstd)"),
    "pyarrow": lambda path: pq.write_table(every_type(), path, row_group_size=2049, data_page_version="2.0"),
    "pyarrow in small pages": lambda path: pq.write_table(
        every_type(),
        path,
        row_group_size=4999,
        compression="none",
        data_page_version="1.0",
        data_page_size=500,
        dictionary_pagesize_limit=500,
        store_decimal_as_integer=True,
        write_page_index=True,
        write_page_checksum=True,
    ),
}


def every_type():
    return duckdb.sql(EVERY_TYPE).to_arrow_table()


@pytest.fixture(autouse=True)
def small_row_groups(monkeypatch):
    monkeypatch.setattr(splicer, "MIN_GROUP_ROWS", 100)


@pytest.fixture
def delivery(tmp_path):
    return tmp_path / "delivery.parquet"


@pytest.fixture
def take_in(engine, delivery):
    """Returns the state of the raw table."""

    def take_in(columns=None, **settings):
        source = Source(path="*", columns=columns or {}, read=ReadSettings(**settings))
        writer = RawTableWriter(engine, "s", source, {}, (), start_empty=True, hide_keys=False)
        with engine.scratch():
            file = DataFile(engine, delivery, "ü.parquet", source.read, source.columns)
            writer.append(file, Delivery("s", "ü.parquet", "", 0, ARRIVAL, number=3))
        return writer.finish({})["raw.s"]

    return take_in


def path_of(engine, state):
    [file] = state.files
    return engine.warehouse.folder / file.path


def is_spliced(path):
    return pq.read_metadata(path).created_by.startswith("forge_dagster")


def bounds(engine, path):
    columns = "row_group_id, path_in_schema, stats_null_count, stats_min_value, stats_max_value"
    return engine.rows(
        f"SELECT {columns} FROM parquet_metadata('{path}') WHERE path_in_schema NOT IN ('heavy', 'light')"
    )


@pytest.mark.parametrize("writer", WRITERS)
def test_every_type_reads_back_with_its_origin(engine, delivery, take_in, writer):
    WRITERS[writer](delivery)
    raw = take_in()
    path = path_of(engine, raw)
    assert is_spliced(path)
    origin = f"'ü.parquet' AS _file, id + 1 AS _line, TIMESTAMPTZ '{ARRIVAL}' AS _arrived_at, 3 AS _delivery"
    expected = engine.arrow(f"SELECT *, {origin} FROM ({EVERY_TYPE})")
    assert engine.arrow(engine.scan(raw)) == expected
    assert pq.read_table(path).cast(expected.schema) == expected
    assert set(bounds(engine, delivery)) <= set(bounds(engine, path))


def test_iceberg_reads_copied_and_rewritten_files_as_one_table(scratch):
    WRITERS["pyarrow"](scratch.root / "1.parquet")
    duckdb.sql(
        f"COPY (SELECT 'x' AS new, * REPLACE (id + 5000 AS id) FROM ({EVERY_TYPE})) TO '{scratch.root}/2.parquet'"
    )
    scratch.source("path: '*.parquet', key: [id], columns: {ID: bigint}").build()
    pq.write_table(every_type().slice(7, 1).set_column(5, "word", [["changed"]]), scratch.root / "3.parquet")
    scratch.build()
    catalog = scratch.project.catalog()
    for table, name in (("raw.s", "raw.s"), ("datasets.s", "s")):
        ours = scratch.project.query(f"FROM {name} ORDER BY id, word")
        theirs = catalog.load_table(table).scan().to_arrow().sort_by([("ID", "ascending"), ("word", "ascending")])
        assert theirs.cast(ours.schema) == ours
    assert len(catalog.load_table("datasets.s").scan("ID >= 9990 and price > 1.00").to_arrow()) == 10
    files = (scratch.root / ".forge/warehouse").glob("raw/s/data/*.parquet")
    assert sorted(map(is_spliced, files)) == [False, True, True]


def test_wrong_statistics_of_a_delivery_hide_no_rows(engine, delivery, take_in):
    pq.write_table(pa.table({"n": range(1000, 2000)}), delivery, use_dictionary=False)
    # The pages are compressed, so this finds only the bound in the footer and in the page's header.
    greatest = b"\x08" + (1999).to_bytes(8, "little")
    delivery.write_bytes(delivery.read_bytes().replace(greatest, b"\x08" + (1001).to_bytes(8, "little")))
    assert pq.read_metadata(delivery).row_group(0).column(0).statistics.max == 1001
    raw = take_in()
    assert is_spliced(path_of(engine, raw))
    assert engine.count(f"FROM ({engine.scan(raw)}) WHERE n >= 1500") == 500
    assert len(pq.read_table(path_of(engine, raw), filters=[("n", ">=", 1500)])) == 500
    assert raw.files[0].stats_of(raw.fields[0]).upper == "1999"


@pytest.mark.parametrize("claimed", [b"bb", b"zz"])
def test_wrong_bounds_of_a_text_change_no_result(engine, delivery, take_in, claimed):
    pq.write_table(pa.table({"v": ["aa", "mm"] * 100}), delivery, compression="none")
    delivery.write_bytes(delivery.read_bytes().replace(b"\x02mm", b"\x02" + claimed))
    assert pq.read_metadata(delivery).row_group(0).column(0).statistics.max == claimed.decode()
    raw = take_in()
    assert is_spliced(path_of(engine, raw))
    assert engine.count(f"FROM ({engine.scan(raw)}) WHERE v = 'mm'") == 100
    assert engine.value(f"SELECT max(v) FROM ({engine.scan(raw)})") == "mm"


@pytest.mark.parametrize(
    ("usual", "odd", "condition"),
    [
        ("1.5::DOUBLE", "'nan'", "v > 2"),
        ("DATE '2024-01-01'", "'infinity'", "v > '2025-01-01'"),
        ("TIMESTAMP '2024-01-01'", "'-infinity'", "v < '2023-01-01'"),
        ("'a'", "repeat('z', 1000)", "v > 'b'"),
    ],
)
def test_a_value_that_is_no_bound_is_still_found(engine, delivery, take_in, usual, odd, condition):
    duckdb.sql(f"COPY (SELECT if(n = 9, {odd}, {usual}) AS v FROM range(200) r(n)) TO '{delivery}'")
    raw = take_in()
    assert is_spliced(path_of(engine, raw))
    assert engine.rows(f"SELECT _line FROM ({engine.scan(raw)}) WHERE {condition}") == [(10,)]


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (pa.array([[1, 2]]), {}),
        (pa.array([{"a": 1}]), {}),
        (pa.array([200], pa.uint8()), {}),
        (pa.array([1.5], pa.float16()), {}),
        (pa.array([ARRIVAL], pa.timestamp("us")), {"use_deprecated_int96_timestamps": True}),
        (pa.array([1000], pa.timestamp("ms")), {}),
        (pa.array([1000], pa.timestamp("ms", "UTC")), {}),
        (pa.array([1000], pa.timestamp("ns", "UTC")), {}),
        (pa.array([Decimal("1.5")]), {"compression": "gzip"}),
        (pa.array([1]), {"row_group_size": 10}),
        (pa.array([1]), {"use_dictionary": False, "column_encoding": "BYTE_STREAM_SPLIT"}),
    ],
)
def test_an_unusual_file_is_written_anew(engine, delivery, take_in, values, options):
    pq.write_table(pa.table({"v": pa.concat_arrays([values] * 200)}), delivery, **options)
    raw = take_in()
    assert not is_spliced(path_of(engine, raw))
    assert engine.arrow(f"SELECT v FROM ({engine.scan(raw)})")["v"].to_pylist() == values.to_pylist() * 200


def test_deltas_that_only_duckdb_reads_are_written_anew(engine, delivery, take_in):
    values = "SELECT (hash(n) % 4294967295)::BIGINT - 2147483647 AS v FROM range(5000) r(n)"
    duckdb.sql(f"COPY (SELECT v::INTEGER AS v FROM ({values})) TO '{delivery}' (PARQUET_VERSION v2)")
    path = path_of(engine, take_in())
    assert not is_spliced(path)
    assert pq.read_table(path)["v"].to_pylist() == [value for (value,) in engine.rows(values)]


def test_settings_still_convert_values(engine, delivery, take_in):
    pq.write_table(pa.table({"v": ["7", "8"] * 100}), delivery)
    assert set(engine.rows(f"SELECT v FROM ({engine.scan(take_in(nulls=['8']))})")) == {("7",), (None,)}
    assert set(engine.rows(f"SELECT v FROM ({engine.scan(take_in({'v': 'bigint'}))})")) == {(7,), (8,)}


def test_a_damaged_page_refuses_the_file(delivery, take_in):
    pq.write_table(pa.table({"v": [f"text {n}" for n in range(200)]}), delivery, compression="none")
    delivery.write_bytes(delivery.read_bytes().replace(b"text 150", b"text \xff50"))
    with pytest.raises(ForgeError, match="The file cannot be read"):
        take_in()


@pytest.mark.slow
@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_with_a_wrong_byte_is_refused_or_reads_the_same_everywhere(engine, tmp_path, delivery, take_in, writer):
    WRITERS[writer](delivery)
    whole, chance = delivery.read_bytes(), random.Random(1)
    for _ in range(50):
        content = bytearray(whole)
        content[chance.randrange(len(content))] = chance.randrange(256)
        delivery.write_bytes(content)
        try:
            raw = take_in()
        except ForgeError:
            continue
        ours = engine.arrow(engine.scan(raw))
        theirs = pq.read_table(path_of(engine, raw)).cast(ours.schema)
        assert not engine.exists(f"FROM {engine.load_arrow(ours)} EXCEPT ALL FROM {engine.load_arrow(theirs)}")
