"""Changes between values that compare equal without being the same."""

import pytest
from following import follow

#: For each, SQL that gives one value where b is 0 and its lookalike elsewhere.
LOOKALIKES = {
    "interval": "if(b = 0, INTERVAL 30 DAY, INTERVAL 1 MONTH)",
    "hours": "if(b = 0, INTERVAL 24 HOUR, INTERVAL 1 DAY)",
    "double": "if(b = 0, '0.0', '-0.0')::DOUBLE",
    "float": "if(b = 0, '0.0', '-0.0')::FLOAT",
    "list": "[if(b = 0, INTERVAL 30 DAY, INTERVAL 1 MONTH)]",
    "array": "[if(b = 0, '0.0', '-0.0')]::DOUBLE[1]",
    "struct in a map": "MAP {1: {x: if(b = 0, '0.0', '-0.0')::DOUBLE}}",
    "union": "union_value(u := if(b = 0, INTERVAL 30 DAY, INTERVAL 1 MONTH))",
}
THERE_AND_BACK = [{"t": [(1, b, 0), (2, 0, 0)]} for b in (0, 1, 0)]


@pytest.mark.parametrize("value", LOOKALIKES.values(), ids=LOOKALIKES)
def test_a_change_in_a_subquery_is_followed_incrementally(value):
    assert follow(f"SELECT a, v::TEXT AS shown FROM (SELECT a, {value} AS v FROM t)", THERE_AND_BACK) == []


@pytest.mark.parametrize(
    "inner",
    [
        "SELECT a, max({}) AS v FROM t GROUP BY a",
        "SELECT a, {} AS v FROM t GROUP BY ALL",
        "SELECT DISTINCT a, {} AS v FROM t",
        "SELECT a, {} AS v FROM t UNION ALL SELECT 9, NULL",
        "SELECT a, min({}) OVER (PARTITION BY a) AS v FROM t",
        "SELECT a, max(max({})) OVER (PARTITION BY a) AS v FROM t GROUP BY a",
    ],
)
@pytest.mark.parametrize("kind", ["interval", "double"])
def test_it_passes_through_groups_and_sets(inner, kind):
    assert follow(f"SELECT v::TEXT AS shown FROM ({inner.format(LOOKALIKES[kind])})", THERE_AND_BACK) == []


@pytest.mark.parametrize(
    ("inner", "construct"),
    [
        ("SELECT a, max({}) AS v FROM t GROUP BY a", "max"),
        ("SELECT a, {} AS v FROM t GROUP BY 1, 2", "GROUP BY"),
        ("SELECT DISTINCT a, {} AS v FROM t", "DISTINCT"),
        ("SELECT a, min({}) OVER (PARTITION BY a) AS v FROM t", "min"),
    ],
)
@pytest.mark.parametrize("kind", ["interval", "double"])
def test_a_subquery_that_kept_either_of_two_is_not_computed_again(inner, construct, kind):
    history = [{"t": [(1, 0, 0), (1, 1, 0)]}, {"t": [(1, 1, 0)]}]
    query = f"SELECT v::TEXT AS shown FROM ({inner.format(LOOKALIKES[kind])})"
    assert follow(query, history, stages=False) == [f"equal but different values in {construct}"]
    # A stored stage knows which of the two it kept, so it needs no full build. `follow` checks the rows.
    assert follow(query, history) in ([], [f"equal but different values in {construct}"])


def test_a_scalar_subquery_that_turns_into_its_lookalike_concerns_every_row():
    query = f"SELECT a, (SELECT {LOOKALIKES['interval']} FROM t WHERE a = 1)::TEXT AS shown FROM t"
    assert follow(query, THERE_AND_BACK[:2], stages=False) == ["a subquery whose new value concerns every row"]
    assert follow(query, THERE_AND_BACK) == []


def test_a_variant_in_a_subquery_is_built_in_full():
    value = "if(b = 0, 1::INTEGER::VARIANT, 1::BIGINT::VARIANT)"
    query = f"SELECT a, variant_typeof(v) AS shown FROM (SELECT a, {value} AS v FROM t)"
    assert follow(query, THERE_AND_BACK[:2]) == ["a VARIANT column in a subquery"]


@pytest.mark.slow
def test_the_sign_of_zero_reaches_sources_histories_datasets_and_objects(scratch):
    files = {
        "1.csv": "id,y\n1,0.0\n" + "".join(f"{n},{n}\n" for n in range(2, 9)),
        "transforms/nested.sql": "SELECT id, [y] AS ys FROM s",
        "transforms/counts.sql": "SELECT y, count(*) AS n FROM s GROUP BY y",
        "transforms/whole.sql": "SELECT min(y) AS y FROM s",
        "ontology/t.yaml": """
            {object: T, key: id, properties: {id: {type: text}, y: {type: number}}}
            ---
            {mapping: m, object: T, reads: s, key: id, properties: {id: id, y: y}}
            """,
    }
    scratch.source("path: '*.csv', key: id, columns: {y: double}", files).build()
    for full in (False, True):
        scratch.write({"2.csv": "id,y\n1,-0.0\n"}).build(full=full)
        for table in ("s", "(SELECT ys[1] AS y FROM nested)", "counts", "whole", "objects.T"):
            assert scratch.value(f"SELECT y::TEXT FROM {table} WHERE y = 0") == "-0.0", table
        assert scratch.rows("SELECT y::TEXT FROM history.s WHERE id = '1' ORDER BY _from") == [("0.0",), ("-0.0",)]
