"""Macros are seen through by everything that looks at SQL."""

from decimal import Decimal

import pytest
from projects import MANY, MORE, SHOP

MONEY = "transforms/macros/money.sql"
FILES = {
    MONEY: """
        CREATE MACRO gross(net) AS
            net * 2 * $rate;
        CREATE MACRO town_of(person) AS (SELECT town FROM people WHERE id = person);
        CREATE MACRO unused(x) AS x;
        """,
    "transforms/priced.sql": "SELECT id, gross(amount) AS gross\nFROM orders",
    "transforms/priced.yaml": """
        expect: [holds: gross(gross) >= gross]
        tests: [{name: doubles, parameters: {rate: 5}, given: {orders: [{id: 1, amount: 3}]}, then: [{gross: 30}]}]
        """,
    "transforms/placed.sql": "SELECT id, town_of(customer) AS place FROM orders",
    "transforms/people.yaml": "markings: {town: personal}",
    "ontology/order.yaml": """
        {object: Order, key: id, properties: {id: {type: integer}, due: {type: number}}}
        ---
        {mapping: shop, object: Order, reads: sales, key: id, properties: {id: id, due: {sql: gross(amount)}}}
        ---
        {role: guest, objects: [Order@1]}
        """,
}


def with_macros(scratch):
    scratch.write(SHOP | MANY | FILES).build()


def test_a_changed_macro_rebuilds_its_callers_and_a_new_comment_nothing(built):
    shop = built(with_macros)
    shop.edit(MONEY, "unused(x) AS x;", "unused(x) AS x + 1;").edit(MONEY, "    net *", "  -- Twice\n  net *")
    assert shop.status() == {}
    result = shop.edit(MONEY, "* 2", "* 3").build()
    assert result.having("built") == {"priced", "objects.Order"}
    assert result["priced"].reason == "macro gross changed"
    assert shop.value("SELECT sum(due) FROM objects.Order") == 72


@pytest.mark.slow
def test_callers_are_built_incrementally_and_follow_the_tables_that_a_macro_reads(built):
    shop = built(with_macros)
    assert shop.write(MORE).build()["priced"].mode == "incremental"
    assert shop.value("SELECT sum(gross) FROM priced") == Decimal(38)
    assert "placed" in shop.write({"data/people/2.csv": "id,name,town\n1,Ada,Ulm\n"}).build().having("built")
    assert shop.rows("SELECT place FROM placed WHERE id <= 2 ORDER BY id") == [("Ulm",), (None,)]
    assert shop.project.verify().ok


def test_markings_and_unit_tests_see_through_macros(built_once):
    shop = built_once(with_macros)
    assert shop.rows("FROM placed WHERE id = 1", role="guest") == [(1, None)]
    assert [test.passed for test in shop.project.test("priced").tests] == [True]


def test_errors_name_the_line_in_the_macro_or_in_the_caller(built):
    shop = built(with_macros)
    context = "That is in the macro gross, called from transforms/priced.sql:1."
    shop.remove("ontology/order.yaml", "transforms/priced.yaml")
    [error] = shop.edit(MONEY, "$rate", "\n year(current_date)").errors()
    assert error.startswith(f"{MONEY}:3: current_date depends on the clock. {context} Use $today")
    [error] = shop.edit(MONEY, "year(current_date)", "sqart(2)").errors()
    assert error.startswith(f"{MONEY}:3: ")
    assert context in error
    shop.edit(MONEY, "sqart(2)", "1").write({"transforms/priced.sql": "SELECT id,\n gross(\n amout) AS g FROM orders"})
    assert shop.errors() == ['transforms/priced.sql:3: orders has no column "amout". Did you mean "amount"?']
