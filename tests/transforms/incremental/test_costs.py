"""The choice between an update and a full build, on tables that count as large. The clock is the test's own."""

import time
from collections import Counter
from dataclasses import replace

import pytest

from forge_dagster.pipeline.context import BuildContext
from forge_dagster.pipeline.slices import SliceCache
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.shared_clock import SharedClock
from forge_dagster.sql.time_limit import TimeLimit, TimeLimitError
from forge_dagster.store.store import Store
from forge_dagster.transforms.incremental.costs import BUILDS_BEFORE_RETRY, BuildMemory
from forge_dagster.transforms.incremental.update import IncrementalUpdate
from forge_dagster.transforms.query import stage_query

ORDERS = "SELECT i AS id, i % 7 AS region, (i * 37) % 1000 AS amount FROM range({}, {}) t(i)"
ITEMS = "SELECT i // 4 AS order_id, i % 4 AS line, (i * 11) % 500 AS price, i % 20 AS shelf FROM range({}, {}) t(i)"
MEANS = "SELECT region, avg(amount) AS mean FROM orders GROUP BY region"
TOP = "SELECT region, sum(price) AS s FROM orders JOIN items ON order_id = id GROUP BY 1 ORDER BY s DESC, 1 LIMIT 3"


class Shop:
    """Builds queries over orders and their items, and checks each result against the query itself."""

    def __init__(self, engine, store):
        self.engine, self.store = engine, store
        self.now = 0.0
        engine.clock = SharedClock(lambda: self.now)
        self.states, self.built_from = {}, {}
        self.slices = SliceCache()
        self.write("orders", ORDERS.format(0, 70_000))
        self.write("items", ITEMS.format(0, 280_000))

    def context(self, since=None):
        return BuildContext(self.engine, self.store, dict(self.states), since, slices=self.slices)

    def write(self, table, rows):
        self.states[table] = self.context().writer(table).rewrite(rows, None)

    def replace_orders(self, first, last, new):
        """Deletes the orders in a range with their items, and adds those of another range."""
        self.slices = SliceCache()
        keys = f"(FROM range({first}, {last}) UNION FROM range({new.start}, {new.stop}))"
        for table, key, rows in (
            ("orders", "id", ORDERS.format(new.start, new.stop)),
            ("items", "order_id", ITEMS.format(4 * new.start, 4 * new.stop)),
        ):
            writer = self.context().writer(table)
            self.states[table] = writer.replace_keys(self.states[table], f"(FROM {keys} k({key}))", [key], rows)

    def change(self, size=10):
        start = self.engine.value(f"SELECT max(id) + 1 FROM ({self.engine.scan(self.states['orders'])})")
        self.replace_orders(start - 60_000, start - 60_000 + size, range(start, start + size))

    def build(self, query, name="result"):
        """Returns "incremental", or the cause of the full build."""
        inputs = [table for table in ("orders", "items") if table in query]
        with self.engine.scratch():
            staged = stage_query(self.context(self.built_from.get(name)), name, query, inputs)
        self.states[name], self.built_from[name] = staged.tables[name], dict(self.states)
        with self.engine.scratch():
            for table in inputs:
                self.engine.bind(table, self.engine.scan(self.states[table]))
            assert Counter(self.engine.rows(self.engine.scan(self.states[name]))) == Counter(self.engine.rows(query))
        return "incremental" if staged.incremental else staged.full_build_cause

    def took(self, seconds):
        """Makes the result's last full build seem to have taken so long."""
        memory = BuildMemory.of(self.states["result"]) or BuildMemory(rows=self.states["orders"].rows)
        self.states["result"] = replace(memory, seconds=seconds).attach_to(self.states["result"])

    @property
    def stage_rows(self):
        return [state.rows for state in self.states["result"].auxiliary.values()]


@pytest.fixture
def shop(tmp_path):
    store = Store(tmp_path)
    with Engine(store.warehouse, {"threads": 1}) as engine:
        yield Shop(engine, store)


def test_small_inputs_are_built_in_full_unless_that_is_slow(shop):
    shop.write("orders", ORDERS.format(0, 100))
    shop.build(MEANS)
    assert shop.states["result"].notes == {}
    shop.replace_orders(0, 1, range(0))
    assert shop.build(MEANS) == "the small size of its inputs"
    shop.took(2)
    shop.replace_orders(1, 2, range(0))
    assert shop.build(MEANS) == "incremental"


def test_a_large_change_is_built_in_full(shop):
    shop.build(MEANS)
    shop.change(40_000)
    assert shop.build(MEANS) == "the size of the change in orders"


@pytest.mark.parametrize(
    ("query", "stage_rows", "way"),
    [
        (MEANS, [7], "incremental"),
        (TOP, [7], "incremental"),
        ("SELECT region, sum(amount) AS s FROM orders GROUP BY region", [], "incremental"),
        ("SELECT order_id, avg(price) AS p FROM items GROUP BY 1 HAVING p > 400", [], "incremental"),
        ("SELECT id FROM orders WHERE amount < 10 ORDER BY amount, id LIMIT 5", [700], "incremental"),
        ("SELECT id FROM orders ORDER BY amount, id LIMIT 5", [], "LIMIT"),
        ("SELECT id, rank() OVER (ORDER BY amount) AS r FROM orders", [], "a window without PARTITION BY"),
        (
            "SELECT max(p) - min(p) AS m FROM (SELECT avg(price) AS p FROM items GROUP BY order_id)",
            [1],
            "incremental",
        ),
    ],
)
def test_a_stage_is_kept_only_if_it_is_small(shop, query, stage_rows, way):
    shop.build(query)
    assert shop.stage_rows == stage_rows
    shop.change()
    assert shop.build(query) == way


def test_a_table_without_stages_gains_them_when_it_is_next_built(shop):
    shop.build(MEANS)
    shop.states["result"] = replace(shop.states["result"], notes={}, auxiliary={})
    shop.change()
    assert shop.build(MEANS) == "the totals that it keeps from now on"
    shop.change()
    assert shop.build(MEANS) == "incremental"


def test_a_long_query_that_runs_fast_is_run_again(shop):
    query = " UNION ALL ".join(f"SELECT id FROM orders WHERE amount = {number}" for number in range(12))
    shop.build(query)
    shop.took(0.05)
    shop.change()
    assert shop.build(query) == "the speed of its last full build"
    shop.took(5)
    shop.change()
    assert shop.build(query) == "incremental"


def test_a_change_that_reaches_much_of_a_table_is_built_in_full_if_that_costs_one_scan(shop):
    query = "SELECT id, price FROM orders JOIN items ON shelf = id AND line = 0"
    for seconds, id_, way in ((0.001, 4, "a change that reaches much of items"), (5, 8, "incremental")):
        shop.built_from.clear()
        shop.build(query)
        shop.took(seconds)
        shop.states["orders"] = (
            shop.context()
            .writer("orders")
            .replace_keys(shop.states["orders"], f"(SELECT {id_} AS id)", ["id"], ORDERS.format(0, 0))
        )
        assert shop.build(query) == way


@pytest.mark.slow
def test_a_slow_update_is_given_up_and_not_tried_again_at_once(shop, monkeypatch):
    def endless(*_, **__):
        shop.now += 100
        shop.engine.rows("SELECT max(hash(range)) FROM range(1000000000000000)")

    query = "SELECT id, amount FROM orders WHERE region = 1"
    shop.build(query)
    shop.change(40)
    with monkeypatch.context() as patch:
        patch.setattr(IncrementalUpdate, "apply", endless)
        assert shop.build(query) == "an update that was taking longer than a full build"
    shop.change(1)
    assert shop.build(query) == "incremental"
    ways = []
    for _ in range(BUILDS_BEFORE_RETRY + 1):
        shop.change(40)
        ways.append(shop.build(query))
    assert ways == ["a recent change of this size for which that was cheaper"] * BUILDS_BEFORE_RETRY + ["incremental"]


def test_the_steps_of_a_build_scan_a_large_table_once_between_them(shop, caplog):
    queries = {
        "top": TOP,
        "lines": "SELECT region, count(*) AS n FROM orders JOIN items ON order_id = id WHERE line > 1 GROUP BY 1",
        "unshelved": "SELECT id FROM orders WHERE NOT EXISTS (FROM items WHERE order_id = id AND shelf = 3)",
    }
    for name, query in queries.items():
        shop.build(query, name)
    largest = shop.states["items"].files[0].path
    with caplog.at_level("DEBUG", "forge_dagster.sql.engine"):
        shop.change()
        assert [shop.build(query, name) for name, query in queries.items()] == ["incremental"] * 3
    scans = [line for line in caplog.messages if line.startswith("CREATE TABLE") and largest in line]
    assert len(scans) == 1


def test_an_update_of_a_column_that_the_query_does_not_read_scans_nothing(shop, caplog):
    query = "SELECT region, price FROM orders JOIN items ON order_id = id"
    shop.write("orders", ORDERS.format(0, 1000))
    shop.build(query)
    updated = f"SELECT * REPLACE (amount + 1 AS amount) FROM ({ORDERS.format(0, 5)})"
    writer = shop.context().writer("orders")
    shop.states["orders"] = writer.replace_keys(shop.states["orders"], "(FROM range(5) k(id))", ["id"], updated)
    with caplog.at_level("DEBUG", "forge_dagster.sql.engine"):
        assert shop.build(query) == "incremental"
    items = shop.states["items"].files[0].path
    assert [line for line in caplog.messages if line.startswith("CREATE TABLE") and items in line] == []


def test_shared_work_moves_a_time_limit_only_so_far(shop):
    limit = TimeLimit(shop.engine, 1, extra_seconds=2)
    with limit.enforced():
        with limit.uncounted():
            shop.now += 2.5
            time.sleep(0.05)
            assert shop.engine.value("SELECT 1") == 1
        with limit.uncounted():
            shop.now += 1
        with pytest.raises(TimeLimitError), limit.uncounted():
            pass
