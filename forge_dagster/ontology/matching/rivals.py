"""Evidence from a pair's rivals. A record has at most one partner in a mapping that is listed in `distinct_within`.

So a pair is likelier if neither of its records has a better candidate, and unlikely if one of them has. Pairs are
ranked by the bits of their properties alone, and the rank then adds bits of its own, like one more comparison.

A new record can change the rank of a pair that it is no part of. So each build ranks all stored pairs again, which
costs little beside scoring them, and gives what a full build gives.
"""

from collections.abc import Sequence

from forge_dagster.core.quoting import literal
from forge_dagster.ontology.matching.edges import decided_pairs_sql
from forge_dagster.ontology.matching.scoring import NEGLIGIBLE_PROBABILITY, probability_to_weight
from forge_dagster.ontology.matching.spec import Weights
from forge_dagster.sql.engine import Engine
from forge_dagster.store.records import Decision, active_decisions

#: What evidence shows in the place of a property.
RIVALS = "(rivals)"
#: "best free" means that each better rival of the pair has lost to a pair that is best.
LEVELS = ("best by far", "best", "best free", "tied", "outranked")
#: By how many bits a pair is best by far.
CLEAR_LEAD = 3
TIED, OUTRANKED = LEVELS.index("tied"), LEVELS.index("outranked")
#: What `rank_sql` needs of a pair's two records, given their aliases `a` and `b`.
SIDE_COLUMNS = "a.mapping AS l_mapping, b.mapping AS r_mapping, a.key AS l_key, b.key AS r_key"


def most_bits(weights: Weights) -> float:
    """Return the most that its rank can add to a pair's weight."""
    return max([0, *weights.rivals.values()])


def ranked_edges_sql(
    engine: Engine,
    edges: str,
    records: str,
    weights: Weights,
    distinct_within: Sequence[str],
    decisions: Sequence[Decision],
) -> str:
    """Return the query for some edges, with each score's rank as the last of its grades and bits.

    A rank that an edge has already is replaced. `records` is the query for each `record` with its `mapping` and `key`.
    """
    if not weights.rivals:
        return edges
    fields, all_edges = len(weights.levels), engine.materialize(edges)
    rejected = f"FROM ({decided_pairs_sql(active_decisions(decisions))}) WHERE kind = 'reject'"
    pairs = engine.materialize(
        f"SELECT left_record AS l, right_record AS r, round(weight - coalesce(bits[{fields + 1}], 0), 9) AS weight, "
        f"grades[:{fields}] AS grades, bits[:{fields}] AS bits, {SIDE_COLUMNS}, "
        f"[l, r] IN (SELECT [left_record, right_record] {rejected}) AS is_rejected FROM {all_edges} "
        f"JOIN ({records}) a ON a.record = left_record JOIN ({records}) b ON b.record = right_record "
        "WHERE method = 'score'"
    )
    # The floor does not follow never_below, so that a threshold changes no score.
    floor = probability_to_weight(NEGLIGIBLE_PROBABILITY) - most_bits(weights)
    added = f"({literal([0, *(weights.rivals[level] for level in LEVELS)])}::DOUBLE[])[rank + 2]"
    return (
        f"FROM {all_edges} WHERE method <> 'score' UNION ALL "
        f"SELECT l, r, 'score', round(weight + {added}, 9), list_append(grades, rank), list_append(bits, {added}), "
        f"NULL, NULL FROM ({rank_sql(engine, pairs, distinct_within, floor)})"
    )


def rank_sql(engine: Engine, pairs: str, distinct_within: Sequence[str], floor: float) -> str:
    """Return the query for the pairs of a table with their `rank`, which counts the `LEVELS` from 0.

    The table has the records `l` and `r`, the `SIDE_COLUMNS`, the `weight` of their properties,
    and whether the pair `is_rejected`. Neither a rejected pair nor one below the weight `floor` is anybody's rival. The
    rank is -1 if neither mapping is in `distinct_within`.
    """
    is_distinct = f"IN {literal(list(distinct_within))}"
    # In a contest, the records of one mapping compete for a record of another. A pair is in up to two.
    entries = engine.materialize(
        " UNION ALL ".join(
            f"SELECT l, r, weight, {prize} AS prize, {side}_mapping AS mapping, {side}_key AS key FROM {pairs} "
            f"WHERE {side}_mapping {is_distinct} AND weight >= {literal(floor)} AND NOT is_rejected"
            for prize, side in ("lr", "rl")
        )
    )
    first_round = engine.materialize(_leads_sql(f"FROM {entries}"))
    winners = f"SELECT l, r FROM {first_round} WHERE lead > 0"
    won_contests = f"SELECT prize, mapping FROM {entries} SEMI JOIN ({winners}) USING (l, r)"
    losers = f"SELECT l, r FROM {entries} SEMI JOIN ({won_contests}) USING (prize, mapping)"
    second_round = _leads_sql(f"FROM {entries} ANTI JOIN ({losers}) USING (l, r)")
    rank = (
        f"CASE WHEN NOT (l_mapping {is_distinct} OR r_mapping {is_distinct}) THEN -1 "
        f"WHEN a.lead >= {CLEAR_LEAD} THEN 0 WHEN a.lead > 0 THEN 1 WHEN b.lead > 0 THEN 2 "
        f"WHEN b.lead = 0 THEN {TIED} ELSE {OUTRANKED} END"
    )
    return (
        f"SELECT p.*, {rank} AS rank FROM {pairs} p "
        f"LEFT JOIN {first_round} a USING (l, r) LEFT JOIN ({second_round}) b USING (l, r)"
    )


def _leads_sql(entries: str) -> str:
    """Return the query for each pair's `lead` over its best rival, in bits. It is negative if that one is better.

    Records that give the same key are one contender.
    """
    contenders = f"SELECT prize, mapping, key, max(weight) AS weight FROM ({entries}) GROUP BY ALL"
    best_two = f"SELECT prize, mapping, max(weight, 2) AS top, arg_max(key, weight) AS leader FROM ({contenders})"
    lead = "coalesce(weight - if(key = leader, top[2], top[1]), 'inf')"
    return (
        f"SELECT l, r, min({lead}) AS lead FROM ({entries}) "
        f"JOIN ({best_two} GROUP BY prize, mapping) USING (prize, mapping) GROUP BY l, r"
    )
