"""Text that DuckDB would read as some other date or time is a bad value."""

import io
import json
from datetime import UTC, date, datetime, time

import pyarrow as pa
import pytest
from openpyxl import Workbook

from forge_dagster import ForgeError

INSTANT = "TIMESTAMP WITH TIME ZONE"
TIMES = ("DATE", "TIMESTAMP", INSTANT)


def csv(*cells):
    return "k;v\n" + "".join(f"k;{cell}\n" for cell in cells)


def workbook(*cells):
    book, out = Workbook(), io.BytesIO()
    for cell in ("v", *cells):
        book.active.append([cell])
    book.save(out)
    return out.getvalue()


@pytest.mark.parametrize("type_", TIMES)
@pytest.mark.parametrize(
    ("name", "write", "line"),
    [
        ("f.csv", csv, 3),
        ("f.jsonl", lambda *cells: "".join(json.dumps({"v": cell}) + "\n" for cell in cells), 2),
        ("f.xlsx", workbook, 3),
        ("f.parquet", lambda *cells: pa.table({"v": cells}), 2),
    ],
)
def test_the_year_zero_is_refused_in_every_format_unless_it_stands_for_null(read, name, write, line, type_):
    content = write("2024-10-17", "0000-10-17")
    with pytest.raises(ForgeError, match=rf'{name}:{line}: "0000-10-17" .* before the year 1.* read: {{nulls'):
        read(content, {"v": type_}, name)
    assert [row["v"] is None for row in read(content, {"v": type_}, name, nulls=["0000-10-17"])] == [False, True]


@pytest.mark.parametrize(
    ("type_", "cell", "settings"),
    [
        *(("DATE", cell, {}) for cell in ("00001017", "17.10.0000", "17/10/0000", "01/02/0000", "Oct 17, 0000")),
        ("DATE", "17-10-0000", {"date_format": "%d-%m-%Y"}),
        ("DATE", "0000-17-10", {"date_format": "%Y-%d-%m"}),
        ("TIMESTAMP", "0000-10-17 10:00:00", {}),
        ("TIMESTAMP", "0001-01-01T00:00:00Z", {"timezone": "America/New_York"}),
        (INSTANT, "0000-10-17T10:00:00Z", {}),
        (INSTANT, "0001-01-01T00:00:00+02:00", {}),
        (INSTANT, "0001-01-01 00:00:00", {"timezone": "Europe/Berlin"}),
        (INSTANT, "1.1.0001 00:00 +0100", {"date_format": "%d.%m.%Y %H:%M %z"}),
    ],
)
def test_no_spelling_or_zone_gives_a_date_before_the_year_one(read, type_, cell, settings):
    with pytest.raises(ForgeError, match=r"f.csv:2: .* before the year 1"):
        read(csv(cell), {"v": type_}, **settings)


def test_a_zone_cannot_move_a_parquet_timestamp_before_the_year_one(read):
    table = pa.table({"v": [datetime(1, 1, 1)]})
    assert read(table, {"v": INSTANT}, "f.parquet")[0]["v"] == datetime(1, 1, 1, tzinfo=UTC)
    with pytest.raises(ForgeError, match=r"f.parquet:1: .* before the year 1 in UTC"):
        read(table, {"v": INSTANT}, "f.parquet", timezone="Europe/Berlin")


@pytest.mark.parametrize(
    ("cell", "date_format"),
    [
        *((cell, None) for cell in ("-2024-01-01", "2024-01-01 (BC)", "24-01-01", "12024-01-01", "infinity", "epoch")),
        *((f"{day} 10:00:00.1234", None) for day in ("1.1.24", "1.1.024", "epoch", "infinity")),
        *((f"2024-01-01T{clock}", None) for clock in ("24:00:00", "10:00:00+25:00", "10:00:00+02:99")),
        ("010124", "%d%m%Y"),
        ("1012024", "%d%m%Y"),
        ("2024111", "%Y%m%d"),
        ("1.1.5", "%d.%m.%y"),
        ("1.1.24 0024", "%d.%m.%Y %H%M"),
        ("1.1.2024 130", "%d.%m.%Y %H%M"),
        *((cell, "%d.%m.%Y %H:%M %z") for cell in ("epoch", "infinity", "1.1.24 10:00 +02", "1.1.2024 10:00 +25")),
    ],
)
def test_short_years_special_words_and_impossible_offsets_are_refused(read, cell, date_format):
    settings = {"date_format": date_format} if date_format else {}
    for type_ in TIMES:
        with pytest.raises(ForgeError, match=r"f.csv:2: .* is not a "):
            read(csv(cell), {"v": type_}, **settings)


def test_a_day_has_no_hour_24(read):
    with pytest.raises(ForgeError, match=r'f.csv:3: "24:00:00" .* is not a valid time'):
        read(csv("23:59:59", "24:00:00"), {"v": "TIME"})


@pytest.mark.parametrize(
    ("type_", "cell", "date_format", "expected"),
    [
        ("DATE", "0001-01-01", None, date(1, 1, 1)),
        ("DATE", "1.2.0024", None, date(24, 2, 1)),
        ("DATE", "9999-12-31", None, date(9999, 12, 31)),
        ("DATE", "1.2.00", "%-d.%-m.%y", date(2000, 2, 1)),
        ("DATE", "1FEB2024", "%d%b%Y", date(2024, 2, 1)),
        ("DATE", "2024年2月1日", "%Y年%m月%d日", date(2024, 2, 1)),
        ("TIME", "0:05", None, time(0, 5)),
        ("TIMESTAMP", "01022024 9:30", "%d%m%Y", datetime(2024, 2, 1, 9, 30)),
        (INSTANT, "0001-01-01T00:00:00Z", None, datetime(1, 1, 1, tzinfo=UTC)),
        (INSTANT, "0001-01-01T02:00:00+02:00", None, datetime(1, 1, 1, tzinfo=UTC)),
        (INSTANT, "Thu, 1 Feb 2024 14:00 +1400", "%a, %d %b %Y %H:%M %z", datetime(2024, 2, 1, tzinfo=UTC)),
    ],
)
def test_the_valid_neighbours_of_these_values_are_read(read, type_, cell, date_format, expected):
    settings = {"date_format": date_format} if date_format else {}
    assert read(csv(cell), {"v": type_}, **settings)[0]["v"] == expected


def test_a_row_of_the_year_zero_is_quarantined_alone(scratch):
    files = {"1.csv": csv("0000-10-17", "01/02/0000", "2024-10-17")}
    scratch.source("path: '*.csv', columns: {v: date}, on_invalid: quarantine", files).build()
    assert scratch.rows("SELECT v FROM s") == [(date(2024, 10, 17),)]
    assert scratch.rows("SELECT line, value FROM forge.quarantine ORDER BY 1") == [(2, "0000-10-17"), (3, "01/02/0000")]


def test_a_lookup_table_refuses_the_year_zero(scratch):
    files = {"forge.yaml": "name: t", "transforms/t.csv": csv("0000-10-17"), "transforms/t.yaml": "columns: {v: date}"}
    assert 'transforms/t.csv:2: "0000-10-17"' in scratch.write(files).errors()[0]
