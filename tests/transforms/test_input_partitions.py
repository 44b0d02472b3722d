import pytest

from forge_dagster.transforms.input_partitions import unread_columns

COLUMNS = {"t": dict.fromkeys(["g", "main", "x", "y"], "VARCHAR")}


@pytest.mark.parametrize(
    ("query", "left"),
    [
        ("SELECT g, count(*) FROM t GROUP BY g", "main x y"),
        ("SELECT g, max(X.lower()) FROM t GROUP BY g", "main y"),
        ("SELECT g, max(a.main.lower()) FROM t a GROUP BY g", "x y"),
        ("SELECT g, max(a.x.lower()) FROM t a JOIN t b USING (y) GROUP BY g", "main"),
        ("SELECT g, max(a.to_json()) FROM t a GROUP BY g", ""),
        ("SELECT g, max(t) FROM t GROUP BY g", ""),
        ("SELECT g, max(COLUMNS('x|y')) FROM t GROUP BY g", ""),
        ("SELECT g, max(#3) FROM t GROUP BY g", ""),
        ("SELECT g, max(k) FROM t a(g, j, k) GROUP BY g", ""),
        ("SELECT g FROM t NATURAL JOIN t b", ""),
    ],
)
def test_only_columns_that_a_query_cannot_reach_stay_behind(engine, query, left):
    assert list(unread_columns(engine, query, COLUMNS)["t"]) == left.split()
