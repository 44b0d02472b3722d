import json
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from forge_dagster import ForgeError
from forge_dagster.core.datatypes import parse_declared_type
from forge_dagster.ingest.readers import limits
from forge_dagster.ingest.readers.json_rows import likely_rows_path

ORDER = {"o": parse_declared_type("struct(zip_code text, day date, lines struct(sum decimal(22,3), tags text[])[])")}


def saved_as(name, *texts):
    """Return a file whose column `o` holds these JSON texts."""
    if name == "f.parquet":
        return pa.table({"n": range(len(texts)), "o": texts})
    if name == "f.csv":
        return "n,o\n" + "".join('{},"{}"\n'.format(n, text.replace('"', '""')) for n, text in enumerate(texts))
    return "".join(f'{{"n": {n}, "o": {text}}}\n' for n, text in enumerate(texts))


@pytest.mark.parametrize("name", ["f.jsonl", "f.parquet", "f.csv"])
def test_a_declared_struct_keeps_every_digit_and_gains_fields(read, name):
    first = (
        '{"zipCode": 1067, "day": "2024-03-14", "lines": [{"sum": 1234567890123456.789, "tags": ["a", 0.10]}, null]}'
    )
    second = '{"day": "n/a", "lines": [], "paid": true, "more": {"k": [1.0]}, "never": null}'
    rows = read(saved_as(name, first, second, "null"), ORDER, name, nulls=["n/a"])
    lines = [{"sum": Decimal("1234567890123456.789"), "tags": ["a", "0.10"]}, None]
    assert [row["o"] for row in rows] == [
        {"zip_code": "1067", "day": date(2024, 3, 14), "lines": lines, "paid": None, "more": None},
        {"zip_code": None, "day": None, "lines": [], "paid": True, "more": '{"k":[1.0]}'},
        None,
    ]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"lines": [{"sum": 1}, {"sum": 0.0005}]}', '"0.0005" in column "o.lines.sum" does not fit decimal(22,3)'),
        ('{"lines": [{"sum": "1,234"}]}', '"1,234" in column "o.lines.sum"'),
        ('{"day": "2024-02-30"}', '"2024-02-30" in column "o.day" is not a date'),
        ('{"lines": {"sum": 1}}', 'The value of "o.lines" is not a list'),
        ('"Bonn"', 'The value of "o" is not an object'),
        ('{"a": 1, "A": 2}', "two that differ only in case"),
    ],
)
def test_a_bad_field_is_named_with_its_line(read, text, said):
    with pytest.raises(ForgeError) as raised:
        read(saved_as("f.jsonl", "{}", text), ORDER, "f.jsonl")
    assert str(raised.value).startswith("f.jsonl:2: ")
    assert said in str(raised.value)


def test_parquet_s_own_nested_values_convert_exactly(read):
    table = pa.table(
        {"o": [{"Day": "2024-03-14", "w": 2}], "m": pa.array([[("k", 1.0)]], pa.map_(pa.string(), pa.float64()))}
    )
    [row] = read(table, {**ORDER, "m": "MAP(VARCHAR, BIGINT)"}, "f.parquet")
    assert (row["o"], row["m"]) == ({"zip_code": None, "day": date(2024, 3, 14), "lines": None, "w": 2}, [("k", 1)])
    with pytest.raises(ForgeError, match=r'"2.5" in column "l" does not fit bigint'):
        read(pa.table({"l": [[1.0, 2.5]]}), {"l": "BIGINT[]"}, "f.parquet")


def test_keys_that_differ_in_case_are_one_column(read):
    assert [row["userId"] for row in read('{"userId": 1}\n{"userID": 2}\n', name="f.jsonl")] == [1, 2]
    with pytest.raises(ForgeError, match=r'f.jsonl:2: This row has both "e" and "E"'):
        read('{"e": 1}\n{"e": 1, "E": 2}\n', name="f.jsonl")


ROWS = [{"n": 1}, {"n": 2}]


@pytest.mark.parametrize(
    ("document", "path", "is_likely"),
    [
        ({"meta": {"items": [{}] * 3}, "data": {"items": ROWS, "after": [1]}}, "data.items", True),
        ({"@odata.context": "x", "odata.value": ROWS}, "odata.value", True),
        ([{"page": 1}, ROWS], "1", True),
        ({"id": 7, "lines": ROWS}, "lines", False),
        ([{"items": ROWS[:1]}, {"items": None}, {"items": ROWS[1:]}], "items", False),
    ],
)
def test_rows_inside_a_document(read, tmp_path, document, path, is_likely):
    assert [row["n"] for row in read(json.dumps(document), name="f.json", rows=path)] == [1, 2]
    assert likely_rows_path(tmp_path / "f.json", "f.json") == (path if is_likely else None)


def test_rows_have_their_lines_and_a_document_may_be_longer_than_a_row(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LINE_LENGTH", 64)
    text = json.dumps({"other": list(range(99)), "items": [{"n": n} for n in range(99)]}, indent=1)
    assert [row["_line"] for row in read(text, name="f.json", rows="items")] == list(range(104, 401, 3))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"error": "denied"}', 'f.json:1: This document has no "items"'),
        ('{"itemz": [{}]}', 'Did you mean "itemz"'),
        ('{"items": []}\n{"error": "denied"}', 'f.json:2: This document has no "items"'),
        ('{"items": {"n": 1}}', '"items" is not a list'),
        ('{"items": [{"n": 1}], "next"', "not valid JSON"),
        ('{"items": [], "items": []}', "occurs twice"),
    ],
)
def test_a_document_without_its_rows_is_refused(read, text, said):
    with pytest.raises(ForgeError, match=said):
        read(text, name="f.json", rows="items")


def test_a_struct_gains_a_field_between_deliveries(scratch):
    scratch.source(
        "path: d/*, key: [n], on_invalid: quarantine, columns: {box: 'struct(w bigint)'}",
        {"d/1.jsonl": '{"n": 1, "box": {"w": 2}}'},
    )
    pq.write_table(pa.table({"n": [2], "parts": [[{"a": 1}]], "box": [{"w": 3}]}), scratch.root / "d/2.parquet")
    scratch.build()
    pq.write_table(pa.table({"n": [3], "parts": [[{"b": "x"}]], "box": [{"h": 4}]}), scratch.root / "d/3.parquet")
    scratch.write(
        {"d/4.jsonl": '{"n": 4, "box": {"h": 0.5}}\n{"n": 5, "box": [1]}\n{"n": 6, "box": {"w": 0.5}}'}
    ).build()
    assert scratch.rows("SELECT box.w, box.h, parts[1].a, parts[1].b FROM s ORDER BY n") == [
        (2, None, None, None),
        (3, None, 1, None),
        (None, 4, None, "x"),
        (None, 0.5, None, None),
    ]
    assert scratch.rows("SELECT line FROM forge.quarantine ORDER BY 1") == [(2,), (3,)]
    scratch.forge("verify")
