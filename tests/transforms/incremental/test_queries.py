import random
import re

import pytest
from following import follow
from generated import CASES, STAGE_CASES

from forge_dagster.sql.functions import AGGREGATES, UNNESTING_MACROS

ALL_CASES = CASES + STAGE_CASES


def history(seed):
    """Few distinct values, so that duplicates, NULL keys and emptied groups are common."""
    rng = random.Random(seed)

    def rows(count):
        return [tuple(rng.choice([None, 0, 1, 2, 3]) for _ in range(3)) for _ in range(count)]

    states = [{"t": rows(12), "u": rows(6)}]
    for moved in ("t", "u", "tu", "tu", "tu"):
        kept = {name: [row for row in old if rng.random() < 0.7] for name, old in states[-1].items()}
        states.append(
            {name: kept[name] + rows(2) + kept[name][:1] if name in moved else old for name, old in states[-1].items()}
        )
    return [*states, {"t": states[-1]["t"], "u": []}, {"t": [], "u": rows(3)}, states[0]]


@pytest.mark.parametrize(("title", "cause", "query"), ALL_CASES, ids=[case[0] for case in ALL_CASES])
def test_query_follows_its_inputs(title, cause, query):
    causes = follow(query, history(title))
    assert bool(causes) == bool(cause), causes
    assert all(cause in each for each in causes)


@pytest.mark.slow
@pytest.mark.parametrize(("title", "cause", "query"), ALL_CASES, ids=[case[0] for case in ALL_CASES])
def test_query_follows_its_inputs_without_stages_until_it_needs_them(title, cause, query):
    causes = follow(query, history(title), stages=False)
    # Its first full build after that stores them.
    assert cause or len(causes) <= 1


def test_what_is_not_incremental_does_no_harm_while_its_input_rests():
    query = "SELECT t.a, top.b FROM t JOIN (FROM u ORDER BY ALL LIMIT 2) top USING (a)"
    assert follow(query, history(1)[:2], stages=False) == []
    assert follow(query, history(1)[1:4], stages=False) == ["LIMIT"]


def test_a_tie_below_the_stored_keys_is_not_trusted():
    """Computed again, the old winner might be the other row, and the stored one would never be removed."""
    query = "SELECT c FROM (FROM t QUALIFY row_number() OVER (PARTITION BY a ORDER BY b) = 1)"
    assert follow(query, [{"t": [(1, 1, 5), (1, 1, 6)]}, {"t": [(1, 1, 6)]}]) == ["ties in the order of row_number"]
    assert follow(query, [{"t": [(1, 1, 5), (1, 1, 5)]}, {"t": [(1, 1, 5)]}]) == []


@pytest.mark.parametrize(
    ("query", "construct"),
    [
        ("SELECT t.a, (SELECT c FROM u WHERE u.a = t.a ORDER BY b LIMIT 1) AS c FROM t", "LIMIT"),
        ("SELECT t.a, x.c FROM t, LATERAL (SELECT * FROM u WHERE u.a = t.a ORDER BY b DESC LIMIT 1) x", "LIMIT"),
        ("SELECT t.a, (SELECT arg_max(c, b) FROM u WHERE u.a = t.a) AS c FROM t", "arg_max"),
        ("SELECT t.a, x.c FROM t, LATERAL (SELECT DISTINCT ON (b) c FROM u WHERE u.a = t.a) x", "DISTINCT ON"),
        ("SELECT t.a, u.c FROM t ASOF JOIN u ON t.a = u.a AND t.b >= u.b", "ASOF JOIN"),
    ],
)
def test_a_tie_in_a_lookup_is_not_trusted(query, construct):
    def states(*others):
        return [{"t": [(1, 1, 0)], "u": [(1, 1, 5), *others]}, {"t": [(1, 1, 0)], "u": [(1, 1, 5)]}]

    assert follow(query, states((1, 1, 6), (2, 1, 1)), checks_first=False) == [f"ties in the order of {construct}"]
    assert follow(query, states((1, 1, 5), (2, 1, 1), (2, 1, 2))) == []


def test_every_aggregate_of_duckdb_is_known_as_one(engine):
    functions = "FROM duckdb_functions() WHERE function_type"
    known = {name for (name,) in engine.rows(f"SELECT function_name {functions} = 'aggregate'")}
    macros = dict(engine.rows(f"SELECT function_name, macro_definition {functions} = 'macro'"))
    for _ in range(3):
        calls = re.compile(rf"(?<![\w.])\"?({'|'.join(known)})\"?\(")
        known |= {name for name, body in macros.items() if calls.search(body) and "SELECT" not in body}
    assert known == AGGREGATES


def test_every_macro_of_duckdb_that_unnests_is_known(engine):
    macros = "FROM duckdb_functions() WHERE function_type = 'macro' AND macro_definition NOT ILIKE '%SELECT%'"
    found = engine.rows(f"SELECT function_name {macros} AND macro_definition ILIKE '%unnest(%'")
    assert {name for (name,) in found} == UNNESTING_MACROS


def test_a_table_comes_before_an_alias_of_its_name():
    query = "SELECT a AS t, max(b) AS n FROM t WHERE t::TEXT LIKE '%b%' GROUP BY a"
    assert follow(query, history(1)[:2]) == []
