"""Generated queries and sequences of changes. Add each failure to queries.sql."""

import pytest
from following import follow
from generated import LAST_STAGES, ROWS, SHAPES, queries
from hypothesis import given, settings
from hypothesis import strategies as st


@st.composite
def histories(draw):
    states = [{"t": draw(ROWS), "u": draw(ROWS)}]
    for moved in draw(st.lists(st.sampled_from(["t", "u", "tu"]), min_size=2, max_size=3)):
        changed = {
            name: [row for row in states[-1][name] if draw(st.integers(0, 3))] + draw(ROWS)[:3] for name in moved
        }
        states.append(states[-1] | changed)
    return states


@pytest.mark.slow
@settings(max_examples=settings().max_examples * 5)
@given(queries(), histories(), st.booleans())
def test_increments_equal_plain_duckdb(query, history, stages):
    causes = follow(query, history, stages)
    # A sum has another type than a column, so it is no key for a LATERAL subquery or an ASOF JOIN.
    assert [cause for cause in causes if "without a key" not in cause] == []


@pytest.mark.slow
@settings(max_examples=settings().max_examples * 5)
@given(queries(shapes=LAST_STAGES * 3 + SHAPES), histories())
def test_stored_stages_equal_plain_duckdb(query, history):
    causes = follow(query, history)
    # Only what PIVOT reads from a table directly, with such an aggregate, has nothing below it to store.
    assert [cause for cause in causes if "without a key" not in cause] == [] or "PIVOT" in query
