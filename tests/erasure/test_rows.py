"""Erasing rows of a source, in files of every format and in generated histories."""

import gzip
import io
import json
import random

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from planted import holders

ROWS = [{"id": "1", "name": "Quillfeather"}, {"id": "2", "name": "Voss"}, {"id": "3", "name": "Ott"}]
CSV = "id,name\n" + "".join(f"{row['id']},{row['name']}\n" for row in ROWS)


def parquet():
    pq.write_table(pa.Table.from_pylist(ROWS), file := io.BytesIO())
    return file.getvalue()


def workbook():
    book = openpyxl.Workbook()
    for row in [["id", "name"], *(list(row.values()) for row in ROWS)]:
        book.active.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


FORMATS = {
    "csv": lambda: CSV,
    "csv.gz": lambda: gzip.compress(CSV.encode()),
    "tsv": lambda: CSV.replace(",", "\t").encode("utf-16"),
    "json": lambda: json.dumps(ROWS, indent=1),
    "jsonl": lambda: "\n".join(map(json.dumps, ROWS)),
    "parquet": parquet,
    "xlsx": workbook,
}
RAW = "SELECT id, name, _line FROM raw.s ORDER BY _delivery, _line"


def erase(scratch, where):
    return scratch.project.erase(source="s", where=where, reason="Request")


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_delivery_of_any_format_is_read_again_without_the_row(scratch, suffix):
    scratch.source(f"path: data/*.{suffix}", {f"data/1.{suffix}": FORMATS[suffix]()}).build()
    before = scratch.rows(RAW)
    erase(scratch, "name = 'Quillfeather'")
    assert scratch.rows(RAW) == before[1:]
    scratch.edit("forge.yaml", "path:", "columns: {id: integer}, path:").build(full=True)
    assert scratch.rows(RAW) == [(int(id_), name, line) for id_, name, line in before[1:]]
    assert holders(scratch.root / ".forge", "Quillfeather") == []
    scratch.forge("verify")


def test_a_delivery_that_begins_like_an_approved_diff_is_deleted_too(scratch):
    rows = [{"branch": "Bonn", **row} for row in ROWS]
    scratch.source("path: data/*.jsonl", {"data/1.jsonl": "\n".join(map(json.dumps, rows))}).build()
    erase(scratch, "name = 'Quillfeather'")
    assert holders(scratch.root / ".forge", "Quillfeather") == []


def test_the_quarantine_errors_and_samples_lose_it(scratch):
    files = {
        "data/1.csv": "id,name,age\n1,Quillfeather,3\n1,Quillfeather,old\n2,Voss,young\n3,Ott,5\n",
        "transforms/checked.sql": "FROM s",
        "transforms/checked.yaml": "expect:\n  - range: {column: age, min: 4}\n",
        "transforms/broken.sql": "SELECT name::INTEGER AS number FROM s",
    }
    scratch.source("path: data/*.csv, on_invalid: quarantine, columns: {age: integer}", files).build(ok=False)
    erase(scratch, "id = '1'")
    assert scratch.rows("SELECT line FROM forge.quarantine") == [(4,)]
    assert holders(scratch.root / ".forge", "Quillfeather") == []
    assert scratch.build(ok=False).having("failed") == {"broken"}
    assert scratch.rows("SELECT name FROM checked") == [("Ott",)]


@pytest.mark.slow
def test_a_fetched_source_and_a_python_transform(scratch):
    files = {
        "feed.py": f"def people():\n    yield from {ROWS}\n",
        "transforms/copy.py": """
            from forge_dagster import transform

            @transform(reads=["s"])
            def copy(s):
                return s
            """,
    }
    scratch.source("python: 'feed:people', key: [id]", files).forge("build", "--fetch")
    erase(scratch, "id = '1'")
    scratch.forge("build", "--fetch", "--full")
    assert scratch.rows("SELECT name FROM copy ORDER BY id") == [("Voss",), ("Ott",)]
    assert holders(scratch.root / ".forge", "Quillfeather") == []
    scratch.forge("verify")


QUERIES = {
    "upper_case": "SELECT id, upper(name) AS name, town FROM s",
    "by_town": "SELECT town, max(name) AS last, list(name ORDER BY name) AS names FROM s GROUP BY town",
    "neighbours": "SELECT a.id, b.name FROM s a JOIN upper_case b ON a.town = b.town AND a.id < b.id",
    "ranked": "SELECT id, lag(name) OVER (PARTITION BY town ORDER BY id, name) AS before FROM s",
    "names": "SELECT DISTINCT name FROM upper_case",
}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_generated_history_ends_as_if_the_rows_had_never_come(scratch, tmp_path, seed):
    generator = random.Random(seed)
    settings = ["key: [id]", "mode: snapshot", "mode: snapshot, key: [id]", "mode: append"][seed % 4]
    twin = type(scratch)(tmp_path / "twin")
    for each in (scratch, twin):
        each.source(f"path: data/*.csv, {settings}", {f"transforms/{name}.sql": sql for name, sql in QUERIES.items()})
    erased, runs = generator.sample(range(40), 3), []
    for step in range(5):
        ids = generator.sample(range(40), 38 if step == 0 or "snapshot" in settings else 6)
        lines = {n: f"{n},planted{n}x{generator.randrange(2) if n % 5 == 0 else 0},town{n % 9}\n" for n in ids}
        run = []
        for each, absent in ((scratch, erased if step > 3 else ()), (twin, erased)):
            content = "".join(line for n, line in lines.items() if each is scratch or n not in absent)
            run.append(each.write({f"data/{step}.csv": "id,name,town\n" + content}).build().report.run)
        runs.append(run)
        if step == 2:
            scratch.forge("maintain")
        if step == 3:
            erase(scratch, f"id::INTEGER IN {erased}")
    assert holders(scratch.root / ".forge", *(f"planted{n}x" for n in erased)) == []
    for table in ("s", *QUERIES):
        assert scratch.rows(f"FROM {table} ORDER BY ALL") == twin.rows(f"FROM {table} ORDER BY ALL")
    for own, other in runs:
        query = "FROM upper_case ORDER BY ALL"
        assert scratch.rows(query, known_at=own) == twin.rows(query, known_at=other)
    scratch.forge("verify")
