import random
import re
from collections import Counter
from pathlib import Path

import pytest

from forge_dagster.core.tables import UNKNOWN_SCHEMA, InferredSchema
from forge_dagster.sql.column_lineage.edges import ROWS
from forge_dagster.sql.column_lineage.queries import query_flow
from forge_dagster.sql.engine import empty_table_sql, values_sql

HERE = Path(__file__).parent
CASES = re.findall(r"^-- (.+)\n([^-].*);\n((?:.+\n)+)", (HERE / "column_lineage.sql").read_text(), re.MULTILINE)
CORPUS = re.findall(r"^-- (.+)\n([^-].*);$", (HERE / "../transforms/incremental/queries.sql").read_text(), re.MULTILINE)
INPUTS = {
    "t": InferredSchema(dict.fromkeys("abc", "INTEGER")),
    "u": InferredSchema(dict.fromkeys("ad", "INTEGER")),
    "s": InferredSchema({"k": "INTEGER", "p": "STRUCT(x INTEGER, y INTEGER)", "l": "INTEGER[]"}),
    "o": InferredSchema({"a": "INTEGER"}, complete=False),
}


def spelt(edges):
    return {f"{e.way} {'' if e.sure else '?'}{e.source}".removeprefix("value ") for e in edges if e.source.name}


@pytest.mark.parametrize(("title", "query", "lines"), CASES, ids=[case[0] for case in CASES])
def test_each_column_has_exactly_its_edges(engine, title, query, lines):
    expected = {
        ROWS if name == "rows" else name: set(re.findall(r"(?:[a-z]{4,} )?\??\w\.[\w*]+", edges))
        for name, _, edges in (line.partition(":") for line in lines.splitlines())
    }
    flow = query_flow(engine, query, INPUTS, UNKNOWN_SCHEMA)
    assert {name: spelt(edges) for name, edges in flow.items()} == expected


@pytest.mark.parametrize(("title", "query"), CORPUS, ids=[case[0] for case in CORPUS])
def test_no_column_changes_without_an_edge(engine, title, query):
    """DuckDB is the oracle: an input column gets other values, and only what it reaches may differ."""
    rng, columns = random.Random(title), dict.fromkeys("abc", "INTEGER")
    data = {table: [[rng.choice([None, 0, 1, 2, 3]) for _ in columns] for _ in range(9)] for table in "tu"}

    def result(tables):
        for table, rows in tables.items():
            engine.bind(table, values_sql(columns, rows))
        return engine.rows(query)

    for table in data:
        engine.bind(table, empty_table_sql(columns))
    names = engine.describe(query)
    schema = InferredSchema({f"{place}{name}": type_ for place, (name, type_) in enumerate(names)})
    flow = query_flow(engine, query, dict.fromkeys(data, InferredSchema(columns)), schema)
    assert all(edge.sure for edges in flow.values() for edge in edges)
    before = result(data)
    for table, (place, column) in ((table, each) for table in data for each in enumerate(columns)):
        after = result(
            {**data, table: [[*row[:place], rng.choice([0, 1, 5]), *row[place + 1 :]] for row in data[table]]}
        )
        for number, name in enumerate(schema.columns):
            if Counter(str(row[number]) for row in before) != Counter(str(row[number]) for row in after):
                assert (table, column) in {edge.source for edge in flow[name] | flow[ROWS]}, name


def test_a_table_comes_before_an_alias_of_its_name(engine):
    flow = query_flow(engine, "SELECT 1 AS u, u::TEXT AS x FROM u", INPUTS, UNKNOWN_SCHEMA)
    assert spelt(flow["x"]) == {"u.a", "u.d"}


def test_an_alias_comes_before_a_table_of_its_name_after_the_select_list(engine):
    query = "SELECT sum(a) AS u FROM u HAVING u > 0 ORDER BY u + 1 LIMIT 1"
    flow = query_flow(engine, query, INPUTS, UNKNOWN_SCHEMA)
    assert {edge.source.name for edges in flow.values() for edge in edges} - {ROWS} == {"a"}
