import os
import sys
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import time_machine

from forge_dagster.store.records import now

ALL = "FROM s ORDER BY ALL"


def one_file(scratch):
    scratch.source("path: '*.csv'", {"1.csv": "v\nx\n"}).build()


def one_snapshot(scratch):
    scratch.source("path: '[0-9].*', mode: snapshot", {"1.csv": "v\nx\n"}).build()


def keyed_file(scratch):
    settings = "path: '*.csv', key: [id], order_by: _line, columns: {id: int}"
    scratch.source(settings, {"1.csv": "id,a\n1,x\n2,y\n"}).build()


def held_by_a_bad_file(scratch):
    scratch.source("path: '*.csv', columns: {n: integer}", {"1.csv": "n\n1\n"}).build()
    scratch.write({"2.csv": "n\n2\nx\n", "3.csv": "n\n3\n"}).build(ok=False)


def test_append_keeps_every_row_with_its_file_and_line(scratch):
    scratch.source("path: '*.csv'", {"1.csv": "v\na\na\n"}).build()
    scratch.write({"2.CSV": "v\nb\n", "~$2.csv": "lock"}).build()
    assert scratch.rows(ALL) == [("a",), ("a",), ("b",)]
    assert scratch.rows("SELECT _file, _line FROM raw.s ORDER BY ALL") == [("1.csv", 2), ("1.csv", 3), ("2.CSV", 2)]


@pytest.mark.slow
def test_a_rewritten_file_replaces_its_rows_and_the_raw_zone_keeps_each_version(scratch):
    scratch.source("path: '*.csv'")
    for content in ("a", "b", "a"):
        assert scratch.write({"1.csv": f"v\n{content}\n"}).build().having("built") == {"s"}
        assert scratch.rows(ALL) == [(content,)]
    assert scratch.rows("SELECT v FROM raw.s ORDER BY _arrived_at") == [("a",), ("b",), ("a",)]
    [(sha256,)] = scratch.rows("SELECT sha256 FROM forge.deliveries WHERE number = 2")
    assert (scratch.root / ".forge/warehouse/deliveries" / sha256[:2] / sha256).read_text() == "v\nb\n"


def test_new_content_is_seen_though_size_and_time_are_the_same(scratch):
    scratch.source("path: 1.csv", {"1.csv": "v\na\n"}).build()
    scratch.build()
    before = (scratch.root / "1.csv").stat()
    scratch.write({"1.csv": "v\nb\n"})
    os.utime(scratch.root / "1.csv", ns=(before.st_atime_ns, before.st_mtime_ns))
    scratch.build()
    assert scratch.rows(ALL) == [("b",)]


def test_touching_or_removing_a_file_changes_nothing(scratch):
    scratch.source("path: '*.csv'", {"1.csv": "v\na\n", "2.csv": "v\nb\n"}).build()
    assert scratch.write({"1.csv": "v\na\n"}).remove("2.csv").build().having("built") == set()
    assert scratch.rows(ALL) == [("a",), ("b",)]


def test_on_rewrite_append_adds_each_nights_rows(scratch):
    scratch.source("path: n.csv, on_rewrite: append", {"n.csv": "v\na\n"}).build()
    scratch.write({"n.csv": "v\nb\n"}).build()
    assert scratch.rows(ALL) == [("a",), ("b",)]


@pytest.mark.parametrize("settings", ["mode: snapshot", "key: [k]"])
def test_a_late_file_does_not_replace_a_later_one_and_the_build_says_so(scratch, settings):
    scratch.source(f"path: '*.csv', {settings}", {"10.csv": "k,v\n1,october\n"}).build()
    [warning] = scratch.write({"9.csv": "k,v\n1,september\n"}).build()["s"].warnings
    assert warning.startswith("9.csv comes before 10.csv")
    assert scratch.rows(ALL) == [("1", "october")]


def test_in_order_of_arrival_the_late_file_wins(scratch):
    scratch.source("path: '*.csv', mode: snapshot, order: arrival", {"b.csv": "v\nfirst\n"}).build()
    scratch.write({"a.csv": "v\nsecond\n"}).build()
    assert scratch.rows(ALL) == [("second",)]


def test_dates_in_names_order_the_files_and_date_the_history(scratch):
    files = {"31.01.2024.csv": "k,v\n1,a\n2,x\n", "01.02.2024.csv": "k,v\n1,b\n2,x\n", "02.02.2024.csv": "k,v\n1,b\n"}
    scratch.source("path: '*.csv', mode: snapshot, key: k, dated_by: '%d.%m.%Y.csv'", files).build()
    first, second, third = (datetime(2024, *day, tzinfo=UTC) for day in ((1, 31), (2, 1), (2, 2)))
    assert scratch.rows("FROM history.s ORDER BY ALL") == [
        ("1", "a", first, second),
        ("1", "b", second, None),
        ("2", "x", first, third),
    ]
    assert "does not fit dated_by" in scratch.write({"notes.csv": "k,v\n1,c\n"}).build(ok=False)["s"].error


def test_differing_rows_with_one_key_fail_until_order_by_says_which_wins(scratch):
    scratch.source("path: '*.csv', key: [k], columns: {n: integer}", {"1.csv": "k,n\n1,10\n2,5\n2,5\n1,9\n"})
    assert "1.csv:5: This row has the key k = 1 like line 2" in scratch.build(ok=False)["s"].error
    scratch.edit("forge.yaml", "key: [k]", "key: [k], order_by: n").build()
    assert scratch.rows(ALL) == [("1", 10), ("2", 5)]
    scratch.edit("forge.yaml", "order_by: n", "order_by: _line").build()
    assert scratch.rows(ALL) == [("1", 9), ("2", 5)]


@pytest.mark.slow
def test_a_bad_file_holds_its_source_and_is_recorded_once(built):
    scratch = built(held_by_a_bad_file)
    assert '2.csv:3: "x" in column "n"' in scratch.value("SELECT max(error) FROM forge.deliveries")
    source = scratch.build(ok=False)["s"]
    assert '2.csv:3: "x" in column "n"' in source.error
    [problem] = source.problems
    assert (problem.code, str(problem.location), problem.fields) == ("invalid_value", "2.csv:3", {"column": "n"})
    assert scratch.rows(ALL) == [(1,)]
    assert scratch.status()["s"][0] == "failed"
    assert scratch.rows("SELECT path FROM forge.deliveries WHERE error IS NOT NULL") == [("2.csv",)]


@pytest.mark.parametrize(
    "mend", [lambda s: s.remove("2.csv"), lambda s: s.write({"2.csv": "n\n"})], ids=["removed", "mended"]
)
def test_a_source_goes_on_once_its_bad_file_is_mended_or_removed(built, mend):
    scratch = built(held_by_a_bad_file)
    mend(scratch.remove("3.csv")).build()
    assert scratch.rows(ALL) == [(1,), (3,)]
    assert scratch.status() == {}


def test_a_source_without_files_fails_and_blocks_its_dependents(scratch):
    build = scratch.source("path: dta/*.csv", {"transforms/t.sql": "FROM s"}).build(ok=False)
    assert "dta/*.csv" in build["s"].error
    assert build["t"].status == "blocked"


def test_a_changed_declaration_rereads_the_archived_bytes(scratch):
    first = scratch.source("path: '*.csv'", {"1.csv": "n;d\n1,50;x\n"}).build()
    scratch.remove("1.csv").source("path: '*.csv', columns: {n: 'decimal(4,2)', later: date}").build()
    assert scratch.rows(ALL) == [(Decimal("1.50"), "x", None)]
    assert scratch.rows(ALL, known_at=first.report.run) == [("1,50", "x")]


def test_archived_bytes_that_no_longer_fit_can_be_replaced(built):
    scratch = built(one_file)
    assert "raw zone's copy" in scratch.source("path: '*.csv', columns: {v: integer}").build(ok=False)["s"].error
    assert scratch.rows(ALL) == [("x",)]
    assert "left out" in scratch.write({"1.csv": "v\n4\n"}).build()["s"].warnings[0]
    assert scratch.rows(ALL) == [(4,)]


def test_a_declared_column_may_only_be_missing_from_before_it_existed(scratch):
    scratch.source("path: '*.csv', columns: {n: integer}", {"1.csv": "k\na\n", "2.csv": "K,N\nb,2\n"}).build()
    assert scratch.rows(ALL) == [("a", None), ("b", 2)]
    assert '3.csv:1: The file has no column "n"' in scratch.write({"3.csv": "k\nc\n"}).build(ok=False)["s"].error


def test_a_new_column_is_taken_and_a_lost_one_is_warned_of(scratch):
    scratch.source("path: '*.csv'", {"1.csv": "a,b\n1,2\n"}).build()
    build = scratch.write({"2.csv": "a,c\n3,4\n", "transforms/t.sql": "SELECT c FROM s"}).build()
    assert "no column b" in build["s"].warnings[0]
    assert scratch.rows(ALL) == [("1", "2", None), ("3", None, "4")]


def test_types_of_typed_files_widen_but_never_lose(scratch):
    scratch.source("path: '*.jsonl'", {"1.jsonl": '{"a": 1, "b": null}'}).build()
    scratch.write({"2.jsonl": '{"a": 1.5, "b": 2}'}).build()
    assert scratch.rows(ALL) == [(1.0, None), (1.5, 2)]
    assert "was BIGINT in earlier" in scratch.write({"3.jsonl": '{"b": "x"}'}).build(ok=False)["s"].error
    assert "does not fit double" in scratch.write({"3.jsonl": '{"a": 9007199254740993}'}).build(ok=False)["s"].error


def test_parquet_deliveries_with_deletes(scratch):
    scratch.source("path: '*.parquet', key: [k], deleted_when: gone")
    for name, rows in {"1": {"k": [1, 2], "gone": [False, None]}, "2": {"k": [1], "gone": [True]}}.items():
        pq.write_table(pa.table(rows), scratch.root / f"{name}.parquet")
        scratch.build()
    assert scratch.rows(ALL) == [(2, None)]


def test_a_source_that_fails_its_expectation_still_reaches_the_raw_zone(built):
    scratch = built(one_file)
    scratch.write({"2.csv": "V\nx\n", "transforms/s.yaml": "expect: [unique: v]"}).build(ok=False)
    assert scratch.rows("SELECT (SELECT count(*) FROM s), count(*) FROM raw.s") == [(1, 2)]


@pytest.mark.parametrize(("old", "new"), [("key: [id]", "key: [no]"), ("columns:", "read: {delimiter: ';'}, columns:")])
def test_rereading_refuses_to_lose_a_column(built, old, new):
    scratch = built(keyed_file)
    scratch.edit("forge.yaml", "{id: int}", "{id: int, no: int}").edit("forge.yaml", old, new)
    assert "The file has no column" in scratch.build(ok=False)["s"].error
    assert scratch.rows(ALL) == [(1, "x"), (2, "y")]


def test_a_declared_column_that_no_delivery_has_is_warned_of(built):
    assert "amout" in built(one_file).source("path: '*.csv', columns: {amout: int}").build()["s"].warnings[0]


def test_dated_by_can_be_added_later_and_orders_a_new_column(scratch):
    scratch.source("path: '*.csv', mode: snapshot", {"initial.csv": "k\na\n"}).build()
    scratch.write({"31.01.2024.csv": "k\nb\n", "01.02.2024.csv": "k,n\nc,1\n"})
    scratch.source("path: '*.csv', mode: snapshot, dated_by: '%d.%m.%Y.csv', columns: {n: int}").build()
    assert scratch.rows(ALL) == [("c", 1)]


def test_unfinished_files_are_left_out_and_a_renamed_one_is_warned_of(scratch):
    files = {"d/1.csv": "v\na\n", "d/2.csv.tmp": "v\nb\n", "d/_SUCCESS": "", "d/_temporary/0/3.csv": "v\nc\n"}
    scratch.source("path: d", files).build()
    assert scratch.source(f"path: '{scratch.root}/d/*.csv'").build()["s"].reason.endswith("unchanged")
    assert scratch.rows(ALL) == [("a",)]
    assert "same content as d/1.csv" in scratch.write({"d/4.csv": "v\na\n"}).build()["s"].warnings[0]
    assert "d/1.csv still count" in str(scratch.source("path: d/4.csv").project.check()[0])


def test_a_file_that_breaks_one_query_fails_that_dataset_alone(scratch):
    files = {
        "1.csv": "id\n1\n",
        "transforms/l.csv": "id,name\n1,a\n",
        "transforms/t.sql": "SELECT name FROM s JOIN l USING (id)",
    }
    scratch.source("path: '*.csv'", files).build()
    build = scratch.write({"2.csv": "id,name\n1,b\n", "transforms/other.sql": "FROM l"}).build(ok=False)
    assert (build.having("built"), build.having("failed")) == ({"s", "other"}, {"t"})
    assert "Ambiguous" in scratch.errors()[0]


def test_a_copy_of_a_file_counts_once(scratch):
    scratch.source("path: '*.csv'", {"b.csv": "v\nx\ny\n"}).build()
    assert "do not count again" in scratch.write({"a.csv": "v\nx\ny\n"}).build()["s"].warnings[0]
    assert (len(scratch.rows(ALL)), scratch.value("SELECT count(*) FROM raw.s")) == (2, 4)
    assert "a.csv, counts now" in scratch.write({"b.csv": "v\nz\n"}).build()["s"].warnings[0]
    assert scratch.rows(ALL) == [("x",), ("y",), ("z",)]
    assert (
        "rows of both count"
        in scratch.source("path: '*.csv', on_duplicate: count", {"c.csv": "v\nz\n"}).build()["s"].warnings[0]
    )
    assert len(scratch.rows(ALL)) == 4


def test_an_old_snapshot_under_a_new_name_is_warned_of(scratch):
    scratch.source("path: '*.csv', mode: snapshot", {"1.csv": "v\nx\n", "2.csv": "v\ny\n"}).build()
    assert not scratch.write({"3.csv": "v\ny\n"}).build()["s"].warnings
    assert "takes back what came between" in scratch.write({"4.csv": "v\nx\n"}).build()["s"].warnings[0]


@pytest.mark.parametrize("nothing", ["v\n", "v\n\n", "[]"])
def test_an_empty_snapshot_deletes_nothing_unless_it_may(built, nothing):
    name = "2.json" if nothing == "[]" else "2.csv"
    scratch = built(one_snapshot)
    assert "may_be_empty: true" in scratch.write({name: nothing}).build(ok=False)["s"].error
    assert scratch.rows(ALL) == [("x",)]
    scratch.source("path: '[0-9].*', mode: snapshot, may_be_empty: true").build()
    assert not scratch.rows(ALL)


def test_a_file_that_is_cut_to_nothing_deletes_nothing(scratch):
    scratch.source("path: '*.csv', may_be_empty: true", {"1.csv": "v\nx\n", "2.csv": "v\ny\n"}).build()
    assert "would delete 1 row" in scratch.write({"1.csv": ""}).build(ok=False)["s"].error


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who is writing a file")
def test_a_file_that_is_being_written_waits(built):
    scratch = built(one_file)
    with (scratch.root / "2.csv").open("w") as file:
        print("v\nhal", end="", file=file, flush=True)
        assert "2.csv is still being written" in scratch.forge("build").stderr
        assert "still being written" in scratch.project.status()[0].reason
        assert scratch.rows(ALL) == [("x",)]
        file.write("f\n")
    scratch.build()
    assert scratch.rows(ALL) == [("half",), ("x",)]


def test_a_file_waits_until_it_has_settled(scratch):
    built = scratch.source("path: '*.csv', settle: 1h", {"1.csv": "v\nx\n"}).build(ok=False)
    assert "1.csv has not settled yet" in built.report.warnings[0]
    with time_machine.travel(now() + timedelta(hours=2)):
        assert scratch.status()["s"][0] == "stale"
        scratch.build()


def test_a_file_that_changes_while_it_is_read_is_left_for_later(built):
    scratch = built(one_file)
    scratch.write({"2.csv": "v\nhal"})
    report = scratch.project.build(
        progress=lambda text: text == "reading 2.csv" and scratch.write({"2.csv": "v\nhalf\n"})
    )
    assert (report.ok, scratch.rows(ALL), scratch.status()["s"][0]) == (True, [("x",)], "stale")
    assert "changed while it was read" in report.datasets[0].warnings[0]
    assert len(list((scratch.root / ".forge/warehouse/deliveries").glob("*/*"))) == 1


@pytest.mark.slow
def test_a_withdrawn_delivery_is_as_if_it_had_never_come(scratch):
    scratch.source("path: '*.csv', key: id", {"1.csv": "id,v\n1,a\n", "2.csv": "id,v\n1,b\n2,b\n"}).build()
    before = scratch.write({"2.csv": "id,v\n1,c\n"}).build().report.run
    assert "decision 1" in scratch.forge("source", "withdraw", "S", "./2.csv", "--reason", "A test").stdout
    assert scratch.status()["s"] == ("stale", "a new decision")
    assert "Delivery 2, 2.csv, counts now" in scratch.build()["s"].warnings[0]
    assert scratch.rows(ALL) == [("1", "b"), ("2", "b")]
    second = scratch.project.withdraw("s", 2)
    scratch.write({"3.csv": "id,v\n3,d\n"}).build()
    assert scratch.rows("SELECT v, _to FROM history.s ORDER BY v") == [("a", None), ("d", None)]
    assert (scratch.value("SELECT count(*) FROM raw.s"), scratch.rows(ALL, known_at=before)) == (5, [("1", "c")])
    assert (scratch.project.verify().ok, scratch.status()) == (True, {})
    assert "already" in scratch.forge("source", "withdraw", "s", "2.csv", status=1).stderr
    assert 'Did you mean "1.csv"' in scratch.forge("source", "withdraw", "s", "1.cvs", status=1).stderr
    scratch.project.undo(second)
    scratch.build()
    assert len(scratch.rows(ALL)) == 3
    for number in (1, 2, 4):
        scratch.project.withdraw("s", number)
    scratch.build()
    assert scratch.rows(ALL) == scratch.rows("FROM history.s") == []


def test_archived_bytes_that_no_longer_fit_can_be_withdrawn(scratch):
    scratch.source("path: '*.csv'", {"1.csv": "v\n1\n", "2.csv": "v\nx\n"}).build()
    assert "forge source withdraw s 2" in scratch.source("path: '*.csv', columns: {v: int}").build(ok=False)["s"].error
    scratch.project.withdraw("s", 2)
    assert scratch.status()["s"][0] == "stale"
    scratch.build()
    assert scratch.rows(ALL) == [(1,)]


LENIENT = "path: 'd/*', on_invalid: quarantine, columns: {n: 'decimal(9,2)', d: date}"


@pytest.mark.slow
def test_bad_rows_can_go_to_quarantine(scratch):
    files = {
        "d/1.csv": 'n,d,t\n1.5,2024-01-01,"a\nb"\nx,2024-01-01,c\n2\n3,2024-02-30,d\n4.001,,e\n5,,f\n',
        "d/2.jsonl": '{"n": 6}\n{"n": \n7\n{"n": "y"}\n',
        "transforms/s.yaml": "markings: {t: [personal]}",
        "ontology/role.yaml": "{role: guest}",
    }
    assert (
        scratch.source(LENIENT, files).build()["s"].warnings[0]
        == "d/1.csv has 4 bad rows, which forge.quarantine lists."
    )
    assert scratch.rows("SELECT n::DOUBLE FROM s ORDER BY 1") == [(1.5,), (5,), (6,)]
    listed = 'SELECT delivery, line, "column", value FROM forge.quarantine ORDER BY ALL'
    assert scratch.rows(listed) == [
        (1, 4, "n", "x"),
        (1, 5, None, None),
        (1, 6, "d", "2024-02-30"),
        (1, 7, "n", "4.001"),
        (2, 2, None, None),
        (2, 3, None, None),
        (2, 4, "n", "y"),
    ]
    assert scratch.value("""SELECT "row"->>'t' FROM forge.quarantine WHERE line = 6""") == "d"
    assert scratch.rows('SELECT DISTINCT value, "row" FROM forge.quarantine', role="guest") == [(None, None)]
    scratch.write({"d/3.csv": "n,d,t\n8,,g\nz,,h\n"}).build()
    scratch.source(LENIENT.replace("9,2", "9,3")).build()
    assert (len(scratch.rows(ALL)), len(scratch.rows(listed))) == (5, 7)


def test_what_puts_a_whole_file_in_doubt_is_not_quarantined(scratch):
    cases = [
        ("1,5; 1.234; 2.5;", "decimal mark"),
        ("1; 12.500;", "read: {decimal:"),
        ("1; 2;03/04/2024", "date_format"),
        ("1;13/04/2024 2;04/13/2024", "day first"),
        ("x; y;", "Every row is bad"),
    ]
    files = {f"d/{number}.csv": "\n".join(["n;d", *rows.split()]) for number, (rows, _) in enumerate(cases)}
    problems = scratch.source(LENIENT, files).build(ok=False)["s"].problems
    assert [problem.location.file for problem in problems] == list(files)
    for problem, (_, said) in zip(problems, cases, strict=True):
        assert said in str(problem)


@pytest.mark.parametrize(
    ("settings", "rows"),
    [
        ("", [("1", "a"), ("1", "gone"), ("2", "b"), ("2", "c")]),
        (", key: [id], deleted_when: v = 'gone'", [("2", "c")]),
    ],
)
def test_a_file_that_comes_last_is_applied_without_the_earlier_raw_files(scratch, caplog, settings, rows):
    # With a row that does not count, the source does not share the raw table's files.
    scratch.source(f"path: '*.csv'{settings}", {"1.csv": "id,v\n9,x\n"}).build("raw.s")
    scratch.write({"1.csv": "id,v\n1,a\n2,b\n"}).build()
    earlier = [file.name for file in (scratch.root / ".forge/warehouse/raw/s/data").iterdir()]
    scratch.write({"2.csv": "id,v\n1,gone\n2,c\n"})
    with caplog.at_level("DEBUG", "forge_dagster.sql.engine"):
        scratch.build()
    assert "read_parquet" in caplog.text
    assert not any(name in caplog.text for name in earlier)
    assert scratch.rows(ALL) == rows
