"""Every distribution that the planner finds for a query's inputs gives the query's rows."""

import random

import pytest
from following import COLUMNS, comparable, values
from generated import CASES, STAGE_CASES, queries
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from forge_dagster.sql.engine import Engine
from forge_dagster.store.warehouse.base import Warehouse
from forge_dagster.transforms.incremental.distribution import DistributionPlanner

TASKS = 3
#: The queries of queries.sql that cannot be distributed, by the start of their obstacle. All others must be.
ONE_TASK = {
    "a join": [
        "self join",
        "left joins in a chain",
        "full joins in a chain",
        "join with a nested side",
        "a CTE used twice, under an input's name",
    ],
    "a set operation": ["distinct over groups"],
    "an aggregate over all rows": ["counts over all rows", "greatest"],
    "groups by": ["groups of groups", "latest row, then groups"],
    "a subquery": ["exists and not exists", "exists within exists", "exists below groups"],
    "LIMIT": ["limit"],
    "a window without": ["running total"],
    "windows that share no": ["two partitions"],
    "ROLLUP": ["rollup"],
    "a recursive CTE": ["recursion"],
    "PIVOT": ["pivot"],
    "COLLATE": ["collation"],
    "a function that relies on the order": ["relying on a subquery's order"],
}
OBSTACLES = {title: obstacle for obstacle, titles in ONE_TASK.items() for title in titles}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with Engine(Warehouse(tmp_path_factory.mktemp("warehouse")), {"threads": 1}) as engine:
        yield engine


def plan(engine, query, **types):
    columns = {table: dict.fromkeys(COLUMNS, types.get(table, "BIGINT")) for table in "tu"}
    with engine.scratch():
        return DistributionPlanner(engine, query, columns, {"t": 1000, "u": 100}, 16)


def assert_distributions_agree(engine, query, distributions, seed, type_="BIGINT"):
    """Run the query in one task and by each distribution, on random rows."""
    assert distributions, query
    rng = random.Random(seed)
    with engine.scratch():
        tables = {}
        for name in "tu":
            rows = [[rng.choice([None, -2, -1, 0, 1]) for _ in COLUMNS] for _ in range(14)]
            tables[name] = engine.materialize(f"SELECT COLUMNS(*)::{type_} FROM ({values(rows)})")

        def result(distribution, task):
            for name, table in tables.items():
                row_task = f"hash({distribution[name] or 'rowid'}) % {TASKS}" if name in distribution else task
                engine.bind(name, f"FROM {table} WHERE {row_task} = {task}")
            return engine.rows(query)

        expected = comparable(result({}, 0))
        for distribution in distributions:
            combined = comparable(row for task in range(TASKS) for row in result(distribution, task))
            assert combined == expected, f"{distribution}: {query}"


@pytest.mark.parametrize(("title", "query"), [(case[0], case[2]) for case in CASES], ids=[case[0] for case in CASES])
def test_a_written_query_is_distributed_correctly_or_names_its_obstacle(engine, title, query):
    planner = plan(engine, query)
    if title in OBSTACLES:
        assert planner.distributions == []
        assert planner.obstacle.construct.startswith(OBSTACLES[title])
    else:
        assert_distributions_agree(engine, query, planner.distributions, query)


def test_a_query_with_a_last_stage_is_distributed_correctly_if_at_all(engine):
    planned = {query: plan(engine, query).distributions for _, _, query in STAGE_CASES}
    assert any(planned.values())
    for query in filter(planned.get, planned):
        assert_distributions_agree(engine, query, planned[query], query)


@pytest.mark.slow
@settings(max_examples=settings().max_examples * 5)
@given(queries(), st.integers(0, 9), st.sampled_from(["BIGINT", "INTEGER"]))
def test_a_generated_query_is_distributed_correctly(engine, query, seed, type_):
    distributions = plan(engine, query, t=type_, u=type_).distributions
    # A query without any does not count as an example.
    assume(distributions)
    assert_distributions_agree(engine, query, distributions, seed, type_)


@pytest.mark.parametrize(
    ("query", "cheapest"),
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
def test_the_cheapest_distribution_comes_first(engine, query, cheapest):
    distributions = plan(engine, query).distributions
    assert distributions[0] == cheapest
    assert_distributions_agree(engine, query, distributions, 1)


@pytest.mark.parametrize(
    ("query", "obstacle"),
    [
        ("SELECT sum(a) FROM t", "an aggregate over all rows"),
        ("SELECT rank() OVER (ORDER BY a) FROM t", "a window without PARTITION BY"),
        ("SELECT a, count(*) FROM t GROUP BY ROLLUP (a)", "ROLLUP, CUBE or GROUPING SETS"),
        ("FROM t ORDER BY ALL LIMIT 3", "LIMIT"),
        ("FROM t WHERE a > (SELECT avg(a) FROM t)", "a subquery that reads all of a table"),
        ("FROM t FULL JOIN u ON t.a < u.a", "a join whose sides cannot be partitioned"),
        ("SELECT n, count(*) FROM (SELECT a, count(*) AS n FROM t GROUP BY a) GROUP BY n", "groups by whose keys"),
        ("SELECT a FROM t UNION ALL SELECT 1", "a set operation"),
        ("SELECT DISTINCT a::TEXT COLLATE nocase FROM t", "COLLATE"),
    ],
)
def test_the_planner_names_what_keeps_a_query_in_one_task(engine, query, obstacle):
    planner = plan(engine, query)
    assert planner.distributions == []
    assert planner.obstacle.construct.startswith(obstacle)


@pytest.mark.parametrize(
    ("query", "is_distributed"),
    [
        ("SELECT a FROM t EXCEPT SELECT c - 1 FROM u GROUP BY 1", True),
        (
            "SELECT k, count(*) "
            "FROM (SELECT a AS k FROM t GROUP BY 1 UNION ALL SELECT c - 1 FROM u GROUP BY 1) GROUP BY k",
            True,
        ),
        ("SELECT x.k, u.b FROM (SELECT a + 1 AS k FROM t GROUP BY 1) x FULL JOIN u ON x.k = u.a", True),
        # Without its qualifier, t.a would mean the lambda's parameter.
        ("SELECT list_transform([b], lambda a: t.a), count(*) FROM t GROUP BY 1", False),
    ],
)
def test_a_computed_integer_key_hashes_like_a_column(engine, query, is_distributed):
    distributions = plan(engine, query, t="INTEGER", u="INTEGER").distributions
    assert bool(distributions) == is_distributed
    if is_distributed:
        assert_distributions_agree(engine, query, distributions, 1, "INTEGER")


def test_join_columns_are_keys_only_if_equal_values_have_one_hash(engine):
    query = "FROM t FULL JOIN u USING (a)"
    assert plan(engine, query, u="DOUBLE").distributions == []
    assert plan(engine, query, u="INTEGER").distributions == [{"t": '"a"', "u": '("a")::BIGINT'}]
