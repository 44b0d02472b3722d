"""Long and deep SQL is built, or refused with its file."""

import pytest

from forge_dagster import ForgeError

SUM = " + ".join(["v"] * 400)
OBJECT = """
    {object: T, key: id, properties: {id: {type: integer}, x: {type: integer}}}
    ---
    {mapping: m, object: T, reads: x, key: v, properties: {id: v, x: %s}}
    """


@pytest.fixture
def numbers(scratch):
    return scratch.source("path: '*.csv', columns: {v: bigint}", {"1.csv": "v\n" + "1\n2\n3\n4\n5\n"})


def grown(numbers):
    return numbers.write({"2.csv": "v\n6\n"}).build()["x"]


def test_a_file_of_20000_lines_is_built_incrementally_and_its_errors_have_their_line(numbers):
    remarks = "-- it's a remark\n" * 20_000
    numbers.write({"transforms/x.sql": f"{remarks}SELECT v FROM s"}).build()
    assert (grown(numbers).mode, numbers.value(f"{remarks}SELECT sum(v) FROM x")) == ("incremental", 21)
    assert numbers.edit("transforms/x.sql", "SELECT v", "SELECT w").errors()[0].startswith("transforms/x.sql:20001:")


def test_a_file_past_the_limit_is_refused_by_name(numbers):
    [said] = numbers.write({"transforms/x.sql": "--\n" * 25_000 + "SELECT 1 AS a"}).errors()
    assert said.startswith("transforms/x.sql: The file has 25,001 lines, and the limit for SQL is 25,000.")


def test_a_text_of_many_lines_stays_one_value(numbers):
    files = {"transforms/parameters.yaml": 'text: "' + "it's\\n" * 2000 + '"', "transforms/x.sql": "SELECT $text AS t"}
    numbers.write(files).build()
    assert numbers.value("FROM x") == "it's\n" * 2000


@pytest.mark.slow
def test_a_long_sum_is_built_followed_and_traced(numbers):
    files = {"transforms/x.sql": f"SELECT v, {SUM} AS x FROM s", "ontology/t.yaml": OBJECT % "x"}
    numbers.write(files).build()
    assert "in full because of the depth of its query" in grown(numbers).reason
    assert numbers.value("SELECT x FROM objects.T WHERE id = 6") == 2400
    assert numbers.project.lineage("T.x").columns == ["s.v"]
    assert "s" in numbers.project.trace("T", 6, "x").counts


@pytest.mark.slow
def test_a_long_sum_works_in_a_mapping_and_an_expectation(numbers):
    files = {
        "transforms/x.sql": "FROM s",
        "transforms/x.yaml": f"expect: [{{holds: {SUM} = 400 * v}}]",
        "ontology/t.yaml": OBJECT % f"{{sql: {SUM}}}",
    }
    numbers.write(files).build()
    assert numbers.value("SELECT x FROM objects.T WHERE id = 2") == 800


@pytest.mark.slow
def test_a_long_chain_of_ctes_is_built_in_full_and_traced(numbers):
    chain = ", ".join(f"c{n + 1} AS (SELECT v, x + 1 AS x FROM c{n})" for n in range(150))
    query = f"WITH c0 AS (SELECT v, 0 AS x FROM s), {chain} FROM c150"
    numbers.write({"transforms/x.sql": query, "ontology/t.yaml": OBJECT % "x"}).build()
    assert "in full because of the size of its query" in grown(numbers).reason
    found = numbers.project.trace("T", 6, "x")
    assert (found.value, list(found.counts)) == ("150", ["s"])


@pytest.mark.parametrize(
    "query",
    [
        f"SELECT {' + '.join(['v'] * 1500)} AS x FROM s",
        f"WITH {', '.join(f'c{n} AS (FROM s)' for n in range(1500))} FROM c0",
        f"SELECT {'(' * 20_000}v{')' * 20_000} AS x FROM s",
    ],
    ids=["terms", "ctes", "brackets"],
)
def test_sql_that_is_too_deep_for_duckdb_is_refused_by_name(numbers, query):
    [said] = numbers.write({"transforms/x.sql": query}).errors()
    assert said.startswith("transforms/x.sql:1: The SQL is nested more than 1,000 levels deep")


def test_python_that_is_too_deep_is_refused_by_name(numbers):
    with pytest.raises(ForgeError, match=r"transforms/f\.py"):
        numbers.write({"transforms/f.py": f"total = {' + '.join(['1'] * 50_000)}"}).project.check()
