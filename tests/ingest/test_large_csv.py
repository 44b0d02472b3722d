"""A large CSV file is read on several threads, and must give just what it would give on one."""

from decimal import Decimal

import pyarrow.parquet as pq
import pytest

from forge_dagster.ingest import shortcuts

SOURCE = "path: '*.csv', key: [id], columns: {id: bigint, total: 'decimal(12,2)'}"
ROWS = 6000
NOTE = "a note that is long enough"


@pytest.fixture(autouse=True)
def every_file_is_large(monkeypatch):
    monkeypatch.setattr(shortcuts, "MIN_LARGE_BYTES", 0)


def table(rows=ROWS, odd=None, header="id;total;note", usual=f"{{n}};{{n}},5;{NOTE}"):
    """The id of each usual row is its line. `odd` takes the place of line 5000."""
    lines = [usual.format(n=n) for n in range(2, rows + 2)]
    if odd is not None:
        lines[4998] = odd
    return "\n".join([header, *lines, ""])


def took_shortcut(scratch):
    [file] = (scratch.root / ".forge/warehouse/raw/s/data").iterdir()
    return pq.read_metadata(file).created_by.startswith("forge_dagster")


@pytest.mark.slow
def test_every_row_has_its_line(scratch):
    # DuckDB gives each thread some megabytes of the file at a time.
    content = table(500_000).replace(f"2;2,5;{NOTE}", "id;total;note", 1).replace("id;total;note", "Report", 1)
    scratch.source(SOURCE, {"1.csv": content}).build()
    assert took_shortcut(scratch)
    right = "_line = id AND total = id + 0.5 AND _file = '1.csv' AND _delivery = 1"
    assert scratch.rows(f"SELECT count(*), bool_and({right}) FROM raw.s") == [(499_999, True)]
    found = scratch.project.catalog().load_table("datasets.s").scan("id = 400000").to_arrow()
    assert found.to_pylist() == [{"id": 400_000, "total": Decimal("400000.50"), "note": NOTE}]


@pytest.mark.parametrize(
    ("odd", "rows", "last_line", "note"),
    [
        ('5000;1;"two\nlines"', ROWS, ROWS + 2, "two\nlines"),
        ('5000;1; "padded" ', ROWS, ROWS + 1, "padded"),
        ("5000;1;surplus;;", ROWS, ROWS + 1, "surplus"),
        ("5000;1;return\r", ROWS, ROWS + 1, "return"),
        ("", ROWS - 1, ROWS + 1, None),
        (" ; ;", ROWS - 1, ROWS + 1, None),
    ],
)
def test_an_odd_line_shifts_no_other(scratch, odd, rows, last_line, note):
    scratch.source(SOURCE, {"1.csv": table(odd=odd)}).build()
    summary = "count(*), arg_max(_line, id), any_value(note) FILTER (id = 5000)"
    assert scratch.rows(f"SELECT {summary} FROM raw.s") == [(rows, last_line, note)]


@pytest.mark.parametrize(
    ("odd", "said"),
    [
        ("5000;x;", '1.csv:5000: "x" in column "total"'),
        ("5000;1", "1.csv:5000: This row has 2 cells"),
        ('5000;1;"open', "1.csv:5000: A quote opens here"),
        ("7;1;", "1.csv:5000: This row has the key id = 7 like line 7"),
    ],
)
def test_a_fault_is_reported_with_its_line(scratch, odd, said):
    assert said in scratch.source(SOURCE, {"1.csv": table(odd=odd)}).build(ok=False)["s"].error


def test_a_bad_row_is_quarantined(scratch):
    scratch.source(f"{SOURCE}, on_invalid: quarantine", {"1.csv": table(odd="5000;x;")}).build()
    assert scratch.rows("SELECT line, value FROM forge.quarantine") == [(5000, "x")]
    assert scratch.value("SELECT count(*) FROM raw.s WHERE _line = id") == ROWS - 1


@pytest.mark.parametrize(("odd", "last"), [(None, []), ("a;5000;1;b;late", ["column5"])])
def test_an_unnamed_column_is_kept_if_it_has_a_value(scratch, odd, last):
    content = table(odd=odd, header=";id;total;note;", usual=f"{{n}};{{n}};1;{NOTE};")
    scratch.source(SOURCE, {"1.csv": content}).build()
    assert scratch.project.query("FROM s").column_names == ["column1", "id", "total", "note", *last]
    assert took_shortcut(scratch) == (odd is None)


def test_the_file_is_read_again_with_its_conventions(scratch):
    scratch.source(SOURCE, {"1.csv": table(odd="5000;1.234;"), "2.csv": "id,total,note,new\n1,1,,x\n"}).build()
    scratch.edit("forge.yaml", "decimal(12,2)", "double").build()
    rows = scratch.rows("SELECT _line, total, new FROM raw.s WHERE id IN (1, 5000) ORDER BY id")
    assert rows == [(2, 1.0, "x"), (5000, 1234.0, None)]
