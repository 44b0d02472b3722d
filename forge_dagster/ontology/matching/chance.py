"""Estimates how many of the pairs with an equal value have it by more than chance.

1,000 pairs with an equal name may be 1,000 matches, or 1,000 namesakes. Two things tell them apart.

- Within a mapping that has no duplicates, every equal value is chance. That gives the rate to expect between mappings.
- A value of several words recurs by chance about as often as its words would come together if they were drawn one by
  one. So "Hans Müller" is expected to recur, and "Akzo Nobel" is not.
"""

from collections.abc import Sequence
from math import comb
from statistics import geometric_mean

from forge_dagster.ontology.matching.comparisons import ComparedField
from forge_dagster.sql.engine import Engine

#: Words are not drawn one by one: given names and surnames go together by origin. This factor allows for that.
_DEPENDENCE = 3
#: A lower share than this, after that allowance, is no clear sign of anything.
_MIN_SHARE = 0.6


def share_beyond_chance(engine: Engine, rows: str, field: ComparedField, distinct_within: Sequence[str]) -> float:
    """Return the share of the pairs with an equal value that chance does not explain, or 0 if that is not clear."""
    values = f"SELECT {field.column} AS value, mapping FROM {rows} WHERE value IS NOT NULL AND NOT {field.column}_void"
    if distinct_within and (field.identifies or field.gram_text):
        expected, observed = _by_distinct_mappings(engine, values, distinct_within)
        allowance = 1
    elif field.has_telling_words:
        expected, observed = _by_words(engine, values)
        allowance = _DEPENDENCE
    else:
        return 0
    if not observed or 1 - expected / observed < _MIN_SHARE:
        return 0
    return 1 - expected / allowance / observed


def _by_distinct_mappings(engine: Engine, values: str, distinct_within: Sequence[str]) -> tuple[float, float]:
    """Return the expected and the observed equal pairs, among the values that exactly two records have.

    Mappings differ in their habits. The rate between two is at most the geometric mean of the rates within each.
    """
    sizes = dict(engine.rows(f"SELECT mapping, count(*) FROM ({values}) GROUP BY mapping ORDER BY mapping"))
    twice = f"SELECT min(mapping) AS one, max(mapping) AS other FROM ({values}) GROUP BY value HAVING count(*) = 2"
    equal = {(one, other): n for one, other, n in engine.rows(f"SELECT *, count(*) FROM ({twice}) GROUP BY ALL")}
    # One more equal pair keeps a few records from proving that chance never strikes.
    rates = [
        (equal.pop((name, name), 0) + 1) / comb(size, 2)
        for name, size in sizes.items()
        if name in distinct_within and size > 1
    ]
    if not rates:
        return 0, 0
    within = sum(comb(size, 2) for name, size in sizes.items() if name in distinct_within)
    return (comb(sum(sizes.values()), 2) - within) * geometric_mean(rates), sum(equal.values())


def _by_words(engine: Engine, values: str) -> tuple[float, float]:
    """Return the expected and the observed equal pairs among the values of several words. A number is no word."""
    words = "list_distinct(regexp_extract_all(value, '\\b\\pL\\S+'))"
    counts = engine.materialize(f"SELECT value, count(*) AS n, {words} AS words FROM ({values}) GROUP BY value")
    total = f"(SELECT sum(n) FROM {counts})"
    # A word's frequency leaves out the other records of the value itself, whose recurring is what is in question.
    shares = (
        f"SELECT value, n, (sum(n) OVER (PARTITION BY word) - n + 1) / {total} AS share "
        f"FROM (SELECT value, n, unnest(words) AS word FROM {counts})"
    )
    partners = f"least({_DEPENDENCE} * {total} * product(share), greatest(n - 1, 1))"
    per_value = f"SELECT n, {partners} AS partners FROM ({shares}) GROUP BY value, n HAVING count(*) > 1"
    [(expected, observed)] = engine.rows(f"SELECT sum(n * partners / 2), sum(n * (n - 1) / 2) FROM ({per_value})")
    all_equal = engine.value(f"SELECT sum(n * (n - 1) / 2) FROM {counts}")
    # If most equal values are single words, the others do not speak for them.
    return (expected, observed) if observed and 2 * observed > all_equal else (0, 0)
