import gzip
import json
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from projects import REPOSITORY

from forge_dagster import ForgeError

MONEY = "DECIMAL(12,2)"
INSTANT = "TIMESTAMP WITH TIME ZONE"
SPECTRUM = REPOSITORY.parent / "shared/data/csv-spectrum"


def values(rows, *names):
    return [tuple(row[name] for name in names) if names[1:] else row[names[0]] for row in rows]


CLEAN = "no,town\n7,Jülich\n8,Weiß\n"


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        (CLEAN.encode("utf-8-sig"), [2, 3]),
        (CLEAN.encode("utf-16"), [2, 3]),
        (CLEAN.replace(",", ";").encode("cp1252"), [2, 3]),
        (gzip.compress(CLEAN.encode(), mtime=0), [2, 3]),
        (CLEAN.replace(",", "|").replace("\n", "\r"), [2, 3]),
        (CLEAN.replace(",", "\t").replace("\n", "\r\n"), [2, 3]),
        (CLEAN.replace(",", ", "), [2, 3]),
        (CLEAN.replace("\n", ",\n"), [2, 3]),
        (CLEAN.rstrip(), [2, 3]),
        ("sep=;\n" + CLEAN.replace(",", ";"), [3, 4]),
        ("Towns of the month\n" + CLEAN, [3, 4]),
        ("Towns,\n,\n" + CLEAN, [4, 5]),
        ("Towns, as of May, all\n\n" + CLEAN, [4, 5]),
        ("no,town\n\n7,Jülich\n,\n \n8,Weiß\n\n", [3, 6]),
        ('"no","town"\n7, "Jülich" \n"8","Weiß"\n', [2, 3]),
    ],
)
def test_ordinary_layouts_give_the_same_rows_with_their_own_lines(read, content, lines):
    assert read(content) == [
        {"no": "7", "town": "Jülich", "_line": lines[0]},
        {"no": "8", "town": "Weiß", "_line": lines[1]},
    ]


def test_a_row_has_its_first_physical_line(read):
    assert values(read('a,b\n1,"x\ny\nz"\n2,w\n'), "b", "_line") == [("x\ny\nz", 2), ("w", 5)]


@pytest.mark.parametrize("cells", [["one", "two;three"], ["1,5", "2,25"], ["a|b", "c", "d"]])
def test_one_column_keeps_its_separators(read, cells):
    assert values(read("v\n" + "\n".join(cells)), "v") == cells


def test_text_stays_as_written_and_an_empty_cell_is_null(read):
    rows = read('zip,note\n007,""\n1.50, x\nNA,y\n', nulls=["NA"])
    assert values(rows, "zip", "note") == [("007", None), ("1.50", " x"), (None, "y")]


def test_a_column_named_like_an_added_one_is_kept(read):
    assert read("_line,a\nx,y\n") == [{"_line_1": "x", "a": "y", "_line": 2}]


@pytest.mark.parametrize(
    ("type_", "cells", "expected"),
    [
        (MONEY, ["1.234", "0,5"], [Decimal(1234), Decimal("0.5")]),
        (MONEY, ["1,234", "-0.5", " 7 "], [Decimal(1234), Decimal("-0.5"), Decimal(7)]),
        (MONEY, ["1'234.50", "\u22123.10000"], [Decimal("1234.5"), Decimal("-3.1")]),
        (MONEY, ["1.23450E+03", "7.25e0", "125e-2"], [Decimal("1234.5"), Decimal("7.25"), Decimal("1.25")]),
        ("BIGINT", ["9007199254740993", "2.0", "1e5", "1.25E3"], [9007199254740993, 2, 100000, 1250]),
        ("BIGINT", ["1.000"] * 3000 + ["1.000.000"], [1000] * 3000 + [1000000]),
        ("DOUBLE", ["0.125", "1e-3", "123456789"], [0.125, 0.001, 123456789.0]),
        ("BOOLEAN", ["TRUE", "no", "1"], [True, False, True]),
        ("DATE", ["45365", "2024-03-15"], [date(2024, 3, 14), date(2024, 3, 15)]),
        (
            "TIMESTAMP",
            ["45365,52083", "45365.5000057870"],
            [datetime(2024, 3, 14, 12, 30), datetime(2024, 3, 14, 12, 0, 0, 500000)],
        ),
        ("DATE", ["03/04/2024", "13/04/2024"], [date(2024, 4, 3), date(2024, 4, 13)]),
        ("DATE", ["03/04/2024", "04/13/2024"], [date(2024, 3, 4), date(2024, 4, 13)]),
        ("DATE", ["3.4.2024", "20240403", "3 Apr 2024", "April 3, 2024", "2024-04-03 00:00"], [date(2024, 4, 3)] * 5),
        (
            "TIMESTAMP",
            ["3.4.2024 17:05", "Apr 3, 2024 5:05 PM", "2024-04-03T19:05+02:00"],
            [datetime(2024, 4, 3, 17, 5)] * 3,
        ),
        (INSTANT, ["2024-04-03T17:05:00Z", "2024-04-03 12:05:00 -0500"], [datetime(2024, 4, 3, 17, 5, tzinfo=UTC)] * 2),
    ],
)
def test_values_convert_exactly(read, type_, cells, expected):
    assert values(read("k;v\n" + "".join(f"k;{cell}\n" for cell in cells), {"v": type_}), "v") == expected


@pytest.mark.parametrize(
    ("type_", "cells", "said"),
    [
        ("BIGINT", ["1", "2.7"], 'f.csv:3: "2.7" in column "v" does not fit bigint exactly'),
        ("INTEGER", ["3000000000"], "does not fit integer exactly"),
        ("BIGINT", ["1.23457E+11"], "does not fit bigint exactly"),
        *((MONEY, [cell], "does not fit") for cell in ("5e-3", "1e10", "1e400", "1e-400", "1e99999999999")),
        ("DOUBLE", ["9007199254740993"], "does not fit double exactly"),
        ("DOUBLE", ["1e999"], "does not fit double exactly"),
        (MONEY, ["0.005"], "does not fit decimal(12,2) exactly"),
        (MONEY, ["12.500"], 'read: {decimal: "."}'),
        (MONEY, ["1.5", "2,5"], 'f.csv:3: "2,5" in column "v" does not fit the file\'s decimal mark'),
        (MONEY, ["."], "is not a valid"),
        ("DATE", ["03/04/2024"], 'date_format: "%d/%m/%Y"'),
        ("DATE", ["2024-03-15", "45365"], "read: {date_format: excel}"),
        ("DATE", ["99999"], "is not a date"),
        ("DATE", ["13/04/2024", "04/13/2024"], "does not have the day first"),
        ("DATE", ["2024-02-30"], "is not a date"),
        ("DATE", ["14.03.24"], "is not a date"),
        ("DATE", ["2024-03-14 10:00"], "has a time of day"),
        ("TIMESTAMP", ["2024-03-14 10:00:00.1234567"], "is not a timestamp"),
    ],
)
def test_a_value_that_would_change_is_refused(read, type_, cells, said):
    with pytest.raises(ForgeError) as raised:
        read("k;v\n" + "".join(f"k;{cell}\n" for cell in cells), {"v": type_})
    assert said in str(raised.value)


def test_settings_settle_what_the_file_leaves_open(read):
    rows = read("n;d\n12.500;03/04/24\n", {"n": MONEY, "d": "DATE"}, decimal=",", date_format="%m/%d/%y")
    assert values(rows, "n", "d") == [(Decimal(12500), date(2024, 3, 4))]


def test_other_quotes_and_none(read):
    assert values(read('a\tb\n"5 nails\t1\n', quote="none"), "a") == ['"5 nails']
    assert values(read("'a','b'\n'x,y',1\n", quote="'"), "a") == ["x,y"]
    assert values(read("d\n2024-03-15\n45365\n", {"d": "DATE"}, date_format="excel"), "d")[1] == date(2024, 3, 14)


def test_local_times_follow_the_zone(read):
    rows = read("t\n2024-07-01 12:00\n2024-10-27 02:30\n", {"t": INSTANT}, timezone="Europe/Berlin")
    assert values(rows, "t") == [datetime(2024, 7, 1, 10, tzinfo=UTC), datetime(2024, 10, 27, 1, 30, tzinfo=UTC)]
    with pytest.raises(ForgeError, match="does not exist in Europe/Berlin"):
        read("t\n2024-03-31 02:30\n", {"t": INSTANT}, timezone="Europe/Berlin")


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("f.csv", "a,b\n1,2\n3\n4,5\n", "f.csv:3: This row has 1 cell, but the header has 2"),
        ("f.csv", "a,b\n1,2,3\n4,5,6\n", "f.csv:2: This row has 3 cells"),
        ("f.csv", 'a,b\n1,2\n3,"x\n4,5\n', "f.csv:3: A quote opens here and never closes"),
        ("f.csv", "a;b,c\n1;2,3\n", "read: {delimiter:"),
        ("f.csv", "name,\nBo,x\nAl,y\n", "header_line"),
        ("f.csv", "name\nBerg,Ada\nHolm,Bo\n", "header_line"),
        ("f.csv", "a\nü\n".encode() + b"\xfc\n", "f.csv:3: The byte 0xfc is not valid utf-8"),
        ("f.csv", gzip.compress(b"a\n1\n" * 99, mtime=0)[:-9], "gzip file is damaged"),
        ("f.jsonl", '{"a": 1}\n\n{"a": }\n', "f.jsonl:3: This is not valid JSON"),
        ("f.jsonl", '{"a": 1}\n{"a": 1, "a": 2}\n', "f.jsonl:2: This JSON cannot be read"),
        ("f.jsonl", '{"a": 1}\n7\n', "f.jsonl:2: This is not a JSON object"),
        ("f.json", '[{"a": 1},\n{"a": 2}', "f.json:2: This is not valid JSON"),
        ("f.tsv", 'a\tb\n"5 nails\t1\n', "read: {quote: none}"),
        ("f.csv", "<!DOCTYPE html><html>Please log in", "a web page"),
        ("f.xls", b"\xd0\xcf\x11\xe0", "Save it as xlsx"),
        ("f.parquet", b"PAR1 and no more", "not a whole Parquet file"),
        ("f.xlsx", b"PK\x03\x04", "not a whole xlsx workbook"),
    ],
)
def test_a_broken_file_is_refused_with_its_place(read, name, content, said):
    with pytest.raises(ForgeError) as raised:
        read(content, name=name)
    assert said in str(raised.value)


def test_json_keeps_its_types_and_every_digit(read):
    content = '{"n": 1, "x": 1234567890123456.789, "s": "01"}\n\n{"n": 2, "x": 1.125, "o": {"k": [0.10]}, "b": true}\n'
    assert read(content, {"x": "DECIMAL(22,3)"}, "f.jsonl") == [
        {"n": 1, "x": Decimal("1234567890123456.789"), "s": "01", "o": None, "b": None, "_line": 1},
        {"n": 2, "x": Decimal("1.125"), "s": None, "o": '{"k":[0.10]}', "b": True, "_line": 3},
    ]


def test_a_json_array_has_lines_too(read):
    assert values(read(json.dumps([{"a": 1}, {"a": 2}], indent=1), name="f.json"), "a", "_line") == [(1, 2), (2, 5)]


def test_parquet_keeps_its_types_and_converts_exactly(read):
    table = pa.table({"n": pa.array([2**63], pa.uint64()), "x": [0.1], "l": [[1]], "file_row_number": ["own"]})
    assert read(table, {"x": MONEY}, "f.parquet") == [
        {"n": Decimal(2**63), "x": Decimal("0.10"), "l": [1], "file_row_number": "own", "_line": 1}
    ]
    with pytest.raises(ForgeError, match=r'f.parquet:2: "2.5" in column "x" does not fit bigint'):
        read(pa.table({"x": [1.0, 2.5]}), {"x": "BIGINT"}, "f.parquet")
    with pytest.raises(ForgeError, match="does not fit timestamp"):
        read(pa.table({"t": pa.array([1], pa.timestamp("ns"))}), name="f.parquet")


@pytest.mark.skipif(not SPECTRUM.is_dir(), reason="the csv-spectrum files are not beside the checkout")
def test_csv_spectrum(read):
    files = sorted(SPECTRUM.glob("*.csv"))
    assert files
    for file in files:
        expected = [{k: v or None for k, v in row.items()} for row in json.loads(file.with_suffix(".json").read_text())]
        assert [{k: v for k, v in row.items() if k != "_line"} for row in read(file.read_bytes())] == expected


@pytest.mark.parametrize(
    "content",
    [
        "name,zip\n\nBo,none\nAl,123\n",
        "name,zip\r\r\nBo,none\r\r\nAl,123\r\r\n",
        "name,zip\n,\nBo,SW1A\nAl,123\n",
        "name,zip,,\nBo,x,y,z\nAl,1,2,3\n",
    ],
)
def test_a_first_line_as_wide_as_the_rows_is_the_header(read, content):
    assert values(read(content), "name") == ["Bo", "Al"]


def test_an_instant_in_nanoseconds_is_no_local_time(read):
    table = pa.table({"t": pa.array([0], pa.timestamp("ns", "UTC"))})
    for columns in ({}, {"t": INSTANT}):
        assert values(read(table, columns, "f.parquet", timezone="Europe/Berlin"), "t") == [
            datetime(1970, 1, 1, tzinfo=UTC)
        ]


def test_numbers_too_long_for_a_double_never_become_one(read):
    assert values(read('{"n": 12345678901234567.89}', name="f.jsonl"), "n") == ["12345678901234567.89"]
    with pytest.raises(ForgeError, match="at most 38"):
        read(pa.table({"n": pa.array([Decimal("1.5")], pa.decimal256(76, 38))}), name="f.parquet")
