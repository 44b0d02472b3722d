"""Queries over t and u, each with columns a, b and c: generated ones, and those of queries.sql."""

import re
from pathlib import Path

from hypothesis import strategies as st


def read_cases(file):
    """Returns each query of a file as its title, the cause of its full builds if it has any, and its SQL."""
    text = (Path(__file__).parents[1] / "transforms/incremental" / file).read_text()
    return re.findall(r"^-- (.+?)(?:, full: (.+))?\n([^-].*);$", text, re.MULTILINE)


CASES = read_cases("queries.sql")
STAGE_CASES = read_cases("stages.sql")
VALUES = st.sampled_from([None, 0, 1, 2])
ROWS = st.lists(st.tuples(VALUES, VALUES, VALUES), max_size=6)

#: Each gives columns a, b and c from relations {0} and {1} that have them, and has one right answer.
SHAPES = [
    "SELECT {e} AS a, b, {e2} AS c FROM {0} x WHERE {p}",
    "SELECT * FROM {0} x WHERE {p}",
    "SELECT c AS a, a AS b, b AS c FROM {0} x",
    "SELECT * REPLACE ({e} AS {k}) FROM {0} x",
    "SELECT x.a, y.b, {side}.c FROM {0} x {join} JOIN {1} y ON {on}",
    "SELECT a, x.b, y.c FROM {0} x {join} JOIN {1} y USING (a)",
    "SELECT x.a, y.b, z.c FROM {0} x {join} JOIN {1} y ON {on} {join2} JOIN {table} z ON z.{k} = {side}.{k2}",
    "SELECT x.a, y.b, z.c FROM {0} x {join} JOIN ({1} y {join2} JOIN {table} z ON z.{k} = y.{k2}) ON {on}",
    "SELECT x.* FROM {0} x {semi} JOIN {1} y ON {on}",
    "SELECT * FROM {0} x {setop} SELECT * FROM {1} y",
    "SELECT DISTINCT a, {e} AS b, c FROM {0} x",
    "SELECT {k} AS a, {agg} AS b, {agg2} AS c FROM {0} x GROUP BY 1",
    "SELECT a, b, {agg} AS c FROM {0} x GROUP BY ALL HAVING {agg2} > 0",
    "SELECT {agg} AS a, {agg2} AS b, count(*) AS c FROM {0} x GROUP BY {e}",
    "SELECT x.{k} AS a, sum(y.b) AS b, count(y.c) AS c FROM {0} x {join} JOIN {1} y ON {on} GROUP BY x.{k}",
    "SELECT a, b, {window} OVER (PARTITION BY {k} ORDER BY {k2}) AS c FROM {0} x",
    "SELECT * FROM {0} x QUALIFY row_number() OVER (PARTITION BY {e} ORDER BY a, b DESC, c) <= {n}",
    "SELECT c AS a, a AS b, b AS c FROM {0} x WHERE {p} QUALIFY {ranking} OVER (PARTITION BY x.{k} "
    "ORDER BY x.c DESC, x.a, x.b) {first}",
    "SELECT a, b, sum(count(*)) OVER (PARTITION BY a ORDER BY b) AS c FROM {0} x GROUP BY a, b",
    "SELECT DISTINCT ON ({k}) a, b, c FROM {0} x ORDER BY {k}, a, b, c",
    "SELECT * FROM {0} x WHERE {not_} EXISTS (SELECT 1 FROM {1} y WHERE {on})",
    "SELECT * FROM {0} x WHERE x.{k} {not_} IN (SELECT {k2} FROM {1} y) OR {p}",
    "SELECT * FROM {0} x WHERE x.{k} {not_} IN (SELECT y.{k2} FROM {1} y WHERE {on})",
    "SELECT * FROM {0} x WHERE {k} IN (SELECT {k2} FROM {1} y)",
    "SELECT a, b, (SELECT max(y.c) FROM {1} y WHERE {on}) AS c FROM {0} x",
    "WITH w AS (SELECT * FROM {0} x) SELECT x.a, y.b, y.c FROM w x {join} JOIN w y ON {on}",
    "SELECT {k} AS a, {agg} - {agg2} AS b, {ratio} AS c FROM {0} x GROUP BY 1",
    "SELECT x.a, {side}.b, (avg(y.c) * 6)::BIGINT AS c FROM {0} x {join} JOIN {1} y ON {on} GROUP BY ALL",
    "SELECT x.a, y.b, y.c FROM {0} x ASOF {asof} JOIN (SELECT a, b, max(c) AS c FROM {1} y GROUP BY ALL) y "
    "ON x.{k} = y.a AND x.{k2} >= y.b",
    "SELECT x.a, z.b, z.c FROM {0} x, LATERAL (SELECT y.b, y.c FROM {1} y WHERE y.{k} = x.{k2} "
    "ORDER BY y.b, y.c LIMIT {n}) z",
    "SELECT x.a, z.b, z.c FROM {0} x LEFT JOIN LATERAL (SELECT min(y.b) AS b, count(*) AS c FROM {1} y "
    "WHERE y.{k} = x.{k2} AND y.c <= x.c) z ON true",
    "SELECT a, length(name) AS b, value AS c FROM (UNPIVOT {0} ON b, c)",
]
#: In these, one changed row can affect every row of the result, so they need stored stages.
LAST_STAGES = [
    "SELECT {agg} AS a, {agg2} AS b, {ratio} AS c FROM {0} x WHERE {p}",
    "SELECT a, b, {agg} AS c FROM {0} x GROUP BY {sets}",
    "SELECT * FROM {0} x WHERE {p} ORDER BY {e} DESC, a, b, c LIMIT {n} OFFSET {offset}",
    "SELECT {k} AS a, {agg} AS b, {ratio} AS c FROM {0} x GROUP BY 1 ORDER BY {agg2}, 1 LIMIT {n}",
    "SELECT a, b, {window} OVER (ORDER BY {k}) AS c FROM {0} x WHERE {p}",
    "SELECT a, {agg} AS b, sum({agg2}) OVER () AS c FROM {0} x GROUP BY a",
    "SELECT * FROM {0} x WHERE {p} AND {k} >= (SELECT {agg} FROM {1} y)",
    "SELECT a, {agg} AS b, count(*) AS c FROM {0} x GROUP BY a HAVING {agg2} < (SELECT sum(c) FROM {1} y)",
    "SELECT * FROM (PIVOT {0} ON b IN (0, 1) USING {agg} GROUP BY a) p(a, b, c)",
]
COLUMN = ["a", "b", "c"]
EXPRESSION = [*COLUMN, "a % 2", "coalesce(b, c)", "a + c"]
AGGREGATE = [
    "count(*)",
    "count(b)",
    "sum(c)",
    "sum(b - 1)",
    "min(b)",
    "max(c)",
    "count(DISTINCT c)",
    "first(c ORDER BY c)",
]
JOIN = ["INNER", "LEFT", "RIGHT", "FULL"]
WORDS = {
    "k": COLUMN,
    "k2": COLUMN,
    "e": EXPRESSION,
    "e2": EXPRESSION,
    "agg": AGGREGATE,
    "agg2": AGGREGATE,
    "join": JOIN,
    "join2": JOIN,
    "ratio": ["(avg(c) * 60)::BIGINT", "(var_pop(b) * 1000.1)::BIGINT", "(stddev(c) * 10.01)::BIGINT"],
    "sets": ["ROLLUP (a, b)", "CUBE (a, b)", "GROUPING SETS ((a), (b))"],
    "ranking": ["row_number()", "rank()", "dense_rank()"],
    "first": ["= 1", "= 2", "<= 2", "< 3", "> 1"],
    "asof": ["", "LEFT"],
    "offset": ["0", "1"],
    "semi": ["SEMI", "ANTI"],
    "side": ["x", "y"],
    "table": ["t", "u"],
    "not_": ["", "NOT"],
    "n": ["1", "2"],
    "p": ["x.a > 0", "x.b IS NULL", "x.a <> x.c", "true"],
    "on": ["x.a = y.a", "x.b = y.c", "x.a = y.a AND x.b < y.b", "x.c IS NOT DISTINCT FROM y.c", "x.a + 1 = y.b"],
    "setop": ["UNION ALL", "UNION ALL", "UNION", "EXCEPT", "EXCEPT ALL", "INTERSECT"],
    "window": ["rank()", "sum(c)", "count(*)", "max(a)"],
}


@st.composite
def queries(draw, depth=3, shapes=SHAPES):
    shape = draw(st.sampled_from(shapes))
    parts = [
        f"({draw(queries(depth - 1, shapes))})"
        if depth > 1 and f"{{{index}}}" in shape and draw(st.booleans())
        else draw(st.sampled_from("tu"))
        for index in range(2)
    ]
    return shape.format(
        *parts, **{key: draw(st.sampled_from(words)) for key, words in WORDS.items() if f"{{{key}}}" in shape}
    )
