"""Past a limit, a file is refused under a cap on memory and processor time."""

import gzip
import io
import json
import sys
import zipfile
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from projects import BIN

from forge_dagster.ingest.readers import limits

CAPPED = """
import os, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (1536 << 20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (40, 40))
os.execv(sys.argv[1], sys.argv[1:])
"""
MB = 1 << 20


def packed(start, block, times):
    """Each piece is a gzip member of its own, so that making it is quick."""
    return gzip.compress(start) + gzip.compress(block) * times


def packed_workbook():
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=zlib.Z_BEST_SPEED) as archive:
        archive.writestr("xl/workbook.xml", "")
        with archive.open("xl/sharedStrings.xml", "w") as member:
            for _ in range(300):
                member.write(bytes(MB))
    return out.getvalue()


def deep_parquet():
    type_ = pa.int8()
    for _ in range(120):
        type_ = pa.struct({"a": type_})
    pq.write_table(pa.table({"a": pa.nulls(1, type_)}), out := io.BytesIO(), store_schema=False)
    return out.getvalue()


def laughs():
    return "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


FILES = {
    "line.csv": (lambda: b"a,b\n1,2\n" + b"x" * 40 * MB, "line.csv:3: This line is longer than the limit"),
    "cell.csv": (lambda: b'a,b\n1,"' + (b"x" * 999 + b"\n") * 40_000, "cell.csv:2: This cell is longer than the limit"),
    "wide.csv": (lambda: b",".join(b"c%d" % n for n in range(200_000)), "more columns than the limit"),
    "bomb.csv.gz": (lambda: packed(b"a\n", b"1\n" * MB, 10_000), "unpacks beyond the limit"),
    "bomb.xlsx": (packed_workbook, "unpacks beyond the limit"),
    "line.jsonl": (lambda: b'{"a": 1}\n{"a": "' + b"x" * 40 * MB + b'"}', "line.jsonl:2: This line is longer"),
    "row.json": (lambda: b'[{"a": "' + b"x" * 80 * MB + b'"}]', "row.json:1: This row is longer"),
    "keys.jsonl": (lambda: b"".join(b'{"k%d": 1}\n' % n for n in range(200_000)), "more columns than the limit"),
    "deep.jsonl": (lambda: b'{"a":' + b"[" * 400 + b"]" * 400 + b"}", "nests deeper than the limit"),
    "deeper.json": (lambda: b"[" * MB, "nests deeper than the limit"),
    "deep.parquet": (deep_parquet, "nests deeper than the limit"),
    "transforms/parameters.yaml": (laughs, "expands to more than the limit"),
    "transforms/deep.yaml": (lambda: "a: " + "[" * 100_000, "nests deeper than the limit"),
    "transforms/large.yaml": (lambda: "a: 1\n" * MB, "larger than the limit"),
    "transforms/deep.sql": (lambda: f"SELECT {'1+(' * 900}1{')' * 900} AS a", "transforms/deep.sql"),
}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the cap on memory")
@pytest.mark.parametrize("name", FILES)
def test_a_file_past_a_limit_is_refused(scratch, name):
    make, said = FILES[name]
    is_code = name.startswith("transforms/")
    scratch.write(
        {
            "forge.yaml": f"name: t\nengine: {{threads: 2}}\nsources: {{s: {{path: {'s.csv' if is_code else name}}}}}",
            "s.csv": "a\n1\n",
        }
    )
    content = make()
    scratch.write({name: content.encode() if isinstance(content, str) else content})
    done = scratch.shell(sys.executable, "-c", CAPPED, str(BIN / "forge"), "build", status=2 if is_code else 1)
    assert said in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_a_file_at_the_limits_is_read(scratch):
    names = [f"c{number}" for number in range(limits.MAX_COLUMNS)]
    wide = "\n".join(",".join(row) for row in (names, ["x" * 20 * MB, *names[1:]]))
    scratch.source("path: s.csv", {"s.csv": wide.encode()}).build()
    assert scratch.rows(f"SELECT length(c0), {names[-1]} FROM s") == [(20 * MB, names[-1])]


def test_a_json_array_is_read_a_piece_at_a_time(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LINE_LENGTH", 64)
    rows = [{"n": number, "t": "ä" * (number % 7)} for number in range(200)]
    for indent, step in ((None, 0), (1, 4)):
        found = read(json.dumps(rows, indent=indent, ensure_ascii=False), name="f.json")
        assert found == [{**row, "_line": 1 + bool(step) + step * row["n"]} for row in rows]
    text = json.dumps(rows, ensure_ascii=False).replace('"n": 150', '"n": ?')
    with pytest.raises(Exception, match=f"character {text.index('?') + 1}"):
        read(text, name="f.json")
