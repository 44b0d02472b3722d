"""A view gives the rows that the table would, to every reader and at every time."""

from decimal import Decimal

import duckdb
import pytest
from projects import MANY, MORE, ORDERS, SHOP

from forge_dagster import ForgeError

VIEW = "view: true\n"
VIEWS = {
    "slim": "SELECT id, customer, amount FROM orders WHERE status = 'paid' -- only these",
    "named": "WITH orders AS (FROM slim) SELECT orders.*, name FROM orders JOIN people ON people.id = customer",
    "counted": "SELECT customer, sum(id) AS ids FROM slim GROUP BY ALL",
}
READERS = {
    "spent": "SELECT customer, sum(amount) AS spent FROM slim GROUP BY ALL",
    "same_name": "-- First\nWITH slim AS (FROM slim WHERE id > 1) FROM slim",
    "shadowing": "WITH orders AS (FROM named), people AS (SELECT 1 AS one) SELECT id, name, one FROM orders, people",
    "joined": "SELECT o.id, s.amount FROM orders o LEFT JOIN slim s USING (id)",
    "bracketed": "(SELECT customer FROM counted) UNION ALL (SELECT customer FROM named)",
    "looping": "WITH RECURSIVE orders AS (SELECT 1 AS id UNION SELECT slim.id FROM slim, orders) FROM orders",
    "pivoted": "PIVOT named ON name USING count(*) GROUP BY customer",
}
FILES = {
    **{f"transforms/{name}.sql": sql for name, sql in (VIEWS | READERS).items()},
    **{f"transforms/{name}.yaml": VIEW for name in VIEWS},
    "transforms/slim.yaml": VIEW + "expect: [range: {column: amount, min: 0}]\nmarkings: {amount: money}\n",
    "transforms/spent.yaml": "tests: [{name: sums, given: {slim: [{amount: 1}, {amount: 2}]}, then: [{spent: 3}]}]",
    "transforms/counted.yaml": VIEW + "tests: [{name: sums, given: {slim: [{id: 1}, {id: 2}]}, then: [{ids: 3}]}]",
    "transforms/versions.sql": "SELECT orders.id, amount FROM history.orders WHERE id = 1",
    "transforms/versions.yaml": VIEW,
    "ontology/buyer.yaml": """
        {object: Buyer, key: id, properties: {id: {type: integer}, spent: {type: number}}}
        ---
        {mapping: shop, object: Buyer, reads: spent, key: customer, properties: {id: customer, spent: spent}}
        ---
        {role: guest, objects: [Buyer@1]}
        """,
}
SPENT = "SELECT sum(spent) FROM spent"


def with_views(scratch):
    scratch.write(SHOP | MANY | FILES).build()


def assert_same_as_duckdb(shop):
    with duckdb.connect() as real:
        for source in ("orders", "people"):
            real.register("arrived", shop.project.query(f"FROM {source}"))
            real.execute(f"CREATE TABLE {source} AS FROM arrived")
        for name, sql in (VIEWS | READERS).items():
            real.execute(f"CREATE {'VIEW' if name in VIEWS else 'TABLE'} {name} AS {sql}")
            query = f"FROM {name} ORDER BY ALL"
            assert shop.rows(query) == real.execute(query).fetchall(), name


@pytest.mark.slow
def test_readers_follow_the_tables_beneath_incrementally_and_earlier_states_stay_readable(built):
    shop = built(with_views)
    assert_same_as_duckdb(shop)
    first = shop.value("SELECT max(run) FROM forge.runs")
    result = shop.write(MORE).build()
    assert {result[name].mode for name in ("spent", "same_name", "shadowing", "joined")} == {"incremental"}
    assert result["slim"].rows is None
    shop.project.maintain()
    assert_same_as_duckdb(shop)
    assert shop.value("SELECT sum(amount) FROM slim", known_at=first) == 24
    assert shop.rows("SELECT amount FROM versions ORDER BY 1") == [(5,), (20,)]
    assert {each.name for each in shop.project.verify().datasets if each.status != "equal"} == {*VIEWS, "versions"}
    assert shop.project.verify().ok


def test_nothing_of_a_view_is_stored(built_once):
    shop = built_once(with_views)
    assert not list(shop.root.glob(".forge/**/slim"))
    assert ("datasets", "slim") not in shop.project.catalog().list_tables("datasets")


def test_markings_lineage_traces_and_unit_tests_go_through_a_view(built_once):
    shop = built_once(with_views)
    assert shop.rows("SELECT DISTINCT amount FROM named UNION SELECT spent FROM spent", role="guest") == [(None,)]
    assert "orders.amount" in str(shop.project.lineage("spent.spent"))
    trace = shop.project.trace("Buyer", 2, "spent")
    assert "slim" in str(trace)
    assert "data/orders/1.csv" in str(trace)
    assert [test.passed for test in shop.project.test().tests] == [True, True]


@pytest.mark.slow
def test_readers_keep_the_last_good_rows_of_a_view_that_fails_a_check(built):
    shop = built(with_views)
    shop.write({"transforms/mixed.sql": READERS["joined"], "transforms/mixed.yaml": VIEW})
    result = shop.write({"data/orders/2.csv": ORDERS + "1,1,-5.00,paid\n7,1,1.00,paid\n"}).build(ok=False)
    assert result["slim"].status == "failed"
    assert shop.value(SPENT) == shop.value("SELECT sum(amount) FROM slim") == 24
    for name in ("joined", "mixed"):
        assert shop.rows(f"FROM {name} WHERE id IN (1, 7) ORDER BY id") == [(1, Decimal(20)), (7, None)]
    assert shop.project.verify("joined", "spent", "mixed").ok
    shop.write({"data/orders/3.csv": ORDERS + "1,1,5.00,paid\n"}).build()
    assert_same_as_duckdb(shop)


@pytest.mark.slow
def test_a_view_can_change_and_become_a_table_and_a_view_again(built):
    shop = built(with_views)
    result = shop.edit("transforms/slim.sql", "= 'paid'", "= 'open'").build("spent")
    assert result["spent"].reason == "slim changed; in full because of a change of the views that it reads"
    assert shop.value(SPENT) == 9
    shop.edit("transforms/slim.sql", "= 'open'", "= 'none'").edit("transforms/slim.yaml", "true", "false").build(
        "spent"
    )
    assert shop.project.catalog().load_table("datasets.slim").scan().to_arrow().num_rows == 0
    assert shop.value(SPENT) is None
    shop.edit("transforms/slim.sql", "= 'none'", "= 'paid'").edit("transforms/slim.yaml", "false", "true").build()
    assert ("datasets", "slim") not in shop.project.catalog().list_tables("datasets")
    assert_same_as_duckdb(shop)


def test_a_view_that_a_mapping_reads_is_stored_and_a_source_cannot_be_one(built):
    shop = built(with_views).write({"transforms/spent.yaml": VIEW})
    assert "spent is stored, because objects.Buyer reads it." in [warning.message for warning in shop.project.check()]
    assert shop.status() == {}
    assert "Only a SQL transform" in shop.write({"transforms/orders.yaml": VIEW}).errors()[0]


def test_an_error_in_a_view_names_its_line_and_quotes_no_marked_value(shop):
    files = {
        "transforms/coded.sql": "SELECT id,\n  name::INT AS code\nFROM people",
        "transforms/coded.yaml": VIEW + "unmark: {code: personal}\nexpect: [{not_null: code, severity: warn}]",
        "transforms/codes.sql": "SELECT sum(code) AS total FROM coded",
        "transforms/people.yaml": "markings: {name: personal}",
        "ontology/guest.yaml": "{role: guest, objects: []}",
    }
    result = shop.write(files).build("codes", ok=False)
    assert result["codes"].error.startswith("transforms/coded.sql:2: Conversion error")
    assert "Ada" not in str(result.report)
    with pytest.raises(ForgeError, match="These data cannot be read"):
        shop.rows("FROM coded", role="guest")


@pytest.mark.slow
def test_a_diff_compares_the_rows_of_a_view_and_a_rollback_restores_them(built):
    shop = built(with_views).release()
    shop.switch("all", new=True).edit("transforms/slim.sql", "= 'paid'", "> ''").commit()
    diffs = {each.name: (each.added, each.removed) for each in shop.project.diff().datasets}
    assert diffs["slim"] == diffs["same_name"] == (1, 0)
    shop.switch("main").git("merge", "-q", "all")
    assert shop.release().value("SELECT sum(amount) FROM slim") == 33
    shop.project.rollback()
    assert shop.value("SELECT sum(amount) FROM slim") == shop.value(SPENT) == 24


def test_a_view_does_not_pass_its_collation_on(shop):
    files = {"loose.sql": "SELECT name COLLATE NOCASE AS name FROM people", "loose.yaml": VIEW}
    files["found.sql"] = "FROM loose WHERE name = 'ada'"
    shop.write({f"transforms/{name}": text for name, text in files.items()}).build()
    assert shop.rows("FROM found") == []


def test_an_error_in_a_macro_that_a_view_calls_names_the_macros_line(shop):
    files = {"m.sql": "CREATE MACRO number_of(x) AS\n  x::INTEGER;", "reader.sql": "FROM numbered"}
    files |= {"numbered.sql": "SELECT id,\n\n  number_of(name) AS n\nFROM people", "numbered.yaml": VIEW}
    built = shop.write({f"transforms/{name}": text for name, text in files.items()}).build(ok=False)
    assert built["reader"].error.startswith("transforms/m.sql:2:")


def test_a_change_that_mends_a_failing_view_can_be_compared(shop):
    shop.write({"transforms/numbered.sql": "SELECT name::INTEGER AS n FROM people", "transforms/numbered.yaml": VIEW})
    shop.release()
    shop.switch("mend", new=True).edit("transforms/numbered.sql", "name::INTEGER", "TRY_CAST(name AS INTEGER)")
    report = shop.project.diff()
    assert report.ok
    assert report.notes == ["The view numbered fails in production, so none of its rows are compared."]
