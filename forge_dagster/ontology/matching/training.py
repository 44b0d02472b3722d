"""Estimates a model's weights from unlabelled records, by expectation maximisation (EM) over all their pairs.

1. Sample. Nearly all matches are among the pairs that the blocks give. Those are one stratum, and random other pairs
   stand for the rest. So every field and the prior are trained together, with no guess at any rule's recall.
2. Find the matches. EM sorts the pairs into three classes: matches, strangers, and related records such as
   neighbours, which agree in several fields at once. With only two classes, the related ones outnumber the matches
   and take over their class.
3. Calibrate. Scoring adds up one number for each field, so these are fitted to the probabilities that EM found.

As usual, `m` is how the matches are distributed over a field's levels, and `u` the same for pairs that are no match.
Nothing here is random: the same records give the same weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import log, log2

import numpy as np
from numpy.typing import NDArray

from forge_dagster.ontology.matching.blocking import eligible_pairs_sql
from forge_dagster.ontology.matching.comparisons import DIFFERENT, SAME, ComparedField, scored_fields
from forge_dagster.ontology.matching.scoring import Scorer
from forge_dagster.ontology.matching.spec import Weights

#: With fewer records, or fewer matches among them, the default weights are used.
MIN_RECORDS = 100
MIN_MATCHES = 15
#: The size of the sample from the blocked pairs, and from all others.
MAX_BLOCKED_PAIRS = 300_000
MAX_RANDOM_PAIRS = 100_000
#: A kind's default `m` counts as this many observed matches, and its default `u` as this many strangers.
PRIOR_MATCHES = 20
PRIOR_STRANGERS = 200
_EM_ROUNDS = 80
_NEWTON_STEPS = 25
#: How strongly calibration is held to the bits that it starts from.
_REGULARIZATION = 0.3

Floats = NDArray[np.float64]
#: For each field, the probability of each of its levels.
Distributions = list[Floats]

# Below, `bits` is one array: the prior, followed by the bits of each level of each field.


def default_weights(type_name: str, fields: Sequence[ComparedField], records: int) -> Weights:
    """Return untrained weights. Their prior expects about one matching pair for every two records."""
    fields = scored_fields(fields)
    prior = -log2(max(records, MIN_RECORDS))
    bits = np.array([prior, *(log2(level.m / level.u) for field in fields for level in field.levels)])
    empty = Weights(weights=type_name, records=records, prior=0, term_frequencies=records >= MIN_RECORDS, levels={})
    return _with_bits(empty, fields, _double_differences(fields, bits))


def _double_differences(fields: Sequence[ComparedField], bits: Floats) -> Floats:
    """Make differences count double. Untrained weights cannot know which fields agree together, as in a household."""
    factors = [2 if level.name == DIFFERENT else 1 for field in fields for level in field.levels]
    return np.asarray(bits * [1, *factors])


def _with_bits(weights: Weights, fields: Sequence[ComparedField], bits: Floats) -> Weights:
    """Return weights with these bits. Rounding keeps the file readable, and hides the order of summation."""
    rounded = iter(np.clip(bits, -50, 50).round(2).tolist())
    prior = next(rounded)
    levels = {field.name: {level.name: next(rounded) for level in field.levels} for field in fields}
    return weights.model_copy(update={"prior": prior, "levels": levels})


@dataclass(frozen=True)
class _Patterns:
    """The sampled pairs, grouped by how they compare. Each array has one entry for each such pattern."""

    #: The level of each field, or -1 if its value is missing.
    levels: NDArray[np.int64]
    #: The bits that term frequencies add for the equal values.
    rarity: Floats
    #: How many of all pairs of records the pattern stands for.
    pairs: Floats
    is_blocked: NDArray[np.bool_]

    def distributions(self, pairs: Floats, defaults: Distributions, strength: int) -> Distributions:
        """Return how some pairs are distributed over each field's levels. The defaults count as `strength` pairs."""
        distributions = []
        for levels, default in zip(self.levels.T, defaults, strict=True):
            counts = np.bincount(levels + 1, pairs, len(default) + 1)[1:] + strength * default
            distributions.append(counts / counts.sum())
        return distributions

    def log_likelihood(self, distributions: Distributions) -> Floats:
        """Return the binary logarithm of each pattern's probability in a class. A missing value adds nothing."""
        # The level -1 picks the 0 that is appended.
        per_field = [
            np.append(np.log2(distribution), 0)[levels]
            for levels, distribution in zip(self.levels.T, distributions, strict=True)
        ]
        return np.asarray(sum(per_field))


def train(scorer: Scorer, start: Weights, blocked: str, distinct_within: Sequence[str]) -> tuple[Weights, bool]:
    """Return trained weights, and whether there were enough matches. If not, only `u` comes from the data.

    `blocked` is the table of the pairs that the blocks give.
    """
    fields = scored_fields(scorer.fields)
    patterns = _sample_patterns(scorer, fields, start, blocked, distinct_within)
    default_m = [np.array([level.m for level in field.levels]) for field in fields]
    default_u = [np.array([level.u for level in field.levels]) for field in fields]
    probabilities = _match_probabilities(patterns, default_m, default_u, 2**start.prior)
    matches = patterns.pairs * probabilities
    has_enough_matches = matches.sum() >= MIN_MATCHES

    m = patterns.distributions(matches, default_m, PRIOR_MATCHES) if has_enough_matches else default_m
    u = patterns.distributions(patterns.pairs - matches, default_u, PRIOR_STRANGERS)
    prior = max(matches.sum(), MIN_MATCHES) / (patterns.pairs.sum() + MIN_MATCHES + 1)
    level_bits = [np.log2(field_m / field_u) for field_m, field_u in zip(m, u, strict=True)]
    bits = np.concatenate([[log2(prior / (1 - prior))], *level_bits])
    if has_enough_matches:
        return _with_bits(start, fields, _calibrate(patterns, fields, probabilities, bits)), True
    return _with_bits(start, fields, _double_differences(fields, bits)), False


def _match_probabilities(
    patterns: _Patterns, default_m: Distributions, default_u: Distributions, match_fraction: float
) -> Floats:
    """Run EM, and return for each pattern the probability of a match. `match_fraction` is a first guess."""
    pairs = patterns.pairs
    m = default_m
    u = patterns.distributions(pairs, default_u, PRIOR_STRANGERS)
    # The distributions `r` of related records start halfway between the two others.
    halfway = [np.sqrt(field_m * field_u) for field_m, field_u in zip(m, u, strict=True)]
    r = default_r = [distribution / distribution.sum() for distribution in halfway]
    related_fraction = min(0.1, 20 * match_fraction)
    for _ in range(_EM_ROUNDS):
        # Expectation: how likely each pattern is to be of each class. Only a blocked pair can be a match.
        as_stranger = patterns.log_likelihood(u) - patterns.rarity
        match_odds = np.exp2(np.clip(patterns.log_likelihood(m) - as_stranger, -200, 200))
        related_odds = np.exp2(np.clip(patterns.log_likelihood(r) - as_stranger, -200, 200))
        classes = np.array(
            [
                match_fraction * match_odds * patterns.is_blocked,
                related_fraction * related_odds,
                np.full(len(pairs), 1 - match_fraction - related_fraction),
            ]
        )
        classes /= classes.sum(axis=0)
        # Maximisation: the distributions and sizes of the classes. Each gets one more pair, so that none dies out.
        m = patterns.distributions(pairs * classes[0], default_m, PRIOR_MATCHES)
        r = patterns.distributions(pairs * classes[1], default_r, PRIOR_MATCHES)
        u = patterns.distributions(pairs * classes[2], default_u, PRIOR_STRANGERS)
        match_fraction, related_fraction, _ = (classes @ pairs + 1) / (pairs.sum() + 3)
    return np.asarray(classes[0])


def _calibrate(patterns: _Patterns, fields: Sequence[ComparedField], probabilities: Floats, start: Floats) -> Floats:
    """Return the bits whose sums come closest to the probabilities from EM.

    Adding bits treats the fields as independent, which related records show that they are not. This is a regularised
    logistic regression with one variable for each level, solved by Newton's method.
    """
    pairs = patterns.pairs
    has_level = [patterns.levels[:, [number]] == np.arange(len(field.levels)) for number, field in enumerate(fields)]
    design = log(2) * np.hstack([np.ones((len(probabilities), 1)), *has_level])

    def log_odds(bits: Floats) -> Floats:
        return np.asarray(design @ bits + log(2) * patterns.rarity)

    def loss(bits: Floats) -> float:
        odds = log_odds(bits)
        cross_entropy = pairs @ (np.logaddexp(0, odds) - probabilities * odds)
        return float(cross_entropy + _REGULARIZATION / 2 * np.sum((bits - start) ** 2))

    bits = start
    for _ in range(_NEWTON_STEPS):
        fitted = np.exp(-np.logaddexp(0, -log_odds(bits)))
        gradient = design.T @ (pairs * (fitted - probabilities)) + _REGULARIZATION * (bits - start)
        hessian = design.T * (pairs * fitted * (1 - fitted)) @ design + _REGULARIZATION * np.eye(len(bits))
        step = np.linalg.solve(hessian, gradient)
        current_loss = loss(bits)
        while loss(bits - step) > current_loss and np.abs(step).max() > 1e-4:
            step /= 2
        bits = bits - step
        if np.abs(step).max() < 1e-3:
            break
    return bits


def _sample_patterns(
    scorer: Scorer, fields: Sequence[ComparedField], start: Weights, blocked: str, distinct_within: Sequence[str]
) -> _Patterns:
    """Compare a sample of the pairs, and scale the counts of each stratum up to its true size."""
    engine = scorer.engine
    blocked_count = engine.count(f"FROM {blocked}")
    sample = engine.materialize(_sample_sql(scorer.rows, start.records, blocked, blocked_count, distinct_within))
    scored = scorer.score(engine.create_view(f"SELECT join_key_l, join_key_r FROM {sample}"), start)
    rarity = " + ".join(
        f"if({field.column}_level = 0, {field.column}_bits - ({start.levels[field.name][SAME]}), 0)" for field in fields
    )
    levels = ", ".join(f"{field.column}_level" for field in fields)
    # Rounding the rarity to half bits keeps the number of patterns small.
    rows = engine.rows(
        f"SELECT blocked, round(2 * ({rarity})) / 2, count(*), {levels} "
        f"FROM {scored} JOIN {sample} ON l = join_key_l AND r = join_key_r GROUP BY ALL ORDER BY ALL"
    )
    table = np.array(rows, dtype=np.float64).reshape(-1, 3 + len(fields))
    is_blocked, pairs = table[:, 0] == 1, table[:, 2]
    other_count = _count_eligible_pairs(scorer, start.records, distinct_within) - blocked_count
    for stratum, size in ((is_blocked, blocked_count), (~is_blocked, other_count)):
        pairs[stratum] *= size / max(pairs[stratum].sum(), 1)
    return _Patterns(levels=table[:, 3:].astype(np.int64), rarity=table[:, 1], pairs=pairs, is_blocked=is_blocked)


def _sample_sql(rows: str, records: int, blocked: str, blocked_count: int, distinct_within: Sequence[str]) -> str:
    """Return the query for the sampled pairs, with a column `blocked`.

    Pairs are picked by hashes of the records' positions in sorted order, so the same records give the same sample.
    """
    from_blocks = f"FROM {blocked} WHERE hash(join_key_l, join_key_r) % {max(blocked_count, 1)} < {MAX_BLOCKED_PAIRS}"
    two_ids = ", ".join(f"(hash({side} || i::TEXT) % {records})::BIGINT" for side in (1, 2))
    drawn = (
        f"SELECT DISTINCT least({two_ids}) AS join_key_l, greatest({two_ids}) AS join_key_r "
        f"FROM range({min(MAX_RANDOM_PAIRS, 20 * records)}) t(i) WHERE join_key_l < join_key_r"
    )
    eligible = eligible_pairs_sql(drawn, rows, distinct_within)
    others = f"FROM ({eligible}) ANTI JOIN {blocked} USING (join_key_l, join_key_r)"
    return f"SELECT *, true AS blocked FROM ({from_blocks}) UNION ALL SELECT *, false FROM ({others})"


def _count_eligible_pairs(scorer: Scorer, records: int, distinct_within: Sequence[str]) -> int:
    """Return the number of all pairs of records, without those inside a mapping that has no duplicates."""
    sizes = scorer.engine.rows(f"SELECT mapping, count(*) FROM {scorer.rows} GROUP BY ALL")
    excluded = sum(size * (size - 1) for mapping, size in sizes if mapping in distinct_within)
    return int(records * (records - 1) - excluded) // 2
