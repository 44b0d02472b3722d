"""Every way that is found to deal out a query's inputs gives the query's rows."""

import random
from pathlib import Path

import pytest
from following import COLUMNS, comparable, values
from generated import CASES, queries
from hypothesis import given, settings
from hypothesis import strategies as st

from forge_dagster.sql.engine import Engine
from forge_dagster.store.warehouse.base import Warehouse
from forge_dagster.transforms.incremental.distribution import DistributionPlanner

TASKS = 3


def dealing(engine, query, **types):
    columns = {table: dict.fromkeys(COLUMNS, types.get(table, "BIGINT")) for table in "tu"}
    return DistributionPlanner(engine, query, columns, {"t": 1000, "u": 100}, 16)


def assert_every_way_agrees(query, seed, type_="BIGINT"):
    rng = random.Random(seed)
    with Engine(Warehouse(Path()), {"threads": 1}, reach=()) as engine:
        rows = {name: [[rng.choice([None, -2, -1, 0, 1]) for _ in COLUMNS] for _ in range(14)] for name in "tu"}
        tables = {
            name: engine.materialize(f"SELECT COLUMNS(*)::{type_} FROM ({values(own)})") for name, own in rows.items()
        }

        def result(way, task):
            for name, table in tables.items():
                by = f"hash({way[name] or 'rowid'}) % {TASKS}" if name in way else task
                engine.bind(name, f"FROM {table} WHERE {by} = {task}")
            return engine.rows(query)

        whole, ways = comparable(result({}, 0)), dealing(engine, query, t=type_, u=type_).distributions
        for way in ways:
            assert comparable(row for task in range(TASKS) for row in result(way, task)) == whole, f"{way}: {query}"


@pytest.mark.parametrize("query", [case[2] for case in CASES], ids=[case[0] for case in CASES])
def test_written_queries(query):
    assert_every_way_agrees(query, query)


@pytest.mark.slow
@settings(max_examples=settings().max_examples * 5)
@given(queries(), st.integers(0, 9), st.sampled_from(["BIGINT", "INTEGER"]))
def test_generated_queries(query, seed, type_):
    assert_every_way_agrees(query, seed, type_)


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("SELECT t.a + u.b FROM t LEFT JOIN u USING (c)", {"t": ""}),
        ("SELECT b, count(*) FROM t GROUP BY 1", {"t": '"b"'}),
        ("SELECT a // 2, sum(b) FROM t GROUP BY ALL", {"t": "TRY((a // 2))"}),
        ("SELECT u.a, sum(t.b) FROM t JOIN u ON t.c = u.a GROUP BY u.a", {"t": '"c"', "u": '"a"'}),
        ("SELECT t.a, u.a FROM t FULL JOIN u ON t.b = u.c", {"t": '"b"', "u": '"c"'}),
        ("SELECT a FROM t UNION ALL SELECT b FROM u", {"t": "", "u": ""}),
        ("SELECT a FROM t EXCEPT SELECT b FROM u", {"t": '"a"', "u": '"b"'}),
        ("FROM t WHERE a > (SELECT avg(a) FROM u)", {"t": ""}),
        ("SELECT a, max(b) FROM t GROUP BY GROUPING SETS ((a), (a, c))", {"t": '"a"'}),
    ],
)
def test_the_cheapest_way(engine, query, best):
    assert dealing(engine, query).distributions[0] == best
    assert_every_way_agrees(query, 1)


@pytest.mark.parametrize(
    ("query", "obstacle"),
    [
        ("SELECT sum(a) FROM t", "an aggregate over all rows"),
        ("SELECT rank() OVER (ORDER BY a) FROM t", "a window without PARTITION BY"),
        ("SELECT a, count(*) FROM t GROUP BY ROLLUP (a)", "ROLLUP, CUBE or GROUPING SETS"),
        ("FROM t ORDER BY ALL LIMIT 3", "LIMIT"),
        ("FROM t WHERE a > (SELECT avg(a) FROM t)", "a subquery that reads all of a table"),
        ("FROM t FULL JOIN u ON t.a < u.a", "a join that no equal columns divide"),
        ("SELECT n, count(*) FROM (SELECT a, count(*) AS n FROM t GROUP BY a) GROUP BY n", "groups that no column"),
        ("SELECT a FROM t UNION ALL SELECT 1", "a set operation"),
        ("SELECT DISTINCT a::TEXT COLLATE nocase FROM t", "COLLATE"),
    ],
)
def test_what_keeps_a_query_in_one_task(engine, query, obstacle):
    found = dealing(engine, query)
    assert (found.distributions, found.obstacle[0][: len(obstacle)]) == ([], obstacle)


@pytest.mark.parametrize(
    "query",
    [
        "SELECT a FROM t EXCEPT SELECT c - 1 FROM u GROUP BY 1",
        "SELECT k, count(*) FROM (SELECT a AS k FROM t GROUP BY 1 UNION ALL SELECT c - 1 FROM u GROUP BY 1) GROUP BY k",
        "SELECT x.k, u.b FROM (SELECT a + 1 AS k FROM t GROUP BY 1) x FULL JOIN u ON x.k = u.a",
        "SELECT list_transform([b], lambda a: t.a), count(*) FROM t GROUP BY 1",
    ],
)
def test_computed_keys_of_a_narrow_type(query):
    assert_every_way_agrees(query, 1, "INTEGER")


def test_columns_meet_only_if_equal_values_have_one_hash(engine):
    query = "FROM t FULL JOIN u USING (a)"
    assert dealing(engine, query, u="DOUBLE").distributions == []
    assert dealing(engine, query, u="INTEGER").distributions == [{"t": '"a"', "u": '("a")::BIGINT'}]
