"""Expanded macros against DuckDB running the real CREATE MACRO."""

import duckdb
import pytest

from forge_dagster.core.errors import Diagnostics, InvalidError, Location
from forge_dagster.sql.macros.definitions import is_macro_file, read_macros
from forge_dagster.sql.macros.expansion import declaring, expand_macros
from forge_dagster.sql.statement import Statement
from forge_dagster.sql.text import fill_parameters

TABLES = """
    CREATE TABLE t AS FROM (VALUES (1, 20, {x: 5}, [1, 2], 'EUR', '{"k": 1}'), (2, 10, {x: 6}, [3], 'USD', '{"k": 2}'),
                                   (3, NULL, NULL, [], 'CHF', NULL)) v(a, b, s, l, currency, j);
    CREATE TABLE rates AS FROM (VALUES ('EUR', 1, 7), ('USD', 2, 8)) v(currency, rate, a);
"""
MACROS = """
    -- A comment; with a semicolon
    CREATE MACRO times(n, k := 2) AS n * k;
    create or replace function main."Plus one"("A b") as "a B" + 1;
    CREATE TEMP MACRO same(x) AS x;
    CREATE MACRO field(p) AS p.x;
    CREATE MACRO shifted(x) AS list_transform([1, 2], lambda a: a + x);
    CREATE MACRO shadowed(x) AS list_transform([1], lambda x: x);
    CREATE MACRO mapped(l, f) AS list_transform(l, f);
    CREATE MACRO rate_of(code) AS (SELECT rate FROM rates WHERE currency = code);
    CREATE MACRO is_known(code) AS EXISTS (FROM rates r WHERE r.currency = code) AND 1 IN (SELECT 1 WHERE code > '');
    CREATE MACRO most(x) AS (SELECT max(a) + x FROM rates);
    CREATE MACRO total(x) AS sum(x) + 1;
    CREATE MACRO add(x) AS x, (x, y) AS x + y;
    CREATE MACRO wide(x BIGINT, y DECIMAL(9, 2) := 1.5) AS typeof(x) || typeof(y);
    CREATE MACRO shout(x) AS x.lower() || ';\n!';
    CREATE MACRO packed(x) AS {x: x, y: times(x, k := x)};
    CREATE MACRO key_of(doc) AS doc -> 'k';
    CREATE MACRO reverse(x) AS 'mine';
    CREATE MACRO above(n) AS TABLE SELECT a, (b) AS b, n + 1, times(n) FROM t WHERE a > n;
    CREATE MACRO rates_for(code) AS TABLE WITH r AS (FROM rates) SELECT rate FROM r WHERE currency = code;
    CREATE MACRO listed(x) AS x IN $codes AND DATE '2024-01-01' + INTERVAL ($days) DAY > DATE '2024-01-02'
"""
PARAMETERS = {"codes": ["EUR", "CHF"], "days": 3}


def expand(engine, query, macros=MACROS):
    diagnostics = Diagnostics()
    with declaring(read_macros(engine, {"m.sql": macros}, diagnostics)):
        diagnostics.raise_if_errors()
        return expand_macros(engine, Statement.parse(engine, query, Location("q.sql", 1)))


@pytest.fixture(scope="module")
def databases():
    with duckdb.connect() as real, duckdb.connect() as plain:
        real.execute(TABLES + fill_parameters(MACROS, PARAMETERS))
        plain.execute(TABLES)
        yield real, plain


@pytest.mark.parametrize(
    "query",
    [
        "SELECT times(a + 1), TIMES(a, k := b), times(a, 4), times(k => 1, n => b), -times(-a) AS m FROM t",
        'SELECT b.times(), t.b.times(3), (a + b).times(), main.times(1), "plus one"(a) FROM t',
        "SELECT same(a), same(b) AS z, field(s), field({x: a}), packed(a + 1), key_of(j), reverse('a') FROM t",
        "SELECT same(COLUMNS('^[ab]$')) FROM t",
        "SELECT shifted(a * 10), shadowed(a), mapped(l, lambda x: x + a), [times(n) FOR n IN l] AS m FROM t",
        "SELECT list_transform(l, lambda n: shifted(n)) AS m FROM t",
        "SELECT rate_of(currency), rate_of(t.currency), rate_of('USD'), most(a), most(most(a)) FROM t",
        "SELECT rate_of(u.currency) AS rate, is_known(currency) AS known FROM t AS u",
        "SELECT a FROM t WHERE is_known(t.currency.upper()) AND rate_of(t.currency) > 1",
        "SELECT a % 2 AS odd, total(b), most(sum(a)) AS m FROM t GROUP BY ALL HAVING total(a) > 3",
        "SELECT total(a) OVER (ORDER BY times(a)), total(b) OVER (PARTITION BY a % 2) AS w FROM t",
        "SELECT times(a) AS d, count(*) FROM t GROUP BY times(a)",
        "SELECT count(*) FROM t GROUP BY same(1)",
        "SELECT a, b FROM t ORDER BY same(2), a LIMIT 1",
        "SELECT -a AS a FROM t ORDER BY same(a) LIMIT 1",
        "SELECT add(a), add(a, b), wide(a), wide(a, 2), shout(currency) FROM t",
        "FROM above(1)",
        "SELECT x.p FROM above(n := 2) AS x(p)",
        "SELECT a, rate FROM t, rates_for(t.currency)",
        'SELECT "times(a)" FROM (SELECT times(a) FROM t)',
        "WITH rates AS (SELECT 100 AS a) SELECT most(0)",
        "SELECT listed(currency) AS yes, '$days' AS text, times($days) AS days FROM t WHERE currency NOT IN $codes",
        "SELECT * REPLACE (times(a) AS a) FROM t UNION ALL FROM t QUALIFY row_number() OVER (ORDER BY times(a)) = 1",
    ],
)
def test_an_expanded_query_means_what_it_does_in_duckdb(engine, databases, query):
    def result(connection, sql):
        rows = connection.execute(sql).fetchall()
        return [(name, str(type_)) for name, type_, *_ in connection.description], sorted(rows, key=str)

    real, plain = databases
    expanded = expand(engine, query).render(PARAMETERS)
    assert result(plain, expanded) == result(real, fill_parameters(query, PARAMETERS))


@pytest.mark.parametrize(
    ("query", "rows"),
    [
        ("SELECT list_transform(l, lambda a: shifted(a)) FROM t WHERE a = 2", [([[4, 5]],)]),
        ("SELECT rate_of(rates.currency) FROM t AS rates WHERE a = 2", [(2,)]),
        ("SELECT a FROM t WHERE rate_of(currency) > 1", [(2,)]),
        ("WITH r AS (SELECT 1) FROM rates_for((SELECT if(count(*) = 1, 'EUR', 'USD') FROM r))", [(1,)]),
        ("SELECT a, rate FROM t, rates_for(currency) ORDER BY a", [(1, 1), (2, 2)]),
    ],
)
def test_an_argument_keeps_its_meaning_where_duckdb_would_let_the_body_capture_it(engine, databases, query, rows):
    _, plain = databases
    assert plain.execute(expand(engine, query).text).fetchall() == rows


@pytest.mark.parametrize(
    ("macros", "query", "said"),
    [
        ("CREATE MACRO f(x) AS\n x +\n y", "SELECT 1", 'm.sql:3: The macro f has no parameter "y".'),
        ("CREATE MACRO f(x) AS x;\nCREATE MACRO g(x) AS\n x +* ;", "SELECT 1", "m.sql:3: This is not valid SQL"),
        ("CREATE MACRO f(x) AS x;\nDROP TABLE t", "SELECT 1", "m.sql:2: A file of macros holds only CREATE MACRO."),
        ("CREATE MACRO f() AS 1;\nCREATE MACRO F() AS 2", "SELECT 1", "m.sql:2: m.sql:1 already declares the macro f."),
        ("CREATE MACRO s.f() AS 1", "SELECT 1", "m.sql:1: A macro's name cannot have a schema."),
        ("CREATE MACRO f() AS g();\nCREATE MACRO g() AS f()", "SELECT f()", "m.sql:2: These macros call each other"),
        ("CREATE MACRO f(x) AS x", "SELECT\nf(1, 2)", "q.sql:2: These arguments do not fit the macro f. m.sql:1 decl"),
        ("CREATE MACRO f(x) AS x", "SELECT f(y := 2)", "do not fit"),
        ("CREATE MACRO f(x) AS x", "SELECT 1\nFROM f(1)", "q.sql:2: The macro f gives one value."),
        ("CREATE MACRO f(x) AS sum(x)", "SELECT f(DISTINCT 1)", "takes no DISTINCT"),
        ("CREATE MACRO f(x INT) AS 1, (x TEXT) AS 2", "SELECT f(1)", "does not choose by type"),
        ("CREATE MACRO f(x) AS x", "PIVOT t ON a USING sum(f(b))", "needs the values of its PIVOT"),
        pytest.param("CREATE MACRO f(x) AS x + x", f"SELECT {'f(' * 40}1{')' * 40} AS n", "200,000", id="doubling"),
    ],
)
def test_mistakes_are_named_with_their_lines(engine, macros, query, said):
    with pytest.raises(InvalidError) as raised:
        expand(engine, query, macros)
    assert said in str(raised.value)


def test_only_a_file_that_starts_with_a_macro_is_one_of_macros():
    assert is_macro_file("/* money */ create or replace MACRO f() AS 1")
    assert not is_macro_file("-- CREATE MACRO f\nSELECT 'create macro '")
