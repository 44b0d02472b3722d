"""FORGE resolves each name to what DuckDB binds it to."""

import pytest

from forge_dagster.sql import binding
from forge_dagster.sql.tree import parse

#: Each value says where it comes from. The table `s` has the name of one of t's columns, which is a struct.
TABLES = {
    "t": {"a": "'t.a'", "b": "'t.b'", "s": "{x: 't.s.x', y: 't.s.y'}"},
    "s": {"x": "'s.x'"},
    "w": {"z": "'w.z'"},
    "v": {"k": "'v.k'"},
}
ALIASES = ("a", "n", "v")


def look_up(meaning):
    name = meaning.name.lower()
    if meaning.kind == "alias":
        return name in ALIASES and f"alias {name}"
    if meaning.kind == "row":
        return name in TABLES and f"row {name}"
    tables = [table for table, columns in TABLES.items() if name in columns and meaning.table.lower() in ("", table)]
    return tables and ".".join([tables[0], name, *meaning.fields])


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("b", "t.b"),
        ("T.B", "t.b"),
        ("main.t.b", "t.b"),
        ("memory.main.t.b", "t.b"),
        ("a", "t.a"),
        ("n", "alias n"),
        ("v", "row v"),
        ("w", "row w"),
        ("s.x", "s.x"),
        ("s.y", "t.s.y"),
        ("t.s.x", "t.s.x"),
    ],
)
def test_a_name_means_what_it_means_to_duckdb(engine, name, meant):
    for table, columns in TABLES.items():
        engine.bind(table, "SELECT " + ", ".join(f"{value} AS {column}" for column, value in columns.items()))
    aliases = ", ".join(f"'alias {alias}' AS {alias}" for alias in ALIASES)
    [(*_, value)] = engine.rows(f"SELECT {aliases}, {name} FROM t, s, w, v")
    whole_rows = {"row w": {"z": "w.z"}, "row v": {"k": "v.k"}}
    assert value == whole_rows.get(meant, meant)
    assert binding.resolve(name.split("."), look_up).target == meant


def test_order_by_prefers_an_alias(engine):
    assert engine.rows("SELECT -a AS a FROM (VALUES (1), (2)) t(a) ORDER BY a") == [(-2,), (-1,)]
    assert binding.resolve(["a"], look_up, aliases_first=True).target == "alias a"


def test_an_unknown_name_has_no_binding():
    assert binding.resolve(["nothing"], look_up) is None


@pytest.mark.parametrize("join_type", ["INNER", "LEFT", "RIGHT", "FULL", "SEMI", "ANTI"])
def test_using_takes_its_column_from_the_sides_that_duckdb_does(engine, join_type):
    # The keys 1 and 2 are on one side each. The zeros are equal, and their signs tell the sides apart.
    left, right = "(VALUES ('0.0'::DOUBLE, 0), (1, 0)) l(k, a)", "(VALUES ('-0.0'::DOUBLE, 0), (2, 0)) r(k, b)"
    query = f"FROM {left} {join_type} JOIN {right} USING (k)"
    keys = {key for (key,) in engine.rows(f"SELECT k::TEXT {query}")}
    join = parse(engine, query)["from_table"]
    assert set(binding.using_sides(join)) == {"left" if key in ("0.0", "1.0") else "right" for key in keys}
    assert binding.hides_right_side(join) == ("b" not in engine.columns(query))


@pytest.mark.parametrize(
    "star", ["*", "* EXCLUDE (A)", "* EXCLUDE (t.b)", "* RENAME (B AS x)", "* EXCLUDE (u.c) RENAME (t.a AS x)"]
)
def test_a_star_gives_the_columns_that_duckdb_does(engine, star):
    query = f"SELECT {star} FROM (SELECT 1 AS a, 2 AS b) t, (SELECT 3 AS c) u"
    [node] = parse(engine, query)["select_list"]
    kept = [column for column in [("t", "a"), ("t", "b"), ("u", "c")] if not binding.star_excludes(node, *column)]
    assert [binding.star_new_name(node, table, name) or name for table, name in kept] == list(engine.columns(query))


@pytest.mark.parametrize(
    ("query", "names"),
    [
        ("SELECT a FROM t WHERE EXISTS (FROM u WHERE b)", {"a", "b"}),
        ("WITH w AS (SELECT a FROM t) SELECT * FROM w", {"a"}),
        ("SELECT s.* FROM (SELECT s FROM t)", {"s"}),
        ("SELECT t FROM (SELECT a AS t FROM t)", {"a", "t"}),
        ("WITH t AS (FROM t) SELECT a FROM t", None),
        ("WITH RECURSIVE t AS (FROM t UNION FROM t WHERE a < 9) FROM t", None),
        ("SELECT s.* FROM t", None),
        ("SELECT COLUMNS('a') FROM (SELECT 1) JOIN t ON true", None),
        ("SELECT x FROM t x", None),
        ("SELECT (SELECT t::TEXT) FROM t", None),
        ("SELECT a FROM t x, LATERAL (SELECT x.*)", None),
        ("SELECT z FROM t x(z)", None),
    ],
)
def test_the_columns_that_a_query_may_read(engine, query, names):
    assert binding.referenced_names(parse(engine, query)) == names
