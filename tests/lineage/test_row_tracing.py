import pytest

from forge_dagster.lineage.row_tracing import trace_query
from forge_dagster.lineage.traced_rows import TracedRows
from forge_dagster.sql.engine import Engine, values_sql
from forge_dagster.sql.writer import TableWriter
from forge_dagster.store.warehouse.base import Warehouse

#: Each row's id names it.
DATA = {
    "t": (
        {"id": "INTEGER", "k": "VARCHAR", "v": "INTEGER"},
        [(1, "a", 10), (2, "a", 20), (3, "b", 5), (4, "b", 7), (5, "c", 1)],
    ),
    "u": ({"id": "INTEGER", "k": "VARCHAR", "w": "DOUBLE"}, [(11, "a", 0.1), (12, "b", 0.2), (13, "b", 0.7)]),
}


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    """Traces the column x of some result rows. Returns the ids of the input rows, and why they may be too many."""
    with Engine(Warehouse(tmp_path_factory.mktemp("warehouse"))) as engine:
        inputs = {table: TableWriter(engine, table).rewrite(values_sql(*given), None) for table, given in DATA.items()}

        def trace(query, where):
            for table, state in inputs.items():
                engine.bind(table, engine.scan(state))
            result = TableWriter(engine, "result").rewrite(f"FROM {engine.materialize(query)}", None)
            traced = trace_query(engine, query, inputs, result, TracedRows("result", frozenset(["x"]), where))
            queries = [f"SELECT id FROM ({engine.scan(inputs[rows.table])}) WHERE {rows.condition}" for rows in traced]
            ids = {id_ for query in queries for (id_,) in engine.rows(query)}
            return ids, " ".join(rows.inexact_reason for rows in traced).strip()

        yield trace


@pytest.mark.parametrize(
    ("query", "where", "ids"),
    [
        ("SELECT k, v + 1 AS x FROM t", "x = 21", {2}),
        ("SELECT t.id, w AS x FROM t JOIN u USING (k)", "id = 3", {12, 13}),
        ("SELECT t.id, v * w AS x FROM t JOIN u USING (k)", "id = 1", {1, 11}),
        ("SELECT t.id, coalesce(w, v) AS x FROM t LEFT JOIN u USING (k)", "id = 5", {5}),
        ("SELECT k, sum(v) AS x FROM t WHERE v > 5 GROUP BY ALL", "k = 'b'", {4}),
        ("SELECT k, sum(v) FILTER (v > 10) AS x FROM t GROUP BY k ORDER BY k LIMIT 2", "k = 'a'", {2}),
        ("SELECT k, count(*) AS x FROM t GROUP BY 1", "k = 'b'", {3, 4}),
        ("SELECT k, count(*) FILTER (v = 7) AS x FROM t GROUP BY 1", "k = 'b'", {4}),
        ("SELECT k, sum(w) AS x FROM u GROUP BY ROLLUP (k)", "k IS NULL", {11, 12, 13}),
        ("SELECT DISTINCT k AS x FROM t ORDER BY 1 LIMIT 2", "x = 'b'", {3, 4}),
        ("SELECT k, v AS x FROM t QUALIFY row_number() OVER (PARTITION BY k ORDER BY v DESC) = 1", "k = 'a'", {2}),
        ("SELECT id, lag(v) OVER (ORDER BY id) AS x FROM t", "id = 3", {2}),
        ("SELECT id, v / sum(v) OVER (PARTITION BY k) AS x FROM t", "id = 3", {3, 4}),
        (
            "WITH g AS (SELECT k, max(v) AS m FROM t GROUP BY k) SELECT m > 6 AS big, sum(m) AS x FROM g GROUP BY 1",
            "NOT big",
            {5},
        ),
        ("SELECT k, v AS x FROM t UNION ALL BY NAME SELECT w AS x, k FROM u", "k = 'a'", {1, 2, 11}),
        ("SELECT k AS x FROM t EXCEPT SELECT k FROM u", "true", {5}),
        ("SELECT id, (SELECT max(w) FROM u WHERE u.k = t.k) AS x FROM t", "id = 4", {12, 13}),
        ("SELECT id, (SELECT w + v FROM u WHERE u.k = t.k ORDER BY w LIMIT 1) AS x FROM t", "id = 4", {4, 12}),
        ("SELECT id, x FROM t, LATERAL (SELECT sum(w) AS x FROM u WHERE u.k = t.k)", "id = 1", {11}),
        ("SELECT x FROM (SELECT [v, id] AS l FROM t), unnest(l) e(x)", "x = 20", {2}),
        ("SELECT * FROM (SELECT COLUMNS('^[kv]$') FROM t) s(k, x)", "x = 5", {3}),
        ("SELECT b AS x FROM (PIVOT (SELECT k, v FROM t) ON k IN ('a', 'b') USING sum(v))", "true", {3, 4}),
        ("SELECT odd, a AS x FROM (PIVOT (SELECT id % 2 AS odd, k, v FROM t) ON k USING sum(v))", "odd = 0", {2}),
        ("UNPIVOT (SELECT k, id, v FROM t WHERE id IN (1, 3)) ON id, v INTO NAME n VALUE x", "x = 5", {3}),
        ("SELECT id, count(*) OVER (PARTITION BY k) AS x FROM t", "id = 3", {3, 4}),
        ("SELECT k, count(*) / sum(count(*)) OVER () AS x FROM u GROUP BY k", "k = 'a'", {11, 12, 13}),
        ("SELECT k, count(*) FILTER (v > 10) / count(*) AS x FROM t GROUP BY k", "k = 'a'", {1, 2}),
        ("SELECT k, count(w) AS x FROM t LEFT JOIN u USING (k) GROUP BY k", "k = 'c'", {5}),
        ("SELECT id, lag(v, 1, id) OVER (ORDER BY id) AS x FROM t", "id = 1", {1}),
        ("UNPIVOT (SELECT k, id, v FROM t) ON id, v INTO NAME n VALUE x", "x = 7", {4}),
        ("SELECT 1e10 + w AS x FROM u", "x > 1e10 + 0.5", {13}),
        ("SELECT k, 1 AS x FROM t", "k = 'c'", {5}),
    ],
)
def test_a_value_leads_to_exactly_the_rows_that_flow_into_it(trace, query, where, ids):
    assert trace(query, where) == (ids, "")


@pytest.mark.parametrize(
    ("query", "where", "ids", "reason"),
    [
        ("SELECT id, sum(v) OVER (PARTITION BY k ORDER BY id) AS x FROM t", "id = 3", {3, 4}, "outside its frame"),
        (
            "WITH RECURSIVE r(x) AS (SELECT v FROM t UNION SELECT x - 1 FROM r WHERE x > 19) FROM r",
            "x = 19",
            {1, 2, 3, 4, 5},
            "a recursive CTE",
        ),
    ],
)
def test_a_trace_that_takes_in_more_says_so(trace, query, where, ids, reason):
    found, said = trace(query, where)
    assert found == ids
    assert reason in said
