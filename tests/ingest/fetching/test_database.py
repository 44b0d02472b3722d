import json
import sqlite3
from contextlib import closing
from datetime import date, datetime
from decimal import Decimal

import pytest
from erp import ORDERS, TWO_ORDERS, change, declare, failure, fetch, load
from hypothesis import given, settings
from hypothesis import strategies as st
from projects import Scratch

from forge_dagster import ErrorCode, ForgeError


def two_orders(scratch):
    change(declare(scratch), TWO_ORDERS).write({"transforms/total.sql": "SELECT sum(cents) AS cents FROM s"})
    assert scratch.project.build(fetch=True).ok


@pytest.fixture
def erp(built):
    return built(two_orders)


def test_a_fetch_stores_only_the_rows_that_are_new(erp):
    assert fetch(erp, "unchanged").rows_read == 1
    change(erp, "INSERT INTO orders VALUES (3, 400, 5); UPDATE orders SET cents = 101, changed = 6 WHERE id = 1")
    assert erp.status() == {}
    result = fetch(erp)
    assert (result.mode, result.rows_read, result.rows) == ("incremental", 3, 2)
    assert erp.status()["s"] == ("stale", "a new fetch")
    assert erp.build()["total"].mode == "incremental"
    assert erp.value("FROM total") == 701
    assert erp.rows("SELECT id, _delivery FROM raw.s ORDER BY ALL") == [(1, 1), (1, 2), (2, 1), (3, 2)]
    assert erp.value("SELECT path FROM forge.deliveries WHERE number = 2") == result.path


def test_a_full_fetch_deletes_what_is_gone_and_the_history_says_when(erp):
    fetch(erp, "unchanged", full=True)
    change(erp, "DELETE FROM orders WHERE id = 1")
    fetch(erp, "unchanged")
    assert load(erp, full=True) == [(2, 200, 5)]
    assert erp.rows("SELECT id, _to IS NULL FROM history.s ORDER BY id") == [(1, False), (2, True)]


@pytest.mark.slow
def test_nothing_but_a_fetch_needs_the_database(erp):
    fetch(change(erp, "INSERT INTO orders VALUES (3, 400, 6)"))
    erp.remove("erp.db").build(full=True)
    assert erp.value("FROM total") == 700
    assert erp.project.verify().ok
    assert "There is no database file" in failure(erp)
    assert not (erp.root / "erp.db").exists()
    done = erp.forge("build", "--fetch", status=1)
    assert "but s could not be fetched" in done.stdout


@pytest.mark.slow
def test_a_withdrawn_fetch_stays_out_until_a_full_one(erp):
    load(change(erp, "UPDATE orders SET cents = 0, changed = 6"), full=True)
    erp.project.withdraw("s", 2)
    erp.build()
    fetch(erp, "unchanged")
    assert erp.value("FROM total") == 300
    load(erp, full=True)
    assert erp.value("FROM total") == 0


def test_a_new_column_is_read_for_all_rows(erp):
    result = fetch(change(erp, "ALTER TABLE orders ADD currency TEXT DEFAULT 'EUR'"))
    assert (result.mode, result.reason) == ("full", "the columns have changed")
    erp.build()
    assert erp.rows("SELECT currency FROM s") == [("EUR",), ("EUR",)]


@pytest.mark.slow
def test_another_query_is_not_passed_off_as_current(erp):
    declare(erp, "query: 'SELECT * FROM orders WHERE id > 1; ', cursor: changed")
    assert erp.build().report.warnings == ("s has the rows of its earlier declaration until you run forge fetch.",)
    assert load(erp) == [(2, 200, 5)]
    declare(erp).build()
    assert erp.value("FROM total") == 300
    assert erp.project.verify().ok


def test_a_source_can_move_from_files_to_a_database_and_back(scratch):
    files = "path: 'z/*.csv', key: id, columns: {id: bigint, cents: bigint, changed: bigint}"
    scratch.source(files, {"z/1.csv": "id,cents,changed\n1,7,1\n9,9,1\n"}).build()
    declare(scratch, settings=files.partition(", ")[2])
    assert load(change(scratch, TWO_ORDERS)) == [(1, 100, 1), (2, 200, 5)]
    scratch.source(files).build()
    assert scratch.value("SELECT cents FROM s WHERE id = 1") == 7


def test_a_refused_fetch_is_replaced_by_a_full_one(erp):
    fetch(change(erp, "INSERT INTO orders VALUES (3, 'many', 6)"))
    error = erp.build(ok=False)["s"].error
    assert '"cents"' in error
    assert "forge fetch s --full" in error
    fetch(change(erp, "INSERT INTO orders VALUES (4, 'few', 7)"))
    assert len(load(change(erp, "UPDATE orders SET cents = 1 WHERE id > 2"), full=True)) == 4


def test_a_source_that_is_read_fails_until_its_first_fetch(scratch):
    change(declare(scratch, settings="key: id, columns: {id: bigint}"), TWO_ORDERS)
    assert scratch.build().report.warnings == ("s is empty until you run forge fetch.",)
    assert scratch.rows("FROM s") == []
    scratch.write({"transforms/n.sql": "SELECT count(*) AS n FROM s"})
    assert scratch.build(ok=False)["s"].problems[0].code is ErrorCode.NOT_FETCHED
    assert scratch.project.build("n", fetch=True).ok
    assert scratch.value("FROM n") == 2


def test_an_empty_table_has_its_columns(scratch):
    assert load(change(declare(scratch), ORDERS)) == []
    assert scratch.rows("SELECT DISTINCT column_type FROM (DESCRIBE s)") == [("BIGINT",)]
    assert load(change(scratch, "INSERT INTO orders VALUES (1, 1, 1)")) == [(1, 1, 1)]


@pytest.mark.slow
def test_without_a_cursor_the_source_is_the_table(scratch):
    change(declare(scratch, "query: 'SELECT id, cents FROM orders ORDER BY changed'", ""), TWO_ORDERS)
    assert load(scratch) == [(1, 100), (2, 200)]
    fetch(change(scratch, "UPDATE orders SET changed = -changed"), "unchanged")
    assert load(change(scratch, "UPDATE orders SET cents = 300 - cents")) == [(1, 200), (2, 100)]
    fetch(change(scratch, "DELETE FROM orders"))
    assert "may_be_empty" in scratch.build(ok=False)["s"].error


def test_appending_by_key_keeps_the_rows_that_are_purged(scratch):
    load(change(declare(scratch, "table: orders", "key: id, mode: append"), TWO_ORDERS))
    fetch(change(scratch, "DELETE FROM orders WHERE id = 1"), "unchanged")
    assert len(load(change(scratch, "INSERT INTO orders VALUES (3, 1, 1)"))) == 3


@pytest.mark.parametrize("form", ["2025-05-03 {}:00", "2025-05-03T{}:00.000Z"])
def test_lookback_finds_a_row_that_was_committed_late(scratch, form):
    declare(scratch, "table: log, cursor: at, lookback: 10m", "")
    change(scratch, f"CREATE TABLE log (at TEXT); INSERT INTO log VALUES ('{form.format('10:15')}')")
    fetch(scratch)
    change(scratch, f"INSERT INTO log VALUES ('{form.format('10:05')}'), ('{form.format('10:04')}')")
    assert load(scratch) == [(form.format("10:05"),), (form.format("10:15"),)]


def test_a_row_from_the_future_hides_no_other(scratch):
    declare(scratch, "table: log, cursor: at", "")
    fetch(change(scratch, "CREATE TABLE log (at DATE); INSERT INTO log VALUES ('2025-05-03'), ('2925-05-03')"))
    fetch(change(scratch, "INSERT INTO log VALUES ('2025-05-04')"))
    fetch(scratch, "unchanged")
    scratch.build()
    assert scratch.rows("FROM s ORDER BY 1") == [(date(2025, 5, 3),), (date(2025, 5, 4),), (date(2925, 5, 3),)]


def test_sqlites_values_get_their_declared_types_only_if_they_fit(scratch):
    change(
        declare(scratch, """table: '"a.b"'""", ""),
        """
        CREATE TABLE "a.b" (
            price DECIMAL(10,2), odd DECIMAL(10,2), at DATETIME, day DATE, "on" BOOLEAN, two BOOLEAN, mixed, doc JSON
        );
        INSERT INTO "a.b" VALUES
            (0.1, 0.125, '2025-05-03 10:15:00.5', 'May', 1, 2, 9007199254740993, '{"n": 1.10}'),
            (12, 1, NULL, '2025-05-03', 0, 0, 0.5, NULL)
        """,
    )
    assert load(scratch) == [
        (
            Decimal("0.10"),
            0.125,
            datetime(2025, 5, 3, 10, 15, 0, 500000),
            "May",
            True,
            2,
            "9007199254740993",
            '{"n": 1.10}',
        ),
        (Decimal("12.00"), 1.0, None, "2025-05-03", False, 0, "0.5", None),
    ]


@pytest.mark.parametrize(
    ("database", "message"),
    [
        ("table: ordrs", 'forge.yaml:3: The database has no table "ordrs". Did you mean "orders"?'),
        ("table: sales.orders", 'no schema "sales"'),
        ("table: orders, cursor: chnged", 'no column "chnged" to serve as the cursor. Did you mean "changed"?'),
        ("table: orders, cursor: changed, lookback: 5m", "holds no times"),
        ("query: 'SELECT nope FROM orders'", "refuses the query: no such column: nope."),
        ("query: 'DELETE FROM orders'", "refuses the query"),
        ("query: \"SELECT iif(id = 1, 'a', 2) AS c FROM orders\", cursor: c", "values of different types"),
    ],
)
def test_a_mistake_is_named_and_stores_nothing(scratch, database, message):
    assert message in failure(change(declare(scratch, database, ""), TWO_ORDERS))
    assert not list(scratch.root.glob(".forge/warehouse/**/*.*"))
    assert fetch(declare(scratch)).rows == 2


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("key: id", "one of path, database and python"),
        ("path: a, python: 'a:b'", "one of path, database and python"),
        ("database: {table: t}", "either url or url_env"),
        ("database: {url_env: U}", "either table or query"),
        ("database: {url: 'mysql://a:hunter2@h/d', table: t}", "holds a password"),
        ("database: {url: 'postgresql://h/d?password=hunter2', table: t}", "holds a password"),
        ("database: {url: 'a:hunter2', table: t}", "not a database URL"),
        ("database: {url_env: 'mysql://a:hunter2@h/d', table: t}", "not the URL itself"),
        ("database: {url_env: U, table: t, lookback: 1m}", "lookback needs a cursor"),
        ("database: {url_env: U, table: t, cursor: c}, mode: snapshot", "cannot have a cursor"),
        ("database: {url_env: U, table: t}, mode: append", "would add all rows again"),
        ("python: a.py", "not a module and a function"),
        ("python: 'a:b', dated_by: x", "dated_by is for files"),
        ("python: 'a:b', every: 7m", "No schedule repeats every 7m"),
        ("path: a, every: 5m", "every is for sources that are fetched"),
    ],
)
def test_an_invalid_declaration_is_refused(scratch, source, message):
    [error] = scratch.source(source).errors()
    assert message in error
    assert "hunter2" not in error


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("", "ERP_URL is not set"),
        ("hunter2", "ERP_URL does not hold a database URL"),
        ("mysql://app:p@hunter2@/erp", "%40"),
        ("nosuchdriver://app:hunter2@/erp", 'needs the driver "nosuchdriver"'),
        ("sqlite://app:hunter2@/forge.yaml", "cannot be reached"),
    ],
)
def test_no_error_shows_the_password(scratch, monkeypatch, url, message):
    monkeypatch.setenv("ERP_URL", url)
    error = failure(scratch.source("database: {url_env: ERP_URL, table: t}"))
    assert message in error
    assert "hunter2" not in error


def test_only_fetched_sources_can_be_named(built_shop):
    assert "nothing to fetch" in built_shop.forge("fetch").stdout
    with pytest.raises(ForgeError, match="orders reads files"):
        built_shop.project.fetch("orders")


def test_the_command_reports_as_json(erp):
    [source] = json.loads(erp.forge("fetch", "--json").stdout)["sources"]
    assert (source["name"], source["status"]) == ("s", "unchanged")
    assert 'Did you mean "s"' in erp.forge("fetch", "ss", status=2).stderr


@pytest.mark.slow
def test_a_branch_fetches_for_itself(erp):
    erp.write({".gitignore": "erp.db"}).commit()
    change(erp.switch("try", new=True), "INSERT INTO orders VALUES (3, 400, 6)")
    assert fetch(erp).rows == 1
    erp.build()
    assert (erp.value("FROM total"), erp.main.build()["total"].status) == (700, "current")
    assert erp.project.verify().ok
    assert fetch(erp.main).rows == 1
    assert erp.status() == {}
    erp.switch("main").project.delete_branch("try")
    assert not list(erp.root.glob(".forge/warehouse/fetched/**/deliveries"))
    erp.build()
    assert erp.project.verify().ok


@pytest.mark.slow
def test_a_diff_and_a_release_use_what_was_fetched_and_a_rollback_takes_it_back(scratch):
    change(scratch, TWO_ORDERS).write({".gitignore": "erp.db"})
    test = "tests: [{name: t, given: {s: [{cents: 1}]}, then: [{cents: 1}]}]"
    scratch.write({"forge.yaml": "name: t", "transforms/one.csv": "a\n1\n"}).release()
    declare(scratch).write({"transforms/total.sql": "SELECT sum(cents) AS cents FROM s", "transforms/total.yaml": test})
    scratch.commit()
    assert scratch.project.release().status != "released"
    assert scratch.project.fetch().sources == ()
    assert scratch.project.fetch("s").ok
    assert scratch.release().value("FROM total") == 300

    declare(scratch.switch("large", new=True), "query: 'SELECT * FROM orders WHERE cents > 100'").commit()
    fetch(scratch)
    assert {"s", "total"} <= {dataset.name for dataset in scratch.project.diff().datasets}
    scratch.switch("main").git("merge", "large")
    assert load(scratch.release()) == [(2, 200, 5)]
    scratch.project.rollback()
    assert load(change(scratch, "INSERT INTO orders VALUES (3, 400, 6)")) == [(1, 100, 1), (2, 200, 5), (3, 400, 6)]


CHANGES = st.lists(
    st.one_of(
        st.tuples(st.just("write"), st.integers(1, 4), st.integers(0, 1), st.integers(-2, 2) | st.none()),
        st.tuples(st.sampled_from(["fetch", "fetch", "build"])),
        st.tuples(st.just("delete"), st.integers(1, 4)),
    ),
    min_size=8,
    max_size=25,
)


@pytest.mark.slow
@pytest.mark.parametrize("has_key", [True, False])
@settings(max_examples=15)
@given(steps=CHANGES)
def test_the_source_equals_the_table_after_any_changes(tmp_path_factory, has_key, steps):
    """A row is written up to 2 before the greatest cursor value so far, or has none. A deletion needs a full fetch."""
    scratch = Scratch(tmp_path_factory.mktemp("erp"))
    declare(scratch, "table: t, cursor: at, lookback: 2", "key: id" if has_key else "")
    change(scratch, f"CREATE TABLE t (id INT {'PRIMARY KEY' if has_key else ''}, v INT, at INT)")
    clock, has_deleted, seen, stored = 0, False, [], 0
    for kind, *values in [("fetch",), *steps, ("fetch",), ("build",)]:
        if kind == "write":
            at = None if values[2] is None else clock + values[2]
            clock = max(clock, at or 0)
            change(scratch, f"REPLACE INTO t VALUES ({values[0]}, {values[1]}, {'NULL' if at is None else at})")
        elif kind == "delete":
            change(scratch, f"DELETE FROM t WHERE id = {values[0]}")
            has_deleted = True
        elif kind == "fetch":
            with closing(sqlite3.connect(scratch.root / "erp.db")) as database:
                rows = database.execute("SELECT * FROM t").fetchall()
            [result] = scratch.project.fetch(full=has_deleted).sources
            if not has_deleted:
                assert result.rows == (len(set(rows) - set(seen)) if has_key else len(rows) - len(seen))
            seen, has_deleted, stored = rows, False, stored + result.rows
        else:
            scratch.build()
            assert sorted(scratch.rows("FROM s"), key=str) == sorted(seen, key=str)
            assert scratch.value("SELECT count(*) FROM raw.s") == stored
            if has_key:
                assert set(scratch.rows('SELECT id, v, "at" FROM history.s WHERE _to IS NULL')) == set(seen)
    assert scratch.project.verify().ok


@pytest.mark.slow
def test_source_add_declares_a_table_and_says_what_to_do_with_a_database(scratch):
    table = "CREATE TABLE t (a INTEGER, b TEXT, price DECIMAL(9, 2), updated_at DATETIME, x, PRIMARY KEY (a, b));"
    change(scratch.write({"forge.yaml": "name: t"}), table + "INSERT INTO t VALUES (1, 'b', 0.1, '2024-01-01', 2)")
    refused = scratch.forge("source", "add", "s", "erp.db", status=2).stderr
    assert "forge source add s --database sqlite:///erp.db --table TABLE" in refused
    for arguments in (["postgresql://u:hush@db/erp"], ["--database", "postgresql://u:hush@db/erp", "--table", "t"]):
        refused = scratch.forge("source", "add", "s", *arguments, status=2).stderr
        assert "variable" in refused
        assert "hush" not in refused
    done = scratch.forge("source", "add", "s", "--database", "sqlite:///erp.db", "--table", "t")
    assert ("Its key is a, b." in done.stdout, "cursor: updated_at" in done.stderr) == (True, True)
    assert load(scratch) == [(1, "b", Decimal("0.10"), datetime(2024, 1, 1), 2)]


def test_a_trace_names_the_table_the_time_and_the_key(erp):
    ontology = "{object: O, key: id, properties: {id: {type: integer}, cents: {type: integer}}}\n---\n"
    mapping = "{mapping: erp, object: O, reads: s, key: id, properties: {id: id, cents: cents}}"
    erp.write({"ontology/o.yaml": ontology + mapping}).build()
    [origin] = erp.project.trace("O", 2, "cents").origins
    assert (origin["table"], origin["key"]) == ("orders", {"id": "2"})
    assert origin["fetched_at"][:19] in erp.value("SELECT path FROM forge.deliveries")
    assert "UTC, id = 2" in erp.forge("trace", "O", "2", "cents").stdout
