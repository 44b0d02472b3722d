"""After a withdrawal, a source equals one that never got the delivery."""

import io
import json
from datetime import date, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from projects import Scratch

LARGE = 2**53 + 1
JSON = "path: '*.jsonl'"


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def parquet(**columns):
    content = io.BytesIO()
    pq.write_table(pa.table(columns), content)
    return content.getvalue()


def withdraw(scratch, delivery, ok=True):
    decision = scratch.project.withdraw("s", delivery)
    return decision, scratch.build(ok=ok)


def types(scratch, table="s"):
    return [row[:2] for row in scratch.rows(f"DESCRIBE FROM {table}")]


def test_widened_types_and_extra_columns_leave_with_their_delivery_and_come_back_with_it(scratch):
    files = {"1.jsonl": lines({"id": 1, "n": 7}), "2.jsonl": lines({"extra": True, "id": 2, "n": 1.5})}
    scratch.source(f"{JSON}, key: id", files).write({"transforms/x.sql": "SELECT n // 2 AS half FROM s"}).build()
    decision, _ = withdraw(scratch, "2.jsonl")
    assert (types(scratch), scratch.rows("FROM x")) == ([("id", "BIGINT"), ("n", "BIGINT")], [(3,)])
    assert scratch.rows("SELECT n::TEXT FROM history.s") == [("7",)]
    assert scratch.project.catalog().load_table("datasets.s").scan().to_arrow().to_pylist() == [{"id": 1, "n": 7}]
    assert scratch.rows("SELECT n, extra FROM raw.s ORDER BY id") == [(7.0, None), (1.5, True)]
    assert scratch.write({"3.jsonl": lines({"id": 3, "n": 9})}).build()["s"].mode == "incremental"
    assert (scratch.project.verify().ok, scratch.status()) == (True, {})
    scratch.project.undo(decision)
    scratch.build()
    assert scratch.rows("FROM x ORDER BY 1") == [(0.75,), (3.5,), (4.5,)]


def test_the_type_of_a_withdrawn_delivery_does_not_refuse_the_corrected_file(scratch):
    scratch.source(JSON, {"1.jsonl": lines({"id": 1}), "2.jsonl": lines({"id": 2, "n": "seven"})}).build()
    assert "was VARCHAR" in scratch.write({"3.jsonl": lines({"id": 2, "n": 7})}).build(ok=False)["s"].error
    decision, _ = withdraw(scratch, "2.jsonl")
    assert scratch.rows("FROM s ORDER BY id") == [(1, None), (2, 7)]
    assert scratch.rows("SELECT n FROM raw.s WHERE id = 2 ORDER BY _delivery") == [("seven",), ("7",)]
    scratch.project.undo(decision)
    assert "forge source withdraw s 3" in scratch.build(ok=False)["s"].error


@pytest.mark.parametrize(("gone", "kept"), [(1.5, LARGE), (LARGE, 1.5)])
def test_an_integer_that_no_float_holds_is_kept_beside_a_withdrawn_float(scratch, gone, kept):
    scratch.source(JSON, {"1.jsonl": lines({"n": gone})}).build()
    withdraw(scratch, 1)
    scratch.write({"2.jsonl": lines({"n": kept})}).build()
    assert scratch.rows("FROM s") == [(kept,)]
    assert scratch.rows("SELECT n FROM raw.s ORDER BY _delivery") == [(str(gone),), (str(kept),)]


def test_a_column_that_only_a_withdrawn_file_had_is_not_demanded_of_the_next(scratch):
    scratch.source("path: '*.csv'", {"1.csv": "a\n1\n", "2.csv": "a,b\n2,x\n", "transforms/x.sql": "FROM s"}).build()
    withdraw(scratch, 2)
    assert not scratch.write({"3.csv": "a\n3\n"}).build()["s"].warnings
    assert scratch.rows("FROM x ORDER BY a") == [("1",), ("3",)]


def test_a_header_that_was_found_by_a_withdrawn_file_is_found_anew(scratch):
    scratch.source("path: '*.csv'", {"1.csv": "id,name\n1,a\n"}).build()
    titled = "Report,May\nid,name\n{},c\n"
    scratch.write({"2.csv": "Report,May\nx,y\n", "3.csv": titled.format(3), "4.csv": titled.format(4)}).build()
    withdraw(scratch, 2)
    scratch.write({"5.csv": titled.format(5)}).build()
    assert scratch.rows("FROM s ORDER BY id") == [("1", "a"), ("3", "c"), ("4", "c"), ("5", "c")]


def test_a_transform_of_a_withdrawn_column_fails_alone(scratch):
    files = {"1.csv": "a\n1\n", "2.csv": "a,b\n2,x\n", "transforms/x.sql": "SELECT b FROM s"}
    scratch.source("path: '*.csv'", files).build()
    _, built = withdraw(scratch, 2, ok=False)
    assert (built.having("failed"), 'no column "b"' in built["x"].error) == ({"x"}, True)


def test_reviving_an_unreadable_version_fails_and_says_the_way_out(scratch):
    scratch.source("path: '*.csv'", {"1.csv": "v\n10\nn/a\n"}).build()
    scratch.source("path: '*.csv', columns: {v: bigint}", {"1.csv": "v\n10\n20\n"}).build()
    _, built = withdraw(scratch, "1.csv", ok=False)
    assert "1.csv:3" in built["s"].error
    assert "forge source withdraw s 1" in built["s"].error
    assert scratch.rows("FROM s ORDER BY v") == [(10,), (20,)]
    scratch.write({"1.csv": "v\n30\n"}).build()
    assert scratch.rows("FROM s") == [(30,)]


def test_undoing_the_withdrawal_of_an_unreadable_delivery_fails_too(scratch):
    scratch.source("path: '*.csv'", {"1.csv": "v\n1\n", "2.csv": "v\nx\n"}).build()
    decision, _ = withdraw(scratch.source("path: '*.csv', columns: {v: int}"), 2)
    scratch.project.undo(decision)
    assert "2.csv:2" in scratch.build(ok=False)["s"].error


def test_a_file_that_returns_to_its_content_before_a_withdrawn_one_counts_once(scratch):
    scratch.source("path: '*.csv', on_rewrite: append")
    for value in "aba":
        scratch.write({"1.csv": f"v\n{value}\n"}).build()
    withdraw(scratch, 2)
    assert scratch.rows("FROM s") == [("a",)]


def test_a_withdrawal_that_changes_no_column_reads_no_file_again(scratch):
    scratch.source("path: '*.csv'", {"1.csv": "v\n1\n", "2.csv": "v\n2\n"}).build()
    scratch.project.withdraw("s", 1)
    said = []
    assert scratch.project.build(progress=said.append).ok
    assert (scratch.rows("FROM s"), [each for each in said if "reading" in each]) == ([("2",)], [])


VALUES = [
    pa.array([7, 8]),
    pa.array([7, None], pa.int32()),
    pa.array([LARGE, 1]),
    pa.array([1.5, 1e17]),
    pa.array([0.1, None], pa.float32()),
    pa.array(["7", "x"]),
    pa.array([True, False]),
    pa.array([date(2024, 1, 1), None]),
    pa.array([datetime(2024, 1, 1, 12), None]),
    pa.array([["a, b", None], []]),
]
FILES = st.dictionaries(st.sampled_from(["a", "A", "b"]), st.sampled_from(VALUES), max_size=2).filter(
    lambda columns: not {"a", "A"} <= columns.keys()
)
DELIVER = st.tuples(st.just("deliver"), st.integers(1, 3), st.integers(1, 2), FILES)
STEPS = st.lists(
    st.one_of(DELIVER, DELIVER, st.tuples(st.sampled_from(["withdraw", "withdraw", "undo"]), st.integers(0, 5))),
    min_size=4,
    max_size=8,
)
SETTINGS = st.sampled_from(["", ", key: id", ", mode: snapshot", ", on_rewrite: append, key: id, order: arrival"])


def content_of(scratch):
    return types(scratch), scratch.rows("SELECT COLUMNS(*)::TEXT FROM s ORDER BY ALL")


def deliver(scratch, path, content):
    """A refused file is taken away again, and the file before it put back. Returns whether it was accepted."""
    file = scratch.root / path
    before = file.read_bytes() if file.exists() else None
    if scratch.write({path: content}).project.build().ok:
        return True
    scratch.write({path: before}) if before else scratch.remove(path)
    return False


@pytest.mark.slow
@given(SETTINGS, STEPS)
def test_generated_withdrawals_leave_the_source_that_never_got_those_deliveries(settings, steps):
    with TemporaryDirectory() as folder:
        real = Scratch(Path(folder, "real")).source(f"path: '*.parquet'{settings}")
        accepted, withdrawals, refused = [], {}, None
        for kind, number, *more in steps:
            if kind == "deliver":
                path, content = f"{number}.parquet", parquet(id=[more[0], more[0] + 1], **more[1])
                if dict(accepted).get(path) != content:
                    is_accepted = deliver(real, path, content)
                    accepted += [(path, content)] if is_accepted else []
                    refused = None if is_accepted else (path, content)
            elif kind == "withdraw" and accepted and (place := number % len(accepted)) not in withdrawals:
                withdrawals[place], refused = real.project.withdraw("s", place + 1), None
            elif kind == "undo" and withdrawals:
                place = list(withdrawals)[number % len(withdrawals)]
                real.project.undo(withdrawals.pop(place))
                if not real.project.build().ok:
                    withdrawals[place] = real.project.withdraw("s", place + 1)
                refused = None
        if not (others := [each for place, each in enumerate(accepted) if place not in withdrawals]):
            return
        twin = Scratch(Path(folder, "twin")).source(f"path: '*.parquet'{settings}")
        for path, content in others:
            assert deliver(twin, path, content)
        real.build()
        assert content_of(real) == content_of(twin)
        assert real.value("SELECT count(*) FROM raw.s") == 2 * len(accepted)
        assert not (refused and deliver(twin, *refused))
        assert real.project.verify().ok
        real.build(full=True)
        assert content_of(real) == content_of(twin)
