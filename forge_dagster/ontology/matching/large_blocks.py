"""Keeps the blocks that are too large for the budget, but consist of matches.

A block is usually large because its value is common, and then says little. But a company with 500 records makes a large
block too. Without it most of their pairs would never be compared, and the company would fall apart. So a few pairs of
each large block are scored, and the block is kept if many of them match.
"""

from collections.abc import Sequence

from forge_dagster.core.quoting import literal
from forge_dagster.ontology.matching.blocking import Blocker, eligible_pairs_sql, rule_label
from forge_dagster.ontology.matching.scoring import Scorer, probability_sql
from forge_dagster.ontology.matching.spec import Weights

#: No block of more records than this is kept, and all of them together may give this many pairs beyond the budget.
MAX_RECORDS = 1000
MAX_EXTRA_PAIRS = 4_000_000
#: The largest blocks are judged by this many records, and smaller ones by fewer.
_SAMPLED_RECORDS = 16
_MIN_SHARE_OF_MATCHES = 0.2


def blocks_of_matches(blocker: Blocker, scorer: Scorer, weights: Weights, distinct_within: Sequence[str]) -> str:
    """Return a table of the `of` and `value` of the blocks to keep, among those that the frequencies leave out."""
    engine = blocker.engine
    # A rule of several terms only makes parts of the blocks that each of its terms makes.
    rules = [rule for rule in blocker.block_rules if len(rule) == 1]
    labels = literal([rule_label(rule) for rule in rules])
    large = engine.materialize(f"FROM {scorer.frequencies} WHERE of IN {labels} AND records <= {MAX_RECORDS}")
    with_large = {label for (label,) in engine.rows(f"SELECT DISTINCT of FROM {large}")}
    if not with_large:
        return large
    members = " UNION ALL ".join(
        f"SELECT of, value, records, unique_id FROM ({blocker.block_values_sql(rule)}) "
        f"JOIN {large} USING (value) WHERE of = {literal(rule_label(rule))}"
        for rule in rules
        if rule_label(rule) in with_large
    )
    picked = f"min_by(unique_id, hash(unique_id, value), {_SAMPLED_RECORDS})[:3 + records // 8]"
    twos = f"SELECT of, value, records, unnest(list_zip({picked}, {picked}[2:], true)) AS two FROM ({members})"
    sample = engine.materialize(
        f"SELECT *, list_min([two[1], two[2]]) AS join_key_l, list_max([two[1], two[2]]) AS join_key_r "
        f"FROM ({twos} GROUP BY of, value, records)"
    )
    distinct_pairs = eligible_pairs_sql(
        f"SELECT DISTINCT join_key_l, join_key_r FROM {sample}", blocker.rows, distinct_within
    )
    scored = scorer.score(engine.materialize(distinct_pairs), weights, use_splink=False)
    share = f"round(avg(coalesce({probability_sql('weight')}, 0)), 6)"
    dense = (
        f"SELECT of, value, records, {share} AS share FROM {sample} LEFT JOIN {scored} "
        f"ON l = join_key_l AND r = join_key_r GROUP BY of, value, records HAVING share >= {_MIN_SHARE_OF_MATCHES}"
    )
    total = "sum(records * (records - 1) // 2) OVER (ORDER BY share DESC, records, of, value)"
    return engine.materialize(f"SELECT of, value FROM ({dense}) QUALIFY {total} <= {MAX_EXTRA_PAIRS}")
