"""Estimates a model's weights from unlabelled records, by expectation maximisation over all their pairs.

The pairs that blocks give are one stratum, in which nearly all matches lie, and a sample of the others stands for the
rest. So every field and the prior are trained together, with no guess at any rule's recall.

There are three classes of pairs: matches, strangers, and related records such as neighbours, which agree in several
fields at once. With only two, the related ones outnumber the matches and take over their class.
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

MIN_RECORDS, LEAST_MATCHES = 100, 15
#: How many of the blocked pairs, and of the others, are sampled.
MOST_BLOCKED, MOST_RANDOM = 300_000, 100_000
#: The defaults count as this many matches, and as this many strangers.
DEFAULT_MATCHES, DEFAULT_STRANGERS = 20, 200
_ROUNDS, _NEWTON_STEPS, _RESTRAINT = 80, 25, 0.3

Floats = NDArray[np.float64]


def default_weights(name: str, fields: Sequence[ComparedField], records: int) -> Weights:
    """They expect each record to have about half a duplicate."""
    fields = scored_fields(fields)
    start = Weights(weights=name, records=records, prior=0, term_frequencies=records >= MIN_RECORDS, levels={})
    bits = np.array([-log2(max(records, MIN_RECORDS)), *(log2(g.m / g.u) for field in fields for g in field.levels)])
    return _with_bits(start, fields, _wary(fields, bits))


def _wary(fields: Sequence[ComparedField], bits: Floats) -> Floats:
    """Untrained weights cannot know which fields agree together, as a household's do. So differences count double."""
    return np.asarray(bits * [1, *(2 if grade.name == DIFFERENT else 1 for field in fields for grade in field.levels)])


def _with_bits(start: Weights, fields: Sequence[ComparedField], bits: Floats) -> Weights:
    """Few digits keep the file readable, and the model the same however sums were ordered."""
    rounded = iter(np.clip(bits, -50, 50).round(2).tolist())
    prior = next(rounded)
    levels = {field.name: {grade.name: next(rounded) for grade in field.levels} for field in fields}
    return start.model_copy(update={"prior": prior, "levels": levels})


@dataclass(frozen=True)
class _Patterns:
    """Pairs that compare alike. `rarity` holds the bits that term frequencies add for their equal values."""

    grades: NDArray[np.int64]
    rarity: Floats
    pairs: Floats
    blocked: NDArray[np.bool_]

    def shares(self, pairs: Floats, defaults: Sequence[Floats], strength: int) -> list[Floats]:
        """For each field, how these pairs spread over its grades."""
        shares = []
        for grades, default in zip(self.grades.T, defaults, strict=True):
            counts = np.bincount(grades + 1, pairs, len(default) + 1)[1:] + strength * default
            shares.append(counts / counts.sum())
        return shares

    def bits(self, shares: Sequence[Floats]) -> Floats:
        """A missing value says nothing."""
        each = [np.append(np.log2(share), 0)[grades] for grades, share in zip(self.grades.T, shares, strict=True)]
        return np.asarray(sum(each))


def train(scorer: Scorer, start: Weights, blocked: str, distinct_within: Sequence[str]) -> tuple[Weights, bool]:
    """The weights, and whether there were enough matches. If not, only the chance of agreeing comes from the data."""
    fields = scored_fields(scorer.fields)
    patterns = _sample(scorer, fields, start, blocked, distinct_within)
    default_m, default_u = ([np.array([getattr(g, p) for g in field.levels]) for field in fields] for p in "mu")
    chances = _match_chances(patterns, default_m, default_u, 2**start.prior)
    matching = patterns.pairs * chances
    enough = matching.sum() >= LEAST_MATCHES
    m = patterns.shares(matching, default_m, DEFAULT_MATCHES) if enough else default_m
    u = patterns.shares(patterns.pairs - matching, default_u, DEFAULT_STRANGERS)
    prior = max(matching.sum(), LEAST_MATCHES) / (patterns.pairs.sum() + LEAST_MATCHES + 1)
    bits = np.concatenate(
        [[log2(prior / (1 - prior))], *(np.log2(one / other) for one, other in zip(m, u, strict=True))]
    )
    return _with_bits(
        start, fields, _calibrated(patterns, fields, chances, bits) if enough else _wary(fields, bits)
    ), enough


def _match_chances(patterns: _Patterns, default_m: list[Floats], default_u: list[Floats], matches: float) -> Floats:
    """For each pattern, the chance that such a pair is a match. `matches` is a first guess at their share."""
    pairs, total = patterns.pairs, patterns.pairs.sum() + 3
    m, u = default_m, patterns.shares(pairs, default_u, DEFAULT_STRANGERS)
    default_r = [np.sqrt(one * other) / np.sqrt(one * other).sum() for one, other in zip(m, u, strict=True)]
    r, related = default_r, min(0.1, 20 * matches)
    for _ in range(_ROUNDS):
        stranger = patterns.bits(u) - patterns.rarity
        odds_m, odds_r = (np.exp2(np.clip(patterns.bits(shares) - stranger, -200, 200)) for shares in (m, r))
        classes = np.array(
            [matches * odds_m * patterns.blocked, related * odds_r, np.full(len(pairs), 1 - matches - related)]
        )
        classes /= classes.sum(axis=0)
        m = patterns.shares(pairs * classes[0], default_m, DEFAULT_MATCHES)
        r = patterns.shares(pairs * classes[1], default_r, DEFAULT_MATCHES)
        u = patterns.shares(pairs * classes[2], default_u, DEFAULT_STRANGERS)
        matches, related, _ = (classes @ pairs + 1) / total
    return np.asarray(classes[0])


def _calibrated(patterns: _Patterns, fields: Sequence[ComparedField], chances: Floats, start: Floats) -> Floats:
    """Bits add up as if fields were independent. This logistic fit makes their sums give the three classes' chances."""
    columns = [patterns.grades[:, [number]] == np.arange(len(field.levels)) for number, field in enumerate(fields)]
    design, pairs = log(2) * np.hstack([np.ones((len(chances), 1)), *columns]), patterns.pairs

    def log_odds(bits: Floats) -> Floats:
        return np.asarray(design @ bits + log(2) * patterns.rarity)

    def loss(bits: Floats) -> float:
        odds = log_odds(bits)
        return float(pairs @ (np.logaddexp(0, odds) - chances * odds) + _RESTRAINT / 2 * np.sum((bits - start) ** 2))

    bits = start
    for _ in range(_NEWTON_STEPS):
        fitted = np.exp(-np.logaddexp(0, -log_odds(bits)))
        slope = design.T @ (pairs * (fitted - chances)) + _RESTRAINT * (bits - start)
        step = np.linalg.solve(
            design.T * (pairs * fitted * (1 - fitted)) @ design + _RESTRAINT * np.eye(len(bits)), slope
        )
        now = loss(bits)
        while loss(bits - step) > now and np.abs(step).max() > 1e-4:
            step /= 2
        bits = bits - step
        if np.abs(step).max() < 1e-3:
            break
    return bits


def _sample(
    scorer: Scorer, fields: Sequence[ComparedField], start: Weights, blocked: str, distinct: Sequence[str]
) -> _Patterns:
    """Samples go by hashes of the records' places in sorted order, so the same records give the same model."""
    engine, rows, records = scorer.engine, scorer.rows, start.records
    sizes = dict(engine.rows(f"SELECT mapping, count(*) FROM {rows} GROUP BY ALL"))
    every = (records * (records - 1) - sum(n * (n - 1) for name, n in sizes.items() if name in distinct)) // 2
    found = engine.count(f"FROM {blocked}")
    ends = ", ".join(f"(hash({side} || i::TEXT) % {records})::BIGINT" for side in (1, 2))
    drawn = (
        f"SELECT DISTINCT least({ends}) AS join_key_l, greatest({ends}) AS join_key_r "
        f"FROM range({min(MOST_RANDOM, 20 * records)}) t(i) WHERE join_key_l < join_key_r"
    )
    strata = (
        f"FROM {blocked} WHERE hash(join_key_l, join_key_r) % {max(found, 1)} < {MOST_BLOCKED}",
        f"FROM ({eligible_pairs_sql(drawn, rows, distinct)}) ANTI JOIN {blocked} USING (join_key_l, join_key_r)",
    )
    sample = engine.materialize(
        f"SELECT *, true AS blocked FROM ({strata[0]}) UNION ALL SELECT *, false FROM ({strata[1]})"
    )
    scored = scorer.score(engine.create_view(f"SELECT join_key_l, join_key_r FROM {sample}"), start)
    rarity = " + ".join(
        f"if({f.column}_grade = 0, {f.column}_bits - ({start.levels[f.name][SAME]}), 0)" for f in fields
    )
    grouped = np.array(
        engine.rows(
            f"SELECT blocked, round(2 * ({rarity})) / 2, count(*), {', '.join(f'{f.column}_grade' for f in fields)} "
            f"FROM {scored} JOIN {sample} ON l = join_key_l AND r = join_key_r GROUP BY ALL ORDER BY ALL"
        ),
        dtype=np.float64,
    ).reshape(-1, 3 + len(fields))
    is_blocked, pairs = grouped[:, 0] == 1, grouped[:, 2]
    for stratum, size in ((is_blocked, found), (~is_blocked, every - found)):
        pairs[stratum] *= size / max(pairs[stratum].sum(), 1)
    return _Patterns(grouped[:, 3:].astype(np.int64), grouped[:, 1], pairs, is_blocked)
