"""Small CSV files are loaded together, and must give just what they would give one by one."""

from datetime import date
from decimal import Decimal
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st
from projects import Scratch

from forge_dagster.ingest import shortcuts

COLUMNS = "columns: {id: bigint, total: 'decimal(9,3)', day: date}"
HEADER = "id;total;day\n"


def raw_files(scratch):
    return len(list((scratch.root / ".forge/warehouse/raw/s/data").iterdir()))


def test_each_file_of_a_batch_keeps_its_conventions_and_lines(scratch):
    files = {
        "1.csv": HEADER + "1;1,5;14/03/2024\n2;1.234;03/04/2024\n",
        "2.csv": "id,total,day\n3,1.234,03/04/2024\n\n , ,\n4,1.5,03/14/2024\n",
        "3.csv": "Report\n\n" + HEADER + '5;"7\n";45000\n6;;\n',
        "4.csv": "id;total;day;\r\n7;2;2024-01-31;\r\n".encode("utf-16"),
    }
    rows = [
        ("1.csv", 2, 1, 1, Decimal("1.5"), date(2024, 3, 14)),
        ("1.csv", 3, 1, 2, Decimal("1234"), date(2024, 4, 3)),
        ("2.csv", 2, 2, 3, Decimal("1.234"), date(2024, 3, 4)),
        ("2.csv", 5, 2, 4, Decimal("1.5"), date(2024, 3, 14)),
        ("3.csv", 4, 3, 5, Decimal("7"), date(2023, 3, 15)),
        ("3.csv", 6, 3, 6, None, None),
        ("4.csv", 2, 4, 7, Decimal("2"), date(2024, 1, 31)),
    ]
    query = "SELECT _file, _line, _delivery, id, total, day FROM raw.s ORDER BY id"
    scratch.source(f"path: '*.csv', {COLUMNS}", files).build()
    assert scratch.rows(query) == rows
    assert scratch.rows("SELECT rows FROM forge.deliveries ORDER BY arrived_at") == [(2,), (2,), (2,), (1,)]
    assert raw_files(scratch) == 1

    scratch.edit("forge.yaml", "id: bigint", "id: integer").build()
    assert scratch.rows(query) == rows
    assert raw_files(scratch) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "said"),
    [
        (HEADER + "5;1;\n6;x;\n", '5.csv:3: "x" in column "total"'),
        (HEADER + "5;1.234;\n", '5.csv:2: "1.234" in column "total"'),
        (HEADER + "5;1;\n5;2;\n", "5.csv:3: This row has the key id = 5 like line 2"),
        (HEADER + "5;1;\n6;1;;9\n", "5.csv:3: This row has 4 cells"),
        ("id;total\n5;1\n", '5.csv:1: The file has no column "day"'),
    ],
)
def test_a_bad_file_is_refused_without_its_neighbours(scratch, content, said):
    files = {f"{n}.csv": f"{HEADER}{n // 2};{n},5;\n" for n in range(8)} | {"5.csv": content}
    built = scratch.source(f"path: '*.csv', key: [id], {COLUMNS}", files).build(ok=False)
    assert said in str(built["s"].error)
    accepted = scratch.rows("SELECT _file, _delivery FROM raw.s ORDER BY _arrived_at")
    assert accepted == [(f"{n}.csv", number) for number, n in enumerate((0, 1, 2, 3, 4, 6, 7), 1)]
    scratch.remove("5.csv").build()
    assert scratch.rows("SELECT id, total::DOUBLE FROM s ORDER BY id") == [(0, 1.5), (1, 3.5), (2, 4.5), (3, 7.5)]


def test_a_file_of_a_batch_can_be_withdrawn(scratch):
    scratch.source("path: '*.csv', key: [id]", {f"{n}.csv": f"id,v\n{n // 2},{n}\n" for n in range(8)}).build()
    scratch.project.withdraw("s", 4, reason="wrong")
    for full in (False, True):
        scratch.build(full=full)
        assert scratch.rows("FROM s ORDER BY id") == [("0", "1"), ("1", "2"), ("2", "5"), ("3", "7")]


USUAL_LINES = ["1;1;2024-01-31", "2;1,5;14/03/2024", "3;;", " 4 ;2.5;", ";;", "", '5;"3";"03/14/2024"']
LINES = st.sampled_from([*USUAL_LINES * 4, "1;9;", "6;1.234;", "7;x;", "8;1", "9;;45000"])
HEADERS = st.sampled_from([*[HEADER] * 20, "ID;Total;day\n", "id;total;day;\n", "id;total;note\n", ""])
FILES = st.builds(lambda header, lines: header + "\n".join(lines), HEADERS, st.lists(LINES, max_size=2))


@pytest.mark.slow
@given(st.lists(FILES, min_size=3, max_size=8), st.sampled_from(["", "key: [id],", "on_invalid: quarantine,"]))
def test_batches_give_what_single_files_give(contents, settings):
    def outcome(min_files):
        with TemporaryDirectory() as folder, patch.object(shortcuts, "MIN_FILES", min_files):
            files = {"0.csv": HEADER + "0;0;\n", **{f"{n}.csv": content for n, content in enumerate(contents, 1)}}
            scratch = Scratch(folder).source(f"path: '*.csv', {settings} {COLUMNS}", files)
            return (
                [(dataset.error, dataset.warnings) for dataset in scratch.project.build().datasets],
                scratch.rows("SELECT * EXCLUDE (_arrived_at) FROM raw.s ORDER BY _delivery, _line"),
                scratch.rows("SELECT COLUMNS(lambda c: c NOT IN ('arrived_at', 'run')) FROM forge.deliveries"),
            )

    assert outcome(min_files=2) == outcome(min_files=100)
